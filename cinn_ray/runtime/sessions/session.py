"""`model.session()`: one batch of sequences, decoded with a cache that no token copies."""

import operator
import threading
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import InputError, UsageError
from cinn_ray.formats.plan import Plan
from cinn_ray.runtime.feeds import typed_array
from cinn_ray.runtime.optional_inputs import complete_feeds
from cinn_ray.runtime.sessions.feeds import NO_HISTORY, History, SessionInputs, ToHost


class Stepper(Protocol):
    """A target's side of a session: the memory of the cache and of the context, and the programs that use it."""

    def run(self, feeds: Mapping[str, Any], first_step: int, stream: Any) -> dict[str, Any]:
        """Run the plan from a step on, and return the caller's outputs. The state keeps what it held, and grows."""


class Session:
    """Owns a decoder's key-value cache. A call that raises leaves it as it was."""

    def __init__(self, plan: Plan, stepper: Stepper, to_host: ToHost) -> None:
        self._spec, self._inputs, self._stepper = plan["session"], SessionInputs(plan), stepper
        self._plan, self._to_host, self._history = plan, to_host, NO_HISTORY
        self._context: dict[str, Array] = {}  # These are the encoder's inputs.
        self._is_encoded = False  # The stepper holds the encoder's results for them.
        self._lock = threading.Lock()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A session cannot be pickled or copied. Send the model, and start a session from that.")

    @property
    def length(self) -> int:
        """How many tokens of each sequence the cache holds, padding included."""
        return self._history.length

    def run(self, feeds: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        """Add tokens to the cache, and return the model's outputs for them.

        Masks and positions follow from what the session holds, unless they are fed. An encoder's inputs are fed once.
        """
        feeds = self._inputs.fetch(complete_feeds(self._plan, feeds), self._to_host, stream)
        with self._lock:
            keeps_context = self._keeps_context(feeds)
            whole, history = self._inputs.complete(
                {**feeds, **self._context} if keeps_context else feeds, self._history
            )
            context = self._context
            if not keeps_context:
                context = {
                    name: typed_array(self._inputs.specs[name], whole[name]).copy() for name in self._spec["context"]
                }
                self._is_encoded = False  # If this call fails, the next must compute the old results again.
            outputs = self._stepper.run(whole, self._spec["context_steps"] if self._is_encoded else 0, stream)
            self._history, self._context, self._is_encoded = history, context, True
            return outputs

    def truncate(self, length: int) -> None:
        """Forget all but the first tokens of each sequence. An encoder's results stay."""
        with self._lock:
            if not 0 <= operator.index(length) <= self.length:
                raise UsageError(f"The session holds {self.length} tokens, so it cannot be cut back to {length}.")
            self._history = History(self._history.mask[:, :length])

    def reset(self) -> None:
        """Forget all tokens and the encoder's results. The next call may bring a batch of another size."""
        with self._lock:
            self._history, self._context = NO_HISTORY, {}

    def _keeps_context(self, feeds: Mapping[str, Any]) -> bool:
        """Return whether the encoder's results serve this call, or raise if the cache's tokens belong to others."""
        if not self._context or not isinstance(feeds, Mapping):
            return False
        for name, held in self._context.items():
            if name in feeds and not _is_same(typed_array(self._inputs.specs[name], feeds[name]), held):
                if self.length:
                    raise InputError(
                        f"Input {name!r} differs from what the session's {self.length} tokens were decoded with. "
                        "Call reset() first, or leave it out."
                    )
                return False
        return True


def _is_same(given: Array, held: Array) -> bool:
    """Compare bits, so that a NaN equals itself."""
    return given.shape == held.shape and np.ascontiguousarray(given, held.dtype).tobytes() == held.tobytes()
