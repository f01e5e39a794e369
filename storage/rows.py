"""Reading, writing and deleting rows through SQLAlchemy, for the rest of the package."""

from collections.abc import Collection, Container, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeAlias

import sqlalchemy as sa

from cinn_ray.formats.records import Binary
from cinn_ray.formats.versions import DROPPED_ABI
from cinn_ray.storage import schema
from cinn_ray.storage.raw_sql import Reader, batches, has_checks
from cinn_ray.storage.serving import intact_binaries

Row: TypeAlias = dict[str, Any]
Query: TypeAlias = "sa.Select[*tuple[Any, ...]]"

EMPTY_BINARY = Binary(b"")  # A kernel row refers to this once its own binary is dropped.
PROVENANCE = ("job", "host", "compiler")


def kernel_columns(connection: sa.Connection) -> list[sa.ColumnElement[Any]]:
    """Return what to select for a whole kernel row. Those of schema 0003 get nulls for their provenance."""
    lacking = () if has_checks(Reader.on(connection)) else PROVENANCE
    return [sa.null().label(column.name) if column.name in lacking else column for column in schema.kernels.c]


def rows_with(
    connection: sa.Connection, query: Query, column: sa.ColumnElement[str], values: Collection[str]
) -> list[Row]:
    """Return the query's rows in which the column has one of the values, however many those are."""
    results = (connection.execute(query.where(column.in_(some))) for some in batches(values))
    return [row for result in results for row in as_dicts(result)]


def as_dicts(result: "sa.Result[*tuple[Any, ...]]") -> list[Row]:
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def in_utc(time: datetime) -> datetime:
    """Return a stored time in UTC. SQLite gives UTC without saying so, and PostgreSQL the session's zone."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def timestamp(time: datetime) -> str:
    return f"{in_utc(time):%Y-%m-%dT%H:%M:%S}Z"


def read_binaries(connection: sa.Connection, hashes: Collection[str], sources: bool = False) -> dict[str, Binary]:
    """Return those of these binaries that are stored intact, by hash."""
    return intact_binaries(Reader.on(connection), hashes, sources)


def put_binary(connection: sa.Connection, binary: Binary) -> None:
    put(connection, schema.binaries, {"hash": binary.hash, "code": binary.code, "source": binary.source})


def put_binaries(connection: sa.Connection, many: Collection[Binary]) -> None:
    """Insert or replace binaries, with one statement for all the new ones."""
    table = schema.binaries
    found = rows_with(connection, sa.select(table.c.hash), table.c.hash, [binary.hash for binary in many])
    stored = {row["hash"] for row in found}
    if new := [{"hash": it.hash, "code": it.code, "source": it.source} for it in many if it.hash not in stored]:
        connection.execute(sa.insert(table), new)
    for binary in many:
        if binary.hash in stored:
            put_binary(connection, binary)


def put_groups(connection: sa.Connection, groups: Collection[Row]) -> None:
    """Insert the new groups, and restore those whose stored record has been altered."""
    table = schema.groups
    rows = rows_with(connection, sa.select(table), table.c.fusion_hash, [row["fusion_hash"] for row in groups])
    records = {row["fusion_hash"]: row["record"] for row in rows}
    if new := [row for row in groups if row["fusion_hash"] not in records]:
        connection.execute(sa.insert(table), new)
    for row in groups:
        if records.get(row["fusion_hash"], row["record"]) != row["record"]:
            put(connection, table, row)


def put(connection: sa.Connection, table: sa.Table, row: Mapping[str, Any]) -> None:
    """Insert or replace a row. Writers hold the database's lock, so nothing comes between the two statements."""
    update, insert = _statements(table, "created_at" in table.c and "created_at" not in row)
    if not connection.execute(update, _old_key(table, row) | dict(row)).rowcount:
        connection.execute(insert, row)


def put_rows(
    connection: sa.Connection, table: sa.Table, rows: Collection[Row], stored_keys: Container[tuple[Any, ...]]
) -> None:
    """Insert or replace rows of a table with `created_at`, in one statement for the new and one for the others."""
    update, insert = _statements(table, is_stamped=True)
    by_key = {tuple(row[column.name] for column in table.primary_key): row for row in rows}
    if new := [row for key, row in by_key.items() if key not in stored_keys]:
        connection.execute(insert, new)
    if old := [_old_key(table, row) | row for key, row in by_key.items() if key in stored_keys]:
        connection.execute(update, old)


def delete_rows(connection: sa.Connection, table: sa.Table, rows: Collection[Mapping[str, Any]]) -> None:
    """Delete the rows that have the primary keys of these."""
    if rows:
        connection.execute(sa.delete(table).where(*_same_key(table)), [_old_key(table, row) for row in rows])


def mark_dropped(connection: sa.Connection, key: Mapping[str, Any]) -> None:
    """Take the binary from the kernel rows that match. They keep their schedules and pins, to be built again."""
    put_binary(connection, EMPTY_BINARY)
    update = sa.update(schema.kernels).filter_by(**key)
    connection.execute(update.values(abi=DROPPED_ABI, binary_hash=EMPTY_BINARY.hash))


def is_unused_binary() -> sa.ColumnElement[bool]:
    """Return the condition that no kernel and no launcher refers to a binary."""
    users = (schema.kernels, schema.runners)
    return sa.and_(*(~sa.exists().where(table.c.binary_hash == schema.binaries.c.hash) for table in users))


def delete_unused_binaries(connection: sa.Connection, among: Collection[str]) -> None:
    for some in batches(among):
        connection.execute(sa.delete(schema.binaries).where(schema.binaries.c.hash.in_(some), is_unused_binary()))


@cache
def _statements(table: sa.Table, is_stamped: bool) -> tuple[sa.Update, sa.Insert]:
    """Return a table's UPDATE and INSERT, which set `created_at` if `is_stamped`.

    They are cached, since building a statement takes several times as long as running it.
    """
    stamp = {"created_at": sa.func.now()} if is_stamped else {}
    return sa.update(table).where(*_same_key(table)).values(stamp), sa.insert(table).values(stamp)


def _old_key(table: sa.Table, row: Mapping[str, Any]) -> Row:
    """Return the parameters with which `_same_key` matches this row."""
    return {f"old_{column.name}": row[column.name] for column in table.primary_key}


def _same_key(table: sa.Table) -> list[sa.ColumnElement[bool]]:
    return [column == sa.bindparam(f"old_{column.name}") for column in table.primary_key]
