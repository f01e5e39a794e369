"""`run(out=...)`, and the launch under `run`."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cinn_ray
from cinn_ray.backends.cuda.driver import call, primary_context
from cinn_ray.errors import InputError
from cinn_ray.formats.records import CALL_SEED
from cinn_ray.runtime.cuda.arrays import download
from cinn_ray.runtime.gpu.programs import Workspace
from cinn_ray.runtime.memory import aligned_bytes
from cinn_ray.runtime.reseeded import ReseededModel
from tests.gpu_arrays import ByDlpack, OnGpu, new_stream
from tests.helpers import FAMILIES, assert_within_reference, build, parse, random
from tests.runtime.test_cuda_model import CHAIN, NEGATE, counted, on_gpu
from tests.runtime.test_model import misaligned

# Each kind of model has these inputs and outputs, and computes y = -x and z = |x|.
PAIR = "(float[n, 6] x) => (float[n, 6] y, float[n, 6] z) { y = Neg(x)  z = Abs(x) }"
RESHAPED = """(float[n, 6] x, int64[2] shape) => (float[a, b] y, float[n, 6] z) {
    minus = Neg(x)  r = Reshape(minus, shape)  y = Squeeze(r)  z = Abs(x) }"""
SCALED = "(float[n, 6] x, float[6] w) => (float[n, 6] y, float[n, 6] z) { y = Mul(x, w)  z = Abs(x) }"
X, UNTOUCHED = random(4, 6), 7


def blank(*shape, dtype=np.float32):
    return np.full(shape or X.shape, UNTOUCHED, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    return tmp_path_factory.mktemp("out") / "kernels.db"


@pytest.fixture(params=["cpu", "cuda", "hip", "partitioned", "specialized", "scalar", "overridable"])
def run(request, monkeypatch, shared_db):
    """A function that runs one kind of model on an input x and an `out`."""
    kind, others = request.param, {}
    if kind == "cpu":
        model = build(PAIR)
    elif kind in ("cuda", "hip"):
        request.getfixturevalue("emulated_hip" if kind == "hip" else "gpu")
        monkeypatch.setattr("tests.helpers.GPU_FAMILY", kind)
        model = on_gpu(PAIR)
    elif kind == "partitioned":
        model = cinn_ray.load(parse(PAIR), shared_db, deny_ops=["Neg"])
    elif kind in ("specialized", "scalar"):
        text = RESHAPED if kind == "specialized" else RESHAPED.replace("Squeeze", "Identity")
        model, others = cinn_ray.load(parse(text), shared_db), {"shape": [-1, 6]}
    else:
        model = cinn_ray.load(parse(SCALED, w=np.full(6, -1, np.float32)), shared_db)
    assert type(model).__name__.lower() == {"hip": "gpu"}.get(kind, kind) + "model"
    return lambda x, out: model.run({"x": x, **others}, out=out)


def test_results_go_into_the_callers_arrays_which_are_returned(run):
    halves = blank(2, 4, 6)  # They touch, but do not overlap.
    for out in ({"z": halves[0], "y": halves[1]}, {"z": blank()}, {"y": misaligned(blank())}, {}):
        for x in (X, np.asfortranarray(2 * X)):
            results = run(x, out)
            assert list(results) == ["y", "z"]
            assert all(results[name] is array for name, array in out.items())
            assert_array_equal(results["y"], -x, strict=True)
            assert_array_equal(results["z"], abs(x), strict=True)


def test_a_wrong_out_is_named_before_anything_is_written(run):
    both, whole = blank(7, 6), blank()
    for x, wrong, message in [
        (X, {"zz": blank()}, "no output 'zz'. Did you mean 'z'"),
        (X, {"z": blank(dtype=np.float64)}, r"out\['z'\] must be float32, but is float64"),
        (X, {"z": blank(dtype=">f4")}, "must be float32, but is >f4"),
        (X, {"z": blank(6, 4)}, r"out\['z'\] must have shape \[4, 6\] for these inputs, but has \[6, 4\]"),
        (X, {"z": blank().tolist()}, "must be a numpy array, not a list"),
        (X, {"z": read_only(blank())}, "is read-only"),
        (X, {"z": blank(6, 4).T}, "is not contiguous"),
        (X, {"y": both[:4], "z": both[3:]}, r"out\['z'\] overlaps out\['y'\]"),
        (whole, {"z": whole}, "overlaps input 'x'"),
        (both[:4], {"z": both[:4]}, r"out\['z'\] overlaps input 'x'"),
        (both[::-2], {"z": both[1:5]}, "overlaps input 'x'"),
    ]:
        out = {"y": blank()} | wrong
        with pytest.raises(InputError, match=message):
            run(x, out)
        assert all(np.all(np.equal(array, UNTOUCHED)) for array in out.values())
    with pytest.raises(InputError, match="out takes a dict from output names to arrays, not a ndarray"):
        run(X, blank())


def test_an_output_may_lie_in_a_gap_of_a_strided_input():
    rows = random(4, 6)
    x = rows[::3]
    build(PAIR).run({"x": x}, out={"y": rows[1:3]})
    assert_array_equal(rows[1:3], -random(4, 6)[::3])


def test_an_input_that_decides_a_shape_is_not_overwritten(shared_db):
    model, memory = cinn_ray.load(parse(RESHAPED), shared_db), np.array([4, 6] * 6)
    with pytest.raises(InputError, match="overlaps input 'shape'"):
        model.run({"x": X, "shape": memory[:2]}, out={"y": memory.view(np.float32).reshape(4, 6)})


def test_an_output_whose_shape_a_partition_finds(shared_db):
    model = cinn_ray.load(parse("(float[n] x) => (float[k] y) { u = Unique(x)  y = Neg(u) }"), shared_db)
    assert model.run({"x": [1, 2, 1]}, out={"y": blank(2)})["y"].tolist() == [-1, -2]
    with pytest.raises(InputError, match=r"must have shape \[3\] for these inputs, but has \[2\]"):
        model.run({"x": [1, 2, 3]}, out={"y": blank(2)})


def test_a_reseeded_model_passes_out_on():
    group = cinn_ray.Group()
    group.output("y", group.input(CALL_SEED, [], "uint64"))
    model, y = ReseededModel(build(group)), np.zeros((), np.uint64)
    seeds = {int(model.run({}, out={"y": y})["y"]) for _ in range(3)}
    assert len(seeds) == 3
    assert int(y) in seeds


@pytest.mark.parametrize("skipped", [1, 3, 16])
def test_streaming_stores_stay_inside_an_output_that_starts_anywhere(skipped):
    x, memory = random(37, 50), aligned_bytes(4 * 2000).view(np.float32)
    memory[:] = UNTOUCHED
    build(NEGATE, FAMILIES["tiled-rows"]).run({"x": x}, out={"y": memory[skipped:][: x.size].reshape(x.shape)})
    assert_array_equal(memory, np.concatenate([blank(skipped), -x.ravel(), blank(2000 - skipped - x.size)]))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_scalars_empty_arrays_and_bfloat16(request, device, shape):
    dims = str(list(shape)) if shape else ""
    if device == "gpu":
        request.getfixturevalue("gpu")
    model = (on_gpu if device == "gpu" else build)(f"(bfloat16{dims} x) => (bfloat16{dims} y) {{ y = Neg(x) }}")
    x, y = np.ones(shape, ml_dtypes.bfloat16), np.zeros(shape, ml_dtypes.bfloat16)
    assert model.run({"x": x}, out={"y": y})["y"] is y
    assert_array_equal(y, -x)


def peak_bytes(function):
    """numpy reports its arrays to tracemalloc."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_cpu_launch_allocates_no_array():
    model, x, y = build(CHAIN), random(1000, 8), blank(1000, 8)
    program = model.program_for((x.shape,))
    assert program.workspace_bytes >= x.nbytes
    workspace = aligned_bytes(program.workspace_bytes)
    assert peak_bytes(lambda: model.launch(program, [x, y], workspace)) < 1000
    assert_within_reference(CHAIN, {"x": x}, {"y": y})
    assert peak_bytes(lambda: model.run({"x": x}, out={"y": y})) > program.workspace_bytes  # It makes its arena.
    assert peak_bytes(lambda: model.run({"x": x}, out={"y": y})) < y.nbytes / 4
    assert peak_bytes(lambda: model.run({"x": x})) > y.nbytes


