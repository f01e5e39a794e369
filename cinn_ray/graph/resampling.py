"""Resizing, as gathers along one axis at a time, and sampling at the points of a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.graph import composites
from cinn_ray.graph.builder import GraphBuilder, Operand
from cinn_ray.graph.convolution import to_channels_first, to_channels_last
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

CUBIC_COEFFICIENT = -0.75
_MAX_TAPS = 32
_MAX_DENOMINATOR = 256
_MAX_EXACT_PRODUCT = 2**23
_MAX_SIZE = 2**31 - 1  # Indices have 32 bits, which a vector holds as many of as floats.


@dataclass(frozen=True)
class Filter:
    """How the neighbours of a coordinate are weighted."""

    cubic: float | None = None  # This is the coefficient of Keys' cubic. Without one, the filter is linear.
    excludes_outside: bool = False  # Otherwise the element at an edge stands for those beyond it.
    scale: float = 1  # Below 1, it stretches the filter against aliasing.

    @property
    def taps(self) -> range:
        """The neighbours' distances from the element at or before the coordinate."""
        reach = math.ceil((1 if self.cubic is None else 2) / self.scale)
        return range(1 - reach, reach + 1)

    def weight(self, g: GraphBuilder, offset: Node) -> Node:
        distance = g.apply("abs", offset if self.scale == 1 else g.apply("mul", offset, self.scale))
        if (a := self.cubic) is None:
            return g.apply("maximum", g.apply("sub", 1, distance), 0)
        near = _polynomial(g, distance, [a + 2, -a - 3, 0, 1])
        far = _polynomial(g, g.apply("minimum", distance, 2), [a, -5 * a, 8 * a, -4 * a])
        return g.apply("select", g.apply("less_equal", distance, 1), near, far)


@dataclass(frozen=True)
class Nearest:
    """Each point of a grid takes its nearest element, and at a tie the even one."""

    rounds_first: bool = False  # ONNX breaks a tie before it reflects the point, and PyTorch and Paddle after.


def scaled_size(g: GraphBuilder, size: Dim, scale: Dim | float) -> Dim:
    """Return floor(size * scale), where the product is rounded to float32 as onnxruntime and Paddle do."""
    if not isinstance(scale, int | float):
        raise UnsupportedError("its scales depend on a dynamic dim")
    if not 0 < scale < math.inf:
        raise ModelError(f"its scales must be positive and finite, not {scale}")
    if dims.is_static(size):
        return size * int(scale) if scale == int(scale) else int(np.float32(size) * np.float32(scale))
    # A product that is whole for the fraction must not round to below that.
    fraction = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    if np.float32(float(fraction)) != np.float32(scale) or scale < fraction * (1 - 2**-25):
        raise UnsupportedError(f"the rounding of a dynamic dim times {scale:.7g} follows no formula")
    if fraction.denominator > 1:
        g.constraints.require("at_most", size * fraction.numerator, _MAX_EXACT_PRODUCT, "to be exact in float32")
    return dims.floor_divide(size * fraction.numerator, fraction.denominator)


def coordinates(g: GraphBuilder, mode: str, size: Dim, length: Dim, scale: float | None, dtype: DType) -> Node:
    """Return where each of `length` results lies among `size` elements. The modes are named as in ONNX.

    Without a `scale`, it is the ratio of the two sizes.
    """
    places, old, new = g.cast(g.iota(length), dtype), g.dim(size, dtype), g.dim(length, dtype)
    if mode == "align_corners":
        return g.apply("div", g.apply("mul", places, g.dim(size - 1, dtype)), g.dim(dims.maximum(length - 1, 1), dtype))
    scale = scale or dims.whole_factor(length, size)
    factor = g.const(scale, dtype) if scale else g.apply("div", new, old)
    if mode == "asymmetric":
        return g.apply("div", places, factor)
    centers = g.apply("div", g.apply("add", places, 0.5), factor)
    match mode:
        case "tf_half_pixel_for_nn":
            return centers
        case "half_pixel":
            return g.apply("sub", centers, 0.5)
        case "pytorch_half_pixel":
            return g.apply("select", g.apply("less", 1, new), g.apply("sub", centers, 0.5), 0)
        case "half_pixel_symmetric":
            lost = g.apply("sub", 1, g.apply("div", new, g.apply("mul", factor, old)))
            return g.apply("sub", g.apply("add", g.apply("mul", g.apply("mul", old, 0.5), lost), centers), 0.5)
    raise ModelError(f"{mode!r} is no way to transform coordinates")


