"""The ways in which cuBLASLt can take part in a GEMM's kernel. Only a GPU can say which algorithms it has for each."""

from dataclasses import replace
from math import ceil

from cinn_ray.backends.gpu.target import GpuTarget
from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir import index
from cinn_ray.lowering.contraction.description import Attention, describe_contraction
from cinn_ray.lowering.contraction.library import can_write_output
from cinn_ray.lowering.contraction.schedules import GpuContractionSchedule

# The longest K of one call where each step rounds to nearest, as with fused multiply-adds.
_ROUNDED_MAX_K = 1024
# The same for tensor cores that the target does not describe, as those of sm_75.
_UNKNOWN_MAX_K = 512
_K_CHUNK_MULTIPLE = 64  # Chunks of K are multiples of this, so each starts at an aligned address and a tile's edge.


class LibrarySpace:
    """The calls of the library that could compute one GEMM. There are none unless `applies`."""

    def __init__(self, info: FusionInfo, target: GpuTarget) -> None:
        self._gemm = gemm = describe_contraction(info)
        dtype = gemm.operands.dtype
        # The library would need codes dequantized in memory, and it multiplies no uint8 by int8.
        is_plain = dtype.is_float and not gemm.quantization and not isinstance(gemm, Attention)
        self.applies = target.family == "cuda" and is_plain
        instruction = target.instruction(dtype, gemm.operands.is_tf32 and dtype is DType.F32)
        # Without a TF32 instruction, exact float32 gives the same values, since the operands are rounded already.
        self.is_tf32 = bool(instruction and instruction.is_tf32)
        self._truncates = dtype.is_half or self.is_tf32
        if instruction:
            self._max_k = instruction.max_k
        else:
            self._max_k = _UNKNOWN_MAX_K if dtype.is_half else _ROUNDED_MAX_K

    def forms(self, fallback: GpuContractionSchedule, k: int) -> list[list[GpuContractionSchedule]]:
        """List the library's schedules, still without algorithms, for a bucket whose K reaches `k`.

        Of each list, the first that the library has algorithms for is worth racing.
        """
        assert fallback.method != "cublaslt"
        call = replace(fallback, method="cublaslt", fallback=fallback.method, library_k=self._max_k)
        if k <= self._max_k:
            calls = [call]
        elif index.as_int(self._gemm.k) is None:
            calls = [replace(call, is_stretched=True)]
        else:
            even = ceil(k / ceil(k / self._max_k) / _K_CHUNK_MULTIPLE) * _K_CHUNK_MULTIPLE
            calls = [replace(call, library_k=even, is_stretched=True), replace(call, library_k=k)]
        return [
            [replace(each, library_epilogue=True), each] if can_write_output(self._gemm, each.is_stretched) else [each]
            for each in calls
        ]

    def may_drift(self, schedule: GpuContractionSchedule) -> bool:
        """Return whether its sums keep their bound only if the algorithm splits K, which may depend on the shape."""
        return self._truncates and schedule.library_k > self._max_k
