"""Several search processes and several jobs on a real cluster, with stand-in work that only sleeps."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest

from benchmarks.scheduler import TARGET, layer_norms, prepare_stand_ins
from cinn_ray.backends.registry import backend_for
from cinn_ray.scheduler.client import RayJob
from cinn_ray.scheduler.messages import Setup
from cinn_ray.scheduler.placement import HardwareRequest, place_targets
from cinn_ray.tuning.task import Task, TaskResult
from tests.helpers import EXHAUSTIVE
from tests.scheduler.cluster import running_cluster
from tests.scheduler.logging_workers import LoggingBuilder, LoggingRunner

pytestmark = pytest.mark.skipif(not EXHAUSTIVE, reason="Each starts a cluster of its own, and many workers.")

PATIENCE_SECONDS = 600
TIMINGS = ("race", "confirm")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    head = {"num_cpus": 0, "include_dashboard": False}
    with running_cluster(environment=prepare_stand_ins(tmp_path), has_cinn_ray=True, head=head) as cluster:
        for name, value in cluster.client_environment.items():
            monkeypatch.setenv(name, value)
        yield cluster


def new_job(cluster, measuring_nodes=(), **options):
    requested = HardwareRequest([TARGET], measuring_nodes=measuring_nodes)
    setup = Setup(requested, {"stand-in": b""}, cluster.address, builder=LoggingBuilder, cpu_runner=LoggingRunner)
    return RayJob(replace(setup, **options))


def tasks_for(job, count):
    (placement,) = place_targets(job.setup.requested, job.start())
    return [
        Task(each.info.text, TARGET, placement.device, True, each.check_points, tuple(each.buckets.values()), 6)
        for each in layer_norms(count)
    ]


def results_of(job, tasks, after_first=lambda: None):
    for number, task in enumerate(tasks):
        job.send(number, task)
    results, deadline = [], time.monotonic() + PATIENCE_SECONDS
    while len(results) < len(tasks):
        assert time.monotonic() < deadline
        for number, message in job.receive(0.1):
            if isinstance(message, TaskResult):
                results.append((number, message))
                if len(results) == 1:
                    after_first()
    assert sorted(number for number, _ in results) == list(range(len(tasks)))
    assert [(result.failure, len(result.kernels)) for _, result in results] == [("", 8)] * len(tasks)
    return dict(results)


def logged_calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def test_two_search_processes_build_and_measure_apart_and_outlive_a_node(cluster, tmp_path):
    for _ in range(2):
        cluster.add_machine()
        last = cluster.add_machine(labels={"role": "measure"})
    with new_job(cluster, ["role=measure"], search_processes=2) as job:
        tasks, deadline = tasks_for(job, 8), time.monotonic() + PATIENCE_SECONDS
        while sum(status.can_search(tasks[0].device) for status in job._statuses) < 2:
            assert time.monotonic() < deadline
            job.receive(0.1)
        results = results_of(job, tasks)
        calls = logged_calls(tmp_path)
        # One of the processes is left with no runner, so its searches have to move.
        again = results_of(job, tasks, after_first=lambda: cluster.kill_node(last))
    building, measuring = (
        {(call["job"], call["machine"]) for call in calls if (call["method"] == "lower") == builds}
        for builds in (True, False)
    )
    assert len({job for job, _ in building}) == len({job for job, _ in measuring}) == 2
    assert len({machine for _, machine in building | measuring}) == 4 == len(building) + len(measuring)
    assert again == results
    source = (tmp_path / "source").read_text()
    assert all(kernel.binary.source.endswith(source) for kernel in results[0].kernels)


def test_two_jobs_stay_out_of_each_others_timings_and_a_crash_in_a_chunk_costs_one_candidate(cluster, tmp_path):
    cluster.add_machine(num_cpus=7)
    # The first job has builders enough to send its calls in chunks.
    with new_job(cluster, workers=6) as first, new_job(cluster, workers=1) as second, ThreadPoolExecutor() as threads:
        first.begin()
        second.begin()
        tasks, others = tasks_for(first, 16), tasks_for(second, 6)
        beside = threads.submit(results_of, second, others)
        results = results_of(first, tasks)
        beside.result()
        backend = backend_for(TARGET, tasks[0].info)
        deadly = backend.schedule(results[0].trials[-1].schedule)
        tasks[0] = replace(tasks[0], disabled=(repr(deadly),))
        again = results_of(first, tasks)
    blamed = [(n, each.schedule) for n, result in again.items() for each in result.trials if each.outcome != "timed"]
    assert blamed == [(0, asdict(deadly))]
    calls = logged_calls(tmp_path)
    timings = [call for call in calls if call["method"] in TIMINGS]
    assert len({call["job"] for call in timings}) == 2
    for timing in timings:
        assert [call for call in calls if call["start"] < timing["end"] and timing["start"] < call["end"]] == [timing]
