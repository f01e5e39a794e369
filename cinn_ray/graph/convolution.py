"""Sliding windows, and convolution as a contraction through them.

Models hold images as [batch, channels, *space]. Each op here computes with the channels last, between two
transpositions, which `contractions/channels_last.py` then cancels along chains of such ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.graph.builder import GraphBuilder, Operand
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. Each field has an entry for each of them."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Dim, Dim]]  # These go before and after. A static one may be negative, and then crops.

    def __post_init__(self) -> None:
        if not self.kernel:
            raise ModelError("its kernel must have at least one axis")
        if not all(map(dims.is_static, self.kernel)):
            raise UnsupportedError("the size of its kernel depends on a dynamic dim")
        if {len(self.strides), len(self.dilations), len(self.pads)} != {len(self.kernel)}:
            raise ModelError(f"its strides, dilations and pads must each suit a kernel of {len(self.kernel)} axes")
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise ModelError("its kernel, strides and dilations must be positive")

    @property
    def spans(self) -> list[int]:
        """The distance that the kernel covers along each axis, with the gaps of its dilation."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]


def with_same_padding(window: Window, space: Sequence[Dim], is_odd_one_first: bool = False) -> Window:
    """Return the window with the pads that give it size / stride positions, rounded up."""
    pads = []
    for size, span, stride in zip(space, window.spans, window.strides, strict=True):
        total = dims.maximum(dims.floor_divide(size - 1, stride) * stride + span - size, 0)
        half = dims.floor_divide(total, 2)
        pads.append((total - half, half) if is_odd_one_first else (half, total - half))
    return replace(window, pads=pads)


def to_channels_last(g: GraphBuilder, x: Node) -> Node:
    return g.transpose(x, (0, *range(2, x.rank), 1))


