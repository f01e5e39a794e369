"""Serving from what release 0.1.0 stored."""

import json

import numpy as np
import onnx
import pytest

import cinn_ray
from cinn_ray.errors import DatabaseError, MissError
from cinn_ray.formats.versions import REVISION
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.graph.composites import inverse_root, mean, square
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.storage.connection import Database, upgrade_schema
from cinn_ray.storage.raw_sql import digest
from cinn_ray.storage.schema import plans
from cinn_ray.warming.job import make_job
from tests.generated_code import WORKLOADS
from tests.gpu_arrays import OnGpu
from tests.helpers import HOST, only_info, random
from tests.storage.released import (
    CPU,
    CUDA,
    HIP,
    MODELS,
    RELEASE,
    assert_serves,
    feeds_for,
    model_file,
    register_binaries,
    unpack,
)
from tests.storage.samples import execute, table_names

PRODUCT = "c2ba711e464497e59490567148463ba347e014e587db1597c07ec101e9153d46"
ATTENTION = "04c45ddbf5bb1e642894fc39c412a03adad48cbfc295563c5399bdd31455fcd3"


@pytest.fixture
def without_planner(monkeypatch):
    monkeypatch.delattr("cinn_ray.planning.planner.plan_model")


@pytest.mark.filterwarnings("ignore:Release 0.1.0 planned .*plain.onnx")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("store", ["kernels.db", "kernels.bundle"])
def test_a_cpu_serves_without_a_compiler_and_writes_nothing(without_planner, db, monkeypatch, store, name):
    before = unpack(db, store).read_bytes()
    monkeypatch.setenv("PATH", "")
    model = cinn_ray.load(model_file(name), db, on_miss="error")
    assert_serves(model, name, 7)
    assert model.stats.untuned_calls == 0
    for n in (1, 100):
        assert_serves(model, name, n)
    assert model.stats.generic_calls == (0 if name == "empty" else 2)
    assert db.read_bytes() == before


@pytest.mark.filterwarnings("ignore:Release 0.1.0 planned .*plain.onnx")
@pytest.mark.parametrize("name", MODELS)
def test_cuda_serves_with_cublas(without_planner, emulator, db, name):
    register_binaries(emulator, unpack(db))
    model = cinn_ray.load(model_file(name), db, "cuda", on_miss="error")
    assert model.target == CUDA
    for n in (7, 7, 7, 20):  # A shape that comes again is replayed from a graph.
        assert_serves(model, name, n)


def test_a_library_call_serves_whichever_passes_are_disabled(without_planner, db):
    model = cinn_ray.load(model_file("empty"), unpack(db), on_miss="error", disable_passes=["contract_sums"])
    assert_serves(model, "empty", 7)


def test_cublas_follows_arrays_that_move_and_is_replayed_from_a_graph(without_planner, emulator, db):
    register_binaries(emulator, unpack(db))
    model = cinn_ray.load(model_file("packed"), db, "cuda", on_miss="error")
    given = [random(7, 6, seed=seed) for seed in range(4)]
    arrays = list(map(OnGpu, given))
    before = emulator.calls("cublasSgemmStridedBatched"), emulator.calls("cuGraphLaunch")
    outputs = [model.run({"x": array}) for array in arrays]
    # The first and the last product touch the caller's arrays. The one between runs once, and is then captured.
    assert emulator.calls("cublasSgemmStridedBatched") - before[0] == 2 * 4 + 2
    assert emulator.calls("cuGraphLaunch") - before[1] == 3
    on_cpu = cinn_ray.load(model_file("packed"), db, "cpu", on_miss="error")
    for x, output in zip(given, outputs, strict=True):
        np.testing.assert_allclose(output["y"].numpy(), on_cpu.run({"x": x})["y"], 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["packed", "float64", "bare", "empty"])
def test_hip_serves_with_its_stored_product(without_planner, emulated_hip, emulator, db, name):
    register_binaries(emulator, unpack(db))
    model = cinn_ray.load(model_file(name), db, "hip", on_miss="error")
    assert model.target == HIP
    assert_serves(model, name, 7)


