"""A few rows, and short ways to write and read them."""

from hashlib import sha256

import sqlalchemy as sa

from cinn_ray.records import Binary, KernelRecord, Timing, Trial
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database

HASH, TARGET = sha256(b"{}").hexdigest(), "cpu:x86-64-v3"
UNTUNED = KernelRecord("S=2..4,R=1", "untuned", {"unroll": 2}, Binary(b"default"))
TUNED = KernelRecord(
    "S=2..4,R=1", "tuned", {"unroll": 4}, Binary(b"winner"), Timing(1.5, 2.5, ((3,), (4,)), 2, "A CPU"), 8
)
TRIAL = Trial("S=2..4,R=1", {"unroll": 4}, "timed", 1.5)


def opened(db):
    return db if isinstance(db, Database) else Database(db)


def save(db, *kernels, trials=(), hardware=""):
    store.save_group(opened(db), "{}", "neg", TARGET, kernels, trials, hardware)


def stored(db, target=TARGET):
    rows = store.find_kernels(opened(db), [HASH], [target])
    return [KernelRecord(*(getattr(row, name) for name in KernelRecord.__dataclass_fields__)) for row in rows]


def execute(db, statement):
    """Behind the product's back: this neither checks nor creates the schema."""
    with opened(db)._backend.writing() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def table_names(db):
    with opened(db).reading() as connection:
        return sa.inspect(connection).get_table_names()
