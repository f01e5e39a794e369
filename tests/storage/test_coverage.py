"""Databases that a cancelled job left with plans and without all their kernels."""

import shutil

import pytest

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.errors import DatabaseError
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.storage.recording import Miss, add_misses
from cinn_ray.storage.tuning_results import save_launcher
from tests.helpers import HOST
from tests.storage import released
from tests.storage.samples import TARGET, add, add_model, execute

CUDA, NARROW = "cuda:sm_90", "cpu:x86-64-v2"


def fill(db, kernels, **models):
    """Each letter is a group. `kernels` has those that are built for each target."""
    save_launcher(Database(db), "x86_64", b"launcher")
    for name, records in models.items():
        add_model(db, name, *records, generic=True)
    for target, records in kernels.items():
        for record in records:
            add(db, record, target=target)
    return KernelDatabase(db)


def served(database):
    return {row["names"][0]: row["targets"] for row in database.models()}


def test_a_cancelled_job_is_neither_warmed_nor_sound_nor_exported(program, tuned, db, tmp_path):
    database, bundle = KernelDatabase(db), tmp_path / "release.db"
    assert served(database) == {"model.onnx": [HOST.name]}
    database.export(bundle)
    bundle.chmod(0o600)
    shutil.copy(db, whole := tmp_path / "whole.db")
    execute(db, "DELETE FROM kernels WHERE bucket = 'generic'")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments in [(bundle,), (bundle, "--model", tuned), ("new.db",)]:
        assert "would not serve model.onnx" in program("db", "export", *arguments, "--db", db, code=2).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert "incomplete" in program("db", "models", "--db", db).out
    assert "warm it again" in program("db", "verify", "--db", db, code=1).out
    assert "lacks kernels to serve model.onnx" in program("db", "import", db, "--db", "other.db").err
    program("db", "export", bundle, "--db", whole)
    assert (bundle.stat().st_mode & 0o777, cinn_ray.load(tuned, bundle, on_miss="error").stats.hits) == (0o600, 1)


@pytest.mark.parametrize(
    ("kernels", "targets"),
    [
        ({TARGET: "12", CUDA: "1"}, [TARGET]),
        ({TARGET: "1", CUDA: "2"}, []),
        ({TARGET: "1", NARROW: "2"}, [TARGET]),
        ({f"{TARGET}~fold_ifs": "1", NARROW: "2"}, []),
        ({"cuda:sm_80": "1", "cuda:sm_86": "2"}, ["cuda:sm_86"]),
        ({"cpu:aarch64": "12"}, []),  # It has no launcher.
    ],
)
def test_the_targets_that_serve_a_model(any_db, kernels, targets):
    (row,) = fill(any_db, kernels, a="12").models()
    assert (row["targets"], row["warmed_at"] is None) == (targets, not targets)


def test_both_cuts_of_a_released_plan_are_known(db):
    targets = served(KernelDatabase(released.unpack(db)))
    assert {released.CPU, released.CUDA} <= set(targets["packed.onnx"])
    execute(db, f"DELETE FROM kernels WHERE target != '{released.CPU}'")
    assert served(KernelDatabase(db))["packed.onnx"] == [released.CPU]


@pytest.mark.parametrize(
    ("kernels", "options", "expected"),
    [
        ({TARGET: "123", CUDA: "23"}, {}, {"a": [TARGET], "b": [TARGET, CUDA]}),
        ({TARGET: "123", CUDA: "23"}, {"target": "cuda"}, {"b": [CUDA]}),
        ({TARGET: "123", CUDA: "23"}, {"target": "cuda", "model": ["a", "b"]}, "serve a"),
        ({TARGET: "123", CUDA: "1"}, {}, f"serve a on {CUDA}"),
        ({TARGET: "123", CUDA: "1"}, {"target": "cpu"}, {"a": [TARGET], "b": [TARGET]}),
        ({TARGET: "123"}, {"target": ["cpu", "cuda"]}, "any model on cuda"),
        ({TARGET: "12"}, {}, "serve b"),
        ({TARGET: "12"}, {"model": "a"}, {"a": [TARGET]}),
    ],
)
def test_a_bundle_serves_all_that_was_asked_for(db, tmp_path, kernels, options, expected):
    database, bundle = fill(db, kernels, a="12", b="23"), tmp_path / "bundle.db"
    if isinstance(expected, str):
        with pytest.raises(DatabaseError, match=expected):
            database.export(bundle, **options)
        assert not bundle.exists()
    else:
        assert database.export(bundle, **options)["models"] == len(expected)
        assert (served(KernelDatabase(bundle)), KernelDatabase(bundle).verify()) == (expected, [])


def test_a_bundle_is_not_replaced_by_one_that_serves_less(db, tmp_path):
    fill(db, {TARGET: "1", CUDA: "1"}, a="1").export(bundle := tmp_path / "bundle.db")
    before, cpu_only = bundle.read_bytes(), fill(tmp_path / "cpu.db", {NARROW: "2"}, a="2")
    execute(db, "UPDATE binaries SET code = x'00' WHERE source LIKE '%cuda%'")
    for database, lost in [
        (cpu_only, f"a on {CUDA} and"),
        (fill(tmp_path / "empty.db", {}), "a and"),
        (KernelDatabase(db), CUDA),
    ]:
        with pytest.raises(DatabaseError, match=f"not replaced.* {lost}"):
            database.export(bundle)
    assert bundle.read_bytes() == before
    cpu_only.export(bundle, target="cpu")
    assert served(KernelDatabase(bundle)) == {"a": [NARROW]}


def test_a_journal_that_outlived_its_bundle_is_removed(db, tmp_path):
    (journal := tmp_path / "bundle.db-journal").write_bytes(b"old pages")
    fill(db, {TARGET: "1"}, a="1").export(tmp_path / "bundle.db")
    assert not journal.exists()


@pytest.mark.parametrize("hold", ["nothing", "a job", "recorded shapes"])
def test_a_repair_drops_an_abandoned_plan_and_keeps_its_kernels(any_db, hold):
    database, entry = fill(any_db, {TARGET: "1"}), add_model(any_db, "a", "1", "2", generic=True)
    if hold == "recorded shapes":
        add_misses(Database(any_db), entry, {}, [Miss(entry.key, TARGET, {"n": 1}, 1)])
    with Leases(Database(any_db)) as leases:
        leases.claim([(entry.graph_hash, "", "job")] * (hold == "a job"))
        assert len(database.verify(repair=True)) == (hold == "nothing")
    assert (len(database.models()), len(database.ls())) == (hold != "nothing", 1)
