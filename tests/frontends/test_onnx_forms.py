"""Unusual ways to write an ONNX model, all of which onnxruntime runs."""

import gzip
import io
import pickle
import resource
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

import cinn_ray
from cinn_ray.errors import InputError, MissError, ModelError, UsageError
from cinn_ray.frontends.opening import open_model
from tests.helpers import parse, random

SHIFT = "(float[n, 3] x) => (y) { y = Add(x, w) }"
X, W = random(2, 3), np.float32([1, 2, 3])


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("forms") / "kernels.db"


def written(folder, model):
    """`onnx.save` would put external data in order."""
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_inline_data_wins_over_leftover_entries(tmp_path, db, place):
    (tmp_path / "old").write_bytes(np.float32([7, 8, 9]).tobytes())
    set_external_data(tensor := numpy_helper.from_array(W, "w"), "old")
    tensor.data_location = onnx.TensorProto.DEFAULT
    model = parse(SHIFT)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model = parse("""(float[n, 3] x) => (y) { s = ReduceL1<keepdims = 0>(x)  c = Cast<to = 9>(s)  y = If(c) <
            then_branch = a () => (float[n, 3] p) { p = Add(x, w) },
            else_branch = b () => (float[n, 3] q) { q = Neg(x) }> }""")
        model.graph.node[-1].attribute[0].g.initializer.append(tensor)
    assert_array_equal(cinn_ray.load(written(tmp_path, model), db).run({"x": X})["y"], X + W)


@pytest.mark.parametrize("offset", [None, 4])
def test_external_data_without_a_length(tmp_path, offset):
    (tmp_path / "data").write_bytes(bytes(offset or 0) + W.tobytes() + b"the next weight")
    model = parse(SHIFT, w=W)
    set_external_data(model.graph.initializer[0], "data", offset)
    model.graph.initializer[0].ClearField("raw_data")
    assert_array_equal(open_model(written(tmp_path, model)).read("w"), W)


def with_dims(*names):
    model = parse("(float[a, b] x) => (y) { y = Neg(x) }")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    return model


@pytest.mark.parametrize("name", ["?", "None", "-1", "*", "unk"])
def test_axes_with_one_placeholder_may_differ(db, name):
    assert_array_equal(cinn_ray.load(with_dims(name, name), db).run({"x": X})["y"], -X)


def test_a_range_for_a_placeholder_goes_to_its_axes(db, without_ray):
    summary = cinn_ray.warm(with_dims("?", "?"), {"?": (1, 4), "x.1": (2, 3)}, "cpu", db, trials=0)
    assert summary.dims == {"x.0": (1, 4), "x.1": (2, 3)}


def test_a_range_for_an_axis_that_follows_from_the_inputs_is_not_needed(db, without_ray):
    model = parse("(float[1, 2, h] x) => (y) { p = MaxPool<kernel_shape = [2]>(x)  y = Neg(p) }")
    assert cinn_ray.warm(model, {"h": (2, 4), "p.2": (1, 3)}, "cpu", db, trials=0).dims == {"h": (2, 4)}
    with pytest.raises(UsageError, match=r"has no dim 'q\.2'"):
        cinn_ray.warm(model, {"q.2": (1, 3)}, "cpu", db, trials=0)


