"""Quantized ONNX, against exact statements in numpy. onnxruntime is no oracle for integer sums on every processor."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn_ray
from cinn_ray.errors import InputError, ModelError
from cinn_ray.formats.formulas import evaluate
from cinn_ray.graph.node import topological
from cinn_ray.lowering.contraction.cpu_methods import Method, method_of
from cinn_ray.lowering.contraction.description import describe_contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from tests.helpers import EXHAUSTIVE, build, graph_of, parse, planned, random

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
F32 = np.float32


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.skipif(not EXHAUSTIVE, reason="It is in the exhaustive tier."))


def model_of(text, opset=23, **weights):
    model = parse(text, opset, **{name: np.asarray(value) for name, value in weights.items()})
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def run(model, **feeds):
    return list(build(model, has_buckets=False).run(feeds).values())


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(int(limits.min), int(limits.max) + 1, shape).astype(dtype)


def scales(*shape, dtype=F32):
    return np.asarray(0.01 + np.abs(random(*shape)) / 50, dtype)


def exact(array):
    return array.astype(np.int64)


def pack(nibbles):
    padded = np.pad(nibbles.astype(np.uint8), [(0, 0)] * (nibbles.ndim - 1) + [(0, nibbles.shape[-1] % 2)])
    return padded[..., ::2] | padded[..., 1::2] << 4


def spread(parameter, block, axis, size):
    return np.repeat(parameter, block, axis).take(range(size), axis)


def ops_of(model):
    return [node.op for node in topological(graph_of(model).outputs.values())]


def contractions(model, denied=()):
    nodes = topological(graph_of(model, denied).outputs.values())
    return [(node.op, str(node.inputs[1].dtype)) for node in nodes if "dot" in node.op]


def largest_constant(model):
    """The bytes of the largest tensor that `load` computes or packs."""
    plan = planned(model).plan
    sizes = evaluate(plan["formulas"], [1] * len(plan["dims"]))
    return max((sizes[it["bytes"]] for it in plan["buffers"] if it["kind"] in ("prepared", "matrix")), default=0)


def assert_product(got, a, b, tolerance=4e-6):
    assert np.all(np.abs(got - a.astype(float) @ b) <= tolerance * (np.abs(a).astype(float) @ np.abs(b)))


def dynamically_quantized(x):
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / F32(255) if high > low else F32(1)
    zero = np.rint(np.clip(-low / scale, 0, 255))
    return np.clip(np.rint(x / scale) + zero, 0, 255).astype(np.uint8), scale, zero.astype(np.uint8)


def test_dynamic_quantization_is_bit_for_bit():
    text = "(float[n, m] x) => (uint8[n, m] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    model, x = build(model_of(text), has_buckets=False), random(9, 70)
    ties = np.arange(511, dtype=F32).reshape(7, 73) / 2
    for each in (x, np.abs(x) + 1, -np.abs(x), x * F32(1e30), x * F32(1e-38), x * 0, x[:0], ties, ties - F32(0.5)):
        for got, expected in zip(model.run({"x": each}).values(), dynamically_quantized(each), strict=True):
            assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "attributes", "shape", "block"),
    [
        (np.uint8, "", (), 0),
        (np.int16, "<axis = -1>", (7,), 0),
        (INT4, "<axis = 1, block_size = 2>", (3, 3, 7), 2),
        (UINT4, "", (5,), 0),
    ],
)
def test_a_quantized_pair_rounds_to_even_and_saturates(dtype, attributes, shape, block):
    scale, zero = np.asarray(2.0 ** codes(UINT4, *shape).astype(int) / 256, F32), codes(dtype, *shape)
    text = f"""(float[3, 5, 7] x) => (float[3, 5, 7] y) {{
        q = QuantizeLinear{attributes}(x, s, z)  y = DequantizeLinear{attributes}(q, s, z) }}"""
    model = model_of(text, s=scale, z=zero)
    scale, zero = (
        spread(it, block, 1, 5) if block else it[:, None] if shape == (5,) else it for it in (scale, exact(zero))
    )
    x = (codes(np.int8, 3, 5, 7) / 2 * scale).astype(F32)
    x[0, 0, :4] = np.inf, -np.inf, 1e30, -1e30
    limits = ml_dtypes.iinfo(dtype)
    expected = (np.clip(np.rint(x / scale.astype(float)) + zero, int(limits.min), int(limits.max)) - zero) * scale
    assert_array_equal(run(model, x=x)[0], expected.astype(F32), strict=True)


def test_a_half_scale_rounds_the_quotient_unless_a_precision_is_given():
    text = """(float16[n] x) => (int16[n] y, int16[n] z) {
        y = QuantizeLinear<output_dtype = 5>(x, s)  z = QuantizeLinear<output_dtype = 5, precision = 1>(x, s) }"""
    x, scale = random(200, dtype=np.float16), np.float16(0.00037)
    y, z = run(model_of(text, s=scale), x=x)
    assert_array_equal(y, np.rint(x / scale))
    assert_array_equal(z, np.rint(x.astype(F32) / F32(scale)))
    assert (y != z).any()


@pytest.mark.parametrize(
    ("a_type", "b_type", "a_shape", "b_shape", "a_zeros", "b_zeros"),
    [
        (np.uint8, np.int8, (2, 5, 67), (67, 19), (), (19,)),
        (np.int8, np.uint8, (5, 67), (67, 19), (5,), ()),
        exhaustive(np.int8, np.int8, (2, 5, 9), (2, 9, 3), (2, 5, 1), (2, 1, 3)),
        exhaustive(np.uint8, np.uint8, (9,), (9, 4), (1,), (1,)),
    ],
)
def test_integer_sums_are_exact_for_each_sign_and_form_of_zero_point(
    a_type, b_type, a_shape, b_shape, a_zeros, b_zeros
):
    a, b, za, zb = codes(a_type, *a_shape), codes(b_type, *b_shape), codes(a_type, *a_zeros), codes(b_type, *b_zeros)
    expected = (exact(a) - (za[:, None] if a_zeros == (5,) else za)) @ (exact(b) - zb)
    text = f"({a.dtype}{list(a_shape)} a) => (int32{list(expected.shape)} y) {{ y = MatMulInteger(a, b, za, zb) }}"
    assert_array_equal(run(model_of(text, b=b, za=za, zb=zb), a=a)[0], expected.astype(np.int32), strict=True)


def test_a_centred_zero_point_costs_no_sum_and_the_plan_is_tied_to_it():
    text = "(uint8[n, 8] a, uint8 za) => (int32[n, 300] y) { y = MatMulInteger(a, b, za, zb) }"
    centred, other = (model_of(text, b=codes(np.uint8, 8, 300), zb=np.full(300, z, np.uint8)) for z in (128, 0))
    assert (ops_of(centred).count("sum"), ops_of(other).count("sum")) == (1, 2)
    assert planned(centred).constants.keys() == {"zb"}
    assert planned(centred).constants != planned(other).constants


def test_the_column_sums_of_a_weight_are_taken_at_load():
    text = "(uint8[n, 8] a, uint8 za) => (int32[n, 30] y) { y = MatMulInteger(a, b, za) }"
    made = planned(model_of(text, b=codes(np.int8, 8, 30)))
    assert [bool(group.leaves) for group in made.groups if "sum" in group.unsplit.info.summary] == [False]


def test_layers_that_differ_only_in_their_scales_share_kernels():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z, wz)  f = Cast<to = 1>(i)  m = Mul(s, ws)
        p = Mul(f, m)  r = QuantizeLinear(p, rs, rz)  y = DequantizeLinear(r, rs, rz) }"""
    first, second = (
        planned(model_of(text, w=codes(np.int8, 8, 8), wz=np.int8(k), ws=F32(k), rs=F32(k / 7), rz=np.uint8(k)))
        for k in (3, 5)
    )
    assert first.records.keys() == second.records.keys()


