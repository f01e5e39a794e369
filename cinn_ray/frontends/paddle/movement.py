"""Paddle's ops that rearrange tensors."""

from collections.abc import Sequence
from functools import partial, reduce

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.paddle.call import Call, Converter, scalar
from cinn_ray.graph import composites, integers, numpy_like
from cinn_ray.graph.builder import GraphBuilder, normalize_axes, normalize_axis
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_NO_LIMIT = 2**31 - 1  # Paddle writes an open end of a slice as this.


def _reshape(g: GraphBuilder, call: Call) -> Node:
    """Reshape, where a 0 copies the size of its axis unless the tensor is empty."""
    shape = call.values(1)
    return numpy_like.reshape(g, call[0], shape if 0 in g.shape(call[0]) else numpy_like.copy_zeros(g, call[0], shape))


def _flatten(g: GraphBuilder, call: Call) -> Node:
    shape = call[0].shape or (1,)
    first, last = (normalize_axis(call.need(name), len(shape)) for name in ("start_axis", "stop_axis"))
    return g.reshape(call[0], [*shape[:first], dims.product(shape[first : last + 1]), *shape[last + 1 :]])


def _drop_axes(g: GraphBuilder, x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        g.constraints.unify(x.shape[axis], 1)
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _squeeze(g: GraphBuilder, call: Call) -> Node:
    """Drop axes of size 1. A dynamic axis goes only if it is named, since the rank cannot change between calls."""
    shape, named = g.shape(call[0]), call.integers(1)
    axes = normalize_axes(named, len(shape)) if named and shape else range(len(shape))
    dynamic = [axis for axis in axes if not dims.is_static(shape[axis])]
    if any(dims.signed_symbols(shape[axis]) for axis in dynamic):
        raise UnsupportedError("the value of an input decides its rank")
    if not named:
        for axis in dynamic:
            g.constraints.require("differ", shape[axis], 1, "since it has no axes and so would drop that one too")
    return _drop_axes(g, call[0], [axis for axis in axes if shape[axis] == 1 or (named and axis in dynamic)])


def _unsqueeze(g: GraphBuilder, call: Call) -> Node:
    """Insert axes of size 1. Each counts in the shape that those before it have made."""
    return reduce(lambda x, axis: g.unsqueeze(x, [axis]), call.integers(1), call[0])


def _expand(g: GraphBuilder, call: Call) -> Node:
    shape = call.values(1)
    old = [1] * (len(shape) - call[0].rank) + list(call[0].shape)
    sizes = [numpy_like.instead_of_minus_one(g, size, kept) for kept, size in zip(old, shape, strict=True)]
    return composites.stretch_to(g, call[0], sizes)


def _expand_as(g: GraphBuilder, call: Call) -> Node:
    return composites.stretch_to(g, call[0], call[1].shape if call.optional(1) else call.need("target_shape"))


def _tile(g: GraphBuilder, call: Call) -> Node:
    x, repeats = call[0], call.values(1)
    x = g.unsqueeze(x, range(len(repeats) - x.rank))
    return composites.tile(g, x, [1] * (x.rank - len(repeats)) + repeats)


def _repeat_interleave(g: GraphBuilder, call: Call) -> Node:
    x, repeats = call[0], call.need("repeats")
    axis = normalize_axis(call.need("axis"), x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = g.expand(g.unsqueeze(x, [axis + 1]), [*before, size, repeats, *after])
    return g.reshape(spread, [*before, size * repeats, *after])


def _slice(g: GraphBuilder, call: Call) -> Node:
    x, axes = call[0], call.need("axes")
    steps = call.integers(3) if call.op.name == "strided_slice" else [1] * len(axes)
    dropped = normalize_axes(call.get("decrease_axis", []), x.rank)
    for axis, start, stop, step in zip(axes, call.values(1), call.values(2), steps, strict=True):
        axis = normalize_axis(axis, x.rank)
        if axis in dropped:  # This is an index, whose stop is start + 1 even where that is 0.
            index = start + x.shape[axis] * dims.is_negative_flag(start)
            g.constraints.require("at_most", 0, index, "for its index to exist")
            g.constraints.require("at_most", index + 1, x.shape[axis], "for its index to exist")
            x = g.slice(x, axis, index, 1)
        else:
            x = numpy_like.slice_axis(g, x, axis, _slice_bound(start, -step), _slice_bound(stop, step), step)
    return _drop_axes(g, x, dropped)


def _slice_bound(end: Dim, direction: int) -> Dim | None:
    """Return one end of a slice, or None if it is open in this direction."""
    return None if dims.is_static(end) and abs(end) >= _NO_LIMIT and end * direction > 0 else end


def _split(g: GraphBuilder, x: Node, axis: int, sizes: Sequence[Dim]) -> list[Node]:
    """Cut x along an axis. A size of -1 stands for what the others leave."""
    axis = normalize_axis(axis, x.rank)
    rest = x.shape[axis] - sum(numpy_like.instead_of_minus_one(g, size, 0) for size in sizes)
    sizes = [numpy_like.instead_of_minus_one(g, size, rest) for size in sizes]
    return composites.split(g, x, axis, sizes)


def _split_with_num(g: GraphBuilder, call: Call) -> list[Node]:
    axis, count = normalize_axis(call.integer(1), call[0].rank), call.need("num")
    return _split(g, call[0], axis, [dims.floor_divide(g.shape(call[0])[axis], count)] * count)


def _unbind(g: GraphBuilder, call: Call) -> list[Node]:
    axis = normalize_axis(call.need("axis"), call[0].rank)
    count = call.get("num") or g.shape(call[0])[axis]
    return [_drop_axes(g, each, [axis]) for each in _split(g, call[0], axis, [1] * count)]


def _stack(g: GraphBuilder, call: Call) -> Node:
    return g.concat([g.unsqueeze(x, [call.need("axis")]) for x in call.tensors(0)], call.need("axis"))


def _flip(g: GraphBuilder, call: Call) -> Node:
    return reduce(partial(composites.reverse, g), normalize_axes(call.need("axis"), call[0].rank), call[0])


def _roll(g: GraphBuilder, call: Call) -> Node:
    axes = call.need("axis")
    x = call[0] if axes else numpy_like.reshape(g, call[0], [-1])
    for axis, shift in zip(axes or [0], call.values(1), strict=True):
        size = x.shape[normalize_axis(axis, x.rank)]
        x = g.gather(x, g.apply("mod", g.apply("sub", g.iota(size), g.dim(shift)), g.dim(size)), axis)
    return g.reshape(x, call[0].shape)


def _pad(g: GraphBuilder, call: Call) -> Node:
    x, pads, fill = call[0], call.need("paddings"), scalar(g, call[1], call.dtype)
    for axis in range(x.rank):
        sizes = pads[2 * axis : 2 * axis + 2]
        before, after = (g.expand(fill, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes)
        x = g.concat([before, x, after], axis)
    return x


def _triangle(g: GraphBuilder, call: Call) -> Node:
    return composites.triangle(g, call[0], call.need("diagonal") or None, is_upper=call.op.name == "triu")


def _gather(g: GraphBuilder, call: Call) -> Node:
    indices = _drop_axes(g, call[1], [1]) if call[1].rank == 2 else call[1]
    return g.gather(call[0], indices, call.integer(2))


def _embedding(g: GraphBuilder, call: Call) -> Node:
    ids = integers.without_negatives(g, call[0], call[1].shape[0])
    rows, padding = g.gather(call[1], ids, 0), call.need("padding_idx")
    if padding == -1:
        return rows
    return g.apply("select", g.apply("equal", g.unsqueeze(call[0], [-1]), padding), 0, rows)


CONVERTERS: dict[str, Converter] = {
    "concat": lambda g, call: g.concat(call.tensors(0), call.integer(1)),
    "embedding": _embedding,
    "expand": _expand,
    "expand_as": _expand_as,
    "flatten": _flatten,
    "flip": _flip,
    "gather": _gather,
    "gather_nd": lambda g, call: g.gather_nd(call[0], call[1], 0),
    "index_select": lambda g, call: g.gather(call[0], numpy_like.reshape(g, call[1], [-1]), call.need("axis")),
    "pad": _pad,
    "repeat_interleave": _repeat_interleave,
    "reshape": _reshape,
    "roll": _roll,
    "slice": _slice,
    "split": lambda g, call: _split(g, call[0], call.integer(2), call.values(1)),
    "split_with_num": _split_with_num,
    "squeeze": _squeeze,
    "stack": _stack,
    "strided_slice": _slice,
    "take_along_axis": lambda g, call: g.gather_elements(call[0], call[1], call.need("axis")),
    "tile": _tile,
    "transpose": lambda g, call: g.transpose(call[0], [normalize_axis(it, call[0].rank) for it in call.need("perm")]),
    "tril": _triangle,
    "triu": _triangle,
    "unbind": _unbind,
    "unsqueeze": _unsqueeze,
    "unstack": _unbind,
}
