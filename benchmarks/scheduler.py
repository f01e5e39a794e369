"""What the scheduler costs.

    python -m benchmarks.scheduler builders                      real builds on Ray, against bare processes
    python -m benchmarks.scheduler calls [--baseline CHECKOUT]   the CPU that a call takes from the job
    python -m benchmarks.scheduler processes                     the rate of calls by the number of search processes

All run the real coordinator, searches, actors and database. The last two give them STAND-IN WORK THAT ONLY SLEEPS.
"""

import argparse
import json
import math
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import onnx

from benchmarks.stand_ins import SleepingBuilder, SleepingRunner, Usage, measure, prepare, searches_held_to
from cinn_ray.backends.cpu.target import TARGETS
from cinn_ray.backends.registry import backend_for
from cinn_ray.backends.targets import parse_target
from cinn_ray.frontends.onnx.source import OnnxSource
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.planning.demand import Demand, collect_demands
from cinn_ray.planning.planner import plan_model
from cinn_ray.scheduler.client import RayJob
from cinn_ray.scheduler.messages import Setup
from cinn_ray.scheduler.placement import HardwareRequest, Placement, place_targets
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.tuning.builder import Builder
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import Task
from cinn_ray.tuning.workers import LocalWorkers
from cinn_ray.warming.coordinator import Coordinator
from cinn_ray.warming.job import Job
from cinn_ray.warming.worklist import find_work
from tests.scheduler.cluster import running_cluster

TARGET = parse_target("cpu")
RANGES = {"n": (1, 4096)}
MEASURING_LABEL = {"role": "measure"}


def layer_norms(size: int, first: int = 0) -> list[Demand]:
    """Distinct groups, which differ in their epsilon."""
    text = "(float[n, 768] x, float[768] w) => (float[n, 768] y) { y = LayerNormalization<epsilon = 1.0>(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {text}')
    (template,) = collect_demands([plan_model(OnnxSource(model))], RANGES)
    (leaf,), one = template.leaves, 0x3F800000
    infos = (
        FusionInfo(template.info.text.replace(str(one), str(one + number))) for number in range(first, first + size)
    )
    demands = [
        replace(template, leaves=[replace(leaf, described=replace(leaf.described, info=info))]) for info in infos
    ]
    assert len({demand.info.hash for demand in demands if demand.cost}) == size  # As after planning: parsed.
    return demands


def workloads() -> list[Demand]:
    models = [plan_model(OnnxSource(path)) for path in sorted(Path(__file__).with_name("workloads").glob("*.onnx"))]
    return collect_demands(models, {})


def on_ray(demands: list[Demand], targets: list[str], db: str | Path, setup: Setup) -> float:
    """Seconds until the last group is stored, from when the workers have built a few other groups."""
    job, database = Job((), RANGES, tuple(targets), trials=0), Database(db)
    placements = [Placement(target, None) for target in targets]
    with RayJob(setup) as ray_job, Leases(database) as leases:
        warm_up = find_work(layer_norms(8, first=-8), placements[:1], job, database)
        Coordinator(job, database, ray_job, math.inf, lambda *_: None).run(warm_up, leases)
        works, start = find_work(demands, placements, job, database), time.perf_counter()
        Coordinator(job, database, ray_job, math.inf, lambda *_: None).run(works, leases)
        seconds = time.perf_counter() - start
    assert all(work.made and not work.missing for work in works), {work.failure for work in works}
    return seconds


def build_directly(task: Task) -> None:
    assert tune(task, LocalWorkers(b"")).kernels


def bare(demands: list[Demand], targets: list[str]) -> float:
    def tasks(some: list[Demand], wanted: list[str]) -> list[Task]:
        ordered = sorted(some, key=lambda demand: -demand.cost)
        return [
            Task(each.info.text, to, None, True, (), tuple(each.buckets.values())) for each in ordered for to in wanted
        ]

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(build_directly, tasks(layer_norms(8, first=-8), targets[:1])))
        start = time.perf_counter()
        list(pool.map(build_directly, tasks(demands, targets)))
        return time.perf_counter() - start


def compare_builders(rounds: int, folder: Path) -> None:
    cases = {
        "twelve workloads, three CPU targets": (workloads(), list(TARGETS)),
        "twelve workloads, cuda:sm_90": (workloads(), ["cuda:sm_90"]),
        "100 groups of one small source each": (layer_norms(100), [TARGET]),
    }
    setup, databases = Setup(HardwareRequest([]), {}, workers=2), (folder / f"{number}.db" for number in count())
    for name, (demands, targets) in cases.items():
        times = [(bare(demands, targets), on_ray(demands, targets, next(databases), setup)) for _ in range(rounds)]
        spelled = ", ".join(f"{plain:.1f} s against {ours:.1f} s" for plain, ours in times)
        print(f"{name}: {statistics.median(plain / ours for plain, ours in times):.0%} of the bare rate ({spelled})")


