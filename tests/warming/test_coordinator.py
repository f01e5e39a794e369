"""The order and the sharing of work, with a stand-in for Ray that answers each task at once."""

import math
import time

import pytest

from cinn_ray.formats.records import Binary, KernelRecord, Timing
from cinn_ray.kernel_lookup.lookup import look_up
from cinn_ray.planning.demand import collect_demands
from cinn_ray.runtime.host import Host
from cinn_ray.scheduler.placement import HardwareRequest, Resources, place_targets
from cinn_ray.storage import tuning_results
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.tuning.task import CpuCapabilities, TaskResult
from cinn_ray.warming import coordinator
from cinn_ray.warming.coordinator import Coordinator
from cinn_ray.warming.job import Job
from cinn_ray.warming.summary import summarize
from cinn_ray.warming.worklist import find_work
from tests.helpers import HOST, LAYER_NORM, planned

WIDTHS = (8, 512, 64)
MODELS = [planned(LAYER_NORM.replace("24", str(width))) for width in WIDTHS]
HASHES = [model.groups[0].unsplit.info.hash for model in MODELS]
NODE = Resources([CpuCapabilities((HOST.name,), 8)], [], "")


class InstantRay:
    capacity = 2

    def __init__(self, failing=(), on_idle=lambda: None):
        self.tasks, self.most_in_flight = [], 0
        self._in_flight, self._failing, self._on_idle = [], failing, on_idle

    def start(self):
        return NODE

    def send(self, number, task):
        self.tasks.append(task)
        self._in_flight.append((number, task))
        self.most_in_flight = max(self.most_in_flight, len(self._in_flight))

    def receive(self, seconds):
        if not self._in_flight:
            self._on_idle()
            return []
        number, task = self._in_flight.pop(0)
        return [(number, TaskResult(failure="it broke") if task.info.hash in self._failing else self._result(task))]

    def _result(self, task):
        binary, timing = Binary(task.record.encode(), "source"), Timing(1, 2, (), task.device.threads or 8, "")
        rows = [KernelRecord("generic", "untuned", {}, binary)] * task.needs_generic
        status = "tuned" if task.trials else "untuned"
        schedule = {"width": task.info.body.extents[1]}
        rows += [
            KernelRecord(each.label, status, schedule, binary, timing if task.trials else None, task.trials)
            for each in task.buckets
        ]
        return TaskResult(tuple(rows))

    @property
    def order(self):
        return [(WIDTHS[HASHES.index(task.info.hash)], len(task.buckets), task.trials) for task in self.tasks]


def coordinate(db, ray, seconds=math.inf, on_progress=lambda _: None, **settings):
    job, database = Job((), {"n": (5, 64)}, (HOST.name,), trials=3, **settings), Database(db)
    demands = collect_demands(MODELS, job.ranges, shapes=job.shapes)
    worklist = find_work(demands, place_targets(HardwareRequest(job.targets, threads=job.threads), NODE), job, database)
    with Leases(database) as leases:
        Coordinator(job, database, ray, time.monotonic() + seconds, on_progress).run(worklist, leases)
    return worklist


def test_generic_kernels_come_first_and_then_the_costliest_group(any_db):
    worklist = coordinate(any_db, ray := InstantRay())
    assert ray.order == [(512, 0, 0), (64, 0, 0), (8, 0, 0), (512, 2, 3), (64, 2, 3), (8, 2, 3)]
    assert ray.most_in_flight == 2
    assert [len(work.made) for work in worklist] == [3, 3, 3]
    assert ray.tasks[3].generic.source == "source"
    assert {hint["width"] for hint in ray.tasks[-1].hints.values()} == {512}


