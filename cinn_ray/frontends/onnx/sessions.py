"""Running the partitions of a model that go to onnxruntime."""

import ctypes
import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from cinn_ray.errors import InputError, ModelError
from cinn_ray.limits import TRIM_CALLS
from cinn_ray.util.forking import delaying_fork
from cinn_ray.util.installation import install_command

_LOG_FATAL_ONLY = 4

_threaded: weakref.WeakSet["Session"] = weakref.WeakSet()


@dataclass(frozen=True)
class SessionModel:
    """An encoded partition with its weights, as onnxruntime loads it."""

    model: bytes
    files: Mapping[str, memoryview] = field(default_factory=dict)  # These hold its large weights, by location.


def disable_telemetry() -> None:
    """Keep onnxruntime from reporting to its maker, unless the user has imported it or set the variable."""
    if "onnxruntime" not in sys.modules:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def start_session(partition: SessionModel, threads: int = 1, optimizes: bool = True) -> Any:
    """Return an onnxruntime session on the CPU, or raise `ModelError` with its reason for refusing."""
    disable_telemetry()
    try:
        import onnxruntime
    except ImportError as error:
        raise ModelError(f"onnxruntime is not installed ({error}): {install_command('fallback')}") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _LOG_FATAL_ONLY
    # Its threads spin between its ops, and would otherwise go on after the last, while ours need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if files := partition.files:
        arrays = [np.frombuffer(data, np.uint8) for data in files.values()]
        options.add_external_initializers_from_files_in_memory(list(files), arrays, list(map(len, arrays)))
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(partition.model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # Its errors have no other base.
        raise ModelError(f"onnxruntime refuses them too ({_cause(error)})") from error


class Session:
    """A callable onnxruntime session that survives a fork, and frees its idle memory now and then."""

    def __init__(self, partition: SessionModel, threads: int) -> None:
        self._settings = partition, threads
        self._session = start_session(*self._settings)
        self._calls = count(1)
        if threads > 1:
            _threaded.add(self)

    def abandon(self) -> None:
        """Drop the session after a fork. Freeing it would wait for its lost threads, so it is never freed."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    @delaying_fork()
    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        if self._session is None:
            self._session = start_session(*self._settings)
        options = None if next(self._calls) % TRIM_CALLS else _shrinking_options()
        try:
            return list(self._session.run(None, feeds, options))
        except Exception as error:
            raise InputError(f"onnxruntime failed on these inputs: {_cause(error)}.") from error


def _shrinking_options() -> Any:
    """Return the options of a run after which onnxruntime frees the idle memory that it would keep."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _cause(error: Exception) -> str:
    return " ".join(str(error).removeprefix("[ONNXRuntimeError] : ").split()).rstrip(".")


def _abandon_all() -> None:
    for session in _threaded:
        session.abandon()


os.register_at_fork(after_in_child=_abandon_all)
