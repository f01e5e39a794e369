"""What this user may do with a database, found without creating or changing anything."""

import os
from pathlib import Path

import sqlalchemy as sa

from cinn_ray.storage import schema
from cinn_ray.storage.connection import Database
from cinn_ray.storage.location import Location, resolve


def count_kernels(database: Database) -> int:
    with database.reading() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(schema.kernels)).scalar_one()


def obstacle_to_writing(database: Database, location: Location) -> str | None:
    """Why a write would be refused, or for a database that does not exist yet, its creation."""
    place = resolve(location)
    return _on_disk(place) if isinstance(place, Path) else _on_server(database)


def _on_disk(path: Path) -> str | None:
    if path.exists() and not os.access(path, os.W_OK, effective_ids=True):
        return "the file may not be written"
    # An existing file needs its folder too, for the journal.
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir():
        return f"{folder} is not a folder"
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        return f"the folder {folder} may not be written"
    room = os.statvfs(folder)
    return f"the disk of {folder} is full" if room.f_blocks and not room.f_bavail else None


def _on_server(database: Database) -> str | None:
    exists, call = database.exists(), sa.func
    with database.reading() as connection:
        if connection.scalar(sa.select(call.pg_is_in_recovery())):
            return "the server is a standby"
        if connection.scalar(sa.select(call.current_setting("default_transaction_read_only"))) == "on":
            return "default_transaction_read_only is on"
        if not exists:
            may_create = connection.scalar(sa.select(call.has_schema_privilege(call.current_schema(), "CREATE")))
            return None if may_create else "this role may not create tables"
        for table in sorted(schema.metadata.tables.keys() & sa.inspect(connection).get_table_names()):
            for right in ("INSERT", "UPDATE", "DELETE"):
                if not connection.scalar(sa.select(call.has_table_privilege(table, right))):
                    return f"this role lacks {right} on the table {table}"
    return None
