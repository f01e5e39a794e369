"""Graphs that depend on the value of an input or on a condition on dims; functions; and names that are expressions."""

import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import cinn_ray
from cinn_ray.errors import DatabaseError, InputError, MissError, UsageError
from cinn_ray.frontends.onnx.source import OnnxSource
from cinn_ray.planning.ranges import ranges_of
from cinn_ray.planning.specializations import plan_specializations
from tests.helpers import build, parse, planned, save

RESHAPE = "(float[n] x, int64[2] shape, int64 axis) => (float[a] y) <int64[1] zero = {0}> {" \
    "r = Reshape(x, shape)  axes = Unsqueeze(axis, zero)  y = ReduceSum<keepdims = 0>(r, axes) }"  # fmt: skip
# As PyTorch exports x.squeeze(0), twice.
SQUEEZE = """(float[n, 3] x) => (float[] y) <int64[1] one = {1}, int64[1] zero = {0}> {
    s = Shape<end = 1>(x)  c = Equal(s, one)
    a = If(c) <then_branch = t () => (float[3] r) { r = Squeeze(x, zero) },
        else_branch = e () => (float[n, 3] r) { r = Neg(x) }>
    y = If(c) <then_branch = t () => (float[3] r) <float k = {5}> { r = Mul(a, k) },
        else_branch = e () => (float[n, 3] r) { r = Identity(a) }>
}"""
X = np.arange(6, dtype=np.float32)


def test_new_values_are_served_after_the_database_is_lost(tmp_path):
    db, feeds = tmp_path / "store" / "k.db", {"x": X, "shape": [2, 3], "axis": 0}
    model = cinn_ray.load(parse(RESHAPE), db)
    model.run(feeds)
    strict = cinn_ray.load(parse(RESHAPE), db, on_miss="error")
    strict.run(feeds)
    shutil.rmtree(db.parent)
    with pytest.warns(UserWarning, match="compiles what it needs, and cannot store it"):
        assert model.run(feeds | {"axis": 1})["y"].tolist() == [3, 12]
    assert not db.parent.exists()
    assert strict.run(feeds)["y"].tolist() == [3, 5, 7]
    with pytest.raises(DatabaseError, match="Cannot read the kernel database"):
        strict.run(feeds | {"axis": 1})


def test_each_value_of_an_axis_gets_its_own_plan(db):
    model = cinn_ray.load(parse(RESHAPE), db, fallback=False)
    assert (model.input_names, model.output_names) == (("x", "shape", "axis"), ("y",))
    for shape, axis, expected in [
        ([2, 3], 0, [3, 5, 7]),
        ([2, 3], 1, [3, 12]),
        ([-1, 2], 0, [6, 9]),
        ([2, 3], 0, [3, 5, 7]),
    ]:
        assert_array_equal(model.run({"x": X, "shape": shape, "axis": axis})["y"], expected)
    assert len(cinn_ray.KernelDatabase(db).models()) == 2
    for feeds, message in [({"shape": [6]}, r"must have shape \[2\]"), ({"axis": np.int32(0)}, "must be int64")]:
        with pytest.raises(InputError, match=message):
            model.run({"x": X, "shape": [2, 3], "axis": 0} | feeds)


def test_values_are_warmed_by_name_and_a_miss_gives_them(without_ray, program, db, tmp_path):
    save(tmp_path, RESHAPE)
    warm = "warm", "model.onnx", "--db", db, "--trials", 0, "--dim", "n=6", "--value", "shape=-1,2"
    assert "--value axis=" in program(*warm, code=2).err
    program(*warm, "--value", "axis=0")
    model = cinn_ray.load("model.onnx", db, on_miss="error")
    assert_array_equal(model.run({"x": X, "shape": [-1, 2], "axis": 0})["y"], [6, 9])
    with pytest.raises(MissError, match="--value axis=1"):
        model.run({"x": X, "shape": [2, 3], "axis": 1})
    with pytest.raises(UsageError, match="no value"):
        cinn_ray.warm("model.onnx", db=db, values={"shape": [2, 3], "axis": 0, "x": 1})


