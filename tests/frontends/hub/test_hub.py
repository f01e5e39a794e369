"""Serving from safetensors: which checkpoints a plan takes, what the others are told, and names on the hub."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cinn_ray
from cinn_ray.errors import InputError, MissError, ModelError
from cinn_ray.frontends.hub.names import HubName
from cinn_ray.frontends.opening import open_model
from cinn_ray.query.filters import find_models
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import find_plans
from cinn_ray.submission.job_archive import pack, unpack
from cinn_ray.warming.job import make_job
from tests.frontends.hub.tiny_models import assert_close, eager, make
from tests.without_ray import InProcessJob

ARCHITECTURE = "BertForSequenceClassification"
IDS = {"input_ids": np.array([[5, 9, 3], [7, 4, 8]])}
QUERY = "bert.encoder.layer.0.attention.self.query.weight"


def edit(folder, tensors=lambda found: found, **settings):
    save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({key: it for key, it in config.items() if it != "absent"}))


def original(folder):
    return getattr(transformers, ARCHITECTURE).from_pretrained(folder, dtype=torch.float32)


def in_old_style(tensors):
    renamed = {name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma"): it for name, it in tensors.items()}
    return renamed | {"cls.seq_relationship.bias": torch.zeros(2)}


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """A folder with the database, and with the bfloat16 checkpoint of an old release that it was warmed from."""
    root = tmp_path_factory.mktemp("hub")
    make(ARCHITECTURE).bfloat16().save_pretrained(root / "base")
    # The kernel is code from the hub, which must not be fetched.
    edit(root / "base", in_old_style, layer_norm_eps="absent", attn_implementation="org/kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
        cinn_ray.warm(root / "base", {"batch": 2, "sequence": 3}, "cpu", root / "kernels.db", trials=0)
    edit(root / "base", attn_implementation="absent")
    return root


@pytest.fixture
def folder(warmed, tmp_path):
    return shutil.copytree(warmed / "base", tmp_path / "model")


@pytest.fixture
def load(warmed, monkeypatch):
    """Load a model from a stored plan, which is then all that can serve it."""
    monkeypatch.setattr("cinn_ray.planning.planner.plan_model", None)
    return lambda model: cinn_ray.load(model, warmed / "kernels.db", on_miss="error")


def plans(warmed, model):
    source = open_model(model)
    return [entry.plan for entry in find_plans(Database(warmed / "kernels.db"), source.key, source.digest)]


def test_matrices_stay_in_bfloat16_and_results_are_those_of_float32(warmed, folder, load):
    assert {it["dtype"] for it in plans(warmed, folder)[0]["buffers"] if it["kind"] == "matrix"} == {"bfloat16"}
    assert_close(load(folder).run(IDS)["logits"], eager(original(folder), IDS)["logits"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_fine_tune_that_was_saved_anew_has_the_same_plan(dtype, tmp_path, load):
    tuned = make(ARCHITECTURE, seed=1, id2label={0: "no", 1: "yes"}, hidden_dropout_prob=0.3)
    tuned.to(dtype).save_pretrained(tmp_path, max_shard_size="3KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_close(load(tmp_path).run(IDS)["logits"], eager(original(tmp_path), IDS)["logits"])


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "relu"},
        {"layer_norm_eps": 0.1},
        {"token_dropout": True},
        {"tensors": lambda found: found | {"lm_head.weight": torch.zeros(2, 2, dtype=torch.bfloat16)}},
        {"tensors": lambda found: found | {QUERY: found[QUERY.removeprefix("bert.")].clone()}},
        {"tensors": lambda found: found | {"classifier.bias": torch.zeros(3)}},
        {"tensors": lambda found: {name: it for name, it in found.items() if name != "classifier.bias"}},
    ],
)
def test_any_other_change_is_a_miss(change, warmed, folder):
    assert plans(warmed, folder)
    edit(folder, **change)
    assert not plans(warmed, folder)


def test_a_config_may_name_another_file_of_weights(folder, load):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: -it for name, it in tensors.items()}, folder / "other.safetensors")
    before = load(folder).run(IDS)["logits"]
    edit(folder, transformers_weights="other.safetensors")
    expected = eager(original(folder), IDS)["logits"]
    assert not np.allclose(expected, before)
    assert_close(load(folder).run(IDS)["logits"], expected)
    edit(folder, transformers_weights="../base/model.safetensors")
    with pytest.raises(ModelError, match="not among its safetensors files"):
        load(folder)


def test_masks_and_token_types_are_optional(folder, load):
    model, expected = load(folder), original(folder)
    mask, types = np.array([[1, 1, 1], [1, 1, 0]], np.int32), np.array([[0, 1, 1], [0, 0, 1]])
    for feeds in (IDS | {"attention_mask": mask}, IDS | {"token_type_ids": types}):
        assert_close(model.run(transformers.BatchEncoding(feeds))["logits"], eager(expected, feeds)["logits"])
    with pytest.raises(InputError, match="sequence to be at most 32"):
        model.run({"input_ids": np.ones((1, 33), np.int64)})
    with pytest.raises(InputError, match="'input_ids' is missing"):
        model.run({})


def test_a_name_is_downloaded_once_and_then_needs_neither_network_nor_torch(warmed, folder, hub, load):
    shutil.copytree(folder, hub.root / "tuned")
    logits = load("hf://org/tuned").run(IDS)["logits"]
    assert_close(logits, eager(original(folder), IDS)["logits"])
    hub.requests.clear()
    pickled = pickle.dumps(load("hf://org/tuned"))
    assert f"hf://org/tuned@{hub.commit}".encode() in pickled
    script = f"""
