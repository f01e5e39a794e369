"""The inputs of a session's plan that its caller may leave out: masks, positions and the cache's sizes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import InputError
from cinn_ray.formats.plan import InputSpec, Plan
from cinn_ray.runtime.feeds import order_feeds, read_dims, typed_array

ToHost: TypeAlias = Callable[[str, object, Any], object]  # It takes an input's name, its value and the call's stream.


class History(NamedTuple):
    """What a session knows of the tokens in its cache."""

    mask: Array  # It is true for each of [batch, length] that is no padding.

    @property
    def length(self) -> int:
        return int(self.mask.shape[1])


NO_HISTORY = History(np.zeros((0, 0), bool))


class SessionInputs:
    """Completes a caller's feeds for the plan of a session."""

    def __init__(self, plan: Plan) -> None:
        self._session = session = plan["session"]
        self.specs = {spec["name"]: spec for spec in plan["inputs"] if spec["name"] not in session["sizes"]}
        self._context_masks = [name for name in session["context"] if "mask" in name.lower()]
        self._remembered = {session["mask"], *session["context"]} - {""}

    def fetch(self, feeds: Mapping[str, Any], to_host: ToHost, stream: Any) -> Mapping[str, Any]:
        """Return the feeds with the mask and an encoder's inputs on the host, where a session reads and keeps them."""
        if not isinstance(feeds, Mapping) or self._remembered.isdisjoint(feeds):
            return feeds
        return {name: to_host(name, it, stream) if name in self._remembered else it for name, it in feeds.items()}

    def complete(self, feeds: Mapping[str, Any], history: History) -> tuple[dict[str, Any], History]:
        """Return a value for each of the plan's inputs, and the history once they have run."""
        session = self._session
        optional = {session["mask"], *session["positions"], *self._context_masks}
        is_mapping = isinstance(feeds, Mapping)
        if not (is_mapping and self.specs.keys() - optional <= feeds.keys() <= self.specs.keys()):
            order_feeds(list(self.specs), dict.fromkeys(optional - {""}) | dict(feeds) if is_mapping else feeds)
        whole = dict(feeds)
        batch, count = self._shape(session["tokens"], whole)[:2]
        if history.length and batch != len(history.mask):
            raise InputError(
                f"The session holds {len(history.mask)} sequences, but {session['tokens']!r} has {batch}. "
                "Call reset() before a batch of another size."
            )
        mask = self._mask(whole.get(session["mask"]), history, batch, count)
        if session["mask"]:
            whole[session["mask"]] = mask.astype(self._dtype(session["mask"]))
        for name in session["positions"]:
            if name not in whole:
                whole[name] = self._positions(self.specs[name], mask, history.length)
        for name in self._context_masks:
            if name not in whole:
                whole[name] = self._all_visible(name, whole)
        known = {"length": history.length, "batch": batch}
        for name, size in session["sizes"].items():
            whole[name] = np.empty((known[size] if isinstance(size, str) else size, 0), bool)
        return whole, History(mask)

    def _dtype(self, name: str) -> Any:
        return DType(self.specs[name]["dtype"]).numpy

    def _shape(self, name: str, feeds: dict[str, Any]) -> tuple[int, ...]:
        """Return an input's checked shape. One that has none yet, as a list, is replaced with an array."""
        if not hasattr(feeds[name], "shape"):
            feeds[name] = typed_array(self.specs[name], feeds[name])
        shape = tuple(feeds[name].shape)
        read_dims([self.specs[name]], [shape])
        return shape

    def _mask(self, fed: object, history: History, batch: int, count: int) -> Array:
        """Return the mask of the past and the new tokens. One that is fed may cover both, or the new ones alone."""
        name, total = self._session["mask"], history.length + count
        mask = np.ones((batch, total), bool)
        if history.length:
            mask[:, : history.length] = history.mask
        if fed is not None:
            given = typed_array(self.specs[name], fed)
            if given.shape not in ((batch, count), (batch, total)):
                whole = f", or {[batch, total]} with those that the session holds" if history.length else ""
                raise InputError(
                    f"Input {name!r} must have shape {[batch, count]} for the new tokens{whole}, "
                    f"but has {list(given.shape)}."
                )
            if ((given != 0) & (given != 1)).any():
                raise InputError(f"Input {name!r} must be 1 for a token and 0 for padding, but holds other numbers.")
            mask[:, total - given.shape[1] :] = given != 0
        return mask

    def _positions(self, spec: InputSpec, mask: Array, length: int) -> Array:
        """Number the new tokens. Each sequence skips its padding, unless all sequences share their positions."""
        dtype = self._dtype(spec["name"])
        if len(spec["shape"]) == 1:
            return np.arange(length, mask.shape[1], dtype=dtype)
        before = np.count_nonzero(mask[:, :length], axis=1, keepdims=True)
        return np.asarray(np.maximum(before + mask[:, length:].cumsum(axis=1) - 1, 0), dtype)

    def _all_visible(self, name: str, feeds: dict[str, Any]) -> Array:
        """Return an encoder's mask that hides nothing, with the sizes that its other inputs have."""
        fed = [other for other in self._session["context"] if other in feeds]
        seen = read_dims([self.specs[other] for other in fed], [self._shape(other, feeds) for other in fed])
        if any(isinstance(dim, str) and dim not in seen for dim in self.specs[name]["shape"]):
            raise InputError(f"Input {name!r} is missing, and no other input tells its shape.")
        shape = [seen[dim][0] if isinstance(dim, str) else dim for dim in self.specs[name]["shape"]]
        return np.ones(shape, self._dtype(name))
