"""Finding what is damaged in a database, and dropping it, for `db verify`."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import sqlalchemy as sa

from cinn_ray.errors import DatabaseError
from cinn_ray.storage.checks import unprobed_binaries
from cinn_ray.storage.connection import Database
from cinn_ray.storage.coverage import read_coverage
from cinn_ray.storage.leases import IMPORTING, live_leases
from cinn_ray.storage.plans import delete_model, is_intact, model_columns, model_id
from cinn_ray.storage.raw_sql import Reader, digest, has_checks
from cinn_ray.storage.rows import (
    EMPTY_BINARY,
    Query,
    Row,
    as_dicts,
    delete_rows,
    mark_dropped,
    put_binary,
    read_binaries,
    rows_with,
)
from cinn_ray.storage.schema import aliases, binaries, groups, kernels, misses, plans, probes, runners, trials
from cinn_ray.storage.selection import hash_batches
from cinn_ray.storage.serving import ModelKey, read_probes
from cinn_ray.storage.signing import require_signed

_NO_RECORD = ""  # This replaces an altered record, whose kernels are still good. Warming restores it.
_ROWS_PER_BATCH = 200
_INCOMPLETE = "no target has all its kernels, as after a cancelled job; warm it again"


@dataclass(frozen=True)
class Problem:
    """One damaged row, as `db verify` prints it."""

    table: str
    row: str
    problem: str


@dataclass(frozen=True)
class _Fault:
    """One damaged row, as a repair needs it. A kernel that `keeps_schedule` is marked as dropped, not deleted."""

    table: sa.Table
    key: Row
    problem: str
    keeps_schedule: bool = False


@dataclass(frozen=True)
class _Suspects:
    """The hashes of the rows that failed their checksum on a first reading. Each is checked again later."""

    binaries: set[str]
    groups: set[str]
    graphs: set[str]
    probes: set[str]


def verify(database: Database, repair: bool = False) -> list[Problem]:
    """Return every problem of the database. With `repair`, also drop the rows that have them.

    A signed bundle that has changed is an error, and so are untrusted rows in a sound database. No repair drops those,
    since the fault may lie with the keys.
    """
    keys = database.trusted_keys
    database.check_seal(keys)
    database.require()
    if faults := database.structural_faults():
        if repair:
            raise DatabaseError(
                f"{database} is corrupt ({faults[0]}), which dropping rows cannot mend. Restore it, or warm a new one."
            )
        return [Problem("", str(database), fault) for fault in faults]
    # Checksums take long, so they are read in batches. What they point to is looked at again in one transaction.
    suspects = _Suspects(set(), set(), set(), set())
    tables = [(binaries, suspects.binaries), (groups, suspects.groups), (plans, suspects.graphs)]
    if database.read(lambda connection: has_checks(Reader.on(connection))):
        tables.append((probes, suspects.probes))
    for table, found in tables:
        for some in hash_batches(database, table, rows=_ROWS_PER_BATCH):
            found.update(
                row[table.c[0].name] for row in database.read(partial(_altered_keys, table=table, hashes=some))
            )

    def look(connection: sa.Connection, drops: bool = False) -> list[Problem]:
        faults = list(_faults(database, connection, suspects))
        if drops:
            _drop(connection, faults)
        altered = {(it.key["graph_hash"], it.key["constants_hash"]) for it in faults if it.table is plans}
        incomplete = {key: name for key, name in _incomplete_models(database, connection).items() if key not in altered}
        if drops:
            for key in incomplete:
                delete_model(connection, key)
        return [
            *(Problem(fault.table.name, _describe_key(fault.key), fault.problem) for fault in faults),
            *(Problem(plans.name, name, _INCOMPLETE) for name in incomplete.values()),
        ]

    problems = database.read(look)
    if keys is not None and not problems:
        require_signed(database, keys, f"{database} has no damaged rows, but cannot all be served")
    return database.remove(partial(look, drops=True)) if repair and problems else problems


def _incomplete_models(database: Database, connection: sa.Connection) -> dict[ModelKey, str]:
    """Name the models that no target serves, but for those that a job is warming or whose recorded shapes await one."""
    awaited = set(map(tuple, connection.execute(sa.select(misses.c.graph_hash, misses.c.constants_hash).distinct())))
    leased, name = live_leases(database, connection), sa.select(sa.func.min(plans.c.model))
    return {
        key: f"{model_id(key)} {connection.scalar(name.filter_by(**model_columns(key)))}"
        for key, coverage in sorted(read_coverage(connection, counts_repairs=True).items())
        if not (coverage.is_servable or key in awaited or key.graph_hash in leased or IMPORTING in leased)
    }


def _select_keys(table: sa.Table) -> Query:
    return sa.select(*table.primary_key)


def _altered_keys(connection: sa.Connection, table: sa.Table, hashes: Collection[str]) -> list[Row]:
    """Return the keys of the rows that fail their checksum, among those whose first column is one of the hashes."""
    if table is binaries:
        wrong = set(hashes) - read_binaries(connection, hashes).keys()
        return rows_with(connection, _select_keys(table), table.c.hash, wrong)
    if table is probes:
        wrong = set(hashes) - read_probes(Reader.on(connection), hashes).keys()
        return rows_with(connection, _select_keys(table), table.c.fusion_hash, wrong)
    if table is groups:
        rows = rows_with(connection, _select_keys(table).add_columns(table.c.record), table.c.fusion_hash, hashes)
        altered = [row for row in rows if row["record"] != _NO_RECORD and digest(row["record"]) != row["fusion_hash"]]
    else:
        query = _select_keys(table).add_columns(table.c.plan, table.c.checksum, _text(table.c.constants))
        rows = rows_with(connection, query, table.c.graph_hash, hashes)
        altered = [row for row in rows if not (is_intact(row) and _is_json(row["constants"]))]
    return [{column.name: row[column.name] for column in table.primary_key} for row in altered]


def _text(column: sa.Column[Any]) -> sa.ColumnElement[str]:
    return sa.cast(column, sa.Text).label(column.name)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _faults(database: Database, connection: sa.Connection, suspects: _Suspects) -> Iterator[_Fault]:
    """Yield each damaged row once. Rows come before those that they refer to, so they can be deleted in order."""
    bad_binaries = _altered_keys(connection, binaries, suspects.binaries)
    bad_groups = _altered_keys(connection, groups, suspects.groups)
    bad_plans = _altered_keys(connection, plans, suspects.graphs)
    seen = set()
    for fault in chain(
        _group_faults(database, connection, kernels),
        _group_faults(database, connection, trials),
        _binary_faults(connection, kernels, bad_binaries),
        _binary_faults(connection, runners, bad_binaries),
        _probe_faults(connection),
    ):
        identity = (fault.table, *fault.key.values())
        if identity not in seen:
            seen.add(identity)
            yield fault
    bad_probes = _altered_keys(connection, probes, suspects.probes)
    for table, rows in ((binaries, bad_binaries), (groups, bad_groups), (plans, bad_plans), (probes, bad_probes)):
        yield from (_Fault(table, row, "it has been altered") for row in rows)
    stored = as_dicts(connection.execute(_select_keys(plans)))
    owners = {(row["graph_hash"], row["constants_hash"]) for row in stored if row not in bad_plans}
    for table in (aliases, misses):
        for row in as_dicts(connection.execute(_select_keys(table))):
            if (row["graph_hash"], row["constants_hash"]) not in owners:
                yield _Fault(table, row, "its plan is missing or has been altered")
            elif table is misses and not _is_json(row["dims"]):
                yield _Fault(table, row, "it has been altered")


def _group_faults(database: Database, connection: sa.Connection, table: sa.Table) -> Iterator[_Fault]:
    """Yield the kernels or trials whose group is missing, or whose JSON does not parse."""
    has_group = sa.exists().where(groups.c.fusion_hash == table.c.fusion_hash)
    for key in as_dicts(connection.execute(_select_keys(table).where(~has_group))):
        yield _Fault(table, key, "its group is missing")
    if not database.is_server:
        for key in as_dicts(connection.execute(_select_invalid_json(table))):
            yield _Fault(table, key, "it has been altered")


def _binary_faults(connection: sa.Connection, table: sa.Table, bad_binaries: list[Row]) -> Iterator[_Fault]:
    """Yield the kernels or launchers whose binary is missing, or is one of the altered ones."""
    has_binary = sa.exists().where(binaries.c.hash == table.c.binary_hash)
    for key in as_dicts(connection.execute(_select_keys(table).where(~has_binary))):
        yield _Fault(table, key, "its binary is missing", keeps_schedule=table is kernels)
    for key in rows_with(connection, _select_keys(table), table.c.binary_hash, [row["hash"] for row in bad_binaries]):
        yield _Fault(table, key, "its binary has been altered", keeps_schedule=table is kernels)


def _probe_faults(connection: sa.Connection) -> Iterator[_Fault]:
    """Yield the unchecked kernels that can never be served, since they have no intact probe."""
    problem = "it is unchecked, and its probe is missing or has been altered"
    for group, binary in sorted(unprobed_binaries(connection)):
        query = _select_keys(kernels).filter_by(fusion_hash=group, binary_hash=binary)
        for key in as_dicts(connection.execute(query)):
            yield _Fault(kernels, key, problem, keeps_schedule=True)


def _select_invalid_json(table: sa.Table) -> Query:
    """Select the keys of the rows with a JSON column that does not parse, which SQLite does not prevent."""
    columns = (column for column in table.c if isinstance(column.type, sa.JSON))
    return _select_keys(table).where(
        sa.or_(*(column.is_not(None) & (sa.func.json_valid(column) == 0) for column in columns))
    )


def _drop(connection: sa.Connection, faults: list[_Fault]) -> None:
    """Delete the damaged rows, but keep kernels' schedules and groups' keys so that warming can restore them."""
    for fault in faults:
        if fault.keeps_schedule:
            mark_dropped(connection, fault.key)
        elif fault.table is groups:
            connection.execute(sa.update(groups).filter_by(**fault.key).values(record=_NO_RECORD))
        elif fault.key.get("hash") == EMPTY_BINARY.hash:
            put_binary(connection, EMPTY_BINARY)
        else:
            delete_rows(connection, fault.table, [fault.key])


def _describe_key(key: Row) -> str:
    return " ".join(value[:12] if name.endswith("hash") else str(value) for name, value in key.items())
