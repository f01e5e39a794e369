"""Removing what is superseded, old or in excess, for `db gc`. It is safe beside readers and running jobs.

A scan decides what goes. Models go first, and then groups, a few in each transaction. Each of those looks again at what
is leased, pinned or needed, since a job may have started in between.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from cinn_ray.errors import DatabaseError, PruningError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.precision import name_with_precision
from cinn_ray.formats.records import is_module_name, shown_name
from cinn_ray.formats.versions import KNOWN_VERSIONS
from cinn_ray.storage.access import require_rights_to_prune
from cinn_ray.storage.checks import sweep_checks
from cinn_ray.storage.connection import Database
from cinn_ray.storage.gc_scan import BINARY_BYTES, PlanUse, Scanner, is_superseded_launcher, protected_plans
from cinn_ray.storage.leases import IMPORTING
from cinn_ray.storage.plans import delete_model
from cinn_ray.storage.raw_sql import batches
from cinn_ray.storage.rows import Row, as_dicts, delete_rows, rows_with
from cinn_ray.storage.schema import binaries, groups, kernels, plans, runners, signatures, trials
from cinn_ray.storage.selection import ago, hash_batches
from cinn_ray.storage.serving import ModelKey
from cinn_ray.storage.signing import stale_signatures
from cinn_ray.util.units import counted

_ROWS_PER_BATCH = 200


@dataclass
class Pruned:
    """What `db gc` removed, or in a dry run would remove."""

    models: list[str] = field(default_factory=list)
    kernels: int = 0
    trials: int = 0
    binaries: int = 0
    bytes: int = 0  # This is the size of the binaries and their sources.
    is_over_size: bool = False  # What is left is pinned, in use by a job or a server, or for other targets.
    met_an_import: bool = False  # While one runs, only what is superseded goes.


@dataclass
class _Removed:
    """What one transaction removes. It counts only once that has committed."""

    models: list[str] = field(default_factory=list)
    rows: Counter[sa.Table] = field(default_factory=Counter)
    bytes: int = 0
    released: Counter[str] = field(default_factory=Counter)  # It counts the references to each binary.

    def __bool__(self) -> bool:
        return self.rows.total() > 0


def prune(
    database: Database,
    older_than: float | None = None,
    max_bytes: int | None = None,
    targets: Collection[str] = (),
    dry_run: bool = False,
) -> Pruned:
    """Remove what is superseded, what is older than `older_than` seconds, and the oldest beyond `max_bytes`.

    With targets, only their kernels go: all of them, unless an age or a size says which.
    """
    database.require()
    # A size of 0, or a target alone, asks for everything to go, whoever uses it.
    keeps_served = max_bytes != 0 and not (targets and older_than is None and max_bytes is None)
    pruner = _Pruner(database, targets, dry_run, keeps_served)
    cutoff = None if older_than is None else ago(database, older_than)
    pruned = pruner.pruned
    try:
        while True:  # Sizes are estimates, so a size limit can take several rounds.
            has_removed = pruner.run(cutoff, max_bytes)
            if not dry_run:
                database.compact(always=has_removed)  # An earlier run may have had no room for it.
            if dry_run or not has_removed or max_bytes is None:
                return pruned
    except (DatabaseError, KeyboardInterrupt) as error:
        if dry_run or not (pruned.models or pruned.kernels or pruned.trials or pruned.binaries):
            raise
        models = f" ({'; '.join(pruned.models)})" if pruned.models else ""
        done = f"{counted(len(pruned.models), 'model')}{models} and {counted(pruned.kernels, 'kernel')}"
        if isinstance(error, KeyboardInterrupt):
            warn(f"Before it was interrupted, gc had removed {done}.", stacklevel=3)
            raise
        raise PruningError(f"gc removed {done}, and then stopped. {error}", asdict(pruned)) from error


class _Pruner:
    """The state of one `db gc`."""

    def __init__(self, database: Database, targets: Collection[str], dry_run: bool, keeps_served: bool) -> None:
        self._database, self._has_targets, self._dry_run = database, bool(targets), dry_run
        self._scanner = Scanner(database, targets, keeps_served)
        self._doomed_plans: set[PlanUse] = set()
        self._released: Counter[str] = Counter()  # In a dry run, the references to each binary that would be gone.
        self._deletions = 0
        self._writes = False  # Whether the transaction at hand deletes, or only counts.
        self.pruned = Pruned()

    def run(self, cutoff: datetime | None, max_bytes: int | None) -> bool:
        """Do one round of choosing and deleting, and return whether anything went."""
        self._deletions = 0
        unwanted, with_superseded = self._choose(cutoff, max_bytes)
        if not self._has_targets:
            self._commit(self._sweep_models)
        for some in batches(unwanted | with_superseded, _ROWS_PER_BATCH):
            self._commit(partial(self._sweep_groups, hashes=some, unwanted=unwanted.intersection(some)))
        for some in hash_batches(self._database, binaries):
            if unused := self._database.read(partial(self._unused, hashes=some)):
                self._commit(partial(self._sweep_binaries, hashes=[row["hash"] for row in unused]))
        if self._database.version() != KNOWN_VERSIONS[0]:
            for some in hash_batches(self._database, signatures):
                self._commit(partial(self._sweep_signatures, owners=some))
        return bool(self._deletions)

    def _commit(self, sweep: Callable[[sa.Connection], _Removed]) -> None:
        """Run a sweep that only counts, and then, if it found anything, again to delete.

        A needless write would upgrade the schema, which older servers cannot read.
        """
        self._writes = False
        removed, pruned = self._database.read(sweep), self.pruned
        if self._dry_run:
            self._released += removed.released
        elif removed:
            if not self._deletions:
                require_rights_to_prune(self._database)
            self._writes = True
            removed = self._database.remove(sweep)
        pruned.models += removed.models
        pruned.kernels += removed.rows[kernels]
        pruned.trials += removed.rows[trials]
        pruned.binaries += removed.rows[binaries]
        pruned.bytes += removed.bytes
        self._deletions += removed.rows.total()

    def _choose(self, cutoff: datetime | None, max_bytes: int | None) -> tuple[set[str], set[str]]:
        """Mark the plans that go. Return the groups that go, and those that only lose superseded rows."""
        scan = self._database.retry(self._scanner.scan)
        takes_all = self._has_targets and cutoff is None and max_bytes is None
        excess = -math.inf if max_bytes is None else scan.live_bytes - max_bytes
        self._doomed_plans = {
            plan for plan in scan.plans if any(other.supersedes(plan) for other in scan.models[plan.model])
        }
        users = Counter(name for plan in scan.plans - self._doomed_plans for name in plan.hashes)
        unwanted: set[str] = set()

        def is_due(used_at: datetime) -> bool:
            return takes_all or excess > 0 or (cutoff is not None and used_at < cutoff)

        def drop_unneeded(names: Iterable[str]) -> None:
            """Mark those of these groups that no kept plan uses and that are due, the oldest first."""
            nonlocal excess
            unneeded = {name for name in names if not users[name]} & scan.groups.keys() - scan.protected - unwanted
            for name in sorted(unneeded, key=lambda name: (scan.groups[name].stored_at, name)):
                if is_due(scan.groups[name].stored_at):
                    unwanted.add(name)
                    excess -= scan.groups[name].bytes

        drop_unneeded(scan.groups)
        in_use, traces = protected_plans(scan.plans, scan.protected), {it.model for it in scan.plans if it.part_keys}
        # A trace is as old as its newest part, and must not go before that does.
        for model in sorted(scan.models, key=lambda model: (scan.used_at[model], model in traces, model)):
            own = set(scan.models[model]) - self._doomed_plans
            if is_due(scan.used_at[model]) and in_use.isdisjoint(own):
                self._doomed_plans |= own
                users.subtract(name for plan in own for name in plan.hashes)
                if not self._has_targets:
                    excess -= sum(plan.bytes for plan in own)
                drop_unneeded([name for plan in own for name in plan.hashes])
        self.pruned.is_over_size = excess > 0
        return unwanted, {name for name, group in scan.groups.items() if group.has_superseded_rows}

    def _split_plans(self, connection: sa.Connection, protected: set[str]) -> tuple[set[PlanUse], set[PlanUse]]:
        """Return the plans that stay and those that go. One that was warmed again after the scan stays."""
        stored = self._scanner.plans(connection)
        self.pruned.met_an_import |= IMPORTING in protected
        kept = stored if IMPORTING in protected else (stored - self._doomed_plans) | protected_plans(stored, protected)
        return kept, stored - kept

    def _sweep_models(self, connection: sa.Connection) -> _Removed:
        """Delete the marked plans, the models that are left without any, and superseded launchers."""
        removed = _Removed()
        kept, doomed = self._split_plans(connection, self._scanner.protected(connection))
        self._delete(connection, plans, [plan.key for plan in doomed], removed)
        names: dict[ModelKey, str] = {plan.model: plan.name for plan in doomed}
        for model in sorted(names.keys() - {plan.model for plan in kept}, key=names.__getitem__):
            name = name_with_precision(shown_name(names[model]), model.graph_hash)
            if not (is_module_name(names[model]) and name in removed.models):
                removed.models.append(name)
            if self._writes:
                delete_model(connection, model)
        superseded = as_dicts(connection.execute(sa.select(runners).where(is_superseded_launcher())))
        self._delete(connection, runners, superseded, removed)
        return removed

    def _sweep_groups(self, connection: sa.Connection, hashes: list[str], unwanted: set[str]) -> _Removed:
        """Delete these groups' superseded rows, and all of each `unwanted` group that is still not needed."""
        removed = _Removed()
        protected = self._scanner.protected(connection, hashes) if unwanted else set()
        kept_plans, _ = self._split_plans(connection, protected)
        unwanted = unwanted.difference(protected, *(plan.hashes for plan in kept_plans))
        unwanted = set() if IMPORTING in protected else unwanted
        rows = self._scanner.kernels(connection, hashes)
        doomed, kept = list[Row](), list[Row]()
        for row in rows:
            if row["fusion_hash"] in unwanted or row["is_superseded"]:
                doomed.append(row)
            else:
                kept.append(row)
        ended = set(map(_search_key, doomed)) - set(map(_search_key, kept))
        tried = self._scanner.trials(connection, hashes)
        tried = [row for row in tried if row["fusion_hash"] in unwanted or _search_key(row) in ended]
        self._delete(connection, kernels, doomed, removed)
        self._delete(connection, trials, tried, removed)
        if self._writes:
            sweep_checks(connection, hashes)
        if not self._has_targets:
            stored = rows_with(connection, sa.select(groups.c.fusion_hash), groups.c.fusion_hash, unwanted)
            self._delete(connection, groups, stored, removed)
        return removed

    def _sweep_binaries(self, connection: sa.Connection, hashes: list[str]) -> _Removed:
        rows = self._unused(connection, hashes)
        removed = _Removed(bytes=sum(row["bytes"] for row in rows))
        self._delete(connection, binaries, rows, removed)
        return removed

    def _sweep_signatures(self, connection: sa.Connection, owners: list[str]) -> _Removed:
        removed = _Removed()
        self._delete(connection, signatures, stale_signatures(connection, owners), removed)
        return removed

    def _unused(self, connection: sa.Connection, hashes: list[str]) -> list[Row]:
        """Return those of these binaries that no kernel or launcher refers to, with their sizes."""
        uses: Counter[str] = Counter()
        for column in (kernels.c.binary_hash, runners.c.binary_hash):
            query = sa.select(column, sa.func.count().label("uses")).group_by(column)
            uses.update({row["binary_hash"]: row["uses"] for row in rows_with(connection, query, column, hashes)})
        unused = [name for name in hashes if uses[name] == self._released[name]]
        return rows_with(connection, sa.select(binaries.c.hash, BINARY_BYTES.label("bytes")), binaries.c.hash, unused)

    def _delete(self, connection: sa.Connection, table: sa.Table, rows: Collection[Row], removed: _Removed) -> None:
        """Count the rows as removed, and delete them unless this sweep only counts."""
        if self._writes:
            delete_rows(connection, table, rows)
        removed.released.update(row["binary_hash"] for row in rows if "binary_hash" in row)
        removed.rows[table] += len(rows)


def _search_key(row: Row) -> tuple[str, str, int]:
    """Return what a kernel has in common with the trials of the search that chose it."""
    return row["fusion_hash"], row["target"], row["revision"]
