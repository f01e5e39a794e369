"""A bound plan as a program for the native launcher."""

from collections.abc import Callable

from cinn_ray.backends.cpu.launcher import ABSOLUTE, CpuKernel, Launch, encode_program
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime import binding
from cinn_ray.runtime.binding import BoundPlan
from cinn_ray.runtime.model import Program

_NO_SCRATCH = -1


class CpuProgram(Program):
    """Its `code` runs on a list of arrays: the inputs, the outputs, and last the workspace if it needs one."""

    def __init__(self, bound: BoundPlan, load: Callable[[StoredKernel], CpuKernel], threads: int) -> None:
        array_count = bound.input_count + len(bound.outputs)
        bases = {binding.ABSOLUTE: ABSOLUTE, binding.IN_ARENA: array_count}
        launches, scratch_bytes = [], 0
        self._kernels = [load(step.kernel) for step in bound.steps]  # They stay loaded for as long as it lives.
        for step, kernel in zip(bound.steps, self._kernels, strict=True):
            needed = kernel.scratch_bytes(step.dims, threads)
            operands = [(bases.get(place.base, place.base), place.offset) for place in step.buffers]
            scratch_offset = bound.arena_bytes if needed else _NO_SCRATCH
            launches.append(Launch(kernel.entry, operands, kernel.arguments(step.dims), scratch_offset))
            scratch_bytes = max(scratch_bytes, needed)
        workspace_bytes = 0
        if bound.has_arena or scratch_bytes:
            workspace_bytes = max(bound.arena_bytes + scratch_bytes, 1)
            array_count += 1
        super().__init__(bound, workspace_bytes)
        self.code = encode_program(launches, array_count, threads)
