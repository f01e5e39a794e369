"""A model whose random numbers are new on each call."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cinn_ray.formats.records import CALL_SEED
from cinn_ray.runtime.feeds import order_feeds
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.profile import Profile


class ReseededModel(Model):
    """Feeds the plan's hidden seed. The system's randomness, unlike a counter, differs between threads and forks."""

    def __init__(self, model: Model) -> None:
        inputs = [each for each in model.inputs if each.name != CALL_SEED]
        super().__init__(inputs, model.outputs, model.target, model.hardware, model.stats)
        self._model, self.counter = model, model.counter

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._model.run(self._with_seed(feeds), stream, out)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._model.profile(self._with_seed(feeds))

    def _with_seed(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        order_feeds(self.input_names, feeds)  # The names are checked here, so that an error does not list the seed.
        return {**feeds, CALL_SEED: np.frombuffer(os.urandom(8), np.uint64).reshape(())}
