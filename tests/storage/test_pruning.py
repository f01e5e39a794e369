import sqlite3
from contextlib import contextmanager
from datetime import timedelta
from itertools import cycle

import pytest

from cinn_ray import KernelDatabase
from cinn_ray.errors import ConnectionLostError, UsageError
from cinn_ray.storage import merging, pruning
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.storage.recording import Miss, add_misses
from cinn_ray.storage.sqlite import SqliteFile
from tests.storage.samples import TARGET, add, add_model, backdate, contents, execute, hash_of

BUCKET = "S=2..4,R=1"
NAMES = {hash_of(name): name for name in ("old", "shared", "new", "stray")}


@pytest.fixture
def store(any_db):
    """Two models that share a group, and a group that no model needs. All kernels are old."""
    for record in NAMES.values():
        add(any_db, record, size=100_000)
        add(any_db, record, BUCKET, 2.0, target="cuda:sm_90")
    add_model(any_db, "old.onnx", "old", "shared")
    add_model(any_db, "new.onnx", "shared", "new")
    backdate(any_db, "kernels", 50)
    backdate(any_db, "plans", 40, "model = 'old.onnx'")
    return KernelDatabase(any_db)


def groups(store, **filters):
    return {NAMES[row["fusion_hash"]] for row in store.ls(**filters)}


def collect(store, any_db, **options):
    """The real thing, after a dry run that must foretell it."""
    before, foretold = contents(any_db), store.gc(**options, dry_run=True)
    assert contents(any_db) == before
    assert store.gc(**options) == foretold
    assert store.verify() == []
    return foretold


def test_age_keeps_what_a_kept_plan_needs(store, any_db):
    assert collect(store, any_db)["kernels"] == collect(store, any_db, older_than="60d")["kernels"] == 0
    done = collect(store, any_db, older_than="30d")
    assert [done[name] for name in ("models", "kernels", "trials", "binaries")] == [["old.onnx"], 4, 2, 4]
    assert groups(store) == {"shared", "new"}
    assert execute(any_db, "SELECT count(*) FROM fusion_groups") == [(2,)]


def test_size_takes_the_unneeded_first_and_then_the_oldest_model(store, any_db):
    overhead = 0 if Database(any_db).is_server else any_db.stat().st_size - 400_000
    for room, kept in [(450_000, 4), (350_000, 3), (250_000, 2), (50_000, 0)]:
        assert not collect(store, any_db, max_size=room + overhead)["is_over_size"]
        assert groups(store) == set(["new", "shared", "old", "stray"][:kept])
        assert not overhead or any_db.stat().st_size <= room + overhead


def test_a_target_narrows_what_goes(store, any_db):
    collect(store, any_db, target="cuda", older_than="30d")
    assert groups(store, target="cuda") == {"shared", "new"}
    collect(store, any_db, target="cuda:sm_90")
    assert (groups(store, target="cuda"), len(groups(store)), len(store.models())) == (set(), 4, 2)


@pytest.mark.parametrize("hold", ["pin", "lease on a group", "lease on the graph"])
def test_a_model_with_a_pin_or_a_running_job_stays_whole(store, any_db, hold):
    with Leases(Database(any_db)) as leases:
        if hold == "pin":
            store.pin(hash_of("old"), bucket="generic")
        else:
            leases.claim([(hash_of("old" if "group" in hold else "old.onnx"), TARGET, "")])
        assert collect(store, any_db, max_size=0)["is_over_size"]
    assert groups(store) == {"old", "shared"}


def test_recorded_traffic_counts_as_use(store, any_db):
    entry = add_model(any_db, "old.onnx", "old", "shared")
    backdate(any_db, "plans", 40)
    add_misses(Database(any_db), entry, {}, [Miss(entry.key, TARGET, {"n": 1}, 1)])
    assert collect(store, any_db, older_than="30d")["models"] == ["new.onnx"]


def test_a_model_that_is_warmed_in_the_middle_keeps_its_groups(store, any_db, monkeypatch):
    honest = pruning.batches

    def warm_first(*arguments):
        add_model(any_db, "late.onnx", "old")
        return honest(*arguments)

    monkeypatch.setattr(pruning, "batches", warm_first)
    store.gc(older_than="30d")
    assert groups(store) == {"old", "shared", "new"}


