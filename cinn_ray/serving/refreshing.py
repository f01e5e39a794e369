"""`model.refresh()`, which hands a serving model the kernels that were stored since it was loaded."""

import threading
from contextlib import closing
from dataclasses import dataclass, field, replace
from operator import attrgetter

from cinn_ray.formats.plan import Plan, fusion_hashes
from cinn_ray.formats.records import StoredKernel
from cinn_ray.kernel_lookup.lookup import LookupResult, look_up
from cinn_ray.kernel_lookup.probing import Prober
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.executor import AnyExecutor, Executors
from cinn_ray.runtime.host import Host
from cinn_ray.runtime.model import Stats, tuned_elsewhere
from cinn_ray.runtime.packing import PackedWeights
from cinn_ray.runtime.repacking import Repacked
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import digest_of_kernels
from cinn_ray.util.forking import delaying_fork

_IDENTITY = attrgetter("binary.code", "status", "hardware", "timing")


@dataclass(eq=False)
class _ServedPlan:
    """One of a model's plans, with the executors that run it or its subplans."""

    stored: Plan
    hashes: set[str]
    host: Host
    launcher: bytes | None
    kernels: KernelTable
    executors: Executors = field(default_factory=Executors)
    digest: str = ""  # This sums up its rows as they were at the last refresh.

    def alive(self) -> list[AnyExecutor]:
        # Unlike iterating, this is safe while another thread copies an executor.
        return [executor for reference in self.executors.valuerefs() if (executor := reference())]


class Refresher:
    """Refreshes all the plans of one loaded model. It keeps none of their executors alive."""

    def __init__(self, database: Database, may_compile: bool, packed: PackedWeights, stats: Stats) -> None:
        self._database = database.without_retries()  # The caller will ask again, and forks wait for a refresh.
        self._prober, self._packed, self._stats = Prober(may_compile), packed, stats
        self._plans: list[_ServedPlan] = []
        self.lock = threading.Lock()  # The loader holds this too, since both use the connection and packed weights.

    def track(self, found: LookupResult) -> Executors:
        """Note a plan that is being loaded, under the lock. Return the collection that its executors must join."""
        plan = _ServedPlan(found.stored, fusion_hashes(found.plan), found.host, found.launcher, found.kernels)
        self._plans = [*(each for each in self._plans if each.executors), plan]
        return plan.executors

    def __call__(self) -> int:
        """Return how many buckets got another kernel. After an error each plan serves on, with old or new kernels."""
        with delaying_fork(), self.lock, closing(self._database):
            self._plans = [plan for plan in self._plans if plan.executors]
            before, repacked, taken = self._constants(), Repacked(), set[tuple[str, str]]()
            try:
                for plan in self._plans:
                    taken |= self._refresh(plan, repacked)
            finally:
                self._stats.refreshed_kernels += len(taken)
                unused = before.keys() - self._constants().keys()
                for key in [key for key, held in self._packed.items() if id(held) in unused]:
                    del self._packed[key]
            return len(taken)

    def _refresh(self, plan: _ServedPlan, repacked: Repacked) -> set[tuple[str, str]]:
        """Give a plan's executors the best stored kernels, and return the buckets that changed."""
        kernels, changed = plan.kernels, {}
        digest = digest_of_kernels(self._database, plan.hashes, plan.host.stored_names)
        if digest != plan.digest:
            found = look_up(self._database, plan.stored, plan.host, self._prober, plan.launcher)
            self._prober.save(self._database)
            # The model has all that it needs, so an unsigned generic kernel must not keep it from the signed ones.
            replace(found, missing=set(), launcher=plan.launcher).report_faults(self._database)
            changed = {cell: row for cell, row in found.kernels.items() if not _is_same(row, kernels.get(cell))}
        if changed:
            kernels = {**kernels, **changed}  # A bucket whose rows are gone keeps the kernel that it has.
        for executor in plan.alive():
            executor.take_kernels(kernels, repacked)
            self._stats.tuned_on = tuned_elsewhere(changed, executor.hardware, self._stats)
        plan.kernels, plan.digest = kernels, digest
        return set(changed)

    def _constants(self) -> dict[int, object]:
        """Return all constants that the executors hold, by their `id`."""
        return {id(held): held for plan in self._plans for each in plan.alive() for held in each.constants.values()}


def _is_same(row: StoredKernel, served: StoredKernel | None) -> bool:
    """Return whether two rows have the same code, and were tuned alike. One that `load` compiled has its source too."""
    return served is not None and _IDENTITY(row) == _IDENTITY(served)
