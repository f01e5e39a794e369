"""The forms that ops had in older opsets, which ONNX's node tests no longer have."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.helpers import build, expected_bounds, parse, random

CHANNELS = {name: np.abs(random(3, seed=seed)) for seed, name in enumerate("sbmv")}
ACTIVATIONS = {name: np.abs(random(3, 4, seed=seed)) for seed, name in enumerate("sbmv")}


def results(model, x):
    return [bounds.low for bounds in expected_bounds(model, {"x": x}).values()]


@pytest.mark.parametrize(
    ("opset", "node", "weights"),
    [
        (7, "Slice<starts = [1, -3], ends = [1000, -1], axes = [0, 2]>(x)", {}),
        (9, "Slice<starts = [1], ends = [3]>(x)", {}),
        (10, "Slice(x, s, e, a, s)", {"s": np.array([-1]), "e": np.array([0]), "a": np.array([2])}),
        (7, "Pad<pads = [1, 0, -1, 0, 2, 1], value = 1.5>(x)", {}),
        (10, 'Pad<pads = [1, 0, 2, 0, 2, 1], mode = "reflect">(x)', {}),
        (7, "Clip<min = -0.5>(x)", {}),
        (10, "Clip<min = -0.5, max = 0.25>(x)", {}),
        (7, "BatchNormalization(x, s, b, m, v)", CHANNELS),
        (7, "BatchNormalization<spatial = 0>(x, s, b, m, v)", ACTIVATIONS),
        (7, "LogSoftmax(x)", {}),
        (7, "ReduceL2<axes = [0, 2], keepdims = 0>(x)", {}),
        (7, "Unsqueeze<axes = [0, 4]>(x)", {}),
        (18, "GroupNormalization<num_groups = 1>(x, s, b)", {"s": np.float32([2]), "b": np.float32([3])}),
    ],
)
def test_an_old_form_agrees_with_onnxruntime(opset, node, weights):
    model, x = parse(f"(float[n, 3, 4] x) => (float[] y) {{ y = {node} }}", opset, **weights), random(5, 3, 4)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(results(model, x)[0], expected.astype(float), atol=1e-5, strict=True)


def test_batch_normalization_before_opset_14_trains_if_it_has_more_outputs():
    text = """(float[n, 1] x) => (float[n, 1] y, float[1] a, float[1] c, float[1] d, float[1] e) {
        y, a, c, d, e = BatchNormalization<epsilon = 0.0, momentum = 0.5>(x, s, b, m, v) }"""
    model = parse(text, 9, **{name: np.float32([value]) for name, value in zip("sbmv", (3, 1, 7, 10), strict=True)})
    found = np.concatenate(results(model, np.float32([[1], [5]])), axis=None)
    np.testing.assert_allclose(found, [-2, 4, 5, 7, 3, 4], rtol=1e-5)


@pytest.mark.parametrize(("opset", "last"), [(9, [0, 0]), (11, [0, 1])])
def test_one_hot_counts_from_the_end_only_from_opset_11(opset, last):
    text = "(int64[n] x) => (float[n, 2] y) <int64 depth = {2}, float[2] v = {0, 1}> { y = OneHot(x, depth, v) }"
    assert results(parse(text, opset), np.array([0, -1]))[0].tolist() == [[1, 0], last]


def test_erf_of_integers_rounds_towards_zero():
    model = parse("(int32[n] x) => (int32[n] y) { y = Erf(x) }", 9)
    assert build(model).run({"x": [-9, 1, 9]})["y"].tolist() == [-1, 0, 1]


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_constant(places):
    model = parse("(float[n, 1, 1] x) => (float[n, 2, 3] y) { y = Add(x, c) }", 11)
    sparse = onnx.helper.make_sparse_tensor(
        *map(onnx.numpy_helper.from_array, (np.float32([7, 8]), np.array(places))), [2, 3]
    )
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    assert results(model, np.float32([[[1]]]))[0].tolist() == [[[1, 8, 1], [1, 1, 9]]]
