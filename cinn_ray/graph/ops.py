"""The table of ops. The builder, fusion, the reference evaluator, lowering and the printers all read these rows."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.graph import arithmetic
from cinn_ray.graph.movement import MOVEMENT_ROWS
from cinn_ray.graph.op_spec import Gather, OpSpec, View
from cinn_ray.graph.op_spec import Kind as Kind
from cinn_ray.graph.op_spec import type_class as type_class
from cinn_ray.graph.opaque import OPAQUE_ROWS


class ZeroRows(IntEnum):
    """Which rows of a `softmax_dot` give zeros where their softmax is not defined. The others give NaN."""

    NONE = 0
    EMPTY = 1  # Rows whose scores are all -inf give zeros.
    UNDEFINED = 2  # So do those with a score of NaN or +inf.


def _elementwise(name: str, reference: Callable[..., Any], code: Mapping[str, str], **traits: Any) -> OpSpec:
    """Return an elementwise row. Each key of `code` has a letter for each class of operand that it serves."""
    scalar = {letter: text for letters, text in code.items() for letter in letters}
    return OpSpec(name, Kind.ELEMENTWISE, reference, scalar, **traits)


def _libm(name: str, reference: Callable[..., Any], cost: int = 16, ulps: float = 4) -> OpSpec:
    """Return the row of a float function that C's math library has under the same name."""
    return _elementwise(name, reference, {"f": name + "{f}({0})"}, cost=cost, ulps=ulps)


def _reduction(name: str, reference: Callable[..., Any]) -> OpSpec:
    return OpSpec(name, Kind.REDUCTION, reference, attr="axes")


def _dot(operands: list[Array], *_: object) -> Array:
    return np.asarray(operands[0] @ operands[1])


