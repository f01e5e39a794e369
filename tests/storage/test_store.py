import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from hashlib import sha256
from multiprocessing import get_context

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from cinn_ray.errors import DatabaseError
from cinn_ray.records import Binary, KernelRecord, Timing, Trial
from cinn_ray.storage import schema, store
from cinn_ray.storage.connection import Database

HASH, TARGET = sha256(b"{}").hexdigest(), "cpu:x86-64-v3"
UNTUNED = KernelRecord("S=2..4,R=1", "untuned", {"unroll": 2}, Binary(b"default"))
TUNED = KernelRecord(
    "S=2..4,R=1", "tuned", {"unroll": 4}, Binary(b"winner"), Timing(1.5, 2.5, ((3,), (4,)), 2, "A CPU"), 8
)


def save(db, *kernels, trials=()):
    store.save_group(Database(db), "{}", "neg", TARGET, kernels, trials)


def stored(db, target=TARGET):
    return [row.record for row in store.find_kernels(Database(db), [HASH], [target])]


def execute(db, statement):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(statement)


def test_migrations_make_the_schema_that_the_code_uses(db):
    save(db)
    with Database(db).reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.SCHEMA_VERSION


def test_tuned_replaces_untuned_and_never_the_reverse(db):
    save(db, UNTUNED)
    save(db, TUNED)
    save(db, UNTUNED)
    assert stored(db) == [TUNED]


def test_rows_for_another_target_or_abi_are_not_found(db):
    save(db, TUNED)
    assert not stored(db, "cpu:x86-64-v2")
    execute(db, "UPDATE kernels SET abi = 99")
    assert not stored(db)


def test_a_failed_write_leaves_nothing_behind(db):
    save(db)
    with pytest.raises(DatabaseError, match="NOT NULL"):
        save(db, TUNED, trials=[Trial("", {}, None)])
    assert not stored(db)


def test_writers_racing_on_a_new_file_all_succeed(db):
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        writes = [pool.submit(store.save_group, _Lazy(db), "{}", "neg", TARGET, [TUNED], ()) for _ in range(8)]
        assert [write.result() for write in writes] == [None] * 8
    assert stored(db) == [TUNED]


class _Lazy:
    """Arrives in another process as that process's own Database."""

    def __init__(self, db):
        self.db = db

    def __reduce__(self):
        return Database, (self.db,)


def test_reading_creates_nothing(tmp_path):
    assert not stored(tmp_path / "new" / "kernels.db")
    assert not list(tmp_path.iterdir())


def test_a_path_and_its_url_are_one_database(tmp_path):
    path = tmp_path / "dossier à moi" / "k 100%.db"
    save(path, TUNED)
    assert stored(f"sqlite:///{path}".replace("%", "%25")) == [TUNED]


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (
            lambda db: db.write_text("These are my notes, and they are long enough to be taken for a header." * 3),
            "not a database",
        ),
        (lambda db: execute(db, "CREATE TABLE trials (patient TEXT)"), "another program's database"),
        (lambda db: (save(db), execute(db, "UPDATE cinn_ray_version SET version_num = '9999'")), "Upgrade cinn-ray"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_untouched(db, prepare, message):
    prepare(db)
    before = db.read_bytes()
    with pytest.raises(DatabaseError, match=message):
        save(db, TUNED)
    assert db.read_bytes() == before
