"""Databases as releases wrote them. They are never regenerated: every later release must serve from each."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cinn_ray
from cinn_ray.backends.targets import REVISION
from cinn_ray.lowering.schedule import Schedule
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.storage.queries import describe_group, list_kernels
from cinn_ray.storage.versions import SCHEMA_VERSION
from tests.helpers import HOST, parse
from tests.storage.samples import execute, table_names

RELEASES = Path(__file__).with_name("releases")
ITS_SOFTMAX = "(float[n, 4] x) => (float[n, 4] y) { y = Softmax(x) }"  # The one group that they hold of model.onnx.


def contents(db):
    return {name: execute(db, f"SELECT * FROM {name}") for name in table_names(db)}


def run_upgrade(db):
    command = [sys.executable, "-m", "cinn_ray", "db", "upgrade", "--db", db]
    return subprocess.run(command, capture_output=True, text=True)


# 0001.db was made by: cinn-ray warm model.onnx --dim n=5..16 --target cpu:x86-64-v2 --trials 1
# 0002.db is a copy of it after: cinn-ray db upgrade
# 0003.db is the same, with its bucket pinned and a call at n=100 recorded. 0003-bundle.db is its export.
@pytest.mark.parametrize("release", sorted(RELEASES.glob("*.db")), ids=lambda path: path.stem)
def test_a_released_database_opens_whole_and_serves_without_a_compiler(release, db, monkeypatch):
    shutil.copy(release, db)
    monkeypatch.setenv("PATH", "")
    rows = list_kernels(Database(db))
    assert [(row["bucket"], row["status"]) for row in rows] == [("generic", "untuned"), ("S=5..16,R=4", "tuned")]
    assert describe_group(Database(db), rows[0]["fusion_hash"])["trials"]
    model = cinn_ray.load(RELEASES / "model.onnx", db=db, on_miss="error")
    for count in (7, 100):
        # The weight is twice the identity, so the softmax is of (0, 0, 0, log 5).
        outputs = model.run({"x": [[0, 0, 0, np.log(5) / 2]] * count})
        np.testing.assert_allclose(outputs["y"], [[1 / 8, 1 / 8, 1 / 8, 5 / 8]] * count, rtol=1e-6)
    assert model.stats.generic_calls == 1
    assert db.read_bytes() == release.read_bytes()


def test_released_pins_and_misses_are_kept():
    database = cinn_ray.KernelDatabase(RELEASES / "0003.db")
    assert [row["bucket"] for row in database.ls(pinned=True)] == ["S=5..16,R=4"]
    assert [(row["dims"], row["calls"]) for row in database.misses()] == [({"n": 100}, 1)]


def test_a_released_plan_with_pieces_serves_without_being_made_again(monkeypatch):
    monkeypatch.delattr("cinn_ray.planning.planner.plan_model")
    model = cinn_ray.load(RELEASES / "pieces.onnx", RELEASES / "pieces.bundle", on_miss="error")
    np.testing.assert_array_equal(model.run({"x": [1, 2, 3], "keep": np.array([True, False, True])})["y"], [-1, -3])


@pytest.mark.parametrize("upgrade", [run_upgrade, lambda db: Leases(Database(db)).claim([("a", "cpu", "")])])
@pytest.mark.parametrize("release", ["0001.db", "0002.db"])
def test_upgrading_keeps_every_row(db, release, upgrade):
    shutil.copy(RELEASES / release, db)
    before, reader = contents(db), Database(db)
    kernels = list_kernels(reader)
    upgrade(db)
    added = {"kernels": (False,), "trials": ("",)}
    expected = {name: [row + added.get(name, ()) for row in rows] for name, rows in before.items() if rows}
    assert {name: rows for name, rows in contents(db).items() if rows and name != "leases"} == expected | {
        "cinn_ray_version": [(SCHEMA_VERSION,)]
    }
    assert list_kernels(reader) == list_kernels(Database(db)) == kernels


def test_the_upgrade_command_says_what_it_did_and_creates_nothing(db):
    assert "There is no kernel database" in run_upgrade(db).stderr
    assert not db.exists()
    shutil.copy(RELEASES / "0001.db", db)
    assert f"from schema 0001 to {SCHEMA_VERSION}" in run_upgrade(db).stdout
    assert "already" in run_upgrade(db).stdout


def test_storing_a_miss_and_warming_what_is_warm_leave_the_schema_alone(db):
    shutil.copy(RELEASES / "0001.db", db)
    execute(db, "DELETE FROM kernels")
    assert cinn_ray.load(RELEASES / "model.onnx", db=db, target="cpu:x86-64-v2").stats.compiles == 2
    assert Database(db).version() == "0001"
    # A row for every bucket, at this revision.
    shutil.copy(RELEASES / "0001.db", db)
    execute(db, f"UPDATE kernels SET revision = {REVISION}")
    assert cinn_ray.warm(parse(ITS_SOFTMAX), {"n": (5, 16)}, "cpu:x86-64-v2", db).compiled == 0
    assert Database(db).version() == "0001"


def test_warming_an_older_revision_races_its_winners_again_without_a_search(without_ray, db):
    shutil.copy(RELEASES / "0001.db", db)
    before = list_kernels(Database(db))
    summary = cinn_ray.warm(parse(ITS_SOFTMAX), {"n": (5, 16)}, "cpu:x86-64-v2", db)
    assert (summary.compiled, summary.trials) == (2, 0)
    after = list_kernels(Database(db))
    assert [row for row in after if row["revision"] == 1] == before
    assert [row["status"] for row in after if row["revision"] == REVISION] == ["untuned", "tuned"]
    trials = describe_group(Database(db), after[0]["fusion_hash"])["trials"]
    raced = [Schedule(**trial["schedule"]) for trial in trials if trial["revision"] == REVISION]
    assert Schedule(**before[1]["schedule"]) in raced


# products.bundle is the export of: cinn-ray warm products.onnx --dim n=5..16 --target cpu:x86-64-v2 --trials 0
def test_released_product_kernels_serve_from_packed_weights(monkeypatch):
    monkeypatch.delattr("cinn_ray.planning.planner.plan_model")
    monkeypatch.setenv("PATH", "")
    model = cinn_ray.load(RELEASES / "products.onnx", RELEASES / "products.bundle", on_miss="error")
    for count in (1, 7, 100):
        x = np.arange(3 * count, dtype=np.float32).reshape(count, 3) % 5 - 2
        assert model.run({"x": x})["y"].tolist() == np.maximum(x @ np.arange(60).reshape(3, 20), 0).tolist()
    assert [step["matmul"] for step in model.profile({"x": x})["steps"]] == [None]


def test_an_older_plan_keeps_serving_a_cpu_when_the_model_is_warmed_for_a_gpu_and_pruned(without_ray, db):
    shutil.copy(RELEASES / "0003.db", db)
    cinn_ray.warm(RELEASES / "model.onnx", {"n": (5, 16)}, "cuda:sm_90", db)
    cinn_ray.KernelDatabase(db).gc()
    model = cinn_ray.load(RELEASES / "model.onnx", db, "cpu", on_miss="error")
    np.testing.assert_allclose(model.run({"x": [[0] * 4] * 7})["y"], 1 / 4)
    assert model.stats.untuned_calls == 0


@pytest.mark.skipif(HOST.name == "cpu:x86-64-v2", reason="It needs a wider target.")
@pytest.mark.parametrize(("older_target", "has_blas"), [(HOST.name, True), ("cpu:x86-64-v2", False)])
def test_a_newer_plan_for_narrower_vectors_does_not_displace_an_older_one(without_ray, db, older_target, has_blas):
    shutil.copy(RELEASES / "0003.db", db)
    execute(db, f"UPDATE kernels SET target = '{older_target}'")
    cinn_ray.warm(RELEASES / "model.onnx", {"n": (5, 16)}, "cpu:x86-64-v2", db, trials=0)
    steps = cinn_ray.load(RELEASES / "model.onnx", db, on_miss="error").profile({"x": [[0] * 4] * 7})["steps"]
    assert any(step["matmul"] for step in steps) == has_blas
