"""The ops that go to onnxruntime, which is also what the results are compared with."""

import os
import subprocess
import sys
import weakref
from itertools import count
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.errors import InputError, MissError, ModelError, UsageError
from cinn_ray.frontends.onnx.sessions import SessionModel, start_session
from tests.helpers import LAYER_NORM, parse, planned, random, save

WEIGHTS = {"k": random(4, 4, 3, 3), "w": random(4, 5)}
CONV = "Conv<pads = [1, 1, 1, 1]>"
RESIDUAL = f"""(float[n, 4, h, h] x) => (float[n, 5] y) {{
    a = {CONV}(x, k)  b = Relu(a)  c = {CONV}(b, k)  d = Add(c, b)  e = Relu(d)  f = Conv(e, k)
    g = GlobalAveragePool(f)  flat = Flatten(g)  logits = MatMul(flat, w)  y = Softmax(logits)
}}"""
ALTERNATING = """(float[n, 4, h, h] x) => (float[n, 4, p, p] y, float[n, 4, h, h] early) {
    early = Tanh(x)  turned = Transpose<perm = [0, 1, 3, 2]>(early)  a = Conv(turned, k)
    s = Softmax(a)  b = Mul(s, a)  c = Conv(b, k)
    mean = GlobalAveragePool(turned)  y = Add(c, mean)
}"""
DETERMINANTS = "(float[n, 2, 2, 3, 3] x) => (float[n] y) { a = Det(x)  b = Det(a)  y = Exp(b) }"


def partitions(model, denied=()):
    return [partition["ops"] for partition in planned(model, denied=denied).plan["pieces"]]


def check(model, db, *calls, **options):
    loaded, session = cinn_ray.load(model, db, **options), onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in calls:
        outputs = loaded.run(feeds)
        assert list(outputs) == [value.name for value in model.graph.output] == list(loaded.output_names)
        for got, expected in zip(outputs.values(), session.run(None, feeds), strict=True):
            assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
    return loaded


def test_light_ops_between_convolutions_go_with_them(db):
    model = parse(RESIDUAL, **WEIGHTS)
    assert partitions(model, ["Conv"]) == [{"Conv": 3, "Relu": 2, "Add": 1}]
    check(model, db, {"x": random(2, 4, 5, 5)}, {"x": random(1, 4, 9, 9)}, deny_ops="Conv")


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("r = Relu(a)  b = MaxPool<kernel_shape = [2, 2]>(r)", 1),
        ("c = Conv(a, k)  b = Conv(c, k)", 1),
        ("c = Conv(a, k)  r = Relu(c)  d = Conv(r, k)  s = Relu(d)  b = Conv(s, k)", 2),
    ],
)
def test_only_a_few_convolutions_and_pools_between_two_partitions_go_with_them(between, expected):
    model = parse(f"(float[n, 4, 9, 9] x) => (y) {{ a = Elu(x)  {between}  y = Elu(b) }}", k=WEIGHTS["k"])
    assert len(partitions(model, ["Elu"])) == expected


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", id="gpu-cuda")])
def test_values_cross_several_partitions(db, target, request):
    if target == "cuda":
        request.getfixturevalue("pycuda")
    model = parse(ALTERNATING, **WEIGHTS)
    assert partitions(model, ["Conv"]) == [{"Conv": 1}] * 2
    loaded = check(model, db, {"x": random(2, 4, 7, 7)}, {"x": random(3, 4, 5, 5)}, target=target, deny_ops="Conv")
    steps = loaded.profile({"x": random(2, 4, 7, 7)})["steps"]
    assert [step["ops"] for step in steps if not step["kernel"]] == ["Conv x1"] * 2
    assert loaded.stats.untuned_calls == 2


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        (
            "i = NonZero(x)  s = Shape<start = 1>(i)  ones = ConstantOfShape<value = float[1] {2}>(s)  y = Exp(ones)",
            ["NonZero"],
        ),
        ("m = Greater(x, zero)  c = Compress(x, m)  e = Exp(c)  y = Concat<axis = 0>(e, x)", ["Compress"]),
        ("m = ArgMax(x)  c = Expand(zero, m)  y = Concat<axis = 0>(c, x)", ["Expand"]),
        (
            "s = SequenceConstruct(x, x)  c = ConcatFromSequence<axis = 0>(s)  y = Neg(c)",
            ["SequenceConstruct", "ConcatFromSequence"],
        ),
        ("c = Cast<to = 8>(x)  b = Cast<to = 1>(c)  y = Neg(b)", ["Cast"]),
        ("g = com.microsoft.MurmurHash3(x)  y = Cast<to = 1>(g)", ["com.microsoft.MurmurHash3"]),
        (
            """e = Exp(x)  s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)
            b = If(c) <then_branch = a () => (float[n] t) { t = Neg(e) },
                else_branch = b () => (float[n] f) { f = Abs(x) }>
            y = Mul(b, x)""",
            ["If"],
        ),
    ],
    ids=["only its shape", "a new dim", "a shape from data", "a sequence", "strings", "contrib", "control flow"],
)
def test_what_only_a_run_can_tell(db, body, ops):
    model = parse(f"(float[n] x) => (float[m] y) <float zero = {{0}}> {{ {body} }}")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert [op for partition in partitions(model) for op in partition] == ops
    check(model, db, *({"x": np.float32(x)} for x in ([0, 2, -1, 3], [-1, 0], [0])))


