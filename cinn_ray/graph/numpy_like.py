"""Ops by numpy's rules, where the builder's own are stricter or differ."""

from collections.abc import Sequence

from cinn_ray.errors import ModelError
from cinn_ray.graph.builder import GraphBuilder, normalize_axis
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


def reshape(g: GraphBuilder, x: Node, shape: Sequence[Dim]) -> Node:
    """Reshape a tensor. One size may be -1, for whatever is left."""
    sizes = list(shape)
    if sizes.count(-1) > 1:
        raise ModelError("only one of its sizes may be -1")
    if -1 not in sizes and (open_sizes := [it for it in sizes if _may_be_negative(it) and _is_given(g, x, it)]):
        sizes = _inferred_by_call(g, x, sizes, open_sizes)
    if -1 in sizes:
        others = g.constraints.resolve(dims.product(size for size in sizes if size != -1))
        sizes[sizes.index(-1)] = dims.floor_divide(dims.product(g.shape(x)), others)
    return g.reshape(x, sizes)


def _may_be_negative(size: Dim) -> bool:
    return bool(dims.signed_symbols(size)) and not dims.is_nonnegative(size)


def _is_given(g: GraphBuilder, x: Node, size: Dim) -> bool:
    """Return whether a scalar input gives a Reshape this size, which a call may then make 0 or -1.

    One that the tensor's own sizes hold as a factor is always a size, as any that follows from shapes is.
    """
    size = g.constraints.resolve(size)
    return bool(dims.signed_symbols(size)) and dims.exact_quotient(dims.product(g.shape(x)), size) is None


def instead_of_minus_one(g: GraphBuilder, size: Dim, other: Dim) -> Dim:
    """Return `other` where a size is -1, and else the size."""
    if not _may_be_negative(size):
        return other if size == -1 else size
    g.constraints.require("at_most", -1, size)
    return dims.maximum(dims.maximum(size, 0), dims.is_negative_flag(size) * other)


def copy_zeros(g: GraphBuilder, x: Node, shape: Sequence[Dim]) -> list[Dim]:
    """Return a Reshape's sizes with that of the tensor's own axis in place of each 0."""
    old, sizes = g.shape(x), list(shape)
    if 0 in sizes[len(old) :]:
        raise ModelError(f"its shape {shape} copies an axis that its input of rank {len(old)} does not have")
    for axis, size in enumerate(sizes):
        if size == 0:
            sizes[axis] = old[axis]
        elif _is_given(g, x, size) and axis >= len(old):
            g.constraints.require("differ", size, 0, "since its input has no such axis to copy")
        elif _is_given(g, x, size):
            sizes[axis] = dims.canonical(size + dims.is_zero_flag(size) * old[axis])
    return sizes


def _inferred_by_call(g: GraphBuilder, x: Node, sizes: Sequence[Dim], open_sizes: Sequence[Dim]) -> list[Dim]:
    """Return a Reshape's sizes, where each call may make one of the open ones -1."""
    count = dims.total(map(dims.is_negative_flag, open_sizes))
    others = dims.product(dims.magnitude(size) if size in open_sizes else size for size in sizes)
    g.constraints.require("at_most", count, dims.minimum(others, 1), "as only one size may be -1, and none beside a 0")
    rest = dims.floor_divide(dims.product(g.shape(x)), others)
    return [instead_of_minus_one(g, size, rest) if size in open_sizes else size for size in sizes]


def start_within(first: Dim, size: Dim) -> Dim:
    """Keep the start of an empty slice near its axis, where a scalar input could put it beyond a kernel's indices."""
    return dims.minimum(dims.maximum(first, 0), size) if dims.signed_symbols(first) else first


def slice_axis(g: GraphBuilder, x: Node, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Node:
    """Take `start:stop:step` along one axis."""
    if step == 0:
        raise ModelError("its step is 0")
    axis = normalize_axis(axis, x.rank)
    size = g.shape(x)[axis]
    start, stop = (None if end is None else end + size * dims.is_negative_flag(end) for end in (start, stop))
    # Each end is clamped on one side only: past the other, the slice is empty anyway.
    if step > 0:
        first = 0 if start is None else dims.maximum(start, 0)
        span = (size if stop is None else dims.minimum(stop, size)) - first
    else:
        first = size - 1 if start is None else dims.minimum(start, size - 1)
        span = first - (-1 if stop is None else dims.maximum(stop, -1))
    count = dims.floor_divide(dims.maximum(span, 0) + abs(step) - 1, abs(step))
    return g.slice(x, axis, start_within(first, size), count, step)


def floor_divide(g: GraphBuilder, left: Node, right: Node) -> Node:
    """Return `left // right`, which rounds down for floats and integers alike."""
    quotient, modulus, remainder = (g.apply(op, left, right) for op in ("div", "mod", "rem"))
    was_rounded_up = g.cast(g.apply("not", g.apply("equal", remainder, modulus)), left.dtype)
    if not left.dtype.is_float:
        return g.apply("sub", quotient, was_rounded_up)
    # The floor of the rounded quotient would make 1 // 0.1 be 10, and taking the modulus from `left` can overflow.
    truncated = g.apply("rint", g.apply("div", g.apply("sub", left, remainder), right))
    return g.apply("select", g.apply("equal", right, 0), quotient, g.apply("sub", truncated, was_rounded_up))
