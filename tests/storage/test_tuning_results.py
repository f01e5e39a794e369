import os
import resource
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from multiprocessing import get_context

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import URL

from cinn_ray.errors import DatabaseError
from cinn_ray.formats.records import Binary, Trial
from cinn_ray.formats.versions import SCHEMA_VERSION, VERSION_TABLE
from cinn_ray.storage import plans, queries, schema, tuning_results
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import PlanEntry, find_kernels, find_plans
from tests.storage.samples import HASH, TARGET, TRIAL, TUNED, UNTUNED, execute, save, stored, table_names


def by_hardware(db):
    return {row.hardware: row.status for row in find_kernels(Database(db), [HASH], [TARGET])}


def test_migrations_make_the_schema_that_the_code_uses(any_db):
    save(any_db)
    with Database(any_db).reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == SCHEMA_VERSION


def test_tuned_replaces_untuned_and_never_the_reverse(any_db):
    save(any_db, UNTUNED)
    save(any_db, TUNED)
    save(any_db, UNTUNED)
    assert stored(any_db) == [TUNED]


def test_rows_for_another_target_or_abi_are_not_found(any_db):
    save(any_db, TUNED)
    assert not stored(any_db, "cpu:x86-64-v2")
    execute(any_db, "UPDATE kernels SET abi = 99")
    assert not stored(any_db)


def test_a_failed_write_leaves_nothing_behind(any_db):
    save(any_db)
    with pytest.raises(DatabaseError, match=r"NOT NULL|not-null"):
        save(any_db, TUNED, trials=[Trial("", {}, None)])
    assert not stored(any_db)


def test_reading_creates_nothing(tmp_path):
    assert not stored(tmp_path / "new" / "kernels.db")
    assert not list(tmp_path.iterdir())


def test_a_path_and_its_url_are_one_database(tmp_path):
    path = tmp_path / "dossier à moi" / "k 100%.db"
    save(path, TUNED)
    assert stored(URL.create("sqlite", database=str(path)).render_as_string()) == [TUNED]


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda db: execute(db, "CREATE TABLE trials (patient TEXT)"), "another program's database"),
        (lambda db: (save(db), execute(db, "UPDATE cinn_ray_version SET version_num = '9999'")), "Upgrade cinn-ray"),
    ],
)
def test_a_database_that_is_not_ours_is_refused_untouched(any_db, prepare, message):
    def contents():
        return {name: execute(any_db, f"SELECT * FROM {name}") for name in table_names(any_db)}

    prepare(any_db)
    before = contents()
    with pytest.raises(DatabaseError, match=message):
        save(any_db, TUNED)
    assert contents() == before


@pytest.mark.parametrize("size", [1, 2, 200])
def test_a_file_that_is_no_database_is_refused_untouched(db, size):
    db.write_text(notes := "n" * size)
    with pytest.raises(DatabaseError, match="not a database"):
        save(db, TUNED)
    with pytest.raises(DatabaseError, match="not a database"), Database(db).writing():
        pass
    assert db.read_text() == notes


def test_an_empty_file_becomes_a_database(db):
    db.touch()
    assert not stored(db)
    save(db, TUNED)
    assert stored(db) == [TUNED]


def test_many_processes_create_one_database_at_once(tmp_path):
    context = get_context("spawn")
    with ProcessPoolExecutor(4, context, context.Barrier(4).wait, (60,)) as pool:
        for db in (tmp_path / f"{number}.db" for number in range(3)):
            list(pool.map(save, [db] * 4, [TUNED] * 4))
            assert stored(db) == [TUNED]


def test_threads_each_create_a_database_at_once(tmp_path):
    paths, barrier = [tmp_path / f"{number}.db" for number in range(6)], threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda db: (barrier.wait(60), save(db, TUNED)), paths))
    assert [stored(db) for db in paths] == [[TUNED]] * 6


def test_our_tables_are_added_beside_unrelated_ones(db):
    execute(db, "CREATE TABLE notes AS SELECT 'mine' AS text")
    save(db, TUNED)
    assert stored(db) == [TUNED]
    assert execute(db, "SELECT text FROM notes") == [("mine",)]


