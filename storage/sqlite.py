"""Transactions on a SQLite file."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

_BUNDLE_ID = int.from_bytes(b"CINB")  # In the header of a bundle.


def is_bundle(connection: sa.Connection) -> bool:
    return connection.exec_driver_sql("PRAGMA application_id").scalar() == _BUNDLE_ID


def mark_as_bundle(connection: sa.Connection, is_one: bool = True) -> None:
    connection.exec_driver_sql(f"PRAGMA application_id = {_BUNDLE_ID * is_one}")


class SqliteFile:
    """It keeps its rollback journal. A database in WAL mode cannot be read from a read-only folder, and copying
    its one file can miss rows.
    """

    now = "(julianday('now') - 2440587.5) * 86400"
    has_connected = False  # There is no connection to lose, and so nothing to retry.

    def __init__(self, path: Path, wait_seconds: float) -> None:
        self.path, self._wait_seconds = path, wait_seconds
        self._reader = sa.create_engine("sqlite://", creator=lambda: self._connect("rw"), poolclass=sa.NullPool)
        self._writer = sa.create_engine("sqlite://", creator=lambda: self._connect("rwc"), poolclass=sa.NullPool)

    def may_exist(self) -> bool:
        return self.path.exists()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._reader.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._writer.begin() as connection:
            # A read that later becomes a write fails at once beside another writer, whatever the timeout.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        """Nothing stays open between transactions."""

    def size(self, connection: sa.Connection) -> int:
        """Without free pages."""
        query = (
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return int(connection.exec_driver_sql(query).scalar_one())

    def structural_faults(self, connection: sa.Connection) -> list[str]:
        try:
            found = connection.exec_driver_sql("PRAGMA quick_check(5)").scalars().all()
        except sa.exc.DatabaseError as error:
            if not getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
                raise
            found = [str(error.orig)]
        return [fault.splitlines()[-1] for fault in found if fault != "ok"]

    def compact(self) -> None:
        with self._reader.connect() as connection:
            connection.exec_driver_sql("VACUUM")

    def is_lost(self, error: sa.exc.DBAPIError) -> bool:
        return False

    def may_be_full(self, error: sa.exc.DBAPIError) -> bool:
        # A quota or a limit on the size of files shows as a failed write.
        return getattr(error.orig, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_WRITE")

    def is_read_only(self, error: sa.exc.DBAPIError) -> bool:
        # On a read-only mount, it is the journal that cannot be opened.
        return getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN"))

    def _connect(self, mode: str) -> sqlite3.Connection:
        # "rw" opens a read-only file read-only, and unlike "ro" can undo what a killed writer left half done.
        uri = f"{self.path.as_uri()}?mode={mode}"
        connection = sqlite3.connect(uri, self._wait_seconds, isolation_level=None, uri=True)
        connection.create_function("ln", 1, lambda value: value and math.log(value))  # Not every build has its own.
        return connection
