"""Copying one database into another, a few groups at a time.

Rows with different keys are all kept. Of two with one key, the greater under a total order stays, so the result does
not depend on the order in which databases are merged, or on how often.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from cinn_ray.formats.records import Binary
from cinn_ray.formats.statements import Statement
from cinn_ray.formats.versions import DROPPED_ABI, RELEASED_REVISION
from cinn_ray.storage import schema
from cinn_ray.storage.checks import Checks, put_checks, put_probes
from cinn_ray.storage.connection import Database
from cinn_ray.storage.modules import as_listed
from cinn_ray.storage.plans import StoredModel, groups_of, hashes_in, is_intact, list_models, model_columns
from cinn_ray.storage.raw_sql import Reader, digest, has_checks
from cinn_ray.storage.rows import (
    Row,
    as_dicts,
    delete_rows,
    delete_unused_binaries,
    in_utc,
    kernel_columns,
    put,
    put_binaries,
    put_groups,
    read_binaries,
    rows_with,
)
from cinn_ray.storage.selection import hash_batches, is_for_targets
from cinn_ray.storage.serving import ModelKey, read_checks, read_probes, read_records, stored_targets
from cinn_ray.storage.signatures import Signatures
from cinn_ray.storage.signing import (
    find_untrusted,
    kernel_forms,
    launcher_forms,
    plan_forms,
    put_signatures,
    refuse_untrusted,
)
from cinn_ray.util.keys import TrustedKeys

_GROUPS_PER_BATCH = 100
_STATUS_RANKS = {"tuned": 2, "inherited": 1}

_Rank = Callable[[Row], tuple[Any, ...]]


@dataclass
class Merged:
    """What a merge did. `added`, `replaced` and `kept` count kernels."""

    added: int = 0
    replaced: int = 0
    kept: int = 0  # The destination had the same or a better one.
    models: int = 0
    damaged: list[str] = field(default_factory=list)  # These rows of the source were left out.


class _Batch(NamedTuple):
    """All the source's rows for a few groups."""

    groups: list[Row]
    kernels: list[Row]
    trials: list[Row]
    binaries: dict[str, Binary]
    checks: Checks
    probes: dict[str, bytes]
    signatures: Signatures


def merge(
    source: Database,
    destination: Database,
    models: Sequence[StoredModel] | None = None,
    targets: Collection[str] = (),
    between_steps: Callable[[], None] = lambda: None,
    withheld: Collection[ModelKey] = (),
    keys: TrustedKeys | None = None,
) -> Merged:
    """Copy these models, or everything, with the kernels for these targets, or for all.

    Plans come last, so that a merge that is cut short leaves no model looking complete. The plans that release 0.1.0
    stored for the `withheld` models are left out. Given `keys`, each step refuses what none of them signed.
    """
    merger = _Merger(source, destination, targets, keys)
    destination.write(lambda _: None)  # Even an empty result is a database.
    hashes = None if models is None else groups_of(source, [model.key for model in models])
    for some in hash_batches(source, schema.groups, hashes=hashes, rows=_GROUPS_PER_BATCH):
        merger.copy_groups(some)
        between_steps()
    merger.copy_launchers()
    for model in list_models(source) if models is None else models:
        merger.copy_model(model, has_released_plans=model.key not in withheld)
        between_steps()
    merger.merged.models = len(as_listed(merger.models_copied))
    return merger.merged


