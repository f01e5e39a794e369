"""Choosing the front end for a model, by its type or by its name."""

import os
from collections.abc import Collection
from pathlib import Path

from cinn_ray.errors import UsageError
from cinn_ray.frontends.hub.names import is_hub_name
from cinn_ray.frontends.onnx.source import OnnxSource
from cinn_ray.frontends.source import ModelSource, Source
from cinn_ray.util.files import is_file, with_home

_PADDLE_SUFFIXES = (".json", ".pdiparams", ".pdmodel", ".pdparams")


def open_model(model: ModelSource, fallback: bool = True, denied: Collection[str] = (), precision: str = "") -> Source:
    """Open a model of any format.

    `denied` names ONNX ops that go to onnxruntime although we could compile them. `precision` has been parsed.
    """
    source = _open(model, fallback, denied)
    if denied and not isinstance(source, OnnxSource):
        raise UsageError(f"Only ops of an ONNX model can be denied, and {source.label} is none.")
    return source.with_precision(precision) if precision else source


def _open(model: ModelSource, fallback: bool, denied: Collection[str]) -> Source:
    if isinstance(model, Source):
        return model
    if is_hub_name(model):
        from cinn_ray.frontends.hub.opening import open_hub_name

        return open_hub_name(model, fallback, lambda path: _open(path, fallback, denied))
    if isinstance(model, str | os.PathLike) and os.fspath(model).startswith("~") and not is_file(model):
        model = with_home(os.fspath(model))
    if isinstance(model, str | os.PathLike) and _is_transformers_folder(model):
        from cinn_ray.frontends.hub.repository import Folder
        from cinn_ray.frontends.hub.source import HubSource

        return HubSource(Folder(Path(model)), fallback)
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pt2":
        from cinn_ray.frontends.torch.source import ExportedSource

        return ExportedSource(model, fallback)
    if isinstance(model, str | os.PathLike) and (parts := _as_paddle(os.fspath(model))):
        from cinn_ray.frontends.paddle.source import PaddleSource

        return PaddleSource(*parts)
    return OnnxSource(model, fallback, denied)


def _is_transformers_folder(path: str | os.PathLike[str]) -> bool:
    return any(is_file(Path(path, name)) for name in ("config.json", "model.safetensors"))


def _as_paddle(path: str) -> tuple[str, str] | None:
    """Return the prefix and the suffix of a Paddle file, or None. Its users often give the prefix alone."""
    if (suffix := Path(path).suffix) in _PADDLE_SUFFIXES:
        return path.removesuffix(suffix), suffix
    is_prefix = not is_file(path) and any(is_file(path + each) for each in (".json", ".pdmodel"))
    return (path, "") if is_prefix else None
