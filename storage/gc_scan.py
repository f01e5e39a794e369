"""Reading what `db gc` needs to know: each group's age and size, what is superseded, and what is in use."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import sqlalchemy as sa

from cinn_ray.backends.targets import is_gpu_target
from cinn_ray.formats.records import REPORT_SECONDS, Hardware, System
from cinn_ray.formats.trace import part_keys_in
from cinn_ray.formats.versions import DROPPED_ABI
from cinn_ray.storage.connection import Database
from cinn_ray.storage.plans import hashes_in, is_intact, model_columns
from cinn_ray.storage.raw_sql import Reader, has_checks
from cinn_ray.storage.rows import Query, Row, as_dicts, in_utc, is_unused_binary, read_binaries, rows_with
from cinn_ray.storage.schema import binaries, groups, kernels, leases, misses, plans, probes, runners, trials
from cinn_ray.storage.selection import hash_batches, is_for_targets
from cinn_ray.storage.serving import ModelKey

BINARY_BYTES = sa.func.length(binaries.c.code) + sa.func.length(binaries.c.source)

_GROUPS_PER_BATCH = 200
# These estimates count a row's entries in indexes, and a kernel's check.
_GROUP_BYTES, _KERNEL_BYTES, _TRIAL_BYTES = 2000, 900, 350
_NEVER = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class PlanUse:
    """A stored plan as it was last warmed. Once it is warmed again, it compares as a different one."""

    model: ModelKey
    revision: int
    warmed_at: datetime
    name: str = field(compare=False)
    format: int = field(compare=False)
    hashes: set[str] = field(compare=False)
    bytes: int = field(compare=False)
    is_intact: bool = field(compare=False)
    part_keys: list[str] = field(compare=False)  # A trace calls the plans of these graphs.

    @property
    def key(self) -> Row:
        return model_columns(self.model) | {"revision": self.revision}

    def supersedes(self, other: "PlanUse") -> bool:
        """Return whether this newer plan makes the other needless.

        Their formats must agree, since a plan in an earlier format may have groups that only GPUs run.
        """
        is_newer = self.is_intact and self.revision > other.revision
        return is_newer and self.format == other.format and self.hashes >= other.hashes


def protected_plans(stored: Collection[PlanUse], protected: set[str]) -> set[PlanUse]:
    """Return the plans whose graph or any of whose groups is leased, pinned or served, and the traces that call one."""
    own = {plan for plan in stored if plan.model.graph_hash in protected or not protected.isdisjoint(plan.hashes)}
    graphs = {plan.model.graph_hash for plan in own}
    return own | {plan for plan in stored if not graphs.isdisjoint(plan.part_keys)}


@dataclass
class GroupUse:
    """When a group's newest kernel was stored, and how much room the group takes."""

    stored_at: datetime
    bytes: float  # What removing it frees, beyond its superseded rows.
    has_superseded_rows: bool


@dataclass
class Scan:
    """All that pruning decides by."""

    groups: dict[str, GroupUse]
    plans: set[PlanUse]
    models: dict[ModelKey, list[PlanUse]]
    used_at: dict[ModelKey, datetime]  # When each model was last warmed, or had a miss counted.
    protected: set[str]  # The hashes of the graphs and groups that are leased, pinned or served.
    live_bytes: float  # The database's size without superseded rows and unused binaries.


