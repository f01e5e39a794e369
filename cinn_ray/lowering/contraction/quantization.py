"""The operands of a `scaled_dot`: as their codes and scales, and dequantized element by element."""

from dataclasses import dataclass
from typing import ClassVar

from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import Buffer, Expr, apply, cast, const, var


@dataclass(frozen=True)
class Matrix:
    """An operand of a `scaled_dot`, which gives one element when it is called with a row and a column."""

    PLACE: ClassVar = var("at_operand_row"), var("at_operand_column")

    element: Expr  # It is in terms of `PLACE`.
    packed: Buffer | None  # A constant matrix lies here, in panels.

    def __call__(self, row: Expr, column: Expr) -> Expr:
        return index.substitute(self.element, dict(zip(self.PLACE, (row, column), strict=True)))


@dataclass(frozen=True)
class Quantization:
    """Codes of some bits, with a scale and a zero point for each block of terms along K."""

    bits: int
    block: int
    codes: Matrix
    scales: Matrix
    zero_points: Matrix
    a_codes: Matrix | None = None
    a_scales: Matrix | None = None

    @property
    def has_a_codes(self) -> bool:
        return self.a_codes is not None

    @property
    def shared_zero_point(self) -> int | None:
        """The zero point of all blocks, if that is one integer."""
        element = self.zero_points.element
        return int(element.attr) if element.op == "const" and element.dtype.is_integer else None

    def dequantized_a(self, row: Expr, k: Expr) -> Expr:
        assert self.a_codes and self.a_scales
        return apply("mul", _float(self.a_codes(row, k)), _float(self.a_scales(row, index.floordiv(k, self.block))))

    def dequantized_b(self, k: Expr, column: Expr) -> Expr:
        block = index.floordiv(k, self.block)
        steps = apply("sub", self._code(k, column), _float(self.zero_points(block, column)))
        return apply("mul", steps, _float(self.scales(block, column)))

    def _code(self, k: Expr, column: Expr) -> Expr:
        """Return one code as a float. It takes no shift, which a target that computes on whole tiles may lack."""
        if self.bits == 8:
            return _float(self.codes(k, column))
        row = index.floordiv(k, 2)
        low, high = (_float(apply("and", self.codes(row, column), const(mask, DType.U8))) for mask in (0x0F, 0xF0))
        return apply("select", index.less(index.mul(row, 2), k), apply("mul", high, const(1 / 16, DType.F32)), low)


def _float(value: Expr) -> Expr:
    return cast(value, DType.F32)
