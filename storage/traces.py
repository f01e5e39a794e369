"""Storing and finding the traces of `torch.compile`, which are rows of the plans table."""

import json

from cinn_ray.formats.plan import Plan
from cinn_ray.formats.trace import Trace
from cinn_ray.formats.versions import REVISION
from cinn_ray.storage.connection import Database
from cinn_ray.storage.raw_sql import digest
from cinn_ray.storage.serving import PlanEntry, plans_of_graph


def find_traces(database: Database, key: str) -> list[Trace]:
    """Return the intact traces under a key. They differ in their guards."""
    entries = plans_of_graph(database, key)
    return [entry.plan["trace"] for entry in entries if entry.revision == REVISION and "trace" in entry.plan]


def save_trace(database: Database, name: str, key: str, trace: Trace) -> None:
    """Store a trace, and give its name to the stored plans of its parts, which another module may have made."""
    import sqlalchemy as sa  # A warm start only reads.

    from cinn_ray.storage import schema
    from cinn_ray.storage.plans import put_plan
    from cinn_ray.storage.rows import put, rows_with

    plan = Plan(
        dims=[], formulas=[], inputs=[], outputs=[], requirements=[], buffers=[], preparation=[], steps=[], trace=trace
    )
    entry = PlanEntry(name, key, {"guards": digest(json.dumps([trace["guards"], trace["floats"]]))}, plan)
    parts = sa.select(schema.plans.c.graph_hash, schema.plans.c.constants_hash).distinct()

    def write(connection: sa.Connection) -> None:
        put_plan(connection, entry, {})
        for owner in rows_with(connection, parts, schema.plans.c.graph_hash, trace["part_keys"]):
            put(connection, schema.aliases, owner | {"model": name})

    database.require_no_bundle()
    database.write(write)