class Writable(OnGpu):
    @property
    def __cuda_array_interface__(self):
        return super().__cuda_array_interface__ | {"data": (self.address, False)}


def read_back(array, stream=1):
    """Return the bytes of the whole allocation that a view on the GPU lies in."""
    memory = getattr(array, "source", array).memory
    raw = np.empty(memory.capacity, np.uint8)
    with primary_context(0):
        download(memory.address, raw, stream)
        call("cuStreamSynchronize", stream)
    return raw


@pytest.mark.parametrize("wrap", [Writable, ByDlpack])
@pytest.mark.parametrize("skipped", [0, 1, 4], ids=["aligned", "off-the-element", "off-the-vector"])
def test_arrays_on_the_gpu_are_written_where_they_lie(gpu, wrap, skipped):
    model, x, raw = on_gpu(NEGATE), random(4, 8), blank(160, dtype=np.uint8)
    y = wrap(raw, lambda raw: raw[skipped:][: x.nbytes].view(np.float32).reshape(x.shape))
    for given in (OnGpu(2 * x), x):
        assert model.run({"x": given}, out={"y": y})["y"] is y
    raw[skipped:][: x.nbytes] = (-x).view(np.uint8).ravel()
    assert_array_equal(read_back(y), raw)


def test_outputs_on_the_host_and_on_the_gpu_in_one_call(gpu):
    y = blank()
    results = on_gpu(PAIR).run({"x": OnGpu(X)}, stream=new_stream(), out={"y": y})
    assert_array_equal(y, -X)
    assert_array_equal(results["z"].numpy(), abs(X))


