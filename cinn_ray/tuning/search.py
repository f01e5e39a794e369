"""The search for each bucket's best schedule.

It is a hill climb. Each bucket starts from its default and proposes single changes to its best schedule, and the
proposals with the most weight are built. A schedule is compiled once, and then raced (timed beside other candidates)
in every bucket that it suits. Each step is a batch, which spreads over the workers.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

from cinn_ray.backends.registry import AnySchedule, Workload, backend_for
from cinn_ray.errors import BuildError
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.records import Binary, Check, KernelRecord, Point, Status, Timing, Trial
from cinn_ray.tuning.bucket_state import MIN_SPEEDUP, BucketState, nearest_bucket, stored_form
from cinn_ray.tuning.builder import Builder, Rejected
from cinn_ray.tuning.candidates import Candidates
from cinn_ray.tuning.library_search import LibrarySearch, without_library
from cinn_ray.tuning.runner import Runner
from cinn_ray.tuning.task import BucketRequest, History, Task, TaskResult, Winners
from cinn_ray.tuning.workers import T, Workers

Report: TypeAlias = Callable[[float], None]


class _Round(NamedTuple):
    """Where a round of the search ends, in shares of the task's trials and of its time."""

    trials: float
    building_time: float
    racing_time: float


_ROUNDS = (_Round(0.5, 0.35, 0.6), _Round(0.8, 0.68, 0.75), _Round(1.0, 0.8, 0.85))
_BUILDING_SHARE = 0.4  # About so much of a round goes into building, and the rest into racing.
_RESTARTS = 8  # The search also climbs from so many of an earlier job's fastest schedules.
_MAX_TIMED_SECONDS = 0.011  # A timed shape's call may be estimated to take this much longer than the smallest shape's.


def tune(task: Task, workers: Workers, report: Report = lambda share: None) -> TaskResult:
    """Build and tune the task's kernels, or check those that it brings, and return what is to be stored.

    `report` is called with roughly the share of the search that is done.
    """
    if task.unchecked:
        return _check_stored(task, workers)
    result = Search(task, workers).run(report)
    if task.has_probe or Check("unchecked") not in result.checks.values():
        return result
    (probe,) = workers.build(Builder.make_probe, [(task.record, task.check_points)])
    if isinstance(probe, Rejected):
        return TaskResult(failure=f"the probe for its unchecked kernels failed ({probe.reason}). {probe.detail}")
    if probe:
        return replace(result, probe=probe)
    checks = {name: Check("uncheckable") if it.outcome == "unchecked" else it for name, it in result.checks.items()}
    return replace(result, checks=checks)


def _required(result: T | Rejected | None, what: str) -> T:
    """Return the result of a call without a deadline, which the search cannot do without."""
    if isinstance(result, Rejected):
        raise BuildError(f"its {what} failed ({result.reason}). {result.detail}")
    assert result is not None
    return result


def _share_at(number: int, part: float) -> float:
    """Return about how much of a search is done at a part of a round. The defaults count for half a round."""
    return (number - 0.5 + part) / (len(_ROUNDS) + 1)


def _report_between(report: Report, start: float, end: float, share: float) -> None:
    report(start + (end - start) * share)


def _check_stored(task: Task, workers: Workers) -> TaskResult:
    assert task.device
    calls = [(task.record, task.check_points, binary.code) for binary in task.unchecked]
    faults = workers.run(task.device, Runner.check, calls, exclusive=False)
    checks = {}
    for binary, fault in zip(task.unchecked, faults, strict=True):
        if not fault:
            checks[binary.hash] = Check("passed")
        elif fault.reason != "timeout":  # That may be the machine's fault, so it gives no verdict.
            checks[binary.hash] = Check("failed", fault.detail)
    return TaskResult(checks=checks)


