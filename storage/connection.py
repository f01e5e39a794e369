"""Finding, opening and creating a kernel database."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import sqlalchemy as sa

from cinn_ray.errors import DatabaseError
from cinn_ray.storage.schema import SCHEMA_VERSION, VERSION_TABLE, metadata

Location: TypeAlias = str | os.PathLike[str] | None

_BUSY_SECONDS = 120


def resolve_url(location: Location) -> sa.URL:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    text = os.fspath(location or os.environ.get("CINN_RAY_DB") or cache / "cinn-ray" / "kernels.db")
    if "://" not in text:
        return sa.URL.create("sqlite", database=str(Path(text).expanduser().absolute()))
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError) as error:
        raise DatabaseError("The database must be a path, or a URL such as sqlite:///kernels.db.") from error
    if url.get_backend_name() != "sqlite":
        raise DatabaseError(
            f"This release stores kernels in SQLite only, not in {url.get_backend_name()}. Give a file's path."
        )
    if url.database in (None, "", ":memory:"):
        raise DatabaseError("A database in memory would be lost when this process ends. Give a file's path.")
    return url


class Database:
    """Reading never creates or changes anything; the first write does.

    SQLite keeps its rollback journal. A database in WAL mode cannot be read from a read-only folder, and copying
    its one file can miss rows.
    """

    def __init__(self, location: Location) -> None:
        url = resolve_url(location)
        self.path = Path(url.database or "").resolve()
        self._is_current = False
        self._reader = sa.create_engine("sqlite://", creator=lambda: self._connect("rw"), poolclass=sa.NullPool)
        self._writer = sa.create_engine("sqlite://", creator=lambda: self._connect("rwc"), poolclass=sa.NullPool)

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        """Whether there is anything to read. Raises for a database that this release cannot use."""
        if not self._is_current and self.path.exists():
            with self.reading() as connection:
                self._is_current = self._has_schema(connection)
        return self._is_current

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._explained("read"), self._reader.connect() as connection:
            connection.exec_driver_sql("BEGIN")  # One snapshot for all that is read together.
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._explained("write to"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._writer.begin() as connection:
                # A read that later becomes a write fails at once beside another writer, whatever the timeout.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                if not self._is_current and not self._has_schema(connection):
                    _migrate(connection)
                yield connection
            self._is_current = True

    def _connect(self, mode: str) -> sqlite3.Connection:
        # "rw" opens a read-only file read-only, and unlike "ro" can undo what a killed writer left half done.
        return sqlite3.connect(f"{self.path.as_uri()}?mode={mode}", _BUSY_SECONDS, isolation_level=None, uri=True)

    def _has_schema(self, connection: sa.Connection) -> bool:
        tables = set(sa.inspect(connection).get_table_names())
        if VERSION_TABLE not in tables:
            if taken := sorted(tables & metadata.tables.keys()):
                raise DatabaseError(
                    f"{self} is another program's database, with a table {taken[0]!r}. Choose another file."
                )
            return False
        version = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
        if version != SCHEMA_VERSION:
            raise DatabaseError(
                f"{self} has schema version {version}, and this release of cinn-ray knows only {SCHEMA_VERSION}. "
                "Upgrade cinn-ray, or choose another database."
            )
        return True

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, OSError) as error:
            cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error.strerror
            raise DatabaseError(f"Cannot {action} the kernel database {self}: {cause}.") from error


def _migrate(connection: sa.Connection) -> None:
    from alembic import command, config  # Slow to import, and serving never needs it.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "cinn_ray.storage:migrations")
    command.upgrade(settings, "head")
