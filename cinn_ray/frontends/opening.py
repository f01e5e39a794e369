"""Which front end reads a model."""

from collections.abc import Collection

from cinn_ray.frontends.onnx.outline import Outline
from cinn_ray.frontends.source import ModelSource, Source


def open_model(model: ModelSource, fallback: bool = True, denied: Collection[str] = ()) -> Source:
    """`denied` names ONNX ops that go to onnxruntime although we could compile them."""
    if isinstance(model, Source):
        return model
    return Outline(model, fallback, denied)
