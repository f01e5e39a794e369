import json
import shutil
from dataclasses import asdict, replace
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import cinn_ray
from cinn_ray.cli.main import app
from cinn_ray.errors import InputError
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.manifest import read_manifest
from cinn_ray.formats.records import StoredKernel
from cinn_ray.formats.versions import REVISION
from cinn_ray.lowering.gpu.schedule import GpuSchedule
from cinn_ray.runtime.profile import median_times
from cinn_ray.runtime.slow_path_reasons import Launched, SlowPathReasons
from tests.gpu_arrays import OnGpu
from tests.helpers import HOST, SOFTMAX, build, parse, planned, random, save
from tests.storage.samples import TUNED, execute
from tests.without_ray import InProcessJob

LAYER = '(double["[bold]n", 3, 8] x) => (y, z) { y = Relu(x)  z = Add(w, v) }'
WEIGHTS = {"w": random(8, 5, dtype=float), "v": random(8, 5, dtype=float, seed=1)}
ADD = "(float[n] x, float[m] z) => (float[k] y) { y = Add(x, z) }"
INSIDE, OUTSIDE = {"x": random(2, 3, 8, dtype=float)}, {"x": random(100, 3, 8, dtype=float)}


def warm(model, db, dims):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
        assert not cinn_ray.warm(model, dims, ["cpu"], db, trials=0).failed


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    warm(save(folder, LAYER, **WEIGHTS), folder / "kernels.db", {"[bold]n": 2})
    timing = "time_us = 1.5, default_time_us = 3, points = '[[2]]', threads = 8, device = 'A CPU'"
    execute(
        folder / "kernels.db", f"UPDATE kernels SET status = 'tuned', pinned = 1, {timing} WHERE bucket != 'generic'"
    )
    return folder


def load(folder, threads=2):
    return cinn_ray.load(folder / "model.onnx", folder / "kernels.db", threads=threads, on_miss="error")


def failed_guards(model, **feeds):
    (step,) = model.profile(feeds)["steps"]
    return step["failed_guards"]


def test_each_step_has_its_kernel_and_its_own_time_less_that_of_a_call(warmed, monkeypatch):
    model, now = load(warmed), [0]
    native = model._execute

    def execute_by_the_clock(code, arrays):
        words = np.frombuffer(code, np.int64)  # Threads, arrays, steps; then entry, scratch, buffers and dims.
        now[0] += 7 + (0 if not words[2] else 40 if words[2] == 2 else {2: 10, 3: 30}[words[5]])
        return native(code, arrays)

    model._execute = execute_by_the_clock
    for module in ("profile", "cpu.profile"):
        monkeypatch.setattr(f"cinn_ray.runtime.{module}.perf_counter", lambda: now[0] / 1e6)
    profile = model.profile(INSIDE)
    group, other = (each.unsplit.info.hash for each in planned(parse(LAYER, **WEIGHTS)).groups)
    assert profile["call_us"] == pytest.approx(47)
    assert profile["steps"] == [
        {
            "step": 0,
            "time_us": pytest.approx(10),
            "share": pytest.approx(0.25),
            "ops": "maximum -> float64[d0, 3, 8]",
            "group": group,
            "bucket": "S=17..64,R=1",
            "kernel": {
                "fusion_hash": group,
                "bucket": "S=17..64,R=1",
                "status": "tuned",
                "revision": REVISION,
                "target": HOST.name,
                "tuned_on": "8 threads",
                "pinned": True,
                "tuned_time_us": 1.5,
            },
            "library": None,
            "failed_guards": [],
        },
        {
            "step": 1,
            "time_us": pytest.approx(30),
            "share": pytest.approx(0.75),
            "ops": "add -> float64[8, 5]",
            "group": other,
            "bucket": "S=40,R=1",
            "kernel": profile["steps"][0]["kernel"] | {"fusion_hash": other, "bucket": "S=40,R=1"},
            "library": None,
            "failed_guards": [],
        },
    ]


@pytest.mark.parametrize(("seconds", "passes"), [(10, 3), (0.11, 5), (0, 51)])
def test_passes_are_bounded_and_the_first_is_left_out(monkeypatch, seconds, passes):
    calls = []
    monkeypatch.setattr("cinn_ray.runtime.profile.perf_counter", lambda: len(calls) * seconds)
    numbers = count()
    assert median_times(lambda: calls.append(None) or [next(numbers)]) == [(passes + 1) / 2]


def test_a_shape_outside_the_buckets_says_how_to_warm_it_and_is_not_counted(warmed):
    model = load(warmed)
    before = asdict(model.stats)
    step = model.profile(OUTSIDE)["steps"][0]
    assert (step["bucket"], step["kernel"]["bucket"]) == ("S=1025..4096,R=1", "generic")
    assert step["failed_guards"] == ["The bucket is not stored. Warm the model with --dim '[bold]n=100'."]
    assert asdict(model.stats) == before
    model.run(OUTSIDE)
    assert model.stats.generic_calls == 1


def test_a_broadcast_leaf_that_is_not_stored_is_named(db):
    warm(parse(ADD), db, {"n": 5, "m": 5})
    model = cinn_ray.load(parse(ADD), db)
    assert failed_guards(model, x=random(5), z=random(5)) == []
    assert failed_guards(model, x=random(5), z=random(1)) == [
        "The broadcast leaf for broadcast(m, n) = n and m = 1 is not stored. Warm the model with --dim n=5 --dim m=1."
    ]
    warm(parse(ADD), db, {"n": 5, "m": 1})
    assert failed_guards(cinn_ray.load(parse(ADD), db), x=random(5), z=random(1)) == []


