"""Which of a Paddle model's ops release 0.1.0 compiled wrongly for some input."""

from collections.abc import Iterator, Mapping, Sequence
from math import isfinite

from cinn_ray.dtypes import DType
from cinn_ray.frontends import magnitudes
from cinn_ray.frontends.magnitudes import Magnitude
from cinn_ray.frontends.paddle.program import SHAPE_OPS, Op

_ALWAYS_CORRECTED = {"layer_norm", "group_norm", "instance_norm", "embedding", "one_hot"}
_DIVISIONS = {"divide", "floor_divide", "remainder"}
_CONSTANTS = {"full": "value", "full_int_array": "value", "assign_value": "values", "assign_value_": "values"}
_SELECTIONS = {"slice", "strided_slice", "gather", "index_select"}
_NO_LARGER_THAN_FIRST = {
    "abs", "assign", "builtin.split", "cast", "ceil", "concat", "divide", "flatten", "flip", "floor", "floor_divide",
    "max", "mean", "min", "reshape", "split", "split_with_num", "squeeze", "stack", "transpose", "unbind", "unsqueeze",
    "unstack",
}  # fmt: skip
_COMPARISONS = {"equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"}
_GROWING_OPS = {"add", "subtract", "multiply", "scale", "square", "pow", "elementwise_pow", "sum", "prod"}
_MAX_FOLDED_EXPONENT = 4


def corrected_ops(ops: Sequence[Op]) -> Iterator[str]:
    """Yield a name for each op that may have been wrong. A name can come more than once."""
    bounds: dict[int, Magnitude] = {}
    constants: dict[int, list[float]] = {}
    for op in ops:
        dtype = op.type.dtype if op.type else None
        is_l2_norm = op.name == "p_norm" and op.attributes.get("porder") == 2
        if op.name in _ALWAYS_CORRECTED or is_l2_norm or (op.name == "mean" and dtype is DType.I64):
            yield op.name
        if op.name == "floor_divide" and dtype and dtype.is_float:
            yield op.name
        if op.name in _DIVISIONS and dtype and dtype.is_integer and op.operands:
            divisors = constants.get(op.operands[-1])
            if not divisors or not all(map(int, divisors)):
                yield op.name
        if op.name in _CONSTANTS and (numbers := _finite_numbers(op.attributes.get(_CONSTANTS[op.name]))):
            constants |= dict.fromkeys(op.results, numbers)
            bounds |= dict.fromkeys(op.results, magnitudes.constant(numbers))
        elif op.operands and (bound := _magnitude(op, bounds, constants)):
            bounds |= dict.fromkeys(op.results, bound)
            if op.name in ("cast", "assign", "reshape") and op.operands[0] in constants:
                constants |= dict.fromkeys(op.results, constants[op.operands[0]])
            if op.name in _GROWING_OPS and dtype and bound.may_wrap(dtype):
                yield f"{op.name} of dims"


def _magnitude(op: Op, bounds: Mapping[int, Magnitude], constants: Mapping[int, list[float]]) -> Magnitude | None:
    """Return the bound on an op's results, or None unless they follow from constants and dims alone."""
    if op.name in SHAPE_OPS:
        return magnitudes.shape_of(op.operands[0])
    if not all(number in bounds for number in op.operands):
        return None
    operands = [bounds[number] for number in op.operands]
    first, last = operands[0], operands[-1]
    match op.name:
        case name if name in _NO_LARGER_THAN_FIRST:
            return first
        case name if name in _SELECTIONS and len(operands) > 1:
            return magnitudes.selected(first, constants.get(op.operands[1]))
        case name if name in _COMPARISONS:
            return magnitudes.at_most(1, operands)
        case "builtin.combine":
            return magnitudes.concatenated(operands)
        case "expand" | "tile":
            return magnitudes.repeated(first)
        case "maximum" | "minimum" | "where" | "clip":
            return magnitudes.one_of(operands)
        case "remainder":
            return magnitudes.at_most(last.bound, operands)
        case "add" | "subtract":
            return magnitudes.total(operands)
        case "multiply":
            return magnitudes.product(operands)
        case "scale":
            bias = magnitudes.constant(_finite_numbers(op.attributes.get("bias")))
            if op.attributes.get("bias_after_scale", True):
                return magnitudes.total([magnitudes.product(operands), bias])
            return magnitudes.product([magnitudes.total([first, bias]), last])
        case "square":
            return magnitudes.product([first, first])
        case "pow" | "elementwise_pow":
            exponent = magnitudes.constant(_finite_numbers(op.attributes.get("y"))) if op.name == "pow" else last
            return magnitudes.product([first] * exponent.bound) if exponent.bound <= _MAX_FOLDED_EXPONENT else None
        case "sum":
            return magnitudes.reduced_sum(first)
        case "prod":
            return magnitudes.reduced_product(first)
    return None


def _finite_numbers(attribute: object) -> list[float]:
    """Return an attribute's number or numbers, or an empty list if it holds anything else."""
    values = attribute if isinstance(attribute, list) else [attribute]
    numbers = [value for value in values if isinstance(value, int) or (isinstance(value, float) and isfinite(value))]
    return numbers if len(numbers) == len(values) <= magnitudes.MAX_FOLDED_ELEMENTS else []
