"""What an exhaustive search finds: the time of every schedule of a grid, in every bucket of a benchmark group.

The grid holds every combination of the values in `grid`, less those that the space calls unsuitable for a bucket. It
is not the whole space, whose numbers are unbounded. Times are the kernels' own, without Python's call.
"""

import hashlib
import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from cinn_ray.backends.cpu.compiler import compile_launcher
from cinn_ray.backends.cpu.space import CpuWorkload, default_schedule
from cinn_ray.backends.cpu.target import available_threads, runnable_targets
from cinn_ray.backends.registry import backend_for
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.records import DEFAULT_TRIALS, Binary, Point
from cinn_ray.frontends.opening import open_model
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.planning.demand import collect_demands
from cinn_ray.planning.planner import plan_model
from cinn_ray.runtime.dispatch import cell_of
from cinn_ray.tuning.benches.cpu import CpuDevice
from cinn_ray.tuning.builder import Builder
from cinn_ray.tuning.inputs import InputFactory, concrete_shapes
from cinn_ray.tuning.task import BucketRequest, CpuSpec, Task
from cinn_ray.tuning.workers import Calls, LocalWorkers

WORKLOADS = Path(__file__).parent / "workloads"
# One of each kind: wide rows, rows of any length, no reduction, a transposition, few long rows, columns.
DEFAULT_GROUPS = "add_layer_norm,masked_softmax,bias_gelu,split_heads,log_softmax,column_dot"
TARGET = runnable_targets()[0].name
BACKEND = backend_for(TARGET)
MAX_BYTES = 96 << 20
DRAWS = 2000


def grid(work: CpuWorkload) -> list[Schedule]:
    def each(**values: Iterable[Any]) -> list[dict[str, Any]]:
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]

    across = each(vector=["across"], unroll=[1], keep=["all"], block=[64], tile=(work.lanes, 4 * work.lanes))
    if work.is_columnar:
        loops = each(unroll=(1, 4), tile=(256, 1024, 4096), block=(4, 8, 256), split=(1, 8))
        loops += each(unroll=[4], tile=[4096], block=[2], split=(1, 8))
        loops += each(pack_rows=[True], tile=(256, 1024), block=(4, 16), split=(1, 8))
    elif work.is_transposed:
        loops = each(unroll=[1], tile=(32, 64, 256, 1024)) + each(unroll=[1], vector=["across"])
    elif work.reduces:
        loops = each(unroll=(1, 2, 4), rows=(1, 4), keep=("costly", "most")) + across
        loops += each(fuse_rows=[False], split=(1, 8))
        loops += each(split=[64], keep=["none"], online=[True]) * work.can_go_online
    else:
        loops = each(unroll=(1, 2, 4, 8))
    tasks = [{"threads": False}, {"prefetch": "inputs"}, *each(grain=(4096, 16384), prefetch=("none", "all"))]
    tasks += each(grain=[65536], prefetch=["all"]) + each(grain=(16384, 65536), stream=[True], prefetch=["inputs"])
    default = default_schedule(work)
    found = [
        Schedule(**{"fuse_rows": first.get("split", 1) == 1, "reciprocals": default.reciprocals} | first | second)
        for first, second in product(loops, tasks)
    ]
    return [default, *(each for each in found if BACKEND.suits(each, work))]


@dataclass(frozen=True)
class Shape:
    """One that the tuner does not time its bucket at."""

    bucket: BucketRequest
    point: Point


def draw_shapes(name: str) -> tuple[Task, list[Shape]]:
    """The task that `warm` makes for a group, and for each bucket the first shape that log-uniform draws put in it."""
    from benchmarks.workloads.groups import GROUPS  # Imports PyTorch, which the builders can do without.

    model, ranges = plan_model(open_model(WORKLOADS / f"{name}.onnx")), GROUPS[name].ranges
    demand = max(collect_demands([model], ranges), key=lambda each: len(each.buckets))
    (step,) = model.plan["steps"]
    random, shapes = np.random.default_rng(0), dict[str, Shape]()
    for _ in range(DRAWS):
        dims = [round(np.exp(random.uniform(*np.log(ranges[dim])))) for dim in model.plan["dims"]]
        sizes = evaluate(model.plan["formulas"], dims)
        leaf, label = cell_of(step, sizes)
        bucket, point = demand.buckets.get(label), tuple(sizes[slot] for slot in leaf["dims"])
        if leaf["fusion_hash"] != demand.info.hash or label in shapes or not bucket or not bucket.fits_memory:
            continue
        if point not in bucket.points and BACKEND.measure(demand.info, point).bytes <= MAX_BYTES:
            shapes[label] = Shape(bucket, point)
    buckets = tuple(demand.buckets.values())
    task = Task(demand.info.text, TARGET, CpuSpec(TARGET), False, demand.check_points, buckets, DEFAULT_TRIALS)
    return task, list(shapes.values())


