"""A plan at one shape as a program for the native runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from cinn_ray.backends.cpu.launcher import Launch, NativeKernel, NativeRunner, Place, encode_program, gemm_address
from cinn_ray.dtypes import DType
from cinn_ray.records import KernelRecord
from cinn_ray.runtime.dispatch import KernelTable, choose_kernel, lay_out_arena
from cinn_ray.runtime.memory import ALIGNMENT
from cinn_ray.runtime.plan import Plan, Step
from cinn_ray.symbolic.buckets import GENERIC


@dataclass(frozen=True)
class Program:
    code: bytes
    arena_bytes: int
    is_tuned: bool
    is_generic: bool
    dims: tuple[int, ...]  # The model's.


class Dispatcher:
    def __init__(self, plan: Plan, kernels: KernelTable, runner: NativeRunner, threads: int) -> None:
        self._plan, self._kernels, self._runner, self._threads = plan, kernels, runner, threads
        self._loaded: dict[str, NativeKernel] = {}

    def program(self, steps: Sequence[Step], sizes: Sequence[int], places: Mapping[int, Place], arrays: int) -> Program:
        """`places` holds all buffers but those in the arena, which follows the call's other `arrays`."""
        offsets, end = lay_out_arena(self._plan, sizes, ALIGNMENT)
        placed = {**places, **{number: (arrays, offset) for number, offset in offsets.items()}}

        launches, chosen, scratch = [], [], 0
        for step in steps:
            if step["kind"] == "matmul":
                dims = [*_gemm(step["dtype"]), *(sizes[row] for row in step["dims"])]
                launches.append(Launch(self._runner.matmul, [placed[number] for number in step["buffers"]], dims))
                continue
            variant, record = choose_kernel(step, sizes, self._kernels)
            kernel, dims = self._native(record), [sizes[row] for row in variant["dims"]]
            needed = kernel.scratch_bytes(dims, self._threads)
            buffers = [placed[number] for number in variant["buffers"]]
            launches.append(Launch(kernel.entry, buffers, dims, end if needed else -1))
            chosen.append(record)
            scratch = max(scratch, needed)
        arena_bytes = max(end + scratch, 1) if offsets or scratch else 0
        return Program(
            encode_program(launches, arrays + bool(arena_bytes), self._threads),
            arena_bytes,
            is_tuned=all(record.status != "untuned" for record in chosen),
            is_generic=any(record.bucket == GENERIC for record in chosen),
            dims=tuple(sizes[: len(self._plan["dims"])]),
        )

    def _native(self, record: KernelRecord) -> NativeKernel:
        binary = record.binary
        # setdefault, so that threads racing here all use the copy that stays loaded.
        return self._loaded.get(binary.hash) or self._loaded.setdefault(binary.hash, NativeKernel(binary.code))


@cache
def _gemm(dtype: str) -> tuple[int, int]:
    return gemm_address(DType(dtype)), DType(dtype).size
