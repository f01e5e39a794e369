"""The stages that compare whole models with torch.compile: all compile at once, and then one at a time is timed."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.gpu.engines import Compiled, Served
from benchmarks.gpu.report import Goal
from benchmarks.gpu.serving import OVERRUN_SECONDS, Ranges
from benchmarks.gpu.stage import Stage
from benchmarks.gpu.timing import relative_error
from benchmarks.gpu.workers import Worker, reporting
from benchmarks.gpu.zoo import NETWORKS, TINY_NETWORKS, Case, Point

_FORMS = {"precision": False, "pt2": True}  # Whether the model is in bfloat16 throughout.
_TIMING_SECONDS = 10  # For all shapes of a case.
_RAY_STOP_SECONDS = 5  # The Ray of a worker that was stopped ends by itself.
_RELOAD_SECONDS = 10  # For Ray to stop, and the model to load again.
_MIN_TUNING_SECONDS = 45  # Starting Ray and planning take much of that.


class Engines(NamedTuple):
    """The classes of both sides' workers. The points for which `graph_of` gives the same share a worker of the peer."""

    ours: Callable[..., object]
    peer: Callable[..., object]
    graph_of: Callable[[Point], Hashable]
    starts_with_a_job: bool = True  # If so, our worker has that job's `summary`.


def pattern_of_sizes(point: Point) -> Hashable:
    """PyTorch compiles sizes of 0 and 1 apart in any case, so each such graph gets a core of its own."""
    return tuple(min(size, 2) for size in point)


_WHOLE_MODELS = Engines(Served, Compiled, pattern_of_sizes)


class _Contest:
    """One case, with the workers of both sides."""

    def __init__(
        self, stage: Stage, name: str, case: Case, ranges: Ranges, builders: int, engines: Engines, stack: ExitStack
    ) -> None:
        self.name, self.case, self._stage, self._engines = name, case, stage, engines
        folder = stage.work / name.replace(" ", "-")
        self.ours = stack.enter_context(Worker(stage, engines.ours, stage.device, case, folder, ranges, builders))
        graphs = defaultdict(list)
        for point in case.network.points:
            graphs[engines.graph_of(point)].append(point)
        self._peers = {
            tuple(points): stack.enter_context(Worker(stage, engines.peer, stage.device, case, points))
            for points in graphs.values()
        }

    def wait(self, deadline: float) -> None:
        """Stop each worker that fails, or that is not ready by then."""
        labels = {worker: f"torch.compile of {self.name} at {points}" for points, worker in self._peers.items()}
        for worker, label in ({self.ours: self.name} | labels).items():
            with reporting(self._stage, label), ExitStack() as on_failure:
                on_failure.callback(worker.stop)
                worker.receive(deadline)
                on_failure.pop_all()
                self._stage.report.add("ready", case=label)
        if self.ours.is_alive and self._engines.starts_with_a_job:
            with reporting(self._stage, self.name):
                self._stage.report.add_job(self.name, self.ours.ask(self._stage.deadline, "summary"))

    def measure(self, kernels: str) -> None:
        goal = Goal(f"{self.name}, {kernels}, against torch.compile", mean=self.case.network.goal, worst=1.0)
        for points, peer in self._peers.items():
            for point in points if self.ours.is_alive else ():
                label = f"{self.name}, {kernels}, {'x'.join(map(str, point))}"
                with reporting(self._stage, label):
                    self._measure_point(goal, label, point, peer)
        self._stage.report.judge(goal, len(self.case.network.points))

    def tune(self, seconds: float) -> None:
        with reporting(self._stage, f"tuning {self.name}"):
            self._stage.report.add_job(f"tuning {self.name}", self.ours.ask(self._stage.deadline, "tune", seconds))
            self.measure("tuned")

    def _measure_point(self, goal: Goal, label: str, point: Point, peer: Worker) -> None:
        def ask_both(method: str) -> dict:
            theirs = peer.ask(deadline, method, point) if peer.is_alive else {}
            return self.ours.ask(deadline, method, point) | theirs

        deadline, report = self._stage.deadline, self._stage.report
        want, eager_error = self.ours.ask(deadline, "reference", point)
        rounds = [ask_both("latencies") for _ in range(self._stage.device.rounds)]
        times = {name: min(each[name] for each in rounds) for name in rounds[0]}
        # After the timing, so that it is the replayed graphs that are checked.
        errors = {name: relative_error(got, want) for name, got in ask_both("answers").items()}
        errors["eager"] = eager_error
        if peer.is_alive:
            report.compare(goal, label, times, errors, **peer.ask(deadline, "facts"))
        else:
            report.add_alone(label, times, errors)
        report.add("profile", case=label, **self.ours.ask(deadline, "profile", point))


def compare(stage: Stage, cases: Mapping[str, Case], ranges: Ranges, engines: Engines = _WHOLE_MODELS) -> None:
    stage.device.install()
    builders = math.ceil(stage.device.cores / len(cases))
    with ExitStack() as stack:
        contests = [_Contest(stage, name, case, ranges, builders, engines, stack) for name, case in cases.items()]
        for contest in contests:
            contest.wait(stage.deadline - _TIMING_SECONDS * (len(contests) + 1))
        if not all(contest.ours.is_alive for contest in contests):
            time.sleep(_RAY_STOP_SECONDS)
        for contest in contests:
            contest.measure("untuned")
        # Tuning times kernels, so the cases take turns with what time is left.
        contests = [contest for contest in contests if contest.ours.is_alive]
        reserve = OVERRUN_SECONDS + _RELOAD_SECONDS + _TIMING_SECONDS
        for done, contest in enumerate(contests):
            seconds = max(stage.seconds_left / (len(contests) - done) - reserve, _MIN_TUNING_SECONDS)
            if seconds + reserve > stage.seconds_left + 1:
                stage.report.leave(f"tuning {contest.name}")
            else:
                contest.tune(seconds)


def compare_models(stage: Stage) -> None:
    networks = TINY_NETWORKS if stage.device.is_emulated else NETWORKS
    cases = {f"{name} {form}": Case(networks[name], _FORMS[form]) for name in networks for form in _FORMS}
    compare(stage, {name: cases[name] for name in stage.choose(cases)}, ranges={})


def tune_minilm(stage: Stage) -> None:
    """The main job: every bucket of the ranges is built, and tuning has all of the stage's time."""
    if stage.device.is_emulated:
        network, ranges = TINY_NETWORKS["minilm"], {"batch": (2, 4), "length": (5, 6)}
    else:
        network, ranges = NETWORKS["minilm"], {"batch": (1, 32), "length": (1, 512)}
    compare(stage, {name: Case(network, is_bfloat16=False) for name in stage.choose(["minilm precision"])}, ranges)
