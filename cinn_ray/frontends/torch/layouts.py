"""A strided tensor as views of a contiguous block, so that kernels read and write it where it lies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch.reader import Reader
from cinn_ray.frontends.torch.sizes import Sizes, TensorType, expression
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


@dataclass(frozen=True)
class Layout:
    """How a tensor is a transpose, a broadcast and slices of a contiguous block."""

    order: tuple[int, ...]  # This gives the tensor's axis for each of the block's.
    repeated: tuple[int, ...] = ()  # Along these axes of the block, the tensor has a stride of 0.
    # This gives the block's size along the axes where the tensor has gaps. One axis past the last stands for a step.
    widths: dict[int, int] = field(default_factory=dict)

    @property
    def is_dense(self) -> bool:
        return not self.repeated and not self.widths

    @property
    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]

    def read(self, reader: Reader, name: str, kind: TensorType, is_weight: bool) -> Node:
        """Add the block as a new input or weight, and return the tensor as views of it."""
        g = reader.builder
        used, whole = self._used_shape(kind.shape), self.block_shape(kind.shape)
        node = g.weight(name, kind.dtype, whole) if is_weight else reader.add_input(name, TensorType(kind.dtype, whole))
        for at in self.widths:
            node = g.slice(node, at, 0, used[at])
        return g.expand(g.transpose(g.reshape(node, used[: len(self.order)]), self.inverse), kind.shape)

    def block_shape(self, shape: Sequence[Dim]) -> tuple[Dim, ...]:
        """Return the shape of the block of a tensor with this shape."""
        return tuple(self.widths.get(at, size) for at, size in enumerate(self._used_shape(shape)))

    def strides(self, shape: Sequence[int]) -> list[int]:
        """Return the strides of a tensor with this shape that lies in its block."""
        block = self.block_shape(shape)
        return [0 if at in self.repeated else prod(block[at + 1 :]) for at in self.inverse]

    def _used_shape(self, shape: Sequence[Dim]) -> list[Dim]:
        """Return how many elements a tensor with this shape uses along each axis of its block."""
        used = [1 if at in self.repeated else shape[axis] for at, axis in enumerate(self.order)]
        has_step = len(self.order) in self.widths
        return [*used, 1] if has_step else used


def find_layout(sizes: Sizes, tensor: Any) -> Layout | None:
    """Return a traced tensor's layout, or None if its elements may overlap or its gaps are not constant."""
    shape = sizes.type_of(tensor).shape
    if not shape or 0 in shape:
        return Layout(tuple(range(len(shape))))
    try:
        strides = [sizes.dim(_without_max_one(expression(stride))) for stride in tensor.stride()]
    except UnsupportedError:
        return None
    repeated = tuple(axis for axis, size in enumerate(shape) if size != 1 and strides[axis] == 0)
    positions = [axis for axis, size in enumerate(shape) if size != 1 and axis not in repeated]
    order, widths, waiting = list(range(len(shape))), {}, set(positions)
    inner, size, stride = len(shape), 1, 1  # These describe the axis placed last, from the inside out.
    for at in reversed(positions):
        dense = dims.product([size, stride])
        _, _, axis = min((strides[each] != dense, dims.typical(strides[each]), each) for each in waiting)
        if strides[axis] != dense:
            width = dims.exact_quotient(strides[axis], stride)
            if width is None or not (dims.is_static(width) and dims.is_static(size) and width > size):
                return None
            widths[inner] = width
        waiting.remove(axis)
        order[at], inner, size, stride = axis, at, shape[axis], strides[axis]
    return Layout(tuple(order), repeated, widths)


def _without_max_one(stride: Dim) -> Dim:
    """Replace PyTorch's Max(1, size) with the size, which differs only where there are no elements."""
    if isinstance(stride, int):
        return stride
    return stride.replace(lambda it: type(it).__name__ == "Max" and it.args[0] == 1, lambda it: it.func(*it.args[1:]))
