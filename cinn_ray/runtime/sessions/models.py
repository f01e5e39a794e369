"""The loaded models that can start a session."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from cinn_ray.runtime.executor import AnyExecutor
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.outputs import check_names
from cinn_ray.runtime.profile import Profile
from cinn_ray.runtime.sessions.feeds import NO_HISTORY, SessionInputs
from cinn_ray.runtime.sessions.session import Session
from cinn_ray.runtime.signature import TensorInfo
from cinn_ray.util.forking import delaying_fork


class SessionModel(Model):
    """A decoder whose callers never see its cache. Its `run` is the first call of a session, which is then dropped."""

    def __init__(self, executor: AnyExecutor) -> None:
        self._executor, self._inputs, spec = executor, SessionInputs(executor.plan), executor.plan["session"]
        described = {each.name: each for each in executor.inputs if each.name in self._inputs.specs}
        if spec["mask"]:  # With no past, it covers just the tokens.
            shape = tuple(self._inputs.specs[spec["tokens"]]["shape"][:2])
            described[spec["mask"]] = TensorInfo(spec["mask"], described[spec["mask"]].dtype, shape)
        outputs = executor.outputs[: spec["results"]]
        super().__init__(list(described.values()), outputs, executor.target, executor.hardware, executor.stats)

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if out is not None:  # The executor would also take the names of the cache.
            check_names(out, self.output_names)
        results = self._executor.run(self._complete(feeds, stream), stream, out)
        return {name: results[name] for name in self.output_names}

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._executor.profile(self._complete(feeds, None))

    def session(self) -> Session:
        return Session(self._executor.plan, self._executor.stepper(), self._executor.to_host)

    def flush(self) -> None:
        self._executor.flush()

    def _complete(self, feeds: Mapping[str, Any], stream: Any) -> dict[str, Any]:
        return self._inputs.complete(self._inputs.fetch(feeds, self._executor.to_host, stream), NO_HISTORY)[0]


class DecoderModel(Model):
    """A decoder whose past and present are inputs and outputs. Its first session loads a second plan."""

    def __init__(self, model: Model, load: Callable[[], Model]) -> None:
        super().__init__(model.inputs, model.outputs, model.target, model.hardware, model.stats)
        self._model, self._load, self._lock = model, load, threading.Lock()
        self._for_sessions: Model | None = None

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._model.run(feeds, stream, out)

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        return self._model.profile(feeds)

    def session(self) -> Session:
        if not self._for_sessions:
            with delaying_fork(), self._lock:
                self._for_sessions = self._for_sessions or self._load()
        return self._for_sessions.session()

    def flush(self) -> None:
        self._model.flush()
        if self._for_sessions:
            self._for_sessions.flush()
