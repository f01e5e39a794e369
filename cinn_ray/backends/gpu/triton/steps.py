"""The body of a GEMM's loop over K in Triton, for operands that are floats or bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cinn_ray.backends.gpu.triton.printer import TilePrinter, type_name
from cinn_ray.backends.target import MmaSpec, Target
from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import Expr, cast
from cinn_ray.ir.index import ZERO
from cinn_ray.lowering.contraction.description import Contraction, Operands, Row

MIN_TILE = 16  # The least M, N and K of a `tl.dot`.
MIN_INT8_K = 32  # The least K of a `tl.dot` of int8.
FMA_CHAIN = 256  # The most of K that plain multiply-adds sum before the result is added to a total.


@dataclass(frozen=True)
class Tile:
    """The m x n part of a GEMM's output that one block computes, taking k elements of K in each step."""

    row: Row
    columns: Expr
    m: int
    n: int
    k: int


class Step:
    """Writes what adds one tile of K to an accumulator. This one is a dot of floats."""

    def __init__(self, gemm: Contraction, tile: Tile, target: Target, out: TilePrinter) -> None:
        self.gemm, self.tile, self.target, self.out = gemm, tile, target, out

    @property
    def shape(self) -> tuple[int, int]:
        """The accumulator's shape."""
        return self.tile.m, self.tile.n

    @property
    def max_k(self) -> int:
        """The longest K that one accumulator may take."""
        spec = instruction_for(self.gemm.operands, self.target)
        return spec.max_k if spec else FMA_CHAIN

    def clear(self, name: str) -> None:
        self.out.line(f"{name} = tl.zeros({self.shape}, {type_name(self.gemm.operands.accumulator)})")

    @contextmanager
    def accumulating(self, name: str) -> Iterator[None]:
        """Start an accumulator, which holds the sum of the steps inside the `with` once that ends."""
        self.clear(name)
        yield

    def add(self, first: Expr, into: str) -> None:
        """Add the tile of K that starts at `first` to the accumulator named `into`."""
        operands = self.gemm.operands
        a, b = self.a(first, operands.dtype), self.b(first, operands.dtype)
        self.out.line(f"{into} = {spell_dot(a, b, into, operands, self.target)}")

    def total(self, name: str) -> str:
        """Spell the tile of sums that a finished accumulator stands for."""
        return name

    def k_positions(self, first: Expr, axis: int) -> Expr:
        """Name this step's positions in K along one axis of a tile."""
        name, size = ("terms_down", "terms_along")[axis], self.tile.k
        return self.out.positions(name, first, size, axis, unless_whole(self.gemm.k, size))

    def a(self, first: Expr, dtype: DType) -> str:
        along = self.k_positions(first, 1)
        return operand(self.out, self.gemm.a(self.tile.row, along), dtype, (self.tile.m, self.tile.k), along)

    def b(self, first: Expr, dtype: DType) -> str:
        down = self.k_positions(first, 0)
        return operand(self.out, self.gemm.b(down, self.tile.columns), dtype, (self.tile.k, self.tile.n), down)


class ByteStep(Step):
    """Multiplies uint8 by int8. Triton's dot takes only int8, so A is less 128, and B's column sums make up for it."""

    @contextmanager
    def accumulating(self, name: str) -> Iterator[None]:
        self.clear(name)
        self.out.line(f"column_sums = tl.zeros({(MIN_TILE, self.tile.n)}, tl.int32)")
        yield
        self.out.line(f"{name} += tl.sum(column_sums, 0)[None, :] * {128 // MIN_TILE}")

    def add(self, first: Expr, into: str) -> None:
        a, b = self.a(first, DType.U8), self.b(first, DType.I8)
        self.out.line(f"{into} = tl.dot({spell_less_128(a, self.target)}, {b}, {into}, out_dtype=tl.int32)")
        # Each row of this dot has the sums. A reduction in its place would make the threads wait for each other.
        ones = f"tl.full({(MIN_TILE, self.tile.k)}, 1, tl.int8)"
        self.out.line(f"column_sums = tl.dot({ones}, {b}, column_sums, out_dtype=tl.int32)")


class GemvStep(Step):
    """Multiplies one row. Each k of a step has an accumulator of its own, so the chains stay short."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.tile.k, self.tile.n

    @property
    def max_k(self) -> int:
        return self.tile.k * FMA_CHAIN

    def add(self, first: Expr, into: str) -> None:
        down, dtype = self.k_positions(first, 0), self.gemm.operands.accumulator
        a = self.out.tile(self.gemm.a(self.tile.row, down), (self.tile.k, 1), down)
        b = self.b(first, dtype)
        self.out.line(f"{into} += {a} * {b}" if dtype.is_integer else f"{into} = tl.fma({a}, {b}, {into})")

    def total(self, name: str) -> str:
        return f"tl.sum({name}, 0)[None, :]"


def operand(out: TilePrinter, value: Expr, dtype: DType, shape: tuple[int, int], ks: Expr) -> str:
    """Write a tile of a dot's operand in its own type, with zeros past the end of K, and return its name."""
    is_widened = value.op == "cast" and value.args[0].dtype is dtype and dtype.size == 1
    return out.tile(value.args[0] if is_widened else cast(value, dtype), shape, ks)


def instruction_for(operands: Operands, target: Target) -> MmaSpec | None:
    return target.instruction(operands.dtype, operands.is_tf32 and operands.dtype is DType.F32)


def spell_dot(a: str, b: str, addend: str, operands: Operands, target: Target) -> str:
    """Spell addend + a @ b for floats.

    Without a TF32 instruction, exact float32 gives the same values, since the operands are rounded already.
    """
    spec = instruction_for(operands, target)
    precision = "tf32" if spec and spec.is_tf32 else "ieee"
    option = f', input_precision="{precision}"' if operands.dtype is DType.F32 else ""
    return f"tl.dot({a}, {b}, {addend}{option})"


def spell_less_128(unsigned: str, target: Target) -> str:
    """Spell a tile of uint8 less 128, as int8. For CUDA, Triton's own xor would take each word apart into its bytes."""
    if target.family == "cuda":
        return f'tl.inline_asm_elementwise("xor.b32 $0, $1, 0x80808080;", "=r,r", [{unsigned}], tl.int8, True, 4)'
    return f"({unsigned} ^ 128).to(tl.int8, bitcast=True)"


def unless_whole(extent: Expr, size: int) -> Expr | None:
    """Return the stop that tiles need a mask for, or None where they always divide the extent."""
    return None if index.modulo_terms(extent, size) is ZERO else extent
