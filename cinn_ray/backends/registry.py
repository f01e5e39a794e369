"""What tuning needs of a back end, for each target."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from cinn_ray.backends.cpu import target as cpu
from cinn_ray.backends.cpu.backend import CpuBackend
from cinn_ray.backends.cpu.compiler import compile_launcher, find_compiler
from cinn_ray.backends.cpu.contraction_backend import CpuContractionBackend
from cinn_ray.backends.gpu.backend import GpuBackend
from cinn_ray.backends.gpu.contraction_backend import GpuContractionBackend
from cinn_ray.backends.gpu.families import family_of, gpu_target
from cinn_ray.backends.gpu.sources import is_triton, split_sources
from cinn_ray.backends.gpu.target import GpuTarget
from cinn_ray.backends.gpu.triton.compiler import triton_version
from cinn_ray.backends.opaque_backends import CpuOpaqueBackend, GpuOpaqueBackend
from cinn_ray.backends.targets import is_gpu_target
from cinn_ray.backends.toolchain import version_of
from cinn_ray.formats.records import Point
from cinn_ray.formats.versions import RELEASE
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.manager import Observer

AnySchedule: TypeAlias = Any  # A frozen dataclass of the back end's own.
Workload: TypeAlias = Any  # A group at one shape as the back end sees it, with a count of `elements`.


class Backend(Protocol):
    """Generates, compiles and proposes schedules for one kind of group on one target."""

    generic: AnySchedule  # It serves every shape, and is what candidates are compared with.
    trivial_source: str  # It compiles wherever anything does, so it tests the compiler.

    def schedule(self, stored: Mapping[str, Any]) -> AnySchedule:
        """Rebuild a schedule from the fields that a database stores."""

    def generate(
        self,
        info: FusionInfo,
        schedule: AnySchedule,
        disabled: Collection[str] = (),
        observers: Sequence[Observer] = (),
    ) -> str:
        """Return source that compiles by itself, made without the `disabled` passes."""

    def compile(self, source: str, may_spill: bool) -> bytes:
        """Return the binary to store. On a GPU, spilled registers raise OverLimitError unless `may_spill`."""

    def measure(self, info: FusionInfo, point: Point) -> Workload:
        """Describe the group at one shape, for the methods below. This runs nothing."""

    def defaults(self, work: Workload) -> Iterator[AnySchedule]:
        """Yield schedules, of which the first that builds is a bucket's default."""

    def baselines(self, work: Workload) -> list[AnySchedule]:
        """List the schedules beside the default that a bucket's winner must not lose to."""

    def seconds(self, work: Workload) -> float:
        """Estimate one call's arithmetic, which only decides whether a shape is quick enough to time."""

    def suits(self, schedule: AnySchedule, work: Workload) -> bool:
        """Return False where a schedule cannot win, so that no time goes into measuring it."""

    def neighbours(self, schedule: AnySchedule, work: Workload) -> Iterator[AnySchedule]:
        """Yield the schedules one step away, the most promising first."""


def backend_for(target: str, info: FusionInfo | None = None, features: frozenset[str] = frozenset()) -> Backend:
    """Return the back end for a target's name and a group. A caller that only compiles needs no group.

    It proposes schedules only for a CPU's optional `features`, but generates and compiles any.
    """
    return backend_of(gpu_target(target) if is_gpu_target(target) else cpu.TARGETS[target], info, features)


def backend_of(
    target: GpuTarget | cpu.CpuTarget, info: FusionInfo | None = None, features: frozenset[str] = frozenset()
) -> Backend:
    """Return the back end for a target and a group, which depends on whether that has a contraction or an opaque op."""
    if info and info.body.contractions:
        if isinstance(target, GpuTarget):
            return GpuContractionBackend(target, info)
        return CpuContractionBackend(target, info, features)
    if info and info.body.opaque:
        return GpuOpaqueBackend(target) if isinstance(target, GpuTarget) else CpuOpaqueBackend(target)
    return GpuBackend(target) if isinstance(target, GpuTarget) else CpuBackend(target)


def build_launcher(target: str) -> bytes:
    """Compile the native launcher of a CPU target."""
    return compile_launcher(cpu.TARGETS[target].machine)


def compiler_versions(target: str, source: str) -> str:
    """Name cinn-ray and the compilers that this machine turns the source into a binary with, each with its version."""
    if is_gpu_target(target):
        uses_triton = [is_triton(file) for file in split_sources(source)]
        compilers = [f"Triton {triton_version()}"] if any(uses_triton) else []
        if not all(uses_triton):
            compilers.append(family_of(target).compiler_version())
    else:
        compilers = [version_of(*find_compiler(cpu.TARGETS[target].machine))]
    return "; ".join(filter(None, [f"cinn-ray {RELEASE}", *compilers]))
