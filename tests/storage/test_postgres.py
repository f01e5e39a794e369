"""What only a server can do to us: connections, passwords and restarts."""

import gc
import logging
import multiprocessing
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cinn_ray
from cinn_ray.errors import ConnectionLostError, DatabaseError
from cinn_ray.storage import connection, queries
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.storage.postgres import PostgresServer
from cinn_ray.storage.tuning_results import GroupResult, save_groups
from tests.helpers import parse, random
from tests.storage.samples import HASH, TARGET, TRIAL, TUNED, execute, save, stored, table_names

MODEL = parse("(float[n, 4] x) => (y) { p = MatMul(x, w)  y = Softmax(p) }", w=random(4, 4))
KEY = (HASH, "cpu", "")


def sessions(server, url, expected):
    """The pids that serve this database. One that was just closed takes a moment to go."""
    query = f"SELECT pid FROM pg_stat_activity WHERE datname = '{url.rpartition('/')[2]}' AND usename IS NOT NULL"
    deadline = time.monotonic() + 5
    while len(found := server.execute(query)) != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(found) == expected
    return found


def chain(error):
    while error:
        yield error
        error = error.__cause__ or error.__context__


def test_reading_creates_nothing(postgres_url):
    assert not stored(postgres_url)
    assert table_names(postgres_url) == []


def test_a_read_sees_one_snapshot(postgres_url):
    save(postgres_url)
    with Database(postgres_url).reading() as reader:
        assert reader.exec_driver_sql("SELECT count(*) FROM kernels").scalar() == 0
        save(postgres_url, TUNED)
        assert reader.exec_driver_sql("SELECT count(*) FROM kernels").scalar() == 0


def test_transactions_share_one_connection(postgres_server, postgres_url):
    database = Database(postgres_url)
    save(database, TUNED)
    first = sessions(postgres_server, postgres_url, 1)
    save(database, *stored(database))
    assert sessions(postgres_server, postgres_url, 1) == first
    database.close()
    sessions(postgres_server, postgres_url, 0)


def test_a_forked_child_shares_no_connection(postgres_server, postgres_url):
    database = Database(postgres_url)
    save(database)
    child = multiprocessing.get_context("fork").Process(target=save, args=(database, TUNED))
    child.start()
    child.join()
    sessions(postgres_server, postgres_url, 0)
    assert stored(database) == [TUNED]


def test_load_serves_from_a_server_and_keeps_no_connection(postgres_server, postgres_url):
    gc.disable()
    try:
        models = [cinn_ray.load(MODEL, db=postgres_url, on_miss=on_miss) for on_miss in ("compile", "error")]
        sessions(postgres_server, postgres_url, 0)
    finally:
        gc.enable()
    np.testing.assert_allclose(models[1].run({"x": [[0.0] * 4] * 5})["y"], 0.25)


