"""Resize and GridSample, against onnxruntime's."""

from itertools import product

import numpy as np
import onnxruntime
import pytest

from cinn_ray.errors import ModelError
from tests.helpers import EXHAUSTIVE, build, expected_bounds, parse, planned, random

MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
METHODS = [f'nearest_mode = "{it}"' for it in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
METHODS += ['mode = "linear"', 'mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5']
SIZES = [(5, 10), (12, 4), (2, 20)]
KINDS = [("linear", 2), ("nearest", 3), ("cubic", 2), ("linear", 3)]
PADDINGS = ["zeros", "border", "reflection"]


def scales(*values):
    return np.array([1, 1, *values], np.float32)


def assert_like_onnxruntime(model, loaded, feeds):
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(loaded.run(feeds)["y"], want, atol=2e-5, strict=True)
    return want


@pytest.mark.parametrize(
    ("method", "mode"), list(product(METHODS, MODES) if EXHAUSTIVE else zip(METHODS[::5], MODES, strict=False))
)
def test_each_way_to_resize(mode, method):
    node = f'y = Resize<coordinate_transformation_mode = "{mode}", {method}>'
    by_scales = parse(f"(float[b, 2, h, w] x) => (y) {{ {node}(x, , s) }}", s=scales(3, 0.7))
    by_sizes = parse(f"(float[b, 2, h, w] x, float[b, 2, p, q] like) => (y) {{ s = Shape(like)  {node}(x, , , s) }}")
    for model, others in ((by_scales, {}), (by_sizes, {"like": random(1, 2, 8, 1)})):
        loaded = build(model)
        for size in SIZES:
            assert_like_onnxruntime(model, loaded, {"x": random(1, 2, *size), **others})


@pytest.mark.parametrize(("kind", "padding"), product(KINDS, PADDINGS) if EXHAUSTIVE else [(KINDS[0], "zeros")])
def test_each_way_to_sample(kind, padding):
    mode, rank = kind
    node = f'y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {rank % 2}>(x, grid)'
    space, places = ", ".join("hwd"[:rank]), ", ".join("pqr"[:rank])
    model = parse(f"(float[b, 9, {space}] x, float[b, {places}, {rank}] grid) => (y) {{ {node} }}")
    feeds = {"x": random(2, 9, *[5, 4, 3][:rank]), "grid": random(2, *[3, 11, 2][:rank], rank)}
    want = assert_like_onnxruntime(model, loaded := build(model), feeds)
    feeds["grid"].flat[:3] = np.nan, np.inf, -1e30  # These must not become indices out of bounds.
    np.testing.assert_allclose(loaded.run(feeds)["y"][1], want[1], atol=2e-5)


def test_a_tie_between_two_samples_is_broken_before_the_point_is_reflected():
    node = 'y = GridSample<mode = "nearest", padding_mode = "reflection">(x, grid)'
    model, places = parse(f"(float[1, 1, 4] x, float[1, p, 1] grid) => (y) {{ {node} }}"), np.arange(-4, 7) + 0.5
    feeds = {"x": np.float32([[[0, 1, 2, 3]]]), "grid": np.float32((2 * places + 1) / 4 - 1).reshape(1, -1, 1)}
    assert build(model).run(feeds)["y"].ravel().tolist() == [3, 1, 1, 0, 0, 2, 2, 3, 3, 1, 1]


def test_a_scale_that_leaves_the_size_as_it_is_still_moves_the_coordinates():
    """onnxruntime copies the input here, against ONNX's formula and its reference implementation."""
    model = parse('(float[4] x) => (y) { y = Resize<mode = "linear">(x, , s) }', s=np.float32([1.2]))
    np.testing.assert_allclose(build(model).run({"x": np.float32([0, 12, 24, 36])})["y"], [0, 9, 19, 29], atol=1e-5)


def test_resizing_between_convolutions_keeps_the_channels_last():
    text = """(float[b, 8, h, w] x) => (y) {
        a = Conv(x, k)  n = Resize(a, , s)  c = Conv(n, k)  r = Resize<mode = "linear">(c, , s)  y = Conv(r, k)
    }"""
    model, feeds = parse(text, k=random(8, 8, 1, 1), s=scales(2, 2)), {"x": random(2, 8, 3, 5)}
    steps = [{it.op for it in group.unsplit.info.body.nodes} for group in planned(model).groups]
    assert sum("transpose" in ops for ops in steps) == 2
    assert sum("gather" in ops for ops in steps) == 2  # One for each axis. Repeating each element is a broadcast.
    assert_like_onnxruntime(model, build(model), feeds)


@pytest.mark.parametrize(
    ("node", "values", "message"),
    [
        ("Resize", (2,), "each of 4 distinct axes"),
        ("Resize", (2, -1), "positive and finite"),
        ('Resize<mode = "area">', (2, 2), "nearest, linear or cubic"),
    ],
)
def test_a_resize_that_makes_no_sense_is_refused(node, values, message):
    with pytest.raises(ModelError, match=message):
        planned(parse(f"(float[b, 2, h, w] x) => (y) {{ y = {node}(x, , s) }}", s=scales(*values)))


@pytest.mark.parametrize(("method", "sizes"), [(METHODS[0], (19, 21)), (METHODS[1], (39, 4))])
def test_a_tie_that_float32_just_misses_is_still_a_tie(method, sizes):
    model = parse(f"(float[14, 14] x) => (y) {{ y = Resize<{method}>(x, , , s) }}", s=np.array(sizes))
    assert_like_onnxruntime(model, build(model), {"x": random(14, 14)})


@pytest.mark.parametrize("roi", ["", "empty"])
def test_a_crop_without_a_region_goes_to_the_fallback(roi):
    node = f'y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, {roi}, s)'
    model = parse(f"(float[b, 2, h, w] x) => (y) {{ {node} }}", s=scales(2, 2), empty=np.zeros(0, np.float32))
    assert planned(model).library_ops == {"Resize": 1}


@pytest.mark.parametrize(("mode", "padding"), list(zip(["linear", "nearest", "cubic"], PADDINGS, strict=True)))
def test_the_reference_bounds_a_sample_tightly(mode, padding):
    node = f'y = GridSample<mode = "{mode}", padding_mode = "{padding}">(x, grid)'
    model = parse(f"(float[1, 2, 4, 4] x, float[1, 3, 3, 2] grid) => (y) {{ {node} }}")
    bounds = expected_bounds(model, {"x": random(1, 2, 4, 4), "grid": random(1, 3, 3, 2) / 4})["y"]
    assert (bounds.high - bounds.low < 1e-3).all()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_the_reference_bounds_an_interpolation_tightly(mode):
    text = f'(float[1, 2, 4, 4] x) => (y) {{ y = Resize<mode = "{mode}">(x, , s) }}'
    bounds = expected_bounds(parse(text, s=np.float32([1, 1, 2, 2])), {"x": random(1, 2, 4, 4)})["y"]
    assert (bounds.high - bounds.low < 1e-4).all()
