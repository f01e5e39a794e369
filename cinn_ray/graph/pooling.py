"""Pools of [batch, channels, *space], as reductions over a window with the channels last."""

from collections.abc import Sequence
from dataclasses import replace

from cinn_ray.dtypes import DType
from cinn_ray.graph import composites
from cinn_ray.graph.builder import GraphBuilder, Operand
from cinn_ray.graph.convolution import Window, to_channels_first, to_channels_last, windows
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_NOWHERE = 2**62  # This is the position of padding, which lies behind that of every element.


def rounded_up(window: Window) -> Window:
    """Pad the ends further, so that a last window that sticks out counts too, unless it would start in the padding."""
    pads = [
        (before, dims.minimum(after + stride - 1, dims.maximum(after, span - 1)))
        for (before, after), stride, span in zip(window.pads, window.strides, window.spans, strict=True)
    ]
    return replace(window, pads=pads)


def max_pool(g: GraphBuilder, x: Node, window: Window) -> Node:
    """Return the maximum of each window. A NaN beats every number."""
    return to_channels_first(g, g.reduce("max", _padded_low(g, x, window), _kernel_axes(x)))


def max_pool_positions(g: GraphBuilder, x: Node, window: Window) -> Node:
    """Return where each maximum lies in its channel's flattened space: the first of equals, or the last NaN."""
    space = g.shape(x)[2:]
    numbered = g.reshape(g.iota(dims.product(space)), (1, *space, 1))
    return _winners(g, _padded_low(g, x, window), windows(g, numbered, window, _NOWHERE), _kernel_axes(x))


def average_pool(g: GraphBuilder, x: Node, window: Window, counted: Window | None, divisor: int | None = None) -> Node:
    """Return the mean of each window. The padding of `counted` counts as zeros, and any other does not count."""
    wide = composites.widen(g, x) if x.dtype.is_float else g.cast(x, DType.I64)
    sums = g.reduce("sum", windows(g, to_channels_last(g, wide), window), _kernel_axes(x))
    pads = counted.pads if counted else [(0, 0)] * len(window.pads)
    means = g.apply("div", sums, divisor or _counts(g, x, window, pads, sums.dtype))
    return to_channels_first(g, g.cast(means, x.dtype))


def lp_pool(g: GraphBuilder, x: Node, window: Window, order: float) -> Node:
    """Return the norm of each window."""
    patches = windows(g, to_channels_last(g, g.apply("abs", composites.widen(g, x))), window)
    sums = g.reduce("sum", composites.power(g, patches, g.const(order, patches.dtype)), _kernel_axes(x))
    return to_channels_first(g, g.cast(composites.power(g, sums, g.const(1 / order, sums.dtype)), x.dtype))


def adaptive_average_pool(g: GraphBuilder, x: Node, lengths: Sequence[Dim]) -> Node:
    """Return the means of patches that cut each spatial axis into so many."""
    if set(lengths) == {1}:
        return composites.mean(g, x, range(2, x.rank))
    if window := _even_window(g, x, lengths):
        return average_pool(g, x, window, None)
    patches, _, is_own = _adaptive_patches(g, composites.widen(g, x), lengths)
    sums = g.reduce("sum", g.apply("select", is_own, patches, 0), _kernel_axes(x))
    counts = g.apply("materialize", g.reduce("sum", g.cast(is_own, sums.dtype), _kernel_axes(x)))
    return to_channels_first(g, g.cast(g.apply("div", sums, counts), x.dtype))


def adaptive_max_pool(g: GraphBuilder, x: Node, lengths: Sequence[Dim]) -> tuple[Node, Node]:
    """Return the maxima of such patches, and their positions as `max_pool_positions` gives them."""
    patches, positions, _ = _adaptive_patches(g, x, lengths)
    winners = _winners(g, patches, positions, _kernel_axes(x))
    if set(lengths) == {1}:
        return g.reduce("max", x, range(2, x.rank), keepdims=True), winners
    if window := _even_window(g, x, lengths):
        return max_pool(g, x, window), max_pool_positions(g, x, window)
    return to_channels_first(g, g.reduce("max", patches, _kernel_axes(x))), winners