def test_microsofts_integer_products_scale_and_add_a_bias():
    text = """(float[n, 40] x) => (float[n, 6] y, float[n, 6] v) {
        y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, bias)  q, s, z = DynamicQuantizeLinear(x)
        v = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, bias) }"""
    x, w, ws, wz, bias = random(5, 40), codes(np.uint8, 40, 6), scales(6), codes(np.uint8, 6), random(6)
    q, scale, zero = dynamically_quantized(x)
    for got in run(model_of(text, w=w, ws=ws, wz=wz, bias=bias), x=x):
        assert_allclose(got, (exact(q) - zero) @ (exact(w) - wz) * float(scale) * ws + bias, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("bits", "terms", "zeros", "level", "dtype"),
    [
        (4, 64, None, 0, F32),
        (4, 75, "packed", 4, F32),
        (8, 75, "packed", 1, F32),
        exhaustive(8, 64, None, 4, F32),
        exhaustive(4, 75, "float", 4, F32),
        exhaustive(4, 64, "packed", 2, np.float16),
    ],
)
def test_matmul_nbits(bits, terms, zeros, level, dtype):
    width, block, code_type = 19, 16, UINT4 if bits == 4 else np.uint8
    blocks, store = -(-terms // block), pack if bits == 4 else np.asarray
    w, scale, bias = (
        codes(code_type, width, blocks, block),
        scales(width, blocks, dtype=dtype),
        random(width, dtype=dtype),
    )
    zero = codes(code_type, width, blocks).astype(dtype) if zeros else np.full((width, blocks), 2 ** (bits - 1))
    zero = zero + F32(0.25) if zeros == "float" else zero
    name = "float" if dtype is F32 else "float16"
    text = f"""({name}[n, m, {terms}] x) => ({name}[n, m, {width}] y) {{
        y = com.microsoft.MatMulNBits<K = {terms}, N = {width}, bits = {bits}, block_size = {block},
            accuracy_level = {level}>(x, w, s, {"z" if zeros else '""'}, "", bias) }}"""
    stored = zero if zeros == "float" else store(zero.astype(np.uint8))
    x = random(2, 3, terms, dtype=dtype)
    x[0, 0, :block] = 0
    (got,) = run(model_of(text, w=store(w), s=scale.ravel(), z=stored, bias=bias), x=x)
    a = np.pad(x, [(0, 0), (0, 0), (0, blocks * block - terms)]).reshape(6, blocks, block)
    if level == 4 and zeros != "float":
        largest = np.abs(a).max(2, keepdims=True)
        a = np.rint(a * (F32(127) / np.where(largest, largest, 1))) * (largest / F32(127)).astype(float)
    matrix = ((exact(w) - zero[..., None]) * scale[..., None].astype(float)).reshape(width, -1).T
    assert (got.dtype, got.shape) == (dtype, (2, 3, width))
    with_ones = np.concatenate([a.reshape(6, -1), np.ones((6, 1))], 1)
    assert_product(got.reshape(6, width), with_ones, np.vstack([matrix, bias]), 4e-6 if dtype is F32 else 1e-3)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "parameters", "product"),
    [
        (np.int8, (37, 24), "<axis = 1>", (24,), "y = MatMul(x, d)"),
        exhaustive(np.uint8, (24, 37), "", (), "y = Gemm<transB = 1>(x, d)"),
        (INT4, (37, 24), "<axis = 0, block_size = 16>", (3, 24), "y = MatMul(x, d)"),
        (UINT4, (24, 37), "<axis = 1, block_size = 16>", (24, 3), "t = Transpose(d)  y = MatMul(x, t)"),
        exhaustive(INT4, (24, 37), "<axis = 0>", (24,), "t = Gemm<transB = 1>(d, x)  y = Transpose(t)"),
    ],
)
def test_a_dequantized_weight_is_multiplied_as_codes(dtype, shape, attributes, parameters, product):
    w, scale, zero, x = codes(dtype, *shape), scales(*parameters), codes(dtype, *parameters), random(5, 37)
    text = f"(float[n, 37] x) => (float[n, 24] y) {{ d = DequantizeLinear{attributes}(w, s, z)  {product} }}"
    model = model_of(text, w=w, s=scale, z=zero)
    assert contractions(model) == [("scaled_dot", "uint8")]
    assert largest_constant(model) <= 48 * 24 * ml_dtypes.iinfo(dtype).bits // 8
    w, scale, zero = (it if shape[0] == 37 else it.T for it in (exact(w), scale.astype(float), exact(zero)))
    scale, zero = (spread(it, 16, 0, 37) if it.ndim == 2 else it for it in (scale, zero))
    assert_product(run(model, x=x)[0], x, (w - zero) * scale)


