"""The graph of each family of transformers against the model itself, at sizes of 1, with padding and with a cache."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cinn_ray
from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.inputs import interfaces
from cinn_ray.frontends.opening import open_model
from cinn_ray.graph.decoding import find_decoder
from tests.frontends.hub.tiny_models import SETTINGS, assert_close, assert_like_transformers, by_reference, eager, make
from tests.helpers import EXHAUSTIVE

QUICK = ["MistralForCausalLM"]
exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="set CINN_RAY_TEST_ALL_CASES")


@pytest.mark.parametrize("architecture", SETTINGS if EXHAUSTIVE else QUICK)
def test_the_graph_computes_what_transformers_does(architecture, tmp_path):
    model = make(architecture)
    model.save_pretrained(tmp_path)
    source = open_model(tmp_path)
    assert_like_transformers(model, *by_reference(source))
    assert (find_decoder(source.graph(source.value)) is not None) == model.can_generate()


@pytest.mark.parametrize(("architecture", "is_ignored"), [("DebertaV2Model", True), ("GPT2LMHeadModel", False)])
def test_token_types_are_ignored_only_where_transformers_ignores_them(architecture, is_ignored):
    model, feeds = make(architecture), {"input_ids": [[5, 7]]}
    without, given = (next(iter(eager(model, it).values())) for it in (feeds, feeds | {"token_type_ids": [[0, 1]]}))
    (interface,) = interfaces(model)
    assert "token_type_ids" not in interface.inputs
    assert ("token_type_ids" in interface.optional) == np.array_equal(without, given) == is_ignored


@exhaustive
@pytest.mark.parametrize("has_table", [False, True])
def test_a_head_that_the_config_ties_may_be_in_the_checkpoint(has_table, tmp_path):
    model = make("LlamaForCausalLM")
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"lm_head.weight": torch.randn_like(model.lm_head.weight)}
    if not has_table:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_like_transformers(type(model).from_pretrained(tmp_path), *by_reference(open_model(tmp_path)))


@exhaustive
def test_a_missing_pooler_is_left_out(tmp_path):
    model = make("BertModel")
    model.pooler = None
    model.save_pretrained(tmp_path)
    assert_like_transformers(model, *by_reference(open_model(tmp_path)))


@exhaustive
def test_ops_whose_shapes_depend_on_the_data_run_in_pytorch(tmp_path, db):
    model = make("BartForSequenceClassification", **SETTINGS["BartModel"])
    model.save_pretrained(tmp_path)
    feeds = {"input_ids": np.array([[0, 7, 2, 9, 2], [0, 2, 5, 2, 1]]), "attention_mask": np.arange(5) < [[5], [4]]}
    assert_close(cinn_ray.load(tmp_path, db).run(feeds)["logits"], eager(model, feeds)["logits"])


@exhaustive
@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("MambaForCausalLM", {}, "its layers keep more than keys and values"),
        ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "cannot trace"),
    ],
)
def test_a_model_that_cannot_be_traced_gets_one_message(architecture, settings, message, tmp_path, capsys):
    make(architecture, **settings).save_pretrained(tmp_path)
    capsys.readouterr()
    with pytest.raises(ModelError, match=message):
        cinn_ray.load(tmp_path)
    assert capsys.readouterr() == ("", "")
