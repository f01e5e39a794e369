"""What the scheduler costs.

    python -m benchmarks.scheduler builders               real builds on Ray, against bare processes
    python -m benchmarks.scheduler driver [--groups N] [--db URL]   STAND-IN WORK THAT ONLY SLEEPS

Both run the real coordinator, searches, actors and database. No worker runs a kernel.
"""

import argparse
import hashlib
import math
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import onnx

from cinn_ray.backends.cpu.target import TARGETS
from cinn_ray.backends.targets import parse_target
from cinn_ray.formats.records import Binary
from cinn_ray.frontends.onnx.source import OnnxSource
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.planning.demand import Demand, collect_demands
from cinn_ray.planning.planner import plan_model
from cinn_ray.scheduler.client import RayJob, Setup
from cinn_ray.scheduler.placement import HardwareRequest, Placement
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import Task
from cinn_ray.tuning.workers import LocalWorkers
from cinn_ray.warming.coordinator import Coordinator, OnProgress
from cinn_ray.warming.job import Job
from cinn_ray.warming.worklist import find_work

TARGET = parse_target("cpu")
RANGES = {"n": (1, 4096)}
SLEEP_SECONDS = 0.005
BINARY_BYTES = 16_000  # About what a real kernel and its source take.


class SleepingBuilder:
    def lower(self, record: str, target: str, schedule: object, disabled: tuple[str, ...]) -> str:
        time.sleep(SLEEP_SECONDS)
        return f"{record}{schedule}".ljust(BINARY_BYTES)

    def compile(self, target: str, source: str, may_spill: bool) -> Binary:
        time.sleep(SLEEP_SECONDS)
        return Binary(hashlib.sha256(source.encode()).digest().ljust(BINARY_BYTES), source)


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


def on_ray(
    demands: list[Demand], targets: list[str], db: str | Path, setup: Setup, progress: OnProgress = lambda *_: None
) -> float:
    """Seconds until the last group is stored, from when the workers have built a few other groups."""
    job, database = Job((), RANGES, tuple(targets), trials=0), Database(db)
    placements = [Placement(target, None) for target in targets]
    with RayJob(setup) as ray_job, Leases(database) as leases:
        warm_up = find_work(layer_norms(8, first=-8), placements[:1], job, database)
        Coordinator(job, database, ray_job, math.inf, lambda *_: None).run(warm_up, leases)
        works, start = find_work(demands, placements, job, database), time.perf_counter()
        Coordinator(job, database, ray_job, math.inf, progress).run(works, leases)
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


def usage(pid: int) -> tuple[float, float]:
    """Resident megabytes, and CPU seconds."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[21]) * os.sysconf("SC_PAGESIZE") / 1e6, sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")


def stress_driver(groups: int, db: str | Path) -> None:
    from benchmarks.scheduler import SleepingBuilder  # By a name that workers can import.

    demands, marks = layer_norms(groups), []

    def note(done: int, total: int) -> None:
        if 5 * done // total >= len(marks):
            (child,) = map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())
            marks.append((done / total, time.perf_counter(), *usage(os.getpid()), *usage(child)))

    seconds = on_ray(demands, [TARGET], db, Setup(HardwareRequest([]), {}, workers=4, builder=SleepingBuilder), note)
    print(f"Stand-in work that only sleeps. {groups} groups of {len(demands[0].labels)} kernels, in {Database(db)}")
    print(f"{'done':>6}{'seconds':>9}{'writer MB':>11}{'CPU s':>8}{'searches MB':>13}{'CPU s':>8}")
    _, start, _, writer_before, _, searches_before = marks[0]
    for share, when, writer_mb, writer_cpu, searches_mb, searches_cpu in marks:
        writer = f"{writer_mb:11.0f}{writer_cpu - writer_before:8.0f}"
        print(f"{share:6.0%}{when - start:9.0f}{writer}{searches_mb:13.0f}{searches_cpu - searches_before:8.0f}")
    print(f"{2 * groups / seconds:.0f} tasks a second; each group is two")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("builders", "driver"))
    parser.add_argument("--groups", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--db", help="an empty database that you can throw away: it fills with rubbish")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "builders":
            compare_builders(args.rounds, Path(folder))
        else:
            stress_driver(args.groups, args.db or Path(folder, "kernels.db"))


if __name__ == "__main__":
    main()
