"""How each kind of reduction starts and merges. An accumulator is a tuple: argmax carries a value and a position."""

from collections.abc import Sequence

from cinn_ray.dtypes import DType
from cinn_ray.ir.expr import Expr, apply, const

_OPERATORS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def identity(kind: str, dtype: DType) -> tuple[Expr, ...]:
    if kind in ("sum", "prod"):
        return (const(kind == "prod", dtype),)
    worst = const(dtype.limits[kind.endswith("min")], dtype)
    return (worst, const(DType.I64.limits[1])) if kind.startswith("arg") else (worst,)


def combine(kind: str, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    """Commutative and, rounding aside, associative, so lanes, threads and blocks may merge in any order."""
    if kind in _OPERATORS:
        return (apply(_OPERATORS[kind], left[0], right[0]),)
    (old, old_position), (new, new_position) = left, right
    better = apply("less", old, new) if kind == "argmax" else apply("less", new, old)
    tied = apply("equal", old, new)
    if old.dtype.is_float:
        old_is_number, new_is_nan = apply("equal", old, old), apply("not", apply("equal", new, new))
        better = apply("or", better, apply("and", new_is_nan, old_is_number))
        tied = apply("or", tied, new_is_nan)
    wins = apply("or", better, apply("and", tied, apply("less", new_position, old_position)))
    return apply("select", wins, new, old), apply("select", wins, new_position, old_position)
