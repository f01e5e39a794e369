"""A model that takes or gives integers of 4 bits, which its plans hold in 8."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import InputError
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.outputs import check_host_outputs, check_names
from cinn_ray.runtime.profile import Profile

_HELD_IN = {"int4": np.int8, "uint4": np.uint8}


def widen_feeds(feeds: Mapping[str, Any], types: Mapping[str, str]) -> Mapping[str, Any]:
    """Return the feeds with each one that `types` names in 8 bits. Any other fault is left for the model to report."""
    if not types or not isinstance(feeds, Mapping):
        return feeds
    return {name: _widen(name, value, types[name]) if name in types else value for name, value in feeds.items()}


def _widen(name: str, value: object, dtype: str) -> Array:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.name != dtype:
        raise InputError(
            f"Input {name!r} must be a numpy array of {dtype}. Convert it with .astype(ml_dtypes.{dtype})."
        )
    return np.asarray(value).astype(_HELD_IN[dtype])


class FourBitModel(Model):
    """Converts such inputs and outputs on the host, from and to the types of ml_dtypes."""

    def __init__(self, model: Model, types: Mapping[str, str]) -> None:
        """`types` has "int4" or "uint4" under the name of each such input and output."""
        narrow = {name: np.dtype(getattr(import_module("ml_dtypes"), dtype)) for name, dtype in types.items()}
        inputs, outputs = (
            [replace(each, dtype=narrow.get(each.name, each.dtype)) for each in tensors]
            for tensors in (model.inputs, model.outputs)
        )
        super().__init__(inputs, outputs, model.target, model.hardware, model.stats)
        self._model, self._types = model, types
        self._outputs = {name: narrow[name] for name in types.keys() & model.output_names}

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if out is not None:
            check_names(out, self.output_names)
        narrow = {name: array for name, array in (out or {}).items() if name in self._outputs}
        others = {name: array for name, array in (out or {}).items() if name not in narrow}
        results = self._model.run(widen_feeds(feeds, self._types), stream, others or None)
        for name, dtype in self._outputs.items():
            result = results[name]
            results[name] = (result if isinstance(result, np.ndarray) else result.numpy()).astype(dtype)
        types = {name: (results[name].shape, results[name].dtype) for name in narrow}
        on_host = {name: value for name, value in {**feeds, **others}.items() if isinstance(value, np.ndarray)}
        for name, array in check_host_outputs(narrow, types, on_host).items():
            np.copyto(array, results[name])
        return results | narrow

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._model.profile(widen_feeds(feeds, self._types))

    def flush(self) -> None:
        self._model.flush()
