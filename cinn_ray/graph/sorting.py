"""Sorts, top-k and the frameworks' scatters, spelled with the ops `argsort` and `scatter`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError
from cinn_ray.graph.builder import GraphBuilder, normalize_axis
from cinn_ray.graph.node import Node
from cinn_ray.graph.opaque import Combine
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

Reduction: TypeAlias = Combine | Literal["mean"]

_OF_BOOLS = {Combine.ADD: Combine.MAXIMUM, Combine.MUL: Combine.MINIMUM}


def top_k(g: GraphBuilder, x: Node, axis: int, k: Dim | None, descending: bool) -> list[Node]:
    """Return the first k values in sorted order along an axis, or all of them, and their positions."""
    axis = normalize_axis(axis, x.rank)
    others = [each for each in range(x.rank) if each != axis]
    *outer, length = g.shape(moved := g.transpose(x, [*others, axis]))
    k = length if k is None else k
    order = g.argsort(g.reshape(moved, [dims.product(outer), length]), k, descending)
    positions = g.transpose(g.reshape(order, [*outer, k]), [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
    return [g.gather_elements(x, positions, axis), positions]


def corner(g: GraphBuilder, x: Node, sizes: Sequence[Dim]) -> Node:
    """Return so many of the first elements along the first axes, as some frameworks take a scatter's updates."""
    if x.rank < len(sizes):
        raise ModelError(f"its updates must have rank {len(sizes)}, but have rank {x.rank}")
    for axis, size in enumerate(sizes):
        g.constraints.require("at_most", size, x.shape[axis])
        x = g.slice(x, axis, 0, size)
    return x


def scatter_elements(
    g: GraphBuilder, data: Node, indices: Node, updates: Node, axis: int, reduction: Reduction, has_self: bool = True
) -> Node:
    """Put each update at its index along an axis. Without `has_self`, only an element's updates are reduced.

    Sums and products of a half type are rounded only at the end.
    """
    if updates.dtype is not data.dtype:
        raise ModelError(f"its data is {data.dtype}, but its updates are {updates.dtype}")
    if data.dtype is DType.BOOL and reduction != "mean":
        reduction = _OF_BOOLS.get(reduction, reduction)
    if not has_self and reduction is not Combine.REPLACE:
        lowest, highest = data.dtype.limits
        identities: dict[Reduction, float] = {Combine.MUL: 1, Combine.MAXIMUM: lowest, Combine.MINIMUM: highest}
        neutral = g.const(identities.get(reduction, 0), data.dtype, indices.shape)
        data = g.scatter(data, indices, neutral, axis, Combine.REPLACE)
    if reduction == "mean":
        return g.cast(_scatter_mean(g, data, indices, updates, axis, has_self), data.dtype)
    dtype = data.dtype.compute if reduction in (Combine.ADD, Combine.MUL) else data.dtype
    return g.cast(g.scatter(g.cast(data, dtype), indices, g.cast(updates, dtype), axis, reduction), data.dtype)


def _scatter_mean(g: GraphBuilder, data: Node, indices: Node, updates: Node, axis: int, has_self: bool) -> Node:
    """Return the means in a type of 64 bits, where no sum overflows on the way. Those of integers round down."""
    if data.dtype is DType.BOOL:
        raise ModelError("a mean is not defined for bool")
    wide_integer = DType.U64 if data.dtype is DType.U64 else DType.I64
    wide = DType.F64 if data.dtype.is_float else wide_integer
    old, new = g.cast(data, wide), g.cast(updates, wide)
    own_count = g.const(1 if has_self else 0, wide, data.shape)
    counts = g.scatter(own_count, indices, g.const(1, wide, indices.shape), axis, Combine.ADD)
    counts = g.apply("maximum", counts, 1)

    def total(term: Callable[[Node, Node], Node]) -> Node:
        """Return the sum of a function of each value and of its element's count."""
        shares = term(new, g.gather_elements(counts, indices, axis))
        return g.scatter(term(old, counts), indices, shares, axis, Combine.ADD)

    def rounded_down(x: Node, count: Node) -> Node:
        return g.apply("sub", g.apply("div", x, count), g.cast(g.apply("less", g.apply("rem", x, count), 0), wide))

    if wide.is_integer:
        return g.apply("add", total(rounded_down), g.apply("div", total(partial(g.apply, "mod")), counts))
    mean = g.apply("div", total(lambda x, _: x), counts)
    if data.dtype is not DType.F64:
        return mean
    return g.apply("select", g.apply("less", g.apply("abs", mean), math.inf), mean, total(partial(g.apply, "div")))


def scatter_nd(
    g: GraphBuilder, data: Node, indices: Node, updates: Node, reduction: Reduction, has_self: bool = True
) -> Node:
    """Put slices into the data, at the positions in its first axes that the indices' last axis holds."""
    count = g.shape(indices)[-1] if indices.rank else None
    if not isinstance(count, int) or count > data.rank:
        raise ModelError(f"the last dim of its indices must be a number up to {data.rank}")
    if not indices.dtype.is_integer:
        raise ModelError(f"its indices must be integers, but are {indices.dtype}")
    indexed, kept = data.shape[:count], data.shape[count:]
    if updates.rank != len(expected := (*indices.shape[:-1], *kept)):
        raise ModelError(f"its updates must have rank {len(expected)}, but have rank {updates.rank}")
    for given, wanted in zip(updates.shape, expected, strict=True):
        g.constraints.unify(given, wanted)
    points, width = dims.product(indices.shape[:-1]), dims.product(kept)
    rows = g.reshape(indices, [points, count])
    rows = rows if count == 1 else _flat_indices(g, g.cast(rows, DType.I64), indexed)
    table, slices = g.reshape(data, [dims.product(indexed), width]), g.reshape(updates, [points, width])
    return g.reshape(
        scatter_elements(g, table, g.expand(rows, slices.shape), slices, 0, reduction, has_self), data.shape
    )


def _flat_indices(g: GraphBuilder, rows: Node, sizes: dims.Shape) -> Node:
    """Return a column of each row's offset among these sizes. It is out of bounds if any of the row's indices is."""
    flat, is_valid = g.const(0, DType.I64, [rows.shape[0], 1]), g.const(True, DType.BOOL)
    for axis, size in enumerate(map(g.dim, sizes)):
        at = g.slice(rows, 1, axis, 1)
        at = g.apply("select", g.apply("less", at, 0), g.apply("add", at, size), at)
        is_valid = g.apply("and", is_valid, g.apply("and", g.apply("less_equal", 0, at), g.apply("less", at, size)))
        flat = g.apply("add", g.apply("mul", flat, size), at)
    return g.apply("select", is_valid, flat, g.dim(dims.product(sizes)))
