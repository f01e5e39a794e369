"""Storing the shapes at which servers ran untuned kernels, and how often."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.plans import list_models, model_columns, put_plan
from cinn_ray.storage.rows import Row, as_dicts, delete_rows, in_utc, put, timestamp
from cinn_ray.storage.schema import misses, plans
from cinn_ray.storage.serving import ModelKey, PlanEntry


@dataclass(frozen=True)
class Miss:
    """A shape at which a model ran untuned on a target, with the number of such calls."""

    model: ModelKey
    target: str
    dims: Mapping[str, int]
    calls: int
    seen_at: str = ""

    @property
    def key(self) -> Row:
        return model_columns(self.model) | {"target": self.target, "dims": json.dumps(self.dims)}


def add_misses(database: Database, entry: PlanEntry, records: Mapping[str, str], counted: Collection[Miss]) -> None:
    """Add to the counts of these shapes, and store their plan if it is not there.

    This is never retried: it would count twice, and hold up an exit.
    """
    with database.writing() as connection:
        if connection.scalar(sa.select(plans.c.revision).filter_by(**model_columns(entry.key)).limit(1)) is None:
            put_plan(connection, entry, records)
        for miss in counted:
            more = sa.update(misses).filter_by(**miss.key).values(calls=misses.c.calls + miss.calls)
            if not connection.execute(more.values(seen_at=sa.func.now())).rowcount:
                connection.execute(sa.insert(misses).values(**miss.key, calls=miss.calls, seen_at=sa.func.now()))


@retried
def list_misses(database: Database) -> list[Miss]:
    """Return every recorded shape, the most used first."""
    if not database.exists():
        return []
    with database.reading() as connection:
        query = sa.select(misses).where(misses.c.calls > 0).order_by(misses.c.calls.desc(), *misses.primary_key)
        rows = as_dicts(connection.execute(query))
    return [
        Miss(
            ModelKey(row["graph_hash"], row["constants_hash"]),
            row["target"],
            json.loads(row["dims"]),
            row["calls"],
            timestamp(row["seen_at"]),
        )
        for row in rows
    ]


def copy_uses(source: Database, destination: Database) -> None:
    """Copy the rows without calls, which say that a server has a model loaded, for the models that both know."""

    def read_uses(connection: sa.Connection) -> dict[tuple[str, ...], Row]:
        rows = as_dicts(connection.execute(sa.select(misses).filter_by(dims="{}")))
        return {(row["graph_hash"], row["constants_hash"], row["target"]): row for row in rows}

    if not (source.exists() and destination.exists()) or not (uses := source.read(read_uses)):
        return
    known, stored = destination.read(read_uses), {model.key for model in list_models(destination)}
    for key, row in uses.items():
        old, seen_at = known.get(key), in_utc(row["seen_at"])
        if key[:2] in stored and (not old or in_utc(old["seen_at"]) < seen_at):
            destination.write(partial(put, table=misses, row=(old or row | {"calls": 0}) | {"seen_at": seen_at}))


def forget_misses(database: Database, tuned: Collection[Miss]) -> None:
    if tuned:
        database.write(lambda connection: delete_rows(connection, misses, [miss.key for miss in tuned]))
