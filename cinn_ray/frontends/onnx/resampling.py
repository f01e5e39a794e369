"""ONNX's Resize, Upsample and GridSample."""

from collections.abc import Sequence
from typing import NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.call import Call, Converter
from cinn_ray.graph import resampling
from cinn_ray.graph.builder import GraphBuilder, normalize_axis
from cinn_ray.graph.node import Node
from cinn_ray.graph.resampling import CUBIC_COEFFICIENT, Filter, Nearest
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_CROP = "tf_crop_and_resize"
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_TIE = 1e-6  # onnxruntime takes a coordinate that is this close to the middle of two elements for a tie.
# With these, upsampling by a whole factor repeats each element.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (mode, rounding)
    for mode in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}
_SAMPLERS: dict[str, Filter | Nearest] = {
    "nearest": Nearest(rounds_first=True),
    "linear": Filter(),
    "cubic": Filter(CUBIC_COEFFICIENT),
}


class _Target(NamedTuple):
    """What becomes of one axis."""

    axis: int
    length: Dim
    scale: float | None  # Without one, it is the ratio of the sizes.


def _resize(g: GraphBuilder, call: Call) -> Node:
    x, mode = call[0], _text(call, "coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    targets, masks = _targets(g, call), []
    for number, target in sorted(enumerate(targets), key=lambda it: -it[1].axis):
        axis, length, scale = target
        if mode == _CROP:
            places = _cropped(g, call, number, len(targets), target)
            last = g.dim(x.shape[axis] - 1, places.dtype)
            is_outside = g.apply("or", g.apply("less", places, 0), g.apply("less", last, places))
            masks.append(g.unsqueeze(is_outside, range(1, x.rank - axis)))
            x = _resize_axis(g, call, x, target, mode, places)
        elif length != g.shape(x)[axis] or scale not in (None, 1):
            x = _resize_axis(g, call, x, target, mode)
    for is_outside in masks:
        x = g.apply("select", is_outside, g.cast(g.const(call.get("extrapolation_value", 0), DType.F32), x.dtype), x)
    return g.cast(x, call[0].dtype)


def _resize_axis(g: GraphBuilder, call: Call, x: Node, target: _Target, mode: str, places: Node | None = None) -> Node:
    (axis, length, scale), size, method = target, g.shape(x)[target.axis], _text(call, "mode", "nearest")
    times = dims.whole_factor(length, size) or 0
    is_whole = times > 0 and scale in (None, times)
    factor = times if is_whole else scale
    if mode == "pytorch_half_pixel" and (is_whole or dims.is_nonnegative(length - 2)):
        mode = "half_pixel"

    def coordinates(dtype: DType) -> Node:
        return places or resampling.coordinates(g, mode, size, length, scale, dtype)

    if method != "nearest":
        ratio = factor or (length / size if dims.is_static(length) and dims.is_static(size) and size else None)
        return resampling.interpolate(g, x, axis, coordinates(DType.F64), _filter(call, method, ratio))
    before_11 = "ceil" if scale and scale < 1 else "floor"
    rounding = _text(call, "nearest_mode", "round_prefer_floor" if call.opset > 10 else before_11)
    if rounding not in _ROUNDINGS:
        raise ModelError(f"its nearest_mode must be one of {', '.join(_ROUNDINGS)}, not {rounding!r}")
    if is_whole and (mode, rounding) in _REPEATING:
        return resampling.repeat(g, x, axis, times)
    # onnxruntime finds these in float32, whose rounding decides ties.
    return resampling.pick(g, x, axis, _rounded(g, coordinates(DType.F32), rounding))


def _rounded(g: GraphBuilder, places: Node, rounding: str) -> Node:
    if rounding in ("floor", "ceil"):
        return g.apply(rounding, places)
    below = g.apply("floor", places)
    past_middle = g.apply("sub", g.apply("sub", places, below), 0.5)
    goes_up = g.apply("less", _TIE if rounding == "round_prefer_floor" else -_TIE, past_middle)
    return g.apply("add", below, g.cast(goes_up, places.dtype))


def _filter(call: Call, method: str, ratio: float | None) -> Filter:
    if method not in ("linear", "bilinear", "cubic"):
        raise ModelError(f"its mode must be nearest, linear or cubic, not {method!r}")
    if call.get("antialias") and not ratio:
        raise UnsupportedError("with antialias, its scales must not depend on a dynamic dim")
    cubic = call.get("cubic_coeff_a", CUBIC_COEFFICIENT) if method == "cubic" else None
    return Filter(cubic, bool(call.get("exclude_outside")), min(ratio, 1) if ratio and call.get("antialias") else 1)


def _cropped(g: GraphBuilder, call: Call, number: int, count: int, target: _Target) -> Node:
    """Return the coordinates of the results along one axis of the region of interest."""
    if (roi := call.optional(1)) is None or roi.shape == (0,):
        raise UnsupportedError(f"{_CROP} is compiled only with a roi")
    g.constraints.unify(dims.product(roi.shape), 2 * count)
    region, last = g.reshape(g.cast(roi, DType.F32), [2 * count]), g.dim(call[0].shape[target.axis] - 1, DType.F32)
    start, end = (g.slice(region, 0, at, 1) for at in (number, count + number))
    steps = g.apply("mul", g.apply("mul", g.cast(g.iota(target.length), DType.F32), g.apply("sub", end, start)), last)
    spread = g.apply("add", g.apply("mul", start, last), g.apply("div", steps, g.dim(target.length - 1, DType.F32)))
    middle = g.apply("mul", g.apply("mul", g.apply("add", start, end), 0.5), last)
    return g.apply("select", g.apply("less", 1, g.dim(target.length)), spread, middle)


def _targets(g: GraphBuilder, call: Call) -> list[_Target]:
    shape = g.shape(call[0])
    axes = [normalize_axis(axis, len(shape)) for axis in call.get("axes") or range(len(shape))]
    has_sizes = (sizes := call.optional(3)) is not None and sizes.shape != (0,)
    values = call.values(3) if has_sizes else call.values(2 if call.opset > 10 else 1, "scales")
    if len(values) != len(axes) or len(set(axes)) != len(axes):
        raise ModelError(f"it needs a scale or a size for each of {len(axes)} distinct axes, but has {len(values)}")
    if not has_sizes:
        return [
            _Target(axis, resampling.scaled_size(g, shape[axis], it), it) for axis, it in zip(axes, values, strict=True)
        ]
    if (policy := _text(call, "keep_aspect_ratio_policy", "stretch")) == "stretch":
        return [_Target(axis, dims.canonical(it), None) for axis, it in zip(axes, values, strict=True)]
    return _keeping_aspect(policy, axes, [shape[axis] for axis in axes], values)


def _keeping_aspect(policy: str, axes: Sequence[int], sizes: Sequence[Dim], limits: Sequence[Dim]) -> list[_Target]:
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"its keep_aspect_ratio_policy must be stretch, not_larger or not_smaller, not {policy!r}")
    if not all(dims.is_static(it) and it > 0 for it in (*sizes, *limits)):
        raise UnsupportedError("to keep the aspect ratio, its sizes must be positive constants")
    scale = (min if policy == "not_larger" else max)(new / old for old, new in zip(sizes, limits, strict=True))
    return [_Target(axis, int(scale * size + 0.5), scale) for axis, size in zip(axes, sizes, strict=True)]


def _grid_sample(g: GraphBuilder, call: Call) -> Node:
    method = _text(call, "mode", "linear")
    if method.removeprefix("bi") not in _SAMPLERS:
        raise ModelError(f"its mode must be nearest, linear or cubic, not {method!r}")
    kind, padding = _SAMPLERS[method.removeprefix("bi")], _text(call, "padding_mode", "zeros")
    return resampling.grid_sample(g, call[0], call[1], kind, padding, bool(call.get("align_corners")))


def _text(call: Call, name: str, default: str) -> str:
    return str(call.get(name, default.encode()).decode())


CONVERTERS: dict[str, Converter] = {"GridSample": _grid_sample, "Resize": _resize, "Upsample": _resize}