@pytest.mark.parametrize("dtype", [np.int8, INT4])
@pytest.mark.parametrize("terms", [1, 37, 38, 44])
def test_codes_with_one_scale_along_any_k_are_widened_in_registers(dtype, terms):
    text = f"(float[n, {terms}] x) => (float[n, 24] y) {{ d = DequantizeLinear(w, s)  y = MatMul(x, d) }}"
    infos = [group.unsplit.info for group in planned(model_of(text, w=codes(dtype, terms, 24), s=scales(24))).groups]
    (product,) = (describe_contraction(info) for info in infos if info.body.contractions)
    assert method_of(product, CpuContractionSchedule()) is Method.WIDENING


def test_codes_that_no_kernel_reads_are_dequantized_first():
    w, scale, x = codes(INT4, 6, 8), scales(6, 2), random(3, 6)
    text = "(float[n, 6] x) => (float[n, 8] y) { d = DequantizeLinear<block_size = 4>(w, s)  y = MatMul(x, d) }"
    assert_product(run(model_of(text, w=w, s=scale), x=x)[0], x, exact(w) * spread(scale, 4, 1, 8))


def qdq_product(terms):
    text = f"""(int8[n, {terms}] a) => (float[n, 3] y) {{
        x = DequantizeLinear(a, sa, za)  d = DequantizeLinear(w, s, z)  y = MatMul(x, d) }}"""
    weights = {"w": np.full((terms, 3), 127, np.int8), "s": scales(3), "z": np.array([-128, 0, 5], np.int8)}
    return model_of(text, sa=F32(0.5), za=np.int8(-128), **weights)