def prepare_stand_ins(folder: Path) -> dict[str, str]:
    (demand,) = layer_norms(1)
    points = {point for each in demand.buckets.values() for point in (*each.points, each.smallest) if point}
    (folder / "workloads").write_bytes(pickle.dumps(Builder().measure(demand.info.text, TARGET, frozenset(), points)))
    return prepare(folder, demand.info.text, TARGET, backend_for(TARGET, demand.info).generic)


def stand_in_setup(**options: object) -> Setup:
    setup = Setup(HardwareRequest([TARGET]), {"stand-in": b""}, builder=SleepingBuilder, cpu_runner=SleepingRunner)
    return replace(setup, **options)


def stand_in_job(setup: Setup, groups: int, db: str | Path, first: int, cores: float | None) -> Usage:
    """Tune some groups with the default trials, after others that start all workers and are not held to `cores`."""
    job, database, warm_up = Job((), RANGES, (TARGET,)), Database(db), setup.workers
    with RayJob(setup) as ray_job, Leases(database) as leases:
        placements = place_targets(setup.requested, ray_job.start())
        while ray_job.process_count < (setup.search_processes or 1):
            ray_job.receive(0.1)
        held = searches_held_to(cores) if cores else nullcontext()
        for demands, limit in (
            (layer_norms(warm_up, first), nullcontext()),
            (layer_norms(groups, first + warm_up), held),
        ):
            works = find_work(demands, placements, job, database)
            coordinator = Coordinator(job, database, ray_job, math.inf, lambda *_: None)
            with limit:
                usage = measure(partial(coordinator.run, works, leases))
            assert all(work.made and not work.missing for work in works), {work.failure for work in works}
    return usage


def baseline_job(checkout: Path, groups: int, builders: int, db: Path) -> Usage:
    command = [sys.executable, Path(__file__).with_name("scheduler_baseline.py"), str(groups), str(builders), db]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    return Usage(*json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout))


def cost_of_calls(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Usage]]:
    firsts = count(step=100_000)  # Each job has groups of its own, since --db is one database for all.
    for builders in args.builders:
        if args.baseline:
            yield (
                f"release 0.1.0, {builders} builders",
                baseline_job(args.baseline, args.groups, builders, folder / f"old-{builders}.db"),
            )
        db = args.db or folder / f"{builders}.db"
        yield (
            f"{builders} builders",
            stand_in_job(stand_in_setup(workers=builders), args.groups, db, next(firsts), args.cores),
        )


def rate_by_processes(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Usage]]:
    """Run jobs on a cluster with a node that builds and one that measures for each of the most processes."""
    most, builders, firsts = max(args.processes), max(args.builders), count(step=100_000)
    with running_cluster(has_cinn_ray=True, head={"num_cpus": 0, "include_dashboard": False}) as cluster:
        for _ in range(most):
            cluster.add_machine(num_cpus=builders // most)
            cluster.add_machine(labels=MEASURING_LABEL)
        os.environ |= cluster.client_environment
        requested = HardwareRequest([TARGET], measuring_nodes=["role=measure"])
        for number, processes in enumerate(args.processes):
            setup = stand_in_setup(
                requested=requested, address=cluster.address, workers=builders, search_processes=processes
            )
            db = args.db or folder / f"{number}.db"
            yield f"search processes: {processes}", stand_in_job(setup, args.groups, db, next(firsts), args.cores)


def print_usage(rows: Iterator[tuple[str, Usage]], groups: int) -> None:
    print(f"Stand-in work that only sleeps: {groups} groups of eight kernels, with 24 trials. Costs are CPU time.")
    print(f"{'':22}{'calls':>9}{'calls':>9}{'searches':>22}{'writer':>33}")
    print(f"{'':22}{'a group':>9}{'a second':>9}{'us a call':>14}{'MB':>8}{'us a call':>14}{'ms a group':>11}{'MB':>8}")
    for name, usage in rows:
        rates = f"{usage.calls / groups:9.0f}{usage.calls / usage.seconds:9.0f}"
        searches = f"{1e6 * usage.search_seconds / usage.calls:14.0f}{usage.search_megabytes:8.0f}"
        writer = f"{1e6 * usage.writer_seconds / usage.calls:14.0f}{1e3 * usage.writer_seconds / groups:11.1f}"
        print(f"{name:22}{rates}{searches}{writer}{usage.writer_megabytes:8.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("builders", "calls", "processes"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--groups", type=int, default=300)
    parser.add_argument("--builders", type=int, nargs="+", default=[4, 32], help="processes takes the largest")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--cores", type=float, help="the share of a core that each search process is held to")
    parser.add_argument("--baseline", type=Path, help="a checkout of release 0.1.0, to run first")
    parser.add_argument("--db", help="an empty database that you can throw away: it fills with rubbish")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a stopped search process would stay behind.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if args.what == "builders":
            compare_builders(args.rounds, folder)
        else:
            os.environ |= prepare_stand_ins(folder)
            print_usage((cost_of_calls if args.what == "calls" else rate_by_processes)(args, folder), args.groups)


if __name__ == "__main__":
    main()