def repeat(g: GraphBuilder, x: Node, axis: int, times: int) -> Node:
    """Repeat each element along an axis, which is all that a nearest upsampling by a whole factor does."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = g.expand(g.unsqueeze(x, [axis + 1]), (*before, size, times, *after))
    return g.reshape(spread, (*before, size * times, *after))


def pick(g: GraphBuilder, x: Node, axis: int, places: Node) -> Node:
    """Take the elements at whole coordinates along an axis, or at the edge that a coordinate lies beyond."""
    return g.gather(x, g.apply("materialize", _clamped(g, places, x.shape[axis])), axis)


def nearest_by_step(g: GraphBuilder, x: Node, axis: int, length: Dim, step: Operand | None, shift: float = 0) -> Node:
    """Take element floor((i + shift) * step) for result i, in the float32 of PyTorch and Paddle, which decides ties.

    Without a `step`, it is the ratio of the two sizes.
    """
    times = dims.whole_factor(length, g.shape(x)[axis])
    if times and step in (None, 1 / times) and float(np.float32(1 / times)) >= 1 / times:
        return repeat(g, x, axis, times)
    ratio = step or g.apply("div", g.dim(x.shape[axis], DType.F32), g.dim(length, DType.F32))
    places = g.apply("mul", g.apply("add", g.cast(g.iota(length), DType.F32), shift), ratio)
    return pick(g, x, axis, g.apply("floor", places))


def interpolate(g: GraphBuilder, x: Node, axis: int, places: Node, kind: Filter) -> Node:
    """Return the values at fractional coordinates along an axis, in the type that computes x."""
    if not x.dtype.is_float:
        raise UnsupportedError("integers are compiled only for the nearest element")
    if len(kind.taps) > _MAX_TAPS:
        raise UnsupportedError(f"its filter has more than {_MAX_TAPS} taps")
    wide, base = composites.widen(g, x), g.apply("floor", places)
    if _is_interpolated(wide) and dims.typical(places.shape[0]) >= dims.typical(x.shape[axis]):
        wide = g.apply("materialize", wide)  # Or each tap along this axis would repeat all those along the last one.
    fraction = g.cast(g.apply("sub", places, base), wide.dtype)
    # The sums are whole already. Saying so keeps the reference's intervals from spanning two indices.
    neighbours = [g.apply("rint", g.apply("add", base, tap)) for tap in kind.taps]
    weights = [kind.weight(g, g.apply("sub", fraction, tap)) for tap in kind.taps]
    if kind.excludes_outside:
        pairs = zip(neighbours, weights, strict=True)
        weights = [g.apply("select", _is_inside(g, place, x.shape[axis]), weight, 0) for place, weight in pairs]
    total = reduce(partial(g.apply, "add"), weights)
    shares = (g.unsqueeze(g.apply("materialize", g.apply("div", it, total)), range(1, x.rank - axis)) for it in weights)
    terms = (g.apply("mul", pick(g, wide, axis, it), share) for it, share in zip(neighbours, shares, strict=True))
    return reduce(partial(g.apply, "add"), terms)


def _is_interpolated(x: Node) -> bool:
    """Return whether this is a weighted sum of gathers, as `interpolate` gives."""
    return x.op == "add" and any(it.op == "gather" for term in x.inputs if term.op == "mul" for it in term.inputs)


def grid_sample(
    g: GraphBuilder, x: Node, grid: Node, kind: Filter | Nearest, padding: str, aligns_corners: bool
) -> Node:
    """Sample [batch, channels, *space] at the points of [batch, *places, axes], which list the last axis first.

    `padding` is "zeros", "border" or "reflection".
    """
    if x.rank < 3 or grid.rank != x.rank:
        raise ModelError(f"its input and grid must have one rank of at least 3, but have {x.rank} and {grid.rank}")
    if padding not in ("zeros", "border", "reflection"):
        raise ModelError(f"its padding must be zeros, border or reflection, not {padding!r}")
    if not x.dtype.is_float:
        raise UnsupportedError("only floats are compiled")
    g.constraints.unify(x.shape[0], grid.shape[0])
    g.constraints.unify(grid.shape[-1], x.rank - 2)
    (batch, channels, *space), places = g.shape(x), g.shape(grid)[1:-1]
    points = g.reshape(composites.widen(g, grid), (batch, dims.product(places), len(space)))
    offsets, shares = [], []
    for axis, size in enumerate(space):
        point = g.transpose(g.slice(points, 2, len(space) - 1 - axis, 1), (0, 2, 1))
        neighbours, weights = _neighbours(g, point, size, kind, padding, aligns_corners)
        spread = partial(g.unsqueeze, axes=[1 + other for other in range(len(space)) if other != axis])
        stride = g.dim(dims.product(space[axis + 1 :]), DType.I32)
        offsets.append(spread(g.apply("mul", _clamped(g, neighbours, size), stride)))
        shares.append(spread(g.cast(g.apply("select", _is_inside(g, neighbours, size), weights, 0), x.dtype.compute)))
    g.constraints.require("at_most", dims.product(space), _MAX_SIZE, "to be indexed in int32")
    offset, share = (
        g.unsqueeze(g.apply("materialize", reduce(partial(g.apply, op), parts)), [-1])
        for op, parts in (("add", offsets), ("mul", shares))
    )
    pixels = g.reshape(to_channels_last(g, composites.widen(g, x)), (batch, dims.product(space), channels))
    # A tap outside has no share, and must not make a NaN of an infinity at the edge.
    terms = g.apply("select", g.apply("equal", share, 0), 0, g.apply("mul", g.gather_nd(pixels, offset, 1), share))
    sums = g.reshape(g.reduce("sum", terms, range(1, x.rank - 1)), (batch, *places, channels))
    return to_channels_first(g, g.cast(sums, x.dtype))


def _neighbours(
    g: GraphBuilder, point: Node, size: Dim, kind: Filter | Nearest, padding: str, aligns_corners: bool
) -> tuple[Node, Node]:
    """Return the coordinates and weights of each point's taps along one axis, as [batch, taps, points]."""
    extent = g.dim(size - 1 if aligns_corners else size, point.dtype)
    edge = 0 if aligns_corners else -0.5

    def padded(place: Node) -> Node:
        if padding == "reflection":
            period = g.apply("maximum", g.apply("mul", extent, 2), 1)
            phase = g.apply("rem", g.apply("abs", g.apply("sub", place, edge)), period)
            place = g.apply("add", g.apply("minimum", phase, g.apply("sub", period, phase)), edge)
        return place if padding == "zeros" else composites.clip(g, place, 0, g.dim(size - 1, place.dtype))

    place = g.apply("add", g.apply("mul", g.apply("mul", g.apply("add", point, 1), extent), 0.5), edge)
    if isinstance(kind, Nearest):
        place = g.apply("rint", place) if kind.rounds_first else place
        return g.apply("rint", padded(place)), g.const(1, place.dtype, place.shape)
    place = padded(place) if kind.cubic is None else place  # A cubic pads each of its taps instead.
    taps = g.apply("add", g.unsqueeze(g.cast(g.iota(len(kind.taps)), place.dtype), [1]), kind.taps.start)
    neighbours = g.apply("rint", g.apply("add", g.apply("floor", place), taps))  # The reference then knows it is whole.
    weights = kind.weight(g, g.apply("sub", place, neighbours))
    return neighbours if kind.cubic is None else g.apply("rint", padded(neighbours)), weights


def _clamped(g: GraphBuilder, places: Node, size: Dim) -> Node:
    """Return whole coordinates as indices within an axis. They are clipped as integers, so that a NaN gives one too."""
    g.constraints.require("at_most", size, _MAX_SIZE, "to be indexed in int32")
    return composites.clip(g, g.cast(places, DType.I32), 0, g.dim(size - 1, DType.I32))


def _is_inside(g: GraphBuilder, places: Node, size: Dim) -> Node:
    return g.apply("and", g.apply("less_equal", 0, places), g.apply("less", places, g.dim(size, places.dtype)))


def _polynomial(g: GraphBuilder, x: Node, coefficients: Sequence[float]) -> Operand:
    """Evaluate by Horner's rule. The highest power comes first."""
    result: Operand = coefficients[0]
    for coefficient in coefficients[1:]:
        result = g.apply("add", g.apply("mul", x, result), coefficient)
    return result
