from dataclasses import asdict, replace
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from cinn_ray.backends.cpu.compiler import compile_launcher
from cinn_ray.backends.gpu.backend import GpuBackend
from cinn_ray.formats.records import Timing
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.lowering.gpu.schedule import GpuSchedule
from cinn_ray.planning.demand import collect_demands
from cinn_ray.tuning.builder import Builder, UnfitWorkerError
from cinn_ray.tuning.runner import CpuRunner, Runner
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import CpuSpec, Task
from cinn_ray.tuning.workers import LocalWorkers
from tests.helpers import HOST, SOFTMAX, planned

# At any vector width its default schedule is the generic one.
LAYER_NORM = "(float[n, 40] x, float[40] w) => (float[n, 40] y) { y = LayerNormalization(x, w) }"
ENTRY = "    return f->status;"


def make_task(model=LAYER_NORM, trials=3, **ranges):
    (demand,) = collect_demands([planned(model)], ranges or {"n": (601, 1000)})
    return Task(
        demand.info.text,
        HOST.name,
        CpuSpec(HOST.name),
        True,
        demand.check_points,
        tuple(demand.buckets.values()),
        trials,
    )


def plant(monkeypatch, code, is_victim=lambda schedule: schedule != Schedule()):
    """Have some candidates run one more statement before they return."""
    honest = Builder.lower

    def lower(self, record, target, schedule, disabled):
        source = honest(self, record, target, schedule, disabled)
        return source.replace(ENTRY, f"f32 *out = call->buffers[2]; {code}\n{ENTRY}") if is_victim(schedule) else source

    monkeypatch.setattr(Builder, "lower", lower)


def search(task):
    return tune(task, LocalWorkers(compile_launcher()))


def test_each_bucket_gets_a_measured_winner_within_the_budget():
    task, shares = make_task(n=(1, 64)), []
    result = tune(task, LocalWorkers(compile_launcher()), shares.append)
    *tuned, generic = result.kernels
    assert [kernel.bucket for kernel in tuned] == [f"S={cell},R=40" for cell in ("0..1", "2..4", "5..16", "17..64")]
    for kernel, request in zip(tuned, task.buckets, strict=True):
        assert (kernel.status, kernel.timing.points) == ("tuned", request.points)
        assert any(trial.time_us for trial in result.trials if trial.bucket == kernel.bucket)
    assert (generic.bucket, generic.status, generic.timing) == ("generic", "untuned", None)
    assert result.candidates_tried == 3
    # Each bucket that the first round races moves the progress on.
    assert shares == sorted(shares) and len({share for share in shares if 0 < share < 0.4}) == 2 + len(tuned)


def test_the_fastest_candidate_wins_and_keeps_its_confirmed_times(monkeypatch):
    times = {}

    def race(self, record, checked_at, points, trusted, codes):
        for code in codes.values():
            # The second candidate to be raced is the fastest: neither the first that beats the default, nor the last.
            times.setdefault(code, {0: 10.0, 2: 4.0}.get(len(times), 8.0))
        return {name: times[code] for name, code in codes.items()}

    def confirm(self, record, checked_at, points, first, second):
        return Timing(times[first] + 1, times[second] + 1, (), 1, "")

    monkeypatch.setattr(Runner, "race", race)
    monkeypatch.setattr(Runner, "confirm", confirm)
    winner = search(make_task()).kernels[0]
    assert list(times.values()) == [10, 8, 4, 8]
    assert (times[winner.binary.code], winner.timing.time_us, winner.timing.default_time_us) == (4, 5, 11)


def test_no_trials_means_defaults_and_no_times():
    result = search(make_task(trials=0))
    assert {(kernel.status, kernel.timing) for kernel in result.kernels} == {("untuned", None)}
    assert not result.trials


@pytest.mark.parametrize(
    ("fault", "outcome", "detail"),
    [
        ("if (d0) out[0] *= 1.001f;", "mismatch", "of output 0"),
        ("out[40 * d0] = 0;", "mismatch", "wrote outside its buffers"),
        ("if (d0 > 600) out[7] += 0.01f;", "mismatch", "at (0, 7) of output 0"),
        ("f->status = 1;", "mismatch", "reported an index out of bounds"),
        ("not C at all", "compile_error", "error"),
    ],
)
def test_a_faulty_candidate_is_a_result_and_never_timed(monkeypatch, fault, outcome, detail):
    plant(monkeypatch, fault)
    result = search(make_task())
    faulty = [trial for trial in result.trials if Schedule(**trial.schedule) != Schedule()]
    assert faulty
    assert all((trial.outcome, trial.time_us) == (outcome, None) and detail in trial.detail for trial in faulty)
    assert {Schedule(**kernel.schedule) for kernel in result.kernels} == {Schedule()}


def test_an_index_that_nothing_uses_is_no_fault_of_the_kernel():
    model = "(float[n, n] x, int64[9] i) => (float[9, n] y) { y = Gather(x, i) }"
    assert (0,) in make_task(model).check_points
    assert not search(make_task(model, trials=0)).failure


