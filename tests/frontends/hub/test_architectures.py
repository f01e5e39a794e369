"""The graph of each family of transformers against the model itself, at sizes of 1, with padding and with a cache."""

import pytest

from cinn_ray.frontends.opening import open_model
from tests.frontends.hub.tiny_models import SETTINGS, assert_like_transformers, by_reference, make
from tests.helpers import EXHAUSTIVE

QUICK = ["WhisperForConditionalGeneration"]


@pytest.mark.parametrize("architecture", SETTINGS if EXHAUSTIVE else QUICK)
def test_the_graph_computes_what_transformers_does(architecture, tmp_path):
    model = make(architecture)
    model.save_pretrained(tmp_path)
    assert_like_transformers(model, *by_reference(open_model(tmp_path)))