def _build(folder: Path, method: Callable[..., Any], arguments: tuple[Any, ...]) -> str | Binary:
    is_lowering = method is Builder.lower
    path = folder / hashlib.sha256(repr(arguments if is_lowering else arguments[:2]).encode()).hexdigest()
    if not path.exists():
        made = method(Builder(), *arguments)
        unfinished = path.with_suffix(".part")
        unfinished.write_bytes(made.encode() if is_lowering else made.code)
        unfinished.rename(path)
    return path.read_text() if is_lowering else Binary(path.read_bytes(), arguments[1])


class RememberingWorkers(LocalWorkers):
    """Builds on every core, and each thing once."""

    def __init__(self, work: Path) -> None:
        super().__init__(compile_launcher())
        self._pool, self._folder = ProcessPoolExecutor(available_threads(), get_context("spawn")), work / "built"
        self._folder.mkdir(parents=True, exist_ok=True)

    def build(self, method: Callable[..., Any], calls: Calls, deadline: float = math.inf) -> list[Any]:
        if method is Builder.measure:
            return super().build(method, calls, deadline)
        distinct = list(dict.fromkeys(calls))
        made = dict(zip(distinct, self._pool.map(partial(_build, self._folder, method), distinct), strict=True))
        return [made[each] for each in calls]

    def binaries(self, task: Task, schedules: Iterable[Schedule]) -> dict[Schedule, Binary]:
        schedules = list(dict.fromkeys(schedules))
        sources = self.build(Builder.lower, [(task.record, TARGET, each, ()) for each in schedules])
        return dict(zip(schedules, self.build(Builder.compile, [(TARGET, it, False) for it in sources]), strict=True))


class Stopwatch:
    """Times without checking, which would take most of an exhaustive search's time."""

    def __init__(self, task: Task) -> None:
        self._body, self._device, self._inputs = task.info.body, CpuDevice(compile_launcher()), InputFactory()
        self._loaded: dict[str, Any] = {}

    def medians(self, point: Point, binaries: Iterable[Binary], rounds: int) -> dict[str, float]:
        """Microseconds by the binaries' hashes, taken in turns. Those far behind sit out the later rounds."""
        body, codes = self._body, {binary.hash: binary.code for binary in binaries}
        outputs = zip(concrete_shapes(body.outputs, body, point), (node.dtype for node in body.outputs), strict=True)
        bench = self._device.bench(point, self._inputs.draw(body, point, 0), list(outputs))
        self._loaded |= {name: self._device.load(code) for name, code in codes.items() if name not in self._loaded}
        timers = {name: bench.timer(self._loaded[name]) for name in codes}
        samples: dict[str, list[float]] = {name: [] for name in codes}
        for _ in range(rounds):
            for name, timer in timers.items():
                samples[name].append(timer())
            best = min(map(min, samples.values()))
            timers = {
                name: timer for name, timer in timers.items() if len(codes) < 8 or min(samples[name]) < 1.5 * best
            }
        return {name: statistics.median(times) for name, times in samples.items()}


class Table:
    """It is kept in the folder `work`, and so is right only until the compiler changes."""

    def __init__(self, name: str, work: Path, workers: RememberingWorkers) -> None:
        self.name, (self.task, self.shapes) = name, draw_shapes(name)
        self.grids = {
            shape: grid(BACKEND.measure(self.task.info, shape.bucket.points[-1])) + grid(self.work_at(shape))
            for shape in self.shapes
        }
        self.binaries = workers.binaries(self.task, chain([BACKEND.generic], *self.grids.values()))
        self._path, self.watch = work / f"{name}.json", Stopwatch(self.task)
        self._times: dict[str, dict[str, float]] = json.loads(self._path.read_text()) if self._path.exists() else {}

    def work_at(self, shape: Shape) -> CpuWorkload:
        return BACKEND.measure(self.task.info, shape.point)

    def times(self, shape: Shape, points: Sequence[Point]) -> dict[str, float]:
        """For each binary of a shape's grid, the geometric mean over some points of its bucket."""
        for point in points:
            if str(point) not in self._times:
                rounds = 3 if BACKEND.measure(self.task.info, point).bytes > 8 << 20 else 5
                self._times[str(point)] = self.watch.medians(point, map(self.binaries.get, self.grids[shape]), rounds)
                self._path.write_text(json.dumps(self._times))
        rows = [self._times[str(point)] for point in points]
        return {name: statistics.geometric_mean(row[name] for row in rows) for name in rows[0]}

    def best(self, shape: Shape, points: Sequence[Point], others: Iterable[Binary]) -> Binary:
        """The grid's fastest few and some others are timed again, as the least of many noisy times means little."""
        times, by_hash = self.times(shape, points), {binary.hash: binary for binary in self.binaries.values()}
        finalists = {each.hash: each for each in (*(by_hash[it] for it in sorted(times, key=times.get)[:5]), *others)}
        rows = [self.watch.medians(point, finalists.values(), rounds=9) for point in points]
        return finalists[min(finalists, key=lambda name: math.prod(row[name] for row in rows))]