class Scanner:
    """The queries of pruning. Given targets, it sees only their kernels, trials and pins."""

    def __init__(self, database: Database, targets: Collection[str], keeps_served: bool) -> None:
        self._database, self._targets, self._keeps_served = database, targets, keeps_served
        self._plans: dict[tuple[object, ...], PlanUse] = {}

    def scan(self) -> Scan:
        """Read the whole database, in short transactions."""
        probe_bytes = self._database.read(_probe_bytes)
        found, garbage = self._scan_groups(probe_bytes)
        with self._database.reading() as connection:
            stored, protected = self.plans(connection), self.protected(connection)
            code = sa.select(sa.func.coalesce(sa.func.sum(BINARY_BYTES), 0))
            garbage += connection.scalar(code.where(is_unused_binary())) or 0
            estimate = (connection.scalar(code) or 0) + sum(plan.bytes for plan in stored) + sum(probe_bytes.values())
            for table, size in ((groups, _GROUP_BYTES), (kernels, _KERNEL_BYTES), (trials, _TRIAL_BYTES)):
                estimate += size * (connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0)
            owner = misses.c.graph_hash, misses.c.constants_hash
            query = sa.select(*owner, sa.func.max(misses.c.seen_at)).group_by(*owner)
            seen = connection.execute(query).all()
        models: dict[ModelKey, list[PlanUse]] = defaultdict(list)
        used_at = defaultdict(
            lambda: _NEVER, {ModelKey(graph, constants): in_utc(date) for graph, constants, date in seen}
        )
        for plan in stored:
            models[plan.model].append(plan)
            used_at[plan.model] = max(used_at[plan.model], plan.warmed_at)
        # No job warms a trace and no server counts its shapes, so it is in use for as long as one of its parts is.
        by_graph = {model.graph_hash: used_at[model] for model in sorted(models, key=used_at.__getitem__)}
        for plan in stored:
            used_at[plan.model] = max([used_at[plan.model], *(by_graph.get(key, _NEVER) for key in plan.part_keys)])
        # A server keeps freed space for reuse, and an application's tables are not ours, so there only our rows count.
        size = self._database.size() if self._database.is_own_file else estimate
        return Scan(found, stored, models, used_at, protected, size - garbage)

    def _scan_groups(self, probe_bytes: Mapping[str, int]) -> tuple[dict[str, GroupUse], int]:
        """Return the age and size of each group, and the bytes of all superseded rows."""
        found, garbage = {}, 0
        for some in hash_batches(self._database, groups, rows=_GROUPS_PER_BATCH):
            rows = defaultdict(list)
            with self._database.reading() as connection:
                tried = Counter(row["fusion_hash"] for row in self.trials(connection, some))
                for row in self.kernels(connection, some):
                    rows[row["fusion_hash"]].append(row)
            for name in some:
                kept = [row for row in rows[name] if not row["is_superseded"]]
                garbage += _bytes_of(rows[name]) - _bytes_of(kept)
                size = _bytes_of(kept) + _TRIAL_BYTES * tried[name]
                if not self._targets:  # Otherwise the record and the probe stay, for other targets' kernels.
                    size += _GROUP_BYTES + probe_bytes.get(name, 0)
                stored_at = max((in_utc(row["created_at"]) for row in rows[name]), default=_NEVER)
                found[name] = GroupUse(stored_at, size, has_superseded_rows=len(kept) < len(rows[name]))
        return found, garbage

    def plans(self, connection: sa.Connection) -> set[PlanUse]:
        """Return every stored plan. The text of each is read only the first time."""
        found = set()
        for identity in connection.execute(
            sa.select(plans.c.graph_hash, plans.c.constants_hash, plans.c.revision, plans.c.created_at)
        ).all():
            if identity not in self._plans:
                graph, constants, revision, date = identity
                query = sa.select(plans.c.model, plans.c.format, plans.c.plan, plans.c.checksum)
                query = query.filter_by(graph_hash=graph, constants_hash=constants, revision=revision)
                (row,) = as_dicts(connection.execute(query))
                self._plans[identity] = PlanUse(
                    model=ModelKey(graph, constants),
                    revision=revision,
                    warmed_at=in_utc(date),
                    name=row["model"],
                    format=row["format"],
                    hashes=hashes_in(str(row["plan"])),
                    bytes=len(row["plan"]),
                    is_intact=is_intact(row),
                    part_keys=part_keys_in(str(row["plan"])),
                )
            found.add(self._plans[identity])
        return found

    def protected(self, connection: sa.Connection, among: Collection[str] | None = None) -> set[str]:
        """Return the hashes of the graphs that servers have loaded, and of the leased graphs and groups.

        Those of the groups with a pin come too: all, or those `among` some.
        """
        pinned = self._for_targets(sa.select(kernels.c.fusion_hash).distinct(), kernels)
        pinned = pinned if among is None else pinned.where(kernels.c.fusion_hash.in_(among))
        leased = sa.select(leases.c.fusion_hash).where(leases.c.expires_at > self._database.now)
        reports = sa.select(misses.c.graph_hash, misses.c.seen_at, self._database.now).filter_by(dims="{}")
        loaded = (
            graph
            for graph, seen_at, now in connection.execute(self._for_targets(reports, misses)).all()
            if self._keeps_served and now - in_utc(seen_at).timestamp() < 2 * REPORT_SECONDS
        )
        return {*connection.scalars(pinned.where(kernels.c.pinned)), *connection.scalars(leased), *loaded}

    def kernels(self, connection: sa.Connection, hashes: Collection[str]) -> list[Row]:
        """Return these groups' kernel rows, each with its `bytes` and whether an intact row supersedes it."""
        names = ("abi", "status", "trial_budget", "pinned", "binary_hash", "created_at")
        columns = *kernels.primary_key, *(kernels.c[name] for name in names)
        query = sa.select(*columns, sa.func.coalesce(BINARY_BYTES, 0).label("bytes")).outerjoin(binaries)
        rows = rows_with(connection, self._for_targets(query, kernels), kernels.c.fusion_hash, hashes)
        cells = defaultdict(list)
        for row in rows:
            cells[row["fusion_hash"], row["target"], row["bucket"]].append(row)
        successors = [
            [
                new["binary_hash"]
                for new in cells[old["fusion_hash"], old["target"], old["bucket"]]
                if _supersedes(new, old)
            ]
            for old in rows
        ]
        intact = read_binaries(connection, {name for names in successors for name in names}).keys()
        return [
            row | {"is_superseded": not intact.isdisjoint(each)} for row, each in zip(rows, successors, strict=True)
        ]

    def trials(self, connection: sa.Connection, hashes: Collection[str]) -> list[Row]:
        query = sa.select(trials.c.id, trials.c.fusion_hash, trials.c.target, trials.c.revision)
        return rows_with(connection, self._for_targets(query, trials), trials.c.fusion_hash, hashes)

    def _for_targets(self, query: Query, table: sa.Table) -> Query:
        return query.where(is_for_targets(table.c.target, self._targets)) if self._targets else query


