"""Opening, creating and upgrading a kernel database. SQLAlchemy is imported only once it is needed."""

from __future__ import annotations

import errno
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from cinn_ray.errors import ConnectionLostError, DatabaseError, ReadOnlyError
from cinn_ray.errors.quoting import command
from cinn_ray.formats.versions import KNOWN_VERSIONS, SCHEMA_VERSION, VERSION_TABLE
from cinn_ray.storage.location import Location as Location
from cinn_ray.storage.location import ServerAddress, resolve
from cinn_ray.storage.raw_sql import Reader
from cinn_ray.storage.seals import check_seal
from cinn_ray.storage.sqlite import EMPTY_SCHEMA, SqliteFile, is_bundle, is_sealed, mark_as_bundle
from cinn_ray.util.forking import delaying_fork
from cinn_ray.util.installation import install_command, lacking
from cinn_ray.util.keys import SigningKey, TrustedKeys, trusted_keys

if TYPE_CHECKING:
    import sqlalchemy as sa

RETRY_SECONDS = 120.0  # This is enough for a server to restart or fail over.
_MAX_PAUSE_SECONDS = 2.0

_P = ParamSpec("_P")
_T = TypeVar("_T")

_migrating = threading.Lock()  # Alembic keeps the connection that it works on in its modules' globals.
# The thread that may hold it does not exist in a child.
os.register_at_fork(after_in_child=lambda: _migrating.release() if _migrating.locked() else None)


