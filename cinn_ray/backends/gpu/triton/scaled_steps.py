"""The body of a `scaled_dot`'s loop over K in Triton. Codes are unpacked and dequantized in registers."""

from cinn_ray.backends.gpu.triton.printer import TilePrinter, type_name
from cinn_ray.backends.gpu.triton.steps import (
    MIN_INT8_K,
    MIN_TILE,
    GemvStep,
    Step,
    Tile,
    operand,
    spell_less_128,
    unless_whole,
)
from cinn_ray.backends.target import Target
from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import Expr, cast
from cinn_ray.ir.index import ZERO
from cinn_ray.lowering.contraction.description import Contraction
from cinn_ray.lowering.contraction.quantization import Matrix

_MAX_EXACT_K = 256  # So many products of two bytes have an exact sum in float32.
_BIAS, _BIAS_BITS = 2.0**23, 0x4B000000  # A byte in the low bits of this float32 adds its own value.
_SCALED_CHAIN = 64  # The most scaled sums that are added up before the result is added to a total.


def _max_k_in_a_block(gemm: Contraction) -> int:
    """Return the longest tile of K that never crosses the edge of a block."""
    assert gemm.quantization
    block = gemm.quantization.block
    return _MAX_EXACT_K if index.as_int(gemm.k) == block else min(block & -block, _MAX_EXACT_K)


def block_operands(gemm: Contraction, target: Target) -> DType | None:
    """Return a type of tensor cores that holds A, and codes less their zero points, exactly, or else None."""
    form = gemm.quantization
    if not form or form.zero_points.element.dtype is not DType.U8 or _max_k_in_a_block(gemm) < MIN_TILE:
        return None
    if form.has_a_codes:
        return DType.I8 if _max_k_in_a_block(gemm) >= MIN_INT8_K else DType.F16
    a = gemm.a(ZERO, ZERO)
    spec = target.instruction(a.args[0].dtype) if a.op == "cast" and a.args[0].dtype.is_half else None
    return spec.operands if spec and not spec.flushes_denormals else None


def legal_block_k(gemm: Contraction, target: Target, method: str, block_k: int) -> int:
    """Return the nearest length to `block_k` that a step of this GEMM can have."""
    dtype = block_operands(gemm, target)
    if method != "dot":
        return block_k
    if dtype:
        block_k = min(block_k, _max_k_in_a_block(gemm))
    return max(block_k, MIN_INT8_K) if DType.I8 in (dtype, gemm.operands.dtype) else block_k


class _Weights:
    """Writes the tiles of the right operand for the step that starts at `first`. Each byte is loaded once."""

    def __init__(self, gemm: Contraction, tile: Tile, out: TilePrinter, first: Expr) -> None:
        assert gemm.quantization
        self._form, self._k, self._tile, self._out, self._first = gemm.quantization, gemm.k, tile, out, first
        self._shape = tile.k, tile.n

    def codes(self) -> str:
        """Write the tile of codes as uint8, one in each element."""
        out, per_byte = self._out, 8 // self._form.bits
        count, stop = self._tile.k // per_byte, index.floordiv(self._k, per_byte)
        start = out.multiple("first_byte", index.floordiv(self._first, per_byte), count)
        rows = out.positions("bytes_down", start, count, 0, unless_whole(stop, count))
        stored = out.tile(self._form.codes(rows, self._tile.columns), (count, self._tile.n), rows)
        if per_byte == 1:
            return stored
        return out.name(f"tl.reshape(tl.permute(tl.join({stored} & 15, {stored} >> 4), (0, 2, 1)), {self._shape})")

    def broadcast(self, matrix: Matrix, dtype: DType) -> str:
        """Write scales or zero points so that they broadcast to the tile of codes."""
        out, block, (block_k, block_n) = self._out, self._form.block, self._shape
        start, columns = index.floordiv(self._first, block), self._tile.columns
        if matrix.element.op == "const" or block % block_k == 0 or index.as_int(self._k) == block:
            return out.value(cast(matrix(start, columns), dtype))
        if block_k % block:
            down = out.positions("own_terms", self._first, block_k, 0, unless_whole(self._k, block_k))
            return out.value(cast(matrix(index.floordiv(down, block), columns), dtype))
        count = block_k // block
        rows = out.positions("blocks_down", start, count, 0, unless_whole(index.floordiv(self._k, block), count))
        values = out.tile(cast(matrix(rows, columns), dtype), (count, block_n), rows)
        return out.name(f"tl.reshape(tl.broadcast_to({values}[:, None, :], {(count, block, block_n)}), {self._shape})")

    def centered_codes(self) -> str:
        """Write the codes less their zero points, as float32. A GPU's conversion is slower than its additions."""
        biased = f"({self.codes()}.to(tl.int32) | {_BIAS_BITS:#x}).to(tl.float32, bitcast=True)"
        zero = self.broadcast(self._form.zero_points, DType.F32)
        if self._form.zero_points.element.dtype is DType.U8:
            return self._out.name(f"{biased} - ({zero} + {_BIAS})")
        return self._out.name(f"({biased} - {_BIAS}) - {zero}")


