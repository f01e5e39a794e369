"""What a job has to build: its demands, less what the database holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from cinn_ray.backends.targets import REVISION, stored_name
from cinn_ray.job import Job
from cinn_ray.planning.demand import Demand
from cinn_ray.records import KernelRecord
from cinn_ray.scheduler.placement import Placement
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database
from cinn_ray.symbolic.buckets import GENERIC
from cinn_ray.tuning.task import TaskResult

_WORKS_PER_READ = 100


@dataclass(eq=False)
class Work:
    """One demand on one placement. It keeps counts and no binaries, so that a job's memory stays flat."""

    demand: Demand
    placement: Placement
    absent: set[str] = field(default_factory=set)  # Labels with no row.
    untried: set[str] = field(default_factory=set)  # Labels that this job could tune, and that none has.
    made: set[str] = field(default_factory=set)
    gains: dict[str, float] = field(default_factory=dict)
    rejections: Counter[str] = field(default_factory=Counter)
    inherited: int = 0
    trials: int = 0
    failure: str = ""

    @property
    def missing(self) -> set[str]:
        return self.absent | self.untried

    @property
    def compiled(self) -> set[str]:
        """A default whose tuning failed counts as failed."""
        return self.made - self.missing if self.failure else self.made

    def note(self, result: TaskResult) -> None:
        for kernel in result.kernels:
            self.note_row(kernel)
            self.made.add(kernel.bucket)
        self.rejections.update(trial.outcome for trial in result.trials if trial.outcome != "timed")
        self.inherited += sum(kernel.status == "inherited" for kernel in result.kernels)
        self.trials += result.candidates_tried
        self.failure = result.failure

    def note_row(self, row: KernelRecord) -> None:
        self.absent.discard(row.bucket)
        if row.status != "untuned" or row.trial_budget:
            self.untried.discard(row.bucket)
        if row.timing and row.bucket in self.demand.buckets:
            self.gains[row.bucket] = row.timing.default_time_us / row.timing.time_us


@dataclass
class Stored:
    """A work's rows by bucket."""

    current: dict[str, KernelRecord] = field(default_factory=dict)
    outdated: dict[str, KernelRecord] = field(default_factory=dict)  # Of older revisions.


def find_work(demands: Sequence[Demand], placements: Sequence[Placement], job: Job, database: Database) -> list[Work]:
    works = [
        Work(demand, placement, set(demand.labels), set(demand.buckets) if job.trials and placement.place else set())
        for placement in placements
        for demand in demands
    ]
    for start in range(0, len(works), _WORKS_PER_READ):
        catch_up(works[start : start + _WORKS_PER_READ], job, database)
    return works


def catch_up(works: Sequence[Work], job: Job, database: Database) -> dict[Work, Stored]:
    """Strike from the works what the database holds by now."""
    found = {work: Stored() for work in works}
    targets = {stored_name(work.placement.target, job.disabled) for work in works}
    rows = defaultdict(list)
    for row in store.find_kernels(database, {work.demand.info.hash for work in works}, targets) if job.cache else ():
        rows[row.fusion_hash, row.target].append(row)
    for work, stored in found.items():
        hardware, may_tune = work.placement.hardware, job.trials and work.placement.place
        own = rows[work.demand.info.hash, stored_name(work.placement.target, job.disabled)]
        for row in sorted(own, key=lambda row: (row.revision, row.hardware == hardware, row.status != "untuned")):
            # What was tuned on other hardware is enough only for a job that could not do better.
            is_neutral = row.bucket == GENERIC or (not row.hardware and row.status == "untuned")
            if row.is_intact and (not may_tune or is_neutral or row.hardware == hardware):
                (stored.current if row.revision == REVISION else stored.outdated)[row.bucket] = row
        for record in stored.current.values():
            work.note_row(record)
    return found