class _Merger:
    """The steps of one merge. Each is one transaction on the destination."""

    def __init__(
        self, source: Database, destination: Database, targets: Collection[str], keys: TrustedKeys | None
    ) -> None:
        self._source, self._destination, self._targets, self._keys = source, destination, targets, keys
        self.merged = Merged()
        self.models_copied: list[StoredModel] = []
        self._targets_copied: set[str] = set()

    def copy_groups(self, hashes: list[str]) -> None:
        """Copy these groups' records, kernels, trials, verdicts, probes and signatures, leaving out what is damaged."""

        def read(connection: sa.Connection) -> _Batch:
            groups = rows_with(connection, sa.select(schema.groups), schema.groups.c.fusion_hash, hashes)
            kernels, trials = (self._read(connection, table, hashes) for table in (schema.kernels, schema.trials))
            binaries = read_binaries(connection, _binaries_of(kernels), sources=True)
            signatures = self._read_signatures(connection, hashes)
            checks, probes = _read_checks(connection, hashes, kernels, signatures)
            return _Batch(groups, kernels, trials, binaries, checks, probes, signatures)

        groups, kernels, trials, binaries, checks, probes, signatures = self._source.read(read)
        intact = {row["fusion_hash"] for row in groups if digest(row["record"]) == row["fusion_hash"]}
        whole = (row for row in kernels if row["fusion_hash"] in intact and row["binary_hash"] in binaries)
        unprobed = {key for key, check in checks.items() if check.outcome == "unchecked" and key[0] not in probes}
        sound = [row for row in whole if row["abi"] != DROPPED_ABI and _binary_key(row) not in unprobed]
        if len(sound) < len(kernels):
            # What a repair dropped counts until it is built again, on whatever hardware.
            cells = set(map(_describe_kernel, sound))
            for row in kernels:
                is_lost = _describe_kernel(row) not in cells if row["abi"] == DROPPED_ABI else row not in sound
                if is_lost:
                    self.merged.damaged.append(f"kernel {_describe_kernel(row)}")
        trials = [row for row in trials if row["fusion_hash"] in intact]
        used = {row["fusion_hash"] for row in sound + trials} | {name for name, _ in checks if name in intact}
        if not used:
            return

        def write(connection: sa.Connection) -> Counter[str]:
            put_groups(connection, [row for row in groups if row["fusion_hash"] in used])
            _merge_trials(connection, trials, used)
            put_checks(connection, checks)
            known = _with_stored(connection, signatures, used)
            put_probes(connection, probes, known, self._keys)
            verdicts = {key: check.outcome for key, check in read_checks(Reader.on(connection), used).items()}
            incoming = [row for row in sound if verdicts.get(_binary_key(row)) != "failed"]
            existing = rows_with(connection, sa.select(schema.kernels), schema.kernels.c.fusion_hash, used)
            rank = self._signed_first(partial(_kernel_rank, verdicts), known, kernel_forms)
            counts = _merge_rows_with_binaries(connection, schema.kernels, incoming, existing, binaries, rank)
            put_signatures(connection, signatures)
            counts["kept"] += len(sound) - len(incoming)
            return counts

        self._targets_copied.update(row["target"] for row in sound)
        counts = self._destination.write(write)
        self.merged.added += counts["added"]
        self.merged.replaced += counts["replaced"]
        self.merged.kept += counts["kept"]

    def copy_launchers(self) -> None:
        """Copy the intact launchers of every machine, whatever the chosen targets."""

        def read(connection: sa.Connection) -> tuple[list[Row], dict[str, Binary], Signatures]:
            rows = as_dicts(connection.execute(sa.select(schema.runners)))
            signatures = self._read_signatures(connection, {row["machine"] for row in rows})
            return rows, read_binaries(connection, _binaries_of(rows), sources=True), signatures

        runners, binaries, signatures = self._source.read(read)
        sound = [row for row in runners if row["binary_hash"] in binaries]
        self.merged.damaged += (f"launcher for {row['machine']}" for row in runners if row not in sound)

        def write(connection: sa.Connection) -> None:
            existing = as_dicts(connection.execute(sa.select(schema.runners)))
            known = _with_stored(connection, signatures, {row["machine"] for row in sound})
            rank = self._signed_first(_launcher_rank, known, launcher_forms)
            _merge_rows_with_binaries(connection, schema.runners, sound, existing, binaries, rank)
            put_signatures(connection, signatures)

        self._destination.write(write)

    def copy_model(self, model: StoredModel, has_released_plans: bool) -> None:
        """Copy a model's plans, names and records, unless none of its kernels is for the chosen targets."""
        query = sa.select(schema.plans).filter_by(**model_columns(model.key))
        owners = [model.key.graph_hash]
        plans, signatures = self._source.read(
            lambda connection: (as_dicts(connection.execute(query)), self._read_signatures(connection, owners))
        )
        self.merged.damaged += (f"plan of {row['model']}" for row in plans if not is_intact(row))
        plans = [row for row in plans if is_intact(row) and (has_released_plans or row["revision"] > RELEASED_REVISION)]
        hashes = {name for row in plans for name in hashes_in(row["plan"])}
        stored = stored_targets(self._source, hashes)
        if not plans or (self._targets and hashes and stored.isdisjoint(self._targets_copied)):
            return
        records = read_records(self._source, hashes)
        groups = [{"fusion_hash": name, "record": text, "summary": ops} for name, (text, ops) in records.items()]

        def write(connection: sa.Connection) -> None:
            put_groups(connection, groups)
            existing = as_dicts(connection.execute(query))
            for name in {*model.names, *(row["model"] for row in existing)}:
                put(connection, schema.aliases, model_columns(model.key) | {"model": name})
            known = _with_stored(connection, signatures, owners)
            rank = self._signed_first(_plan_rank, known, plan_forms)
            for plan in plans:
                if plan["model"] not in model.names:  # It was first stored for another module, which shares this part.
                    plan["model"] = model.names[0]
                rivals = [plan, *(row for row in existing if row["revision"] == plan["revision"] and is_intact(row))]
                newest = max(rivals, key=lambda row: rank(row, True))
                chosen = {"model": min(row["model"] for row in rivals), "created_at": in_utc(newest["created_at"])}
                put(connection, schema.plans, newest | chosen)
            put_signatures(connection, signatures)

        self._destination.write(write)
        self.models_copied.append(model)

    def _read_signatures(self, connection: sa.Connection, owners: Collection[str]) -> Signatures:
        """Read the source's signatures. They are checked in the snapshot that is copied, since a source can change."""
        if self._keys is not None:
            refuse_untrusted(
                find_untrusted(connection, owners, self._keys), f"The import of {self._source} was stopped"
            )
        return Signatures.read(Reader.on(connection), owners)

    def _signed_first(
        self, rank: _Rank, signatures: Signatures, forms: Callable[[Row], Sequence[Statement]]
    ) -> Callable[[Row, bool], tuple[Any, ...]]:
        """Return the key that ranks a row, which is intact or not: by its pin, its state, its signature and `rank`.

        A server that asks for signatures would lose a row that an unsigned one replaced. Under trusted keys, the pin
        of an unsigned row counts for nothing either.
        """

        def signed_rank(row: Row, is_intact: bool) -> tuple[Any, ...]:
            is_signed = bool(signatures.rows) and any(signatures.is_signed(it, self._keys) for it in forms(row))
            is_pinned = bool(row.get("pinned")) and (is_signed or self._keys is None)
            return is_pinned, is_intact, is_signed, *rank(row)

        return signed_rank

    def _read(self, connection: sa.Connection, table: sa.Table, hashes: list[str]) -> list[Row]:
        columns = kernel_columns(connection) if table is schema.kernels else table.c
        query = sa.select(*columns).order_by(*table.primary_key)
        query = query.where(is_for_targets(table.c.target, self._targets)) if self._targets else query
        return rows_with(connection, query, table.c.fusion_hash, hashes)


