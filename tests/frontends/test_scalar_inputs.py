"""Integer inputs that move or size a tensor, which are dims of one plan."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator

import cinn_ray
from cinn_ray.errors import InputError, MissError, UsageError
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.numpy_like import instead_of_minus_one
from cinn_ray.planning.demand import collect_demands
from cinn_ray.symbolic.dims import evaluate_dims
from tests.helpers import EXHAUSTIVE, GPU_FAMILY, parse, planned, save

LOW, HIGH = np.iinfo(np.int64).min, np.iinfo(np.int64).max
ROW = """(float[n, 4] x, int64[1] pos) => (y) <int64[1] one = {1}> {
    end = Add(pos, one)  row = Slice(table, pos, end)  y = Mul(x, row) }"""
TABLE = np.arange(256, dtype=np.float32).reshape(64, 4)
ONES = np.ones((2, 4), np.float32)


def ends(random, count):
    return random.choice(np.array([*range(-8, 9), LOW, LOW + 1, HIGH, 2**31 - 1]), count)


def counting(random, *ranges):
    shape = [random.integers(low, high + 1) for low, high in ranges]
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def backwards(random):
    """numpy takes nothing from a start before the axis, where ONNX's text and onnxruntime take the first element."""
    x = counting(random, (0, 6), (1, 3))
    return {"x": x, "a": np.maximum(ends(random, 1), -len(x)), "b": ends(random, 1)}