def test_the_driver_is_needed_only_to_connect():
    script = """
import sys
import cinn_ray.serving.loader
assert not {"psycopg", "alembic", "sqlalchemy.dialects.postgresql"} & set(sys.modules)
sys.modules["psycopg"] = None
database = cinn_ray.serving.loader.Database("postgresql://127.0.0.1/kernels")
print(database)
database.exists()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "postgresql://127.0.0.1/kernels\n"
    assert "pip install 'cinn-ray[postgres]'" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "silent"])
def test_an_unreachable_server_is_reported_within_seconds(is_listening):
    pytest.importorskip("psycopg")
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if is_listening:
            mute.listen()
        start = time.monotonic()
        with pytest.raises(DatabaseError, match=r"Cannot connect to the kernel database postgresql://me@127"):
            Database(f"postgresql://me:secret@127.0.0.1:{mute.getsockname()[1]}/kernels").exists()
    assert time.monotonic() - start < 15


@pytest.mark.parametrize("crash", [False, True])
def test_a_job_outlives_a_restart(postgres_server, postgres_url, crash):
    database = Database(postgres_url)
    with Leases(database) as leases, ThreadPoolExecutor(3) as pool:
        save(database, TUNED)
        postgres_server.stop(crash)
        calls = [pool.submit(stored, database), pool.submit(leases.claim, [KEY])]
        calls.append(pool.submit(save, database, trials=[TRIAL]))
        time.sleep(0.5)
        postgres_server.start()
        assert [call.result() for call in calls] == [[TUNED], [KEY], None]
    assert len(queries.describe_group(database, HASH)["trials"]) == 1


def test_retrying_ends(postgres_server, postgres_url, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0.3)
    database = Database(postgres_url)
    assert not database.exists()
    postgres_server.stop()
    with pytest.raises(DatabaseError, match=r"Gave up after trying for 0\.3 s") as caught:
        stored(database)
    assert str(caught.value).count("Gave up") == 1
    assert postgres_server.password not in "".join(traceback.format_exception(caught.value))


def test_a_commit_whose_answer_was_lost_counts_once(postgres_url, monkeypatch):
    database = Database(postgres_url)
    writing, losses = database.writing, [False, True] * 2

    @contextmanager
    def losing_answers():
        with writing() as writer:
            yield writer
        if losses.pop():
            raise ConnectionLostError

    monkeypatch.setattr(database, "writing", losing_answers)
    assert Leases(database).claim([KEY]) == [KEY]
    save_groups(database, [GroupResult("{}", "neg", TARGET, [TUNED], [TRIAL], gpu) for gpu in ("L4", "H100")])
    assert not losses
    assert len(queries.describe_group(database, HASH)["trials"]) == 2


def test_a_full_disk_is_explained_and_not_retried(postgres_url):
    save(postgres_url, TUNED)
    body = "BEGIN RAISE disk_full; END"
    execute(postgres_url, f"CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
    execute(postgres_url, "CREATE TRIGGER no_room BEFORE INSERT ON trials EXECUTE FUNCTION no_room()")
    with pytest.raises(DatabaseError, match=r"disk may be full.*again\.$"):
        save(postgres_url, trials=[TRIAL])
    assert stored(postgres_url) == [TUNED]


@pytest.mark.parametrize("query", ["", "?password={wrong}"], ids=["absent", "wrong"])
def test_a_refused_password_names_the_remedy_and_is_shown_nowhere(postgres_url, query, caplog, monkeypatch):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    caplog.set_level(logging.DEBUG)
    for name in ("psycopg", "sqlalchemy"):
        caplog.set_level(logging.DEBUG, name)
    wrong = "open-sesame"
    with pytest.raises(DatabaseError, match=r"Set PGPASSWORD or PGPASSFILE .* where the job runs") as caught:
        Database(Database(postgres_url).public_url + query.format(wrong=wrong)).exists()
    assert list(chain(caught.value)) == [caught.value]
    assert wrong not in caplog.text + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("source", ["query", "PGPASSWORD", "PGPASSFILE"])
def test_the_public_url_works_with_a_password_from_elsewhere(
    postgres_server, postgres_url, source, tmp_path, monkeypatch
):
    url, password, file = Database(postgres_url).public_url, postgres_server.password, tmp_path / "pgpass"
    assert password not in url
    file.touch(0o600)
    file.write_text(f"*:*:*:*:{password}\n")
    if source == "query":
        url += f"?password={password}"
    else:
        monkeypatch.setenv(source, password if source == "PGPASSWORD" else str(file))
    save(url, TUNED)
    assert stored(url) == [TUNED]


COMMANDS = [
    *(f"db {name}" for name in ("ls", "stats", "models", "misses", "verify --repair", "gc --max-size 0", "upgrade")),
    *(f"db {name} GROUP" for name in ("show --source", "pin")),
    *("db export out.db --model model.onnx", "db import kernels.db", "db diff kernels.db", "report --output r.html"),
    *("db lookup model.onnx --dim n=9", "explain model.onnx", "warm model.onnx --dim n=9 --check"),
]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_outlives_a_lost_connection_in_each_transaction(program, postgres_url, tuned, db, line, monkeypatch):
    """The first attempt at each place in the code is cut, as a restart would cut it."""
    cinn_ray.KernelDatabase(postgres_url).import_(db)
    line = line.replace("GROUP", cinn_ray.KernelDatabase(db).ls()[0]["fusion_hash"])
    if "verify" in line:
        execute(postgres_url, "UPDATE binaries SET code = 'altered'")
    places = set()

    def cutting(honest):
        @contextmanager
        def transaction(server):
            with honest(server) as link:
                place = tuple((frame.filename, frame.lineno) for frame in traceback.extract_stack())
                if place not in places:
                    places.add(place)
                    link.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")
                yield link

        return transaction

    for name in ("reading", "writing"):
        monkeypatch.setattr(PostgresServer, name, cutting(getattr(PostgresServer, name)))
    program(*line.split(), "--db", postgres_url)
    assert places
