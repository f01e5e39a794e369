"""`precision`, through every way in."""

import json
import re
import shlex

import numpy as np
import pytest

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.dtypes import DType, round_to_tf32
from cinn_ray.errors import MissError, UsageError
from cinn_ray.formats.precision import PRECISIONS, parse_precision, precision_of
from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model
from cinn_ray.submission import job_archive
from cinn_ray.warming.job import make_job
from tests.helpers import parse, planned, random, save

LINEAR = "(float[n, 40] x) => (float[n, 24] y) { y = MatMul(x, w) }"
X, W = random(5, 40), random(40, 24)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path, LINEAR, w=W)


def assert_of_rounded_operands(y, precision, x=X):
    """Within float32's error for 40 terms, which is far less than what the rounding changes."""
    left, right = (round_to_tf32(it) if precision == "tf32" else it.astype(DType(precision).numpy) for it in (x, W))
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, left.astype(float) @ right.astype(float), rtol=0, atol=1e-5)
    assert np.abs(y - x @ W).max() > 1e-3


def precisions(db):
    return sorted(row["precision"] or "" for row in KernelDatabase(db).models())


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        *((name, name) for name in PRECISIONS),
        (" BF16", "bfloat16"),
        ("fp16", "float16"),
        (np.float16, "float16"),
        (DType.BF16.numpy, "bfloat16"),
        ("float32", ""),
        (None, ""),
    ],
)
def test_spellings(spelling, meaning):
    assert parse_precision(spelling) == meaning


@pytest.mark.parametrize("wrong", ["int8", "float64", 16, True, False, ["tf32"], np.zeros(2)])
def test_a_wrong_value_is_refused_before_anything_is_stored(file, db, wrong):
    for call in (cinn_ray.load, cinn_ray.warm):
        with pytest.raises(UsageError, match="precision must be bfloat16, float16 or tf32, not"):
            call(file, db=db, precision=wrong)
    assert not db.exists()


def test_each_precision_has_a_key_of_its_own_that_tells_it(file):
    sources = [open_model(file, True, denied, name) for denied in ((), ["Relu"]) for name in ("", *PRECISIONS)]
    assert len({source.key for source in sources}) == len(sources)
    assert [precision_of(source.key) for source in sources] == [source.precision for source in sources]
    assert all(source.key == source.graph_key for source in sources if not source.precision)


def test_a_stored_key_under_a_precision_never_moves():
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    assert [open_model(model, precision=name).key[:16] for name in PRECISIONS] == [
        "691785d2afeaf8bb",
        "64a077534e5e7c3b",
        "417b738f4e9f754f",
    ]


