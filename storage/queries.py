"""Listing kernels and groups as plain rows, for `db ls` and `db show`."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import sqlalchemy as sa

from cinn_ray.errors import DatabaseError, UsageError
from cinn_ray.formats.buckets import lower_edges
from cinn_ray.formats.records import Binary, System
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.raw_sql import Reader, digest
from cinn_ray.storage.rows import Row, as_dicts, kernel_columns, read_binaries, rows_with, timestamp
from cinn_ray.storage.schema import groups, kernels, trials
from cinn_ray.storage.selection import EVERYTHING, Selection, hash_batches, is_for_targets
from cinn_ray.storage.serving import read_checks
from cinn_ray.util.units import parse_count

_ROWS_PER_READ = 2000
_AFTER_ALL_HASHES = "g"  # It sorts after every hexadecimal digit.


def list_kernels(
    database: Database, selection: Selection = EVERYTHING, limit: int | None = None, offset: int = 0
) -> list[Row]:
    return list(stream_kernels(database, selection, limit, offset))


def stream_kernels(
    database: Database, selection: Selection = EVERYTHING, limit: int | None = None, offset: int = 0
) -> Iterator[Row]:
    """Yield the selected rows, sorted by hash, target, bucket and revision.

    They are read in batches, since on SQLite a long read would hold up writers.
    """
    database.require()
    for name, count in (("limit", limit or 0), ("offset", offset)):
        parse_count(name, count, most=2**62 - 1)
    conditions = selection.conditions(database)
    if offset and selection.hashes is None:
        first, offset = _seek(database, conditions, offset)
        conditions.append(kernels.c.fusion_hash >= first)
    end = None if limit is None else offset + limit
    size = min(end or _ROWS_PER_READ, _ROWS_PER_READ)
    parts = hash_batches(database, kernels, conditions, selection.hashes, size)
    return islice((row for hashes in parts for row in _read_kernels(database, conditions, hashes)), offset, end)


@retried
def _seek(database: Database, conditions: Collection[sa.ColumnElement[bool]], offset: int) -> tuple[str, int]:
    """Return the group in which the row at this offset lies, and the row's offset within that group."""
    column = kernels.c.fusion_hash
    query = sa.select(column).where(*conditions).order_by(column)
    with database.reading() as connection:
        start = max(offset - _ROWS_PER_READ, 0)
        window = connection.scalars(query.offset(start).limit(offset - start + 1)).all()
        if len(window) <= offset - start:
            return _AFTER_ALL_HASHES, 0
        last = window[-1]
        if window[0] != last or not start:  # The window holds the group's first row.
            return last, window.count(last) - 1
        return last, offset - (connection.scalar(sa.select(sa.func.count()).where(column < last, *conditions)) or 0)


@retried
def _read_kernels(database: Database, conditions: Collection[sa.ColumnElement[bool]], hashes: list[str]) -> list[Row]:
    """Return these groups' selected rows in order, with the derived fields that listings show."""
    with database.reading() as connection:
        query = sa.select(*kernel_columns(connection), groups.c.summary.label("ops")).join_from(kernels, groups)
        rows = rows_with(connection, query.where(*conditions), kernels.c.fusion_hash, hashes)
        checks = read_checks(Reader.on(connection), hashes)
    for row in rows:
        check = checks.get((row["fusion_hash"], row["binary_hash"]))
        row["checked"] = check and check.outcome == "passed"
        row["created_at"] = timestamp(row["created_at"])
        row["hardware"] = System.parse(row["system"]).hardware
        row["gain"] = row["default_time_us"] / row["time_us"] if row["time_us"] else None
    return sorted(
        rows,
        key=lambda row: (row["fusion_hash"], row["target"], lower_edges(row["bucket"]), row["revision"], row["system"]),
    )


@retried
def find_group(database: Database, prefix: str) -> Row:
    """Return the one group whose hash starts with `prefix`."""
    database.require()
    if not re.fullmatch("[0-9a-fA-F]+", prefix):
        raise UsageError(f"{prefix!r} is not the start of a hash. {database.hint('db ls')} lists the hashes.")
    has_prefix = groups.c.fusion_hash.between(prefix.lower(), prefix.lower().ljust(64, "f"))  # LIKE would use no index.
    with database.reading() as connection:
        found = as_dicts(connection.execute(sa.select(groups).where(has_prefix).limit(5)))
    if not found:
        raise UsageError(f"No group has a hash that starts with {prefix}. {database.hint('db ls')} lists them.")
    if len(found) > 1:
        hashes = ", ".join(row["fusion_hash"][:12] for row in found)
        raise UsageError(f"{prefix} starts several hashes: {hashes}. Give more digits.")
    return found[0]


@retried
def describe_group(database: Database, prefix: str, selection: Selection = EVERYTHING) -> Row:
    """Return a group's record, its kernels, and its trials in the order in which they were made."""
    group = find_group(database, prefix)
    if digest(group["record"]) != group["fusion_hash"]:
        raise DatabaseError(f"The record of group {prefix} has been altered. Warm its model again to restore it.")
    columns = [column for column in trials.c if column.name not in ("id", "fusion_hash")]
    query: sa.Select[Any] = sa.select(*columns).where(trials.c.fusion_hash == group["fusion_hash"])
    query = query.where(is_for_targets(trials.c.target, selection.targets)) if selection.targets else query
    query = query.where(trials.c.bucket == selection.bucket) if selection.bucket else query
    with database.reading() as connection:
        tried = as_dicts(connection.execute(query.order_by(trials.c.id)))
    return {
        "fusion_hash": group["fusion_hash"],
        "ops": group["summary"],
        "record": json.loads(group["record"]),
        "kernels": list_kernels(database, replace(selection, hashes=[group["fusion_hash"]])),
        "trials": tried,
    }


@retried
def read_binary(database: Database, binary_hash: str) -> Binary:
    with database.reading() as connection:
        found = read_binaries(connection, [binary_hash], sources=True)
    if not found:
        raise DatabaseError(
            f"Binary {binary_hash[:12]} in {database} has been altered or lost. Warm its model again to rebuild it."
        )
    return found[binary_hash]