@pytest.mark.parametrize(("terms", "op"), [(33025, ("dot", "int8")), (33026, ("scaled_dot", "uint8"))])
def test_a_pair_of_dequantized_operands_is_summed_in_integers_unless_that_could_wrap(terms, op):
    assert contractions(qdq_product(terms)) == [op]
    (got,) = run(qdq_product(terms), a=np.full((1, terms), 127, np.int8))
    assert_allclose(got[0], 127.5 * terms * np.array([255, 127, 122]) * scales(3), rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "columns", "attributes", "parameters", "axis"),
    [
        (np.uint8, 20, "", (), 0),
        (INT4, 20, "<axis = 1, block_size = 16>", (50, 2), 0),
        (INT4, 21, "<axis = 0, block_size = 16>", (4, 21), 0),
        (UINT4, 20, "<axis = 0, block_size = 16>", (4, 20), 1),
    ],
)
def test_a_quantized_table_is_gathered_before_it_is_dequantized(dtype, columns, attributes, parameters, axis):
    w, scale, zero = codes(dtype, 50, columns), scales(*parameters), codes(dtype, *parameters)
    text = f"""(int64[n, m] i) => (float[a, b, c] y) {{
        d = DequantizeLinear{attributes}(w, s, z)  y = Gather<axis = {axis}>(d, i) }}"""
    model, indices = model_of(text, w=w, s=scale, z=zero), np.array([[0, 19, -1], [-20, 17, 3]])
    assert largest_constant(model) <= 50 * 20 // 2
    along = int("axis = 1" in attributes)
    scale, zero = (spread(it, 16, along, w.shape[along]) if it.ndim else it for it in (scale, exact(zero)))
    assert_array_equal(run(model, i=indices)[0], ((exact(w) - zero).astype(F32) * scale).take(indices, axis))


@pytest.mark.parametrize(
    ("dtype", "in_bytes", "has_zeros"), [(INT4, False, True), (UINT4, True, True), (np.uint8, True, False)]
)
def test_gather_block_quantized_gives_zeros_out_of_bounds(dtype, in_bytes, has_zeros):
    bits = ml_dtypes.iinfo(dtype).bits
    w, scale = codes(dtype, 9, 48), scales(9, 3)
    zero = codes(dtype, 9, 3) if has_zeros else np.full((9, 3), 128, np.uint8)
    store = pack if in_bytes and bits == 4 else np.asarray
    text = f"""(int64[n] i) => (float[n, 48] y) {{
        y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>(w, i, s{", z" * has_zeros}) }}"""
    (got,) = run(model_of(text, w=store(w), s=scale, z=store(zero)), i=np.array([8, -9, 3, 9, -10]))
    table = (exact(w) - spread(exact(zero), 16, 1, 48)).astype(F32) * spread(scale, 16, 1, 48)
    assert_array_equal(got, np.vstack([table[[8, 0, 3]], np.zeros((2, 48))]))


