import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cinn_ray.errors import InputError, ModelError
from tests.helpers import build, graph_of, parse, random


@settings(max_examples=25)
@given(*[st.integers(-9, 9) | st.sampled_from([2**63 - 1, -(2**63)])] * 2, st.sampled_from([1, 2, 3, -1, -2]))
def test_a_slice_of_a_symbolic_axis_is_clamped_as_onnx_says(start, end, step):
    constants = {
        name: np.array([value]) for name, value in {"start": start, "end": end, "axis": 0, "step": step}.items()
    }
    model = build(parse("(float[n] x) => (float[k] y) { y = Slice(x, start, end, axis, step) }", **constants))
    for size in range(12):
        x = random(size)
        first = max(start, -size) if step < 0 else start  # Going backwards, ONNX clamps the start to the first element.
        np.testing.assert_array_equal(model.run({"x": x})["y"], x[first:end:step])


def test_a_chain_of_crops_keeps_a_short_dim():
    steps = " ".join(f"x{n + 1} = Slice(x{n}, one, back)" for n in range(40))
    graph = graph_of(f"(float[n] x0) => (float[k] x40) <int64[1] one = {{1}}, int64[1] back = {{-1}}> {{ {steps} }}")
    assert str(graph.outputs["x40"].shape) == "(Max(0, n - 80),)"


def test_int32_arithmetic_on_dims_does_not_overflow_silently():
    model = build("""(float[n] x) => (int32[1] y) <int32 billion = {1000000000}> {
        shape = Shape(x)  narrow = Cast<to = 6>(shape)  y = Mul(narrow, billion) }""")
    assert model.run({"x": random(2)})["y"] == 2_000_000_000
    assert model.run({"x": random(3)})["y"] == 3_000_000_000 - 2**32
    model = build("(uint8[n] x) => (y) { shape = Shape(x)  narrow = Cast<to = 6>(shape)  y = Mul(narrow, narrow) }")
    with pytest.raises(InputError, match="to fit int32"):
        model.run({"x": np.zeros(2**16, "u1")})


def test_a_slice_by_another_inputs_size():
    model = build("""(float[n] x, float[m] z) => (float[k] y) <int64[1] end = {999}> {
        size = Shape(z)  start = Neg(size)  y = Slice(x, start, end) }""")
    for n, m in [(5, 2), (5, 0), (2, 5)]:
        np.testing.assert_array_equal(model.run({"x": random(n), "z": random(m)})["y"], random(n)[-m:])


def test_the_expand_that_pytorch_exports():
    model = build("""(float[1, 4] x, float[n] z) => (float[n, 4] y)
        <int64[1] keep = {-1}, int64 minus = {-1}, int64 one = {1}> {
        n = Shape(z)  wanted = Concat<axis = 0>(n, keep)  is_kept = Equal(wanted, minus)
        shape = Where(is_kept, one, wanted)  y = Expand(x, shape) }""")
    np.testing.assert_array_equal(model.run({"x": random(1, 4), "z": random(3)})["y"], random(1, 4).repeat(3, 0))


def test_dims_can_be_values_and_outputs():
    model = build("""(float[n, m] x) => (int64[2] shape, int64[m] steps) <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x)  m = Gather(shape, one)  steps = Range(zero, m, one) }""")
    assert {name: value.tolist() for name, value in model.run({"x": random(2, 3)}).items()} == {
        "shape": [2, 3],
        "steps": [0, 1, 2],
    }


