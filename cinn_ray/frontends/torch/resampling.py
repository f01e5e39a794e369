"""ATen's upsampling, which also shrinks, and its sampling at a grid."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cinn_ray.dtypes import DType
from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch.call import Call, Converter
from cinn_ray.graph import resampling
from cinn_ray.graph.node import Node
from cinn_ray.graph.resampling import CUBIC_COEFFICIENT, Filter, Nearest
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_CUBIC = Filter(CUBIC_COEFFICIENT)


def _axes(call: Call, x: Node, scales: Sequence[Any]) -> list[tuple[int, Dim, float | None]]:
    """Return each spatial axis, the last first, with its length and any scale."""
    if len(scales) == 1 and not isinstance(scales[0], float):  # The overload `vec` takes one list, or None.
        scales = scales[0] or [None] * (x.rank - 2)
    if not all(isinstance(it, float | None) for it in scales):
        raise UnsupportedError("its scales are not constants")
    found = [(axis, call.shape[axis], scale if scale and scale > 0 else None) for axis, scale in enumerate(scales, 2)]
    if any(it and it != int(it) and not _surely_changes(x.shape[axis], length, it) for axis, length, it in found):
        # PyTorch's kernels disagree on whether the scale counts then.
        raise UnsupportedError("its scale may leave a size as it is, or exactly double it")
    return found[::-1]


def _nearest(shift: float, call: Call, x: Node, _: Any, *scales: Any) -> Node:
    for axis, length, scale in _axes(call, x, scales):
        x = resampling.nearest_by_step(call.g, x, axis, length, scale and 1 / scale, shift)
    return x


def _interpolate(kind: Filter, call: Call, x: Node, _: Any, aligns_corners: bool, *scales: Any) -> Node:
    for axis, length, scale in _axes(call, x, scales):
        if length != x.shape[axis]:
            mode = "align_corners" if aligns_corners else "half_pixel"
            places = resampling.coordinates(call.g, mode, x.shape[axis], length, scale, DType.F64)
            x = resampling.interpolate(call.g, x, axis, places, kind)
    return x


def _surely_changes(size: Dim, length: Dim, scale: float) -> bool:
    return scale < 1 or scale >= 3 or (dims.is_static(size) and length not in (size, 2 * size))


def _grid_sample(call: Call, x: Node, grid: Node, method: int, padding: int, aligns_corners: bool) -> Node:
    if not (0 <= method < 3 and 0 <= padding < 3) or (method == 2 and x.rank != 4) or x.dtype is not grid.dtype:
        raise UnsupportedError("its modes or types are out of range")
    kind, edge = (Filter(), Nearest(), _CUBIC)[method], ("zeros", "border", "reflection")[padding]
    return resampling.grid_sample(call.g, x, grid, kind, edge, aligns_corners)


_UPSAMPLINGS: dict[str, Converter] = {
    **{f"upsample_nearest{count}d": partial(_nearest, 0) for count in (1, 2, 3)},
    **{f"_upsample_nearest_exact{count}d": partial(_nearest, 0.5) for count in (1, 2, 3)},
    **{f"upsample_{name}": partial(_interpolate, Filter()) for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(_interpolate, _CUBIC),
}
CONVERTERS: dict[str, Converter] = {
    **{f"{name}.{overload}": it for name, it in _UPSAMPLINGS.items() for overload in ("default", "vec")},
    "grid_sampler.default": _grid_sample,
}