def to_channels_first(g: GraphBuilder, x: Node) -> Node:
    return g.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def pad_space(g: GraphBuilder, x: Node, pads: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Node:
    """Pad or crop the spatial axes of [batch, *space, channels]. `fill` is a number, or a node that broadcasts."""
    for axis, ends in enumerate(pads, start=1):
        start, end = (-min(it, 0) if dims.is_static(it) else 0 for it in ends)
        if start or end:
            g.constraints.require("at_most", start + end, g.shape(x)[axis], "since its pads cut off so much")
            x = g.slice(x, axis, start, g.shape(x)[axis] - start - end)
        shapes = [(*g.shape(x)[:axis], size, *g.shape(x)[axis + 1 :]) for size in (ends[0] + start, ends[1] + end)]
        before, after = (g.expand(fill, it) if isinstance(fill, Node) else g.const(fill, x.dtype, it) for it in shapes)
        x = g.concat([before, x, after], axis)
    return x


def windows(g: GraphBuilder, x: Node, window: Window, fill: Operand = 0) -> Node:
    """View [batch, *space, channels] as [batch, *positions, *kernel, channels]. A call must have room for a window."""
    if x.rank != len(window.kernel) + 2:
        raise ModelError(f"its input has rank {x.rank}, and a kernel of {len(window.kernel)} axes needs two more")
    padded = pad_space(g, x, window.pads, fill)
    batch, *space, channels = g.shape(padded)
    positions = []
    for size, span, stride in zip(space, window.spans, window.strides, strict=True):
        g.constraints.require("at_most", span, size, "since its kernel must fit into the padded input")
        positions.append(dims.floor_divide(size - span + stride, stride))
    shape = (batch, *positions, *window.kernel, channels)
    return g.move("window", [padded], (*window.strides, *window.dilations), shape=shape)


def convolve(g: GraphBuilder, x: Node, weights: Node, window: Window, groups: int = 1, fill: Operand = 0) -> Node:
    """Convolve [batch, channels, *space] with [filters, channels / groups, *kernel], into the accumulator's type.

    The operands have the types that `dot` takes. The padding holds `fill`, and is multiplied like any other element.
    """
    filters, depth = filter_sizes(g, x, weights, groups)
    g.constraints.unify(x.shape[1], depth * groups)
    if filters % groups:
        raise ModelError(f"its {filters} filters do not divide into {groups} groups")
    patches = windows(g, to_channels_last(g, x), window, fill)
    places, taps = g.shape(patches)[: x.rank - 1], dims.product(window.kernel)
    m, n, k = dims.product(places), filters // groups, taps * depth  # These are the sizes of each group's GEMM.
    kernels = weights if taps == 1 else to_channels_last(g, weights)
    if groups == 1:
        matrix = g.transpose(g.reshape(kernels, (n, k)), (1, 0))
        sums = g.dot(g.reshape(patches, (m, k)), matrix)
    elif depth == 1:
        sums = _depthwise(g, patches, weights, multiplier=n)
    else:
        by_group = g.transpose(g.reshape(patches, (m, taps, groups, depth)), (2, 0, 1, 3))
        matrices = g.transpose(g.reshape(kernels, (groups, n, k)), (0, 2, 1))
        sums = g.transpose(g.dot(g.reshape(by_group, (groups, m, k)), matrices), (1, 0, 2))
    return to_channels_first(g, g.reshape(sums, (*places, filters)))


def per_filter(g: GraphBuilder, values: Node, sums: Node) -> Node:
    """Return one number, or one for each filter, in the type of a convolution's sums and so that it broadcasts."""
    return g.reshape(g.cast(values, sums.dtype), (dims.product(g.shape(values)), *[1] * (sums.rank - 2)))


def add_bias(g: GraphBuilder, sums: Node, bias: Node | None) -> Node:
    """Add a vector with one number for each filter to a convolution's sums, if there is one."""
    if bias is None:
        return sums
    if bias.rank != 1:
        raise ModelError(f"its bias must be a vector, but has rank {bias.rank}")
    g.constraints.unify(bias.shape[0], sums.shape[1])
    return g.apply("add", sums, per_filter(g, bias, sums))


def check_ranks(x: Node, weights: Node) -> None:
    """Raise unless a convolution's input and weights have the same spatial axes, and at least one."""
    if weights.rank != x.rank or x.rank < 3:
        raise ModelError(
            f"its input and weights must have one rank of at least 3, but have {x.rank} and {weights.rank}"
        )


def filter_sizes(g: GraphBuilder, x: Node, weights: Node, groups: int) -> tuple[int, int]:
    """Return the first two sizes of a convolution's weights, or raise if they do not suit its input."""
    check_ranks(x, weights)
    if x.dtype is not weights.dtype and (x.dtype, weights.dtype) != (DType.U8, DType.I8):
        raise ModelError(f"its input and weights must have one type, but have {x.dtype} and {weights.dtype}")
    if groups < 1:
        raise ModelError("its number of groups must be positive")
    if not all(map(dims.is_static, shape := g.shape(weights))):
        raise UnsupportedError("the shape of its weights depends on a dynamic dim")
    if 0 in shape:
        raise UnsupportedError("its weights are empty")
    return shape[0], shape[1]


def _depthwise(g: GraphBuilder, patches: Node, weights: Node, multiplier: int) -> Node:
    """Sum each channel's own window. There is no sum over channels, so it is a reduction with vectors across them."""
    filters, _, *kernel = g.shape(weights)
    dtype, count = weights.dtype.compute if weights.dtype.is_float else DType.I32, len(kernel)
    taps = g.apply("materialize", g.transpose(g.reshape(weights, (filters, *kernel)), (*range(1, count + 1), 0)))
    if multiplier > 1:
        patches, taps = g.unsqueeze(patches, [-1]), g.reshape(taps, (*kernel, filters // multiplier, multiplier))
    products = g.apply("mul", g.cast(patches, dtype), g.cast(taps, dtype))
    return g.reduce("sum", products, range(count + 1, 2 * count + 1))