_ROWS = [
    # A weight comes from the model's file, and a literal from the plan itself. A matrix is a constant right operand,
    # which is packed at load in the layout that the kernels which read it ask for.
    *(OpSpec(name, Kind.SOURCE, attr="packed") for name in ("input", "weight", "literal", "matrix")),
    # A const holds one number everywhere, a dim the value of dims[0], and an iota 0, 1, 2 and so on.
    OpSpec("const", Kind.GENERATOR, attr="bits", cost=0),
    OpSpec("dim", Kind.GENERATOR, lambda _, shape, __, dims: np.full(shape, dims[0], np.int64), cost=0),
    OpSpec("iota", Kind.GENERATOR, lambda _, shape, *__: np.arange(shape[0], dtype=np.int64), cost=0),
    _elementwise("copy", lambda x: x, {"fib": "{0}"}, attr="serial", cost=0),
    # Its result is always stored. A decomposition asks for that where each element is read many times over.
    _elementwise("materialize", lambda x: x, {"fib": "{0}"}, cost=0),
    OpSpec("cast", Kind.ELEMENTWISE, arithmetic.convert),
    _elementwise("add", np.add, {"fi": "{0} + {1}"}, ulps=0.5, commutative=True),
    _elementwise("sub", np.subtract, {"fi": "{0} - {1}"}, ulps=0.5),
    _elementwise("mul", np.multiply, {"fi": "{0} * {1}"}, ulps=0.5, commutative=True),
    _elementwise("div", arithmetic.divide, {"f": "{0} / {1}", "i": "div_{t}({0}, {1})"}, cost=6, ulps=0.5),
    # `rem` has the dividend's sign, and `mod` the divisor's.
    _elementwise("rem", np.fmod, {"f": "fmod{f}({0}, {1})", "i": "rem_{t}({0}, {1})"}, cost=16),
    _elementwise("mod", np.mod, {"fi": "mod_{t}({0}, {1})"}, cost=16, ulps=0.5),
    _elementwise("pow", arithmetic.power, {"f": "pow{f}({0}, {1})", "i": "pow_{t}({0}, {1})"}, cost=32, ulps=2),
    _elementwise("maximum", np.maximum, {"fib": "{0} > {1} || {0} != {0} ? {0} : {1}"}, commutative=True),
    _elementwise("minimum", np.minimum, {"fib": "{0} < {1} || {0} != {0} ? {0} : {1}"}, commutative=True),
    _elementwise("neg", np.negative, {"fi": "-{0}"}),
    _elementwise("abs", np.abs, {"f": "fabs{f}({0})", "i": "{0} < 0 ? -{0} : {0}"}),
    _elementwise("equal", np.equal, {"fib": "{0} == {1}"}, commutative=True, gives_bool=True),
    _elementwise("less", np.less, {"fib": "{0} < {1}"}, gives_bool=True),
    _elementwise("less_equal", np.less_equal, {"fib": "{0} <= {1}"}, gives_bool=True),
    _elementwise("and", np.bitwise_and, {"ib": "{0} & {1}"}, commutative=True),
    _elementwise("or", np.bitwise_or, {"ib": "{0} | {1}"}, commutative=True),
    _elementwise("xor", np.bitwise_xor, {"ib": "{0} ^ {1}"}, commutative=True),
    _elementwise("not", np.invert, {"i": "~{0}", "b": "!{0}"}),
    _elementwise("shift_left", np.left_shift, {"i": "shift_left_{t}({0}, {1})"}),
    _elementwise("shift_right", np.right_shift, {"i": "shift_right_{t}({0}, {1})"}),
    _elementwise("select", np.where, {"fib": "{0} ? {1} : {2}"}),
    _libm("floor", np.floor, cost=1, ulps=0),
    _libm("ceil", np.ceil, cost=1, ulps=0),
    _libm("rint", np.rint, cost=1, ulps=0),
    _elementwise("round_tf32", arithmetic.round_tf32, {"f": "round_tf32({0})"}),
    _libm("sqrt", np.sqrt, cost=8, ulps=0.5),
    _libm("exp", np.exp, ulps=2),
    _libm("expm1", np.expm1),
    _libm("log", np.log, ulps=2),
    _libm("log1p", np.log1p),
    _libm("tanh", np.tanh),
    _libm("erf", arithmetic.erf, ulps=8),
    *(_libm(name, getattr(np, name), cost=32) for name in ("sin", "cos", "tan", "sinh", "cosh")),
    *(_libm(f"a{name}", getattr(np, f"arc{name}"), cost=32) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    *(OpSpec(row.name, row.kind, row.reference, attr=row.attr, cost=row.cost, movement=row) for row in MOVEMENT_ROWS),
    # Reduced axes are dropped. Ties go to the first position, and NaN beats every number.
    _reduction("sum", lambda x, axes: x.sum(axes, dtype=x.dtype)),
    _reduction("prod", lambda x, axes: x.prod(axes, dtype=x.dtype)),
    _reduction("max", arithmetic.extreme(np.max, 0)),
    _reduction("min", arithmetic.extreme(np.min, 1)),
    _reduction("argmax", arithmetic.position_of(np.argmax)),
    _reduction("argmin", arithmetic.position_of(np.argmin)),
    # Operands keep their storage types, and the node has the accumulator's. With `fraction_bits`, a float32 operand
    # may be cut to so many bits. `scores` is the dot that attention starts with.
    *(OpSpec(name, Kind.CONTRACTION, _dot, attr="fraction_bits") for name in ("dot", "scores")),
    # This multiplies the softmax of the first operand's rows by the second. Its attrs are a `ZeroRows`, then a dot's.
    OpSpec("softmax_dot", Kind.CONTRACTION, _dot, attr="modes"),
    # This is a dot of operands that are quantized in blocks along K. `GraphBuilder.scaled_dot` lists them.
    OpSpec("scaled_dot", Kind.CONTRACTION),
    # This is a concat along the first axis whose operands lie end to end already. No kernel runs it.
    OpSpec("append", Kind.OPAQUE),
    *(OpSpec(row.name, Kind.OPAQUE, row.reference, attr=row.attr) for row in OPAQUE_ROWS),
]

OPS = {spec.name: spec for spec in _ROWS}
VIEWS = frozenset(row.name for row in MOVEMENT_ROWS if isinstance(row, View))
GATHERS = {row.name: row for row in MOVEMENT_ROWS if isinstance(row, Gather)}
OPAQUES = {row.name: row for row in OPAQUE_ROWS}
GEMMS = ("dot", "scaled_dot")  # These contractions are a whole GEMM, and no part of attention.
TF32_FRACTION_BITS = 10
COSTLY = 6  # An op of this cost is worth storing rather than computing again.
MAX_CONCAT_INPUTS = 64  # The time to compile a concat grows faster than the number of its inputs.
