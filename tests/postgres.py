"""A pytest plugin: a real PostgreSQL server on loopback, thrown away after the run."""

import itertools
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers import free_port

USER = "tester"


class PostgresServer:
    def __init__(self, programs: Path, folder: Path, address="127.0.0.1", prefix=()):
        """`prefix` is the start of a command that runs where the address is, which takes root."""
        self.password, self.address, self.port = secrets.token_hex(12), address, free_port()
        self._prefix = list(prefix)
        self._programs, self._folder, self._numbers, self._process = programs, folder, itertools.count(), None
        self._how = {"cwd": folder, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        (folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            accounts = {account.pw_name: account for account in pwd.getpwall()}
            account = accounts.get("postgres") or accounts["nobody"]
            self._prefix += ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
            for path in (folder, folder / "password"):
                os.chown(path, account.pw_uid, account.pw_gid)
        options = f"-D data -U {USER} --pwfile=password --auth=scram-sha-256 -E UTF8 --no-locale --no-sync"
        command = [*self._prefix, programs / "initdb", *options.split()]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **self._how)
        assert done.returncode == 0, done.stdout
        with (folder / "data/pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {address}/24 scram-sha-256\n")

    def url(self, name):
        return f"postgresql://{USER}:{self.password}@{self.address}:{self.port}/{name}"

    def execute(self, statement, name="postgres"):
        import psycopg

        with psycopg.connect(self.url(name), autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self):
        name = f"kernels_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return name

    def start(self):
        """Does nothing if it is running."""
        import psycopg

        if self._process:
            return
        settings = [f"listen_addresses={self.address}", f"port={self.port}", "unix_socket_directories=", "fsync=off"]
        settings += ["shared_buffers=32MB", "timezone=Asia/Tokyo"]  # Not UTC, so that a time in the wrong zone shows.
        log = self._folder / "log"
        with log.open("a") as output:
            command = [self._programs / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
            self._process = subprocess.Popen([*self._prefix, *command], stdout=output, **self._how)
        deadline = time.monotonic() + 60
        while True:
            try:
                self.execute("SELECT 1")
                return
            except psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)

    def stop(self, crash=False):
        """Either way every connection is cut. After a crash, the next start has to replay the log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(60)
            self._process = None

    def restart(self, crash=False, down_seconds=0.0):
        self.stop(crash)
        time.sleep(down_seconds)
        self.start()


def find_programs():
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    folders = [Path(each).resolve().parent for each in candidates if each]
    return next((folder for folder in folders if (folder / "postgres").exists()), None)


@pytest.fixture(scope="session")
def postgres_server():
    programs = find_programs()
    if not programs or not find_spec("psycopg"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs PostgreSQL's initdb, and psycopg.")
    # Not under pytest's own folder, which the server's user may not enter.
    with tempfile.TemporaryDirectory(prefix="cinn-ray-postgres-") as folder:
        server = PostgresServer(programs, Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database. The URL holds the password."""
    name = postgres_server.create_database()
    yield postgres_server.url(name)
    postgres_server.start()  # The test may have left it stopped.
    postgres_server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def any_db(request, tmp_path):
    return tmp_path / "kernels.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