@pytest.mark.parametrize(("seconds", "rests"), [(1e-5, 0), (1e-2, 2)])
def test_our_threads_sleep_before_a_partition_that_took_long(db, monkeypatch, seconds, rests):
    model = parse("(float[n] x) => (y) { a = Neg(x)  b = Abs(a)  y = Neg(b) }")
    loaded, clock, x = cinn_ray.load(model, db, deny_ops="Abs", threads=2), count(0, seconds), random(1 << 18)
    monkeypatch.setattr("cinn_ray.runtime.partitioned.model.perf_counter", clock.__next__)
    first = loaded._subplans[0].model
    monkeypatch.setattr(first, "_rest", rest := Mock(wraps=first._rest))
    for _ in range(3):
        assert_array_equal(loaded.run({"x": x})["y"], -np.abs(x))
    assert rest.call_count == rests


def test_a_demand_on_a_new_dim_is_checked_once_it_is_known(db):
    model = parse("(float[n] x, bool[n] m, float[k, 1] b) => (float[k, 2] y) <int64[1] one = {1}> "
                  "{ e = Exp(b)  c = Compress(x, m)  u = Unsqueeze(c, one)  y = Concat<axis = 1>(u, e) }")  # fmt: skip
    feeds = {"x": random(3), "m": np.array([True, False, True]), "b": random(2, 1)}
    with pytest.raises(InputError, match=r"needs c.0 and k to be equal, but they are 2 and 3"):
        check(model, db, feeds).run(feeds | {"b": random(3, 1)})


def test_refusing_the_fallback_names_every_op_even_with_a_stored_plan(db):
    model = parse(
        "(float[n, n] x) => (float[m] y) { d = Det(x)  c = Cast<to = 7>(d)  u = Unique(x)  y = Expand(u, c) }"
    )
    message = r"Det \(1 node\), Expand \(1 node: its input 1 decides a shape.*Unique \(1 node\)"
    with pytest.raises(ModelError, match=message):
        cinn_ray.warm(model, db=db, fallback=False)
    cinn_ray.load(parse(DETERMINANTS), db)
    with pytest.raises(ModelError, match=r"Det \(2 nodes\)\. Allow"):
        cinn_ray.load(parse(DETERMINANTS), db, fallback=False)


def test_an_op_that_nobody_runs_is_refused_when_warming(db, monkeypatch):
    model = parse("(float[n] x) => (float[n] y) { y = my.Thing(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    with pytest.raises(ModelError, match=r"my.Thing \(1 node\), and onnxruntime refuses them too"):
        cinn_ray.warm(model, db=db)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match=r"Det \(2 nodes\).*cinn-ray\[fallback\]"):
        cinn_ray.warm(parse(DETERMINANTS), db=db)
    assert not db.exists()


def test_a_dropped_model_is_freed_without_a_collection(db):
    model = cinn_ray.load(parse("(float[n] x) => (y) { a = Neg(x)  y = Abs(a) }"), db, deny_ops=["Neg"])
    assert_array_equal(model.run({"x": np.float32([1, -2])})["y"], [1, 2])
    held = weakref.ref(model), weakref.ref(model._subplans[1].model)
    del model
    assert [reference() for reference in held] == [None, None]


def test_an_output_that_numpy_cannot_hold_is_refused(db):
    with pytest.raises(ModelError, match=r"output 'y'.*FLOAT8E4M3FN is not supported"):
        cinn_ray.load(parse("(float[n] x) => (float8e4m3fn[n] y) { y = Cast<to = 17>(x) }"), db)


@pytest.mark.parametrize(
    "body",
    [
        'r = Resize<mode = "nearest">(x, , scales)',
        "r = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 0], ceil_mode = 1>(x)",
    ],
)
def test_sizes_that_onnx_infers_wrongly_are_not_relied_on(db, body):
    weights = {"scales": np.float32([1, 1, 0.7])}
    check(
        parse(f"(float[1, 1, 30] x) => (float[1, 1, m] y) {{ {body}  y = Exp(r) }}", 17, **weights),
        db,
        {"x": random(1, 1, 30)},
        deny_ops=["Resize", "MaxPool"],
    )


@pytest.mark.parametrize("is_external", [False, True])
def test_a_specialised_model_keeps_the_weights_that_it_loaded(db, tmp_path, is_external):
    """External data lies behind links, as in Hugging Face's cache."""
    text = "(float[1, 4, 3, 3] x, int64[2] s) => (y) { c = Conv(x, k)  r = Reshape(c, s)  y = Squeeze(r) }"
    model, x = parse(text, k=np.ones((4, 4, 3, 3), np.float32)), np.ones((1, 4, 3, 3), np.float32)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, location="data", size_threshold=0)
    (tmp_path / "links").mkdir()
    for name in ("m.onnx", "data"):
        (tmp_path / "links" / name).symlink_to(tmp_path / name)
    loaded = cinn_ray.load(tmp_path / "links" / "m.onnx", db, deny_ops="Conv")
    (tmp_path / "m.onnx").write_bytes(b"")
    (tmp_path / "data").unlink(missing_ok=True)
    assert_array_equal(loaded.run({"x": x, "s": [2, 2]})["y"], [[36, 36], [36, 36]])


