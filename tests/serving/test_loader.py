import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cinn_ray
from cinn_ray.errors import BuildError, InputError, MissError, UsageError
from cinn_ray.storage.connection import Database
from cinn_ray.storage.queries import list_kernels
from cinn_ray.tuning.builder import Builder
from tests.helpers import HOST, LAYER_NORM, assert_within_reference, parse, random, save

AFFINE = "(float[n, 8] x) => (float[n, 8] y) { m = Mul(x, w)  y = Add(m, c) }"
X = random(3, 8)


def affine(seed=0, shift=1):
    return parse(AFFINE, w=random(8, seed=seed), c=np.float32(shift)), X * random(8, seed=seed) + np.float32(shift)


def execute(db, statement):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_a_miss_compiles_once_and_is_stored(db):
    model, expected = affine()
    first, second = cinn_ray.load(model, db=db), cinn_ray.load(model, db=db, on_miss="error")
    assert [(each.stats.hits, each.stats.compiles) for each in (first, second)] == [(0, 1), (1, 0)]
    assert_array_equal(second.run({"x": X})["y"], expected)


def test_a_miss_can_be_an_error_that_gives_its_cure(db, tmp_path):
    path = save(tmp_path, AFFINE, w=random(8), c=np.float32(1))
    with pytest.raises(MissError, match=f"cinn-ray warm {path} --db {db}"):
        cinn_ray.load(path, db=db, on_miss="error")
    assert not db.exists()


def test_a_plan_is_not_reused_when_a_folded_constant_changes(db):
    for shift, compiles in [(1, 1), (2, 1), (1, 0)]:
        model, expected = affine(shift=shift)
        loaded = cinn_ray.load(model, db=db)
        assert loaded.stats.compiles == compiles
        assert_array_equal(loaded.run({"x": X})["y"], expected)


@pytest.mark.parametrize("damage", ["DELETE FROM plans", "UPDATE plans SET plan = replace(plan, '8', '9')"])
def test_a_missing_or_altered_plan_is_made_again_and_is_no_miss(db, damage):
    model, expected = affine()
    cinn_ray.load(model, db=db)
    execute(db, damage)
    assert_array_equal(cinn_ray.load(model, db=db, on_miss="error").run({"x": X})["y"], expected)


def test_compiling_without_a_compiler_says_what_to_do(db, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match="needs a compiler, but there is no cc"):
        cinn_ray.load(affine()[0], db=db)


def test_a_database_that_cannot_be_written_still_serves_what_was_compiled(tmp_path):
    (tmp_path / "file").touch()
    model, expected = affine()
    with pytest.warns(UserWarning, match="next load will repeat"):
        assert_array_equal(cinn_ray.load(model, db=tmp_path / "file" / "kernels.db").run({"x": X})["y"], expected)


@pytest.mark.parametrize(
    "options", [{"on_miss": "ignore"}, {"threads": 0}, {"target": 3}, {"device": "0"}, {"disable_passes": [3]}]
)
def test_wrong_options(options):
    with pytest.raises(UsageError):
        cinn_ray.load(affine()[0], **options)


def test_a_sample_that_is_no_dict_is_refused_before_anything_is_stored(db):
    with pytest.raises(InputError, match="takes a dict from input names to arrays, not a ndarray"):
        cinn_ray.load(affine()[0], db, sample=X)
    assert not db.exists()


def test_a_target_may_be_an_object_that_prints_as_its_name(db):
    class Device:
        def __str__(self):
            return "cpu"

    assert cinn_ray.load(affine()[0], db, target=Device()).target == HOST.name


def test_kernels_without_a_pass_serve_only_those_who_ask_for_them(db):
    model, feeds = parse(LAYER_NORM), {"x": random(3, 24), "w": random(24)}
    without = cinn_ray.load(model, db, disable_passes=["contract_sums"])
    assert_within_reference(model, feeds, without.run(feeds))
    with pytest.raises(MissError):
        cinn_ray.load(model, db, on_miss="error")
    assert cinn_ray.load(model, db).stats.compiles == 1
    assert cinn_ray.load(model, db, on_miss="error", disable_passes=["contract_sums"]).stats.hits == 1
    rows = list_kernels(Database(db))
    assert [row["target"] for row in rows] == [HOST.name, f"{HOST.name}~contract_sums"]
    assert rows[0]["binary_hash"] != rows[1]["binary_hash"]


def test_missing_groups_compile_side_by_side_and_once_each(db, monkeypatch):
    both, compiled, honest = threading.Barrier(2, timeout=60), [], Builder.compile

    def compile_with_the_other(self, target, source, may_spill):
        both.wait()
        compiled.append(source)
        return honest(self, target, source, may_spill)

    monkeypatch.setattr(Builder, "compile", compile_with_the_other)
    monkeypatch.setattr("cinn_ray.serving.compile_on_miss.available_threads", lambda: 2)
    model = parse("(float[n] x, float[m] z) => (float[n] y, float[m] w) { y = Neg(x)  w = Abs(z) }")
    outputs = cinn_ray.load(model, db).run({"x": X[0], "z": X[1, :5]})
    assert_array_equal(outputs["y"], -X[0])
    assert_array_equal(outputs["w"], abs(X[1, :5]))
    assert len(compiled) == len(set(compiled)) == 2
