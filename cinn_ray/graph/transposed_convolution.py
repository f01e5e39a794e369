"""Transposed convolution: each input element is multiplied by the whole kernel, and the products are overlap-added.

No zeros go between the input's elements, so no product is wasted, and an infinite weight reaches only its own outputs.
"""

from collections.abc import Sequence
from functools import partial, reduce

from cinn_ray.errors import ModelError
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.convolution import Window, filter_sizes, pad_space, to_channels_first, to_channels_last, windows
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_NOWHERE = -(2**50)  # It leaves a sum of offsets negative, whatever those of the other axes are.


def covered_sizes(space: Sequence[Dim], window: Window) -> list[Dim]:
    """Return the sizes that the kernels of all input elements cover together, before the pads are cut off."""
    return [(size - 1) * stride + span for size, stride, span in zip(space, window.strides, window.spans, strict=True)]


def convolve_transposed(g: GraphBuilder, x: Node, weights: Node, window: Window, groups: int = 1) -> Node:
    """Spread [batch, channels, *space] by [channels, filters / groups, *kernel], into the accumulator's type.

    The window's pads are cut off the result. A negative one extends it with zeros.
    """
    channels, _ = filter_sizes(g, x, weights, groups)
    g.constraints.unify(x.shape[1], channels)
    if channels % groups:
        raise ModelError(f"its {channels} channels do not divide into {groups} groups")
    covered = covered_sizes(g.shape(x)[2:], window)
    sizes = [g.constraints.resolve(size - sum(ends)) for size, ends in zip(covered, window.pads, strict=True)]
    for size in sizes:
        g.constraints.require("at_most", 1, size, "since its pads must leave some of the output")
    products = _products(g, x, weights, groups)
    tiles = list(window.kernel) == list(window.strides) == window.spans
    if tiles and all(dims.is_static(it) for ends in window.pads for it in ends):
        count = len(sizes)
        pairs = [axis for first in range(1, count + 1) for axis in (first, first + count)]
        whole = g.reshape(g.transpose(products, (0, *pairs, 2 * count + 1)), (x.shape[0], *covered, products.shape[-1]))
        return to_channels_first(g, pad_space(g, whole, [(-before, -after) for before, after in window.pads]))
    return to_channels_first(g, _overlap_add(g, products, window, sizes))


def _products(g: GraphBuilder, x: Node, weights: Node, groups: int) -> Node:
    """Return what each element adds through each tap, as [batch, *space, *kernel, filters]."""
    channels, per_group, *kernel = g.shape(weights)
    places, taps, depth = (x.shape[0], *x.shape[2:]), dims.product(kernel), channels // groups
    rows, ones = dims.product(places), [1] * len(kernel)
    # The layout pass starts at windows, and takes this one of a single element for the reshape that it is.
    pixels = windows(g, to_channels_last(g, x), Window(ones, ones, ones, [(0, 0)] * len(kernel)))
    kernels = to_channels_last(g, weights)
    if depth == 1:
        factors = (
            g.reshape(pixels, (*places, 1, groups, 1)),
            g.transpose(g.reshape(kernels, (groups, taps, per_group)), (1, 0, 2)),
        )
        products = g.apply("mul", *(g.cast(each, x.dtype.compute) for each in factors))
    elif groups == 1:
        products = g.dot(g.reshape(pixels, (rows, depth)), g.reshape(kernels, (depth, taps * per_group)))
    else:
        by_group = g.transpose(g.reshape(pixels, (rows, groups, depth)), (1, 0, 2))
        products = g.dot(by_group, g.reshape(kernels, (groups, depth, taps * per_group)))
        products = g.transpose(g.reshape(products, (groups, rows, taps, per_group)), (1, 2, 0, 3))
    return g.reshape(products, (*places, *kernel, groups * per_group))


def _overlap_add(g: GraphBuilder, products: Node, window: Window, sizes: Sequence[Dim]) -> Node:
    """Sum the products that land on each output. Each output gathers its own, so their order is fixed."""
    count, (batch, *axes, filters) = len(sizes), g.shape(products)
    parts = []
    for axis in range(count):
        element, tap, lands = _sources(g, window, axis, axes[axis], sizes[axis])
        element_step, tap_step = (g.dim(dims.product(axes[at + 1 :])) for at in (axis, count + axis))
        offset = g.apply("add", g.apply("mul", element, element_step), g.apply("mul", tap, tap_step))
        part = g.apply("materialize", g.apply("select", lands, offset, _NOWHERE))
        parts.append(g.unsqueeze(part, [at for at in range(2 * count) if at % count != axis]))
    offsets = reduce(partial(g.apply, "add"), parts)
    is_landing, indices = g.apply("less_equal", 0, offsets), g.apply("maximum", offsets, 0)
    terms = g.gather(g.reshape(products, (batch, dims.product(axes), filters)), indices, 1)
    return g.reduce("sum", g.apply("select", g.unsqueeze(is_landing, [-1]), terms, 0), range(count + 1, 2 * count + 1))


def _sources(g: GraphBuilder, window: Window, axis: int, size: Dim, outputs: Dim) -> tuple[Node, Node, Node]:
    """Return, as [outputs, candidates], the element and tap that may land on each output, and whether they do."""
    kernel, stride, dilation = window.kernel[axis], window.strides[axis], window.dilations[axis]
    place = g.unsqueeze(g.apply("add", g.iota(outputs), g.dim(window.pads[axis][0])), [1])
    if dilation == 1:  # Only every stride-th tap can land.
        tap = g.apply("add", g.apply("mod", place, stride), g.apply("mul", g.iota(-(-kernel // stride)), stride))
    else:
        tap = g.expand(g.iota(kernel), (outputs, kernel))
    start = g.apply("sub", place, g.apply("mul", tap, dilation))
    element = g.apply("div", start, stride)
    conditions = (
        g.apply("less", tap, kernel) if dilation == 1 else g.apply("equal", g.apply("mod", start, stride), 0),
        g.apply("less_equal", 0, start),
        g.apply("less", element, g.dim(size)),
    )
    return element, tap, reduce(partial(g.apply, "and"), conditions)