def test_a_job_file_gives_it_and_an_option_overrides_that(file, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text('models = ["model.onnx"]\nprecision = "bf16"')
    assert [make_job(job, precision=each).precision for each in (None, "tf32", "float32")] == ["bfloat16", "tf32", ""]
    job.write_text('models = ["model.onnx"]\nprecision = "bflaot16"')
    with pytest.raises(UsageError, match=r"job\.toml: precision must be .* Did you mean 'bfloat16'"):
        make_job(job)


def test_a_submitted_job_is_planned_under_it(file, tmp_path, program, monkeypatch):
    def submit(job, *_):
        job_archive.pack(job, tmp_path, pytest.fail)
        raise SystemExit(0)

    monkeypatch.setattr("cinn_ray.submission.submit.submit_job", submit)
    (tmp_path / "job.toml").write_text('models = ["model.onnx"]')
    program("submit", "job.toml", "--precision", "float16")
    (shipped,) = job_archive.unpack(tmp_path).models
    assert shipped.key == open_model(file, precision="float16").key


def test_a_miss_names_the_stored_precision_and_its_command_cures_it(file, db, program, without_ray):
    np.savez("in.npz", x=X)
    run = "run", file, "--inputs=in.npz", "--outputs=out.npz", "--db", db, "--on-miss=error", "--precision=bf16"
    cinn_ray.load(file, db)
    cinn_ray.load(file, db, precision="tf32")
    told = "asked for with precision bfloat16, but is stored only without a precision and with precision tf32."
    assert told in program("explain", file, "--db", db, "--precision=bf16").out
    error = program(*run, code=1).err
    assert told in error
    program(*shlex.split(error.partition("Warm it first: cinn-ray ")[2]), "--dim=n=5", "--trials=0")
    assert json.loads(program(*run, "--profile", "--json").out)["compiles"] == 0
    assert precisions(db) == ["", "bfloat16", "tf32"]
    assert_of_rounded_operands(np.load("out.npz")["y"], "bfloat16")


def test_the_cure_for_a_model_without_a_file_carries_it(db):
    with pytest.raises(MissError, match=r"cinn_ray\.warm\(model, db=.*, precision='float16'\)$") as caught:
        cinn_ray.load(parse(LINEAR, w=W), db, on_miss="error", precision="fp16")
    assert "stored only" not in str(caught.value)


def test_listings_tell_the_precisions_of_one_file_apart(file, db, program):
    for name in (None, "bfloat16"):
        cinn_ray.load(file, db, precision=name)
    database = KernelDatabase(db)
    assert len(re.findall(r"(?m)^\w{12}  (?:-|bfloat16) .* model\.onnx$", program("db", "models", "--db", db).out)) == 2
    (rounded,) = (row["id"] for row in database.models() if row["precision"])
    own = {row["fusion_hash"] for row in database.ls(model=rounded)}
    for model, name in [(file, "bf16"), (rounded, None)]:
        assert {row["fusion_hash"] for row in database.lookup(model, {"n": 5}, precision=name)} == own
    file.unlink()
    printed = program("db", "lookup", "model.onnx", "--dim=n=5", "--db", db, "--precision=bf16", "--json").out
    assert {row["fusion_hash"] for row in json.loads(printed)} == own
    for model in ("model.onnx", rounded):
        with pytest.raises(UsageError, match=r"with precision tf32, but is stored only .*with precision bfloat16"):
            database.lookup(model, {"n": 5}, precision="tf32")
    program("report", "--db", db, "--output=page.html")
    assert "model.onnx (bfloat16)" in (db.parent / "page.html").read_text()
    assert sorted(database.gc(older_than=0, dry_run=True)["models"]) == ["model.onnx", "model.onnx (bfloat16)"]


def test_recorded_shapes_keep_their_precision(file, db, without_ray):
    def recorded():
        return {row["precision"] for row in KernelDatabase(db).misses()}

    for name in PRECISIONS:
        model = cinn_ray.load(file, db, on_miss="record", precision=name)
        model.run({"x": X})
        model.flush()
    summary = cinn_ray.warm(file, db=db, misses=True, dry_run=True)
    assert "Those that ran with precision bfloat16 and with precision float16 and" in summary.notes[0]
    cinn_ray.warm(db=db, misses=True, trials=1, precision="tf32")
    assert recorded() == {"bfloat16", "float16"}
    cinn_ray.warm(db=db, misses=True, trials=1)
    assert recorded() == set()
    for name in PRECISIONS:
        model = cinn_ray.load(file, db, on_miss="error", precision=name)
        assert_of_rounded_operands(model.run({"x": X})["y"], name)
        assert model.stats.untuned_calls == 0


def test_a_group_is_not_changed_by_being_loaded_with_one(db):
    group = cinn_ray.Group()
    group.output("y", group.input("x", ["n", 40]) @ group.weight(W))
    assert_of_rounded_operands(cinn_ray.load(group, db, precision="bfloat16").run({"x": X})["y"], "bfloat16")
    np.testing.assert_allclose(cinn_ray.load(group, db).run({"x": X})["y"], X @ W, atol=1e-5)
    assert precisions(db) == ["", "bfloat16"]


def test_the_onnx_backend_takes_it(db):
    assert_of_rounded_operands(
        cinn_ray.onnx_backend.run_model(parse(LINEAR, w=W), X, db=db, precision="tf32").y, "tf32"
    )


def test_it_reaches_each_plan_of_a_specialised_model(db):
    text = "(float[n, 40] x, int64[2] shape) => (y) { p = MatMul(x, w)  r = Reshape(p, shape)  y = Squeeze(r) }"
    model = cinn_ray.load(parse(text, w=W), db, precision="float16")
    for shape in ([2, 60], [10, 12]):
        assert_of_rounded_operands(model.run({"x": X, "shape": shape})["y"].reshape(5, 24), "float16")


def test_ops_in_the_fallback_stay_as_they_are(db):
    text = "(float[n, 40] x) => (float[n, 24] y, float[n, 24] z) { y = MatMul(x, w)  z = Gemm(x, w) }"
    outputs = cinn_ray.load(parse(text, w=W), db, deny_ops="Gemm", precision="bfloat16").run({"x": X})
    assert_of_rounded_operands(outputs["y"], "bfloat16")
    np.testing.assert_allclose(outputs["z"], X @ W, atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int32"])
def test_products_of_other_types_are_left_alone(dtype, precision):
    element = {"float64": "double"}.get(dtype, dtype)
    text = f"({element}[n, 8] x, {element}[8, 8] w) => ({element}[n, 8] y) {{ y = Gemm<alpha = 2.0>(x, w, x) }}"
    assert planned(text, precision).records == planned(text).records


def test_a_paddle_model_takes_it(saved):
    plain, rounded = (plan_model(open_model(saved / "encoder", precision=name)) for name in ("", "bfloat16"))
    for model, dtype in [(plain, "float32"), (rounded, "bfloat16")]:
        assert {buffer["dtype"] for buffer in model.plan["buffers"] if buffer["kind"] == "matrix"} == {dtype}
