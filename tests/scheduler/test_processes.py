"""How a job divides nodes and tasks among its search processes, which are stand-ins here."""

from collections import Counter
from unittest.mock import Mock

import pytest

import cinn_ray
from cinn_ray.errors import BuildError, UsageError
from cinn_ray.scheduler import client
from cinn_ray.scheduler.messages import Finished, Setup, Status, Survey
from cinn_ray.scheduler.nodes import NodeSpec, deal, process_count, split_workers
from cinn_ray.scheduler.placement import HardwareRequest, Resources, place_targets
from cinn_ray.tuning.task import Task, TaskResult
from tests.helpers import LAYER_NORM, save

TASK = Task("record", "cpu", None, True, ())


def fleet(building, measuring):
    builders = [NodeSpec(f"b{number}", 64, times_cpus=False) for number in range(building)]
    return builders + [NodeSpec(f"m{number}", 0, times_cpus=True) for number in range(measuring)]


@pytest.mark.parametrize("name", ["host-1", "10.0.0.1", "role=measure", "another"])
def test_a_named_node_only_measures_and_no_other_times_cpu_kernels(name):
    names = {"NodeManagerHostname": "host-1", "NodeManagerAddress": "10.0.0.1", "Labels": {"role": "measure"}}
    node = names | {"NodeID": "1", "Resources": {"CPU": 8.0}}
    spec = NodeSpec.of(node, HardwareRequest(["cpu"], measuring_nodes=[name]), has_launchers=True)
    assert (spec.builders, spec.times_cpus) == ((8, False) if name == "another" else (0, True))


def test_measuring_nodes_that_are_not_there_are_an_error(tmp_path, db):
    with pytest.raises(BuildError, match="measuring node 'gone'"):
        place_targets(HardwareRequest(["cpu"], measuring_nodes=["gone"]), Resources([], [], absent_names=["gone"]))
    with pytest.raises(UsageError, match="together with an address"):
        cinn_ray.warm(save(tmp_path, LAYER_NORM), db=db, measuring_nodes="host-1")


@pytest.mark.parametrize(
    ("building", "measuring", "workers", "asked", "count"),
    [
        (2, 9, None, None, 1),
        (16, 9, None, None, 8),
        (16, 9, 200, None, 2),
        (16, 3, None, 5, 3),
        (99, 99, None, None, 12),
    ],
)
def test_processes_follow_the_builders_and_each_can_build_and_time(building, measuring, workers, asked, count):
    nodes = fleet(building, measuring)
    assert process_count(nodes, workers, asked, cores=12) == count
    shares = Counter((process, name[0]) for name, process in deal(nodes, count, {}).items())
    assert len(shares) == 2 * count
    assert {size for (_, kind), size in shares.items() if kind == "b"} <= {building // count, -(-building // count)}


def test_nodes_stay_with_their_owners_when_others_come():
    before = deal(fleet(6, 3), 3, {})
    assert before.items() <= deal(fleet(9, 3), 3, before).items()


def test_the_most_builders_is_kept_to_over_all_processes():
    assert split_workers(20, [64, 2, 64]) == [9, 2, 9]
    assert split_workers(None, [64, 2]) == split_workers(99, [64, 2]) == [64, 2]


@pytest.fixture
def job(monkeypatch):
    """A job whose two processes have each joined Ray and taken a task, with the tickets 0 and 1."""
    monkeypatch.setattr(client, "DefaultSelector", lambda: Mock(__enter__=Mock(), __exit__=Mock()))
    monkeypatch.setattr(client, "SearchProcess", lambda *_: Mock(status=None, share=None, tickets=set()))
    with client.RayJob(Setup(HardwareRequest(["cpu"]), {}, search_processes=2)) as job:
        job.begin()
        job._on_message(job._processes[0], Status(128, 64, frozenset()))
        job._on_message(job._processes[0], Survey(Resources([], []), tuple(fleet(2, 2))))
        job._on_message(job._processes[1], Status(128, 64, frozenset()))
        job.send(10, TASK)
        job.send(11, TASK)
        assert [(len(each.share.nodes), each.tickets) for each in job._processes] == [(2, {0}), (2, {1})]
        yield job


@pytest.mark.parametrize("status", [Status(2, 0, frozenset()), Status(128, 64, frozenset(), frozenset([None]))])
def test_a_task_leaves_a_process_without_workers_and_ends_once(job, status):
    first, second = job._processes
    job._on_message(second, status)
    assert (first.tickets, second.tickets) == ({0, 2}, set())
    assert job._on_message(second, Finished(1, TaskResult())) == []
    assert job._on_message(first, Finished(2, TaskResult())) == [(11, TaskResult())]


def test_a_task_fails_for_want_of_workers_only_when_each_process_has_tried(job):
    first, second = job._processes
    failure = TaskResult(failure="Its disk is full.")
    assert job._on_message(first, Finished(0, failure, lacked_workers=True)) == []
    assert job._on_message(second, Finished(2, failure, lacked_workers=True)) == [(10, failure)]
    assert job._on_message(second, Finished(1, failure)) == [(11, failure)]
