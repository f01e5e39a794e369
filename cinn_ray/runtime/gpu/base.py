"""What the executors for CUDA and for other GPUs share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from cinn_ray.dtypes import Array
from cinn_ray.formats.plan import Plan
from cinn_ray.formats.records import StoredKernel
from cinn_ray.limits import TRIM_CALLS
from cinn_ray.runtime.binding import BoundPlan
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.executor import Executor
from cinn_ray.runtime.gpu.programs import GpuKernel, GpuProgram
from cinn_ray.runtime.memory import aligned_bytes
from cinn_ray.runtime.model import Stats
from cinn_ray.runtime.repacking import Repacked

_ALIGNMENT = 256  # CUDA's allocations have this alignment, and its libraries ask it of a workspace.


class _Addressed(Protocol):
    address: int


class DeviceMemory:
    """The part of a ConstantMemory that is the same on all devices."""

    def address(self, held: _Addressed) -> int:
        return held.address

    def staging(self, sizes: Sequence[int]) -> Iterator[Array]:
        """Allocate lazily, so that the host holds one packed matrix at a time."""
        return map(aligned_bytes, sizes)


class DeviceModel(Executor[GpuKernel, GpuProgram]):
    """An executor for a device that has memory of its own."""

    def __init__(
        self,
        plan: Plan,
        kernels: KernelTable,
        load: Callable[[StoredKernel], GpuKernel],
        target: str,
        hardware: str,
        stats: Stats,
    ) -> None:
        super().__init__(plan, kernels, load, _ALIGNMENT, target, hardware, stats)
        self._calls_until_trim = TRIM_CALLS
        # Nobody reads the state that a plan for sessions leaves after a plain call, so it is not downloaded.
        self._returned = self.output_names[: plan["session"]["results"]] if "session" in plan else self.output_names

    def count_call(self, program: GpuProgram, dims: tuple[int, ...]) -> None:
        if not program.is_tuned:
            self._count_untuned_call(program.is_generic, dims)

    @abstractmethod
    def _active(self) -> AbstractContextManager[None]:
        """Return a context in which this thread may use the device. It can be nested."""

    @abstractmethod
    def _trim(self) -> None:
        """Give back the memory that has not been needed since the last time."""

    def _trim_if_due(self) -> None:
        """Trim every so many calls. No timer does it: freeing waits for the whole device, and spoils any capture."""
        self._calls_until_trim -= 1
        if self._calls_until_trim < 0:
            self._calls_until_trim = TRIM_CALLS
            self._trim()

    def take_kernels(self, kernels: KernelTable, repacked: Repacked) -> None:
        with self._active():
            super().take_kernels(kernels, repacked)

    def _make_program(self, bound: BoundPlan) -> GpuProgram:
        with self._active():
            return GpuProgram(bound, self.load_kernel)