def test_writers_take_turns(any_db):
    execute(any_db, "CREATE TABLE counter AS SELECT 0 AS value")

    def count(database):
        for _ in range(10):
            with database.writing() as connection:
                value = connection.exec_driver_sql("SELECT value FROM counter").scalar()
                connection.exec_driver_sql(f"UPDATE counter SET value = {value + 1}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, [Database(any_db) for _ in range(4)]))
    assert execute(any_db, "SELECT value FROM counter") == [(40,)]


def test_hardware_rows_replace_a_plain_row_only_if_it_is_untuned(any_db):
    save(any_db, UNTUNED)
    save(any_db, TUNED, hardware="8 threads")
    save(any_db, UNTUNED, hardware="2 threads")
    assert by_hardware(any_db) == {"8 threads": "tuned"}
    save(any_db, TUNED)
    save(any_db, replace(UNTUNED, trial_budget=8), hardware="2 threads")
    assert by_hardware(any_db) == {"": "tuned", "8 threads": "tuned", "2 threads": "untuned"}


def test_hardware_rows_replace_a_damaged_plain_row(any_db):
    save(any_db, TUNED)
    execute(any_db, "UPDATE binaries SET code = 'altered'")
    save(any_db, replace(TUNED, binary=Binary(b"another winner")), hardware="8 threads")
    assert by_hardware(any_db) == {"8 threads": "tuned"}
    assert execute(any_db, "SELECT count(*) FROM binaries") == [(1,)]


def test_long_names_of_targets_and_hardware_fit(any_db):
    target, hardware = "cuda:sm_90" + "~fold_ifs" * 10, "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    result = tuning_results.GroupResult("{}", "neg", target, [TUNED], [TRIAL], hardware)
    tuning_results.save_groups(Database(any_db), [result])
    assert [row.hardware for row in find_kernels(Database(any_db), [HASH], [target])] == [hardware]


def test_any_text_can_be_stored(any_db):
    database, text = Database(any_db), "a\0b \udcff é"
    save(database, replace(TUNED, binary=Binary(b"\0", text)), trials=[Trial("", {}, "compile_error", detail=text)])
    assert queries.describe_group(database, HASH)["trials"][0]["detail"] == r"a\x00b \udcff é"
    plans.save_plan(database, PlanEntry(text, "graph", {text: "digest"}, {"name": text}), {})
    assert [each.plan for each in find_plans(database, "graph", {text: "digest"}.get)] == [{"name": text}]


def test_times_are_listed_in_utc(any_db):
    save(any_db, TUNED)
    [row] = queries.list_kernels(Database(any_db))
    assert abs((datetime.fromisoformat(row["created_at"]) - datetime.now(UTC)).total_seconds()) < 60


def test_similar_winners_are_the_largest_gains_of_other_groups_with_the_same_ops(any_db):
    database = Database(any_db)

    def add(name, summary, gain, target=TARGET, **changes):
        timing = replace(TUNED.timing, time_us=gain, default_time_us=gain * gain)
        kernel = replace(TUNED, schedule={"from": name}, timing=timing, **changes)
        result = tuning_results.GroupResult(name, summary, target, [kernel], ())
        tuning_results.save_groups(database, [result])

    def winners():
        return tuning_results.similar_winners(
            database, "exp reduce_sum -> f32[d0]", sha256(b"itself").hexdigest(), TARGET
        )

    assert winners() == {}
    add("good", "exp reduce_sum -> f32[d0, 4]", 2)
    add("better", "exp reduce_sum -> f64[d0]", 3)
    add("worst", "exp reduce_sum -> f32[]", 1)
    add("larger", "exp reduce_sum -> f32[d0]", 1, bucket="S=5..16,R=1")
    add("itself", "exp reduce_sum -> f32[d0]", 9)
    add("more ops", "exp reduce_sum neg -> f32[d0]", 9)
    add("no wildcard", "exp reduce-sum -> f32[d0]", 9)
    add("elsewhere", "exp reduce_sum -> f32[d0]", 9, target="cuda:sm_90")
    add("never timed", "exp reduce_sum -> f32[d0]", 9, status="inherited")
    assert winners() == {TUNED.bucket: {"from": "better"}, "S=5..16,R=1": {"from": "larger"}}


def test_a_full_disk_is_explained_and_loses_nothing_that_was_committed(db):
    save(db, TUNED)
    large = replace(TUNED, binary=Binary(os.urandom(1 << 20)))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(resource.setrlimit, resource.RLIMIT_FSIZE, (db.stat().st_size + 8192,) * 2).result()
        with pytest.raises(DatabaseError, match="disk may be full"):
            pool.submit(save, db, large).result()
    assert stored(db) == [TUNED]
    assert execute(db, "PRAGMA integrity_check") == [("ok",)]
    save(db, large)
    assert stored(db) == [large]
