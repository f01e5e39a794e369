"""The op table's rows for movement ops. Each class holds all that the compiler knows of one op."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.graph.op_spec import (
    AxisLink,
    Gather,
    IndexArithmetic,
    Ints,
    Kind,
    Movement,
    Position,
    Read,
    Relation,
    View,
    link_axes,
    renumber_without_unit_axes,
)

if TYPE_CHECKING:
    from cinn_ray.graph.node import Node
    from cinn_ray.symbolic.constraints import Constraints
    from cinn_ray.symbolic.dims import Shape


class Broadcast(View):
    """Axis i of the operand becomes axis attrs[i] of the given shape, and is repeated along it if its size is 1."""

    name, attr = "broadcast", "axes"
    kind = Kind.BROADCAST
    may_skip_elements = False
    plan_checks_requirements = False  # `Constraints.broadcast` gave the shape.

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        return draft.shape

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        added = tuple(axis for axis in range(len(shape)) if axis not in attrs)
        return np.broadcast_to(np.expand_dims(operands[0], added), shape)

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        (source,), found = node.inputs, []
        for size, axis in zip(source.shape, node.attrs, strict=True):
            if size == node.shape[axis]:
                found.append(position[axis])
            else:  # The size may be known only at run time, and so is the stride: 0 for a size of 1.
                found.append(index.mul(position[axis], index.minimum(index.sub(index.of(size), 1), 1)))
        return [Read(source, tuple(found))]

    def requirements(self, node: Node) -> Iterable[Relation]:
        for size, axis in zip(node.inputs[0].shape, node.attrs, strict=True):
            yield "equal", (size - 1) * (size - node.shape[axis]), 0

    def axis_links(self, node: Node) -> list[AxisLink]:
        return link_axes(node, node.inputs[0], ((own, axis) for axis, own in enumerate(node.attrs)))

    def simplify(self, node: Node) -> Node:
        (source,) = node.inputs
        if source.shape == node.shape:
            return source
        if source.op == self.name:
            return replace(node, inputs=source.inputs, attrs=tuple(node.attrs[axis] for axis in source.attrs))
        return node

    def attrs_without_unit_axes(self, node: Node) -> Ints | None:
        moved = [axis for axis, size in zip(node.attrs, node.inputs[0].shape, strict=True) if size != 1]
        if any(node.shape[axis] == 1 for axis in moved):
            return None
        return renumber_without_unit_axes(moved, node.shape)


class Reshape(View):
    """The elements keep their order, and take the given shape."""

    name = "reshape"
    may_skip_elements = False

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        return draft.shape

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        return operands[0].reshape(shape)

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        (source,) = node.inputs
        return [Read(source, index.reshaped(position, node.shape, source.shape))]

    def requirements(self, node: Node) -> Iterable[Relation]:
        yield "equal", prod(node.inputs[0].shape), prod(node.shape)

    def axis_links(self, node: Node) -> list[AxisLink]:
        (source,) = node.inputs
        return [AxisLink(source, range(node.rank), range(source.rank))]

    def simplify(self, node: Node) -> Node:
        (source,) = node.inputs
        if source.shape == node.shape:
            return source
        return replace(node, inputs=source.inputs) if source.op == self.name else node

    def attrs_without_unit_axes(self, node: Node) -> Ints | None:
        return ()


class Transpose(View):
    """Axis i of the result is axis attrs[i] of the operand."""

    name, attr = "transpose", "perm"
    may_skip_elements = False

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        (source,) = draft.inputs
        if sorted(draft.attrs) != list(range(source.rank)):
            raise ModelError(f"{list(draft.attrs)} is no order of the {source.rank} axes of its input")
        return tuple(source.shape[axis] for axis in draft.attrs)

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        return operands[0].transpose(attrs)

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        return [Read(node.inputs[0], tuple(position[node.attrs.index(axis)] for axis in range(node.rank)))]

    def requirements(self, node: Node) -> Iterable[Relation]:
        return ()

    def axis_links(self, node: Node) -> list[AxisLink]:
        return link_axes(node, node.inputs[0], enumerate(node.attrs))

    def simplify(self, node: Node) -> Node:
        (source,) = node.inputs
        if node.attrs == tuple(range(node.rank)):
            return source
        if source.op == self.name:
            return replace(node, inputs=source.inputs, attrs=tuple(source.attrs[axis] for axis in node.attrs))
        return node

    def attrs_without_unit_axes(self, node: Node) -> Ints | None:
        return renumber_without_unit_axes(node.attrs, node.inputs[0].shape)


class Slice(View):
    """Along axis i, the given number of elements is taken from dims[i] on, in steps of attrs[i]."""

    name, attr = "slice", "steps"
    plan_checks_requirements = False  # Front ends clamp the ends.

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        return draft.shape

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        result = operands[0]
        for axis, (start, step, size) in enumerate(zip(dims, attrs, shape, strict=True)):
            if (start, step, size) != (0, 1, result.shape[axis]):
                result = result.take(start + step * np.arange(size), axis)
        return result

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        axes = zip(node.dims, node.attrs, position, strict=True)
        return [
            Read(node.inputs[0], tuple(index.add(index.of(start), index.mul(step, at)) for start, step, at in axes))
        ]

    def requirements(self, node: Node) -> Iterable[Relation]:
        for start, step, size, whole in zip(node.dims, node.attrs, node.shape, node.inputs[0].shape, strict=True):
            for end in (start, start + step * (size - 1)):
                # Both sides are multiplied by the size, since an empty slice may start anywhere.
                yield "at_most", 0, end * size
                yield "at_most", (end + 1) * size, whole * size

    def axis_links(self, node: Node) -> list[AxisLink]:
        unmoved = [axis for axis in range(node.rank) if (node.dims[axis], node.attrs[axis]) == (0, 1)]
        return link_axes(node, node.inputs[0], ((axis, axis) for axis in unmoved))

    def simplify(self, node: Node) -> Node:
        (source,) = node.inputs
        takes_all = source.shape == node.shape and set(node.attrs) <= {1} and set(node.dims) <= {0}
        return source if takes_all else node


class Window(View):
    """Sliding windows over [batch, *space, channels], as the given shape [batch, *positions, *kernel, channels].

    The attrs are each spatial axis's stride, and then each one's dilation.
    """

    name, attr = "window", "steps"
    plan_checks_requirements = False  # The number of positions follows from the sizes.

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        return draft.shape

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        count = len(attrs) // 2
        places = [step * at for step, at in zip(attrs, np.indices(shape[1:-1], sparse=True), strict=True)]
        index: tuple[Any, ...] = (slice(None), *map(np.add, places[:count], places[count:]))
        return np.asarray(operands[0][index])

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        count, places = len(node.attrs) // 2, list(map(index.mul, node.attrs, position[1:-1]))
        return [Read(node.inputs[0], (position[0], *map(index.add, places[:count], places[count:]), position[-1]))]

    def requirements(self, node: Node) -> Iterable[Relation]:
        (source,), count = node.inputs, len(node.attrs) // 2
        lasts = [step * (size - 1) for step, size in zip(node.attrs, node.shape[1:-1], strict=True)]
        for axis, size in enumerate(source.shape[1:-1]):
            yield "at_most", 1, node.shape[1 + axis]
            yield "at_most", lasts[axis] + lasts[count + axis] + 1, size

    def axis_links(self, node: Node) -> list[AxisLink]:
        (source,) = node.inputs
        return link_axes(node, source, [(0, 0), (node.rank - 1, source.rank - 1)])


class Concat(Movement):
    """The operands are joined along axis attrs[0]."""

    name, attr = "concat", "axis"
    cost = 1
    may_skip_elements = False
    plan_checks_requirements = False  # The shape rule unifies the other axes.

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        if len({(operand.rank, operand.dtype) for operand in draft.inputs}) > 1:
            raise ModelError("its inputs must all have one rank and one type")
        return tuple(
            sum(sizes) if axis == draft.attrs[0] else reduce(constraints.unify, sizes)
            for axis, sizes in enumerate(zip(*(operand.shape for operand in draft.inputs), strict=True))
        )

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        return np.concatenate(operands, attrs[0])

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        (axis,), start, reads = node.attrs, 0, []
        for operand in node.inputs:
            stop = index.add(start, index.of(operand.shape[axis]))
            moved = (*position[:axis], index.sub(position[axis], start), *position[axis + 1 :])
            reads.append(Read(operand, moved, condition=index.less(position[axis], stop)))
            start = stop
        return reads

    def requirements(self, node: Node) -> Iterable[Relation]:
        for axis, size in enumerate(node.shape):
            sizes = [operand.shape[axis] for operand in node.inputs]
            if axis == node.attrs[0]:
                yield "equal", size, sum(sizes)
            else:
                yield from (("equal", size, other) for other in sizes)

    def axis_links(self, node: Node) -> list[AxisLink]:
        pairs = [(axis, axis) for axis in range(node.rank)]
        return [link for operand in node.inputs for link in link_axes(node, operand, pairs)]

    def simplify(self, node: Node) -> Node:
        return node.inputs[0] if len(node.inputs) == 1 else node


class GatherAxis(Gather):
    """The indices' axes take the place of axis attrs[0] of the data, as in `numpy.take`."""

    name, attr = "gather", "axis"

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        (data, indices), (axis,) = draft.inputs, draft.attrs
        return (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        return operands[0].take(operands[1].astype(np.int64), attrs[0])

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        (data, indices), (axis,) = node.inputs, node.attrs
        chosen = index.lookup(indices, position[axis : axis + indices.rank], data.shape[axis])
        return [Read(data, (*position[:axis], chosen, *position[axis + indices.rank :]))]

    def indexed_axes(self, node: Node) -> range:
        return range(node.attrs[0], node.attrs[0] + 1)

    def requirements(self, node: Node) -> Iterable[Relation]:
        return ()

    def axis_links(self, node: Node) -> list[AxisLink]:
        (data, indices), (axis,) = node.inputs, node.attrs
        before = [(kept, kept) for kept in range(axis)]
        after = [(kept + indices.rank - 1, kept) for kept in range(axis + 1, data.rank)]
        to_indices = link_axes(node, indices, ((axis + own, own) for own in range(indices.rank)))
        return to_indices + link_axes(node, data, before + after)


class GatherElements(Gather):
    """Each index picks one element along axis attrs[0]. On the other axes it keeps its own position."""

    name, attr = "gather_elements", "axis"

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        data, indices = draft.inputs
        if indices.rank != data.rank:
            raise ModelError(f"its data has rank {data.rank}, but its indices have rank {indices.rank}")
        return indices.shape

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        positions = list(np.indices(shape, sparse=True))
        positions[attrs[0]] = operands[1].astype(np.int64)
        return np.asarray(operands[0][tuple(positions)])

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        (data, indices), (axis,) = node.inputs, node.attrs
        chosen = index.lookup(indices, position, data.shape[axis])
        return [Read(data, (*position[:axis], chosen, *position[axis + 1 :]))]

    def indexed_axes(self, node: Node) -> range:
        return range(node.attrs[0], node.attrs[0] + 1)

    def requirements(self, node: Node) -> Iterable[Relation]:
        for axis, size in enumerate(node.shape):
            if axis != node.attrs[0]:
                yield "at_most", size, node.inputs[0].shape[axis]

    def axis_links(self, node: Node) -> list[AxisLink]:
        return link_axes(node, node.inputs[1], ((axis, axis) for axis in range(node.rank)))


class GatherND(Gather):
    """The indices' last axis holds a position in those axes of the data that follow attrs[0] shared batch axes."""

    name, attr = "gather_nd", "batch_dims"
    plan_checks_requirements = False  # The shape rule unifies the batch axes.

    def shape(self, draft: Node, constraints: Constraints) -> Shape:
        (data, indices), (batch_dims,) = draft.inputs, draft.attrs
        if batch_dims and not 0 < batch_dims < min(data.rank, indices.rank):
            raise ModelError(
                f"its batch_dims must be at least 0 and below the ranks of its data and indices, {data.rank} and "
                f"{indices.rank}, but is {batch_dims}"
            )
        count = constraints.resolve(indices.shape[-1]) if indices.rank else 0
        if not isinstance(count, int) or not 1 <= count <= data.rank - batch_dims:
            raise ModelError(f"the last dim of its indices must be a number from 1 to {data.rank - batch_dims}")
        for axis in range(batch_dims):
            constraints.unify(data.shape[axis], indices.shape[axis])
        return (*indices.shape[:-1], *data.shape[batch_dims + count :])

    def reference(self, operands: list[Array], shape: Ints, attrs: Ints, dims: Ints) -> Array:
        data, indices = operands
        batch = np.indices(indices.shape[:-1], sparse=True)[: attrs[0]]
        return np.asarray(data[(*batch, *np.moveaxis(indices.astype(np.int64), -1, 0))])

    def index_map(self, node: Node, position: Position, index: IndexArithmetic) -> list[Read]:
        (data, indices), (batch_dims,) = node.inputs, node.attrs
        outer, inner = position[: indices.rank - 1], position[indices.rank - 1 :]
        chosen = [
            index.lookup(indices, (*outer, index.of(axis - batch_dims)), data.shape[axis])
            for axis in self.indexed_axes(node)
        ]
        return [Read(data, (*position[:batch_dims], *chosen, *inner))]

    def indexed_axes(self, node: Node) -> range:
        return range(node.attrs[0], node.attrs[0] + node.inputs[1].shape[-1])

    def requirements(self, node: Node) -> Iterable[Relation]:
        return [("equal", node.shape[axis], node.inputs[0].shape[axis]) for axis in range(node.attrs[0])]

    def axis_links(self, node: Node) -> list[AxisLink]:
        indices = node.inputs[1]
        return link_axes(node, indices, ((axis, axis) for axis in range(indices.rank - 1)))


MOVEMENT_ROWS: tuple[Movement, ...] = (
    Broadcast(),
    Reshape(),
    Transpose(),
    Slice(),
    Window(),
    Concat(),
    GatherAxis(),
    GatherElements(),
    GatherND(),
)
