"""A model with scalar inputs, whose values are dims of its plan.

Executors choose a program by the shapes of a call's arrays, so each value reaches them as the shape of a carrier: a
further input that is empty.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import InputError
from cinn_ray.formats.plan import InputSpec
from cinn_ray.runtime.feeds import carrier_shape, carrier_spec, order_feeds, typed_array
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.profile import Profile


def with_carriers(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """Return a plan's inputs, followed by a carrier for each element of the scalar ones."""
    return [*specs, *(carrier_spec(dim) for spec in specs for dim in spec.get("elements", ()))]


def carriers_for(specs: Sequence[InputSpec], feeds: Mapping[str, Any]) -> dict[str, Array]:
    """Return the carriers of the scalar inputs' values, by name."""
    carriers = {}
    for spec in specs:
        if "elements" not in spec:
            continue
        name, names = spec["name"], spec["elements"]
        if hasattr(feeds[name], "__cuda_array_interface__"):
            raise InputError(f"Input {name!r} decides a shape, so the host must read it. Give it as a numpy array.")
        array = typed_array(spec, feeds[name])
        if array.size != len(names):
            raise InputError(f"Input {name!r} must have shape {spec['shape']}, but has {list(array.shape)}.")
        for dim, value in zip(names, array.ravel().tolist(), strict=True):
            carriers[carrier_spec(dim)["name"]] = np.empty(carrier_shape(value), np.uint8)
    return carriers


class ScalarModel(Model):
    """Adds the carriers to each call."""

    def __init__(self, model: Model, specs: Sequence[InputSpec]) -> None:
        """`specs` are the plan's own inputs, and `model` takes the carriers after those."""
        super().__init__(model.inputs[: len(specs)], model.outputs, model.target, model.hardware, model.stats)
        self._model, self.counter = model, model.counter
        self._specs = [spec for spec in specs if "elements" in spec]

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._model.run(self._with_carriers(feeds), stream, out)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._model.profile(self._with_carriers(feeds))

    def _with_carriers(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        order_feeds(self.input_names, feeds)  # The names are checked here, so that an error lists no carrier.
        return {**feeds, **carriers_for(self._specs, feeds)}
