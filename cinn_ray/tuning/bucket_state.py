"""The search's state for one bucket, and the distance between buckets."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any

from cinn_ray.backends.registry import AnySchedule, Workload
from cinn_ray.formats.buckets import lower_edges
from cinn_ray.formats.records import Trial
from cinn_ray.tuning.builder import Rejected
from cinn_ray.tuning.task import BucketRequest, History

MIN_SPEEDUP = 1.02  # Smaller differences are noise.
# Extents differ in how much they say about the right schedule: R more than S, and of a GEMM's, M the most.
_EXTENT_WEIGHTS = {"S": 1, "R": 2, "B": 1, "M": 3, "N": 2, "K": 1}
_WEIGHT_OF_A_NAMED_SHAPE = 20


@lru_cache(maxsize=4096)
def stored_form(schedule: AnySchedule) -> dict[str, Any]:
    """Return a schedule's fields. All its trials and rows share the one dict, so nothing may change it."""
    return asdict(schedule)


class BucketState:
    """The candidates that one bucket has raced, how they fared, and which is the best so far."""

    def __init__(
        self, request: BucketRequest, workload: Workload, generic: AnySchedule, history: History | None
    ) -> None:
        self.request, self.workload, self.label, self.history = request, workload, request.label, history
        self.spent = history.spent if history else 0  # Earlier jobs gave it so many trials.
        self.wants_trials = history.wants_trials if history else True
        self.incumbent: AnySchedule | None = None  # This is the stored winner, if its times still hold.
        self.earlier: list[AnySchedule] = []  # Earlier jobs tried these here. The fastest is first.
        self.earlier_sources: set[str] = set()
        self._generic = self.default = self.best = generic
        self.raced: set[str] = set()  # The binaries with these hashes have run in a race.
        self.timed: set[str] = set()  # Of those, these were right and not far behind.
        self.failures: dict[str, str] = {}  # Each binary that gave wrong results has its fault here, by its hash.
        self.library: list[AnySchedule] = []  # cuBLASLt's candidates come here once ours have had their rounds.
        self.improvements: list[tuple[AnySchedule, AnySchedule]] = []  # Each is a (from, to) that helped last race.
        self.neighbours: dict[AnySchedule, list[AnySchedule]] = {}  # The search has climbed from these schedules.
        self.trials: list[Trial] = []
        # Its proposals count by this weight. Larger buckets have more time to save, but must not starve the others.
        self.weight = math.log2(workload.elements + 2) ** 2 * (1 + _WEIGHT_OF_A_NAMED_SHAPE * math.sqrt(request.calls))

    def note_race(
        self, lineup: Mapping[str, AnySchedule], results: Mapping[str, float | Rejected], default: str
    ) -> None:
        """Record a race's trials, and update the best schedule. The keys and `default` are hashes of binaries."""
        times = {lineup[name]: result for name, result in results.items() if not isinstance(result, Rejected)}
        for name, result in results.items():
            choices = stored_form(lineup[name])
            if isinstance(result, Rejected):
                self.trials.append(Trial(self.label, choices, result.reason, detail=result.detail))
                if result.reason == "mismatch":
                    self.failures[name] = result.detail
            elif name not in self.raced:
                lost = "" if math.isfinite(result) else "Dropped at the first shape, at over twice the best time."
                self.trials.append(Trial(self.label, choices, "timed", None if lost else result, lost))
        self.raced.update(lineup)
        self.timed.difference_update(lineup)
        self.timed.update(name for name, each in lineup.items() if math.isfinite(times.get(each, math.inf)))
        if isinstance(results.get(default), Rejected):
            self.default = self._generic
        to_beat = times.get(self.best, math.inf) / MIN_SPEEDUP
        better = sorted((schedule for schedule in times if times[schedule] < to_beat), key=times.__getitem__)
        self.improvements = [(self.best, schedule) for schedule in better[1:4]]
        if better:
            self.best = better[0]
        elif self.best not in times:  # It was rejected.
            self.best = self._generic


def nearest_bucket(label: str, others: Iterable[str]) -> str | None:
    """Return the label among `others` whose extents are nearest to this bucket's, on a logarithmic scale."""
    return min(others, key=partial(_distance, label), default=None)


@lru_cache(maxsize=1 << 14)
def _distance(label: str, other: str) -> float:
    names = (part.partition("=")[0] for part in label.split(","))
    edges = zip(names, lower_edges(label), lower_edges(other), strict=True)
    return sum(_EXTENT_WEIGHTS[name] * abs(math.log((mine + 1) / (its + 1))) for name, mine, its in edges)
