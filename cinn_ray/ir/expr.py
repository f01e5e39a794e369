"""Expressions. They are interned, so equal expressions are one object and `is` compares them."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any
from weakref import WeakValueDictionary

from cinn_ray.dtypes import DType
from cinn_ray.graph.node import postorder
from cinn_ray.graph.ops import OPS

# No variable may have one of these names, since in generated code it would hide the type.
TYPE_NAMES = frozenset(dtype.name.lower() for dtype in DType)
# `order` hashes these in place of the ops' names. They fix the order of a polynomial's terms, and so generated source.
_ORDER_KEYS = {"urem": "digit", "udiv": "quotient", "is_negative": "negative"}


class Scope(StrEnum):
    """Where a buffer lives, and who can see it."""

    INPUT = "input"
    OUTPUT = "output"
    GLOBAL = "global"  # Scratch that lives across a kernel's stages.
    COUNTER = "counter"  # Scratch that is 0 before a GPU kernel runs, and that it leaves at 0.
    SHARED = "shared"  # Each GPU block has its own copy.
    LOCAL = "local"  # Each thread has its own copy.


@dataclass(frozen=True)
class Buffer:
    """A flat array in memory. Booleans are stored as uint8."""

    name: str
    dtype: DType
    size: "Expr"
    scope: Scope
    pitch: int = 0  # The side of a square tile that is written by rows and read by columns.

    def __repr__(self) -> str:
        return self.name


class Expr:
    """One op of the table in `ops.py`, applied to `args`. It is a scalar, or a vector of `lanes` values.

    `attr` holds what is no expression, such as a variable's name or a load's buffer. `variables` and `buffers` are all
    those that occur anywhere in the expression.
    """

    __slots__ = ("__weakref__", "args", "attr", "buffers", "dtype", "lanes", "op", "order", "variables")
    op: str
    dtype: DType
    args: tuple["Expr", ...]
    attr: Any
    lanes: int
    order: int  # A sort key that is the same in every process, so that the source is the same every time.
    variables: frozenset["Expr"]
    buffers: frozenset[Buffer]

    def __new__(cls, op: str, dtype: DType, args: Iterable["Expr"] = (), attr: Any = None, lanes: int = 1) -> "Expr":
        args = tuple(args)
        spelled = repr(attr)  # This tells 0.0 from -0.0, and makes NaN equal itself.
        key = (op, dtype, args, attr if isinstance(attr, Buffer) else spelled, lanes)
        if (known := _INTERNED.get(key)) is not None:
            return known
        self = super().__new__(cls)
        self.op, self.dtype, self.args, self.attr, self.lanes = op, dtype, args, attr, lanes
        own_order = zlib.crc32(f"{_ORDER_KEYS.get(op, op)} {dtype} {spelled} {lanes}".encode())
        self.order = hash((own_order, *(arg.order for arg in args)))
        self.variables = frozenset([self] if op == "var" else []).union(*(arg.variables for arg in args))
        self.buffers = frozenset([attr] if isinstance(attr, Buffer) else []).union(*(arg.buffers for arg in args))
        return _INTERNED.setdefault(key, self)

    def __repr__(self) -> str:
        return str(self.attr) if self.op in ("var", "const") else f"<{self.op} {self.dtype}>"


_INTERNED: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def var(name: str, dtype: DType = DType.I64, lanes: int = 1) -> Expr:
    return Expr("var", dtype, (), name, lanes)


def const(value: float, dtype: DType = DType.I64) -> Expr:
    return Expr("const", dtype, (), float(value) if dtype.is_float else int(value))


TRUE, FALSE = const(1, DType.BOOL), const(0, DType.BOOL)


def apply(op: str, *args: Expr) -> Expr:
    """Apply one of the graph's elementwise ops, and fold it away if it tests a constant condition."""
    last = args[-1]
    if op == "select" and args[0].op == "const":
        return args[1] if args[0] is TRUE else args[2]
    if op == "not" and last in (TRUE, FALSE):
        return FALSE if last is TRUE else TRUE
    if op == "and" and FALSE in args:
        return FALSE
    if op == "and" and TRUE in args:
        return args[0] if last is TRUE else last
    return Expr(op, DType.BOOL if OPS[op].gives_bool else last.dtype, args, lanes=last.lanes)


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert a value to another type. A half type is converted by way of float32."""
    if value.dtype is dtype:
        return value
    if dtype.is_half and value.op == "cast" and value.args[0].dtype is dtype:
        return value.args[0]
    # The half types are only storage: they convert to and from float32 and do nothing else.
    if (dtype.is_half or value.dtype.is_half) and DType.F32 not in (dtype, value.dtype):
        value = cast(value, DType.F32)
    return Expr("cast", dtype, (value,), lanes=value.lanes)


def load(buffer: Buffer, offset: Expr, mask: Expr = TRUE) -> Expr:
    """Read buffer[offset] where the mask holds, and give 0 elsewhere."""
    return Expr("load", buffer.dtype, (offset, mask), buffer, offset.lanes)


def splat(value: Expr, lanes: int) -> Expr:
    """Repeat a scalar in every lane. A value that has so many lanes already is returned as it is."""
    return value if value.lanes == lanes else Expr("splat", value.dtype, (value,), lanes=lanes)


def lane(vector: Expr, number: int) -> Expr:
    return Expr("lane", vector.dtype, (vector,), number)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """List each distinct expression under the roots, operands first, but no operand of one that fails `enter`."""
    return postorder(roots, lambda expr: expr.args if enter(expr) else ())
