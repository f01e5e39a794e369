"""Compiling the generic kernels of many groups side by side, without Ray.

Only the compilers run in other threads. Lowering is Python, which threads would not speed up.
"""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any

from cinn_ray.backends.registry import backend_for
from cinn_ray.tuning.builder import Builder, Rejected
from cinn_ray.tuning.task import Task
from cinn_ray.tuning.workers import Calls, LocalWorkers, T


class PrebuildingWorkers(LocalWorkers):
    """Local workers that answer a search from the builds that were started ahead of it."""

    def __init__(self, launcher_code: bytes, ordinal: int) -> None:
        super().__init__(launcher_code, ordinal, only_checks=True)
        self._started: dict[tuple[object, ...], Future[Any]] = {}

    def start(self, tasks: Iterable[Task], pool: Executor) -> None:
        """Lower each task's generic kernel, and have the pool compile it meanwhile."""
        for task in tasks:
            call = (task.record, task.target, backend_for(task.target, task.info, task.features).generic, task.disabled)
            source = Builder().lower(*call)
            self._started[Builder.lower, *call] = lowered = Future[Any]()
            lowered.set_result(source)
            if isinstance(source, str):
                # Once the main thread has ended a pool takes no work, and the search compiles the source itself.
                with suppress(RuntimeError):
                    compiling = pool.submit(Builder().compile, task.target, source, True)
                    self._started[Builder.compile, task.target, source, True] = compiling

    def build(self, method: Callable[..., T], calls: Calls, deadline: float = math.inf) -> list[T | Rejected | None]:
        results: list[T | Rejected | None] = []
        for call in calls:
            started = self._started.get((method, *call))
            results += [started.result()] if started else super().build(method, [call], deadline)
        return results
