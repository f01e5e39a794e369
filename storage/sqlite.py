"""Transactions on a SQLite file. Plain queries go without SQLAlchemy."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cinn_ray.storage.driver_errors import DriverFault
from cinn_ray.storage.journals import RolledBackCopy, journal_state
from cinn_ray.storage.raw_sql import Reader

if TYPE_CHECKING:
    import sqlalchemy as sa

# Only the serving wheel has this list of the statements that make an empty database. Its build runs the migrations.
EMPTY_SCHEMA = Path(__file__).with_name("empty_schema.json")

_BUNDLE_ID = int.from_bytes(b"CINB")  # A bundle has this as the application id in its header.
# A signed bundle has this as its application id and as its user version, so that one changed byte cannot hide its seal.
_SEALED_ID = int.from_bytes(b"CINS")
_UNSEAL = (f"PRAGMA application_id = {_BUNDLE_ID}", "PRAGMA user_version = 0")
# These are how rolling back a journal fails where the file, the journal or their folder may not be written.
_ROLLBACK_REFUSALS = ("SQLITE_READONLY_ROLLBACK", "SQLITE_CANTOPEN", "SQLITE_IOERR_DELETE")


def is_bundle(reader: Reader) -> bool:
    return reader.rows("PRAGMA application_id")[0][0] == _BUNDLE_ID or is_sealed(reader)


def is_sealed(reader: Reader) -> bool:
    return any(reader.rows(f"PRAGMA {name}")[0][0] == _SEALED_ID for name in ("application_id", "user_version"))


def mark_as_sealed(connection: sa.Connection) -> None:
    for name in ("application_id", "user_version"):
        connection.exec_driver_sql(f"PRAGMA {name} = {_SEALED_ID}")


def _begin_writing(writer: Reader) -> None:
    """Take the write lock. A signed bundle loses its seal, which would break, and its rows keep their signatures."""
    # A read that later becomes a write fails at once beside another writer, whatever the timeout.
    writer.run("BEGIN IMMEDIATE")
    for statement in _UNSEAL if is_sealed(writer) else ():
        writer.run(statement)


def mark_as_bundle(connection: sa.Connection, is_one: bool = True) -> None:
    connection.exec_driver_sql(f"PRAGMA application_id = {_BUNDLE_ID if is_one else 0}")


class SqliteFile:
    """The back end of a `Database` in a file.

    It keeps the rollback journal: a database in WAL mode cannot be read from a read-only folder, and copying its one
    file can miss rows.
    """

    now = "(julianday('now') - 2440587.5) * 86400"
    tables = "SELECT name FROM sqlite_master WHERE type = 'table'"
    has_connected = False  # There is no connection to lose, and so nothing to retry.

    def __init__(self, path: Path, wait_seconds: float) -> None:
        self.path, self._wait_seconds = path, wait_seconds
        self._copy: RolledBackCopy | None = None

    def may_exist(self) -> bool:
        return self.path.exists()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._reader.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def querying(self) -> Iterator[Reader]:
        with closing(self._connect_to_read("BEGIN")) as connection:
            yield Reader(connection.execute, is_server=False)

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._writer.begin() as connection:
            _begin_writing(Reader.on(connection))
            yield connection

    @contextmanager
    def executing(self) -> Iterator[Reader]:
        with closing(self._connect_to_write()) as connection, connection:
            writer = Reader(connection.execute, is_server=False)
            _begin_writing(writer)
            yield writer

    def close(self) -> None:
        """Drop the rolled-back copy, if there is one. No connection stays open between transactions."""
        self._copy = None

    def size(self, connection: sa.Connection) -> int:
        """Return the file's bytes, without its free pages."""
        query = (
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(connection.exec_driver_sql(query).scalar_one())

    def structural_faults(self, connection: sa.Connection) -> list[str]:
        try:
            found = connection.exec_driver_sql("PRAGMA quick_check(5)").scalars().all()
        except Exception as error:
            cause = _sqlite_error(error)
            if not cause or not _error_name(cause).startswith("SQLITE_CORRUPT"):
                raise
            found = [str(cause)]
        return [fault.splitlines()[-1] for fault in found if fault != "ok"]

    def compact(self, always: bool) -> None:
        with closing(self._connect(self.path, "rw")) as connection:
            if is_sealed(Reader(connection.execute, is_server=False)):  # Nothing has been removed from it.
                return
            if always or connection.execute("PRAGMA freelist_count").fetchone()[0]:
                connection.execute("VACUUM")

    def fault_of(self, error: Exception) -> DriverFault | None:
        """Return what an error means if it is SQLite's, and None for any other."""
        if not (cause := _sqlite_error(error)):
            return None
        return DriverFault(
            str(cause),
            # A quota or a limit on the size of files shows as a failed write.
            may_be_full=_error_name(cause) in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"),
            # On a read-only mount, it is the journal that cannot be opened.
            is_read_only=_error_name(cause).startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")),
            is_unreadable=_error_name(cause).startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")),
        )

    @cached_property
    def _reader(self) -> sa.Engine:
        return _engine(self._connect_to_read)

    @cached_property
    def _writer(self) -> sa.Engine:
        return _engine(self._connect_to_write)

    def _connect_to_write(self) -> sqlite3.Connection:
        with suppress(FileExistsError):  # A file in the folder's place shows as a database that cannot be opened.
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return self._connect(self.path, "rwc")

    def _connect_to_read(self, *statements: str) -> sqlite3.Connection:
        """Open the file and run the statements, or open a copy if a killed writer's journal cannot be rolled back.

        After a BEGIN among the statements, the connection holds its lock, so no journal can come in between.
        """
        while True:
            copy = self._copy if self._copy and self._copy.is_current else None
            # "rw" opens a read-only file read-only, and unlike "ro" can undo what a killed writer left half done.
            connection = self._connect(copy.path, "ro") if copy else self._connect(self.path, "rw")
            state = journal_state(self.path)
            try:
                for statement in (*statements, "PRAGMA schema_version"):
                    connection.execute(statement)
                return connection
            except sqlite3.Error as error:
                connection.close()
                if copy or _error_name(error) not in _ROLLBACK_REFUSALS or not (state or journal_state(self.path)):
                    raise
            self._copy = RolledBackCopy(self.path)

    def _connect(self, path: Path, mode: str) -> sqlite3.Connection:
        _refuse_one_byte(path)
        uri = f"{path.as_uri()}?mode={mode}"
        connection = sqlite3.connect(uri, self._wait_seconds, isolation_level=None, uri=True)
        connection.create_function("ln", 1, lambda value: value and math.log(value))  # Not every build has its own.
        return connection


def _engine(connect: Callable[[], sqlite3.Connection]) -> sa.Engine:
    from sqlalchemy import NullPool, create_engine

    # SQLAlchemy would pass its own record to a creator that can take an argument.
    return create_engine("sqlite://", creator=lambda: connect(), poolclass=NullPool)


def _refuse_one_byte(path: Path) -> None:
    """Fail on a file of one byte as SQLite does on a longer one. It would take this for empty, and overwrite it."""
    with suppress(OSError):  # SQLite creates the file, or says why it cannot.
        if path.stat().st_size == 1:
            error = sqlite3.DatabaseError("file is not a database")
            error.sqlite_errorname = "SQLITE_NOTADB"
            raise error


def _sqlite_error(error: Exception) -> sqlite3.Error | None:
    cause = getattr(error, "orig", error)  # SQLAlchemy wraps it.
    return cause if isinstance(cause, sqlite3.Error) else None


def _error_name(error: sqlite3.Error) -> str:
    return getattr(error, "sqlite_errorname", "")  # Errors of the Python module have none.
