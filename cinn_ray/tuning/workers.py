"""The interface through which a search calls builders and runners, and its implementation without Ray."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias, TypeVar

from cinn_ray.backends.targets import CPU
from cinn_ray.tuning.builder import Builder, Rejected
from cinn_ray.tuning.gpu_runner import GpuRunner
from cinn_ray.tuning.runner import CpuRunner, Runner
from cinn_ray.tuning.task import CpuSpec, DeviceSpec

T = TypeVar("T")
Calls: TypeAlias = Sequence[tuple[object, ...]]


class Workers(Protocol):
    """Builders and runners, which call one method with each of some tuples of arguments and return the results.

    A call that kills or hangs its worker is `Rejected`. One that cannot start by the deadline, in the time of
    `time.monotonic`, gives None.
    """

    def build(
        self, method: Callable[..., T], calls: Calls, deadline: float = math.inf
    ) -> list[T | Rejected | None]: ...

    def run(
        self, device: DeviceSpec, method: Callable[..., T], calls: Calls, exclusive: bool, deadline: float = math.inf
    ) -> list[T | Rejected | None]:
        """Call a runner's method. If `exclusive`, nothing else runs on the runner's cores meanwhile."""

    def time_each(
        self, device: DeviceSpec, method: Callable[..., T], calls: Calls, deadline: float
    ) -> Iterator[T | Rejected | None]:
        """Make exclusive calls as `run` does, and yield their results in order, as soon as each is known."""


class LocalWorkers:
    """Workers that do everything in the calling process, one call after another."""

    def __init__(self, launcher_code: bytes, ordinal: int = 0, only_checks: bool = False) -> None:
        """Use the GPU with this ordinal. With `only_checks` nothing is timed, so PyCUDA is not needed."""
        self._launcher_code, self._ordinal, self._only_checks = launcher_code, ordinal, only_checks
        self._runners: dict[str, Runner] = {}  # Each family of devices has one.

    def build(self, method: Callable[..., T], calls: Calls, deadline: float = math.inf) -> list[T | Rejected | None]:
        return [method(Builder(), *arguments) if time.monotonic() < deadline else None for arguments in calls]

    def run(
        self, device: DeviceSpec, method: Callable[..., T], calls: Calls, exclusive: bool, deadline: float = math.inf
    ) -> list[T | Rejected | None]:
        family = CPU if isinstance(device, CpuSpec) else device.family
        if family not in self._runners:
            if family == CPU:
                self._runners[family] = CpuRunner({platform.machine(): self._launcher_code})
            else:
                self._runners[family] = GpuRunner([family], self._ordinal, self._only_checks)
        runner = self._runners[family]
        return [runner.perform(device, method, each) if time.monotonic() < deadline else None for each in calls]

    def time_each(
        self, device: DeviceSpec, method: Callable[..., T], calls: Calls, deadline: float
    ) -> Iterator[T | Rejected | None]:
        return (self.run(device, method, [each], exclusive=True, deadline=deadline)[0] for each in calls)