class Database:
    """A kernel database, in a SQLite file or on a PostgreSQL server.

    Reading never creates or changes anything; the first write does. Writers take turns under one lock.
    """

    def __init__(self, location: Location, file_wait_seconds: float = 120, shown_as: Path | None = None) -> None:
        """Connect to nothing yet. Messages call a draft `shown_as`, the file that it will become."""
        place = resolve(location)
        self._version: str | None = None
        self.signer: SigningKey | None = None  # A job signs what it stores with this.
        if isinstance(place, ServerAddress):
            if lacking("sqlalchemy"):
                raise DatabaseError(f"PostgreSQL needs its driver: {install_command('postgres')}")
            from cinn_ray.storage.postgres import PostgresServer

            self._backend: PostgresServer | SqliteFile = PostgresServer(place)
            self.is_server, self._secrets = True, sorted(place.secrets)
            self._name = place.url
        else:
            self._backend = SqliteFile(place, file_wait_seconds)
            self.is_server, self._secrets = False, []
            self._name = str(shown_as or place)
        self.has_password, self._retries = bool(self._secrets), True

    def __str__(self) -> str:
        return self._name

    def without_retries(self) -> Database:
        """Return the same database for a caller that would rather hear at once that its server is lost."""
        twin = copy(self)
        twin._retries, twin._version = False, None  # It may have been upgraded since this one last looked.
        return twin

    def hint(self, words: str) -> str:
        """Return a command to suggest in a message. It has --db, or it would act on the default database."""
        return f"`cinn-ray {words} {command('--db', self)}`"

    @property
    def secrets_left_out(self) -> str:
        """Name the secrets that the public URL lacks, and where to give them."""
        return " and ".join(
            "the password, in PGPASSWORD or PGPASSFILE"
            if name == "password"
            else f"{name}, in the service file that PGSERVICE and PGSERVICEFILE name"
            for name in self._secrets
        )

    @property
    def public_url(self) -> str:
        """The database's URL without its secrets, which is safe to print or send."""
        from sqlalchemy import URL

        return self._name if self.is_server else URL.create("sqlite", database=self._name).render_as_string()

    @property
    def now(self) -> sa.ColumnElement[float]:
        """The SQL for the seconds since 1970 on the database's clock, the only clock that all its users share."""
        from sqlalchemy import Double, literal_column

        return literal_column(f"({self._backend.now})", Double)

    def exists(self) -> bool:
        """Return whether there is anything to read. Raise for a database that this release cannot use."""
        return self.version() is not None

    def version(self) -> str | None:
        """Return the schema version as last seen, or None if the tables have not been created."""

        def look() -> str | None:
            with self.querying() as reader:
                return self._read_version(reader)

        if self._version is None and self._backend.may_exist():
            self._version = self.retry(look)
        return self._version

    def require(self) -> None:
        if not self.exists():
            raise DatabaseError(f"There is no kernel database at {self}. {self.hint('warm MODEL')} creates one.")

    @property
    def trusted_keys(self) -> TrustedKeys | None:
        """The keys of which one must have signed any code that is read, or None if none need have.

        A job that signs always has some, since it would otherwise put its name to whatever it found.
        """
        keys = trusted_keys()
        return frozenset({self.signer.public, *(keys or ())}) if self.signer else keys

    def check_trust(self) -> TrustedKeys | None:
        """Return the trusted keys. If there are any, first refuse a signed bundle that has changed."""
        keys = self.trusted_keys
        if keys is not None:
            self.check_seal(None if self.signer else keys)
        return keys

    def check_seal(self, keys: TrustedKeys | None) -> None:
        """If this is a signed bundle, raise unless each byte is as it was signed, and by one of the keys if given."""
        if isinstance(self._backend, SqliteFile) and self._backend.may_exist():
            with self.querying() as reader:
                if is_sealed(reader):
                    check_seal(self._backend.path, keys)

    def require_no_bundle(self) -> None:
        if self.is_bundle:
            raise ReadOnlyError(f"{self} is a bundle, which serving never writes to.")

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Open a read-only transaction, so that all that is read together comes from one snapshot."""
        with self._translating_errors("read"), self._backend.reading() as connection:
            yield connection

    @contextmanager
    def querying(self) -> Iterator[Reader]:
        """Open a read-only transaction for plain SQL, which on a file needs no SQLAlchemy."""
        with self._translating_errors("read"), self._backend.querying() as reader:
            yield reader

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Open a write transaction. It first creates the tables, or migrates those of an older release."""
        version = self._version
        try:
            with self._translating_errors("write to"), self._backend.writing() as connection:
                if version != SCHEMA_VERSION:
                    version = self._version = self._read_version(Reader.on(connection))
                if version != SCHEMA_VERSION:
                    _migrate(connection)
                    self._version = SCHEMA_VERSION
                yield connection
        except BaseException:
            self._version = version  # A migration is undone with the rest.
            raise

    @contextmanager
    def executing(self) -> Iterator[Reader]:
        """Open a write transaction for plain SQL. The serving wheel can create a file so, and migrates nothing."""
        if not lacking("alembic", "sqlalchemy") and self._version != SCHEMA_VERSION:
            with self.writing() as connection:
                yield Reader.on(connection)
            return
        with self._translating_errors("write to"), self._backend.executing() as writer:
            version = self._read_version(writer)
            if version is None and not self.is_server:
                for statement in json.loads(EMPTY_SCHEMA.read_text("utf-8")):
                    writer.execute(statement, ())
            elif version != SCHEMA_VERSION:
                raise ReadOnlyError(f"{self} needs {self.hint('db upgrade')} before the serving wheel can write to it.")
            yield writer

    def read(self, operation: Callable[[sa.Connection], _T]) -> _T:
        """Run the operation in a read-only transaction, and again if the connection is lost."""
        return self.retry(lambda: _run_in(self.reading(), operation))

    def write(self, operation: Callable[[sa.Connection], _T]) -> _T:
        """Run the operation in a write transaction, and again if the connection is lost. It must be idempotent."""
        return self.retry(lambda: _run_in(self.writing(), operation))

    def remove(self, operation: Callable[[sa.Connection], _T]) -> _T:
        """Write with an operation that returns what it removed, which is false if that was nothing.

        If a commit's answer is lost, the next attempt finds nothing left, so the earlier result is the true one.
        """
        results: list[_T] = []
        self.write(lambda connection: results.append(operation(connection)))
        return next(filter(None, reversed(results)), results[-1])

    def retry(self, operation: Callable[[], _T]) -> _T:
        """Repeat the operation while a server that was once reached is lost.

        A commit can be lost with the server, or only the answer to it.
        """
        deadline, pause = None, 0.0
        while True:
            try:
                return operation()
            except ConnectionLostError as error:
                if not (self._retries and self._backend.has_connected):
                    raise
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                if time.monotonic() >= deadline:
                    raise DatabaseError(f"{error} Gave up after trying for {RETRY_SECONDS:g} s.") from error
            time.sleep(pause)  # The first pause is 0, since an idle connection may simply have been cut.
            pause = min(2 * pause + 0.05, _MAX_PAUSE_SECONDS)

    @property
    def is_bundle(self) -> bool:
        if self.is_server or not self.exists():
            return False
        with self.querying() as reader:
            return is_bundle(reader)

    def stop_being_a_bundle(self) -> None:
        """Remove the mark of a bundle that is about to hold more than its source, so that no export replaces it."""
        if self.is_bundle:
            self.write(lambda connection: mark_as_bundle(connection, False))

    def size(self) -> int:
        """Return the bytes that the database takes, without a file's free pages."""
        return self.read(self._backend.size)

    def structural_faults(self) -> list[str]:
        """Return what SQLite's own integrity check finds wrong with the file."""
        return self.read(self._backend.structural_faults)

    @property
    def is_own_file(self) -> bool:
        """Whether it is a file with no tables but ours, so that its size is ours and we may rewrite it."""
        from cinn_ray.storage.schema import metadata

        if self.is_server:
            return False
        with self.querying() as reader:
            tables = {name for (name,) in reader.rows(self._backend.tables) if not name.startswith("sqlite_")}
        return tables <= {VERSION_TABLE, *metadata.tables}

    def compact(self, always: bool = False) -> None:
        """Return freed space to the disk. Unless `always`, that is only done if whole pages are free.

        A server or a shared file reuses the space instead, since VACUUM may renumber an application's rows.
        """
        if isinstance(self._backend, SqliteFile) and self.is_own_file:
            with self._translating_errors("compact"):
                self._backend.compact(always)

    def close(self) -> None:
        """Drop the idle connection now, rather than with this object. Later use opens another."""
        self._backend.close()

    def _read_version(self, reader: Reader) -> str | None:
        """Return the stored schema version, or None without tables. Raise for one that this release cannot use."""
        tables = {name for (name,) in reader.rows(self._backend.tables)}
        if not tables:
            return None
        if VERSION_TABLE not in tables:
            if lacking("sqlalchemy"):
                raise DatabaseError(f"{self} holds another program's tables, and none of ours. Choose another.")
            from cinn_ray.storage.schema import metadata

            if taken := sorted(tables & metadata.tables.keys()):
                raise DatabaseError(f"{self} is another program's database, with a table {taken[0]!r}. Choose another.")
            return None
        version = next((each for (each,) in reader.rows(f"SELECT version_num FROM {VERSION_TABLE}")), None)
        if version in ("0001", "0002"):
            raise DatabaseError(
                f"{self} has schema version {version}, which is from before the first release of cinn-ray. "
                "Remove it or choose another database, and warm your models again."
            )
        if version not in KNOWN_VERSIONS:
            raise DatabaseError(
                f"{self} has schema version {version}, and this release of cinn-ray knows none after {SCHEMA_VERSION}. "
                "Upgrade cinn-ray, or choose another database."
            )
        return str(version)

    @contextmanager
    def _translating_errors(self, action: str) -> Iterator[None]:
        """Raise what the driver or the OS raises in the block as a `DatabaseError` that says which `action` failed."""
        problem = f"Cannot {action} the kernel database {self}"
        try:
            # A child that was forked inside a transaction would take SQLite's file for locked, for ever.
            with nullcontext() if self.is_server else delaying_fork():
                yield
        except json.JSONDecodeError as error:
            raise DatabaseError(
                f"{problem}: a row has been altered. {self.hint('db verify --repair')} drops it."
            ) from error
        except UnicodeEncodeError as error:
            raise DatabaseError(f"{problem}: a name that was given is not UTF-8 text. Spell it anew.") from error
        except OSError as error:
            is_refusal = error.errno in (errno.EACCES, errno.EROFS)
            raise (ReadOnlyError if is_refusal else DatabaseError)(f"{problem}: {error.strerror}.") from error
        except Exception as error:
            if not (fault := self._backend.fault_of(error)):
                raise
            raise fault.explain(problem) from error


def _run_in(transaction: AbstractContextManager[sa.Connection], operation: Callable[[sa.Connection], _T]) -> _T:
    with transaction as connection:
        return operation(connection)


def retried(function: Callable[Concatenate[Database, _P], _T]) -> Callable[Concatenate[Database, _P], _T]:
    """Decorate an idempotent function, so that it is repeated while its database's server is lost."""

    @wraps(function)
    def run(database: Database, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return database.retry(lambda: function(database, *args, **kwargs))

    return run


@retried
def upgrade_schema(database: Database) -> None:
    if database.version() != SCHEMA_VERSION:
        with database.writing():
            pass


def _migrate(connection: sa.Connection) -> None:
    """Create the tables or bring them to the newest schema, inside the connection's transaction."""
    with _migrating:
        from alembic import command, config  # It is slow to import, and serving never needs it.

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "cinn_ray.storage:migrations")
        command.upgrade(settings, "head")
