"""What `load` would find for a host, told rather than raised."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from cinn_ray.backends.targets import REVISION
from cinn_ray.lookup import ranked
from cinn_ray.records import StoredKernel
from cinn_ray.runtime.host import Host
from cinn_ray.runtime.plan import Plan, kernel_steps, variants
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database
from cinn_ray.symbolic.buckets import GENERIC, lower_edges

Verdict: TypeAlias = Literal["hit", "miss", "damaged", "unused"]


class Holdings:
    """The rows that `lookup.look_up` would choose for a model, and the damaged ones that it would complain of."""

    def __init__(self, database: Database, stored_plans: Sequence[Plan], new_plan: Plan, host: Host) -> None:
        self.host = host
        self._best: dict[str, dict[str, StoredKernel]] = defaultdict(dict)
        self._damaged: dict[str, list[StoredKernel]] = defaultdict(list)
        hashes = {name for plan in (*stored_plans, new_plan) for name in _hashes(plan)}
        for row in ranked(store.find_kernels(database, hashes, host.stored_names), host):
            if row.is_intact:
                self._best[row.fusion_hash][row.bucket] = row
            else:
                self._damaged[row.fusion_hash].append(row)
        # An older release may have cut the model into other groups, and its plan serves for as long as they are there.
        plan = next((plan for plan in stored_plans if not self._missing(plan)), new_plan)
        self._used = _hashes(plan)
        self.missing = self._missing(plan)
        self.is_damaged = any(self._stops_load(row) for name in self._used for row in self._damaged[name])
        self.has_runner = bool(host.gpu or store.find_runner(database, platform.machine()))

    @property
    def is_complete(self) -> bool:
        return self.has_runner and not self.missing

    def served(self, fusion_hash: str) -> list[StoredKernel]:
        return sorted(self._best[fusion_hash].values(), key=lambda row: lower_edges(row.bucket))

    def verdict(self, fusion_hash: str, is_leaf: bool) -> Verdict:
        """A group needs its generic kernel. A leaf is only ever served from its buckets."""
        if fusion_hash not in self._used:
            return "unused"
        if any(map(self._stops_load, self._damaged[fusion_hash])):
            return "damaged"
        return "hit" if any((bucket == GENERIC) != is_leaf for bucket in self._best[fusion_hash]) else "miss"

    def notes(self, fusion_hash: str) -> list[str]:
        """How the rows that serve a group or leaf fall short of ones made here and now."""
        rows = self.served(fusion_hash)
        counts = Counter(remark for row in rows for remark in self._remarks(row))
        found = [f"{count} of {len(rows)} kernels: {remark}" for remark, count in counts.items()]
        for row in self._damaged[fusion_hash]:
            effect = (
                "load raises" if self._stops_load(row) else "load passes over it" + ", and warns" * (not row.is_dropped)
            )
            place = f"{row.target} on {row.hardware}" if row.hardware else row.target
            found.append(f"the binary of bucket {row.bucket} for {place} has been altered or lost, so {effect}")
        return found

    def _remarks(self, row: StoredKernel) -> Iterator[str]:
        host = self.host
        if row.target != host.stored_names[0]:
            yield f"built for {row.target}, and this machine runs {host.stored_names[0]}"
        if host.gpu and row.hardware not in ("", host.gpu.model):
            yield f"tuned on {row.hardware}" + f", and this machine has {host.gpu.model}" * bool(host.gpu.model)
        threads = row.hardware or (row.timing and f"{row.timing.threads} threads")
        if not host.gpu and threads and threads != f"{host.threads} threads":
            yield f"tuned on {threads}, and served on {host.threads}"
        if row.revision != REVISION:
            yield f"from compiler revision {row.revision}, and this release has {REVISION}"
        if row.status == "untuned" and row.bucket != GENERIC:
            yield "untuned"
        if row.is_pinned:
            yield "pinned"

    def _missing(self, plan: Plan) -> set[str]:
        groups = {step["generic"]["fusion_hash"] for step in kernel_steps(plan)}
        return {name for name in groups if GENERIC not in self._best[name]}

    def _stops_load(self, damaged: StoredKernel) -> bool:
        return not (damaged.is_dropped or damaged.hardware or damaged.bucket in self._best[damaged.fusion_hash])


def _hashes(plan: Plan) -> set[str]:
    return {variant["fusion_hash"] for step in kernel_steps(plan) for variant in variants(step)}
