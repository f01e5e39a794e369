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

TYPE_NAMES = frozenset(dtype.name.lower() for dtype in DType)  # In generated code, where a variable would hide one.


class Scope(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    GLOBAL = "global"  # Scratch that lives across a kernel's stages.
    COUNTER = "counter"  # Scratch that is 0 before a GPU kernel runs, and that it leaves at 0.
    SHARED = "shared"  # One for each GPU block.
    LOCAL = "local"  # One for each thread.


@dataclass(frozen=True)
class Buffer:
    """Flat memory. Booleans are stored as uint8."""

    name: str
    dtype: DType
    size: "Expr"
    scope: Scope
    pitch: int = 0  # The side of a square tile that is written by rows and read by columns.

    def __repr__(self) -> str:
        return self.name


class Expr:
    """Beside the graph's elementwise ops, `op` is one of:

    var, const           a name or a number in `attr`
    poly                 a polynomial of index values; see `index.py`
    floordiv, negative   index division that rounds down; whether an index is below 0
    load                 attr[offset] where the mask holds, else 0
    checked_index        (index, extent, mask): the index counted from the start, or 0 and the kernel's status set
    splat, ramp          (value) in every lane; (base, stride) as base + lane * stride
    lanes_below          true in the first (count) lanes
    shuffle              lane i is lane attr[i] of its two operands laid end to end
    lane, pack           lane attr of a vector; a vector of the operands
    digit, quotient      (value, extent): value % extent; (value, divisor, extent): value / divisor, which is below
                         extent wherever it is used. No operand is negative and no divisor 0
    fma                  a * b + c, rounded once
    reciprocal, divide   1 / b, or NaN if b is extreme; (a, b, reciprocal of b): a / b, correctly rounded
    exchange             the operand of the thread in this warp whose number differs by xor attr
    arrive               (offset, count): whether this is the last of count arrivals at counter attr[offset]
    """

    __slots__ = ("__weakref__", "args", "attr", "buffers", "dtype", "lanes", "op", "order", "variables")
    op: str
    dtype: DType
    args: tuple["Expr", ...]
    attr: Any
    lanes: int
    order: int  # The same in every process, so that sorting by it gives the same source every time.
    variables: frozenset["Expr"]
    buffers: frozenset[Buffer]

    def __new__(cls, op: str, dtype: DType, args: Iterable["Expr"] = (), attr: Any = None, lanes: int = 1) -> "Expr":
        args = tuple(args)
        spelled = repr(attr)  # Tells 0.0 from -0.0, and makes NaN equal itself.
        key = (op, dtype, args, attr if isinstance(attr, Buffer) else spelled, lanes)
        if (known := _INTERNED.get(key)) is not None:
            return known
        self = super().__new__(cls)
        self.op, self.dtype, self.args, self.attr, self.lanes = op, dtype, args, attr, lanes
        self.order = hash((zlib.crc32(f"{op} {dtype} {spelled} {lanes}".encode()), *(arg.order for arg in args)))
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
    """One of the graph's elementwise ops, with constant conditions folded."""
    last = args[-1]
    if op == "select" and args[0].op == "const":
        return args[1] if args[0] is TRUE else args[2]
    if op == "not" and last in (TRUE, FALSE):
        return FALSE if last is TRUE else TRUE
    if op == "and" and (TRUE in args or FALSE in args):
        return FALSE if FALSE in args else args[0] if last is TRUE else last
    return Expr(op, DType.BOOL if OPS[op].gives_bool else last.dtype, args, lanes=last.lanes)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if dtype.is_half and value.op == "cast" and value.args[0].dtype is dtype:
        return value.args[0]
    # The half types are only storage: they convert to and from float32 and do nothing else.
    if (dtype.is_half or value.dtype.is_half) and DType.F32 not in (dtype, value.dtype):
        value = cast(value, DType.F32)
    return Expr("cast", dtype, (value,), lanes=value.lanes)


def load(buffer: Buffer, offset: Expr, mask: Expr = TRUE) -> Expr:
    return Expr("load", buffer.dtype, (offset, mask), buffer, offset.lanes)


def splat(value: Expr, lanes: int) -> Expr:
    return value if value.lanes == lanes else Expr("splat", value.dtype, (value,), lanes=lanes)


def lane(vector: Expr, number: int) -> Expr:
    return Expr("lane", vector.dtype, (vector,), number)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Every distinct expression under the roots, operands first. Those not entered are listed without operands."""
    return postorder(roots, lambda expr: expr.args if enter(expr) else ())
