"""The ways in which a CPU's micro-kernels take their operands, and the one layout of constant matrices."""

from enum import Enum, auto

from cinn_ray.dtypes import CACHE_LINE, DType
from cinn_ray.formats.manifest import Packing
from cinn_ray.ir import index
from cinn_ray.ir.expr import Expr
from cinn_ray.lowering.contraction.description import Contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule

_WORD = 4  # It is in bytes.
_MAX_INTEGER_BLOCK = 1 << 15  # The sum of a longer block could leave int32.
# These follow words.h and amx_floats.h. The copy of B also has room for the panels that widening.h makes.
_PANELS_BYTES, _ROW_BYTES, _ROW_MULTIPLE = 1 << 16, 1024 + CACHE_LINE, 32
# These instructions take A a word at a time and as it is. The others need a copy of its rows.
READ_IN_PLACE = frozenset({"vpdpbusd", "vdpbf16ps", "bfdot"})


class Method(Enum):
    """What a contraction's micro-kernels multiply."""

    FLOATS = auto()  # Both operands are in the accumulator's type.
    WIDENING = auto()  # A is, and B is a constant of a half type or of codes.
    WORDS = auto()  # Both are bytes or bfloat16, a few terms to a word.
    SPLIT = auto()  # Both are float32, and each value is split into three of bfloat16.
    BLOCKS = auto()  # A is bytes and B is constant codes, each with a scale for every block of K.


def packing_of(dtype: DType) -> Packing:
    """Return how a constant matrix lies, whichever instruction reads it, so that all kernels share one copy.

    A panel has the columns of one cache line of accumulators. No dot instruction takes float16.
    """
    is_interleaved = dtype.size < _WORD and dtype is not DType.F16
    return Packing(CACHE_LINE // max(dtype.size, _WORD), _WORD // dtype.size if is_interleaved else 1)


def method_of(contraction: Contraction, schedule: CpuContractionSchedule) -> Method:
    """Return the method for a contraction. Codes that no micro-kernel can read are dequantized as they are packed."""
    packed, quantization = contraction.packed, contraction.quantization
    if quantization:
        if not packed or quantization.block * quantization.bits % (8 * _WORD):
            return Method.FLOATS
        fits = quantization.block % 16 == 0 and quantization.block <= _MAX_INTEGER_BLOCK
        is_integral = quantization.has_a_codes and quantization.zero_points.element.dtype.is_integer
        return Method.BLOCKS if fits and is_integral else Method.WIDENING
    if schedule.instruction and contraction.operands.dtype is DType.F32:
        return Method.SPLIT
    if schedule.instruction or contraction.operands.accumulator.is_integer:
        return Method.WORDS
    return Method.WIDENING if packed and packed.dtype.is_half else Method.FLOATS


def workspace_bytes(method: Method, contraction: Contraction, rows: Expr) -> Expr:
    """Return the bytes in which a method's micro-kernels keep their own copies of the operands."""
    if method is Method.BLOCKS:
        assert contraction.quantization
        blocks = index.floordiv(contraction.k, contraction.quantization.block)
        return index.mul(rows, index.add(contraction.k, index.mul(blocks, 2 * _WORD)))
    row_groups = index.ceildiv(rows, _ROW_MULTIPLE) if method in (Method.WORDS, Method.SPLIT) else 0
    return index.add(_PANELS_BYTES + 2 * _ROW_BYTES, index.mul(row_groups, _ROW_MULTIPLE * _ROW_BYTES))
