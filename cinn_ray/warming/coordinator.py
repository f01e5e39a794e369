"""Sending a job's work to the workers and storing the results, beside other jobs that want some of the same.

Every generic kernel is asked for first, and then each group's buckets, the costliest group first. Only what is in
flight is leased, so several jobs share the rest between them.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from cinn_ray.backends.targets import stored_name
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.jobs import Progress
from cinn_ray.formats.versions import REVISION
from cinn_ray.scheduler.client import RayJob
from cinn_ray.storage import tuning_results
from cinn_ray.storage.checks import find_failures
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import LeaseKey, Leases
from cinn_ray.tuning.task import CpuSpec, Task, TaskResult
from cinn_ray.warming.job import Job
from cinn_ray.warming.summary import describe_failure
from cinn_ray.warming.worklist import Stored, WorkItem, subtract_stored

OnProgress = Callable[[Progress], None]  # It is called at least twice a second, whether or not anything has changed.

_POLL_SECONDS = 0.5  # A lease that another job holds is also asked for again this often.
_MIN_SEARCH_SECONDS = 2
_MAX_CLAIMS_AT_ONCE = 200
_MAX_RESULTS_AT_ONCE = 50  # Other writers wait while a transaction stores them.


@dataclass(eq=False)
class _Step:
    """One of the two tasks that a work item is done in."""

    work: WorkItem
    key: LeaseKey
    is_first: bool  # It builds what serving needs; the second step does the rest.
    size: int  # It counts for so many kernels in the progress.
    share: float = 0  # So much of it is done.
    tunes: bool = False

    def to_store(self, result: TaskResult) -> tuning_results.GroupResult:
        info, (_, target, hardware) = self.work.demand.info, self.key
        return tuning_results.GroupResult(
            info.text, info.summary, target, result.kernels, result.trials, hardware, result.checks, result.probe
        )


class Coordinator:
    """The loop that leases groups, sends their tasks to Ray, and stores the results as they come."""

    def __init__(
        self, job: Job, database: Database, ray_job: RayJob, deadline: float, on_progress: OnProgress, job_id: str = ""
    ) -> None:
        self._job, self._database, self._ray, self._on_progress = job, database, ray_job, on_progress
        self._deadline = deadline  # Tuning ends at this time.monotonic().
        self._waiting: deque[_Step] = deque()
        self._deferred: list[_Step] = []  # Their groups are leased to another job, or in flight in this one.
        self._running: dict[int, _Step] = {}
        self._to_release: list[LeaseKey] = []
        self._numbers = count()
        self._progress = Progress(job_id)  # It counts the steps that have ended.
        # Time is estimated from second steps alone, since a generic kernel takes a small part of a search's time.
        self._second_kernels = self._second_kernels_done = 0
        self._second_steps_began: float | None = None
        self._pending_cost = 0.0  # This is the cost of the second steps that have not ended.

    def run(self, worklist: Sequence[WorkItem], leases: Leases) -> None:
        """Return once each work item has been built, has failed or has run out of time. The items record which."""
        by_calls = self._job.misses and not self._job.watch
        worklist = sorted(worklist, key=lambda work: (-work.demand.calls if by_calls else 0, -work.demand.cost))
        first_steps = [
            _Step(work, self._key(work), is_first=True, size=1 if GENERIC in work.absent else 0)
            for work in worklist
            if self._labels(work, is_first=True)
        ]
        second_steps = [
            _Step(work, self._key(work), is_first=False, size=len(work.missing - {GENERIC}))
            for work in worklist
            if work.missing - {GENERIC}
        ]
        self._waiting += first_steps + second_steps
        self._progress = replace(self._progress, total=sum(step.size for step in self._waiting))
        self._second_kernels = sum(step.size for step in second_steps)
        self._pending_cost = sum(step.work.demand.cost for step in second_steps)
        self._on_progress(self._progress)
        self._ray.start()
        retry_at = 0.0
        while self._waiting or self._deferred or self._running:
            if time.monotonic() >= retry_at:
                self._deferred.sort(key=lambda step: not step.is_first)
                self._waiting.extendleft(reversed(self._deferred))
                self._deferred, retry_at = [], time.monotonic() + _POLL_SECONDS
            self._start_steps(leases)
            self._on_messages(self._ray.receive(_POLL_SECONDS if self._running or self._deferred else 0))
            leases.renew()
            self._report()

    def _report(self) -> None:
        """Tell the caller and the cluster's metrics how far the job has come."""
        under_way = sum(step.size * step.share for step in self._running.values())
        done, now, left = self._second_kernels_done + under_way, time.monotonic(), math.inf
        if done and self._second_steps_began is not None:
            left = (now - self._second_steps_began) * (self._second_kernels - done) / done
        left = max(min(left, self._deadline - now), 0)
        progress = replace(
            self._progress,
            done=self._progress.done + int(under_way),
            seconds_left=round(left) if math.isfinite(left) else None,
        )
        if self._job.address:  # Nothing scrapes the embedded Ray.
            self._ray.publish(progress)
        self._on_progress(progress)

    def _labels(self, work: WorkItem, is_first: bool) -> set[str]:
        """Return the buckets that a step has to build.

        Under a time budget the first step builds all defaults too, since the second may never come.
        """
        if work.failure:
            return set()
        if is_first:
            return work.absent if math.isfinite(self._deadline) else work.absent & {GENERIC}
        return work.missing - {GENERIC} if self._deadline - time.monotonic() > _MIN_SEARCH_SECONDS else set()

    def _key(self, work: WorkItem) -> LeaseKey:
        return (
            work.demand.info.hash,
            stored_name(work.placement.target, self._job.disabled_passes),
            str(work.placement.hardware),
        )

    def _start_steps(self, leases: Leases) -> None:
        """Start as many waiting steps as the workers have room for, and release the leases of ended ones."""
        # A group's second step must not overtake its first.
        taken = {step.key for step in (*self._running.values(), *self._deferred)}
        while self._waiting and (room := min(self._ray.capacity - len(self._running), _MAX_CLAIMS_AT_ONCE)) > 0:
            batch: dict[LeaseKey, _Step] = {}
            while self._waiting and len(batch) < room:
                step = self._waiting.popleft()
                if step.key in taken:
                    self._deferred.append(step)
                elif self._labels(step.work, step.is_first):
                    batch[step.key] = step
                    taken.add(step.key)
                else:
                    self._end(step)
            if batch:
                self._claim(batch, leases)
        if self._to_release:
            self._claim({}, leases)

    def _claim(self, batch: dict[LeaseKey, _Step], leases: Leases) -> None:
        """Ask for these steps' leases, send the granted steps that still have work, and defer the others."""
        granted = set(leases.claim(list(batch), self._to_release))
        self._to_release = []
        self._deferred += (step for key, step in batch.items() if key not in granted)
        steps = [step for key, step in batch.items() if key in granted]
        # Another job may have built some of it since we last looked.
        stored = (
            subtract_stored([step.work for step in steps], self._job, self._database, sources=True) if steps else {}
        )
        failures = find_failures(self._database, {step.work.demand.info.hash for step in steps}) if steps else {}
        for step in steps:
            if labels := self._labels(step.work, step.is_first):
                number = next(self._numbers)
                self._running[number] = step
                if not step.is_first and self._second_steps_began is None:
                    self._second_steps_began = time.monotonic()
                self._ray.send(number, self._task(step, labels, stored[step.work], failures))
            else:
                self._to_release.append(step.key)
                self._end(step)

    def _task(self, step: _Step, labels: set[str], stored: Stored, failures: Mapping[tuple[str, str], str]) -> Task:
        """Return the task that builds these buckets, with what the database knows of them."""
        demand, placement, database = step.work.demand, step.work.placement, self._database
        tunes = step.tunes = not step.is_first and bool(labels & step.work.untried)
        fusion_hash, target, hardware = step.key
        generic, device = stored.current.get(GENERIC), placement.device
        history = {label: it for label, it in stored.history.items() if label in labels}
        if tunes and any(each.is_current for each in history.values()):
            trials = tuning_results.find_trials(database, fusion_hash, target, hardware)
            for label, each in history.items():
                history[label] = replace(each, trials=tuple(trial for trial in trials if trial.bucket in (label, "")))
        # Groups in flight share the workers, so each may take that many times its own share of what time is left.
        share = min(self._ray.capacity * demand.cost / max(self._pending_cost, demand.cost), 1)
        return Task(
            record=demand.info.text,
            target=placement.target,
            device=replace(device, weight_bytes=demand.weight_bytes) if isinstance(device, CpuSpec) else device,
            needs_generic=GENERIC in labels,
            check_points=demand.check_points,
            buckets=tuple(request for label, request in demand.buckets.items() if label in labels),
            trials=self._job.trials if tunes else 0,
            seconds=max(share * (self._deadline - time.monotonic()), _MIN_SEARCH_SECONDS) if tunes else math.inf,
            generic=generic.binary if generic else None,
            stored_winners={
                label: row.schedule
                for label, row in stored.current.items()
                if row.status == "tuned" and row.revision <= REVISION
            },
            history=history,
            out_of_range=tuple(sorted(labels & step.work.out_of_range)),
            hints=tuning_results.similar_winners(database, demand.info.summary, fusion_hash, target)
            if tunes and self._job.cache
            else {},
            disabled=self._job.disabled_passes,
            failures={binary: fault for (group, binary), fault in failures.items() if group == demand.info.hash},
            has_probe=any(row.probe for row in stored.current.values()),
        )

    def _on_messages(self, messages: Sequence[tuple[int, float | TaskResult]]) -> None:
        """Note running tasks' progress, and store the results of those that have ended."""
        ended = []
        for number, message in messages:
            if isinstance(message, TaskResult):
                ended.append((self._running.pop(number), message))
            else:
                self._running[number].share = message
        for start in range(0, len(ended), _MAX_RESULTS_AT_ONCE):
            some = ended[start : start + _MAX_RESULTS_AT_ONCE]
            if found := [step.to_store(it) for step, it in some if it.kernels or it.trials or it.checks]:
                tuning_results.save_groups(self._database, found, self._progress.job)
            for step, result in some:
                self._on_stored(step, result)

    def _on_stored(self, step: _Step, result: TaskResult) -> None:
        step.work.note_result(result, step.tunes)
        self._progress = before = replace(self._progress, trials=self._progress.trials + result.candidates_tried)
        if result.failure:
            failures = (*before.failures, describe_failure(step.work))
            self._progress = replace(before, failed=before.failed + len(step.work.missing), failures=failures)
        self._to_release.append(step.key)
        self._end(step)

    def _end(self, step: _Step) -> None:
        if not step.is_first:
            self._pending_cost -= step.work.demand.cost
            self._second_kernels_done += step.size
        self._progress = replace(self._progress, done=self._progress.done + step.size)
