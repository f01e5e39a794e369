"""Describing what `load` would find for each group on a host, without raising or warning as it would."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, TypeAlias

from cinn_ray.formats.buckets import GENERIC, lower_edges
from cinn_ray.formats.plan import fusion_hashes
from cinn_ray.formats.records import StoredKernel
from cinn_ray.formats.versions import REVISION
from cinn_ray.kernel_lookup.lookup import LookupResult
from cinn_ray.runtime.host import describe_tuning
from cinn_ray.storage.signatures import NO_TRUSTED_KEY
from cinn_ray.util.units import counted

Verdict: TypeAlias = Literal["hit", "miss", "damaged", "unused"]


class CacheStatus:
    """The result of a lookup, arranged by group."""

    def __init__(self, found: LookupResult) -> None:
        self.found, self.host, self._used = found, found.host, fusion_hashes(found.plan)
        self._best: dict[str, dict[str, StoredKernel]] = defaultdict(dict)
        self._damaged: dict[str, list[StoredKernel]] = defaultdict(list)
        for row in found.kernels.values():
            self._best[row.fusion_hash][row.bucket] = row
        for row in found.damaged:
            self._damaged[row.fusion_hash].append(row)

    def served(self, fusion_hash: str) -> list[StoredKernel]:
        """Return the rows that would serve a group or leaf, the smallest bucket first."""
        return sorted(self._best[fusion_hash].values(), key=lambda row: lower_edges(row.bucket))

    def verdict(self, fusion_hash: str, is_leaf: bool) -> Verdict:
        """Return whether a group or leaf is served. A group needs its generic kernel, and a leaf any other bucket."""
        if fusion_hash not in self._used:
            return "unused"
        if any(map(self.found.is_fatal, self._damaged[fusion_hash])):
            return "damaged"
        buckets = self._best[fusion_hash].keys()
        is_served = bool(buckets - {GENERIC}) if is_leaf else GENERIC in buckets
        return "hit" if is_served else "miss"

    def notes(self, fusion_hash: str) -> list[str]:
        """Return how the rows that serve a group or leaf fall short of ones made here and now."""
        rows = self.served(fusion_hash)
        counts = Counter(remark for row in rows for remark in self._remarks(row))
        found = [f"{count} of {len(rows)} kernels: {remark}" for remark, count in counts.items()]
        skipped = Counter(reason for row, reason in self.found.skipped if row.fusion_hash == fusion_hash)
        found += (f"load passes over {counted(count, 'kernel')}. {reason}" for reason, count in skipped.items())
        for row in self._damaged[fusion_hash]:
            if row.is_untrusted:
                found.append(f"{NO_TRUSTED_KEY} signed the kernel of bucket {row.bucket} for {row.place}")
                continue
            if self.found.is_fatal(row):
                effect = "load raises"
            else:
                effect = "load passes over it" if row.is_dropped else "load passes over it, and warns"
            found.append(f"the binary of bucket {row.bucket} for {row.place} has been altered or lost, so {effect}")
        return found

    def _remarks(self, row: StoredKernel) -> Iterator[str]:
        """Yield each way in which a row differs from one that this release would tune for this host."""
        host = self.host
        if row.target != host.stored_names[0]:
            yield f"built for {row.target}, and this machine runs {host.stored_names[0]}"
        model = host.gpu.model if host.gpu else None
        if host.is_gpu and row.hardware not in ("", model):
            yield f"tuned on {row.hardware}, and this machine has {model}" if model else f"tuned on {row.hardware}"
        if not host.is_gpu and (tuned_on := describe_tuning(row)) not in ("", host.hardware):
            yield f"tuned on {tuned_on}, and served on {host.threads}"
        if row.revision != REVISION:
            yield f"from compiler revision {row.revision}, and this release has {REVISION}"
        if row.status == "untuned" and row.bucket != GENERIC:
            yield "untuned"
        if row.probe:
            yield "never run, so load checks it first"
        if row.is_pinned:
            yield "pinned"