def test_shapes_can_pass_through_floats_that_do_not_round():
    text = """(float[n] x) => (float[k] y, float[j] steps) <float zero = {0}, float step = {0.5}, float parts = {PARTS},
        int64[1] first = {0}> { shape = Shape(x)  wide = Cast<to = 1>(shape)  half = Div(wide, parts)
        end = Cast<to = 7>(half)  y = Slice(x, first, end)  limit = Squeeze(half)  steps = Range(zero, limit, step) }"""
    model = build(text.replace("PARTS", "2"))
    for size in range(6):
        outputs = model.run({"x": random(size)})
        np.testing.assert_array_equal(outputs["y"], random(size)[: size // 2])
        np.testing.assert_array_equal(outputs["steps"], np.arange(0, size / 2, 0.5))
    assert [set(partition.ops) for partition in graph_of(text.replace("PARTS", "3")).partitions] == [{"Slice", "Range"}]


def test_softmax_before_opset_13_flattens_its_trailing_axes():
    model = parse("(float[n, 2, 3] x) => (float[n, 2, 3] y) { y = Softmax(x) }", opset=11)
    np.testing.assert_allclose(build(model).run({"x": np.zeros((1, 2, 3), np.float32)})["y"], np.full((1, 2, 3), 1 / 6))


def test_a_reshape_that_does_not_divide_is_refused_at_run_time():
    model = build(
        "(float[n] x) => (float[k, 4] y) <int64[2] shape = {-1, 4}> { r = Reshape(x, shape)  y = Softmax(r) }"
    )
    assert model.run({"x": random(8)})["y"].shape == (2, 4)
    with pytest.raises(InputError, match=r"Reshape node 'r' needs .* but they are 9 and 8"):
        model.run({"x": random(9)})


def test_a_squeeze_without_axes_refuses_to_change_its_rank():
    model = build("(float[n, 1] x) => (float[n] y) { y = Squeeze(x) }")
    assert model.run({"x": random(3, 1)})["y"].shape == (3,)
    with pytest.raises(InputError, match="Squeeze"):
        model.run({"x": random(1, 1)})


def test_a_pad_of_no_axes_changes_nothing():
    y = graph_of('(float[n] x) => (float[n] y) <int64[0] none = {}> { y = Pad(x, none, "", none) }').outputs["y"]
    assert (y.op, y.name) == ("input", "x")


def test_unnamed_dims_are_named_after_their_input():
    assert [
        dim.name for dim in graph_of("(float[?, 3, ?] x) => (float[?, 3, ?] y) { y = Neg(x) }").constraints.symbols
    ] == ["x.0", "x.2"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("(float[3] x, float[5] z) => (float[3] y) { y = Add(x, z) }", "Add node 'y'.*3 and 5"),
        ("(float[n] x, int64[n] z) => (float[n] y) { y = Add(x, z) }", "float32 and int64"),
        ("(int64[n] x) => (int64[n] y) { y = Exp(x) }", "not defined for int64"),
        ("(float[n] x) => (float[n] y) { y = Softmax<axis = 3>(x) }", "axis 3 does not exist"),
        ("(float[n] x) => (float[n] y) { y = Flatten<axis = 2>(x) }", "axis must be from -1 to 1, not 2"),
        ('(float[n] x) => (float[n] y) { y = Gelu<approximate = "Tanh">(x) }', "none or tanh, not 'Tanh'"),
        ('(uint8[n] x) => (uint8[n] y) { y = BitShift<direction = "left">(x, x) }', "LEFT or RIGHT, not 'left'"),
        ('(float[1, 8, 1, 1] x) => (float y) { y = DepthToSpace<blocksize = 2, mode = "dcr">(x) }', "DCR or CRD"),
        ("(float[6] x) => (float[2] y) { y, z = Split<num_outputs = 3>(x) }", "num_outputs is 3, but it has 2"),
        ("(float[n] x) => (float[n] y) { y = Add(x, z)  z = Neg(y) }", "has a cycle"),
        ("(float[n] x) => (float[n] y) { y = Add(x, nowhere) }", "nothing in the model makes 'nowhere'"),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", "input 'x'.*STRING is not supported"),
        (parse("(float[n] x) => (float[n] y) { y = Neg(x) }", opset=1), "before opset"),
        (
            parse("(float[n] x) => (float[n] y) { y = Neg(x) }", opset=onnx.defs.onnx_opset_version() + 1),
            "knows none after",
        ),
    ],
)
def test_what_cannot_compile_is_named(model, message):
    with pytest.raises(ModelError, match=message):
        graph_of(model)
