"""What tuning needs of a back end, for each target."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from cinn_ray.backends.cpu import target as cpu
from cinn_ray.backends.cpu.backend import CpuBackend
from cinn_ray.backends.cpu.product_backend import ProductBackend
from cinn_ray.backends.cuda import target as cuda
from cinn_ray.backends.cuda.backend import CudaBackend
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.manager import Observer
from cinn_ray.records import Point

AnySchedule: TypeAlias = Any  # A frozen dataclass of the back end's own.
Workload: TypeAlias = Any  # A group at one shape as the back end sees it, with a count of `elements`.


class Backend(Protocol):
    generic: AnySchedule  # Serves every shape, and is what candidates are compared with.
    trivial_source: str  # Compiles wherever anything does.

    def schedule(self, stored: Mapping[str, Any]) -> AnySchedule: ...

    def generate(
        self,
        info: FusionInfo,
        schedule: AnySchedule,
        disabled: Collection[str] = (),
        observers: Sequence[Observer] = (),
    ) -> str: ...

    def compile(self, source: str, may_spill: bool) -> bytes: ...

    def measure(self, info: FusionInfo, point: Point) -> Workload: ...

    def defaults(self, work: Workload) -> Iterator[AnySchedule]:
        """The first of these that builds is a bucket's default."""

    def baselines(self, work: Workload) -> list[AnySchedule]:
        """Schedules beside the default that a bucket's winner must not lose to."""

    def suits(self, schedule: AnySchedule, work: Workload) -> bool:
        """False where a schedule cannot win, so that no time goes into measuring it."""

    def neighbours(self, schedule: AnySchedule, work: Workload) -> Iterator[AnySchedule]:
        """Schedules one step away, the most promising first."""


def backend_for(target: str, info: FusionInfo | None = None) -> Backend:
    """Compiling is the same for every group, so it needs none."""
    if target in cuda.TARGETS:
        return CudaBackend(cuda.TARGETS[target])
    return ProductBackend(cpu.TARGETS[target], info) if info and info.body.products else CpuBackend(cpu.TARGETS[target])
