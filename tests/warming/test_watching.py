"""`warm --misses --watch`, on a clock that jumps whenever the watcher sleeps."""

import json
from types import SimpleNamespace

import pytest

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.errors import UsageError
from cinn_ray.tuning.task import TaskResult
from cinn_ray.warming import watching
from tests.helpers import parse, random
from tests.storage.samples import backdate, execute
from tests.warming.test_coordinator import InstantRay
from tests.warming.test_recorded_shapes import counts, serve
from tests.without_ray import InProcessJob


class Clock:
    """Runs the next of some actions at each sleep, and then sleeps until `end`, where it interrupts."""

    def __init__(self):
        self.now, self.end, self.actions = 1000.0, 0, []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        if self.actions:
            self.actions.pop(0)()
        elif self.now > self.end:
            raise KeyboardInterrupt


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watching, "time", clock := Clock())
    return clock


@pytest.fixture
def rays(monkeypatch, clock):
    """Has the time of each Ray's start, and its tasks. It answers at once, and fails the groups in `failing`."""
    rays = SimpleNamespace(starts=[], tasks=[], failing=set(), alive=0)

    class StandIn(InProcessJob):
        def begin(self):
            rays.starts.append(clock.now)

        def __enter__(self):
            rays.alive += 1

        def __exit__(self, *_):
            rays.alive -= 1

        def receive(self, seconds):
            tasks, self._tasks = self._tasks, []
            rays.tasks += [task for _, task in tasks]
            fails, result = TaskResult(failure="it broke"), InstantRay()._result
            return [(n, fails if task.info.summary.split()[0] in rays.failing else result(task)) for n, task in tasks]

    monkeypatch.setattr("cinn_ray.warming.run.RayJob", StandIn)
    return rays


def record(db, op, *sizes):
    model = cinn_ray.load(parse(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}"), db, on_miss="record")
    for size in sizes:
        model.run({"x": random(size)})
    model.flush()


def test_a_server_beside_a_watcher_comes_to_run_tuned(without_ray, tuned, db, clock, program):
    model = cinn_ray.load(tuned, db, on_miss="record")
    clock.actions = [lambda: None, lambda: serve(model, 100).flush(), lambda: serve(model, 100).flush(), model.refresh]
    printed = program("warm", "--misses", "--watch", "--trials", 1, "--db", db, "--json")
    assert (json.loads(printed.out)["compiled"], counts(db), serve(model, 100).stats.untuned_calls) == (1, [], 2)
    assert printed.err.splitlines()[-1].startswith("Stopped.")
    listed = [(job["kind"], job["status"], job["done"]) for job in KernelDatabase(db).jobs()[1:]]
    assert listed == [("watch", "stopped", 1), ("round", "succeeded", 1)]


def test_the_costliest_goes_first_and_a_model_that_always_fails_is_tried_ever_more_rarely(db, clock, rays, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 30)
    record(db, "Abs", 9, 9, 9)
    record(db, "Neg", 1_000_000)
    rays.failing, clock.end = {"neg"}, 1500
    clock.actions = [lambda: record(db, "Abs", 100), lambda: idle.append(rays.alive)]
    idle = []
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="it broke"):
        cinn_ray.warm(db=db, misses=True, watch=True)
    assert [task.info.summary.split()[0] for task in rays.tasks] == ["neg", "abs", "abs", "neg", "neg", "neg"]
    assert (rays.starts, idle, counts(db)) == ([1000, 1030, 1060, 1180, 1420], [0], [(1_000_000, 1)])


def test_a_target_that_cannot_be_built_keeps_no_other_from_being_tuned(db, clock, rays):
    record(db, "Abs", 9)
    execute(db, "UPDATE misses SET target = 'nowhere:1', calls = 100 WHERE calls > 0")
    record(db, "Abs", 100)
    clock.end = 1050
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="nowhere") as warnings:
        cinn_ray.warm(db=db, misses=True, watch=True)
    assert (len(warnings), counts(db)) == (1, [(9, 100)])


def test_a_watcher_outlasts_its_database(postgres_server, postgres_url, clock, rays, program):
    clock.actions = [postgres_server.stop, *[lambda: None] * 3, postgres_server.start]
    clock.actions.append(lambda: record(postgres_url, "Abs", 9))
    printed = program("warm", "--misses", "--watch", "--db", postgres_url)
    assert 1 <= printed.err.count("goes on trying") <= 2
    assert (len(rays.tasks), counts(postgres_url)) == (1, [])
    assert postgres_server.password not in printed.err + json.dumps(KernelDatabase(postgres_url).jobs())


@pytest.mark.parametrize("options", [{}, {"misses": True, "check": True}, {"misses": True, "trials": 0}])
def test_a_watcher_that_could_tune_nothing_is_refused(options):
    with pytest.raises(UsageError, match="watch tunes"):
        cinn_ray.warm("model.onnx", watch=True, **options)


@pytest.mark.parametrize("has_file", [False, True])
def test_gc_keeps_a_model_that_a_server_uses_though_it_runs_tuned(tuned, db, tmp_path, has_file):
    file = tmp_path / "misses.db" if has_file else None
    for table in ("plans", "kernels"):
        backdate(db, table, days=90)
    assert KernelDatabase(db).gc(older_than="30d", dry_run=True)["models"] == ["model.onnx"]
    model = serve(cinn_ray.load(tuned, db, on_miss="record", misses_file=file), 9)
    model.flush()
    if file:
        cinn_ray.warm(db=db, misses_file=file)
    assert (model.stats.untuned_calls, counts(db), KernelDatabase(db).stats()["misses"]) == (0, [], 0)
    for limit, kernels in [({"older_than": "30d"}, 0), ({"max_size": "1kB"}, 0), ({"max_size": 0}, 3)]:
        assert KernelDatabase(db).gc(**limit, dry_run=True)["kernels"] == kernels
    execute(db, "UPDATE misses SET seen_at = '2020-01-01 00:00:00'")
    assert KernelDatabase(db).gc(older_than="30d")["models"] == ["model.onnx"]


def test_gc_keeps_a_served_model_without_dims_after_its_shape_is_tuned(db, without_ray):
    model = cinn_ray.load(parse("(float[3] x) => (y) { y = Neg(x) }"), db, on_miss="record")
    model.run({"x": random(3)})
    model.flush()
    assert cinn_ray.warm(db=db, misses=True, trials=1).compiled == 1
    assert KernelDatabase(db).misses() == []
    assert KernelDatabase(db).gc(max_size="1kB", dry_run=True)["kernels"] == 0
