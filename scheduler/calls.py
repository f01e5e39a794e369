"""Calls that wait for workers, and the batches in which searches wait for their results."""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from cinn_ray.scheduler.worker import Failure
from cinn_ray.tuning.task import DeviceSpec

_PENDING = object()


class Batch:
    """A search's calls of one method. Its thread is woken once, or with `is_streamed` for each result."""

    def __init__(
        self,
        method: Callable[..., Any],
        calls: Sequence[tuple[object, ...]],
        device: DeviceSpec | None,
        is_exclusive: bool,
        deadline: float,
        is_streamed: bool = False,
    ) -> None:
        self.method = method
        self.device = device  # It is None for calls to builders.
        self.is_exclusive = is_exclusive  # Nothing else may run on the node's cores meanwhile.
        self.deadline = deadline  # Each call must start by this time.monotonic().
        # A runner's methods that are about one group take its record first.
        self.group = calls[0][0] if device and calls and isinstance(calls[0][0], str) else None
        self._results, self._pending = [_PENDING] * len(calls), len(calls)
        self._is_streamed, self._signals = is_streamed, SimpleQueue[None]()

    def answer(self, position: int, result: object) -> None:
        self._results[position] = result
        self._pending -= 1
        if self._is_streamed or not self._pending:
            self._signals.put(None)

    def results(self) -> Iterator[Any]:
        """Yield each result in turn, waiting for it, or raise its call's error."""
        for position in range(len(self._results)):
            while (result := self._results[position]) is _PENDING:
                self._signals.get()
            if type(result) is Failure:
                raise result.error
            yield result


@dataclass(eq=False, slots=True)
class Call:
    """One call of a builder's or a runner's method."""

    batch: Batch
    position: int
    arguments: tuple[object, ...]
    goes_alone: bool = False  # It was in a chunk that killed or hung its actor, and only alone can it be blamed.
    crashes: int = 0
    lost_nodes: int = 0  # So many nodes were lost while they worked on it.

    def answer(self, result: object) -> None:
        self.batch.answer(self.position, result)


class CallQueue:
    """The calls that wait for one kind of worker, by group, so that a runner can stay with the groups that it knows."""

    def __init__(self) -> None:
        self._groups: OrderedDict[object, deque[Call]] = OrderedDict()  # The one that has waited longest is first.
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, group: object) -> bool:
        return group in self._groups

    @property
    def first_group(self) -> object:
        return next(iter(self._groups))

    def extend(self, calls: Sequence[Call]) -> None:
        """Add the calls of one batch."""
        self._groups.setdefault(calls[0].batch.group, deque()).extend(calls)
        self._length += len(calls)

    def put_back(self, call: Call) -> None:
        self._groups.setdefault(call.batch.group, deque()).appendleft(call)
        self._groups.move_to_end(call.batch.group, last=False)
        self._length += 1

    def take(
        self,
        share: float = math.inf,
        least_seconds: float = 0,
        most_seconds: float = math.inf,
        estimate: Callable[[Call], float] = lambda call: 0,
        preferred: Iterable[object] = (),
    ) -> list[Call]:
        """Remove `share` calls, or as many as keep their time within bounds, but one at least.

        Those of the preferred groups come first. Calls on the way whose deadline has passed are answered with None.
        """
        taken: list[Call] = []
        seconds = 0.0
        now, known = time.monotonic(), (group for group in preferred if group in self._groups)
        while self._groups:
            group = next(known, self.first_group)
            calls = self._groups[group]
            while calls:
                call = calls[0]
                if call.batch.deadline < now:
                    call.answer(None)
                else:
                    seconds += estimate(call)
                    is_full = seconds >= (least_seconds if len(taken) >= share else most_seconds)
                    if taken and (is_full or call.goes_alone or taken[0].goes_alone):
                        return taken
                    taken.append(call)
                calls.popleft()
                self._length -= 1
            del self._groups[group]
        return taken
