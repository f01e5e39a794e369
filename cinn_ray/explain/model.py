"""Explaining a model: its groups, what the database holds for each, and its IR after each pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from cinn_ray.backends.registry import backend_for
from cinn_ray.backends.target import TargetName
from cinn_ray.errors import TrustError, UsageError
from cinn_ray.explain.cache_status import CacheStatus, Verdict
from cinn_ray.explain.miss_message import outdated_message, warming_advice
from cinn_ray.explain.nearest import Nearest, find_nearest
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.plan import SESSION
from cinn_ray.formats.precision import parse_precision
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.source import ModelSource
from cinn_ray.fusion.borders import BorderReport, report_borders
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.printer import format_kernel
from cinn_ray.ir.stmt import Kernel
from cinn_ray.kernel_lookup.lookup import look_up, look_up_stored, split_outdated
from cinn_ray.passes.pipeline import check_optional
from cinn_ray.planning.plan_builder import PlannedGroup
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.planning.specializations import plan_specializations
from cinn_ray.runtime.host import imagine_host
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.serving import find_plans, key_of, plans_of
from cinn_ray.storage.signatures import NO_TRUSTED_KEY, SIGN_IT
from cinn_ray.symbolic.broadcast_tree import MAX_LEAVES


@dataclass(frozen=True)
class PassResult:
    """A kernel's IR after one pass."""

    name: str
    ir: str


@dataclass(frozen=True)
class LeafReport:
    """What is stored for one leaf of a group's broadcast tree, which serves when `condition` holds."""

    fusion_hash: str
    condition: str
    stored: Verdict
    buckets: list[str]
    notes: list[str]


@dataclass(frozen=True)
class GroupReport:
    """All that `explain` says of one distinct group or leaf."""

    fusion_hash: str
    ops: str
    uses: int
    buckets: list[str]  # These are the buckets that have a stored kernel.
    passes: list[PassResult]
    kind: Literal["group", "leaf"]
    stored: Verdict
    nearest: Nearest | None
    notes: list[str]
    borders: list[BorderReport]
    leaves: list[LeafReport]


@dataclass(frozen=True)
class Explanation:
    """All that `explain` says of a model."""

    groups: list[GroupReport]
    target: str
    loads: bool  # It says whether `load(on_miss="error")` succeeds.
    conclusion: list[str]


def explain_model(
    model: ModelSource,
    target: str | None,
    db: Location,
    disabled: Sequence[str],
    shows_passes: bool,
    prefix: str = "",
    bucket: str | None = None,
    threads: int | None = None,
    denied: Sequence[str] = (),
    values: Mapping[str, Any] | None = None,
    precision: object = None,
) -> Explanation:
    """Report on each distinct group and leaf whose hash starts with `prefix`.

    With `shows_passes`, each is also lowered, with the schedule that is stored for `bucket` or else the generic one.
    """
    host = imagine_host(target or "cpu", threads, check_optional(disabled))
    source = open_model(model, True, denied, parse_precision(precision))
    database = Database(db)
    planned, *other_branches = plan_specializations(source, values or {})
    entries = plans_of(database, key_of(planned.key, planned.constants))
    plans, outdated, fault = split_outdated(entries, source.label, source.corrected_ops)
    found = look_up_stored(database, plans, host, may_use_gpu=target is None) or look_up(database, planned.plan, host)
    status, host = CacheStatus(found), found.host

    uses = Counter(
        info
        for group in planned.groups
        for info in dict.fromkeys([group.unsplit.info, *(leaf.described.info for leaf in group.leaves)])
    )
    infos = [info for info in uses if info.hash.startswith(prefix.lower())]
    if prefix and not infos:
        raise UsageError(f"No group of the model has a hash that starts with {prefix}. Leave out --group to list them.")
    # A pass is best seen missing from the very schedule that is served.
    statuses = [status]
    if host.disabled and bucket:
        statuses.insert(0, CacheStatus(look_up(database, planned.plan, replace(host, disabled=()))))
    rows = (row for each in statuses for info in infos for row in each.served(info.hash))
    followed = {
        row.fusion_hash: (TargetName.parse(row.target).target, row.schedule) for row in rows if row.bucket == bucket
    }
    if bucket not in (None, GENERIC):
        infos = [info for info in infos if info.hash in followed]
        if not infos:
            hint = database.hint("db ls")
            raise UsageError(f"{database} has no {host.targets[0]} kernel for bucket {bucket!r}. {hint} lists them.")

    nearest = find_nearest(database, planned, found.missing & {info.hash for info in infos}, host)
    reporter = _Reporter(planned, status)
    reports = []
    for info in infos:
        traced_for, schedule = followed.get(info.hash, (host.targets[0], None))
        passes = _trace(info, traced_for, schedule, host.disabled) if shows_passes else []
        reports.append(reporter.report(info, uses[info], passes, nearest.get(info.hash)))
    loads = found.is_complete and not found.is_broken
    remarks = []
    if host.is_imagined:
        remarks.append(f"This machine cannot run {host.targets[0]}, so this is what load would find on one that can.")
    if any(SESSION not in each.constants for each in other_branches):
        remarks.append("The model branches on its dims. This is its plan for when no condition holds.")
    old = None if plans else look_up_stored(database, outdated, host, may_use_gpu=target is None)
    if old and old.is_complete:
        remarks.append("These are the groups of the model's corrected plan, which is not stored.")
        remarks.append(outdated_message(database, old.host, model, source, fault))
        return Explanation(reports, host.stored_names[0], not old.is_broken, remarks)
    conclusion = [*remarks, *_conclude(database, planned, status)]
    if loads and not entries and _has_untrusted_plan(database, planned):
        loads = False
        conclusion.append(f'With on_miss="error" load raises, since {NO_TRUSTED_KEY} signed its plan. {SIGN_IT}')
    if not loads:
        conclusion.append(warming_advice(database, host, model, source, values or {}))
    return Explanation(reports, host.stored_names[0], loads, conclusion)