def test_a_faulty_generic_kernel_fails_the_group(monkeypatch):
    plant(monkeypatch, "if (d0) out[0] = 9;", is_victim=lambda _: True)
    result = search(make_task())
    assert not result.kernels
    assert "generic kernel failed (mismatch)" in result.failure


@pytest.mark.parametrize(("confirmed_us", "wins"), [(5.0, True), (10.0, False)])
def test_a_winner_must_beat_the_default_again(monkeypatch, confirmed_us, wins):
    def race(self, record, checked_at, points, trusted, codes):
        return {name: 10.0 if code == trusted else 1.0 for name, code in codes.items()}

    monkeypatch.setattr(Runner, "race", race)
    monkeypatch.setattr(Runner, "confirm", lambda *_: Timing(confirmed_us, 10.0, (), 1, ""))
    assert (Schedule(**search(make_task()).kernels[0].schedule) != Schedule()) == wins


def test_a_bucket_too_large_to_time_inherits_and_has_no_time():
    task = make_task(trials=1, n=(2**30, 2**30))
    assert search(task).kernels[0].status == "untuned"
    winners = {"S=2..4,R=40": {"unroll": 1}, "S=4097..16384,R=40": {"rows": 4}}
    inherited = search(replace(task, stored_winners=winners)).kernels[0]
    assert (inherited.status, inherited.timing, Schedule(**inherited.schedule)) == ("inherited", None, Schedule(rows=4))


@pytest.mark.parametrize(
    "model",
    [
        "(float[n] x) => (float[n] y) { a = Log(x)  y = Sqrt(a) }",
        "(float[5, 8] t, int64[n] i) => (float[n, 8] y) <int64 three = {3}> { j = Add(i, three)  y = Gather(t, j) }",
    ],
)
def test_inputs_are_drawn_again_until_they_suit_the_ops(model):
    task = make_task(model)
    cases = CpuRunner({HOST.machine: compile_launcher()})._cases(task.record, ((131,),))
    assert (cases[0].expected[0].low == cases[0].expected[0].low).all()


def test_a_default_that_spills_gives_way_to_a_lighter_one(monkeypatch):
    heavy, light = GpuSchedule(threads=1024, team=1024, held=80), GpuSchedule(threads=1024, team=1024)
    monkeypatch.setattr(GpuBackend, "defaults", lambda *_: iter([heavy, light]))
    result = search(replace(make_task(SOFTMAX, n=(9, 9), m=(9, 9)), target="cuda:sm_90", device=None))
    assert [(GpuSchedule(**trial.schedule), trial.outcome) for trial in result.trials] == [(heavy, "over_limit")]
    assert (result.kernels[0].status, GpuSchedule(**result.kernels[0].schedule)) == ("untuned", light)


def test_the_winner_of_a_similar_group_is_tried_first():
    hint = Schedule(unroll=2, rows=2, grain=777)
    result = search(replace(make_task(trials=1), hints={"S=65..256,R=768": asdict(hint)}))
    assert {Schedule(**trial.schedule) for trial in result.trials} == {Schedule(), hint}


def test_a_stored_generic_kernel_is_checked_and_not_built_again(monkeypatch):
    stored = search(make_task(trials=0)).kernels[-1].binary
    other = search(make_task(LAYER_NORM.replace("(x, w)", "<epsilon = 0.5>(x, w)"), trials=0)).kernels[-1].binary
    monkeypatch.setattr(Builder, "compile", lambda *_: pytest.fail("compiled"))
    task = replace(make_task(trials=0), needs_generic=False)
    assert search(replace(task, generic=stored)).kernels[0].binary == stored
    assert "mismatch" in search(replace(task, generic=other)).failure


def test_time_runs_out_on_the_buckets_that_matter_least(monkeypatch):
    clock = SimpleNamespace(now=0)
    honest = Runner.race

    def slow_race(*arguments):
        clock.now += 100
        return honest(*arguments)

    monkeypatch.setattr(Runner, "race", slow_race)
    for module in ("search", "workers"):
        monkeypatch.setattr(f"cinn_ray.tuning.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    task = make_task(trials=1, n=(1, 64))
    named = replace(task.buckets[1], calls=1)
    result = search(
        replace(task, seconds=100, needs_generic=False, buckets=(task.buckets[0], named, *task.buckets[2:]))
    )
    assert [(kernel.bucket, kernel.status) for kernel in result.kernels] == [(named.label, "tuned")]


def test_the_device_sets_the_threads_that_kernels_are_timed_with():
    assert search(replace(make_task(trials=1), device=CpuSpec(HOST.name, 1))).kernels[0].timing.threads == 1


def test_a_bucket_is_not_called_tuned_when_there_was_no_time_for_a_candidate(monkeypatch):
    for module in ("search", "workers"):
        clock = chain([0] * (module == "search"), repeat(50))
        monkeypatch.setattr(f"cinn_ray.tuning.{module}.time", SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr("cinn_ray.tuning.search._ROUNDS", [(1.0, 0.4, 0.6)])
    assert not search(replace(make_task(), seconds=100, needs_generic=False)).kernels


def test_a_machine_that_compiles_nothing_blames_no_candidate(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(UnfitWorkerError, match="cannot compile even an empty kernel"):
        Builder().compile(HOST.name, "int x;", False)