def test_more_external_files_than_may_be_open(tmp_path):
    weights = {f"w{number}": W + number for number in range(1100)}
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(parse(SHIFT, **weights), tmp_path / "m.onnx", **options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        source = open_model(tmp_path / "m.onnx")
        assert_array_equal(list(map(source.read, weights)), list(weights.values()))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_a_sparse_initializer(db, places):
    model, values = parse(SHIFT), numpy_helper.from_array(np.float32([4, 5]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(places)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    assert_array_equal(cinn_ray.load(model, db).run({"x": X})["y"], X + np.float32([[0, 4, 0], [0, 0, 5]]))


def without_shapes(text, **weights):
    model = parse(text, **weights)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


def test_inputs_without_a_shape_take_any_rank(db):
    model = cinn_ray.load(without_shapes("(float x, float z) => (y) { y = Sub(x, z) }"), db, sample={"x": X, "z": W})
    for x, z in ((X, W), (X[:1], X), (W, 2.0), ([[1.0, 2.0]], [3.0])):
        assert_array_equal(model.run({"x": x, "z": z})["y"], np.float32(x) - np.float32(z), strict=True)
    with pytest.raises(InputError, match="'x' cannot be read"):
        model.run({"x": [[1.0], []], "z": W})


def test_an_input_without_a_shape_may_decide_one(db):
    model = cinn_ray.load(without_shapes("(float x, int64 s) => (y) { y = Reshape(x, s) }"), db)
    assert_array_equal(model.run({"x": X, "s": [3, -1]})["y"], X.reshape(3, 2))


def test_a_rank_is_warmed_as_the_miss_says(tmp_path, program, without_ray):
    file = written(tmp_path, without_shapes("(float x) => (y) { y = Abs(x) }"))
    with pytest.raises(UsageError, match=r"--value x\.rank=2"):
        cinn_ray.warm(file, trials=0)
    model = cinn_ray.load(file, on_miss="error")
    with pytest.raises(MissError, match=r"--value x\.rank=2"):
        model.run({"x": X})
    program("warm", file, "--value", "x.rank=2", "--trials", 0)
    assert_array_equal(model.run({"x": X})["y"], abs(X))


DEFAULTS = "(float[n, 3] x, float[3, k] w, float b) => (y) { p = MatMul(x, w)  y = Add(p, b) }"


def test_an_initializer_that_is_an_input_may_be_fed(tmp_path, db):
    file = written(tmp_path, parse(DEFAULTS, w=np.eye(3, dtype="f"), b=np.array(1, "f")))
    model = cinn_ray.load(file, db)
    file.write_bytes(b"")
    assert model.input_names == ("x",)
    wide = np.eye(3, 5, dtype="f")
    for fed, want in (({}, X + 1), ({"b": 2.0}, X + 2), ({"w": wide}, X @ wide + 1), ({"b": 3.0}, X + 3), ({}, X + 1)):
        assert_array_equal(model.run({"x": X} | fed)["y"], want)
    with pytest.raises(InputError, match=r"'w' must have shape \[3, k\]"):
        model.run({"x": X, "w": W})


def test_a_fed_initializer_may_decide_a_shape(db):
    model = parse("(float[n, 3] x, int64[2] s) => (y) { y = Reshape(x, s) }", s=np.array([1, -1]))
    loaded = cinn_ray.load(model, db, sample={"x": X, "s": [3, 2]})
    assert [loaded.run({"x": X} | fed)["y"].shape for fed in ({"s": [3, 2]}, {}, {"s": [6, 1]})] == [
        (3, 2), (1, 6), (6, 1),
    ]  # fmt: skip


def test_a_fed_initializer_reaches_a_partition(db):
    model = parse("(float[n, 3] x, bool[3] k) => (y) { y = Compress<axis = 1>(x, k) }", k=np.array([True, False, True]))
    loaded = cinn_ray.load(model, db)
    assert_array_equal(loaded.run({"x": X})["y"], X[:, ::2])
    assert_array_equal(loaded.run({"x": X, "k": [False, True, False]})["y"], X[:, 1:2])


def test_a_fed_initializer_is_warmed_as_the_miss_says(tmp_path, program, without_ray):
    file = written(tmp_path, parse("(float[n, 3] x, float[3] w) => (y) { y = Max(x, w) }", w=W))
    program("warm", file, "--trials", 0)
    model = cinn_ray.load(file, on_miss="error")
    assert_array_equal(model.run({"x": X})["y"], np.maximum(X, W))
    program("warm", file, "--value", "w.fed=1", "--trials", 0)
    assert_array_equal(model.run({"x": X, "w": -W})["y"], np.maximum(X, -W))
    with pytest.raises(MissError, match=r"--value w\.fed=1"):
        cinn_ray.load(file, tmp_path / "other.db", on_miss="error", sample={"x": X, "w": W})


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return data.getvalue()


def as_text(form):
    return onnx.serialization.registry.get(form).serialize_proto(parse(SHIFT, w=W))


OTHER_FILES = [
    (b"\x14\0\0\0ORTM\0\0\x0c\0", r"\.ort format"),
    (b'\x40\0\0\0\0\0\0\0{"w":{"dtype":"F32"', "a safetensors file.*give its folder"),
    (b'{\n  "architectures": ["BertModel"]\n}', "the config of a model of transformers. Give its folder"),
    (b"GGUF\3\0\0\0", "a GGUF file"),
    (zipped("model/data.pkl"), "a PyTorch checkpoint"),
    (zipped("model/data/weights/weight_0"), r"ends in \.pt2"),
    (zipped("x.npy"), "numpy arrays"),
    (gzip.compress(b"model"), "compressed"),
    (pickle.dumps({"w": 1}), "a Python pickle"),
    (b"<!DOCTYPE html>\n<html>", "a web page"),
    (b"Entry not found", "a text file"),
    *((as_text(form), "an ONNX graph as text") for form in ("textproto", "onnxtxt", "json")),
]


@pytest.mark.parametrize(("content", "message"), OTHER_FILES, ids=range(len(OTHER_FILES)))
def test_a_file_of_another_kind_is_told_by_its_content(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path / "m.onnx")