class _Reporter:
    """Builds the reports on one model's groups."""

    def __init__(self, planned: PlannedModel, status: CacheStatus) -> None:
        self._status = status
        self._uses: dict[FusionInfo, list[PlannedGroup]] = defaultdict(list)
        for group in planned.groups:
            self._uses[group.unsplit.info].append(group)
        self._producers = {node: group.unsplit.info.hash for group in planned.groups for node in group.unsplit.outputs}
        self._run_in_calls = {step["generic"]["fusion_hash"] for step in planned.plan["steps"]}

    def report(self, info: FusionInfo, uses: int, passes: list[PassResult], nearest: Nearest | None) -> GroupReport:
        status, groups = self._status, self._uses.get(info, [])
        buckets = [row.bucket for row in status.served(info.hash)]
        leaves = dict.fromkeys(
            (leaf.described.info.hash, leaf.condition) for group in groups for leaf in group.leaves if leaf.conditions
        )
        notes = status.notes(info.hash)
        if groups and info.hash not in self._run_in_calls:
            notes.append("it reads only weights, so it runs once, at load")
        elif groups and not any(group.leaves for group in groups):
            notes.append(f"its broadcast tree has over {MAX_LEAVES} leaves, so the generic kernel serves every shape")
        elif buckets == [GENERIC] and not leaves:
            notes.append("no bucket is stored, so the generic kernel serves every shape")
        return GroupReport(
            fusion_hash=info.hash,
            ops=info.summary,
            uses=uses,
            buckets=buckets,
            passes=passes,
            kind="group" if groups else "leaf",
            stored=status.verdict(info.hash, is_leaf=not groups),
            nearest=nearest,
            notes=notes,
            borders=report_borders((border for group in groups for border in group.borders), self._producers),
            leaves=[self._leaf(*leaf) for leaf in leaves],
        )

    def _leaf(self, fusion_hash: str, condition: str) -> LeafReport:
        status = self._status
        buckets = [row.bucket for row in status.served(fusion_hash) if row.bucket != GENERIC]
        verdict = status.verdict(fusion_hash, is_leaf=True)
        return LeafReport(fusion_hash, condition, verdict, buckets, status.notes(fusion_hash))


def _has_untrusted_plan(database: Database, planned: PlannedModel) -> bool:
    return bool(find_plans(database, planned.key, lambda name: planned.constants.get(name, ""), untrusted=True))


def _conclude(database: Database, planned: PlannedModel, status: CacheStatus) -> Iterator[str]:
    """Yield the closing sentences: how many groups hit, and what else would stop a load."""
    hashes, target = {group.unsplit.info.hash for group in planned.groups}, status.host.stored_names[0]
    counts = Counter(status.verdict(name, is_leaf=False) for name in hashes)
    told = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())) or "none"
    yield f"Groups for {target} in {database}: {told}."
    yield from status.found.describe_skipped(database)
    if counts["unused"]:
        yield "load serves a plan that another release stored, with other groups, until the model is warmed again."
    if status.found.is_broken:
        yield "load raises, since a binary that it needs is damaged."
    try:
        status.found.refuse_untrusted(database)
    except TrustError as error:
        yield f"load raises: {error}"
        return
    if not database.exists():
        yield "That database does not exist."
    elif status.found.launcher is None:
        yield "The launcher, which every model for this target needs, is missing or damaged. That is a miss too."


def _trace(info: FusionInfo, target: str, stored: dict[str, Any] | None, disabled: Sequence[str]) -> list[PassResult]:
    """Lower a group with a stored schedule, or else the generic one, and return its IR after each pass."""
    steps = []

    def note(name: str, kernel: Kernel) -> None:
        steps.append(PassResult(name, format_kernel(kernel)))

    backend = backend_for(target, info)
    backend.generate(info, backend.schedule(stored) if stored else backend.generic, disabled, [note])
    return steps