def _probe_bytes(connection: sa.Connection) -> dict[str, int]:
    if not has_checks(Reader.on(connection)):
        return {}
    query = sa.select(probes.c.fusion_hash, sa.func.length(probes.c.cases).label("bytes"))
    return {row.fusion_hash: row.bytes for row in connection.execute(query)}


def is_superseded_launcher() -> sa.ColumnElement[bool]:
    """Return the condition that a later revision has stored a launcher for the same machine, OS and ABI."""
    newer = runners.alias()
    same = (newer.c[name] == runners.c[name] for name in ("machine", "system", "abi"))
    return sa.exists().where(*same, newer.c.revision > runners.c.revision)


def _supersedes(new: Row, old: Row) -> bool:
    """Return whether one row of a bucket makes another needless.

    An older winner stays until its own hardware has tuned the bucket again, since that search starts from it.
    One that names no processor yields to any. No row yields to one that may need more instructions than its job had.
    """
    if new["revision"] <= old["revision"]:
        return False
    system, old_system = System.parse(new["system"]), System.parse(old["system"])
    made_on, old_made_on = Hardware.parse(system.hardware), Hardware.parse(old_system.hardware)
    if not (old_made_on.model or is_gpu_target(old["target"])):
        made_on = made_on._replace(model="")
    is_same = system.os == old_system.os and made_on == old_made_on
    was_tuned_again = is_same and new["status"] != "untuned" and new["trial_budget"]
    return bool(
        new["abi"] != DROPPED_ABI
        and old["abi"] in (new["abi"], DROPPED_ABI)
        and not old["pinned"]
        and made_on.features <= old_made_on.features
        and (was_tuned_again or old["status"] == "untuned")
    )


def _bytes_of(rows: Sequence[Row]) -> int:
    """Estimate the room that kernel rows take. A binary that several share counts once."""
    return int(sum({row["binary_hash"]: row["bytes"] for row in rows}.values())) + _KERNEL_BYTES * len(rows)