def _kernel_axes(x: Node) -> range:
    return range(x.rank - 1, 2 * x.rank - 3)


def _padded_low(g: GraphBuilder, x: Node, window: Window) -> Node:
    return windows(g, to_channels_last(g, x), window, x.dtype.limits[0])


def _winners(g: GraphBuilder, patches: Node, positions: Node, axes: range) -> Node:
    """Return the position of each patch's maximum. Those of NaNs are negated, so that one minimum finds either."""
    is_peak = g.apply("equal", patches, g.reduce("max", patches, axes, keepdims=True))
    ranks = g.apply("select", is_peak, positions, _NOWHERE)
    ranks = g.apply("select", composites.is_nan(g, patches), g.apply("neg", positions), ranks)
    return to_channels_first(g, g.apply("abs", g.reduce("min", ranks, axes)))


def _counts(g: GraphBuilder, x: Node, window: Window, pads: Sequence[tuple[Dim, Dim]], dtype: DType) -> Operand:
    """Return how many taps of each window lie in x or in so much padding. It is the sum over an image of ones."""
    rest = [(own[0] - ends[0], own[1] - ends[1]) for own, ends in zip(window.pads, pads, strict=True)]
    if all(ends == (0, 0) for ends in rest):
        return int(dims.product(window.kernel))
    space = (size + sum(ends) for size, ends in zip(x.shape[2:], pads, strict=True))
    ones = windows(g, g.const(1, dtype, (1, *space, 1)), replace(window, pads=rest))
    return g.apply("materialize", g.reduce("sum", ones, _kernel_axes(x)))


def _even_window(g: GraphBuilder, x: Node, lengths: Sequence[Dim]) -> Window | None:
    """Return the one window that gives these lengths, if each is known to divide its axis."""
    kernel = [dims.whole_factor(size, length) or 0 for size, length in zip(g.shape(x)[2:], lengths, strict=True)]
    return Window(kernel, kernel, [1] * len(kernel), [(0, 0)] * len(kernel)) if all(kernel) else None


def _adaptive_patches(g: GraphBuilder, x: Node, lengths: Sequence[Dim]) -> tuple[Node, Node, Node]:
    """Return patches as `windows` lays them out, each element's position, and whether it is no repeat.

    Patch i runs from floor(i * size / length) up to ceil((i + 1) * size / length). A short one repeats its end.
    """
    (batch, channels, *space), count = g.shape(x), len(lengths)
    positions, is_own = g.const(0, DType.I64), g.const(True, DType.BOOL)
    for axis, (size, length) in enumerate(zip(space, lengths, strict=True)):
        g.constraints.require("at_most", 1, size, "since an empty axis cannot be pooled")
        scaled = g.unsqueeze(g.apply("mul", g.iota(length), g.dim(size)), range(1, 2 * count + 1 - axis))
        start, last = (g.apply("div", it, g.dim(length)) for it in (scaled, g.apply("add", scaled, g.dim(size - 1))))
        longest = dims.minimum(dims.floor_divide(size + 2 * length - 2, length), size)
        places = g.apply("add", start, g.unsqueeze(g.iota(longest), range(1, count + 1 - axis)))
        positions = g.apply("add", g.apply("mul", positions, g.dim(size)), g.apply("minimum", places, last))
        is_own = g.apply("and", is_own, g.apply("less_equal", places, last))
    pixels = g.reshape(to_channels_last(g, x), (batch, dims.product(space), channels))
    patches = g.gather(pixels, g.reshape(positions, positions.shape[:-1]), 1)
    return patches, positions, g.unsqueeze(is_own, [0])
