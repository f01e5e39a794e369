"""A model with weights that a call may replace, as ONNX allows for an initializer that is also listed as an input."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from cinn_ray.limits import MAX_KEPT_SPECIALIZATIONS
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.profile import Profile
from cinn_ray.runtime.sessions.session import Session
from cinn_ray.util.forking import delaying_fork


def fed_among(defaults: Collection[str], feeds: object) -> frozenset[str]:
    """Return the names of the overridable weights that the feeds replace."""
    return frozenset(name for name in feeds if name in defaults) if isinstance(feeds, Mapping) else frozenset()


class OverridableModel(Model):
    """Has a plan for each set of weights that calls replace, so that the others stay packed and folded."""

    def __init__(
        self, model: Model, fed: frozenset[str], defaults: Collection[str], load: Callable[[frozenset[str]], Model]
    ) -> None:
        """`load` makes the model for a set of replaced weights, and `model` is the one for the set `fed`."""
        required = [each for each in model.inputs if each.name not in fed]
        super().__init__(required, model.outputs, model.target, model.hardware, model.stats)
        self._defaults, self._load, self._lock = frozenset(defaults), load, threading.Lock()
        self._models = {fed: model}

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._choose(feeds).run(feeds, stream, out)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._choose(feeds).profile(feeds)

    def session(self) -> Session:
        return self._choose({}).session()

    def flush(self) -> None:
        for model in list(self._models.values()):
            model.flush()

    def _choose(self, feeds: Mapping[str, Any]) -> Model:
        """Return the model for the weights that these feeds replace, loading it if it is not kept."""
        fed = fed_among(self._defaults, feeds)
        if model := self._models.get(fed):
            return model
        with delaying_fork(), self._lock:
            if fed not in self._models:
                self._models[fed] = self._load(fed)
                if len(self._models) > MAX_KEPT_SPECIALIZATIONS:
                    del self._models[next(iter(self._models))]
            return self._models[fed]
