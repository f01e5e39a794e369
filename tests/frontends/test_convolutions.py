"""The forms of ONNX's transposed, quantized and fused convolutions, and the nodes that are refused."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cinn_ray.errors import InputError, ModelError
from cinn_ray.graph.node import topological
from tests.frontends.test_quantized import codes, contractions, model_of, scales
from tests.helpers import EXHAUSTIVE, assert_within_reference, build, expected_bounds, graph_of, planned, random


def session(model):
    options = onnxruntime.SessionOptions()  # Fused, its integer products saturate on some processors.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def outputs(model, feeds, runs_kernels):
    """What the kernels give, or else the reference evaluator, which takes no compiler."""
    if runs_kernels or EXHAUSTIVE:
        return [build(model, has_buckets=False).run(each)["y"] for each in feeds]
    return [expected_bounds(model, each)["y"].low for each in feeds]


def images(channels, rank, draw=random):
    return [{"x": draw(batch, channels, *space[:rank])} for batch, *space in [(2, 5, 4, 3), (1, 6, 7, 4)]]


def signature(dtype, channels, rank):
    return f"({dtype}[b, {channels}, {', '.join('hwd'[:rank])}] x) => (y)"


# The shape of the weights, the groups, and the other attributes.
TRANSPOSED = {
    "overlapping": ((5, 3, 4, 3), 1, "strides = [2, 2], pads = [1, 0, 2, 1], output_padding = [1, 0]"),
    "tiling": ((3, 5, 2, 3), 1, "strides = [2, 3], pads = [1, 0, 0, 0], output_padding = [0, 2]"),
    "gaps": ((3, 2, 2), 1, "strides = [5]"),
    "dilated": ((2, 2, 3, 2), 1, "strides = [2, 4], dilations = [3, 2]"),
    "groups": ((6, 2, 3, 1, 2), 3, "strides = [1, 2, 2]"),
    "depthwise": ((3, 2, 4), 3, "strides = [2], pads = [1, 1]"),
    "upper": ((2, 1, 3, 4), 1, 'strides = [2, 1], auto_pad = "SAME_UPPER"'),
    "lower": ((2, 1, 3, 4), 1, 'strides = [2, 1], auto_pad = "SAME_LOWER"'),
    "output_shape": ((2, 1, 3, 3), 1, "strides = [3, 3], output_shape = [15, 13]"),
}


@pytest.mark.parametrize("case", TRANSPOSED)
def test_each_kind_of_transposed_convolution(case):
    shape, groups, attributes = TRANSPOSED[case]
    body = f"y = ConvTranspose<group = {groups}, {attributes}>(x, k, bias)"
    text, feeds = signature("float", shape[0], len(shape) - 2), images(shape[0], len(shape) - 2)
    model = model_of(f"{text} {{ {body} }}", 21, k=random(*shape), bias=random(shape[1] * groups))
    for each, got in zip(feeds, outputs(model, feeds, case in ("overlapping", "tiling")), strict=True):
        assert_allclose(got, session(model).run(None, each)[0].astype(got.dtype), atol=1e-4, strict=True)
    assert ("gather" in {node.op for node in topological(graph_of(model).outputs.values())}) == (case != "tiling")


def test_an_infinite_weight_reaches_only_the_outputs_that_it_is_spread_to():
    k = np.float32([[[np.inf, 1, 2]], [[0, 0, 0]]])
    model = model_of(f"{signature('float', 2, 1)} {{ y = ConvTranspose<strides = [2]>(x, k) }}", k=k)
    (y,) = outputs(model, [{"x": np.ones((1, 2, 2), np.float32)}], runs_kernels=True)
    assert y.tolist() == [[[np.inf, 1, np.inf, 1, 2]]]


def exact_convolution(x, k, attributes):
    model = model_of(f"{signature('float', x.shape[1], 2)} {{ y = Conv<{attributes}>(x, k) }}", 21, k=np.float32(k))
    return session(model).run(None, {"x": np.float32(x)})[0].astype(np.int32)  # These sums stay below 2 ** 24.


@pytest.mark.parametrize(
    ("x_type", "k_type", "shape", "groups", "zeros"),
    [
        (np.uint8, np.int8, (5, 6, 3, 3), 1, "xz"),
        (np.int8, np.uint8, (4, 3, 2, 3), 2, "xz, kz"),
        (np.uint8, np.uint8, (12, 1, 3, 3), 6, "xz, kz"),
        (np.int8, np.int8, (3, 6, 1, 1), 1, ", kz"),
    ],
)
def test_integer_convolutions_are_exact(x_type, k_type, shape, groups, zeros):
    attributes, k = f"group = {groups}, pads = [1, 0, 2, 1], strides = [1, 2]", codes(k_type, *shape)
    xz, kz = codes(x_type, 1)[0], codes(k_type, shape[0])
    text = f"{signature(x_type.__name__, 6, 2)} {{ y = ConvInteger<{attributes}>(x, k, {zeros}) }}"
    feeds = images(6, 2, lambda *sizes: codes(x_type, *sizes))
    for each, got in zip(feeds, outputs(model_of(text, k=k, xz=xz, kz=kz), feeds, runs_kernels=False), strict=True):
        x = np.int32(each["x"]) - int(xz) * ("xz" in zeros)
        assert_array_equal(
            got, exact_convolution(x, np.int32(k) - kz[:, None, None, None] * ("kz" in zeros), attributes)
        )


def test_qlinear_conv_scales_each_filter():
    k, ks, bias, pads = codes(np.int8, 5, 3, 3, 3), scales(5), np.int32(random(5) * 9999), "pads = [1, 1, 1, 1]"
    text = f"{signature('uint8', 3, 2)} {{ y = QLinearConv<{pads}>(x, s, z, k, ks, kz, ys, z, bias) }}"
    s, ys, z = np.float32(0.02), np.float32(0.2), np.uint8(120)
    model, x = model_of(text, s=s, z=z, k=k, ks=ks, kz=np.int8(0), ys=ys, bias=bias), codes(np.uint8, 2, 3, 5, 4)
    sums = exact_convolution(np.int32(x) - z, k, pads) + bias[:, None, None]
    expected = np.clip(np.rint(np.float32(sums) * (s * ks / ys)[:, None, None]) + z, 0, 255)
    assert_array_equal(outputs(model, [{"x": x}], runs_kernels=True)[0], np.uint8(expected), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "body",
    [
        "QLinearAdd(x, s, z, k, ks, yz, ys, yz)",
        "QLinearMul(k, ks, yz, x, s, z, ys)",
        "QLinearGlobalAveragePool(x, s, z, ks, yz)",
        "QLinearGlobalAveragePool<channels_last = 1>(x, s, z, ks, yz)",
    ],
)
def test_the_ops_between_quantized_convolutions_give_onnxruntimes_codes(body, dtype):
    weights = {"s": np.float32(0.0213), "ks": np.float32(0.0171), "ys": np.float32(0.0379), "k": codes(dtype, 3, 1, 1)}
    text = f"{signature(dtype.__name__, 3, 2)} {{ y = com.microsoft.{body} }}"
    model, feeds = model_of(text, 21, z=dtype(99), yz=dtype(57), **weights), {"x": codes(dtype, 2, 3, 5, 4)}
    assert not planned(model).library_ops
    assert_array_equal(outputs(model, [feeds], runs_kernels=False)[0], session(model).run(None, feeds)[0])


@pytest.mark.parametrize(("axis", "dtype"), [(0, "int8"), (1, "float32")])
def test_dequantized_operands_are_summed_as_integers_if_each_sum_has_one_scale(axis, dtype):
    body = f"""a = DequantizeLinear(x, s, z)  k = DequantizeLinear<axis = {axis}>(kq, ks)
        y = Conv<pads = [1, 1, 1, 1]>(a, k, bias)"""
    weights = {"s": np.float32(0.02), "z": np.uint8(99), "kq": codes(np.int8, 4, 4, 3, 3), "ks": scales(4)}
    model = model_of(f"{signature('uint8', 4, 2)} {{ {body} }}", 21, bias=random(4), **weights)
    assert contractions(model) == [("dot", dtype)]
    feeds = {"x": codes(np.uint8, 2, 4, 5, 3)}
    assert_allclose(outputs(model, [feeds], runs_kernels=False)[0], session(model).run(None, feeds)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Relu", ""),
        ("Tanh", ""),
        ("Sigmoid", ""),
        ("LeakyRelu", "0.3"),
        ("Clip", "-1.0, 2.0"),
        ("HardSigmoid", "0.3, 0.4"),
    ],
)
def test_a_fused_convolution_adds_its_residual_before_the_activation(name, parameters):
    attributes = f'activation = "{name}", pads = [1, 1]' + f", activation_params = [{parameters}]" * bool(parameters)
    text = f"{signature('float', 3, 1)} {{ y = com.microsoft.FusedConv<{attributes}>(x, k, bias, x) }}"
    model, feeds = model_of(text, 21, k=random(3, 3, 3), bias=random(3)), {"x": random(2, 3, 5)}
    assert not planned(model).library_ops
    assert_allclose(outputs(model, [feeds], runs_kernels=False)[0], session(model).run(None, feeds)[0], atol=1e-4)


def test_half_types_are_summed_in_float32():
    body = "c = Conv(x, k, bias)  y = ConvTranspose<strides = [2]>(c, k, bias)"
    weights = {"k": random(3, 3, 3, dtype=np.float16), "bias": random(3, dtype=np.float16)}
    model, feeds = model_of(f"{signature('float16', 3, 1)} {{ {body} }}", **weights), random(2, 3, 9, dtype=np.float16)
    dots = [node for node in topological(graph_of(model).outputs.values()) if node.op == "dot"]
    assert [(node.inputs[0].dtype, node.dtype) for node in dots] == [("float16", "float32")] * 2
    assert_within_reference(model, {"x": feeds}, build(model, has_buckets=False).run({"x": feeds}))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Conv<kernel_shape = [2, 2]>(x, k)", r"kernel_shape is \[2, 2\], but its weights have \[3, 3\]"),
        ("Conv(x, k, one)", "needs 1 and 4 to be equal"),
        ("Conv(x, k, k)", "bias must be a vector"),
        ("Conv(x, one)", "one rank of at least 3"),
        ("Conv(x, half)", "floats of one type"),
        ("Conv<group = 2>(x, k)", "needs 4 and 8 to be equal"),
        ("Conv<strides = [0, 1]>(x, k)", "must be positive"),
        ('Conv<auto_pad = "FULL">(x, k)', "not 'FULL'"),
        ("ConvTranspose<group = 3>(x, k)", "4 channels do not divide into 3 groups"),
        ("ConvTranspose<output_shape = [9]>(x, k)", "must each have 2 sizes"),
    ],
)
def test_a_malformed_node_is_named(body, message):
    k = random(4, 4, 3, 3)
    with pytest.raises(ModelError, match=message):
        planned(model_of(f"{signature('float', 4, 2)} {{ y = {body} }}", 21, k=k, one=random(1), half=np.float16(k)))


def test_an_input_must_have_room_for_the_kernel():
    model = model_of(f"{signature('float', 1, 1)} {{ y = Conv<strides = [4]>(x, k) }}", k=random(1, 1, 3))
    with pytest.raises(InputError, match=r"3 to be at most h \(since its kernel must fit"):
        build(model, has_buckets=False).run({"x": random(1, 1, 2)})


@pytest.mark.parametrize(
    ("op", "weights"),
    [
        ("Conv", "f, 2, 3"),
        ("Conv", "2, 2, t"),
        ("ConvTranspose", "2, f, 3"),
        ('ConvTranspose<strides = [4], auto_pad = "SAME_UPPER">', "2, 2, 3"),
    ],
)
def test_forms_that_go_to_the_fallback(op, weights):
    model = model_of(f"(float[b, 2, h] x, float[{weights}] k) => (float[b, c, w] y) {{ y = {op}(x, k) }}", 21)
    assert planned(model).library_ops == {model.graph.node[0].op_type: 1}
