"""The schedules of GEMM and attention on a GPU: a seed for each architecture and size, and the knobs around it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from cinn_ray.backends import space
from cinn_ray.backends.contraction_workload import ContractionWorkload
from cinn_ray.backends.gpu.target import GpuTarget
from cinn_ray.backends.gpu.triton.scaled_steps import block_operands, legal_block_k
from cinn_ray.backends.gpu.triton.steps import instruction_for
from cinn_ray.backends.space import Knob, powers_of_two
from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir import index
from cinn_ray.lowering.contraction.description import Attention, describe_contraction
from cinn_ray.lowering.contraction.schedules import GpuContractionSchedule
from cinn_ray.lowering.gpu.schedule import power_of_two

# M, N and warps of a GEMM's block, the largest first. Few distinct ones keep a job's compiles few.
_MATRIX_TILES = ((128, 128, 8), (64, 64, 4), (16, 32, 4))
_FMA_TILES = ((64, 64, 4), (16, 32, 4))
_ROW_BYTES = 128  # An operand's block is this long along K, which is one swizzled row of shared memory.
_ROOMY_SHARED_BYTES = 200 << 10
_MAX_GEMV_ROWS = 4
_LONG_K = 4096  # From here on, a grid that leaves the device idle is worth a second launch.
_LONG_KV_CACHE = 256  # A KV cache with more keys than this is worth splitting.
_BUCKET_SPAN = 16  # How much larger a buffer can be elsewhere in its bucket.

_SPLIT = powers_of_two("split_k", 1, 32)
_WARPS = powers_of_two("warps", 2, 8)
_TILE = powers_of_two("block_m", 16, 256), powers_of_two("block_n", 16, 256), _WARPS
_STAGES = Knob("stages", range(1, 6))
_GEMM_KNOBS = (*_TILE, _SPLIT, _STAGES, powers_of_two("block_k", 16, 256), Knob("group_m", (1, 8, 32)))
_GEMV_KNOBS = powers_of_two("block_n", 1, 128), powers_of_two("block_k", 16, 1024), _SPLIT, _WARPS
_ATTENTION_KNOBS = (*_TILE, _STAGES, _SPLIT)
_LOOP_KNOBS = powers_of_two("block_m", 16, 64), powers_of_two("block_n", 16, 64), powers_of_two("block_k", 16, 32)


def uses_triton(info: FusionInfo, target: GpuTarget) -> bool:
    """Return whether Triton compiles the group: the target has matrix instructions, and no dot sums in float64."""
    return bool(target.mma) and any(dot.dtype is not DType.F64 for dot in info.body.contractions)


def is_plain_loops(schedule: Mapping[str, Any]) -> bool:
    """Return whether a stored schedule is that of a GPU's contraction in our own C."""
    return schedule.get("method") == "loops"