def test_external_data_in_constants_and_branches(db, tmp_path):
    model = parse("""(float[2] x) => (float[2] y) <bool c = {1}> {
        k = Constant<value = float[2] {1, 2}>()  s = Add(x, k)
        y = If(c) <then_branch = t () => (float[2] a) { a = Mul(s, w) },
            else_branch = e () => (float[2] b) { b = Neg(s) }>
    }""")
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2]), "k"))
    model.graph.node[2].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 100]), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert_array_equal(cinn_ray.load(tmp_path / "m.onnx", db).run({"x": [1, 1]})["y"], [20, 300])


def test_integers_that_are_reduced_are_data_and_not_specialised_on():
    text = "(int64[4] mask) => (int64[n] y) <int64[1] zero = {0}> { n = ReduceSum(mask)  y = Slice(mask, zero, n) }"
    assert partitions(text) == [{"Slice": 1}]


def test_run_saves_the_members_of_a_sequence_of_strings(program, tmp_path):
    save(tmp_path, "(int64[n] x) => (seq(string[1]) y) { s = Cast<to = 8>(x)  y = SplitToSequence(s) }")
    np.savez("in.npz", x=[7, 8])
    program("run", "model.onnx", "--inputs", "in.npz", "--outputs", "out.npz")
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"y.0": ["7"], "y.1": ["8"]}


def test_a_denied_op_has_a_plan_of_its_own(tuned, db):
    loaded = check(onnx.load(tuned), db, {"x": random(3, 24), "w": random(24)}, deny_ops=["LayerNormalization"])
    assert (loaded.stats.hits, cinn_ray.load(tuned, db).stats.hits) == (0, 1)
    assert KernelDatabase(db).export(db.with_name("bundle.db"), model=tuned)["models"] == 2
    with pytest.raises(MissError, match="--deny-op Relu"):
        cinn_ray.load(tuned, db.with_name("other.db"), on_miss="error", deny_ops="Relu")
    with pytest.raises(UsageError, match="Did you mean 'LayerNormalization'"):
        cinn_ray.load(parse(LAYER_NORM), db, deny_ops=["LayerNorm"])


def test_warming_lists_the_partitions_and_a_server_takes_new_external_weights(without_ray, db, tmp_path):
    def write(seed):
        model, folder = parse(ALTERNATING, k=random(4, 4, 3, 3, seed=seed)), tmp_path / str(seed)
        folder.mkdir()
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        return folder / "m.onnx"

    dims = {"n": 1, "h": 7, "a.2": 5, "a.3": 5, "c.2": 3, "c.3": 3}
    summary = cinn_ray.warm(write(0), dims, ["cpu", "cuda:sm_90"], db, trials=0, deny_ops=["Conv"])
    assert (summary.library_ops, summary.default_dims) == ({"Conv": 2}, [])
    assert "2 partitions for onnxruntime, on the CPU: Conv x2. Each call copies 4 tensors to a GPU" in summary.notes[-1]
    assert {row["bucket"] for row in KernelDatabase(db).lookup("m.onnx", dims)}.isdisjoint([None, "generic"])
    code = """if True:
        import sys, cinn_ray, numpy, onnxruntime
        feeds = {"x": numpy.ones((1, 4, 7, 7), "f")}
        got = cinn_ray.load(*sys.argv[1:], on_miss="error", deny_ops="Conv").run(feeds)["y"]
        numpy.testing.assert_allclose(got, onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)[0], 1e-4)
        assert not {"onnx", "sympy", "ray"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code, write(1), db], check=True)


def test_the_dims_that_come_out_are_recorded_and_tuned(without_ray, db, tmp_path):
    path = save(tmp_path, "(float[n] x, bool[n] m) => (float[k] y) { c = Compress(x, m)  y = Exp(c) }")
    feeds = {"x": random(2000), "m": np.arange(2000) < 1500}
    cinn_ray.load(path, db, on_miss="record").run(feeds)
    assert cinn_ray.warm(db=db, misses=True, trials=1).dims == {"n": (2000, 2000), "c.0": (1500, 1500)}
    served = cinn_ray.load(path, db, on_miss="error")
    served.run(feeds)
    assert served.stats.untuned_calls == 0


@pytest.mark.parametrize(("before", "at_import"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_when_onnxruntime_is_imported_unless_the_user_chose(monkeypatch, before, at_import):
    class Absent:
        """Stops the import, so that the real onnxruntime never starts with telemetry on."""

        def find_spec(self, name, *_):
            if name == "onnxruntime":
                raise ImportError(f"the variable is {os.environ.get('ORT_DISABLE_TELEMETRY')}")

    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": before} if before else {})
    with pytest.raises(ModelError, match=f"the variable is {at_import}"):
        start_session(SessionModel(b""))
