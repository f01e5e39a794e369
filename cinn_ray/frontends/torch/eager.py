"""What only PyTorch can run: tensors that are more than their memory, and integers beyond 64 bits."""

from typing import Any

import torch
from torch.autograd import forward_ad

from cinn_ray.limits import MAX_COUNT

prims = torch.ops.prims


def may_have_tangents() -> bool:
    """Return whether forward-mode differentiation is under way, which even reaches tensors without gradients."""
    return bool(forward_ad._current_level >= 0)


def is_plain(value: Any) -> bool:
    """Return whether a kernel can stand in for PyTorch on a value. The batched gradients of `vmap` have no storage."""
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, int) or abs(value) <= MAX_COUNT
    return (
        torch._C._has_storage(value)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (may_have_tangents() and forward_ad.unpack_dual(value).tangent is not None)
    )


def as_aten(target: Any) -> Any:
    """Return a function in ATen's ops for one of PyTorch's primitives, and any other target as it is.

    Decompositions leave some primitives behind, which have no rules for `vmap` or tangents.
    """
    return IN_ATEN.get(target, target)


def _broadcast_in_dim(x: Any, shape: list[int], axes: list[int]) -> Any:
    return x.reshape([x.shape[axes.index(at)] if at in axes else 1 for at in range(len(shape))]).expand(shape)


def _convert_element_type(x: Any, dtype: Any) -> Any:
    return x.to(dtype, copy=True)


def _copy_strided(x: Any, strides: list[int]) -> Any:
    return x.new_empty_strided(x.shape, strides).copy_(x)


IN_ATEN = {
    prims.broadcast_in_dim.default: _broadcast_in_dim,
    prims.convert_element_type.default: _convert_element_type,
    prims.copy_strided.default: _copy_strided,
}