def test_four_bit_weights_are_read_from_each_kind_of_storage(db, tmp_path):
    w = codes(INT4, 3, 7)
    model = model_of("(float s) => (float[3, 7] y) { y = DequantizeLinear(w, s) }", 21, w=w)
    listed = onnx.ModelProto.FromString(model.SerializeToString())
    listed.graph.initializer[0].ClearField("raw_data")
    listed.graph.initializer[0].int32_data.extend(pack(exact(w).ravel() & 15))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for each in (listed, tmp_path / "m.onnx"):
        for denied in ([], ["DequantizeLinear"]):  # The plans of release 0.1.0 have this op in a partition.
            assert_array_equal(cinn_ray.load(each, db, deny_ops=denied).run({"s": F32(2)})["y"], 2 * exact(w))
    del listed.graph.initializer[0].int32_data[-1]
    with pytest.raises(ModelError, match="does not hold the 21 4-bit values"):
        cinn_ray.load(listed, db)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("q = QuantizeLinear<output_dtype = 17>(x, one)  y = DequantizeLinear(q, one)", "FLOAT8E4M3FN"),
        ("q = QuantizeLinear<output_dtype = 23>(x, one)  y = DequantizeLinear(q, one)", "FLOAT4E2M1"),
        ("q = Cast<to = 22>(x)  r = Add(q, q)  y = Cast<to = 1>(r)", "integers of 4 bits"),
        ("y = com.microsoft.MatMulNBits<K = 16, N = 1, bits = 2, block_size = 16>(x, w, one)", "2 bits"),
        ('y = com.microsoft.MatMulNBits<K = 16, N = 1, block_size = 16>(x, w, one, "", w)', "g_idx"),
        ("y = com.microsoft.MatMulNBits<K = 16, N = 1, block_size = 16, weight_prepacked = 1>(x, w, one)", "device"),
        ("y = com.microsoft.MatMulNBits<K = 16, N = 1, block_size = 16, novel = 1>(x, w, one)", "novel"),
        ("y = com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 16>(x, w, one)", "shapes do not fit"),
        ("y = DequantizeLinear<axis = 1>(w, three)", "shapes do not fit"),
        ("y = DequantizeLinear(w, one, one)", "zero point must have the type"),
    ],
)
def test_a_form_that_is_not_compiled_is_refused_by_name(db, nodes, reason):
    weights = {"one": F32(1), "three": scales(3), "w": codes(np.uint8, 1, 1, 8)}
    with pytest.raises(ModelError, match=reason):
        cinn_ray.load(model_of(f"(float[n, 16] x) => (float[n, m] y) {{ {nodes} }}", **weights), db, fallback=False)


def test_four_bit_inputs_and_outputs_have_the_types_of_ml_dtypes(db):
    text = "(int4[n] x, float[n] f) => (uint4[n] y, int4[n] z) { y = Cast<to = 21>(x)  z = CastLike(f, x) }"
    feeds = {"x": np.array([-8, -1, 7], INT4), "f": np.array([-2.5, 3.5, 0.75], F32)}
    model, out = cinn_ray.load(model_of(text), db, sample=feeds), {"z": np.zeros(3, INT4)}
    outputs = model.run(feeds, out=out)
    assert_array_equal(outputs["y"], np.array([8, 15, 7], UINT4), strict=True)
    assert outputs["z"] is out["z"]
    assert out["z"].tolist() == [-2, 4, 1]
    with pytest.raises(InputError, match="'x' must be a numpy array of int4"):
        model.run(feeds | {"x": np.array([100, 0, 0], np.int8)})
    with pytest.raises(ModelError, match="it is uint4, but the model declares otherwise"):
        cinn_ray.load(model_of(text.replace("uint4", "uint8")), db)


