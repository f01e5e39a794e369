"""All that differs between one maker's devices and another's. Plug-ins provide exactly this."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from cinn_ray.backends.gpu.library import Library, PreparedGemm
from cinn_ray.backends.gpu.target import Gpu, GpuTarget
from cinn_ray.dtypes import Array
from cinn_ray.errors import DeviceError, UsageError

RAY_GPU = "GPU"  # The one resource for which Ray itself gives each actor a device.
_MAX_NAME_LENGTH = 32  # What the database's columns hold.


class Launcher(ABC):
    """Runs kernels on one device.

    Work happens in the order of the calls, which never overlap. A failure is a DeviceError.
    """

    library: Library | None = None  # The device's GEMM library. Only CUDA's kernels call one.

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Return the address of `size` new bytes, where `size` is at least 1. It is a multiple of 16."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, data: Array) -> None:
        """Copy a contiguous array of bytes to the device. The array may change once this returns."""

    @abstractmethod
    def download(self, address: int, into: Array) -> None:
        """Copy from the device to a contiguous array of bytes, which is complete once this returns."""

    @abstractmethod
    def fill(self, address: int, byte: int, size: int) -> None:
        """Set `size` bytes to one value."""

    @abstractmethod
    def load(self, code: bytes) -> Any:
        """Load what the family's compiler made, and return a module for `launch`."""

    @abstractmethod
    def launch(self, module: Any, name: str, grid: tuple[int, int], threads: int, parameters: bytes) -> None:
        """Enqueue the module's kernel with this name. Each parameter takes 8 bytes, and no grid is empty."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all enqueued work is done."""

    def launch_with_shared_memory(
        self, module: Any, name: str, grid: tuple[int, int], threads: int, parameters: bytes, shared_bytes: int
    ) -> None:
        """Launch with dynamic shared memory. Only Triton's kernels ask for that, so no plug-in's do."""
        raise DeviceError(f"{name} needs dynamic shared memory, which {type(self).__name__} cannot give.")

    def call_library(self, gemm: PreparedGemm, addresses: Sequence[int]) -> None:
        """Enqueue what `library` has prepared."""
        raise DeviceError(f"{type(self).__name__} has no library for matrix products.")

    def unload(self, module: Any) -> None:  # noqa: B027 (optional)
        pass

    def active(self) -> AbstractContextManager[object]:
        """Return the context manager inside which all other calls happen."""
        return nullcontext()


@dataclass(frozen=True, kw_only=True)
class Family:
    """One maker's GPUs: the targets, and how to compile for them, find them and launch on them."""

    name: str
    targets: Sequence[GpuTarget]
    dialect: str  # A C++17 header, which defines what gpu/native/prelude.h lists.
    compile: Callable[[str, GpuTarget, bool], bytes]  # The flag says whether the kernel may spill registers.
    # It lists the devices in the order of their ordinals, or raises a DeviceError that says why there is none.
    find_devices: Callable[[], Sequence[Gpu]]
    open: Callable[[int], Launcher]  # It takes a device's ordinal.
    ray_resource: str  # The resource that Ray counts these devices under.
    suffixes: tuple[str, str] = ("cpp", "bin")  # The file suffixes of a source and of a binary.
    # It gives the oldest driver that loads what `compile` makes here, or 0 if any does.
    oldest_driver: Callable[[], int] = lambda: 0
    compiler_version: Callable[[], str] = lambda: ""  # Each kernel's row keeps what this gives.

    def __post_init__(self) -> None:
        if not re.fullmatch("[a-z][a-z0-9_]*", self.name) or not self.targets:
            raise UsageError(f"The family {self.name!r} needs a name of small letters and digits, and a target.")
        for target in self.targets:
            if not re.fullmatch(rf"{self.name}(:[a-z0-9_.-]+)?", target.name) or len(target.name) > _MAX_NAME_LENGTH:
                raise UsageError(
                    f"The target {target.name!r} must be named {self.name}:ARCHITECTURE, "
                    f"in at most {_MAX_NAME_LENGTH} small letters and digits."
                )
            sizes = target.warp, target.most_threads
            if any(size.bit_count() != 1 for size in sizes) or not 0 < target.warp <= target.most_threads <= 1024:
                raise UsageError(
                    f"The warp and most_threads of {target.name} must be powers of two, with warp <= most_threads <= "
                    f"1024, but are {target.warp} and {target.most_threads}."
                )

    @property
    def example(self) -> str:
        """A target for messages to suggest."""
        return self.targets[(len(self.targets) - 1) // 2].name

    def target(self, name: str) -> GpuTarget | None:
        """Return the family's target with this name, or None."""
        return next((each for each in self.targets if each.name == name), None)
