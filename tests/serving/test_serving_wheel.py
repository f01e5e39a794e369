"""The serving wheel's source, in processes that cannot import what the wheel does not depend on."""

import os
import subprocess
import sys
import tomllib
from textwrap import dedent

import numpy as np
import pytest

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.frontends.onnx.source import OnnxSource
from tests.frontends.test_specializing import RESHAPE, SQUEEZE
from tests.helpers import HOST, save
from tests.kernel_lookup.test_probing import elsewhere
from tests.storage import released
from tests.storage.keys import write_key
from tests.storage.samples import execute
from tools.serving_wheel import ROOT, stage

pytestmark = pytest.mark.usefixtures("without_ray")

ABSENT = "alembic jinja2 onnx psycopg ray rich scipy_openblas32 sqlalchemy sympy torch triton typer"
PRELUDE = f"""
import sys, warnings
sys.modules.update(dict.fromkeys({ABSENT.split()}))
import numpy as np
import cinn_ray
from cinn_ray.errors import *

def error_of(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError("It raised nothing.")

def check(model, size=3):
    x = np.linspace(-1, 1, size, dtype="f")
    np.testing.assert_array_equal(model.run({{"x": x}})["y"], x - 1.5)
    return model
"""


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    stage(folder)
    return folder


@pytest.fixture
def serve(staged, tmp_path):
    def run(script, code=0, **variables):
        environment = os.environ | {"PYTHONPATH": str(staged), "XDG_CACHE_HOME": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-c", PRELUDE + dedent(script)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    return run


@pytest.fixture
def model(tmp_path):
    return save(tmp_path, "(float[n] x) => (float[n] y) { y = Sub(x, one) }", one=np.float32(1.5))


def test_it_serves_a_signed_bundle_and_records_and_refreshes(model, db, tmp_path, serve):
    key, database = write_key(tmp_path, "ours"), KernelDatabase(db)
    with elsewhere():  # The server then makes the first checks too.
        cinn_ray.warm(model, {"n": 3}, HOST.name, db, trials=0)
        database.export(tmp_path / "release.db", sign=key.private)
        cinn_ray.warm(model, {"n": 50}, HOST.name, db, trials=0)
        database.export(tmp_path / "next.db", sign=key.private)
    script = """
        import os, pickle
        model = check(cinn_ray.load("model.onnx", "release.db", on_miss="record"), 50)
        assert model.stats.generic_calls == 1
        model.flush()
        os.replace("next.db", "release.db")
        assert model.refresh() == 1
        assert check(model, 50).stats.generic_calls == 1
        model.profile({"x": np.ones(3, "f")})
        check(pickle.loads(pickle.dumps(cinn_ray.load("model.onnx", "release.db"))))
        session = cinn_ray.InferenceSession("model.onnx", db="release.db")
        assert session.run(None, {session.get_inputs()[0].name: np.ones(3, "f")})[0].tolist() == [-0.5] * 3
        assert "is refused" in error_of(TrustError, cinn_ray.load, "model.onnx", "kernels.db")
        del os.environ["CINN_RAY_TRUSTED_KEYS"]
        check(cinn_ray.load("model.onnx", "kernels.db", on_miss="record"), 7)
    """
    serve(script, CINN_RAY_TRUSTED_KEYS=key.public)
    file = tmp_path / "cache/cinn-ray/misses.db"
    assert [(row["model"], row["dims"], row["calls"]) for row in KernelDatabase(file).misses()] == [
        ("model.onnx", {"n": 50}, 2)
    ]
    assert [row["dims"] for row in database.misses()] == [{"n": 7}]
    tables = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert execute(file, tables) == execute(db, tables)
    assert KernelDatabase(file).verify() == []
    assert cinn_ray.warm(db=tmp_path / "new.db", misses_file=file, dry_run=True).left == 2


def test_every_miss_is_the_usual_error_with_its_cure(model, db, tmp_path, serve):
    cinn_ray.warm(model, {"n": 3}, HOST.name, db, trials=0)
    save(tmp_path, "(float[n] x) => (float[n] y) { y = Neg(x) }", "other.onnx")
    for name in ("kernels", "runners"):
        KernelDatabase(db).export(tmp_path / f"no-{name}.db")
        execute(tmp_path / f"no-{name}.db", f"DELETE FROM {name}")
    (tmp_path / "empty.db").touch()
    released.unpack(tmp_path / "released.db")
    script = f"""
        for on_miss in ("error", "compile", "record"):
            for problem, model, db, options in [
                ("There is no database", "model.onnx", "absent.db", {{}}),
                ("There is no database", "model.onnx", "empty.db", {{}}),
                ("has no plan for other.onnx", "other.onnx", "kernels.db", {{}}),
                ("is stored only", "model.onnx", "kernels.db", {{"precision": "bfloat16"}}),
                ("1 of the groups", "model.onnx", "no-kernels.db", {{}}),
                ("--disable-pass unroll_loops", "model.onnx", "kernels.db", {{"disable_passes": "Unroll-Loops"}}),
                ("the launcher", "model.onnx", "no-runners.db", {{}}),
            ]:
                message = error_of(MissError, cinn_ray.load, model, db, on_miss=on_miss, **options)
                for part in (problem, "Warm it first: cinn-ray warm /", "only serves (it lacks alembic, onnx,"):
                    assert part in message, message
        assert "serving[postgres]" in error_of(DatabaseError, cinn_ray.load, "model.onnx", "postgresql://a@127.0.0.1/b")
        assert "file's path" in error_of(DatabaseError, cinn_ray.load, "model.onnx", "sqlite:///kernels.db")
        for name in ("warm", "KernelDatabase", "Group", "onnx_backend"):
            assert "needs all of cinn-ray" in error_of(ImportError, getattr, cinn_ray, name)

        def run_released(name):
            model = cinn_ray.load({str(released.RELEASE)!r} + f"/{{name}}.onnx", "released.db", on_miss="record")
            shapes = ([size if isinstance(size, int) else 2 for size in each.shape] for each in model.inputs)
            model.run({{each.name: np.ones(shape, each.dtype) for each, shape in zip(model.inputs, shapes)}})
            model.flush()

        with warnings.catch_warnings(record=True) as caught:
            run_released("packed")
        assert any("db upgrade" in str(each.message) for each in caught), caught
        assert "scipy-openblas32" in error_of(MissError, run_released, "float64")
    """
    serve(script)


def test_specializations_are_chosen_without_reading_the_graph(db, tmp_path, serve, monkeypatch):
    key = write_key(tmp_path, "ours")
    calls = [
        ("squeeze.onnx", {"x": [[1.0, 1, 1]]}, [5, 5, 5]),
        ("squeeze.onnx", {"x": [[1.0, 1, 1]] * 2}, [[-1, -1, -1]] * 2),
        ("reshape.onnx", {"x": [0.0, 1, 2, 3, 4, 5], "shape": [2, 3], "axis": 1}, [3, 12]),
        ("unranked.onnx", {"x": [[2.0]]}, [[-2]]),
    ]
    # Jobs store two of the models, and a load that compiles stores the third.
    cinn_ray.warm(save(tmp_path, SQUEEZE, "squeeze.onnx"), {"n": (1, 2)}, HOST.name, db, trials=0)
    values = {"shape": [2, 3], "axis": 1}
    cinn_ray.warm(save(tmp_path, RESHAPE, "reshape.onnx"), {"n": 6}, HOST.name, db, trials=0, values=values)
    cinn_ray.load(save(tmp_path, "(float[] x) => (float[] y) { y = Neg(x) }", "unranked.onnx"), db).run(calls[3][1])
    KernelDatabase(db).export(tmp_path / "release.db", sign=key.private)

    monkeypatch.setattr(OnnxSource, "graph", lambda *_: pytest.fail("The graph was read."))
    for name, feeds, expected in calls:
        assert cinn_ray.load(tmp_path / name, db).run(feeds)["y"].tolist() == expected
    script = f"""
        for name, feeds, expected in {calls!r}:
            assert cinn_ray.load(name, "release.db").run(feeds)["y"].tolist() == expected
        model = cinn_ray.load("reshape.onnx", "release.db")
        assert "--value axis=0" in error_of(MissError, model.run, {calls[2][1]!r} | {{"axis": 0}})
        model = cinn_ray.load("unranked.onnx", "release.db")
        assert "--value x.rank=1" in error_of(MissError, model.run, {{"x": [1.0]}})
    """
    serve(script, CINN_RAY_TRUSTED_KEYS=key.public)


def test_the_command_says_what_is_missing(serve):
    printed = serve("from cinn_ray.__main__ import main; main()", code=2).stderr
    assert "it lacks alembic, onnx, ray, rich, sqlalchemy, sympy, typer" in printed
    assert "pip install cinn-ray" in printed


def test_its_requirements_are_those_of_the_full_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))

    def requirements(table):
        return {*table["dependencies"], *(each for some in table["optional-dependencies"].values() for each in some)}

    assert requirements(settings["tool"]["serving-wheel"]) <= requirements(settings["project"])
