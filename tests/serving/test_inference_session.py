"""`cinn_ray.InferenceSession`, side by side with onnxruntime's."""

import pickle
import queue
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import cinn_ray
from cinn_ray.errors import DeviceError, UsageError
from cinn_ray.frontends.onnx.sessions import disable_telemetry
from tests.helpers import parse, random

disable_telemetry()
ort = pytest.importorskip("onnxruntime")

MODEL = """(float[batch, ?, 3] x, int64[2] k, float[3] w) => (float[batch, ?, 3] y, int64[2] z) {
    y = Mul(x, w)  z = Neg(k) }"""
FEEDS = {"x": random(2, 4, 3), "k": np.array([1, -2])}
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
METADATA = "producer_name graph_name graph_description domain description version custom_metadata_map"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse(MODEL, w=np.float32([1, 2, 3]))
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "Of the model.", "Of the graph."
    onnx.helper.set_model_props(model, {"labels": "cat,dog", "stride": "32"})
    onnx.save(model, file := tmp_path_factory.mktemp("session") / "m.onnx")
    return file


@pytest.fixture(scope="module")
def db(path):
    return path.with_name("k.db")


@pytest.fixture
def both(path, db):
    return cinn_ray.InferenceSession(path, db=db), ort.InferenceSession(path, providers=[CPU])


