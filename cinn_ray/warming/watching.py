"""`warm --misses --watch`, which looks for recorded shapes every few seconds, and runs a job for those that it finds.

Each such job is a round. It is for one target, starts its own Ray, and ends with it.
"""

import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NoReturn

from cinn_ray.errors import CinnRayError
from cinn_ray.errors.quoting import with_margin
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.storage.access import require_rights_to_store
from cinn_ray.storage.connection import Database
from cinn_ray.storage.selection import target_matches
from cinn_ray.warming.history import JobHistory
from cinn_ray.warming.job import Job
from cinn_ray.warming.models import dim_names, plan_models, without_aliases
from cinn_ray.warming.recorded_shapes import ModelOnTarget, RecordedShapes
from cinn_ray.warming.summary import Summary

POLL_SECONDS = 5.0
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 60.0, 3600.0
# A server that has not refreshed goes on recording what is tuned. Finding that out gets this share of the time.
_IDLE_DUTY = 0.05
_MAX_FAILURES = 20

RunRound = Callable[[Job, RecordedShapes], Summary]


@dataclass(frozen=True)
class _Pause:
    """The time for which a model's shapes on a target are left alone."""

    until: float
    backoff: float = 0  # It is 0 unless the last round left some of them untuned.


class Watcher:
    """The loop around the rounds. Nothing that fails in one of them ends it."""

    def __init__(
        self,
        job: Job,
        database: Database,
        run_round: RunRound,
        on_summary: Callable[[Summary], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._run_round, self._on_summary, self._on_error = run_round, on_summary, on_error
        self._job, self._database = job, database.without_retries()
        self._history = JobHistory(self._database, job, "watch")
        self._pauses: dict[ModelOnTarget, _Pause] = {}
        self._last_error = ""

    def run(self) -> NoReturn:
        """Watch until an interrupt. Only what is wrong from the start is raised, such as a password or a dim's name."""
        require_rights_to_store(self._database, forgets_misses=True)
        plans, failures = plan_models(self._job)
        models = [model for some in plans for model in some]
        job = without_aliases(self._job, models)
        dim_names(models, job, is_complete=bool(models) and not failures)
        self._database.stop_being_a_bundle()
        with closing(self._database), self._history:
            self._history.begin(job, models)
            for failure in failures:
                self._fail(failure)
            while True:
                if not self._poll(replace(job, models=(), model_settings=(), submission_id=""), models):
                    time.sleep(POLL_SECONDS)

    def _poll(self, job: Job, models: list[PlannedModel]) -> bool:
        """Run a round if one is due, and return whether one was."""
        try:
            recorded = RecordedShapes(job, self._database, models)
            recorded.pass_on_uses()
        except CinnRayError as error:
            if str(error) != self._last_error:  # An outage is worth one line.
                self._last_error = str(error)
                self._fail(f"{error} The watcher goes on trying.")
            return False
        self._last_error = ""
        due = self._choose(job, recorded)
        if due:
            self._round(replace(job, targets=(due[0].target,)), recorded.only(due), due)
        return bool(due)

    def _choose(self, job: Job, recorded: RecordedShapes) -> list[ModelOnTarget]:
        """Return the models of the next round, which are all on one target.

        One whose last round went wrong comes after the others and alone, so that it cannot spoil theirs.
        """
        now, calls = time.monotonic(), recorded.calls
        self._pauses = {key: pause for key, pause in self._pauses.items() if key in calls or pause.until > now}
        due = [
            key
            for key, _ in calls.most_common()
            if (not job.targets or target_matches(key.target, job.targets)) and self._pause_of(key).until <= now
        ]
        by_target = Counter[str]()
        for key in due:
            if not self._pause_of(key).backoff:
                by_target[key.target] += calls[key]
        if not by_target:
            return due[:1]
        ((busiest, _),) = by_target.most_common(1)
        return [key for key in due if key.target == busiest and not self._pause_of(key).backoff]

    def _pause_of(self, key: ModelOnTarget) -> _Pause:
        return self._pauses.get(key, _Pause(until=0))

    def _round(self, job: Job, recorded: RecordedShapes, due: list[ModelOnTarget]) -> None:
        """Run one job, and decide when each of its models is looked at again."""
        start, has_advanced, has_tuned = time.monotonic(), False, False
        try:
            summary = self._run_round(job, recorded)
        except CinnRayError as error:
            self._fail(str(error))
        except Exception:
            self._fail(with_margin(f"This is a bug in cinn-ray.\n{traceback.format_exc()}"))
        else:
            has_tuned = summary.compiled > 0
            has_advanced = has_tuned and not summary.failed
            self._count(summary)
        now = time.monotonic()
        for key in due:
            if key not in recorded.settled:
                doubled = 0 if has_advanced else 2 * self._pause_of(key).backoff
                backoff = min(max(doubled, MIN_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)
                self._pauses[key] = _Pause(now + backoff, backoff)
            else:
                pause = 0 if has_tuned else min((now - start) / _IDLE_DUTY, MIN_BACKOFF_SECONDS)
                self._pauses[key] = _Pause(now + pause)

    def _count(self, summary: Summary) -> None:
        """Add a round to the watcher's own row, and report it unless it found nothing to do."""
        before, kernels = self._history.progress, summary.compiled + summary.failed
        self._history.progress = replace(
            before,
            done=before.done + kernels,
            total=before.total + kernels,
            failed=before.failed + summary.failed,
            trials=before.trials + summary.trials,
            failures=(*before.failures, *summary.failures)[-_MAX_FAILURES:],
        )
        if kernels or summary.left:
            self._on_summary(summary)

    def _fail(self, message: str) -> None:
        before = self._history.progress
        self._history.progress = replace(before, failures=(*before.failures, message)[-_MAX_FAILURES:])
        self._on_error(message)
