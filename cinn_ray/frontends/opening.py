"""Which front end reads a model."""

import os
from collections.abc import Collection

from cinn_ray.errors import UsageError
from cinn_ray.frontends.onnx.outline import Outline
from cinn_ray.frontends.source import ModelSource, Source


def open_model(model: ModelSource, fallback: bool = True, denied: Collection[str] = ()) -> Source:
    """`denied` names ONNX ops that go to onnxruntime although we could compile them."""
    if isinstance(model, Source):
        return model
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".pt2"):
        from cinn_ray.frontends.torch.archive import Archive

        if denied:
            raise UsageError(f"Only ops of an ONNX model can be denied, and {model} is from PyTorch.")
        return Archive(model, fallback)
    return Outline(model, fallback, denied)