def test_results_that_come_together_share_a_transaction_up_to_a_limit(any_db, monkeypatch):
    class BurstingRay(InstantRay):
        capacity = 3

        def receive(self, seconds):
            return [message for _ in list(self._in_flight) for message in InstantRay.receive(self, seconds)]

    def counting(database, results, job):
        sizes.append(len(results))
        save_groups(database, results, job)

    sizes, save_groups = [], tuning_results.save_groups
    monkeypatch.setattr(tuning_results, "save_groups", counting)
    monkeypatch.setattr(coordinator, "_MAX_RESULTS_AT_ONCE", 2)
    assert [len(work.made) for work in coordinate(any_db, BurstingRay())] == [3, 3, 3]
    assert sizes == [2, 1, 2, 1]
    coordinate(any_db, ray := InstantRay())
    assert ray.tasks == []


def test_a_failed_group_is_given_up_and_the_others_go_on(db):
    worklist = coordinate(db, ray := InstantRay(failing=[HASHES[1]]))
    assert [(work.failure, len(work.missing)) for work in worklist] == [("", 0), ("it broke", 3), ("", 0)]
    assert len(ray.tasks) == 5


def test_a_time_budget_builds_all_defaults_and_then_follows_the_cost(db):
    coordinate(db, ray := InstantRay(), seconds=1000)
    assert ray.order[:3] == [(512, 2, 0), (64, 2, 0), (8, 2, 0)]
    costliest, second, _ = (task.seconds for task in ray.tasks[3:])
    assert 1000 >= costliest > 2 * second > 0


def test_a_spent_budget_leaves_defaults_for_a_later_job_to_tune(db):
    assert [len(work.missing) for work in coordinate(db, InstantRay(), seconds=0)] == [2, 2, 2]
    coordinate(db, ray := InstantRay())
    assert ray.order == [(512, 2, 3), (64, 2, 3), (8, 2, 3)]


def test_named_shapes_add_their_buckets_and_are_where_those_are_timed(db):
    coordinate(db, ray := InstantRay(), shapes=(({"n": (7, 7)}, 3), ({"n": (999, 999)}, 1)))
    found = {each.label.partition(",")[0]: (each.calls, each.points[-1]) for each in ray.tasks[-1].buckets}
    assert found.pop("S=17..64")[0] == 0
    assert found == {"S=5..16": (0.75, (7,)), "S=257..1024": (0.25, (999,))}


def test_a_group_that_another_job_holds_is_waited_for_and_not_built_twice(any_db):
    with Leases(Database(any_db)) as other:
        other.claim([key := (HASHES[1], HOST.name, "")])

        def finish_it():
            other.claim([], release=[key])
            coordinate(any_db, InstantRay())

        worklist = coordinate(any_db, ray := InstantRay(on_idle=finish_it))
    assert [width for width, *_ in ray.order] == [64, 8, 64, 8]
    assert (worklist[1].made, worklist[1].missing) == (set(), set())


@pytest.mark.parametrize(("threads", "chosen"), [(1, 2), (3, 2), (6, 8), (64, 8)])
def test_each_thread_count_gets_rows_and_load_takes_the_nearest(db, threads, chosen):
    coordinate(db, InstantRay(), threads=(2, 8))
    kernels = look_up(Database(db), MODELS[0].plan, Host([HOST.name], (), threads=threads)).kernels
    assert {kernel.timing.threads for kernel in kernels.values() if kernel.timing} == {chosen}


def test_a_failure_in_tuning_counts_although_the_defaults_are_stored(db):
    class LostCluster(InstantRay):
        def _result(self, task):
            return TaskResult(failure="the cluster is gone") if task.trials else super()._result(task)

    summary = summarize(Job(()), [], [], [], coordinate(db, LostCluster(), seconds=1000), 0, "")
    assert (summary.kernels, summary.compiled, summary.failed, summary.cached) == (9, 3, 6, 0)


def test_a_groups_generic_kernel_comes_first_after_waiting_for_its_lease(db):
    with Leases(Database(db)) as other:
        other.claim([key := (HASHES[0], HOST.name, "")])
        ray = InstantRay(on_idle=lambda: other.claim([], release=[key]))
        ray.capacity = 10
        coordinate(db, ray)
    assert [task for task in ray.order if task[0] == 8] == [(8, 0, 0), (8, 2, 3)]
