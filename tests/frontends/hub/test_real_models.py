"""Public models by name, against transformers in float32. `make hub-check` runs this."""

import os

import numpy as np
import pytest
import torch
import transformers

import cinn_ray
from tests.frontends.hub.tiny_models import assert_close, eager
from tests.helpers import EXHAUSTIVE

pytestmark = pytest.mark.skipif(
    not (os.environ.get("CINN_RAY_TEST_DOWNLOADS") and EXHAUSTIVE), reason="run `make hub-check`"
)

TEXTS = ["translate English to German: The house is wonderful.", "The capital of France is"]
SOUND = np.sin(np.arange(32_000) * np.linspace(0.05, 0.3, 32_000), dtype=np.float32)


def original(name):
    (architecture,) = transformers.AutoConfig.from_pretrained(name).architectures
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)


def prepared(name, model, texts):
    """Return the model's inputs just as its tokenizer or processor gives them."""
    if model.main_input_name == "input_ids":
        return transformers.AutoTokenizer.from_pretrained(name)(texts, padding=len(texts) > 1, return_tensors="np")
    if model.main_input_name == "pixel_values":
        return {"pixel_values": np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)}
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return extractor(SOUND, sampling_rate=16_000, return_attention_mask=True, return_tensors="np")


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "openai/whisper-tiny",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_session_gives_the_greedy_tokens(name, db):
    model, session = original(name), cinn_ray.load(f"hf://{name}", db, fallback=False).session()
    feeds, tokens = dict(prepared(name, model, TEXTS[:1])), "input_ids"
    if model.config.is_encoder_decoder:
        tokens = "decoder_input_ids"
        feeds[tokens] = np.array([[model.config.decoder_start_token_id]])
    logits, chosen = [session.run(feeds)["logits"][:, -1:]], []
    for _ in range(16):
        chosen.append(logits[-1].argmax(-1))
        logits.append(session.run({tokens: chosen[-1]})["logits"])
    del feeds["attention_mask"]
    expected = eager(model, feeds | {tokens: np.concatenate([feeds[tokens], *chosen], 1)})["logits"][:, -len(logits) :]
    assert_close(np.concatenate(logits, 1), expected)
    np.testing.assert_array_equal(np.concatenate(chosen, 1), expected[:, :-1].argmax(-1))


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google/vit-base-patch16-224",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "facebook/dinov2-small",
        "facebook/wav2vec2-base-960h",
        "FacebookAI/roberta-base",
        "microsoft/resnet-50",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
def test_an_encoder_matches(name, db):
    model = original(name)
    feeds = prepared(name, model, TEXTS)
    found, expected = cinn_ray.load(f"hf://{name}", db, fallback=False).run(feeds), eager(model, feeds)
    assert list(found) == list(expected)
    for output in expected:
        assert_close(found[output], expected[output])
