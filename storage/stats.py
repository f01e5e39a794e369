"""Counting what a database holds, for `db stats` and `doctor`."""

import math

import sqlalchemy as sa

from cinn_ray.formats.versions import DROPPED_ABI
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.modules import as_listed
from cinn_ray.storage.plans import list_models
from cinn_ray.storage.rows import Row, as_dicts
from cinn_ray.storage.schema import binaries, kernels, misses, trials

TARGET_FIELDS = (
    "target",
    "revision",
    "device",
    "threads",
    "kernels",
    "tuned",
    "inherited",
    "untuned",
    "pinned",
    "gain",
)


@retried
def count_contents(database: Database) -> Row:
    """Return the totals, and the kernel counts and mean gain for each target, revision, device and thread count."""
    database.require()
    column, count = kernels.c, sa.func.count()
    grouping = column.target, column.revision, column.device, column.threads
    by_target = sa.select(
        *grouping,
        count.label("kernels"),
        *(_count_where(column.status == status).label(status) for status in ("tuned", "inherited", "untuned")),
        _count_where(column.pinned == sa.true()).label("pinned"),
        sa.func.avg(sa.func.ln(column.default_time_us / column.time_us)).label("gain"),
    )
    with database.reading() as connection:
        targets = as_dicts(connection.execute(by_target.where(column.abi != DROPPED_ABI).group_by(*grouping)))
        counts = {
            "groups": connection.scalar(sa.select(sa.func.count(column.fusion_hash.distinct()))),
            "kernels": sum(row["kernels"] for row in targets),
            "binaries": connection.scalar(sa.select(count).select_from(binaries)),
            "trials": connection.scalar(sa.select(count).select_from(trials)),
            "misses": connection.scalar(sa.select(count).select_from(misses).where(misses.c.calls > 0)),
        }
    targets.sort(key=lambda row: (row["target"], row["revision"], row["device"] or "", row["threads"] or 0))
    return {
        "database": str(database),
        "schema": database.version(),
        "bytes": database.size(),
        "models": len(as_listed(list_models(database))),
        **counts,
        "targets": [row | {"gain": None if row["gain"] is None else math.exp(row["gain"])} for row in targets],
    }


@retried
def count_kernels(database: Database) -> int:
    with database.reading() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(kernels)).scalar_one()


def _count_where(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    """Count the rows that meet a condition. SQLite has FILTER only from 3.30 on, and RHEL 8 has 3.26."""
    return sa.func.count(sa.case((condition, 1)))


@retried
def stored_revisions(database: Database) -> list[int]:
    with database.reading() as connection:
        return sorted(connection.scalars(sa.select(kernels.c.revision).distinct()))
