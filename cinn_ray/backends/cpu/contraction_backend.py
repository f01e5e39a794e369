"""The CPU back end for GEMM and attention: their default schedules, and the changes worth trying."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cinn_ray.backends import space
from cinn_ray.backends.contraction_workload import ContractionWorkload, measure_contraction
from cinn_ray.backends.cpu.backend import CpuBackend
from cinn_ray.backends.cpu.codegen import lanes_for, with_headers
from cinn_ray.backends.cpu.instructions import instructions_for
from cinn_ray.backends.cpu.microkernels import fits_registers
from cinn_ray.backends.cpu.multiply import multiply_source
from cinn_ray.backends.cpu.printer import print_kernel
from cinn_ray.backends.cpu.target import CpuTarget
from cinn_ray.backends.space import Knob
from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.manager import Observer
from cinn_ray.lowering.contraction.cpu import lower_for_cpu
from cinn_ray.lowering.contraction.cpu_methods import Method, method_of, packing_of
from cinn_ray.lowering.contraction.description import Attention, describe_contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from cinn_ray.lowering.packing import with_layouts
from cinn_ray.passes.pipeline import On, optimize

_ALIASED = 256  # Rows of A that are a multiple of this many elements apart crowd into few sets of the L1 cache.
_TILES = ((8, 3), (6, 3), (6, 1), (5, 1), (3, 1))  # The rows and panels of register tiles, best first.
_BLOCK_TILES = ((4, 3), (6, 3), (4, 1), (5, 1), (2, 1))  # These leave registers for the codes and their scales.
_WHOLE_K = 4096  # Micro-kernels that copy A cut K by themselves.
_MIN_SPLIT_SIZE = 32  # With a shorter side, splitting float32 into bfloat16 parts cannot pay.
_WINDOW_K = 2304  # Neighbouring windows overlap, so copying them whole finds most of each in the cache.
_MULTIPLY_ADDS_PER_SECOND = 5e10
_LONG_KV_CACHE = 256  # A KV cache with more keys than this is worth splitting.


class CpuContractionBackend:
    """Implements `registry.Backend` for one group with contractions.

    Blocks adapt to the shape at run time, so nearly all buckets start from one schedule and share its binary.
    """

    trivial_source = CpuBackend.trivial_source
    measure = staticmethod(measure_contraction)

    def __init__(self, target: CpuTarget, info: FusionInfo, features: frozenset[str] = frozenset()) -> None:
        self._target, contraction = target, describe_contraction(with_layouts(info, packing_of))
        self.compile = CpuBackend(target).compile
        self._is_attention, self._is_packed = isinstance(contraction, Attention), bool(contraction.packed)
        method = method_of(contraction, CpuContractionSchedule())
        self._tiles = [
            it for it in (_BLOCK_TILES if method is Method.BLOCKS else _TILES) if fits_registers(*it, target)
        ]
        self._instructions = {row.name: row for row in instructions_for(contraction, target)}
        self._usable = [name for name, row in self._instructions.items() if features.issuperset(row.features)]
        rows, panels = self._tiles[0]
        usual = CpuContractionSchedule(rows, panels, block_m=16 * rows, block_k=384 if panels == 1 else 512)
        if isinstance(contraction, Attention):
            # Under a causal mask the last rows cost most, so it takes more tasks to keep the threads even.
            usual = replace(usual, block_m=48, block_n=512, tasks=16 if contraction.bounds else 8)
        elif not contraction.packed or (contraction.quantization and method is Method.FLOATS):
            usual = replace(usual, block_m=264, block_n=128, block_k=256)  # Each block packs its own part of B.
        elif method is Method.WORDS:
            usual = replace(usual, block_m=128, block_k=_WHOLE_K)
        elif contraction.has_window:
            usual = replace(usual, block_k=_WINDOW_K)
        self.generic = usual

    def schedule(self, stored: Mapping[str, Any]) -> CpuContractionSchedule:
        return CpuContractionSchedule(**stored)

    def generate(
        self,
        info: FusionInfo,
        schedule: CpuContractionSchedule,
        disabled: Collection[str] = (),
        observers: Sequence[Observer] = (),
    ) -> str:
        """Return the kernel's source, with the micro-kernels of the schedule's tile ahead of it."""
        info, lanes = with_layouts(info, packing_of), lanes_for(info, self._target)
        instruction = self._instructions[schedule.instruction] if schedule.instruction else None
        kernel = optimize(lower_for_cpu(info, schedule, lanes), On.CPU, disabled, observers)
        multiply = multiply_source(describe_contraction(info), schedule, instruction, self._target)
        return with_headers(
            f"{multiply}\n{print_kernel(kernel)}", lanes, info, instruction.features if instruction else ()
        )

    def defaults(self, work: ContractionWorkload) -> Iterator[CpuContractionSchedule]:
        for instruction in (*(name for name in self._usable if self._instructions[name].is_default), ""):
            usual = self.usual_with(instruction)
            if self._can_split(work):
                yield replace(usual, split_k=4)
            yield usual

    def usual_with(self, instruction: str) -> CpuContractionSchedule:
        """Return the generic schedule with an instruction, and with blocks that suit its tile."""
        usual, row = replace(self.generic, instruction=instruction), self._instructions.get(instruction)
        if not row:
            return usual
        if not row.tile and self._is_attention:
            return replace(usual, block_m=2 * usual.block_m)  # Each block narrows the keys and values anew.
        if not row.tile:
            # Each block rounds its rows of A anew, which at twice the rate of FMA takes a wide block to pay off.
            is_wide = row.operands is DType.BF16 and self._is_packed
            return replace(usual, block_m=8 * usual.tile_m, block_n=768, tasks=8) if is_wide else usual
        rows, panels = row.tile
        # AMX outruns memory unless each fetched weight meets some hundreds of rows.
        block_m = max(usual.block_m, (2 if self._is_attention else 8) * rows) // rows * rows
        usual = replace(usual, tile_m=rows, tile_panels=panels, block_m=block_m)
        # Each block splits its rows of float32 anew, so it should be wide.
        return replace(usual, tasks=8) if row.operands is DType.F32 else usual

    def baselines(self, work: ContractionWorkload) -> list[CpuContractionSchedule]:
        """Return the default with each other instruction, since which is fastest differs between processors."""
        default = next(self.defaults(work))
        others = (self._default_with(name, work) for name in (*self._usable, "") if name != default.instruction)
        return [other for other in others if self.suits(other, work)]

    def seconds(self, work: ContractionWorkload) -> float:
        return work.elements / _MULTIPLY_ADDS_PER_SECOND

    def suits(self, schedule: CpuContractionSchedule, work: ContractionWorkload) -> bool:
        """Return False for a tile that does not fit the registers, or a change with no use at this shape."""
        usual, row = self.usual_with(schedule.instruction), self._instructions.get(schedule.instruction)
        return (
            (schedule.tile_m, schedule.tile_panels) in ([row.tile] if row and row.tile else self._tiles)
            and schedule.instruction in (*self._usable, "")
            and (not row or row.is_default or min(work.m, work.n, work.k) >= _MIN_SPLIT_SIZE)
            and (schedule.threads or work.elements <= 1 << 21)
            and (schedule.block_m == usual.block_m or work.m > min(schedule.block_m, usual.block_m))
            and (schedule.block_n == usual.block_n or work.n > min(schedule.block_n, usual.block_n))
            and (schedule.block_k == usual.block_k or work.k > min(schedule.block_k, usual.block_k))
            and (schedule.split_k == 1 or self._can_split(work))
            and (not schedule.copy_a or (work.m > 4 * schedule.tile_m and work.k % _ALIASED == 0))
        )

    def neighbours(
        self, schedule: CpuContractionSchedule, work: ContractionWorkload
    ) -> Iterator[CpuContractionSchedule]:
        """Yield the neighbours of the default schedule with the given one's instruction.

        Speed changes little around the default, and the search itself joins changes that help.
        """
        usual = self._default_with(schedule.instruction, work)
        knobs = [Knob("threads", [False]), Knob("block_n", [usual.block_n // 2])]
        if self._is_attention:
            knobs += [Knob("block_m", [2 * usual.block_m]), Knob("unroll", [4]), Knob("split_k", [1, 4, 16])]
            knobs.append(Knob("softmax_rows", [2] if work.n > 256 else [16]))
            others = []
        else:
            knobs += [Knob("block_m", [usual.block_m // 2, 2 * usual.block_m]), Knob("block_k", [2 * usual.block_k])]
            knobs += [Knob("copy_a", [True]), Knob("tasks", [usual.tasks // 4])]
            others = [replace(usual, tile_m=rows, tile_panels=panels) for rows, panels in self._tiles[1:2]]
        found = (*space.neighbours(usual, knobs), *others)
        return (each for each in found if each != schedule and self.suits(each, work))

    def _default_with(self, instruction: str, work: ContractionWorkload) -> CpuContractionSchedule:
        return replace(self.usual_with(instruction), split_k=next(self.defaults(work)).split_k)

    def _can_split(self, work: ContractionWorkload) -> bool:
        """Return whether a few queries meet a long KV cache, as in decoding."""
        return self._is_attention and work.batch * work.m <= 64 and work.m <= 16 and work.n > _LONG_KV_CACHE
