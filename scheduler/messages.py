"""What a job's own process and its search processes tell each other, beside tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cinn_ray.formats.jobs import Progress
from cinn_ray.scheduler.nodes import NodeSpec
from cinn_ray.scheduler.placement import HardwareRequest, Resources
from cinn_ray.tuning.builder import Builder
from cinn_ray.tuning.runner import CpuRunner
from cinn_ray.tuning.task import DeviceSpec, TaskResult, can_serve


@dataclass(frozen=True)
class Setup:
    """All that a search process needs to start or join Ray, and to make its workers."""

    requested: HardwareRequest
    launchers: Mapping[str, bytes]  # Each machine among the CPU targets has its native launcher here.
    address: str | None = None
    workers: int | None = None
    search_processes: int | None = None  # By default their number follows the cluster's size.
    builder: type = Builder
    cpu_runner: type = CpuRunner
    call_seconds: float = 300  # A call that takes longer is rejected, and its actor is killed.


@dataclass(frozen=True)
class Share:
    """The nodes that a search process owns, and the most builders that it may have on them."""

    nodes: frozenset[str]
    builders: int


@dataclass(frozen=True)
class Status:
    """What a search process can do with its share, and how far its searches are."""

    capacity: int  # So many searches keep its workers busy.
    builders: int
    runners: frozenset[object]  # These are the capabilities of its runners.
    starved: frozenset[DeviceSpec | None] = frozenset()  # Calls for these have long had no worker. None means builders.
    waiting_calls: int = 0
    done: Mapping[int, float] = field(default_factory=dict)  # These tasks have got so far since the last status.

    def can_search(self, device: DeviceSpec | None) -> bool:
        if not self.builders or not self.starved.isdisjoint((None, device)):
            return False
        return device is None or any(can_serve(each, device) for each in self.runners)


@dataclass(frozen=True)
class Finished:
    """The end of the task with this ticket."""

    ticket: int
    result: TaskResult
    lacked_workers: bool = False  # It failed for want of them, so another process may do better.


@dataclass(frozen=True)
class Survey:
    """The cluster as the first search process sees it. It is sent at the start, and whenever nodes come or go."""

    resources: Resources  # This is the hardware that was there at the start.
    nodes: tuple[NodeSpec, ...]


@dataclass(frozen=True)
class JobState:
    """The figures that the first search process exports as metrics."""

    progress: Progress
    builders: int
    waiting_calls: int