def _with_stored(connection: sa.Connection, incoming: Signatures, owners: Collection[str]) -> Signatures:
    return Signatures([*incoming.rows, *Signatures.read(Reader.on(connection), owners).rows])


def _read_checks(
    connection: sa.Connection, hashes: list[str], kernels: list[Row], signatures: Signatures
) -> tuple[Checks, dict[str, bytes]]:
    """Return the verdicts on these kernels and all the groups' failures, and the probes that may still be needed.

    A kernel that was signed before its first check needs its probe wherever the pass counts for nothing.
    """
    reader, wanted = Reader.on(connection), set(map(_binary_key, kernels))
    checks = {key: it for key, it in read_checks(reader, hashes).items() if key in wanted or it.outcome == "failed"}
    waiting = {name for (name, _), check in checks.items() if check.outcome == "unchecked"}
    signed = {row.owner for row in signatures.rows} & {name for name, _ in wanted}
    return checks, read_probes(reader, waiting | signed) if has_checks(reader) else {}


def _binary_key(kernel: Row) -> tuple[str, str]:
    return kernel["fusion_hash"], kernel["binary_hash"]


def _describe_kernel(kernel: Row) -> str:
    return f"{kernel['fusion_hash'][:12]} {kernel['target']} {kernel['bucket']}"


