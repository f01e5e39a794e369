"""Writing the shapes that a server has counted. It is plain SQL, so for a file it needs no SQLAlchemy."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cinn_ray.formats.records import UNNAMED
from cinn_ray.storage.connection import Database
from cinn_ray.storage.raw_sql import Reader, digest, storable
from cinn_ray.storage.serving import ModelKey, PlanEntry

_ADD_MISS = (
    "INSERT INTO misses (graph_hash, constants_hash, target, dims, calls, seen_at) VALUES (?, CURRENT_TIMESTAMP) "
    "ON CONFLICT (graph_hash, constants_hash, target, dims) "
    "DO UPDATE SET calls = misses.calls + excluded.calls, seen_at = excluded.seen_at"
)
_ADD_PLAN = (
    "INSERT INTO plans (graph_hash, constants_hash, revision, format, model, constants, plan, checksum, created_at) "
    "VALUES (?, CURRENT_TIMESTAMP)"
)
_ADD_ALIAS = "INSERT INTO aliases (graph_hash, constants_hash, model) VALUES (?) ON CONFLICT DO NOTHING"
_ADD_GROUP = "INSERT INTO fusion_groups (fusion_hash, record, summary) VALUES (?) ON CONFLICT DO NOTHING"


@dataclass(frozen=True)
class Miss:
    """A shape at which a model ran untuned on a target, with the number of such calls."""

    model: ModelKey
    target: str
    dims: Mapping[str, int]
    calls: int
    seen_at: str = ""

    @property
    def key(self) -> dict[str, str]:
        return self.model._asdict() | {"target": self.target, "dims": json.dumps(self.dims)}


def add_misses(database: Database, entry: PlanEntry, records: Mapping[str, str], counted: Collection[Miss]) -> None:
    """Add to the counts of these shapes, and store their plan if it is not there.

    This is never retried: it would count twice, and hold up an exit.
    """
    with database.executing() as writer:
        if not writer.rows("SELECT 1 FROM plans WHERE graph_hash = ? AND constants_hash = ? LIMIT 1", *entry.key):
            _add_plan(writer, entry, records)
        for miss in counted:
            writer.run(_ADD_MISS, [*miss.key.values(), miss.calls])


def _add_plan(writer: Reader, entry: PlanEntry, records: Mapping[str, str]) -> None:
    """Store a new model's plan, name and records, so that its shapes can be tuned without its file."""
    name, text = storable(entry.model), entry.text
    writer.run(
        _ADD_PLAN, [*entry.key, entry.revision, entry.format, name, json.dumps(entry.constants), text, digest(text)]
    )
    if name != UNNAMED:
        writer.run(_ADD_ALIAS, [*entry.key, name])
    for record, summary in records.items():
        writer.run(_ADD_GROUP, [digest(record), record, summary])
