"""Finding the stored group that is nearest to one that missed, and how the two differ."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from cinn_ray.backends.cpu.libc import why_unloadable
from cinn_ray.backends.cpu.target import SYSTEM
from cinn_ray.backends.target import TargetName
from cinn_ray.explain.record_diff import Difference, differences, features, op_orders
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.fusion_record import FORMAT
from cinn_ray.formats.versions import DROPPED_ABI, KERNEL_ABIS
from cinn_ray.frontends.hub.names import stored_name
from cinn_ray.fusion.info import Described, FusionInfo
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.runtime.host import Host
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import find_kernels, read_records
from cinn_ray.storage.similar_groups import Platform, find_platforms, groups_by_summary, groups_of_related_models

_MAX_FINALISTS = 12
_MAX_ORDERS = 8
_MAX_DIFFERENCES_SHOWN = 4


@dataclass(frozen=True)
class Nearest:
    """The stored group that is most like a missing one. It may be the same group, built for something else."""

    fusion_hash: str
    ops: str
    differences: list[str]


class _StoredGroup(NamedTuple):
    """A stored group whose record has been read and parsed."""

    info: FusionInfo
    summary: str
    features: Counter[object]


def describe_miss(fusion_hash: str, nearest: Nearest | None) -> str:
    """Return the clause of a message that names the nearest entry and its first few differences."""
    if nearest is None:
        return "no other group is stored"
    shown, rest = nearest.differences[:_MAX_DIFFERENCES_SHOWN], nearest.differences[_MAX_DIFFERENCES_SHOWN:]
    entry = "the same group" if nearest.fusion_hash == fusion_hash else nearest.fusion_hash[:12]
    if rest:
        shown.append(f"and {len(rest)} more")
    return f"the nearest entry is {entry}: {'; '.join(shown)}"


def find_nearest(database: Database, model: PlannedModel, hashes: Collection[str], host: Host) -> dict[str, Nearest]:
    """Return the nearest stored entry for each of the model's groups that has one of these hashes.

    The same group for another target beats any other group.
    """
    if not hashes or not database.exists():
        return {}
    wanted = {group.unsplit.info.hash: group.unsplit for group in reversed(model.groups)}
    search = _Search(database, host, groups_of_related_models(database, stored_name(model.label), model.key))
    platforms, found = find_platforms(database, hashes), {}
    for name in hashes:
        if name in platforms:
            reasons = _platform_differences(platforms[name], host) or [_binary_difference(database, name, host)]
            found[name] = Nearest(name, wanted[name].info.summary, list(map(str, reasons)))
        elif other := search.nearest_to(wanted[name]):
            found[name] = other
    return found


class _Search:
    """A search among stored groups, which reads and parses each record only once."""

    def __init__(self, database: Database, host: Host, related: set[str]) -> None:
        self._database, self._host, self._related = database, host, related
        self._requested: set[str] = set()
        self._known: dict[str, _StoredGroup] = {}

    def nearest_to(self, group: Described) -> Nearest | None:
        """Shortlist stored groups by their features, and return the one that differs from this in the fewest fields."""
        candidates = self._related | groups_by_summary(self._database, _summary_prefixes(group.info))
        self._read_groups(candidates - self._requested)
        own, dim_names = features(group.info), [str(dim) for dim in group.dims]

        def rough_distance(name: str) -> tuple[int, bool, str]:
            other = self._known[name].features
            return (own - other).total() + (other - own).total(), name not in self._related, name

        finalists = sorted(candidates & self._known.keys(), key=rough_distance)[:_MAX_FINALISTS]
        platforms = find_platforms(self._database, finalists)
        found = {
            name: differences(group.info, self._known[name].info, dim_names)
            + _platform_differences(platforms[name], self._host)
            for name in finalists
            if name in platforms
        }
        best = min(found, key=lambda name: sum(each.weight for each in found[name]), default=None)
        return None if best is None else Nearest(best, self._known[best].summary, list(map(str, found[best])))

    def _read_groups(self, hashes: set[str]) -> None:
        self._requested |= hashes
        for name, (record, summary) in read_records(self._database, hashes).items():
            if f'"format":{FORMAT},' in record:
                # A record with an op or a type from a later release cannot be compared.
                with suppress(KeyError, ValueError):
                    info = FusionInfo(record)
                    self._known[name] = _StoredGroup(info, summary, features(info))


def _summary_prefixes(info: FusionInfo) -> list[str]:
    """Return the prefixes to look for among stored summaries, from the closest match to the loosest.

    First come the same ops with the same result, with its type, and with any; then ever fewer of the first ops.
    """
    result, orders = info.summary.partition(" -> ")[2], op_orders(info)[:_MAX_ORDERS]
    same_ops = [f"{order} -> {end}" for order in orders for end in (result, result.partition("[")[0] + "[", "")]
    ops = orders[0].split()
    counts = dict.fromkeys((len(ops), len(ops) - 1, len(ops) // 2, 0))
    return same_ops + ["".join(f"{op} " for op in ops[:count]) for count in counts]


def _binary_difference(database: Database, fusion_hash: str, host: Host) -> Difference:
    """Return what is wrong with a group's stored binary, where its target, OS and ABI all fit."""
    rows = find_kernels(database, [fusion_hash], host.stored_names)
    if any(row.is_untrusted for row in rows if row.bucket == GENERIC):
        return Difference("binary", "one that a trusted key signed", "one that none did")
    if any(why_unloadable(row.binary.code) for row in rows if row.bucket == GENERIC):
        return Difference("binary", "one that this machine's C library can load", "one that it cannot")
    if not host.is_gpu and any(host.why_not(row.binary.code) for row in rows if row.bucket == GENERIC):
        return Difference("binary", "one whose instructions this machine can run", "one with others")
    if host.gpu and any(row.is_intact and row.bucket == GENERIC for row in rows):
        return Difference("binary", f"one that {host.gpu.model} and its driver can run", "one that they cannot")
    return Difference("binary", "intact", "damaged")


def _platform_differences(platforms: Collection[Platform], host: Host) -> list[Difference]:
    """Return what keeps the host from the platform that suits it best. Other targets that are as near are named too."""

    def passes(names: Sequence[str]) -> str:
        return ", ".join(names) or "none"

    def compare(platform: Platform) -> dict[str, tuple[str, str]]:
        target, disabled = TargetName.parse(platform.target)
        abis = " or ".join(map(str, KERNEL_ABIS))
        fields = {
            "target": (target if target in host.targets else host.targets[0], target),
            "disabled passes": (passes(host.disabled), passes(disabled)),
            "OS": (SYSTEM, platform.os),
            "kernel ABI": (abis, abis if platform.abi in (*KERNEL_ABIS, DROPPED_ABI) else str(platform.abi)),
            "kernel": ("generic", "generic" if platform.is_generic else "only for some buckets"),
        }
        return {name: pair for name, pair in fields.items() if pair[0] != pair[1]}

    options = [compare(platform) for platform in sorted(platforms)]
    best = min(options, key=len)
    if "target" in best:
        alike = [
            each["target"][1] for each in options if "target" in each and each | {"target": best["target"]} == best
        ]
        best["target"] = host.targets[0], " and ".join(dict.fromkeys(alike))
    return [Difference(name, *pair) for name, pair in best.items()]