def test_files_from_onnxruntimes_quantizers_need_no_fallback(db, tmp_path):
    if not EXHAUSTIVE:
        pytest.skip("It is in the exhaustive tier.")
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    def original():
        text = "(int64[n] i) => (float[n, 33] y) { e = Gather(t, i)  p = MatMul(e, w)  y = Add(p, b) }"
        return parse(text, t=random(50, 80), w=random(80, 33), b=random(33))

    feeds = {"i": np.arange(-50, 50, 3)}
    calibration = type("Calibration", (), {"get_next": partial(next, iter([feeds]), None)})()
    quantization.quantize_static(original(), tmp_path / "static.onnx", calibration, per_channel=True)
    models = [onnx.load(tmp_path / "static.onnx")]
    for options in ({"quant_format": quantization.QuantFormat.QDQ}, {"op_types_to_quantize": ("MatMul", "Gather")}):
        quantizer = MatMulNBitsQuantizer(original(), algo_config=DefaultWeightOnlyQuantConfig(32, **options))
        quantizer.process()
        models.append(quantizer.model.model)
    unfused = onnxruntime.SessionOptions()  # Fused, its products saturate or quantize the activations.
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for model, op in zip(models, ["dot", "scaled_dot", "scaled_dot"], strict=True):
        assert [name for name, _ in contractions(model)] == [op]
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), unfused).run(None, feeds)
        assert_allclose(cinn_ray.load(model, db, fallback=False).run(feeds)["y"], expected, rtol=1e-5, atol=1e-4)


def partitions(model, denied=()):
    return [partition["ops"] for partition in planned(model, denied=denied).plan["pieces"]]


def test_the_pairs_around_foreign_nodes_stay_with_them():
    def pair(name, result):
        return f"{name}q = QuantizeLinear({name}, s, z)  {result} = DequantizeLinear({name}q, s, z)"

    text = f"""(float[n, 4, 5, 5] x) => (float[n, 4, 5, 3] y) {{
        {pair("x", "a")}  k = DequantizeLinear(kq, s)  b = Conv(a, k)  {pair("b", "c")}  d = Add(c, a)  {pair("d", "e")}
        f = Sigmoid(e)  {pair("f", "g")}  h = Conv(g, k)  i = Relu(h)  {pair("i", "j")}
        w = DequantizeLinear(wq, s)  y = MatMul(j, w) }}"""
    model = model_of(text, s=F32(0.1), z=np.uint8(9), kq=codes(np.int8, 4, 4, 1, 1), wq=codes(np.int8, 5, 3))
    assert partitions(model, ["Conv"]) == [
        {"Conv": 2, "Add": 1, "Sigmoid": 1, "Relu": 1, "QuantizeLinear": 4, "DequantizeLinear": 5}
    ]
    assert contractions(model, ["Conv"]) == [("dot", "int8")]


def test_four_bit_values_never_cross_to_onnxruntime(db):
    text = """(float[n, 4] x) => (float[n, 4] y, float[n, 4] v) {
        q = QuantizeLinear<output_dtype = 22>(x, s)  y = DequantizeLinear(q, s)  t = Identity(x)
        c = Cast<to = 1>(q)  v = Add(c, t) }"""
    model, x = model_of(text, 21, s=F32(0.25)), random(3, 4)
    outputs = cinn_ray.load(model, db, deny_ops=["DequantizeLinear"]).run({"x": x})
    steps = np.clip(np.rint(x * 4), -8, 7)
    assert_array_equal(outputs["y"], steps / 4)
    assert_array_equal(outputs["v"], steps + x)


def test_a_product_of_constant_bytes_that_decides_a_shape_is_summed_in_int32():
    text = """(float[n] x) => (y) <int64[1] one = {1}, int32 divisor = {40000}> {
        p = MatMulInteger(a, b)  q = Div(p, divisor)  c = Cast<to = 7>(q)
        times = Reshape(c, one)  y = Tile(x, times) }"""
    model = model_of(text, a=np.full((1, 4), 200, np.uint8), b=np.full((4, 1), 100, np.int8))
    assert run(model, x=F32([1, 2]))[0].tolist() == [1, 2, 1, 2]


def test_a_product_with_constant_codes_may_meet_shape_arithmetic():
    text = """(float[n] x) => (y) <float scale = {2}> {
        w = DequantizeLinear(b, scale)  p = MatMul(a, w)  c = Cast<to = 7>(p)  s = Shape(x)  y = Add(c, s) }"""
    model = model_of(text, a=np.ones((1, 4), F32), b=np.ones((4, 2), np.int8))
    assert run(model, x=random(3))[0].tolist() == [[11, 11]]
