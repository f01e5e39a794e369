"""Matching the tensors of one call to the inputs and outputs of a part's plan, on any device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cinn_ray.frontends.torch.layouts import Layout
from cinn_ray.frontends.torch.parts import Part
from cinn_ray.frontends.torch.tensors import holds_its_values
from cinn_ray.runtime.model import Shapes
from cinn_ray.torch_compile.stats import stats

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Call(NamedTuple):
    """What follows from the dims and from the types and layouts of a call's inputs."""

    shapes: Shapes  # These are of the plan's inputs.
    copied: list[int]  # Kernels cannot read these of the plan's inputs where they lie.
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], Any]]  # Each is a shape, strides and a dtype.


def input_positions(part: Part, names: Sequence[str]) -> list[int]:
    """Return the position of each of a plan's inputs among the part's, without the carriers of dims at the end."""
    return [int(name.removeprefix("x")) for name in names[: len(names) - len(part.spec["hidden_dims"])]]


def describe_call(part: Part, positions: Sequence[int], inputs: Sequence[Any], dims: tuple[int, ...]) -> Call | None:
    """Describe a call of the plan with these inputs, or return None if one has another type than it was traced with."""
    spec, layouts = part.spec, [part.layouts[at] for at in positions]
    for at, tensor, layout in zip(positions, inputs, layouts, strict=True):
        if tensor.dtype is not getattr(torch, spec["inputs"][at]["dtype"]) or tensor.dim() != len(layout.order):
            return None
    shapes = [layout.block_shape(tensor.shape) for layout, tensor in zip(layouts, inputs, strict=True)]
    types = (getattr(torch, dtype) for dtype, _ in spec["outputs"])
    return Call(
        shapes=(*shapes, *((0, abs(dims[at])) for at in spec["hidden_dims"])),
        copied=[at for at, tensor in enumerate(inputs) if not _lies_in(tensor, layouts[at])],
        outputs=[(*layout, dtype) for layout, dtype in zip(part.binding(dims).layouts, types, strict=True)],
    )


def as_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value, dtype=_NUMBER_TYPES.get(type(value)), device="cpu")


def _lies_in(tensor: Any, layout: Layout) -> bool:
    axes = zip(tensor.shape, tensor.stride(), layout.strides(tensor.shape), strict=True)
    return not tensor.numel() or (holds_its_values(tensor) and all(n == 1 or own == due for n, own, due in axes))


def laid_out(tensor: Any, layout: Layout) -> Any:
    """Return a copy of a tensor that lies in a block with this layout, and count that."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    stats.copies[f"{dtype}{list(tensor.shape)} with strides {tensor.stride()}"] += 1
    strides = layout.strides(tensor.shape)
    distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in strides)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)