def test_a_step_that_no_leaf_fits():
    plan = planned(ADD).plan
    (step,) = plan["steps"]
    kernels, sizes = build(ADD)._kernels, evaluate(plan["formulas"], [5, 1])
    guards = SlowPathReasons(plan, [(5,), (1,)], sizes, kernels)
    assert guards.failed(step | {"leaves": step["leaves"][:1]}, None) == ["No broadcast leaf fits: n (5) is not m (1)."]
    assert "too many ways" in guards.failed(step | {"leaves": []}, None)[0]


def test_bad_inputs_are_reported_as_by_run():
    with pytest.raises(InputError, match="'z' is missing"):
        build(ADD).profile({"x": random(7)})


def test_a_product_is_a_kernel_with_a_bucket_of_its_own_extents():
    model = build(parse("(float[n, 3, 8] x) => (y) { a = Relu(x)  y = MatMul(a, w) }", w=random(8, 5)))
    (step,) = model.profile({"x": random(2, 3, 8)})["steps"]
    assert step["bucket"] == "B=1,M=5..16,N=5,K=8"


def test_ops_are_known_for_what_was_compiled_and_not_stored(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="next load will repeat"):
        model = cinn_ray.load(parse(LAYER, **WEIGHTS), tmp_path / "file" / "kernels.db")
    assert model.profile(INSIDE)["steps"][0]["ops"] == "maximum -> float64[d0, 3, 8]"


def test_stats_name_other_hardware_alone(warmed, tmp_path):
    assert (load(warmed, 6).stats.tuned_on, load(warmed, 8).stats.tuned_on) == (("8 threads",), ())
    folder = shutil.copytree(warmed, tmp_path / "copy")
    execute(folder / "kernels.db", "UPDATE kernels SET system = system || '/4 threads' WHERE bucket != 'generic'")
    assert load(folder, 8).stats.tuned_on == ("4 threads",)


def test_a_gpu_row_without_hardware_was_tuned_on_its_timing_s_device():
    row = StoredKernel(**vars(TUNED), fusion_hash="", target="cuda:sm_90", revision=REVISION)
    assert (row.tuned_on.model, replace(row, hardware="H100").tuned_on.model) == (TUNED.timing.device, "H100")


def test_the_command(warmed, tmp_path):
    def run(feeds, *options):
        np.savez(tmp_path / "in.npz", **feeds)
        files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz", "--db", warmed / "kernels.db"]
        arguments = ["run", warmed / "model.onnx", *files, "--threads", 6, *options]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert_array_equal(np.load(tmp_path / "out.npz")["y"], load(warmed).run(feeds)["y"])
        return result.stdout

    assert run(INSIDE).endswith("Kernels were tuned on 8 threads, and ran on 6 threads.\n")
    _, steps, summary, _ = (part.splitlines() for part in run(INSIDE, "--profile").split("\n\n"))
    tuned, _, *rest = steps[1].split()[3:]
    assert (tuned, *rest[:5]) == ("1.5", "S=17..64,R=1", "tuned,", "pinned", str(REVISION), "-")
    assert " ".join(steps[2].split()[5:]) == f"S=40,R=1 tuned, pinned {REVISION} - add -> float64[8, 5]"
    assert sum(f"{HOST.name}  8 threads" in line for line in summary) == 2
    _, steps, _, notes = (part.splitlines() for part in run(OUTSIDE, "--profile").split("\n\n"))
    assert steps[1].split()[5:9] == ["S=1025..4096,R=1", "generic", str(REVISION), "[1]"]
    assert notes[0] == "[1] The bucket is not stored. Warm the model with --dim '[bold]n=100'."
    document = json.loads(run(OUTSIDE, "--profile", "--json"))
    assert [step["step"] for step in document["profile"]] == [0, 1]
    assert (document["generic_calls"], document["tuned_on"]) == (1, ["8 threads"])
    assert "profile" not in json.loads(run(OUTSIDE, "--json"))


def test_events_time_each_step_on_a_gpu(emulator):
    model = build(parse(LAYER, **WEIGHTS), GpuSchedule())
    steps = model.profile(INSIDE)["steps"]
    # The emulator's made-up clock gives a kernel 2 us, and 1 ns for each thread.
    expected = [2 + 1e-3 * launch.grid[0] * launch.block[0] for launch in emulator.launches()[-2:]]
    assert [step["time_us"] for step in steps] == pytest.approx(expected)
    assert model.hardware == "Emulated GPU"
    assert model.stats.untuned_calls == 0


def test_the_guards_of_a_cubin(gpu):
    def passed_over(*reasons):
        return [f"Variant {number} of the binary was passed over: {each}." for number, each in enumerate(reasons)]

    model = build(SOFTMAX, GpuSchedule(threads=64, team=8, held=8))
    assert failed_guards(model, x=random(2, 8)) == []
    assert failed_guards(model, x=random(2, 7)) == passed_over("m (7) is not a multiple of 4, as its vectors need")
    too_long = "m (68) is over 64, the longest row that it holds in registers"
    assert failed_guards(model, x=random(2, 68)) == passed_over(too_long, too_long)
    shifted = OnGpu(random(20), lambda x: x[1:17].reshape(2, 8))
    assert failed_guards(model, x=shifted) == passed_over("input 'x' is not aligned to 16 bytes")
    (step,) = model._plan["steps"]
    shape = (1 << 28, 8)
    guards = SlowPathReasons(model._plan, [shape], evaluate(model._plan["formulas"], shape), model._kernels)
    manifest = read_manifest(model._kernels[step["generic"]["fusion_hash"], "generic"].binary.code)
    first, second = guards.failed(step, Launched(manifest, [0, 0]))
    assert all("which its 32 bits do not hold" in reason for reason in (first, second))
