"""The search on a GPU, through PyCUDA. Under the emulator its times are made up, and none is stored."""

from dataclasses import replace

import pytest

from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.backends.cuda.target import TARGETS
from cinn_ray.backends.gpu.backend import GpuBackend
from cinn_ray.errors import DeviceError
from cinn_ray.formats.records import Timing
from cinn_ray.lowering.gpu.schedule import GpuSchedule
from cinn_ray.tuning.builder import Builder
from cinn_ray.tuning.gpu_runner import GpuRunner
from cinn_ray.tuning.runner import Runner
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.workers import LocalWorkers
from tests.helpers import SOFTMAX, only_info
from tests.tuning.test_search import make_task

pytestmark = pytest.mark.usefixtures("pycuda")

GPU_ENTRY = "\n}\nEXPORT"  # The end of each kernel.
HOPPER = GpuBackend(TARGETS["cuda:sm_90"])


def make_gpu_task(*model, **options):
    gpu = find_gpus()[0]
    return replace(make_task(*model, **options), target=gpu.targets[0], device=gpu)


def cubin(schedule, statement=""):
    source = HOPPER.generate(only_info(SOFTMAX), schedule).replace(GPU_ENTRY, statement + GPU_ENTRY)
    return HOPPER.compile(source, may_spill=False)


def check(*arguments):
    return GpuRunner(["cuda"]).perform(None, Runner.check, arguments)


def test_a_bucket_is_tuned_beside_cinns_schedule():
    task = make_gpu_task(trials=2)
    result = tune(task, LocalWorkers(b""))
    tuned, generic = result.kernels
    assert (tuned.status, tuned.timing.device, generic.timing) == ("tuned", task.device.model, None)
    assert {trial.outcome for trial in result.trials} == {"timed"}
    (table,) = HOPPER.baselines(HOPPER.measure(task.info, task.buckets[0].points[-1]))
    assert table in [GpuSchedule(**trial.schedule) for trial in result.trials]
    assert result.candidates_tried == 2


def test_a_winner_never_loses_to_cinns_schedule(monkeypatch):
    task = make_gpu_task(trials=1)
    (table,) = HOPPER.baselines(HOPPER.measure(task.info, task.buckets[0].points[-1]))
    builder = Builder()
    code = builder.compile(task.target, builder.lower(task.record, task.target, table, ()), False).code

    def confirm(self, record, checked_at, points, first, second):
        return Timing(*(9.9 if each == code else 10.0 for each in (first, second)), (), 0, "")

    monkeypatch.setattr(Runner, "race", lambda *arguments: dict.fromkeys(arguments[-1], 10.0))
    monkeypatch.setattr(Runner, "confirm", confirm)
    winner = tune(task, LocalWorkers(b"")).kernels[0]
    assert (GpuSchedule(**winner.schedule), winner.timing.time_us) == (table, 9.9)


def test_pycuda_gets_the_manifests_launch_sizes(emulator):
    assert check(only_info(SOFTMAX).text, ((37, 20),), cubin(GpuSchedule(threads=64, team=8))) is None
    ((name, grid, block, stream),) = emulator.launches()
    assert (name[-15:], grid, block) == ("variant0_stage0", (5, 1, 1), (64, 1, 1))
    assert stream > 2


@pytest.mark.parametrize(("rows", "is_cold"), [(100, False), (3000, True)])
def test_the_cache_is_cleared_only_where_the_data_would_not_stay_in_it(emulator, rows, is_cold):
    runner, code = GpuRunner(["cuda"]), cubin(GpuSchedule(threads=64, team=8))
    names = "cuMemsetD8Async", "cuEventElapsedTime"
    before = [emulator.calls(name) for name in names]
    timing = runner.perform(None, Runner.confirm, (only_info(SOFTMAX).text, 0, [(rows, 32)], code, code))
    fills, samples = (emulator.calls(name) - count for name, count in zip(names, before, strict=True))
    assert timing.time_us > 0
    assert samples >= 7
    assert (fills > samples) == is_cold


@pytest.mark.parametrize(
    ("statement", "detail"),
    [("out0[-1] = 0;", "wrote outside its buffers"), ("if (!thread && !blockIdx.x) out0[0] *= 1.001f;", "of output 0")],
)
def test_a_wrong_kernel_is_rejected(emulator, statement, detail):
    rejection = check(only_info(SOFTMAX).text, ((3, 5),), cubin(GpuSchedule(team=1), statement))
    assert rejection.reason == "mismatch"
    assert detail in rejection.detail


def test_a_device_fault_is_an_error_that_names_it(emulator):
    with pytest.raises(DeviceError, match=r"(?i)illegal.*(memory|address)"):
        check(only_info(SOFTMAX).text, ((3, 5),), cubin(GpuSchedule(), "out0[1L << 40] = 0;"))
