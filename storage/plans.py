"""Storing and listing plans, the models that they stand for, and the records of their groups."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from cinn_ray.formats.plan import SESSION
from cinn_ray.formats.precision import name_with_precision
from cinn_ray.formats.records import UNNAMED, shown_name
from cinn_ray.formats.statements import plan_statement
from cinn_ray.formats.versions import REVISION
from cinn_ray.storage import schema
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.raw_sql import digest
from cinn_ray.storage.rows import Row, in_utc, put, put_groups
from cinn_ray.storage.serving import ModelKey, PlanEntry, key_of, plans_of, read_records
from cinn_ray.storage.signing import sign

_MAX_DATE_LAG_SECONDS = 3600


@dataclass(frozen=True)
class StoredModel:
    """A model that has a stored plan. Files that differ only in their weights are one model, with several names."""

    key: ModelKey
    names: list[str]
    warmed_at: datetime
    sessions_of: ModelKey | None = None  # It is the second plan of this decoder.

    @property
    def id(self) -> str:
        return model_id(self.key)

    @property
    def label(self) -> str:
        return name_with_precision(shown_name(self.names[0]), self.key.graph_hash)


def model_id(key: ModelKey) -> str:
    """Return the short id by which users name a stored model."""
    return key.graph_hash[:6] + key.constants_hash[:6]


def hashes_in(text: str) -> set[str]:
    """Return the hashes of the groups and leaves in a plan of any format, without the time that parsing takes."""
    return set(re.findall(r'"fusion_hash":"([0-9a-f]+)"', text))


def is_intact(row: Mapping[str, Any]) -> bool:
    """Return whether a row of the plans table still has its checksum."""
    return bool(digest(row["plan"]) == row["checksum"])


def has_plans(database: Database, graph_hash: str) -> bool:
    """Return whether this revision has stored any plan of the graph."""
    query = sa.select(schema.plans.c.revision).filter_by(graph_hash=graph_hash, revision=REVISION).limit(1)
    return database.exists() and database.read(lambda connection: connection.scalar(query)) is not None


@retried
def groups_of(database: Database, keys: Collection[ModelKey]) -> set[str]:
    """Return the hashes of the groups and leaves in these models' plans, of every revision."""
    query = sa.select(schema.plans.c.plan)
    with database.reading() as connection:
        texts = (text for key in keys for text in connection.scalars(query.filter_by(**model_columns(key))))
        return {name for text in texts for name in hashes_in(str(text))}


@retried
def list_models(database: Database) -> list[StoredModel]:
    """Return every model that has a plan, with all the names that it was warmed under, sorted by name."""
    table = schema.plans
    text = sa.cast(table.c.constants, sa.Text)
    names: dict[ModelKey, set[str]] = {}
    dates: dict[ModelKey, datetime] = {}
    query = sa.select(table.c.graph_hash, table.c.constants_hash, table.c.model, table.c.created_at, text)
    decoders: dict[ModelKey, ModelKey] = {}
    with database.reading() as connection:
        for graph, constants, name, date, digests in connection.execute(query.order_by(table.c.created_at)):
            key = ModelKey(graph, constants)
            names.setdefault(key, set()).add(name)
            dates[key] = in_utc(date)
            if f'"{SESSION}"' in digests:
                decoders[key] = key_of(graph, {it: value for it, value in json.loads(digests).items() if it != SESSION})
        for graph, constants, name in connection.execute(sa.select(schema.aliases)):
            names.get(ModelKey(graph, constants), set()).add(name)
    models = (StoredModel(key, sorted(names[key]), dates[key], decoders.get(key)) for key in names)
    return sorted(models, key=lambda it: (it.names, it.key))


@retried
def is_fresh(database: Database, entry: PlanEntry) -> bool:
    """Return whether saving the plan would change only its date, and that by less than an hour."""
    if not database.exists():
        return False
    table, text, owner = schema.plans, entry.text, model_columns(entry.key)
    query = sa.select(table.c.plan, table.c.created_at, database.now.label("now"))
    named = sa.select(schema.aliases.c.model).filter_by(**owner, model=entry.model)
    with database.reading() as connection:
        row = connection.execute(query.filter_by(**owner, revision=entry.revision, checksum=digest(text))).first()
        if not row or row.plan != text or row.now - in_utc(row.created_at).timestamp() > _MAX_DATE_LAG_SECONDS:
            return False
        if entry.model != UNNAMED and connection.scalar(named) is None:
            return False
    hashes = hashes_in(text)
    return read_records(database, hashes).keys() == hashes


def save_plan(database: Database, entry: PlanEntry, records: Mapping[str, str]) -> None:
    """Store a plan in a transaction of its own. Saving it again marks it as in use."""
    database.write(lambda connection: put_plan(connection, entry, records))


def sign_plan(database: Database, entry: PlanEntry) -> None:
    """Have the database's signer sign a plan, unless a trusted key has.

    A job's plans are its own or were signed already, since it reads no others.
    """
    if database.signer and not any(each.revision == entry.revision for each in plans_of(database, entry.key)):
        statement = plan_statement(entry.graph_hash, entry.constants, entry.revision, digest(entry.text))
        database.write(lambda connection: sign(connection, database, [(statement,)]))


def put_plan(connection: sa.Connection, entry: PlanEntry, records: Mapping[str, str]) -> None:
    """Store a plan with its model's name and its records, so that it can be tuned without its model.

    `records` maps the record of each group and leaf to its summary.
    """
    table, text, owner = schema.plans, entry.text, model_columns(entry.key)
    key = owner | {"revision": entry.revision}
    old = connection.execute(sa.select(table.c.model, table.c.format, table.c.checksum).filter_by(**key)).first()
    row = {
        # The release that stored this very plan must still find it.
        "format": old.format if old and old.checksum == digest(text) else entry.format,
        "model": old.model if old else entry.model,
        "constants": entry.constants,
        "plan": text,
        "checksum": digest(text),
    }
    put(connection, table, key | row)
    if entry.model != UNNAMED:
        put(connection, schema.aliases, owner | {"model": entry.model})
    put_groups(
        connection, [{"fusion_hash": digest(each), "record": each, "summary": records[each]} for each in records]
    )


def delete_model(connection: sa.Connection, key: ModelKey) -> None:
    """Delete a model's plans, names and recorded shapes. Its groups stay."""
    for table in (schema.plans, schema.aliases, schema.misses):
        connection.execute(sa.delete(table).filter_by(**model_columns(key)))


def model_columns(key: ModelKey) -> Row:
    """Return a model's key as the columns that hold it in the plans, aliases and misses tables."""
    return key._asdict()