@pytest.mark.parametrize(
    ("old", "new", "goes"),
    [
        ({"gain": 2}, {"gain": 1.5}, True),
        ({}, {}, True),
        ({"gain": 2}, {}, False),
        ({"gain": 2, "pinned": True}, {"gain": 3}, False),
        ({"gain": 2, "hardware": "8 threads"}, {"gain": 2}, False),
        ({"gain": 2}, {"gain": 2, "hardware": "Zen (AMD 25 1)"}, True),
        ({"gain": 2, "hardware": "Xeon (Intel 6 143)"}, {"gain": 2, "hardware": "Zen (AMD 25 1)"}, False),
        ({}, {"gain": 2, "hardware": "Xeon (Intel 6 143), +amx_tile"}, False),
        ({"gain": 2}, {"gain": 2, "target": "cpu:x86-64-v4"}, False),
        ({"gain": 2}, {"gain": 2, "size": 999}, False),  # That one is damaged below.
    ],
)
def test_an_older_revision_goes_once_it_is_superseded(db, old, new, goes):
    add(db, bucket=BUCKET, revision=1, **old)
    add(db, bucket=BUCKET, revision=2, **new)
    for revision in (1, 2):
        add_model(db, "model.onnx", "{}", revision=revision)
    execute(db, "UPDATE binaries SET code = x'00' WHERE length(code) > 999")
    assert KernelDatabase(db).gc()["models"] == []
    assert sorted(row["revision"] for row in KernelDatabase(db).ls()) == [1, 2][goes:]
    assert execute(db, "SELECT count(*) FROM trials WHERE revision = 1") == [(int(bool(old) and not goes),)]


def test_an_import_that_has_not_reached_its_plans_loses_nothing(store, any_db, tmp_path, monkeypatch):
    destination, honest, reports = KernelDatabase(tmp_path / "other.db"), merging._Merger.copy_launchers, []
    monkeypatch.setattr(
        merging._Merger, "copy_launchers", lambda self: reports.append(destination.gc(max_size=0)) or honest(self)
    )
    destination.import_(any_db)
    assert (reports[0]["met_an_import"], len(destination.ls())) == (True, 8)


def test_an_age_or_a_size_that_may_mean_something_larger_is_refused(db):
    add_model(db, "model.onnx", "{}")
    backdate(db, "plans", 0.01)
    store = KernelDatabase(db)
    for age, hint in [
        ("6M", "180d or 6m"),
        ("30", "30d"),
        (30, "30d"),
        (365.0, "365.0d"),
        ("6mo", "14d"),
        ("1y", "14d"),
    ]:
        with pytest.raises(UsageError, match=hint):
            store.gc(older_than=age)
    with pytest.raises(UsageError, match="500MB"):
        store.gc(max_size=500)
    with pytest.raises(UsageError, match="180d"):
        store.ls(newer_than="6M")
    for age, goes in [
        ("6m", True),
        ("30s", True),
        (0, True),
        (timedelta(seconds=30), True),
        (86400, False),
        ("1D", False),
    ]:
        assert store.gc(older_than=age, dry_run=True)["models"] == ["model.onnx"] * goes


def test_an_application_s_tables_neither_count_nor_change(db):
    execute(db, "CREATE TABLE documents AS SELECT zeroblob(2e6) AS body UNION ALL SELECT 'b' UNION ALL SELECT 'c'")
    execute(db, "DELETE FROM documents WHERE body = 'b'")
    for name in ("old", "new"):
        add(db, name, size=100_000)
        add_model(db, f"{name}.onnx", name)
    backdate(db, "plans", 1, "model = 'old.onnx'")
    assert [KernelDatabase(db).gc(max_size=size)["models"] for size in ("1MB", "150kB")] == [[], ["old.onnx"]]
    assert execute(db, "SELECT rowid FROM documents") == [(1,), (3,)]


@pytest.mark.parametrize(("full_at", "kernels"), [("_sweep_groups", 0), ("compact", 1)])
def test_a_full_disk_names_what_went_and_the_next_run_finishes(db, program, monkeypatch, full_at, kernels):
    add(db, size=500_000)
    add_model(db, "model.onnx", "{}")
    owner = SqliteFile if full_at == "compact" else pruning._Pruner
    honest, full = getattr(owner, full_at), sqlite3.OperationalError("database or disk is full")
    full.sqlite_errorname = "SQLITE_FULL"

    def fail(*arguments, **options):
        if full_at != "compact":
            honest(*arguments, **options)  # This is rolled back, and must not be counted.
        raise full

    with monkeypatch.context() as patch:
        patch.setattr(owner, full_at, fail)
        printed = program("db", "gc", "--max-size", "0", "--db", db, code=2)
    assert printed.out.startswith(f"Removed 1 model, {kernels} kernel") and "  model.onnx\n" in printed.out
    assert "1 model (model.onnx)" in printed.err and "make room" in printed.err
    assert KernelDatabase(db).gc(max_size=0)["kernels"] == 1 - kernels
    assert db.stat().st_size < 500_000


def test_what_went_in_a_commit_whose_answer_was_lost_is_counted_once(postgres_url, monkeypatch):
    add(postgres_url, gain=2)
    add_model(postgres_url, "model.onnx", "{}")
    store, writing, losses = KernelDatabase(postgres_url), Database.writing, cycle([True, False])
    foretold = store.gc(max_size=0, dry_run=True)

    @contextmanager
    def losing_answers(database):
        with writing(database) as writer:
            yield writer
        if next(losses):
            raise ConnectionLostError

    monkeypatch.setattr(Database, "writing", losing_answers)
    assert (store.gc(max_size=0), foretold["models"]) == (foretold, ["model.onnx"])
