"""Paddle's interpolations, and its sampling at a grid."""

from functools import partial

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.paddle.call import Call, Converter
from cinn_ray.frontends.paddle.convolution import in_any_layout
from cinn_ray.graph import resampling
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import Node
from cinn_ray.graph.resampling import CUBIC_COEFFICIENT, Filter, Nearest
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


def _targets(g: GraphBuilder, call: Call, x: Node) -> list[tuple[Dim, float | None]]:
    """Return the length of each spatial axis, and its scale if one is given."""
    space = g.shape(x)[2:]
    if given := next((at for at in (2, 1) if call.inputs[at]), None):
        return [(dims.canonical(length), None) for length in call.values(given)]
    scales = call.values(3) if call.inputs[3] else call.get("scale")
    if not scales:
        return [(call.need(f"out_{letter}"), None) for letter in "dhw"[-len(space) :]]
    scales = list(scales) * (len(space) if len(scales) == 1 else 1)
    lengths = [resampling.scaled_size(g, size, scale) for size, scale in zip(space, scales, strict=False)]
    return list(zip(lengths, scales, strict=False))


def _interpolate(kind: Filter | None, g: GraphBuilder, call: Call, x: Node) -> Node:
    targets, space = _targets(g, call, x), g.shape(x)[2:]
    if len(targets) != len(space):
        raise ModelError(f"it needs a size or a scale for each of {len(space)} axes, but has {len(targets)}")
    if tuple(length for length, _ in targets) == space:
        return x
    # Paddle copies an image whose size stays, which a scale between 1 and 2 allows.
    growth = dims.total(dims.maximum(new - old, old - new) for (new, _), old in zip(targets, space, strict=True))
    is_copy = g.apply("equal", g.dim(growth), 0)
    for axis, (length, scale) in reversed(list(enumerate(targets, 2))):
        size, may_copy = x.shape[axis], scale is not None and 1 < scale < 2
        if kind and (length != size or scale not in (None, 1)):
            places = resampling.coordinates(g, _mode(call, kind), size, length, scale, DType.F64)
            if not call.get("align_corners") and not dims.whole_factor(length, size):
                # Paddle's step between results is 0 if there is only one.
                places = g.apply("select", g.apply("equal", g.dim(length), 1), -0.5, places)
            if may_copy:
                places = g.apply("select", is_copy, g.cast(g.iota(length), DType.F64), places)
            x = resampling.interpolate(g, x, axis, places, kind)
        elif not kind and call.get("align_corners"):
            raise UnsupportedError("the nearest element is not compiled with align_corners")
        elif not kind:
            step = g.apply("select", is_copy, 1, g.const(1 / scale, DType.F32)) if scale and may_copy else None
            x = resampling.nearest_by_step(g, x, axis, length, step or (scale and 1 / scale))
    return x


def _mode(call: Call, kind: Filter) -> str:
    if call.get("align_corners"):
        return "align_corners"
    return "asymmetric" if call.get("align_mode") and not kind.cubic else "half_pixel"


def _grid_sample(g: GraphBuilder, call: Call) -> Node:
    filters: dict[str, Filter | Nearest] = {"nearest": Nearest(), "bilinear": Filter()}
    method = call.need("mode")
    if method not in filters:
        raise ModelError(f"its mode must be nearest or bilinear, not {method!r}")
    padding, aligns_corners = call.need("padding_mode"), call.need("align_corners")
    return resampling.grid_sample(g, call[0], call[1], filters[method], padding, aligns_corners)


_FILTERS = {
    "nearest": None,
    "bicubic": Filter(CUBIC_COEFFICIENT),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), Filter()),
}
CONVERTERS: dict[str, Converter] = {
    **{f"{name}_interp": partial(in_any_layout, partial(_interpolate, kind)) for name, kind in _FILTERS.items()},
    "grid_sample": _grid_sample,
}
