"""The executor for this machine's cores."""

import ctypes
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NoReturn, Self

import numpy as np

from cinn_ray.backends.cpu.launcher import NEEDS_A_COPY, SPIN_SECONDS, STATUS_BITS, CpuKernel, Execute
from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import UsageError
from cinn_ray.formats.plan import KernelStep, Plan
from cinn_ray.formats.records import Hardware, StoredKernel
from cinn_ray.runtime.binding import BoundPlan, OutputType
from cinn_ray.runtime.cpu.allocator import CachingAllocator
from cinn_ray.runtime.cpu.profile import time_programs
from cinn_ray.runtime.cpu.programs import CpuProgram
from cinn_ray.runtime.cpu.stepper import CpuStepper
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.executor import Executor
from cinn_ray.runtime.feeds import compute_sizes, read_feeds, too_large
from cinn_ray.runtime.memory import ALIGNMENT, MIN_POOLED_BYTES, aligned_bytes
from cinn_ray.runtime.model import Shapes, Stats, index_error
from cinn_ray.runtime.outputs import check_host_outputs
from cinn_ray.runtime.packing import Weights
from cinn_ray.runtime.profile import Measurement

_buffer_at: Callable[[int], Any] = (ctypes.c_char * 0).from_address  # The launcher takes only a buffer's address.


class CpuModel(Executor[CpuKernel, CpuProgram]):
    """Runs each call as one program in the native launcher."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        kernels: KernelTable,
        execute: Execute,
        rest: Callable[[], object],
        load: Callable[[StoredKernel], CpuKernel],
        threads: int,
        target: str,
        stats: Stats,
    ) -> None:
        super().__init__(plan, kernels, load, ALIGNMENT, target, str(Hardware(threads=threads)), stats)
        self._execute, self._rest, self.threads = execute, rest, threads
        self._input_dtypes = [DType(spec["dtype"]).numpy for spec in plan["inputs"]]
        self._memory = CachingAllocator()
        self._prepare(weights, _HostMemory())

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if stream is not None:
            self.refuse_stream()
        try:  # Feeds whose shapes and dtypes are known need no other check.
            arrays = [feeds[name] for name in self.input_names]
            program = self._programs[len(feeds), *[(array.shape, array.dtype) for array in arrays]]
        except (KeyError, AttributeError, TypeError, IndexError):
            arrays = read_feeds(self._plan, feeds)
            program = self.program_for(tuple([array.shape for array in arrays]))
        if out is not None:
            return self._run_into(out, program, arrays, feeds)
        results = {}
        for output in program.outputs:
            results[output.name] = array = self.allocate(output)
            arrays.append(array)
        self.run_program(program, arrays, feeds)
        return results

    def launch(self, program: CpuProgram, arrays: list[Array], workspace: Array | None) -> int:
        """Run a program on its inputs and then outputs, with a workspace from `aligned_bytes` if it needs one.

        Return 0, or NEEDS_A_COPY if an array is strided or misaligned, or else the status of the step that failed.
        """
        return self._execute(program.code, arrays if workspace is None else [*arrays, workspace])

    def run_at(self, program: CpuProgram, addresses: Iterable[int]) -> None:
        """Run a program on the inputs and then outputs at these addresses. An input need not be aligned."""
        self.run_program(program, list(map(_buffer_at, addresses)), {})

    def stepper(self) -> CpuStepper:
        return CpuStepper(self)

    def refuse_stream(self) -> NoReturn:
        raise UsageError(f"This model runs on {self.target}, which has no streams. Load it with target='cuda'.")

    def leave_cores(self, seconds: float) -> None:
        if seconds > SPIN_SECONDS:  # After a shorter while, the workers would still be awake for the next job.
            self._rest()

    def share_memory(self, other: Self) -> None:
        self._memory = other._memory

    def _run_into(
        self, out: Mapping[str, Any], program: CpuProgram, inputs: list[Array], feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Run with the caller's output arrays. Kernels cannot write a misaligned one, so it is filled by a copy."""
        given = check_host_outputs(out, program.output_types, feeds)
        in_place = {name: array for name, array in given.items() if array.flags.aligned}
        outputs = [in_place[each.name] if each.name in in_place else self.allocate(each) for each in program.outputs]
        self.run_program(program, inputs + outputs, feeds)
        results = dict(zip(self.output_names, outputs, strict=True))
        for name in given.keys() - in_place.keys():
            np.copyto(given[name], results[name])
        return {**results, **out}

    def allocate(self, output: OutputType) -> Array:
        try:
            if output.bytes < MIN_POOLED_BYTES:
                return np.empty(output.shape, output.numpy_dtype)
            return self._memory.outputs.empty(output.shape, output.numpy_dtype, output.bytes)
        except (MemoryError, ValueError):
            raise too_large(f"Output {output.name!r}", output.dtype, output.shape) from None

    def run_program(self, program: CpuProgram, arrays: list[Any], feeds: Mapping[str, Any]) -> None:
        """Launch a call with a workspace of the model's, raise if it fails, and count it if it is untuned."""
        if self._memory.is_watched:
            self._memory.count_call()
        arena = self._memory.take_arena(program.workspace_bytes) if program.workspace_bytes else None
        workspace = arena.block.memory if arena else None
        status = self.launch(program, arrays, workspace)
        if status == NEEDS_A_COPY:
            inputs = read_feeds(self._plan, feeds)
            status = self.launch(program, inputs + arrays[len(inputs) :], workspace)
        if arena:
            self._memory.arenas.append(arena)
        if status:
            raise index_error(self._plan["steps"][program.first_step + (status >> STATUS_BITS)])
        if not program.is_tuned:
            self._count_untuned_call(program.is_generic, program.dims)

    def _program_key(self, shapes: Shapes) -> Hashable:
        """Return the key as `run` makes it from feeds that it has not checked."""
        return len(shapes), *zip(shapes, self._input_dtypes, strict=True)

    def _make_program(self, bound: BoundPlan) -> CpuProgram:
        return CpuProgram(bound, self.load_kernel, self.threads)

    def _run_once(self, step: KernelStep, program: CpuProgram) -> None:
        if self.launch(program, [], aligned_bytes(program.workspace_bytes)):
            raise index_error(step)

    def _measure(self, feeds: Mapping[str, Any]) -> Measurement:
        arrays = read_feeds(self._plan, feeds)
        shapes = [array.shape for array in arrays]
        bound = self._binder.bind(compute_sizes(self._plan, shapes))
        arrays += [aligned_bytes(output.bytes) for output in bound.outputs]
        idle = self._make_program(bound._replace(steps=[]))
        steps = [self._make_program(bound._replace(steps=[step])) for step in bound.steps]
        return Measurement(shapes, time_programs(self._execute, steps, idle, arrays), {})


class _HostMemory:
    """Keeps constants as numpy arrays, so uploading and downloading copy nothing."""

    def allocate(self, size: int) -> Array:
        return aligned_bytes(size)

    def address(self, held: Array) -> int:
        return held.ctypes.data

    def staging(self, sizes: Sequence[int]) -> Iterator[Array]:
        """Cut all from one block: numpy asks for huge pages from 4 MiB on, and most weights are smaller."""
        starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        block = aligned_bytes(starts[-1])
        return (block[start : start + size] for start, size in zip(starts, sizes, strict=False))

    def upload(self, values: Array) -> Array:
        return values

    def download(self, held: Array, size: int) -> Array:
        return held
