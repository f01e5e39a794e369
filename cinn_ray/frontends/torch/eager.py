"""What only PyTorch can run: tensors that are more than their memory, and integers beyond 64 bits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from cinn_ray.limits import MAX_COUNT
from cinn_ray.util.pages import MIN_HUGE_BYTES, ask_for_huge_pages

aten, prims = torch.ops.aten, torch.ops.prims

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}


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


def are_plain(values: Sequence[Any]) -> bool:
    """Return whether all values are plain. A call has hundreds of weights, so the usual case loops in C."""
    if _PLAIN_TYPES.issuperset(map(type, values)) and not may_have_tangents():
        return all(map(torch._C._has_storage, values))
    return all(map(is_plain, values))


def as_aten(target: Any) -> Any:
    """Return the function that PyTorch is to run for a node's target, which is mostly the target itself.

    The primitives that decompositions leave behind are spelled in ATen's ops, since they have no rules for `vmap` or
    tangents. So is an embedding's gradient, which is faster that way.
    """
    return IN_ATEN.get(target, target)


def _broadcast_in_dim(x: Any, shape: list[int], axes: list[int]) -> Any:
    return x.reshape([x.shape[axes.index(at)] if at in axes else 1 for at in range(len(shape))]).expand(shape)


def _convert_element_type(x: Any, dtype: Any) -> Any:
    return x.to(dtype, copy=True)


def _copy_strided(x: Any, strides: list[int]) -> Any:
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _embedding_gradient(gradient: Any, indices: Any, count: int, padding: int, is_scaled: bool) -> Any:
    """Sum an embedding's gradient in huge pages. Faulting in a large table takes far longer than the sums."""
    is_large = count * gradient.shape[-1] * gradient.itemsize >= MIN_HUGE_BYTES
    if is_scaled or gradient.itemsize < 4 or not (is_large and gradient.is_cpu and is_plain(gradient)):
        return aten.embedding_dense_backward(gradient, indices, count, padding, is_scaled)
    table = gradient.new_empty(count, gradient.shape[-1])
    ask_for_huge_pages(table.data_ptr(), table.nbytes)
    table.zero_().index_add_(0, indices.flatten(), gradient.reshape(-1, table.shape[1]))
    if padding >= 0:
        table[padding] = 0
    return table


IN_ATEN = {
    aten.embedding_dense_backward.default: _embedding_gradient,
    prims.broadcast_in_dim.default: _broadcast_in_dim,
    prims.convert_element_type.default: _convert_element_type,
    prims.copy_strided.default: _copy_strided,
}
