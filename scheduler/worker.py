"""What runs in an actor: a builder or a runner, which performs a chunk of calls for each message.

A message costs Ray far more than a call costs us. Long arguments travel to an actor once, and then by number.
"""

import pickle
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import ray

from cinn_ray.backends.gpu.family import RAY_GPU
from cinn_ray.errors import CinnRayError
from cinn_ray.formats.records import Binary
from cinn_ray.scheduler.locks import WorkerLock
from cinn_ray.scheduler.sources import abridge, unabridge

_MIN_KEPT_BYTES = 256
_MAX_KEPT_BYTES = 32 << 20

SentCall: TypeAlias = tuple[object, Callable[..., Any], list[Any]]  # It has a device, a method and arguments.


class Kept(int):
    """The number of an argument that the actor keeps."""

    __slots__ = ()


class Failure(NamedTuple):
    """The error that a call raised. It ends its chunk."""

    error: Exception


class Chunk(NamedTuple):
    """Calls for one actor, and the changes to the arguments that it keeps."""

    calls: Sequence[SentCall]
    is_exclusive: bool
    seconds: float  # After so long it begins no further call.
    to_keep: dict[int, str | bytes]
    to_forget: list[int]


class KeptArguments:
    """The sender's record of the arguments that one actor keeps: records of groups, and binaries."""

    def __init__(self) -> None:
        self._numbers: OrderedDict[str | bytes, Kept] = OrderedDict()  # The least recently used comes first.
        self._counter, self._size = count(), 0
        self._new: dict[int, str | bytes] = {}

    def refer(self, value: Any) -> Any:
        """Return what is sent in place of an argument."""
        kind = type(value)
        if kind is dict:
            return {key: self.refer(item) for key, item in value.items()}
        if (kind is not bytes and kind is not str) or len(value) < _MIN_KEPT_BYTES:
            return value
        if (number := self._numbers.get(value)) is None:
            number = self._numbers[value] = Kept(next(self._counter))
            self._new[int(number)] = value
            self._size += len(value)
        else:
            self._numbers.move_to_end(value)
        return number

    def take_changes(self) -> tuple[dict[int, str | bytes], list[int]]:
        """Return what the actor must keep before it reads the next chunk, and what it may forget after that."""
        new, self._new, old = self._new, {}, []
        while self._size > _MAX_KEPT_BYTES:
            value, number = self._numbers.popitem(last=False)
            self._size -= len(value)
            old.append(int(number))
        return new, old


class Worker:
    """The class of every actor. Its messages are plain pickles, which cost less than Ray's own."""

    def __init__(self, recipe: bytes, resource: str, ordinal: int) -> None:
        """Make the builder or the runner whose class and arguments are pickled in `recipe`.

        A GPU's runner comes with its Ray resource, and with its device's ordinal if Ray does not choose that.
        """
        device = ray.get_gpu_ids()[0] if resource == RAY_GPU else ordinal
        self._lock = WorkerLock(quote(f"{resource}-{device}", safe="") if resource else "")
        self._kept: dict[int, str | bytes] = {}
        with self._lock.holding(exclusive=False, wait=True):  # The imports take a second of CPU.
            kind, arguments = pickle.loads(recipe)
            self._worker = kind(*arguments)

    def capabilities(self) -> object:
        return self._worker.capabilities()

    def await_lock(self, exclusive: bool) -> None:
        """Reserve the lock for the next chunk. This is a call of its own, so that waiting is no candidate's time."""
        self._lock.reserve(exclusive)

    def release_lock(self) -> None:
        self._lock.cancel()

    def perform(self, message: bytes) -> bytes | None:
        """Return the results of the first calls of a chunk, one at least, or None if others hold the lock."""
        chunk: Chunk = pickle.loads(message)
        self._kept |= chunk.to_keep
        calls = [(device, method, list(map(self._look_up, arguments))) for device, method, arguments in chunk.calls]
        for number in chunk.to_forget:
            del self._kept[number]
        with self._lock.holding(chunk.is_exclusive) as is_held:
            return pickle.dumps(self._call_each(calls, time.monotonic() + chunk.seconds)) if is_held else None

    def _call_each(self, calls: Sequence[SentCall], end: float) -> list[object]:
        results: list[object] = []
        try:
            for call in calls:
                results.append(self._call(*call))
                if time.monotonic() >= end:
                    break
        except CinnRayError as error:
            results.append(Failure(error))
        except Exception:
            results.append(Failure(RuntimeError(f"A worker failed.\n{traceback.format_exc()}")))
        return results

    def _look_up(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._look_up(item) for key, item in value.items()}
        return self._kept[value] if type(value) is Kept else value

    def _call(self, device: object, method: Callable[..., Any], arguments: Sequence[Any]) -> object:
        """Make one call. Only builders see whole sources: a search compares and passes on abridged ones."""
        if device is not None:
            return self._worker.perform(device, method, arguments)
        build = getattr(self._worker, method.__name__)
        if method.__name__ != "compile":
            result = build(*arguments)
            return abridge(result) if isinstance(result, str) else result
        target, source, may_spill = arguments
        result = build(target, unabridge(source), may_spill)
        return replace(result, source="") if isinstance(result, Binary) else result  # The caller has the source.
