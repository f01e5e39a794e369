"""A model with one plan for each value or rank of the inputs that decide its shapes, and for each way it branches."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from math import prod
from typing import Any, cast

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import InputError, UsageError
from cinn_ray.formats.plan import InputSpec, Plan
from cinn_ray.frontends.source import LENGTH, NeedsSpecialization
from cinn_ray.limits import MAX_KEPT_SPECIALIZATIONS
from cinn_ray.runtime.feeds import as_array, compute_sizes, order_feeds, read_dims
from cinn_ray.runtime.model import Model, Stats
from cinn_ray.runtime.outputs import host_spans, refuse_overlap
from cinn_ray.runtime.profile import Profile
from cinn_ray.runtime.scalars import carriers_for, with_carriers
from cinn_ray.runtime.sessions.session import Session
from cinn_ray.runtime.signature import describe_specs
from cinn_ray.util.forking import delaying_fork

_MAX_ELEMENTS = 256
_CACHE_BRANCH = "use_cache_branch"


class SpecializedModel(Model):
    """Passes each call to the specialization for its inputs, which it loads when it is first needed."""

    def __init__(
        self,
        first: NeedsSpecialization,
        load: Callable[[Sequence[NeedsSpecialization], Mapping[str, Array]], Model],
        target: str,
        hardware: str,
        stats: Stats,
        fixed: Sequence[Mapping[str, str]] = (),
    ) -> None:
        """`load` raises `NeedsSpecialization` until it is given every value that the model's graph depends on.

        Each of `fixed` has the digests of some inputs' values that a stored plan was made for. A call that brings
        those runs that plan, although one plan might serve all values.
        """
        super().__init__(describe_specs(first.inputs), describe_specs(first.outputs), target, hardware, stats)
        self._first, self._load, self._lock = first, load, threading.Lock()
        self._known: OrderedDict[object, Model | NeedsSpecialization] = OrderedDict()
        self._fixed: defaultdict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
        for digests in sorted(fixed, key=len, reverse=True):
            self._fixed[tuple(digests)].add(tuple(digests.values()))

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        model, others = self._choose(feeds)
        if isinstance(out, Mapping):  # The specialization checks all else, but never sees the inputs that chose it.
            deciding = {name: value for name, value in feeds.items() if name not in others}
            on_host = {name: array for name, array in out.items() if isinstance(array, np.ndarray)}
            refuse_overlap([*host_spans(deciding, is_output=False), *host_spans(on_host, is_output=True)])
        return model.run(others, stream, out)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        model, others = self._choose(feeds)
        return model.profile(others)

    def session(self) -> Session:
        """Start a session of a decoder that Optimum has merged, in the branch that takes a past, even an empty one."""
        if self._first.name == _CACHE_BRANCH:
            found = self._find([self._first], {_CACHE_BRANCH: read_input_value(self._first, 1, is_typed=True)})
            if isinstance(found, Model):
                return found.session()
        raise UsageError(
            f"A session needs one graph for all calls, but this model has several for {self._first.needed_by}. "
            "Export it without that, or pass its past and present through `run`."
        )

    def flush(self) -> None:
        for model in list(self._known.values()):
            if isinstance(model, Model):
                model.flush()

    def _choose(self, feeds: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
        """Return the specialization for these feeds, and those of them that are still its inputs."""
        order_feeds(self.input_names, feeds)
        values = self._fixed_values(feeds)
        asked: list[NeedsSpecialization] = []
        found = self._find(asked, values) if self._fixed else self._first
        while isinstance(found, NeedsSpecialization):
            values[found.name] = _specialized_value(found, feeds)
            asked.append(found)
            found = self._find(asked, values)
        return found, {name: feeds[name] for name in found.input_names}

    def _fixed_values(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Return the most of these feeds' values that one stored plan was made for."""
        for names, stored in self._fixed.items():
            values = {name: read_input_value(replace(self._first, name=name), feeds[name]) for name in names}
            if tuple(sha256(value.tobytes()).hexdigest() for value in values.values()) in stored:
                return values
        return {}

    def _find(self, asked: Sequence[NeedsSpecialization], values: Mapping[str, Array]) -> Model | NeedsSpecialization:
        key = tuple((name, value.tobytes()) for name, value in values.items())
        return self._known.get(key) or self._load_once(key, tuple(asked), dict(values))

    def _load_once(
        self, key: object, asked: Sequence[NeedsSpecialization], values: Mapping[str, Array]
    ) -> Model | NeedsSpecialization:
        """Return and keep the specialization for these values, or the further value that it depends on."""
        with delaying_fork(), self._lock:
            if key not in self._known:
                try:
                    self._known[key] = self._load(asked, values)
                except NeedsSpecialization as need:
                    self._known[key] = need.with_traceback(None)
                if len(self._known) > MAX_KEPT_SPECIALIZATIONS:
                    self._known.popitem(last=False)
            return self._known[key]


def _specialized_value(need: NeedsSpecialization, feeds: Mapping[str, Any]) -> Array:
    """Return what the graph depends on in this call: an input's rank, length or value, or a condition on dims."""
    if need.rank_of:
        value = feeds[need.rank_of]
        if not hasattr(value, "shape"):
            value = as_array(_input_spec(need, need.rank_of), value)
        return np.array(prod(value.shape) if need.name.endswith(LENGTH) else len(value.shape))
    if need.condition:
        return _evaluate_condition(need, feeds)
    return read_input_value(need, feeds[need.name])


def _input_spec(need: NeedsSpecialization, name: str) -> InputSpec:
    found: InputSpec = next(spec for spec in need.inputs if spec["name"] == name)
    return found


def read_input_value(need: NeedsSpecialization, value: Any, is_typed: bool = False) -> Array:
    """Return a checked copy of an input that decides a shape.

    With `is_typed`, someone typed the value as an option, where a number and a list of one number are the same.
    """
    spec = _input_spec(need, need.name)
    if is_typed and not hasattr(value, "dtype"):
        if spec["dtype"] == "bool":
            value = np.array(value, bool)
        if not spec["shape"] and np.size(value) == 1:
            value = np.ravel(value).tolist()[0]
    array = as_array(spec, value).copy()
    if is_typed and not array.shape and len(spec["shape"]) == 1:
        array = array.reshape(1)
    if spec["shape"] is not None:
        read_dims([spec], [array.shape])
    if array.size > _MAX_ELEMENTS:
        raise InputError(f"Input {need.name!r} decides a shape, so it cannot have {array.size} elements.")
    return array


def _evaluate_condition(need: NeedsSpecialization, feeds: Mapping[str, Any]) -> Array:
    assert need.condition
    dims, formulas, row = need.condition
    plan = cast(Plan, {"inputs": with_carriers(need.inputs), "dims": dims, "formulas": formulas, "requirements": []})
    shapes = [tuple(np.shape(feeds[spec["name"]])) for spec in need.inputs]
    shapes += (each.shape for each in carriers_for(need.inputs, feeds).values())
    return np.array(bool(compute_sizes(plan, shapes)[row]))
