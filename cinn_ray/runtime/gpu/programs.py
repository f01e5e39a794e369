"""A bound plan as launches on a GPU."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from cinn_ray.backends.gpu.launches import Launch, SizedKernel, WorkingMemory
from cinn_ray.backends.gpu.library import Library
from cinn_ray.formats.gpu_manifest import Manifest
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.binding import ABSOLUTE, IN_ARENA, BoundPlan, Place
from cinn_ray.runtime.model import Program

STATUS_BYTES = 4


class Sized(Protocol):
    """A kernel at one shape."""

    scratch_bytes: int
    counter_bytes: int
    stage_count: int
    can_fail: bool

    def launches(self, buffers: Sequence[int], memory: WorkingMemory) -> list[Launch]: ...


class GpuKernel(Protocol):
    """A kernel that is loaded on a device."""

    module: Any  # The device takes the kernel's launches together with this.
    manifest: Manifest

    def at(self, dims: Sequence[int]) -> Sized: ...


class LoadedBinary:
    """The GpuKernel of a stored binary, whose variants may call `library`."""

    def __init__(self, module: Any, library: Library | None = None) -> None:
        self.module, self._library = module, library
        self.manifest: Manifest = module.manifest

    def at(self, dims: Sequence[int]) -> Sized:
        return SizedKernel(self.manifest, dims, self._library)


class Workspace(NamedTuple):
    """The device addresses of a launch's working memory. Each is aligned as an allocation is."""

    arena: int  # It has the program's `workspace_bytes`.
    counters: int  # They have its `counter_bytes`. They must start as zeros, and kernels leave them so.
    statuses: int  # They have its `status_bytes`, and start as zeros. A step that meets a bad index sets its word.


class SizedStep(NamedTuple):
    """A step whose kernel is loaded and sized, and which lacks only the addresses of a call."""

    number: int
    buffers: Sequence[Place]
    scratch_offset: int
    kernel: GpuKernel
    sized: Sized

    @property
    def arrays(self) -> list[int]:
        """The positions of the call's inputs and outputs that the step touches."""
        return [place.base for place in self.buffers if place.base >= 0]

    def addresses(self, arrays: Sequence[int], workspace: Workspace) -> list[int]:
        """Return the address of each of the step's buffers, given those of the call's inputs and outputs."""
        bases = {ABSOLUTE: 0, IN_ARENA: workspace.arena}
        return [(arrays[base] if base >= 0 else bases[base]) + offset for base, offset in self.buffers]

    def launches(self, arrays: Sequence[int], workspace: Workspace) -> list[Launch]:
        scratch, status = workspace.arena + self.scratch_offset, workspace.statuses + STATUS_BYTES * self.number
        memory = WorkingMemory(scratch, workspace.counters, status)
        return self.sized.launches(self.addresses(arrays, workspace), memory)


class Segment:
    """Steps that may be replayed as one graph, for as long as the arrays that they touch stay where they are."""

    def __init__(self, steps: Sequence[SizedStep]) -> None:
        self.steps = steps
        self.arrays = sorted({position for step in steps for position in step.arrays})
        self.launch_count = sum(step.sized.stage_count for step in steps)


class GpuProgram(Program):
    """A bound plan's sized steps, both as one segment and cut where they start or stop touching the caller's arrays."""

    def __init__(self, bound: BoundPlan, load: Callable[[StoredKernel], GpuKernel]) -> None:
        steps = []
        for number, step in enumerate(bound.steps):
            kernel = load(step.kernel)
            steps.append(SizedStep(number, step.buffers, bound.arena_bytes, kernel, kernel.at(step.dims)))
        scratch_bytes = max((step.sized.scratch_bytes for step in steps), default=0)
        super().__init__(bound, bound.arena_bytes + scratch_bytes)
        self.counter_bytes = max((step.sized.counter_bytes for step in steps), default=0)
        self.status_bytes = STATUS_BYTES * len(steps)
        self.can_fail = any(step.sized.can_fail for step in steps)
        self.whole = Segment(steps)
        self.segments = [Segment(list(run)) for _, run in groupby(steps, lambda step: bool(step.arrays))]