def shape_of_three(random):
    x = counting(random, (1, 6), (1, 4))
    first, second = random.choice([size for size in range(1, 25) if x.size % size == 0], 2)
    shape = np.array([first, second, x.size // (first * second)])
    marks = random.choice([0, -1, -2, 9, 9, 9, 9, 9], 3)
    return {"x": x, "shape": np.where(marks == 9, np.maximum(shape, 1), marks)}


def small(random, *shape):
    return np.asarray(random.integers(-1, 5, shape))


X = "float[n, m] x"
CASES = {
    "slice": (
        f"({X}, int64[2] a, int64[2] b) => (y) {{ y = Slice(x, a, b) }}",
        lambda r: {"x": counting(r, (0, 6), (1, 6)), "a": ends(r, 2), "b": ends(r, 2)},
    ),
    "slice backwards": (
        f"({X}, int64[1] a, int64[1] b) => (y) <int64[1] axes = {{0}}, int64[1] steps = {{-2}}>"
        "{ y = Slice(x, a, b, axes, steps) }",
        backwards,
    ),
    "through arithmetic": (
        f"({X}, int32[3] v) => (y, z) <int64[1] k = {{2}}, int64 i = {{2}}, int64[1] zero = {{0}}> {{"
        "w = Cast<to = 7>(v)  g = Gather(w, i)  a = Unsqueeze(g, zero)  t = Mul(a, k)  s = Shape<end = 1>(x)"
        "b = Sub(s, t)  c = Concat<axis = 0>(a, zero)  d = Concat<axis = 0>(b, k)  y = Slice(x, c, d)  z = Neg(b) }",
        lambda r: {"x": counting(r, (1, 9), (1, 3)), "v": r.integers(-4, 5, 3, np.int32)},
    ),
    "reshape": (f"({X}, int64[3] shape) => (y) {{ r = Reshape(x, shape)  y = Transpose(r) }}", shape_of_three),
    "range": (
        "(int64 a, int64 b) => (y) <int64 step = {-2}> { y = Range(a, b, step) }",
        lambda r: {"a": np.asarray(r.integers(-9, 9)), "b": np.asarray(r.integers(-9, 9))},
    ),
    "expand": (
        f"({X}, int64[2] shape) => (y) {{ y = Expand(x, shape) }}",
        lambda r: {"x": counting(r, (1, 2), (1, 1)), "shape": small(r, 2)},
    ),
    "constant of shape": ("(int64[2] shape) => (y) { y = ConstantOfShape(shape) }", lambda r: {"shape": small(r, 2)}),
    "tile": (
        f"({X}, int64[2] repeats) => (y) {{ y = Tile(x, repeats) }}",
        lambda r: {"x": counting(r, (1, 3), (1, 3)), "repeats": small(r, 2)},
    ),
    "pad": (
        f"({X}, int64[4] pads) => (y) {{ y = Pad(x, pads) }}",
        lambda r: {"x": counting(r, (2, 4), (2, 4)), "pads": small(r, 4)},
    ),
    "top k": (
        f"({X}, int64[1] k) => (y, at) {{ y, at = TopK(x, k) }}",
        lambda r: {"x": r.permuted(counting(r, (1, 3), (6, 9))), "k": r.integers(1, 7, 1)},
    ),
    "around a partition": (
        f"({X}, int64[1] a, int64[1] b) => (y) {{ s = Slice(x, a, b)  u = Unique(s)  y = Slice(u, a, b) }}",
        lambda r: {"x": counting(r, (9, 9), (2, 3)), "a": r.choice([LOW, -7, 0, 2], 1), "b": r.choice([HIGH, -1], 1)},
    ),
}


def reference(model, feeds):
    """None where the model is not valid for these inputs. numpy would take any negative size of a Reshape for -1."""
    if "shape" in feeds and feeds["shape"].min() < -1:
        return None
    if "pads" in feeds:  # The reference cannot crop.
        cuts = np.maximum(-feeds["pads"], 0)
        rows, columns = feeds["x"].shape
        kept = feeds["x"][cuts[0] : rows - cuts[2], cuts[1] : columns - cuts[3]]
        feeds = {"x": kept, "pads": np.maximum(feeds["pads"], 0)}
    try:
        return ReferenceEvaluator(model).run(None, feeds)
    except (ValueError, IndexError, RuntimeError):
        return None


@pytest.mark.parametrize("name", CASES)
def test_one_plan_gives_what_the_reference_does_for_any_value(db, name):
    text, draw = CASES[name]
    model, random, valid = parse(text), np.random.default_rng(0), 0
    loaded = cinn_ray.load(model, db)
    compiles = loaded.stats.compiles
    for _ in range(1000 if EXHAUSTIVE else 80):
        feeds = draw(random)
        if (expected := reference(model, feeds)) is None:
            with pytest.raises(InputError):
                loaded.run(feeds)
            continue
        valid += 1
        for result, wanted in zip(loaded.run(feeds).values(), expected, strict=True):
            assert_array_equal(result, wanted, err_msg=str(feeds), strict=True)
    assert valid > 10
    assert (loaded.stats.compiles, len(cinn_ray.KernelDatabase(db).models())) == (compiles, 1)


@pytest.mark.parametrize("name", ["slice", "reshape", "pad"])
def test_kernels_are_checked_at_values_that_leave_elements(name):
    for demand in collect_demands([planned(CASES[name][0])], None):
        body = demand.info.body
        shapes = [
            evaluate_dims(body.outputs[0].shape, dict(zip(body.symbols, it, strict=True))) for it in demand.check_points
        ]
        assert sum(np.prod(shape) > 4 for shape in shapes) >= 3


def test_warming_covers_all_values_and_a_server_stays_light(without_ray, program, db, tmp_path):
    path = save(tmp_path, ROW, table=TABLE)
    assert "since it is a size" in program("warm", path, "--db", db, "--dim", "n=-1..2", code=2).err
    program("warm", path, "--db", db, "--trials", 0, "--dim", "n=2", "--dim", "pos=-64..63")
    script = f"""if True:
        import sys, cinn_ray, numpy as np
        model = cinn_ray.load({str(path)!r}, {str(db)!r}, on_miss="error")
        rows = [model.run({{"x": np.ones((2, 4), "f"), "pos": [pos]}})["y"][0, 0] for pos in (0, 63, -2)]
        assert rows == [0, 252, 248] and not model.stats.generic_calls, (rows, model.stats)
        assert not {{"onnx", "sympy"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    model = cinn_ray.load(path, db, on_miss="error", sample={"x": ONES, "pos": [3]})
    assert model.input_names == ("x", "pos")
    assert model.profile({"x": ONES, "pos": [3]})["steps"]
    assert cinn_ray.KernelDatabase(db).lookup(path, {"n": 2, "pos": -2})[0]["bucket"] != "generic"
    for pos, message in [([1, 2], r"must have shape \[1\]"), (3, "must have shape"), ([HIGH], "to fit int64")]:
        with pytest.raises(InputError, match=message):
            model.run({"x": ONES, "pos": pos})
    with pytest.raises(InputError, match=r"'pos' is missing. The model's inputs are 'x', 'pos'\.$"):
        model.run({"x": ONES})


def test_recorded_values_are_warmed(without_ray, db):
    model = parse("(float[9] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b) }")
    feeds = {"x": np.zeros(9, np.float32), "a": [-3], "b": [HIGH]}
    cinn_ray.load(model, db, on_miss="record").run(feeds)
    cinn_ray.warm(model, db=db, trials=0, misses=True)
    loaded = cinn_ray.load(model, db, on_miss="error")
    assert (loaded.run(feeds)["y"].shape, loaded.stats.generic_calls) == ((3,), 0)


def test_a_plan_for_one_value_serves_that_value_and_one_plan_all_others(without_ray, db):
    model = parse(ROW, table=TABLE)
    cinn_ray.warm(model, {"n": 2}, db=db, trials=0, values={"pos": 5})
    strict = cinn_ray.load(model, db, on_miss="error")
    assert strict.run({"x": ONES, "pos": [5]})["y"][0, 0] == 20
    with pytest.raises(MissError) as miss:
        strict.run({"x": ONES, "pos": [6]})
    assert "values" not in str(miss.value)
    loaded = cinn_ray.load(model, db)
    assert [loaded.run({"x": ONES, "pos": [pos]})["y"][0, 0] for pos in range(9)] == list(range(0, 36, 4))
    assert (loaded.stats.compiles, loaded.stats.generic_calls) == (1, 8)
    again = cinn_ray.load(model, db, on_miss="error")
    again.run({"x": ONES, "pos": [5]})
    assert again.stats.generic_calls == 0


def test_an_input_of_unknown_length_gets_a_plan_for_each_length(without_ray, db):
    model = parse("(int64[rank] shape) => (y) { y = ConstantOfShape(shape) }")
    with pytest.raises(UsageError, match=r"--value shape\.length=2"):
        cinn_ray.warm(model, db=db, trials=0)
    loaded = cinn_ray.load(model, db)
    shapes = [(2, 3), (4, 1), (5,), (0, 7), (1,)]
    assert [loaded.run({"shape": shape})["y"].shape for shape in shapes] == shapes
    assert len(cinn_ray.KernelDatabase(db).models()) == 2


def test_a_branch_on_a_value_gets_a_plan_for_each_outcome(without_ray, db):
    model = parse("""(float[2] x, int64 step) => (y) <int64 zero = {0}> { c = Less(step, zero)
        y = If(c) <then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Abs(x) }> }""")
    cinn_ray.warm(model, db=db, trials=0)
    loaded = cinn_ray.load(model, db, on_miss="error")
    assert [loaded.run({"x": [3, 3], "step": step})["y"][0] for step in (-9, -1, 0, 77)] == [-3, -3, 3, 3]


def test_a_value_that_decides_a_rank_still_gets_its_own_plan(db):
    model = cinn_ray.load(parse("(int64[2] shape) => (y) { c = ConstantOfShape(shape)  y = Squeeze(c) }"), db)
    assert [model.run({"shape": shape})["y"].shape for shape in ([2, 3], [1, 3])] == [(2, 3), (3,)]


def test_a_long_chain_of_reshapes_is_planned_for_its_values(db):
    steps = "".join(f"t{at} = Transpose(x{at})  x{at + 1} = Reshape(t{at}, shape) " for at in range(12))
    model = parse(f"(float[n, m] x0, int64[2] shape) => (x12) {{ {steps} }}")
    feeds = {"x0": TABLE[:3], "shape": np.array([-1, 2])}
    assert_array_equal(cinn_ray.load(model, db).run(feeds)["x12"], ReferenceEvaluator(model).run(None, feeds)[0])


def test_sizes_that_come_from_a_sliced_tensor_stay_short():
    text = """(float[b, n, 8] x, int64[1] length) => (y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] k = {8}> {
        s = Slice(x, zero, length, one)  rows = Shape<end = 1>(s)  kept = Shape<start = 1, end = 2>(s)
        all = Mul(rows, kept)  shape = Concat<axis = 0>(all, k)  y = Reshape(s, shape) }"""
    assert {relation for relation, *_ in planned(text).plan["requirements"]} <= {"at_most"}


def test_paddles_minus_one_stands_for_another_size():
    g = GraphBuilder()
    (size,) = g.constraints.declare_elements("size", 1)
    chosen = instead_of_minus_one(g, size, g.constraints.declare("n"))
    at = dict(zip(g.constraints.symbols, (np.array([-1, 0, 3, 9]), 5), strict=True))
    assert evaluate_dims([chosen], at)[0].tolist() == [5, 0, 3, 9]
    assert [(each.relation, each.left, each.right) for each in g.constraints.requirements] == [("at_most", -1, size)]


def test_a_gpu_takes_the_values_from_the_host(gpu, db):
    model = cinn_ray.load(parse(CASES["slice"][0]), db, target=GPU_FAMILY)
    for a, b in [([1, LOW], [HIGH, -1]), ([-3, 2], [HIGH, 3])]:
        assert_array_equal(model.run({"x": TABLE, "a": a, "b": b})["y"], TABLE[a[0] : b[0], a[1] : b[1]])