class Search:
    """The search over one task's buckets, which share their candidates."""

    def __init__(self, task: Task, workers: Workers) -> None:
        self._task, self._workers, self._started = task, workers, time.monotonic()
        self._candidates = Candidates(task, workers)
        self._was_cut_short = False
        self._backend = backend_for(task.target, task.info, task.features)
        self._library = LibrarySearch.of(task, workers, self._candidates, self._backend)
        self._buckets = []
        workloads = self._measure_workloads()
        for request in (self._within_time(each, workloads) for each in task.buckets):
            workload = workloads[request.points[-1]]
            self._buckets.append(BucketState(request, workload, self._backend.generic, task.history.get(request.label)))
        self._budget = task.trials if task.device else 0

    @cached_property
    def _draw(self) -> int:
        """The draw of inputs at which candidates are timed."""
        task = self._task
        assert task.device
        (draw,) = self._workers.run(task.device, Runner.choose_draw, [(task.record, task.check_points)], False)
        return _required(draw, "reference")

    def _measure_workloads(self) -> dict[Point, Workload]:
        """Describe the group at each shape. A builder does it, since lowering would hold up all other searches."""
        task = self._task
        points = {point for each in task.buckets for point in (*each.points, each.smallest or each.points[0])}
        if not points:
            return {}
        (found,) = self._workers.build(Builder.measure, [(task.record, task.target, task.features, frozenset(points))])
        return _required(found, "lowering")

    def _within_time(self, request: BucketRequest, workloads: Mapping[Point, Workload]) -> BucketRequest:
        """Leave out the shapes that would take this target too long to time. They are only more of the same blocks."""

        def seconds(point: Point) -> float:
            return self._backend.seconds(workloads[point])

        limit = seconds(request.smallest or request.points[0]) + _MAX_TIMED_SECONDS
        points = tuple(point for point in request.points if seconds(point) <= limit)
        return replace(request, points=points) if points else replace(request, fits_memory=False)

    def run(self, report: Report) -> TaskResult:
        """Return a row for each bucket: rebuilt from its stored schedule, tuned, or inherited from a neighbour."""
        task, candidates = self._task, self._candidates
        generic = candidates.add_generic(self._backend.generic)
        if isinstance(generic, Rejected):
            failure = f"its generic kernel failed ({generic.reason}). {generic.detail}"
            return TaskResult(trials=tuple(candidates.rejections), failure=failure, checks=self._checks([]))

        may_tune = task.trials > 0 and candidates.can_run
        rebuilt = {label: self._generic_row(label, generic) for label in task.out_of_range}
        rebuilt |= self._rebuild(
            {label: it for label, it in task.history.items() if it.rebuild_only or not (may_tune or it.lacked_features)}
        )
        buckets = [bucket for bucket in self._buckets if bucket.label not in rebuilt]
        self._build_defaults(buckets)
        measured = [bucket for bucket in buckets if may_tune and bucket.request.fits_memory]
        tried = self._search(measured, report)

        # Where time cut the search short, a bucket that raced only its default is left for a later job.
        min_raced = 2 if self._was_cut_short else 1
        kernels = self._confirm([bucket for bucket in measured if len(bucket.raced) >= min_raced])
        is_complete = len(kernels) == len(measured)
        kernels += rebuilt.values()
        timed_here = {each.bucket: each.schedule for each in kernels if each.timing}
        winners = {**task.stored_winners, **timed_here} if may_tune else {}
        inherited = self._inherit([bucket for bucket in buckets if bucket not in measured], winners, timed_here)
        if is_complete:
            kernels += inherited
        if task.needs_generic:
            kernels.append(self._generic_row(GENERIC, generic, self._budget))

        trials = (*candidates.rejections, *(trial for bucket in buckets for trial in bucket.trials))
        # A binary that was wrong at one bucket's shapes cannot be trusted in the others.
        candidates.failures |= {name: fault for bucket in buckets for name, fault in bucket.failures.items()}
        if fault := candidates.failures.get(generic.hash):
            failure = f"its generic kernel failed (mismatch). {fault}"
            return TaskResult(trials=trials, failure=failure, checks=self._checks([]))
        for position, kernel in enumerate(kernels):
            if kernel.binary.hash in candidates.failures:
                kernels[position] = self._generic_row(kernel.bucket, generic, kernel.trial_budget)
        return TaskResult(tuple(kernels), trials, tried, checks=self._checks(kernels))

    def _generic_row(self, label: str, generic: Binary, trial_budget: int = 0) -> KernelRecord:
        """Return a row that serves a bucket with the generic kernel."""
        return KernelRecord(label, "untuned", stored_form(self._backend.generic), generic, None, trial_budget)

    def _checks(self, kernels: Sequence[KernelRecord]) -> dict[str, Check]:
        """Return the verdicts on the binaries that are to be stored, and on those that were found wrong."""
        if not self._task.check_points:
            check = Check("uncheckable")
        else:
            check = Check("passed" if self._task.device else "unchecked")
        failed = {name: Check("failed", fault) for name, fault in self._candidates.failures.items()}
        return {kernel.binary.hash: check for kernel in kernels} | failed

    def _search(self, buckets: Sequence[BucketState], report: Report) -> int:
        """Propose and race candidates in rounds, and return how many new ones were built."""
        task, candidates = self._task, self._candidates
        by_weight = sorted(buckets, key=lambda bucket: -bucket.weight)  # Time runs out on those that count least.
        candidates.add(schedule for bucket in buckets for schedule in self._mandatory_candidates(bucket))
        self._resume(buckets)
        from_library = self._library.find(buckets) if self._library else {}
        given = candidates.distinct_count  # These cost no trials.
        # A bucket that had its trials under an older revision only races its winner again.
        searched = [bucket for bucket in buckets if bucket.wants_trials]
        spent = min((bucket.spent for bucket in searched), default=task.trials)
        for number, (trials, building, racing) in enumerate(_ROUNDS if buckets else (), start=1):
            report(_share_at(number, 0))
            self._propose(searched, given + math.ceil(trials * (task.trials - spent)), self._deadline(building))
            built, raced = _share_at(number, _BUILDING_SHARE), _share_at(number, 1)
            report(built)
            self._race(by_weight, self._deadline(racing), partial(_report_between, report, built, raced))
        # The library comes last, since ours could not climb on from one of its algorithms.
        for bucket, schedules in from_library.items():
            # The default stands behind each, so they fall with it if a race has found it wrong.
            bucket.library = [each for each in schedules if each.without_library == bucket.default]
        if challenged := [bucket for bucket in by_weight if bucket.library and bucket.raced]:
            self._race(challenged, math.inf)
        tried = candidates.distinct_count - given
        if self._was_cut_short:  # A later job may go on from here.
            self._budget = max(spent + tried, 1)
        return tried

    def _rebuild(self, stored: Mapping[str, History]) -> dict[str, KernelRecord]:
        """Compile stored winners from their schedules. One from another revision or hardware loses its times."""
        schedules = {label: self._stored_winner(history) for label, history in stored.items()}
        self._candidates.add(schedules.values())
        built = self._candidates.built
        return {
            label: replace(history.winner, binary=built[schedules[label]])
            if history.is_current or history.winner.status == "untuned"
            else KernelRecord(label, "inherited", self._winner_as_stored(history), built[schedules[label]])
            for label, history in stored.items()
            if schedules[label] in built
        }

    def _stored_winner(self, history: History) -> AnySchedule:
        """Return a stored winner's schedule, less any library algorithm for other hardware or another version."""
        schedule = self._backend.schedule(history.winner.schedule)
        return schedule if history.is_current or history.rebuild_only else without_library(schedule)

    def _winner_as_stored(self, history: History) -> dict[str, Any]:
        """Return a winner's schedule in its stored spelling if it is unchanged, since a pin needs an equal one."""
        stored, schedule = history.winner.schedule, self._stored_winner(history)
        return stored if schedule == self._backend.schedule(stored) else stored_form(schedule)

    def _resume(self, buckets: Sequence[BucketState]) -> None:
        """Start from the stored winners, and note the sources of earlier trials, so that none is raced twice."""
        for bucket in buckets:
            trials = sorted(
                bucket.history.trials if bucket.history else (), key=lambda trial: trial.time_us or math.inf
            )
            bucket.earlier = list(dict.fromkeys(self._backend.schedule(trial.schedule) for trial in trials))
        sources = self._candidates.lower(schedule for bucket in buckets for schedule in bucket.earlier)
        for bucket in buckets:
            bucket.earlier_sources = {source for each in bucket.earlier if isinstance(source := sources.get(each), str)}
            if bucket.history and bucket.history.is_current and bucket.history.winner.timing:
                winner = self._backend.schedule(bucket.history.winner.schedule)
                if winner in self._candidates.built:
                    bucket.best = bucket.incumbent = winner
                    bucket.raced.add(self._candidates.built[winner].hash)
                    continue
            bucket.earlier_sources.clear()  # With no winner to defend, all must be raced again.

    def _deadline(self, share: float) -> float:
        return self._started + share * self._task.seconds

    def _build_defaults(self, buckets: Sequence[BucketState]) -> None:
        """Give each bucket the first of its default schedules that builds, or else the generic schedule."""
        waiting = {bucket: self._backend.defaults(bucket.workload) for bucket in buckets}
        while waiting:
            for bucket, choices in waiting.items():
                bucket.default = bucket.best = next(choices, self._backend.generic)
            self._candidates.add(bucket.default for bucket in waiting)
            built = self._candidates.built
            waiting = {bucket: choices for bucket, choices in waiting.items() if bucket.default not in built}

    def _mandatory_candidates(self, bucket: BucketState) -> list[AnySchedule]:
        """Return the schedules that are raced in a bucket whatever the budget."""
        stored = [self._stored_winner(bucket.history)] if bucket.history else []
        return [*self._backend.baselines(bucket.workload), *stored, *bucket.library]

    def _propose(self, buckets: Sequence[BucketState], limit: int, deadline: float) -> None:
        """Build the proposals with the most weight, until there are `limit` distinct sources or none is left."""
        candidates = self._candidates
        weights: dict[AnySchedule, float] = defaultdict(float)
        proposers: dict[AnySchedule, list[BucketState]] = defaultdict(list)
        for bucket in buckets:
            known = set(candidates.outcomes).union(bucket.earlier)
            proposals = [each for each in dict.fromkeys(self._proposals(bucket)) if each not in known]
            for rank, proposal in enumerate(proposals, start=1):
                weights[proposal] += bucket.weight / rank
                proposers[proposal].append(bucket)
        queue = sorted(weights, key=weights.__getitem__, reverse=True)
        while queue and candidates.distinct_count < limit and time.monotonic() < deadline:
            room = limit - candidates.distinct_count
            sources = candidates.lower(queue[:room], deadline)
            untried = [
                schedule
                for schedule, source in sources.items()
                if any(source not in bucket.earlier_sources for bucket in proposers[schedule])
            ]
            candidates.add(untried, deadline)
            del queue[:room]
        if time.monotonic() >= deadline:
            self._was_cut_short = True

    def _proposals(self, bucket: BucketState) -> Iterator[AnySchedule]:
        """Yield the schedules that a bucket would try next, the most promising first."""
        for winners in self._known_winners:
            if known := self._nearest_suitable(bucket, winners):
                yield known
        for before, after in bucket.improvements:  # Changes that helped apart may help together.
            changes = {name: value for name, value in stored_form(after).items() if value != getattr(before, name)}
            combined = replace(bucket.best, **changes)
            if self._backend.suits(combined, bucket.workload):
                yield combined
        for start in (bucket.best, *bucket.earlier[:_RESTARTS]):  # An earlier job may have tried all around the best.
            if start not in bucket.neighbours:
                bucket.neighbours[start] = list(self._backend.neighbours(start, bucket.workload))
            yield from bucket.neighbours[start]

    @cached_property
    def _known_winners(self) -> list[dict[str, AnySchedule]]:
        """The winners that are stored for this group, and then those of similar groups."""
        return [self._schedules_of(winners) for winners in (self._task.stored_winners, self._task.hints)]

    def _schedules_of(self, winners: Winners) -> dict[str, AnySchedule]:
        return {label: self._backend.schedule(schedule) for label, schedule in winners.items()}

    def _nearest_suitable(self, bucket: BucketState, schedules: Mapping[str, AnySchedule]) -> AnySchedule | None:
        """Return the winner of the nearest bucket whose schedule suits this one, or None."""
        suitable = (label for label, schedule in schedules.items() if self._backend.suits(schedule, bucket.workload))
        return schedules.get(nearest_bucket(bucket.label, suitable) or "")

    def _race(self, buckets: Sequence[BucketState], deadline: float, report: Report = lambda share: None) -> None:
        """Time each bucket's new candidates beside its best so far, and note the results in the bucket."""
        task, built = self._task, self._candidates.built
        assert task.device

        def call(bucket: BucketState, lineup: Mapping[str, AnySchedule]) -> tuple[object, ...]:
            codes = {name: built[schedule].code for name, schedule in lineup.items()}
            return task.record, self._draw, bucket.request.points, built[self._backend.generic].code, codes

        lineups = {bucket: lineup for bucket in buckets if (lineup := self._lineup(bucket, built))}
        calls = [call(bucket, lineup) for bucket, lineup in lineups.items()]
        outcomes = self._workers.time_each(task.device, Runner.race, calls, deadline)
        for count, ((bucket, lineup), results) in enumerate(zip(lineups.items(), outcomes, strict=True), start=1):
            report(count / len(calls))
            if isinstance(results, Rejected):  # Racing them one at a time shows whose fault it was.
                singles = [call(bucket, {name: schedule}) for name, schedule in lineup.items()]
                pairs = zip(lineup, self._workers.run(task.device, Runner.race, singles, exclusive=True), strict=True)
                results = {name: each if isinstance(each, Rejected) else each[name] for name, each in pairs if each}
            if results:
                bucket.note_race(lineup, results, built[bucket.default].hash)

    def _lineup(self, bucket: BucketState, built: Mapping[AnySchedule, Binary]) -> dict[str, AnySchedule]:
        """Return a bucket's best schedule and its unraced ones, by binary hash, or none if all have been raced."""
        mandatory = self._mandatory_candidates(bucket)
        lineup = {built[bucket.best].hash: bucket.best}
        for schedule, binary in built.items():
            is_new = binary.hash not in bucket.raced and binary.source not in bucket.earlier_sources
            if is_new and (schedule in mandatory or self._backend.suits(schedule, bucket.workload)):
                lineup.setdefault(binary.hash, schedule)
        return {} if bucket.raced.issuperset(lineup) else lineup

    def _confirm(self, buckets: Sequence[BucketState]) -> list[KernelRecord]:
        """Return each bucket's row. A stored winner yields only to one that beats it afresh, and that gains no less."""
        challenged = [bucket for bucket in buckets if bucket.incumbent not in (None, bucket.best)]
        timings = self._compare({bucket: (bucket.best, bucket.incumbent) for bucket in challenged})
        beaten = {bucket for bucket, timing in timings.items() if timing.gain >= MIN_SPEEDUP}
        undecided = [bucket for bucket in buckets if not bucket.incumbent or bucket in beaten]
        found = dict(zip(undecided, self._confirm_against_defaults(undecided), strict=True))
        for bucket in buckets:
            if bucket.incumbent and bucket.history and (old := bucket.history.winner.timing):
                new = found[bucket].timing if bucket in found else None
                if not new or (new.points == old.points and new.gain < old.gain):
                    found[bucket] = self._record(bucket, "tuned", bucket.incumbent, old)
        return [found[bucket] for bucket in buckets]

    def _confirm_against_defaults(self, buckets: Sequence[BucketState]) -> list[KernelRecord]:
        """Time each bucket's best afresh against its default and then its baseline, and return the fastest's row."""
        built = self._candidates.built
        timings = self._compare({bucket: (bucket.best, bucket.default) for bucket in buckets})
        for bucket, timing in timings.items():
            if timing.time_us * MIN_SPEEDUP > timing.default_time_us:
                bucket.best = bucket.default
                timings[bucket] = replace(timing, time_us=timing.default_time_us)
        baselines = {
            bucket: baseline
            for bucket in timings
            for baseline in self._backend.baselines(bucket.workload)
            if baseline in built and built[baseline].hash in bucket.timed - {built[bucket.best].hash}
        }
        against_best = self._compare({bucket: (baseline, bucket.best) for bucket, baseline in baselines.items()})
        baseline_won = [bucket for bucket, timing in against_best.items() if timing.time_us < timing.default_time_us]
        against_default = self._compare({bucket: (baselines[bucket], bucket.default) for bucket in baseline_won})
        for bucket, timing in against_default.items():
            bucket.best = baselines[bucket]
            timings[bucket] = timing
        return [
            self._record(bucket, "tuned", bucket.best, timings[bucket])
            if bucket in timings
            else self._record(bucket, "untuned", self._backend.generic)
            for bucket in buckets
        ]

    def _compare(self, pairs: Mapping[BucketState, tuple[AnySchedule, AnySchedule]]) -> dict[BucketState, Timing]:
        """Time each bucket's pair of schedules. A pair that kills its runner is left out, and noted as a trial."""
        task, built = self._task, self._candidates.built
        calls = [
            (task.record, self._draw, bucket.request.points, *(built[schedule].code for schedule in pair))
            for bucket, pair in pairs.items()
        ]
        timings = {}
        outcomes = self._workers.run(task.device, Runner.confirm, calls, exclusive=True) if task.device else []
        for bucket, outcome in zip(pairs, outcomes, strict=True):
            if isinstance(outcome, Rejected):
                bucket.trials.append(
                    Trial(bucket.label, stored_form(pairs[bucket][0]), outcome.reason, detail=outcome.detail)
                )
            elif outcome:
                timings[bucket] = outcome
        return timings

    def _inherit(self, buckets: Sequence[BucketState], winners: Winners, timed_here: Winners) -> list[KernelRecord]:
        """Give each unmeasured bucket the schedule of the nearest measured one, or else its default."""

        def from_library(bucket: BucketState) -> AnySchedule | None:
            """Take an algorithm only from the very nearest bucket, since one for a few rows would be slow on many."""
            if not self._library:
                return None
            nearest = nearest_bucket(bucket.label, winners)
            if nearest is None or nearest not in timed_here:
                return None
            schedule = self._backend.schedule(timed_here[nearest])
            return schedule if self._library.can_inherit(schedule) else None

        known = self._schedules_of(winners) if buckets else {}
        schedules = {bucket: from_library(bucket) or self._nearest_suitable(bucket, known) for bucket in buckets}
        self._candidates.add(filter(None, schedules.values()))
        built = self._candidates.built
        return [
            self._record(bucket, "inherited", inherited)
            if inherited in built
            else self._record(bucket, "untuned", bucket.default)
            for bucket, inherited in schedules.items()
        ]

    def _record(
        self, bucket: BucketState, status: Status, schedule: AnySchedule, timing: Timing | None = None
    ) -> KernelRecord:
        """Return the row that stores a built schedule for a bucket, with the trials that the bucket has now had."""
        if not self._budget:
            budget = 0
        elif bucket.wants_trials:
            budget = max(self._budget, bucket.spent)
        else:
            budget = bucket.spent
        return KernelRecord(
            bucket.label, status, stored_form(schedule), self._candidates.built[schedule], timing, budget
        )
