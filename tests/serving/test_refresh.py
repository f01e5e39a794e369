"""A model that takes new kernels while it serves."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from onnx.helper import make_tensor_value_info
from prometheus_client import CollectorRegistry

import cinn_ray
from cinn_ray.errors import BuildError, DatabaseError
from cinn_ray.formats.records import Binary
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import find_kernels
from cinn_ray.storage.tuning_results import GroupResult, save_groups
from tests.helpers import assert_within_reference, parse, random, save
from tests.kernel_lookup.test_probing import cross_build
from tests.storage.samples import execute

pytestmark = pytest.mark.usefixtures("without_ray")

FEEDS = {"x": random(9, 24), "w": random(24)}


def hide_buckets(db):
    """Leave only the generic kernels to be found."""
    execute(db, "UPDATE kernels SET target = '-' || target WHERE bucket != 'generic'")


def show_buckets(db):
    execute(db, "UPDATE kernels SET target = substr(target, 2) WHERE target LIKE '-%'")


def runs_tuned(model, feeds=FEEDS):
    before = model.stats.untuned_calls
    model.run(feeds)
    return model.stats.untuned_calls == before


def test_a_model_and_its_copy_take_new_kernels_without_their_file(tuned, db, monkeypatch):
    hide_buckets(db)
    model = cinn_ray.load(tuned, db, on_miss="error")
    twin, program = copy.copy(model), model.program_for(((9, 24), (24,)))
    assert (model.refresh(), runs_tuned(model), model.is_current(program)) == (0, False, True)
    show_buckets(db)
    moved = tuned.rename(tuned.with_name("moved.onnx"))
    assert (twin.refresh(), runs_tuned(model), runs_tuned(twin), model.is_current(program)) == (2, True, True, False)
    assert_within_reference(moved, FEEDS, model.run(FEEDS))
    (registry := CollectorRegistry()).register(cinn_ray.StatsCollector({"norm": model}))
    labels = {"model": "norm", "target": model.target}
    assert registry.get_sample_value("cinn_ray_model_refreshed_kernels_total", labels) == 2
    assert registry.get_sample_value("cinn_ray_model_untuned_calls_total", labels) == 1

    with monkeypatch.context() as patch:  # With nothing new, no binary is read.
        patch.delattr("cinn_ray.storage.serving.intact_binaries")
        assert model.refresh() == 0
    execute(db, "DELETE FROM kernels")
    assert (model.refresh(), runs_tuned(model)) == (0, True)


def test_a_matrix_is_not_packed_again_for_kernels_of_the_same_layout(db):
    proto, feeds = parse("(float[n, 8] x) => (y) { y = MatMul(x, w) }", w=random(8, 20)), {"x": random(3, 8)}
    model = cinn_ray.load(proto, db)
    (packed,) = model.constants.values()
    cinn_ray.warm(proto, {"n": 3}, "cpu", db, trials=0)
    assert model.refresh() == 1
    assert [held is packed for held in model.constants.values()] == [True]
    assert_within_reference(proto, feeds, model.run(feeds))
    assert model.stats.generic_calls == 0


def overridable():
    model = parse("(float[n] x) => (y) { y = Sub(x, w) }", w=random(1, seed=1))
    model.graph.input.append(make_tensor_value_info("w", 1, [1]))
    return model


@pytest.mark.parametrize(
    ("make", "options", "others"),
    [
        (lambda: parse("(float[n] x) => (y) { a = Neg(x)  b = Abs(a)  y = Neg(b) }"), {"deny_ops": ["Abs"]}, {}),
        (lambda: parse("(float[n] x, int64[2] s) => (y) { a = Neg(x)  y = Expand(a, s) }"), {}, {"s": [2, 1]}),
        (lambda: parse("(float[n] x, int64[1] s) => (y) { a = Neg(x)  y = Unsqueeze(a, s) }"), {}, {"s": [0]}),
        (overridable, {}, {"w": random(1)}),
    ],
    ids=["partitions", "scalar input", "specialization", "fed weight"],
)
def test_every_plan_behind_a_wrapper_is_refreshed(db, make, options, others):
    model, feeds = cinn_ray.load(make(), db, on_miss="record", **options), {"x": random(7), **others}
    before = model.run(feeds)["y"]
    cinn_ray.warm(db=db, misses=True, trials=1)
    assert (runs_tuned(model, feeds), model.refresh() > 0, runs_tuned(model, feeds)) == (False, True, True)
    np.testing.assert_array_equal(model.run(feeds)["y"], before)


def test_a_gpu_replays_no_graph_of_the_old_kernels_and_unloads_them(emulator, db):
    proto = parse("(float[n, 4] x) => (y, z) { y = Neg(x)  z = ReduceMax<keepdims=0>(x) }")
    model, feeds = cinn_ray.load(proto, db, "cuda"), {"x": random(3, 4)}
    for _ in range(3):
        model.run(feeds)
    program = weakref.ref(model.program_for(((3, 4),)).whole)
    cinn_ray.warm(proto, {"n": 3}, "cuda", db, trials=0)
    assert model.refresh() > 0
    assert program() is None
    for _ in range(3):
        assert_within_reference(proto, feeds, model.run(feeds))
    assert model.stats.generic_calls == 3


def test_calls_in_other_threads_stay_right_and_replaced_kernels_are_unloaded(tuned, db):
    def loaded_libraries():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:cinn-ray")

    def serve(size):
        feeds = FEEDS | {"x": random(size, 24)}
        results = {model.run(feeds)["y"].tobytes()}
        while not done.is_set():
            results.add(model.run(feeds)["y"].tobytes())
        for result in results:
            assert_within_reference(tuned, feeds, {"y": np.frombuffer(result, "f").reshape(size, 24)})

    def change_binaries(number):
        """Store the same code under a new hash, as if each search had found another winner."""
        for row in stored:
            binary = Binary(row.binary.code + bytes(number))
            result = GroupResult(record, "", row.target, [replace(row, binary=binary)], (), row.hardware)
            save_groups(database, [result])
        assert model.refresh() == len(stored)

    database, done = Database(db), Event()
    ((fusion_hash, record),) = execute(db, "SELECT fusion_hash, record FROM fusion_groups")
    model = cinn_ray.load(tuned, db, threads=1)
    stored = [row for row in find_kernels(database, [fusion_hash], [model.target]) if row.timing]
    change_binaries(1)
    before = loaded_libraries()
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(serve, size) for size in (9, 64)]
        try:
            for number in range(2, 8):
                change_binaries(number)
        finally:
            done.set()
        for call in calls:
            call.result()
    change_binaries(8)
    assert loaded_libraries() <= before


def test_a_refresh_that_fails_leaves_the_model_serving_and_can_be_repeated(tuned, db, monkeypatch):
    def refuse(*_):
        raise BuildError("It does not load.")

    hide_buckets(db)
    model = cinn_ray.load(tuned, db, on_miss="error")
    expected = model.run(FEEDS)["y"]
    show_buckets(db)
    sound = db.read_bytes()
    db.write_bytes(b"no database")
    with pytest.raises(DatabaseError):
        model.refresh()
    db.write_bytes(sound)
    execute(db, "UPDATE binaries SET code = code || 'x'")
    with pytest.raises(DatabaseError, match="altered"):
        model.refresh()
    db.write_bytes(sound)
    with monkeypatch.context() as patch, pytest.raises(BuildError):
        patch.setattr(model, "_load", refuse)  # The search may have kept the generic binary, which is loaded already.
        patch.setattr(model, "_loaded", {})
        model.refresh()
    np.testing.assert_array_equal(model.run(FEEDS)["y"], expected)
    assert (runs_tuned(model), model.refresh(), runs_tuned(model)) == (False, 2, True)


@pytest.mark.parametrize("has_launcher", [True, False])
def test_a_kernel_that_fails_its_first_check_is_not_taken(tmp_path, db, has_launcher):
    file, x = save(tmp_path, "(float[n] x) => (y) { y = Sub(x, c) }", c=np.float32(1.5)), random(3)
    cinn_ray.load(file, db)
    model = cinn_ray.load(file, db, on_miss="compile" if has_launcher else "error")
    execute(db, "DELETE FROM kernels")
    cross_build(file, db, miscompiles=True)
    if not has_launcher:
        execute(db, "DELETE FROM runners")
    with pytest.warns(UserWarning, match="failed its first check"):
        model.refresh()
    np.testing.assert_array_equal(model.run({"x": x})["y"], x - 1.5)
