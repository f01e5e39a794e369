"""Finding out what this user may do with a database, without creating or changing anything."""

import os
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from cinn_ray.errors import ReadOnlyError
from cinn_ray.formats.versions import SCHEMA_VERSION
from cinn_ray.storage import schema
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.location import Location, resolve
from cinn_ray.util.units import counted


class _Right(NamedTuple):
    """A PostgreSQL privilege, such as SELECT on the table kernels."""

    action: str
    kind: str
    name: str


_ACTIONS = ("SELECT", "INSERT", "UPDATE", "DELETE")
_READ_TO_SERVE = {"plans", "fusion_groups", "kernels", "binaries", "runners", "checks", "probes", "signatures"}
_DELETE_MISSES = _Right("DELETE", "table", schema.misses.name)
_DELETE_LEASES = _Right("DELETE", "table", schema.leases.name)
_MAY_UPGRADE = (
    "SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE') "
    "FROM pg_class WHERE oid = to_regclass('kernels')"
)


def obstacle_to_writing(database: Database, location: Location) -> str | None:
    """Return why a write would be refused, or the creation of a database that does not exist yet."""
    place = resolve(location)
    return _obstacle_on_disk(place) if isinstance(place, Path) else _obstacle_on_server(database)


def _obstacle_on_disk(path: Path) -> str | None:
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


@retried
def _obstacle_on_server(database: Database) -> str | None:
    version = database.version()
    with database.reading() as connection:
        if connection.scalar(sa.select(sa.func.pg_is_in_recovery())):
            return "the server is a standby"
        if connection.scalar(sa.select(sa.func.current_setting("default_transaction_read_only"))) == "on":
            return "default_transaction_read_only is on"
        if version is None:
            may_create = connection.scalar(sa.select(sa.func.has_schema_privilege(sa.func.current_schema(), "CREATE")))
            return None if may_create else "this role may not create tables"
        lacking = _missing_rights(connection)
    return _describe_missing(lacking) if lacking else _obstacle_to_upgrading(database)


def _obstacle_to_upgrading(database: Database) -> str | None:
    """Return what to do if the schema is old and this role may not migrate it."""
    if database.version() == SCHEMA_VERSION or database.read(lambda it: it.exec_driver_sql(_MAY_UPGRADE).scalar()):
        return None
    upgrade = database.hint("db upgrade")
    return f"schema {database.version()} is old, so the tables' owner, with the right to create, must run {upgrade}"


def require_rights_to_store(database: Database, forgets_misses: bool = False) -> None:
    """Refuse a role that would be stopped only when it first stores a result, after the work for it."""
    _require(database, lambda it: _is_needed_to_store(it) or (forgets_misses and it == _DELETE_MISSES))


def require_rights_to_prune(database: Database) -> None:
    """Refuse a role that could delete only a part of what `db gc` removes."""
    _require(database, lambda it: it.action in ("SELECT", "DELETE") and it != _DELETE_LEASES)


def _require(database: Database, is_needed: Callable[[_Right], bool]) -> None:
    """Raise if a server's role lacks a right for which `is_needed` holds, or cannot upgrade an old schema."""
    if database.is_server and database.exists():
        problem = f"Cannot write to the kernel database {database}"
        if needed := list(filter(is_needed, database.read(_missing_rights))):
            raise ReadOnlyError(f"{problem}: {_describe_missing(needed)}. {_advice_to_grant(needed)}")
        if obstacle := _obstacle_to_upgrading(database):
            raise ReadOnlyError(f"{problem}: {obstacle}.")


def misconfiguration(database: Database) -> tuple[str, str] | None:
    """Return the fault and its remedy for a role that cannot serve, or that may add kernels and yet cannot warm."""
    if not (database.is_server and database.exists()):
        return None
    lacking = database.read(_missing_rights)
    if _Right("INSERT", "table", schema.kernels.name) in lacking:
        needed = [it for it in lacking if it.action == "SELECT" and it.name in _READ_TO_SERVE]
    else:
        needed = [it for it in lacking if _is_needed_to_store(it)]
    return (_describe_missing(needed), _advice_to_grant(needed)) if needed else None


def _missing_rights(connection: sa.Connection) -> list[_Right]:
    """Return every right on our tables and their sequence that this role does not hold."""
    lacking: list[_Right] = []
    for table in sorted(schema.metadata.tables.keys() & sa.inspect(connection).get_table_names()):
        held = connection.execute(sa.select(*(sa.func.has_table_privilege(table, it) for it in _ACTIONS))).one()
        lacking += (_Right(it, "table", table) for it, is_held in zip(_ACTIONS, held, strict=True) if not is_held)
    sequence = connection.scalar(sa.select(sa.func.pg_get_serial_sequence(schema.trials.name, "id")))
    # Either right allows nextval.
    if sequence and not connection.scalar(sa.select(sa.func.has_sequence_privilege(sequence, "USAGE, UPDATE"))):
        lacking.append(_Right("USAGE", "sequence", sequence))
    return lacking


def _is_needed_to_store(right: _Right) -> bool:
    if right.action == "DELETE":
        return right.name in ("kernels", "binaries", "runners", "leases", "jobs")
    return right.name != schema.misses.name and (right.action, right.name) != ("UPDATE", schema.trials.name)


def _describe_missing(lacking: Sequence[_Right]) -> str:
    first, *others = lacking
    more = f" and {counted(len(others), 'other right')}" if others else ""
    return f"this role lacks {first.action} on the {first.kind} {first.name}{more}"


def _advice_to_grant(lacking: Sequence[_Right]) -> str:
    statements = (
        f"GRANT {', '.join(it.action for it in rights)} ON {kind.upper()} {name} TO role;"
        for (kind, name), rights in groupby(lacking, key=lambda it: (it.kind, it.name))
    )
    return f"Have the owner run this, with the role's name: {' '.join(statements)}"