def test_the_job_file_means_what_it_did():
    job = make_job(RELEASE / "job.toml")
    assert job.models == tuple(map(model_file, MODELS))
    assert (job.db, job.targets, job.trials, job.workers) == (RELEASE / "kernels.db", (CPU, CUDA, HIP), 1, 1)
    assert (job.ranges, job.shapes) == ({"n": (5, 16), "c.0": (5, 16)}, (({"n": (7, 7)}, 2),))


def test_pins_and_misses_are_kept(db):
    database = cinn_ray.KernelDatabase(unpack(db))
    assert [(row["target"], row["bucket"]) for row in database.ls(pinned=True)] == [(CPU, "S=5..16,R=24")]
    misses = {row["model"]: (row["dims"], row["calls"]) for row in database.misses()}
    assert misses == {"plain.onnx": ({"n": 100}, 1), "packed.onnx": ({"n": 100}, 1)}


def test_the_hashes_of_the_twelve_workloads_never_move(monkeypatch):
    """Their norms are spelled as 0.1.0 had them, since today's are other ops."""

    def plain_standardize(g, x, axes, epsilon):
        average = mean(g, x, axes)
        deviation = g.apply("sub", x, average)
        factor = inverse_root(g, mean(g, square(g, deviation), axes), epsilon)
        return g.apply("mul", deviation, factor), average, factor

    def plain_rms_normalize(g, x, axes, epsilon):
        return g.apply("mul", x, inverse_root(g, mean(g, square(g, x), axes), epsilon))

    monkeypatch.setattr("cinn_ray.graph.norms.standardize", plain_standardize)
    monkeypatch.setattr("cinn_ray.graph.norms.rms_normalize", plain_rms_normalize)
    monkeypatch.setattr("cinn_ray.frontends.spelled_out_norms._match", lambda *_, exponent: None)
    hashes = {path.stem: only_info(onnx.load(path)).hash for path in WORKLOADS}
    assert len(hashes) == 12
    assert hashes == json.loads((RELEASE / "workload_hashes.json").read_text())


@pytest.mark.parametrize(("fusion_hash", "products"), [(PRODUCT, 1), (ATTENTION, 2)])
def test_records_with_a_product_are_still_read_and_keep_their_hash(db, fusion_hash, products):
    ((record,),) = execute(unpack(db), f"SELECT record FROM fusion_groups WHERE fusion_hash = '{fusion_hash}'")
    assert FusionInfo(record).hash == fusion_hash
    shown = cinn_ray.KernelDatabase(db).show(fusion_hash[:12])
    assert [op["op"] for op in shown["record"]["ops"]].count("matmul") == products
    assert shown["kernels"]


def test_a_profile_shows_library_calls_with_their_sizes(db):
    model = cinn_ray.load(model_file("float64"), unpack(db), on_miss="error")
    steps = model.profile(feeds_for("float64", 7))["steps"]
    assert [(step["kernel"]["status"], step["bucket"]) for step in steps[::2]] == [
        ("library", "M=14,N=20,K=6"),
        ("library", "M=7,N=3,K=20"),
    ]
    assert (model.stats.hits, steps[1]["kernel"]["status"]) == (1, "tuned")


def test_an_upgraded_database_has_the_tables_indexes_and_views_of_a_new_one(db, tmp_path):
    def layout(file):
        names = [name for name in table_names(file) if not name.startswith("sqlite")]
        details = [execute(file, f"PRAGMA table_info({name})") for name in names]
        keys = [sorted(row[2:] for row in execute(file, f"PRAGMA foreign_key_list({name})")) for name in names]
        return (
            names,
            details,
            keys,
            execute(file, "SELECT name, sql FROM sqlite_master WHERE type != 'table' ORDER BY 1"),
        )

    cinn_ray.KernelDatabase(tmp_path / "new.db").import_(unpack(db))
    upgrade_schema(Database(db))
    assert layout(tmp_path / "new.db") == layout(db)


def test_a_float32_library_call_from_before_the_release_is_refused(db):
    """Such a plan is like the GPU's cut."""
    ((text,),) = execute(unpack(db), "SELECT plan FROM plans WHERE model = 'bare.onnx'")
    text = json.dumps(json.loads(text)["for_gpus"])
    with Database(db).writing() as connection:
        connection.execute(plans.update().filter_by(model="bare.onnx").values(plan=text, checksum=digest(text)))
    with pytest.raises(DatabaseError, match="Warm the model again"):
        cinn_ray.load(model_file("bare"), db).run(feeds_for("bare", 7))


