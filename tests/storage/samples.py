"""A few rows, and short ways to write and read them."""

import os
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from unittest.mock import patch

import sqlalchemy as sa

from cinn_ray.formats.records import Binary, KernelRecord, Timing, Trial
from cinn_ray.formats.versions import REVISION
from cinn_ray.storage import schema, tuning_results
from cinn_ray.storage.connection import Database
from cinn_ray.storage.plans import save_plan
from cinn_ray.storage.rows import in_utc
from cinn_ray.storage.serving import PlanEntry, find_kernels

HASH, TARGET = sha256(b"{}").hexdigest(), "cpu:x86-64-v3"
UNTUNED = KernelRecord("S=2..4,R=1", "untuned", {"unroll": 2}, Binary(b"default"))
TUNED = KernelRecord(
    "S=2..4,R=1", "tuned", {"unroll": 4}, Binary(b"winner"), Timing(1.5, 2.5, ((3,), (4,)), 2, "A CPU"), 8
)
TRIAL = Trial("S=2..4,R=1", {"unroll": 4}, "timed", 1.5)
_COMPARED = [table for table in schema.metadata.sorted_tables if table is not schema.leases]


def opened(db):
    return db if isinstance(db, Database) else Database(db)


def save(db, *kernels, trials=(), hardware=""):
    result = tuning_results.GroupResult("{}", "neg", TARGET, kernels, trials, hardware)
    tuning_results.save_groups(opened(db), [result])


def stored(db, target=TARGET):
    rows = find_kernels(opened(db), [HASH], [target])
    return [KernelRecord(*(getattr(row, name) for name in KernelRecord.__dataclass_fields__)) for row in rows]


def execute(db, statement):
    """Behind the product's back: this neither checks nor creates the schema."""
    with opened(db)._backend.writing() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def table_names(db):
    with opened(db).reading() as connection:
        return sa.inspect(connection).get_table_names()


def hash_of(record):
    return sha256(record.encode()).hexdigest()


def add(
    db, record="{}", bucket="generic", gain=None, revision=REVISION, target=TARGET, hardware="", pinned=False, **other
):
    """One kernel, tuned if it has a gain, with a binary of its own and a trial."""
    size, time, ops = other.get("size", 0), other.get("time", 1.0), other.get("ops", "neg -> float32[d0]")
    name = repr((record, bucket, gain, revision, target, hardware, time))
    timing, schedule = gain and Timing(time, time * gain, ((3,),), 2, "A CPU"), {"unroll": gain or 0}
    binary = Binary(name.encode() + bytes(size), f"// common\n// {name}")
    kernel = KernelRecord(bucket, "tuned" if gain else "untuned", schedule, binary, timing, 8 * bool(gain))
    with patch.object(tuning_results, "REVISION", revision):
        trials = [Trial(bucket, schedule, "timed", time)] * bool(gain)
        result = tuning_results.GroupResult(record, ops, target, [kernel], trials, hardware)
        tuning_results.save_groups(opened(db), [result])
    if pinned:
        execute(db, f"UPDATE kernels SET pinned = true WHERE binary_hash = '{binary.hash}'")


def add_model(db, name, *records, revision=REVISION, generic=False):
    """A plan that holds just the hashes of its groups. With `generic`, it serves only if each has such a kernel."""
    variants = [{"fusion_hash": hash_of(record)} for record in records]
    plan = {"steps": [{"generic": variant} for variant in variants] if generic else variants}
    entry = PlanEntry(name, hash_of(name), {}, plan, revision)
    save_plan(opened(db), entry, dict.fromkeys(records, "neg -> float32[d0]"))
    return entry


def backdate(db, table, days, where="true"):
    date = datetime.now(UTC) - timedelta(days=days)
    execute(db, f"UPDATE {table} SET created_at = '{date:%Y-%m-%d %H:%M:%S}' WHERE {where}")


def contents(db):
    """All that is stored, in no order and as neither database spells it."""
    database = opened(db)
    with database.reading() as connection:
        tables = {table.name: connection.execute(table.select()).mappings().all() for table in _COMPARED}
    return {
        name: sorted(
            repr({key: in_utc(it) if isinstance(it, datetime) else it for key, it in row.items() if key != "id"})
            for row in rows
        )
        for name, rows in tables.items()
    }


@contextmanager
def without_root():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