class DequantizingStep(Step):
    """Multiplies in exact float32, for operands that no type of tensor cores holds."""

    def b(self, first: Expr, dtype: DType) -> str:
        assert self.gemm.quantization
        weights, mask = _Weights(self.gemm, self.tile, self.out, first), self.out.mask(self.k_positions(first, 0))
        values = f"{weights.centered_codes()} * {weights.broadcast(self.gemm.quantization.scales, dtype)}"
        return self.out.name(f"tl.where({mask}, {values}, 0.0)" if mask else values)


class DequantizingGemvStep(DequantizingStep, GemvStep):
    """Multiplies one row by the dequantized tile."""


class BlockStep(Step):
    """Multiplies the codes of one quantization block on tensor cores, and then scales the sums."""

    @property
    def max_k(self) -> int:
        return self.tile.k * _SCALED_CHAIN

    def add(self, first: Expr, into: str) -> None:
        form, dtype, out, tile = self.gemm.quantization, block_operands(self.gemm, self.target), self.out, self.tile
        assert form and dtype
        weights, along = _Weights(self.gemm, tile, out, first), self.k_positions(first, 1)
        left = form.a_codes(tile.row.query, along) if form.a_codes else self.gemm.a(tile.row, along)
        a = operand(out, left, dtype, (tile.m, tile.k), along)
        if dtype is DType.I8:
            sums = f"{self._integer_sums(a, weights)}.to(tl.float32)"
        else:
            sums = out.name(f"tl.dot({a}, {weights.centered_codes()}.to({type_name(dtype)}))")
        if form.a_scales:  # The product of the two scales could leave the range where the result does not.
            a_scales = form.a_scales(tile.row.query, index.floordiv(first, form.block))
            sums = out.name(f"{sums} * {out.value(cast(a_scales, DType.F32))}")
        out.line(f"{into} = tl.fma({sums}, {weights.broadcast(form.scales, DType.F32)}, {into})")

    def _integer_sums(self, a: str, weights: _Weights) -> str:
        """Write a @ (codes - zero_points) in int32. What int8 cannot hold of that difference goes by A's row sums."""
        form, out = self.gemm.quantization, self.out
        assert form
        zero, codes = form.shared_zero_point, weights.codes()
        if form.bits == 4 and zero is not None and zero < 128:
            offset, b = zero, f"{codes}.to(tl.int8, bitcast=True) - {zero}"
        else:
            offset, b = 128, spell_less_128(codes, self.target)
        sums = out.name(f"tl.dot({a}, {b}, out_dtype=tl.int32)")
        if offset == zero:
            return sums
        rest = f"{offset} - {weights.broadcast(form.zero_points, DType.I32)}"
        return out.name(f"{sums} + tl.sum({a}.to(tl.int32), 1)[:, None] * ({rest})")
