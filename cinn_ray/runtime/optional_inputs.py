"""A model that takes what a tokenizer or a processor gives, which may lack some of its plan's inputs or have more."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn_ray.formats.plan import Plan
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.profile import Profile

if TYPE_CHECKING:
    from cinn_ray.runtime.sessions.session import Session


def complete_feeds(plan: Plan, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the feeds with the plan's optional inputs, and without those that it ignores. Faults are left in."""
    if "optional_inputs" not in plan or not isinstance(feeds, Mapping):
        return feeds
    complete = dict(feeds)
    for name, default in plan["optional_inputs"].items():
        given = complete.pop(name, None)
        if default is None:
            continue
        like, fill = default
        if isinstance(given, np.ndarray) and given.dtype.kind in "bi":  # A processor of audio gives masks in int32.
            complete[name] = given.astype(np.int64, copy=False)
        elif given is not None:
            complete[name] = given
        elif like in feeds:
            complete[name] = np.full(_leading_shape(feeds[like]), fill, np.int64)
    return complete


def _leading_shape(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))[:2]
    except ValueError:  # The model reports a ragged list, under its input's name.
        return ()


class OptionalInputsModel(Model):
    """Completes the feeds of each call with `complete_feeds`."""

    def __init__(self, model: Model, plan: Plan) -> None:
        super().__init__(model.inputs, model.outputs, model.target, model.hardware, model.stats)
        self._model, self._plan = model, plan

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._model.run(complete_feeds(self._plan, feeds), stream, out)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._model.profile(complete_feeds(self._plan, feeds))

    def session(self) -> "Session":
        return self._model.session()

    def flush(self) -> None:
        self._model.flush()
