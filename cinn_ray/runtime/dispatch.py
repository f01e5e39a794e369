"""Choosing each step's kernel for a shape, and placing its buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from cinn_ray.backends.cpu.launcher import Launch, NativeKernel, NativeRunner, Place, encode_program, gemm_address
from cinn_ray.dtypes import DType
from cinn_ray.records import KernelRecord
from cinn_ray.runtime.memory import aligned_size
from cinn_ray.runtime.plan import KernelStep, Plan, Step, Variant
from cinn_ray.symbolic.buckets import GENERIC, Extent, bucket_label

KernelTable = Mapping[tuple[str, str], KernelRecord]  # By FusionInfo hash and bucket.


@dataclass(frozen=True)
class Program:
    code: bytes
    arena_bytes: int
    is_tuned: bool
    is_generic: bool


class Dispatcher:
    def __init__(self, plan: Plan, kernels: KernelTable, runner: NativeRunner, threads: int) -> None:
        self._plan, self._kernels, self._runner, self._threads = plan, kernels, runner, threads
        self._loaded: dict[str, NativeKernel] = {}

    def program(self, steps: Sequence[Step], sizes: Sequence[int], places: Mapping[int, Place], arrays: int) -> Program:
        """`places` holds all buffers but those in the arena, which follows the call's other `arrays`."""
        slots: dict[str, int] = {}
        in_arena = {number: spec for number, spec in enumerate(self._plan["buffers"]) if spec["kind"] == "arena"}
        for spec in in_arena.values():
            slots[spec["key"]] = max(slots.get(spec["key"], 0), aligned_size(sizes[spec["bytes"]]))
        offsets, end = {}, 0
        for slot, size in slots.items():
            offsets[slot], end = end, end + size
        placed = {**places, **{number: (arrays, offsets[spec["key"]]) for number, spec in in_arena.items()}}

        launches, chosen, scratch = [], [], 0
        for step in steps:
            if step["kind"] == "matmul":
                dims = [*_gemm(step["dtype"]), *(sizes[row] for row in step["dims"])]
                launches.append(Launch(self._runner.matmul, [placed[number] for number in step["buffers"]], dims))
                continue
            variant, record = self._choose(step, sizes)
            kernel, dims = self._native(record), [sizes[row] for row in variant["dims"]]
            needed = kernel.scratch_bytes(dims, self._threads)
            buffers = [placed[number] for number in variant["buffers"]]
            launches.append(Launch(kernel.entry, buffers, dims, end if needed else -1))
            chosen.append(record)
            scratch = max(scratch, needed)
        arena_bytes = max(end + scratch, 1) if slots or scratch else 0
        return Program(
            encode_program(launches, arrays + bool(arena_bytes), self._threads),
            arena_bytes,
            is_tuned=all(record.status != "untuned" for record in chosen),
            is_generic=any(record.bucket == GENERIC for record in chosen),
        )

    def _choose(self, step: KernelStep, sizes: Sequence[int]) -> tuple[Variant, KernelRecord]:
        for leaf in step["leaves"]:
            if all(sizes[left] == sizes[right] for left, right in leaf["conditions"]):
                bucket = bucket_label([Extent(name, sizes[row], is_static) for name, row, is_static in leaf["extents"]])
                if record := self._kernels.get((leaf["fusion_hash"], bucket)):
                    return leaf, record
                break
        return step["generic"], self._kernels[step["generic"]["fusion_hash"], GENERIC]

    def _native(self, record: KernelRecord) -> NativeKernel:
        binary = record.binary
        # setdefault, so that threads racing here all use the copy that stays loaded.
        return self._loaded.get(binary.hash) or self._loaded.setdefault(binary.hash, NativeKernel(binary.code))


@cache
def _gemm(dtype: str) -> tuple[int, int]:
    return gemm_address(DType(dtype)), DType(dtype).size