def test_both_branches_of_a_condition_on_dims_are_warmed(without_ray, db):
    assert cinn_ray.warm(parse(SQUEEZE), {"n": (1, 4)}, db=db, trials=0, fallback=False).groups == 2
    assert [cinn_ray.KernelDatabase(db).lookup(parse(SQUEEZE), {"n": n})[0]["ops"][:3] for n in (1, 2)] == [
        "mul",
        "neg",
    ]
    model = cinn_ray.load(parse(SQUEEZE), db, on_miss="error")
    assert_array_equal(model.run({"x": [[1, 2, 3]]})["y"], np.float32([5, 10, 15]), strict=True)
    assert_array_equal(model.run({"x": X.reshape(2, 3)})["y"], -X.reshape(2, 3))


def test_only_outcomes_that_are_possible_and_valid_are_planned():
    def plans(*sizes, otherwise):
        steps = "".join(
            f"c{at} = Greater(s, k{at})  x{at + 1} = If(c{at}) "
            f"<then_branch = t () => (float[n] a) {{ a = Neg(x{at}) }},"
            f"else_branch = e () => (float[n] b) {{ b = {otherwise}(x{at}) }}>"
            for at in range(len(sizes))
        )
        limits = {f"k{at}": np.array([size]) for at, size in enumerate(sizes)}
        model = parse(f"(float[n] x0) => (float[n] x{len(sizes)}) {{ s = Shape(x0)  {steps} }}", **limits)
        return len(plan_specializations(OnnxSource(model), {}))

    assert plans(1, 8, 100, 77, 5000, 30, otherwise="Abs") == 7
    assert plans(8, otherwise="Not") == 1


def test_a_job_plans_32_outcomes_and_refuses_more(without_ray, program, db, tmp_path):
    def branching(conditions):
        """Each is on a dim of its own, so it doubles the outcomes."""
        inputs = "".join(f", float[n{at}] v{at}" for at in range(conditions))
        steps = "".join(
            f"s{at} = Shape(v{at})  c{at} = Greater(s{at}, k)  x{at + 1} = If(c{at}) "
            f"<then_branch = t () => (float[2] a) {{ a = Neg(x{at}) }},"
            f"else_branch = e () => (float[2] b) {{ b = Abs(x{at}) }}>"
            for at in range(conditions)
        )
        return f"(float[2] x0{inputs}) => (float[2] x{conditions}) <int64[1] k = {{4}}> {{ {steps} }}"

    assert len(plan_specializations(OnnxSource(parse(branching(5))), {})) == 32
    save(tmp_path, branching(6))
    (complaint,) = program("warm", "model.onnx", "--db", db, "--trials", 0, code=2).err.splitlines()
    assert "model.onnx branches on its dims in over 32 ways" in complaint
    assert "--misses" in complaint
    assert not db.exists()


def test_a_condition_that_is_known_needs_one_plan_and_drops_the_other_branch():
    text = """(float[1, 3] x) => (float[3] y) <int64[1] one = {1}, int64[1] zero = {0}> {
        s = Shape<end = 1>(x)  c = Equal(s, one)  u = Unique(x)
        y = If(c) <then_branch = t () => (float[3] r) { r = Squeeze(x, zero) },
            else_branch = e () => (float[3] r) { r = Neg(u) }>
    }"""
    assert_array_equal(build(text).run({"x": [[1, 2, 3]]})["y"], [1, 2, 3])


def test_local_functions_are_inlined():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        graph (float[n] x) => (float[n] y) { y = my.Twice<alpha = 0.5>(x) }
        <domain: "my", opset_import: ["": 21, "my": 1]> Twice<alpha>(a) => (b) {
            m = my.Leak<alpha: float = @alpha>(a)  b = Add(m, m) }
        <domain: "my", opset_import: ["": 21]> Leak<alpha>(a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }""")
    assert_array_equal(build(model).run({"x": [-3, 2]})["y"], [-3, 4])


def test_a_name_that_is_an_expression_takes_its_range_from_its_parts():
    model = parse("(float[past] a, float[seq] b, float[t] c, float[u] d) => (float[t] y) { y = Neg(c) }")
    for position, name in ((2, "past + seq"), (3, "floor(seq/2) - 1")):
        model.graph.input[position].type.tensor_type.shape.dim[0].dim_param = name
    ranges = ranges_of(planned(model), {"past": (0, 100), "seq": (1, 9)})
    assert (ranges["past + seq"], ranges["floor(seq/2) - 1"]) == ((1, 109), (0, 3))