def description(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return (
        [[(each.name, each.type, each.shape) for each in some] for some in lists],
        [getattr(session.get_modelmeta(), name) for name in METADATA.split()],
        session.get_providers(),
        session.get_provider_options(),
    )


def assert_same(ours, theirs):
    assert type(ours) is list
    for own, other in zip(ours, theirs, strict=True):
        assert type(own) is np.ndarray
        assert_array_equal(own, other, strict=True)


def test_it_describes_a_model_alike(both):
    assert description(both[0]) == description(both[1])


def old_style():
    model = parse("(float[n] x, float[1] w) => (float[n] y) { y = Mul(x, w) }", opset=8, w=np.float32([2]))
    model.ir_version = 3
    return model


def classifier():
    model = parse("""(float[n, 2] x) => (seq(map(int64, float)) scores, string[n, 2] text, seq(float[1, 2]) rows) {
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x)  text = Cast<to = 8>(x)
        rows = SplitToSequence(x) }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize(
    "make",
    [
        old_style,
        classifier,
        lambda: parse("(double[n, 2] x, bool b) => (y, c) { y = Concat<axis = 0>(x, x)  c = Not(b) }"),
        lambda: parse("(float16[] x, uint8[-1, 2] u) => (float16[] y, uint8[-1, 2] v) { y = Neg(x) v = Abs(u) }"),
    ],
    ids=["initializers among the inputs", "sequences", "undeclared outputs", "unknown shapes"],
)
def test_it_describes_bytes_alike(db, make):
    data = make().SerializeToString()
    assert description(cinn_ray.InferenceSession(data, db=db)) == description(ort.InferenceSession(data))


def test_outputs_that_are_no_tensors_come_alike(db):
    data, feeds = classifier().SerializeToString(), {"x": [[0.25, 0.75]]}
    np.testing.assert_equal(
        cinn_ray.InferenceSession(data, db=db).run(None, feeds), ort.InferenceSession(data).run(None, feeds)
    )


@pytest.mark.parametrize("names", [None, [], ["z"], ["z", "y"]])
@pytest.mark.parametrize(
    "change",
    [{}, {"x": [[[1, 2, 3.5]]], "k": [3, 4]}, {"w": np.float32([0, 1, 0])}, {"w": None}],
    ids=["arrays", "lists", "a fed initializer", "none"],
)
def test_it_runs_alike(both, names, change):
    assert_same(*(session.run(names, FEEDS | change, ort.RunOptions()) for session in both))


def test_ort_values_and_callbacks_work_alike(both):
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEEDS.items()}
    ours, expected, calls = both[0], both[1].run(None, values), queue.Queue()
    assert_same(ours.run(output_names=None, input_feed=values), expected)
    assert_same([each.numpy() for each in ours.run_with_ort_values(None, values)], expected)
    ours.run_async(None, FEEDS, lambda *given: calls.put(given), "mine")
    results, *others = calls.get(timeout=60)
    assert_same(results, expected)
    assert others == ["mine", ""]
    ours.run_async(None, FEEDS | {"k": [1]}, lambda *given: calls.put(given), None)
    assert "must have shape [2]" in calls.get(timeout=60)[2]


def test_bindings_work_alike(both):
    def bound(session):
        binding, x, z = session.io_binding(), FEEDS["x"].copy(), np.zeros(2, np.int64)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("k", FEEDS["k"])
        binding.bind_output("z", "cpu", 0, np.int64, z.shape, z.ctypes.data)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        first = binding.copy_outputs_to_cpu()
        x += 1
        y = ort.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        return [*first, z, y.numpy().copy(), *(each.numpy().copy() for each in binding.get_outputs())]

    assert_same(*map(bound, both))
    with pytest.raises(UsageError, match=r"only host memory.*session\.model\.run"):
        both[0].io_binding().bind_input("x", "cuda", 0, np.float32, [1], 256)


def test_mistakes_are_named(both):
    for session in both:
        with pytest.raises(ValueError, match="'k'"):
            session.run(None, {"x": FEEDS["x"]})
        for providers, options in [(CPU, [{}]), ([CPU], [{}, {}]), ([3], None), ([(CPU, {})], [{}])]:
            with pytest.raises(ValueError, match="provider"):
                session.set_providers(providers, options)
    ours, stop = both[0], ort.RunOptions()
    stop.terminate = True
    with pytest.raises(cinn_ray.CinnRayError, match="no output 'yy'"):
        ours.run(["yy"], FEEDS)
    with pytest.raises(UsageError, match="terminate"):
        ours.run(None, FEEDS, stop)
    with pytest.raises(AttributeError, match=r"does not support end_profiling\. Use session\.model\.profile"):
        ours.end_profiling()


@pytest.mark.parametrize("collection", [iter, np.array])
def test_the_names_of_outputs_may_come_in_any_collection(both, collection):
    z, y = both[0].run(collection(["z", "y"]), FEEDS)
    assert_array_equal(z, -FEEDS["k"])
    assert y.shape == FEEDS["x"].shape


def test_every_method_of_onnxruntimes_works_or_says_that_it_does_not(both):
    for name in filter(lambda name: not name.startswith("_"), dir(ort.InferenceSession)):
        if not hasattr(both[0], name):
            with pytest.raises(AttributeError, match="does not support"):
                getattr(both[0], name)


def test_run_options_are_refused_where_they_could_hold_an_adapter(db):
    model = parse("(float[n] x, float[r] a) => (y) { y = Concat<axis = 0>(x, a) }", a=np.float32([]))
    session = cinn_ray.InferenceSession(model.SerializeToString(), db=db)
    assert session.run(None, {"x": [1], "a": [2]})[0].tolist() == [1, 2]
    with pytest.raises(UsageError, match="LoRA"):
        session.run(None, {"x": [1]}, ort.RunOptions())


def test_session_options_set_the_threads(path, db):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 3, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = cinn_ray.InferenceSession(str(path), options, ort.get_available_providers(), db=db)
    assert (session.model.hardware, session.get_session_options()) == ("3 threads", options)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), session.run(None, FEEDS))
    options.enable_profiling = True
    with pytest.warns(UserWarning, match="writes no profile"):
        assert cinn_ray.InferenceSession(path, options, db=db, threads=5).model.hardware == "5 threads"


def test_a_provider_that_is_not_here_gives_way_to_the_cpu_unless_that_is_forbidden(path, db):
    with pytest.warns(UserWarning, match=f"CoreML.* not available.*{CUDA} is not available.*runs on the CPU") as caught:
        session = cinn_ray.InferenceSession(path, providers=["CoreMLExecutionProvider", CUDA], db=db)
    assert (session.get_providers(), caught[0].filename) == ([CPU], __file__)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(DeviceError, match="forbid the CPU"):
        cinn_ray.InferenceSession(path, options, [CUDA], db=db)


def test_a_cuda_provider_takes_the_gpu(emulator, both, path, db):
    session = cinn_ray.InferenceSession(path, providers=[(CUDA, {"device_id": "0"}), CPU], db=db)
    assert (session.get_providers(), session.model.target[:4]) == ([CUDA, CPU], "cuda")
    assert_same(session.run(None, FEEDS), both[1].run(None, FEEDS))
    session.set_providers([CPU, CUDA])
    assert session.get_providers() == [CPU]


def test_a_warm_session_imports_nothing_heavy(both, path, db):
    script = f"""if True:
        import sys, cinn_ray
        session = cinn_ray.InferenceSession({str(path)!r}, providers=[{CPU!r}], db={str(db)!r}, on_miss="error")
        assert session.run(["z"], {{"x": [[[1, 2, 3]]], "k": [1, 2]}})[0].tolist() == [-1, -2]
        assert not {{"onnx", "onnxruntime", "ray", "sqlalchemy", "sympy"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_options_that_replace_a_weight_are_refused_and_those_that_share_it_are_not(path, db):
    def options_with(method, *values):
        options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32(values))
        kept.append(weight)
        options.intra_op_num_threads = 2
        getattr(options, method)(*(("w", weight) if method == "add_initializer" else (["w"], [weight])))
        return options

    kept = []
    for method in ("add_initializer", "add_external_initializers"):
        with pytest.raises(UsageError, match="replaces a weight"):
            cinn_ray.InferenceSession(path, options_with(method, 3, 2, 1), db=db)
    session = cinn_ray.InferenceSession(path, options := options_with("add_initializer", 1, 2, 3), db=db)
    assert_array_equal(session.run(["y"], FEEDS)[0], FEEDS["x"] * np.float32([1, 2, 3]))
    assert options.intra_op_num_threads == 2
