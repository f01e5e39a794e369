"""A model's files may change at any time. It then keeps its weights, or its load fails with a clear error."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import cinn_ray
from cinn_ray.errors import ModelError
from cinn_ray.frontends.opening import open_model
from cinn_ray.serving import finding
from tests.helpers import parse

LOOKUP = "e = Gather(table, i)  p = MatMul(e, w)"
MODELS = {
    "plain": f"(int64[n] i) => (y) {{ {LOOKUP}  y = Identity(p) }}",
    "piece": "(int64[n] i) => (y) { k = Cast<to = 9>(i)  e = Compress<axis = 0>(table, k)  y = MatMul(e, w) }",
    "specialised": f"(int64[n] i, int64[1] shape) => (y) {{ {LOOKUP}  r = Reshape(p, shape)  y = Squeeze(r) }}",
}
FEEDS = {"i": np.array([8000]), "shape": np.array([-1])}


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("changing") / "kernels.db"


def write(folder, value, kind="plain", is_external=True):
    """Each of its outputs is the square of the value."""
    folder.mkdir()
    model = parse(MODELS[kind], table=np.full((8192, 64), value, "f"), w=np.eye(64, dtype="f") * value)
    onnx.save(model, folder / "m.onnx", save_as_external_data=is_external, all_tensors_to_one_file=False)
    return folder / "m.onnx"


def overwrite(old, new):
    for file in new.parent.iterdir():
        shutil.copyfile(file, old.with_name(file.name))


def overwrite_keeping_dates(old, new):
    for file in old.parent.iterdir():
        status = file.stat()
        with file.open("r+b") as opened:
            opened.write(new.with_name(file.name).read_bytes())
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(old, _):
    for file in old.parent.iterdir():
        file.write_bytes(b"")


def move_in(old, new):
    for file in list(new.parent.iterdir()):
        file.replace(old.with_name(file.name))


def outputs(model, **feeds):
    return set(model.run({name: (FEEDS | feeds)[name] for name in model.input_names})["y"].flat)


def change_during_load(monkeypatch, change):
    """Between opening the files and reading the weights."""
    find_plans = finding.find_plans
    monkeypatch.setattr(finding, "find_plans", lambda *given, **kw: (kw or change(), find_plans(*given, **kw))[1])


@pytest.mark.parametrize("is_external", [False, True], ids=["inline", "external"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_loaded_model_keeps_its_weights(tmp_path, db, kind, is_external):
    old, new = (write(tmp_path / str(value), value, kind, is_external) for value in (2, 3))
    model = cinn_ray.load(old, db)
    assert str(old.parent) not in Path("/proc/self/maps").read_text()
    overwrite(old, new)
    assert outputs(model) == {4}
    truncate(old, new)
    assert outputs(model, shape=np.array([64])) == {4}


@pytest.mark.parametrize("is_external", [False, True], ids=["inline", "external"])
@pytest.mark.parametrize("change", [overwrite, overwrite_keeping_dates, truncate])
def test_a_file_that_is_written_during_load_is_an_error(tmp_path, db, monkeypatch, change, is_external):
    old, new = (write(tmp_path / str(value), value, is_external=is_external) for value in (2, 3))
    change_during_load(monkeypatch, lambda: change(old, new))
    with pytest.raises(ModelError, match="changed while it was being read"):
        cinn_ray.load(old, db)


def test_a_single_file_may_be_replaced_during_load(tmp_path, db, monkeypatch):
    old, new = (write(tmp_path / str(value), value, is_external=False) for value in (2, 3))
    change_during_load(monkeypatch, lambda: move_in(old, new))
    assert outputs(cinn_ray.load(old, db)) == {4}


@pytest.mark.parametrize("kind", ["plain", "specialised"])
def test_a_load_in_the_middle_of_an_update_of_several_files_is_an_error(tmp_path, db, monkeypatch, kind):
    old, new = (write(tmp_path / str(value), value, kind) for value in (2, 3))
    new.with_name("table").replace(old.with_name("table"))
    change_during_load(monkeypatch, lambda: move_in(old, new))
    with pytest.raises(ModelError, match="changed while it was being read"):
        cinn_ray.load(old, db)


def test_paddles_weights_are_those_of_the_file_that_was_opened(tmp_path, saved):
    for suffix in (".json", ".pdiparams"):
        shutil.copy(saved / f"layer_norm{suffix}", tmp_path)
    held, unread, original = (open_model(folder / "layer_norm") for folder in (tmp_path, tmp_path, saved))
    held.detach()
    (tmp_path / "layer_norm.pdiparams").write_bytes(b"")
    name = held.weight_names[0]
    assert_array_equal(held.read(name), original.read(name))
    with pytest.raises(ModelError, match="changed while it was being read"):
        unread.read(name)


def test_a_later_plan_takes_a_weight_out_of_the_matrix_that_it_was_packed_into(tmp_path, db):
    text = """(float[n, 40] x, bool flag) => (y) { y = If(flag) <
        then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = Neg(w) }> }"""
    w = np.arange(40 * 50, dtype="f").reshape(40, 50)
    model, x = cinn_ray.load(parse(text, w=w), db), np.eye(40, dtype="f")
    assert_array_equal(model.run({"x": x, "flag": True})["y"], w)
    assert_array_equal(model.run({"x": x, "flag": False})["y"], -w)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_pt2_file_that_is_written_is_an_error_only_during_load(tmp_path, db, monkeypatch, change):
    torch = pytest.importorskip("torch")
    old, new, spare = (tmp_path / str(value) / "m.pt2" for value in (2, 3, 4))
    for value, file in enumerate((old, new, spare), start=2):
        file.parent.mkdir()
        table = torch.nn.Embedding.from_pretrained(torch.full((8192, 64), float(value)))
        torch.export.save(torch.export.export(table, (torch.tensor([0, 1]),)), file)
    model = cinn_ray.load(old, db)
    change(old, new)
    (rows,) = model.run({model.input_names[0]: [0, 8000]}).values()
    assert set(rows.flat) == {2}
    change_during_load(monkeypatch, lambda: change(spare, new))
    with pytest.raises(ModelError, match="changed while it was being read"):
        cinn_ray.load(spare, db)