def _binaries_of(rows: Sequence[Row]) -> set[str]:
    return {row["binary_hash"] for row in rows}


def _kernel_rank(verdicts: Mapping[tuple[str, str], str], row: Row) -> tuple[Any, ...]:
    """Return the key by which the better of two kernel rows sorts later.

    It uses gains, which compare between machines where times do not. The last two fields only break ties.
    """
    gain = row["default_time_us"] / row["time_us"] if row["time_us"] else 0
    rest = json.dumps(row | {"created_at": None}, sort_keys=True)
    quality = _STATUS_RANKS.get(row["status"], 0), gain, row["trial_budget"], verdicts.get(_binary_key(row)) == "passed"
    return *quality, in_utc(row["created_at"]), rest


def _launcher_rank(row: Row) -> tuple[Any, ...]:
    return row["abi"], row["binary_hash"]


def _plan_rank(row: Row) -> tuple[Any, ...]:
    return in_utc(row["created_at"]), row["checksum"]


def _merge_rows_with_binaries(
    connection: sa.Connection,
    table: sa.Table,
    incoming: Sequence[Row],
    existing: Sequence[Row],
    binaries: dict[str, Binary],
    rank: Callable[[Row, bool], tuple[Any, ...]],
) -> Counter[str]:
    """Write the incoming kernel or launcher rows that outrank the existing ones, and count the outcomes.

    `binaries` are those of the incoming rows. `rank` is given a row, and whether its binary is intact.
    """
    key_names = [column.name for column in table.primary_key]
    rivals = {tuple(row[name] for name in key_names): row for row in existing}
    stored = read_binaries(connection, binaries.keys() | _binaries_of(existing), sources=True)
    winners, losers = [], []
    for row in incoming:
        if rival := rivals.get(tuple(row[name] for name in key_names)):
            is_whole = rival["abi"] != DROPPED_ABI and (
                rival["binary_hash"] in stored or rival["binary_hash"] in binaries
            )
            if not is_whole and rival.get("pinned") and rival["schedule"] == row["schedule"]:
                row = row | {"pinned": True}
            if rank(row, True) <= rank(rival, is_whole):
                continue
            losers.append(rival)
        winners.append(row | {"created_at": in_utc(row["created_at"])} if "created_at" in row else row)
    # A binary that the destination has lost is restored. Two sources can compile to the same code.
    needed = (_binaries_of(winners) | _binaries_of(existing)) & binaries.keys()
    put_binaries(
        connection, [binaries[it] for it in needed if it not in stored or stored[it].source < binaries[it].source]
    )
    delete_rows(connection, table, losers)
    if winners:
        connection.execute(sa.insert(table), winners)
    delete_unused_binaries(connection, _binaries_of(losers))
    return Counter(added=len(winners) - len(losers), replaced=len(losers), kept=len(incoming) - len(winners))


def _merge_trials(connection: sa.Connection, incoming: Sequence[Row], hashes: Collection[str]) -> None:
    """Add the trials that the destination lacks.

    A trial has no key but its contents, and each is kept as often as either side has it.
    """

    def contents(row: Row) -> str:
        return json.dumps(row | {"id": None}, sort_keys=True)

    if not incoming:
        return
    table, new = schema.trials, []
    known = Counter(map(contents, rows_with(connection, sa.select(table), table.c.fusion_hash, hashes)))
    for row in incoming:
        if known and known[contents(row)]:
            known[contents(row)] -= 1
        else:
            new.append({name: value for name, value in row.items() if name != "id"})
    if new:
        connection.execute(sa.insert(table), new)
