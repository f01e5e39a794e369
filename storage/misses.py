"""Listing and forgetting the shapes at which servers ran untuned kernels. `recording.py` stores them."""

import json
from collections.abc import Collection
from functools import partial

import sqlalchemy as sa

from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.plans import list_models
from cinn_ray.storage.recording import Miss
from cinn_ray.storage.rows import Row, as_dicts, delete_rows, in_utc, put, timestamp
from cinn_ray.storage.schema import misses
from cinn_ray.storage.serving import ModelKey


@retried
def list_misses(database: Database) -> list[Miss]:
    """Return every recorded shape, the most used first."""
    if not database.exists():
        return []
    with database.reading() as connection:
        query = sa.select(misses).where(misses.c.calls > 0).order_by(misses.c.calls.desc(), *misses.primary_key)
        return [  # Inside the block, dims that do not parse become an error with the remedy.
            Miss(
                ModelKey(row.graph_hash, row.constants_hash),
                row.target,
                json.loads(row.dims),
                row.calls,
                timestamp(row.seen_at),
            )
            for row in connection.execute(query).all()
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
    """Delete these shapes. The one without dims loses only its calls, since it also says that its model is loaded."""

    def write(connection: sa.Connection) -> None:
        delete_rows(connection, misses, [miss.key for miss in tuned if miss.dims])
        for miss in (miss for miss in tuned if not miss.dims):
            connection.execute(sa.update(misses).filter_by(**miss.key).values(calls=0))

    if tuned:
        database.write(write)
