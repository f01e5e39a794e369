"""Transactions on a PostgreSQL server. The driver is imported at the first of them."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from cinn_ray.errors import ConnectionLostError, DatabaseError
from cinn_ray.storage.driver_errors import DriverFault
from cinn_ray.storage.location import ServerAddress
from cinn_ray.storage.raw_sql import Reader
from cinn_ray.storage.schema import metadata
from cinn_ray.util.installation import install_command

_WRITE_LOCK = int.from_bytes(b"cinn-ray")
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED;"  # A snapshot taken before the lock would miss the last writer's rows.
    "SET LOCAL lock_timeout = '120s';"
    "SET LOCAL idle_in_transaction_session_timeout = '30s';"  # A writer whose machine died gives up the lock.
    f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
)
# The URL overrides these. Without the last four, a server that vanished would be awaited for hours.
_DEFAULTS = {
    "fallback_application_name": "cinn-ray",
    "client_encoding": "utf8",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
_REFUSALS = ("authentication failed", "no password supplied")  # libpq gives no error code while it connects.

_engines: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


class PostgresServer:
    """The back end of a `Database` on a server.

    It keeps a connection between transactions, until it is closed or dropped or the process forks.
    """

    now = "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"
    tables = "SELECT relname FROM pg_class WHERE relkind IN ('r', 'p') AND pg_table_is_visible(oid)"

    def __init__(self, address: ServerAddress) -> None:
        self._address = address
        self.has_connected = False

    def may_exist(self) -> bool:
        return True

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            self.has_connected = True
            connection.exec_driver_sql(_BEGIN_READ)
            yield connection

    @contextmanager
    def querying(self) -> Iterator[Reader]:
        with self.reading() as connection:
            yield Reader.on(connection)

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            self.has_connected = True
            connection.exec_driver_sql(_BEGIN_WRITE)
            yield connection

    @contextmanager
    def executing(self) -> Iterator[Reader]:
        with self.writing() as connection:
            yield Reader.on(connection)

    def close(self) -> None:
        if "_engine" in vars(self):
            self._engine.dispose()

    def size(self, connection: sa.Connection) -> int:
        sizes = (sa.func.pg_total_relation_size(sa.func.to_regclass(name)) for name in metadata.tables)
        return sum(size or 0 for size in connection.execute(sa.select(*sizes)).one())

    def structural_faults(self, connection: sa.Connection) -> list[str]:
        """Return none, since the server checks its pages as it reads them."""
        return []

    def fault_of(self, error: Exception) -> DriverFault | None:
        """Return what an error means if it is the driver's, and None for any other."""
        if not isinstance(error, sa.exc.DBAPIError):
            return None
        # The driver's own errors have no code. Class 08 is the connection's, and 57P a server going down or up.
        code = getattr(error.orig, "sqlstate", None) or "08"
        is_operational = isinstance(error, sa.exc.OperationalError)
        return DriverFault(
            str(error.orig),
            may_be_full=code == "53100",
            is_read_only=code in ("25006", "42501"),  # It is a standby, or the role lacks the right.
            is_lost=error.connection_invalidated or (is_operational and code.startswith(("08", "57P"))),
        )

    @cached_property
    def _engine(self) -> sa.Engine:
        """The pool of connections, which is made at the first transaction."""
        address = self._address  # An engine that referred to self would keep it, and so its connection, alive.
        try:
            engine = sa.create_engine(
                "postgresql+psycopg://", creator=lambda: _connect(address), max_overflow=-1, use_native_hstore=False
            )
        except ImportError as error:
            raise DatabaseError(
                f"The kernel database {address.url} needs PostgreSQL's driver: {install_command('postgres')}."
            ) from error
        _engines.add(engine)
        weakref.finalize(self, engine.dispose)
        return engine


def _connect(address: ServerAddress) -> Any:
    """Open a connection, or raise an error that holds no secret."""
    import psycopg

    options: dict[str, Any] = {name: value for name, value in _DEFAULTS.items() if name not in address.options}
    options |= address.secrets
    try:
        # We begin transactions ourselves. Prepared statements would not survive a pooler such as PgBouncer.
        return psycopg.connect(address.url, autocommit=True, prepare_threshold=None, **options)
    except (psycopg.Error, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rpartition("failed: ")[2].removeprefix("FATAL:").strip(" .")
    # Raised out here so that it is not chained to the driver's error, whose frames hold the password.
    problem = f"Cannot connect to the kernel database {address.url}: {cause}."
    if any(refusal in cause for refusal in _REFUSALS):
        raise DatabaseError(f"{problem} Set PGPASSWORD or PGPASSFILE to the right password where the job runs.")
    raise ConnectionLostError(f"{problem} Check that the server is up and has that database.")


def _drop_connections(close: bool) -> None:
    for engine in list(_engines):
        engine.dispose(close=close)


# Two processes on one socket would garble it. The child also forgets what another thread opened in between.
os.register_at_fork(before=lambda: _drop_connections(close=True), after_in_child=lambda: _drop_connections(close=False))