class ContractionSpace:
    """The schedules of one contraction on one target, leaving out those that call a library."""

    def __init__(self, info: FusionInfo, target: GpuTarget) -> None:
        contraction = describe_contraction(info)
        self._contraction, self._target = contraction, target
        self._is_attention = isinstance(contraction, Attention)
        self.uses_triton = uses_triton(info, target)
        dtype = block_operands(contraction, target)
        self.instruction = target.instruction(dtype) if dtype else instruction_for(contraction.operands, target)
        self.generic = GpuContractionSchedule(block_m=16) if self._is_attention else GpuContractionSchedule()

    def defaults(self, work: ContractionWorkload) -> Iterator[GpuContractionSchedule]:
        """Yield the seed, then smaller blocks in case the epilogue leaves too few registers, then plain loops."""
        if self.uses_triton:
            seed = self._attention_seed(work) if self._is_attention else self._gemm_seed(work)
            seed = replace(seed, is_wide=_needs_wide_indices(work))
            yield seed
            if seed.method == "gemv":
                yield replace(seed, warps=2 * seed.warps)
                seed = replace(self._tiled(*self._tiles[-1]), is_wide=seed.is_wide)
                yield seed
            rows, columns, block_k = (max(it // 2, 16) for it in (seed.block_m, seed.block_n, seed.block_k))
            yield replace(seed, block_n=columns, stages=min(seed.stages, 2), warps=8)
            yield replace(seed, block_m=rows, block_n=columns, block_k=block_k, stages=1, warps=4)
            yield replace(seed, block_m=16, block_n=16, block_k=16, stages=1, warps=4)
        yield replace(self.generic, block_m=16) if work.m <= 16 else self.generic

    def suits(self, schedule: GpuContractionSchedule, work: ContractionWorkload) -> bool:
        """Return False where a schedule cannot win, so that no time goes into measuring it."""
        if schedule.method == "loops":
            return not self.uses_triton
        if not self.uses_triton or schedule.is_wide != _needs_wide_indices(work):
            return False
        if schedule.block_k != legal_block_k(self._contraction, self._target, schedule.method, schedule.block_k):
            return False
        if schedule.split_k > 1:
            extent, step = (work.n, schedule.block_n) if self._is_attention else (work.k, schedule.block_k)
            if extent < schedule.split_k * step or self._blocks(schedule, work) >= self._target.multiprocessors:
                return False
        if schedule.method == "gemv":
            return work.m <= _MAX_GEMV_ROWS and 256 <= schedule.block_n * schedule.block_k <= 1 << 14
        each_thread = schedule.block_m * schedule.block_n // (schedule.warps * self._target.warp)
        is_filled = schedule.block_m < 4 * max(work.m, 8) and schedule.block_n < 4 * max(work.n, 16)
        return is_filled and 1 <= each_thread <= 128 and (schedule.block_m > 16 or work.m <= 1024)

    def neighbours(
        self, schedule: GpuContractionSchedule, work: ContractionWorkload
    ) -> Iterator[GpuContractionSchedule]:
        """Yield a GEMM's other seeds, and then the schedules that differ by one step of one knob."""
        if self._is_attention:
            knobs: Sequence[Knob] = _LOOP_KNOBS if schedule.method == "loops" else _ATTENTION_KNOBS
            seeds = []
        else:
            knobs = {"loops": _LOOP_KNOBS, "gemv": _GEMV_KNOBS, "dot": _GEMM_KNOBS}[schedule.method]
            seeds = [self._gemv(work), *(self._tiled(*tile) for tile in self._tiles)]
        found = (*(replace(it, is_wide=schedule.is_wide) for it in seeds), *space.neighbours(schedule, knobs))
        return (each for each in found if each != schedule and self.suits(each, work))

    @property
    def _tiles(self) -> tuple[tuple[int, int, int], ...]:
        return _MATRIX_TILES if self.instruction else _FMA_TILES

    @property
    def _stages(self) -> int:
        """The depth of the pipeline. Without asynchronous copies, a third block in flight only takes registers."""
        if "async_copy" not in self._target.features:
            return 2
        return 4 if self._target.most_shared_bytes > _ROOMY_SHARED_BYTES else 3

    def _gemm_seed(self, work: ContractionWorkload) -> GpuContractionSchedule:
        """Choose the largest tile that keeps half the device busy, and split a long K if even the smallest does not."""
        if work.m == 1:
            seed = self._gemv(work)
        else:
            *larger, smallest = (self._tiled(*tile) for tile in self._tiles)
            filling = (it for it in larger if 2 * self._blocks(it, work) >= self._target.multiprocessors)
            seed = next((it for it in filling if it.block_m < 2 * work.m), smallest)
        is_idle = 2 * self._blocks(seed, work) <= self._target.multiprocessors
        return replace(seed, split_k=8) if is_idle and work.k >= _LONG_K else seed

    def _tiled(self, rows: int, columns: int, warps: int) -> GpuContractionSchedule:
        """Return the schedule of a `dot` with this tile."""
        block_k = _ROW_BYTES // self.instruction.operands.size if self.instruction else 16
        block_k = legal_block_k(self._contraction, self._target, "dot", self._within_k(block_k))
        return GpuContractionSchedule("dot", rows, columns, block_k, warps=warps, stages=self._stages)

    def _gemv(self, work: ContractionWorkload) -> GpuContractionSchedule:
        """Return a GEMV whose block is long where B is contiguous: along K if it is constant, else most likely N."""
        columns, block_k = (8, 256) if self._contraction.packed or work.n == 1 else (64, 32)
        return GpuContractionSchedule("gemv", 1, columns, self._within_k(block_k), stages=1, group_m=_MAX_GEMV_ROWS)

    def _attention_seed(self, work: ContractionWorkload) -> GpuContractionSchedule:
        """Choose a block of keys that suits the head's size, and the tallest block of rows that fills the device."""
        contraction = self._contraction
        head_bytes = (
            max(index.as_int(it) or 64 for it in (contraction.k, contraction.n)) * contraction.operands.dtype.size
        )
        keys = 64 if self.instruction and head_bytes <= 256 else 32
        seed = GpuContractionSchedule("dot", 16, keys, stages=min(self._stages, 3) if head_bytes <= 256 else 1)
        if work.m <= 16:
            is_idle = work.batch < self._target.multiprocessors
            return replace(seed, split_k=8) if is_idle and work.n > _LONG_KV_CACHE else seed
        if not self.instruction:
            return replace(seed, block_m=32)
        tall = replace(seed, block_m=128, warps=8)
        is_full = work.m > 128 and self._blocks(tall, work) >= 2 * self._target.multiprocessors
        return tall if is_full else replace(seed, block_m=64)

    def _within_k(self, block_k: int) -> int:
        """Shrink a block of K that is longer than a static K needs."""
        known = index.as_int(self._contraction.k)
        return block_k if known is None else min(block_k, max(power_of_two(known), 16))

    def _blocks(self, schedule: GpuContractionSchedule, work: ContractionWorkload) -> int:
        """Count the blocks of a schedule's grid before any split."""
        n_blocks = 1 if self._is_attention else ceil(work.n / schedule.block_n)
        return work.batch * ceil(work.m / schedule.block_m) * n_blocks


def _needs_wide_indices(work: ContractionWorkload) -> bool:
    """Return whether a buffer could reach 2^31 elements somewhere in the shape's bucket."""
    return work.largest_buffer * _BUCKET_SPAN >= 2**31