import pickle, sys
print(pickle.load(sys.stdin.buffer).run({{"input_ids": {IDS["input_ids"].tolist()}}})["logits"].tolist())
slow = {{"torch", "transformers", "onnx", "sympy", "ml_dtypes", "huggingface_hub.file_download"}}
assert not slow & sys.modules.keys()
"""
    settings = os.environ | {"HF_HUB_CACHE": str(hub.root.with_name("hub-cache")), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.run([sys.executable, "-c", script], input=pickled, env=settings, capture_output=True)
    assert printed.returncode == 0, printed.stderr.decode()
    assert json.loads(printed.stdout) == logits.tolist() and not hub.requests
    assert "base" in find_models(Database(warmed / "kernels.db"), ["hf://org/tuned"])[0].names


def test_an_onnx_file_comes_with_its_data_and_keeps_its_name(hub, db, tmp_path, monkeypatch):
    weight = np.arange(64, dtype=np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[64] x) => (float[64] y) {y = Add(x, w)}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    (hub.root / "files/onnx").mkdir(parents=True)
    onnx.save(model, hub.root / "files/onnx/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    name = "hf://org/files@main/onnx/m.onnx"
    with pytest.raises(MissError, match=f"cinn-ray warm {name} --db"):
        cinn_ray.load(name, db, on_miss="error")
    np.testing.assert_array_equal(cinn_ray.load(name, db).run({"x": weight})["y"], 2 * weight)
    source = open_model(name)
    assert [entry.model for entry in find_plans(Database(db), source.key, source.digest)] == [name]
    (tmp_path / "job.toml").write_text(f'models = ["{name}"]')
    assert pack(make_job(tmp_path / "job.toml", targets="cpu"), tmp_path, print) == ([name], [])
    assert [each.label for each in unpack(tmp_path).models] == [name]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://org/absent", "has no repository org/absent, or it is private"),
        ("hf://org/gated", "is gated. Accept its terms at http://127.0.0.1"),
        ("hf://org/empty@v2", "has no revision 'v2'"),
        ("hf://org/empty", "has no config.json"),
        ("hf://org/empty/m.onnx", "has no file m.onnx"),
        ("hf://org/empty/model.safetensors", "For the repository's safetensors, give hf://org/empty."),
        ("hf://org/empty/../m.onnx", "does not have the form"),
        ("hf://gpt2", "Give the owner too"),
    ],
)
def test_a_wrong_name_is_explained(name, message, hub):
    (hub.root / "empty").mkdir()
    with pytest.raises(ModelError, match=message):
        cinn_ray.load(name)


def test_a_revision_may_hold_slashes():
    for text in ("hf://a/b@refs/pr/7/c/d.onnx", "hf://a/b@refs%2Fpr%2F7/c/d.onnx"):
        assert HubName.parse(text) == HubName.parse(str(HubName.parse(text))) == ("a/b", "refs/pr/7", "c/d.onnx")


def test_a_download_that_was_cut_off_can_be_repeated(folder, hub, load):
    shutil.copytree(folder, hub.root / "tuned")
    hub.cut_off = ("model.safetensors",)
    with pytest.raises(ModelError, match=r"The download of model\.safetensors of hf://org/tuned was cut off"):
        load("hf://org/tuned")
    hub.cut_off = ()
    np.testing.assert_array_equal(load("hf://org/tuned").run(IDS)["logits"], load(folder).run(IDS)["logits"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModel": "own.OwnModel"}}, "'OwnModel'.*is never run"),
        ({"model_type": "own", "architectures": None}, "model type 'own', which transformers .* does not know"),
        ({"model_type": "absent", "pretrained_cfg": {}}, "is a model of timm"),
        ({"architectures": ["pipeline"]}, "does not know"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ({"num_attention_heads": 5}, "cannot build its BertForSequenceClassification.*ValueError"),
        ({"intermediate_size": 20}, r"dense.bias' has the shape \[24\], but its config gives \[20\]"),
        ({"tensors": lambda found: {it: found[it] for it in found if it != "classifier.bias"}}, "lacks 'classifier.b"),
    ],
)
def test_a_model_that_cannot_work_is_explained(change, message, folder):
    edit(folder, **change)
    with pytest.raises(ModelError, match=message):
        cinn_ray.load(folder)


def test_a_library_that_a_class_lacks_is_named(folder, monkeypatch):
    def build(*_):
        raise ImportError("\nIt requires the timm library.\n")

    monkeypatch.setattr("cinn_ray.frontends.hub.importer.build_model", build)
    with pytest.raises(ModelError, match=r"^Cannot compile .*model: It requires the timm library\.$"):
        open_model(folder).graph(None)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "is cut off"),
        ("model.safetensors", lambda data: data[:100], "is cut off"),
        ("model.safetensors", lambda data: b"<html>" + data, "is no safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"[24]", b"[25]"), "do not fit its shape"),
        ("model.safetensors", None, r"pickled weights are never read\. If it holds an \.onnx"),
        ("config.json", lambda data: data[:-5], "is not valid JSON"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_a_damaged_file_is_explained(file, damage, message, folder, load):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(data))
    with pytest.raises(ModelError, match=message):
        load(folder)