@pytest.mark.filterwarnings("ignore:Release 0.1.0 planned .*plain.onnx")
def test_recorded_shapes_of_a_plan_with_products_ask_for_the_model_s_file(without_ray, db):
    summary = cinn_ray.warm(db=unpack(db), misses=True, trials=1)
    (failure,) = summary.failures
    assert "(packed.onnx) has matrix products" in failure and "cinn-ray warm MODEL --misses" in failure
    assert [row["model"] for row in cinn_ray.KernelDatabase(db).misses()] == ["packed.onnx"]
    plain = cinn_ray.load(model_file("plain"), db, on_miss="error")
    assert_serves(plain, "plain", 100)
    assert plain.stats.untuned_calls == 0
    assert not cinn_ray.warm(model_file("packed"), db=db, misses=True, trials=1).failed
    assert cinn_ray.KernelDatabase(db).misses() == []


def test_a_server_records_its_shapes_with_the_plan_as_it_was_stored(db, tmp_path):
    file = tmp_path / "misses.db"
    model = cinn_ray.load(model_file("tied"), unpack(db), on_miss="record", misses_file=file)
    assert_serves(model, "tied", 100)
    model.flush()
    query = "SELECT format, revision, plan FROM plans WHERE model = 'tied.onnx'"
    assert execute(file, query) == execute(db, query)


def test_both_cuts_keep_serving_when_a_model_is_warmed_for_another_gpu_and_pruned(without_ray, db):
    database = cinn_ray.KernelDatabase(unpack(db))
    before = database.ls()
    cinn_ray.warm(model_file("packed"), {"n": 7}, "cuda:sm_80", db)
    database.gc(older_than="100000d")
    assert [row for row in database.ls() if row["target"] != "cuda:sm_80"] == before
    model = cinn_ray.load(model_file("packed"), db, "cpu", on_miss="error")
    assert_serves(model, "packed", 7)
    assert model.stats.untuned_calls == 0
    assert [row["status"] for row in database.lookup("packed.onnx", {"n": 7}, target=CUDA)] == ["untuned"]


def test_warming_again_races_the_released_winners_without_a_search_and_keeps_their_rows(without_ray, db):
    database, file = cinn_ray.KernelDatabase(unpack(db, "more.db")), model_file("softmax")
    before = database.ls(model=file, target=CPU)
    summary = cinn_ray.warm(file, {"n": (5, 16)}, CPU, db)
    assert (summary.compiled, summary.trials) == (2, 0)
    database.gc()  # Servers that still run 0.1.0 can use no others.
    after = database.ls(model=file, target=CPU)
    assert [row | {"checked": None} for row in after if row["revision"] == 4] == before
    assert [row["status"] for row in after if row["revision"] == REVISION] == ["untuned", "tuned"]
    trials = database.show(after[0]["fusion_hash"])["trials"]
    raced = [Schedule(**trial["schedule"]) for trial in trials if trial["revision"] == REVISION]
    assert Schedule(**before[1]["schedule"]) in raced


@pytest.mark.skipif(HOST.name == CPU, reason="It needs a wider target.")
@pytest.mark.parametrize(("released_target", "revision"), [(HOST.name, 4), (CPU, REVISION)])
def test_a_newer_plan_for_narrower_vectors_does_not_displace_a_released_one(without_ray, db, released_target, revision):
    execute(unpack(db), f"UPDATE kernels SET target = '{released_target}' WHERE target = '{CPU}'")
    cinn_ray.warm(model_file("packed"), {"n": 7}, CPU, db, trials=0)
    steps = cinn_ray.load(model_file("packed"), db, on_miss="error").profile(feeds_for("packed", 7))["steps"]
    assert {step["kernel"]["revision"] for step in steps} == {revision}


def test_a_plan_whose_stored_product_is_lost_is_a_miss(emulated_hip, emulator, db):
    execute(unpack(db), f"DELETE FROM runners WHERE machine = '{HIP}'")
    with pytest.raises(MissError, match="Warm it first"):
        cinn_ray.load(model_file("bare"), db, "hip", on_miss="error")
    assert_serves(cinn_ray.load(model_file("bare"), db, "hip"), "bare", 7)