def test_an_earlier_output_can_be_written_again_on_another_stream(gpu):
    model, given = on_gpu(NEGATE), OnGpu(2 * X)
    y = model.run({"x": OnGpu(X)})["y"]
    assert model.run({"x": given}, stream=new_stream(), out={"y": y})["y"] is y
    assert_array_equal(y.numpy(), -2 * X)


def test_a_wrong_out_on_the_gpu_is_named_before_anything_is_launched(emulator):
    model, x = on_gpu(PAIR), Writable(blank(7, 6), lambda both: both[:4])
    shifted = Writable(blank())
    shifted.address = x.address + 3 * 24
    launches = counted(emulator, "cuLaunchKernel")
    for out, message in [
        ({"z": OnGpu(blank())}, "is read-only"),
        ({"z": Writable(blank(dtype=np.int32))}, "must be float32, but is int32"),
        ({"z": Writable(blank(6, 4))}, "must have shape"),
        ({"z": Writable(blank(6, 4), np.transpose)}, "is not contiguous"),
        ({"z": ByDlpack(blank(), ordinal=1)}, r"out\['z'\] is on GPU 1"),
        ({"z": shifted}, "overlaps input 'x'"),
        (dict.fromkeys("yz", Writable(blank())), r"overlaps out\['y'\]"),
    ]:
        with pytest.raises(InputError, match=message):
            model.run({"x": x}, out=out)
    assert launches() == [0]


def test_a_negated_view_is_refused_since_dlpack_drops_its_sign(gpu):
    negated = ByDlpack(X)
    negated.is_neg = lambda: True
    for feeds, out in [({"x": negated}, None), ({"x": X}, {"y": negated})]:
        with pytest.raises(InputError, match="resolve_neg"):
            on_gpu(NEGATE).run(feeds, out=out)


_ALLOCATIONS_AND_WAITS = ("cuMemAlloc", "cuMemHostAlloc", "cuStreamSynchronize", "cuCtxSynchronize")


def test_a_call_on_a_stream_with_out_on_the_gpu_neither_allocates_nor_waits(emulator):
    gc.collect()  # Freeing an earlier test's memory would wait.
    model, stream, x = on_gpu(CHAIN), new_stream(), random(5, 8)
    given, outputs = OnGpu(x), [Writable(blank(5, 8)) for _ in range(4)]
    model.run({"x": given}, stream, out={"y": outputs[0]})
    calls = counted(emulator, *_ALLOCATIONS_AND_WAITS)
    for y in outputs:
        model.run({"x": given}, stream, out={"y": y})
    assert calls() == [0, 0, 0, 0]
    for y in outputs:
        assert_within_reference(CHAIN, {"x": x}, {"y": read_back(y, stream).view(np.float32).reshape(5, 8)})


def test_a_cuda_launch_neither_allocates_nor_waits_and_so_can_be_captured(emulator):
    gc.collect()
    model, stream, x, context = on_gpu(CHAIN), new_stream(), random(5, 8), primary_context(0)
    program = model.program_for((x.shape,))
    sizes = program.workspace_bytes, program.counter_bytes, program.status_bytes
    memory = [OnGpu(np.zeros(size + 1, np.uint8), stream=stream) for size in sizes]
    workspace = Workspace(*(each.address for each in memory))
    given, direct, replayed = (OnGpu(array, stream=stream) for array in (x, blank(5, 8), blank(5, 8)))
    calls = counted(emulator, *_ALLOCATIONS_AND_WAITS)
    model.launch(program, [given.address, direct.address], workspace, stream)
    assert calls() == [0, 0, 0, 0]
    with context:
        addresses = [given.address, replayed.address]
        graph = context.capture(stream, lambda: model.launch(program, addresses, workspace, stream))
        graph.launch(stream)
    for y in (direct, replayed):
        assert_within_reference(CHAIN, {"x": x}, {"y": read_back(y, stream).view(np.float32).reshape(5, 8)})
