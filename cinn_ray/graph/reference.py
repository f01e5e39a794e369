"""The reference evaluator that kernels are checked against.

It computes in float64, keeps integers exact, and gives for each element the interval that a correct evaluation in
the declared types can land in: every op widens its result by its own rounding error. So the tolerance is tight
where the arithmetic is well conditioned, and a comparison or a floor that rounding could tip may go either way.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import product

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.graph.arithmetic import convert
from cinn_ray.graph.bounds import (
    MAX_SUM_ULPS,
    Bounds,
    exactly,
    in_chunks,
    map_ends,
    unknown_where,
    widen,
    with_rounding_error,
)
from cinn_ray.graph.contraction_bounds import contraction_bounds
from cinn_ray.graph.node import Node, topological
from cinn_ray.graph.opaque_bounds import argsort_bounds, scatter_bounds
from cinn_ray.graph.ops import GATHERS, OPS, Kind
from cinn_ray.symbolic.dims import Dim, evaluate_dims

# Corners miss what an op does inside an interval that holds 0: a minimum, or turning false.
_TURNS_AT_ZERO = ("abs", "cosh", "cast")


def evaluate(outputs: Sequence[Node], inputs: Mapping[Node, Array], sizes: Mapping[Dim, int]) -> list[Bounds]:
    """Return the bounds of each output, or raise IndexError where an index is out of bounds."""
    order = topological(outputs)
    uses = Counter(operand for node in order for operand in node.inputs) + Counter(outputs)
    values: dict[Node, Bounds] = {}
    with np.errstate(all="ignore"):
        for node in order:
            if node in inputs:
                values[node] = exactly(inputs[node])  # It is widened only when computed on: a table may be huge.
                continue
            concrete = evaluate_dims([*node.shape, *node.dims], sizes)
            operands = [values[operand] for operand in node.inputs]
            values[node] = _op_bounds(node, operands, tuple(concrete[: node.rank]), tuple(concrete[node.rank :]))
            if node.dtype.is_half and (OPS[node.op].ulps or node.op in ("sum", "prod", "rem")):
                values[node] = _or_stored(values[node], node.dtype)
            for operand in node.inputs:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return [map_ends(lambda end, dtype=node.dtype: widen(convert(end, dtype)), values[node]) for node in outputs]


def _op_bounds(node: Node, operands: list[Bounds], shape: tuple[int, ...], dims: tuple[int, ...]) -> Bounds:
    """Return the bounds of one op's result from those of its operands."""
    spec = OPS[node.op]
    if node.op == "const":
        return exactly(np.broadcast_to(widen(np.array(node.value)), shape))
    if node.op in GATHERS:
        return _gather_bounds(node, operands[0], operands[1], shape)
    if spec.kind is Kind.CONTRACTION:
        return contraction_bounds(node, *operands)
    operands = [map_ends(widen, operand) for operand in operands]
    if node.op == "argsort":
        return argsort_bounds(node, operands[0], shape)
    if node.op == "scatter":
        return scatter_bounds(node, *operands)
    if spec.kind is Kind.ELEMENTWISE:
        return in_chunks(partial(_elementwise_bounds, node), operands)
    if spec.kind is Kind.REDUCTION:
        return _reduction_bounds(node, operands[0])
    low = np.asarray(spec.reference([operand.low for operand in operands], shape, node.attrs, dims))
    if all(operand.low is operand.high for operand in operands):
        return exactly(low)
    return Bounds(low, np.asarray(spec.reference([operand.high for operand in operands], shape, node.attrs, dims)))


def _elementwise_bounds(node: Node, operands: list[Bounds]) -> Bounds:
    """Evaluate an op at each corner of its operands' intervals, and widen the range of the results."""
    spec = OPS[node.op]
    distinct = dict(zip(node.inputs, operands, strict=True))
    ends = {source: bounds.ends for source, bounds in distinct.items()}
    first = node.inputs[0]
    if len(ends[first]) > 1 and (node.op in _TURNS_AT_ZERO or (node.op == "mul" and len(distinct) == 1)):
        low, high = ends[first]
        ends[first] = (low, high, np.where(operands[0].holds_zero, np.zeros_like(low), low))
    corners = []
    for corner in product(*ends.values()):
        chosen = dict(zip(ends, corner, strict=True))
        arguments = [chosen[source] for source in node.inputs]
        value = convert(arguments[0], node.dtype) if node.op == "cast" else spec.reference(*arguments)
        corners.append(widen(np.asarray(value)))
    # fmin skips NaN and maximum keeps it, so corners that disagree about NaN leave the result unknown.
    result = Bounds(reduce(np.fmin, corners), reduce(np.maximum, corners))
    if node.op in ("div", "rem", "mod") and node.dtype.is_float:
        # The sign of a zero can depend on the order of a sum, and with it that of the infinity.
        result = unknown_where(result, operands[1].holds_zero, node.dtype)
    if len(corners) > 1:
        result = _with_jumps(node, operands, result)
        # Both ends may be outside an op's domain while the middle is not, as in asin of -2 to 2.
        spans_zero = reduce(np.logical_or, [x.holds_zero & (x.low != x.high) for x in operands])
        passes_nan_on = reduce(np.logical_or, [x.low != x.low for x in operands]) & (node.op != "pow")
        result = unknown_where(result, spans_zero & (result.low != result.low) & ~passes_nan_on, node.dtype)
        if node.op != "select":
            result = unknown_where(
                result, reduce(np.logical_or, [operand.is_unknown for operand in operands]), node.dtype
            )
    return with_rounding_error(result, spec.ulps, node.dtype) if spec.ulps and node.dtype.is_float else result


def _with_jumps(node: Node, operands: list[Bounds], result: Bounds) -> Bounds:
    """Widen the results of ops that can jump between the corners of their operands."""
    if node.op == "equal":
        left, right = operands
        return Bounds(result.low, result.high | ((left.low <= right.high) & (right.low <= left.high)))
    if node.op == "mul" and node.dtype.is_float:
        left, right = operands
        is_endless = [np.isinf(operand.low) | np.isinf(operand.high) for operand in operands]
        return unknown_where(result, (left.holds_zero & is_endless[1]) | (right.holds_zero & is_endless[0]), node.dtype)
    if node.op == "pow" and node.dtype.is_float:
        base, exponent = operands
        is_one_inside = (base.low < 1) & (base.high > 1) & (exponent.low != exponent.low)  # Even 1 to the NaN is 1.
        # x to the x is least at 1 / e.
        turns = (base.low < 1 / np.e) & (base.high > 1 / np.e) & (node.inputs[0] is node.inputs[1])
        return unknown_where(result, (base.low <= 0) | is_one_inside | turns, node.dtype)
    if node.op == "tan":
        low, high = operands[0].low, operands[0].high
        return unknown_where(result, (np.tan(low) > np.tan(high)) | (high - low > 3), node.dtype)
    if node.op in ("sin", "cos"):
        width = np.nan_to_num(operands[0].high - operands[0].low)
        return Bounds(np.maximum(result.low - width * width, -1), np.minimum(result.high + width * width, 1))
    if node.op in ("rem", "mod") and node.dtype.is_float:
        whole = np.trunc if node.op == "rem" else np.floor
        quotients = [whole(left / right) for left in operands[0].ends for right in operands[1].ends]
        jumps = reduce(np.minimum, quotients) != reduce(np.maximum, quotients)
        if node.op == "mod":
            jumps |= operands[0].holds_zero & (operands[0].low != operands[0].high)
        return unknown_where(result, jumps, node.dtype)
    if node.dtype.is_integer and node.op != "select" and not node.inputs[0].dtype.is_float:
        return unknown_where(result, reduce(np.logical_or, [x.low != x.high for x in operands]), node.dtype)
    return result


def _reduction_bounds(node: Node, operand: Bounds) -> Bounds:
    """Return bounds that hold for a reduction in any order of its terms."""
    function, axes = OPS[node.op].reference, node.attrs
    if node.op.startswith("arg"):
        return _position_bounds(node, operand)
    if node.op == "sum" and node.dtype is DType.F64:
        function = _wide_sum
    is_float_prod = node.op == "prod" and node.dtype.is_float
    result = (
        _prod_bounds(operand, axes) if is_float_prod else map_ends(lambda end: np.asarray(function(end, axes)), operand)
    )
    if operand.low is not operand.high:
        unknown = np.any(operand.is_unknown, axes)
        if node.dtype.is_integer and node.op in ("sum", "prod"):
            unknown = np.any(operand.low != operand.high, axes)
        elif node.op == "sum":
            unknown |= np.any(operand.low == -np.inf, axes) & np.any(operand.high == np.inf, axes)
        elif node.op == "prod":
            unknown |= np.any(operand.holds_zero, axes) & np.any(np.isinf(operand.low) | np.isinf(operand.high), axes)
        result = unknown_where(result, unknown, node.dtype)
    if not node.dtype.is_float or node.op in ("max", "min"):
        return result
    count = int(np.prod([operand.low.shape[axis] for axis in axes]))
    # An infinite end needs no slack, but the other one does.
    magnitude = np.maximum(*(np.where(np.isinf(end), 0, np.abs(end)) for end in (operand.low, operand.high)))
    epsilon = node.dtype.compute.epsilon
    slack = min(count / 2, MAX_SUM_ULPS) * epsilon * magnitude.sum(axes) if node.op == "sum" else 0
    slack = np.where(np.isfinite(slack), slack, 0)
    ulps = 1 + count if is_float_prod else 1
    result = with_rounding_error(Bounds(result.low - slack, result.high + slack), ulps, node.dtype)
    return unknown_where(result, _may_leave_range(node, operand, magnitude), node.dtype)


def _wide_sum(values: Array, axes: tuple[int, ...]) -> Array:
    """Sum in extended precision. numpy adds rows one by one, which in float64 errs by more than a kernel may."""
    return np.asarray(values.sum(axes, dtype=np.longdouble), np.float64)


def _prod_bounds(operand: Bounds, axes: tuple[int, ...]) -> Bounds:
    """Return the least and the greatest product of floats that lie within these bounds."""
    sizes = np.abs(operand.low), np.abs(operand.high)
    least, most = np.where(operand.holds_zero, 0, np.minimum(*sizes)).prod(axes), np.maximum(*sizes).prod(axes)
    may_turn = ((operand.low < 0) & (operand.high > 0)).any(axes)
    is_negative = (operand.low < 0).sum(axes) % 2 == 1
    least = np.where(may_turn, -most, least)
    return Bounds(np.where(is_negative, -most, least), np.where(is_negative, -least, most))


def _may_leave_range(node: Node, operand: Bounds, magnitude: Array) -> Array:
    """Return where some order of the terms overflows, or for a product underflows, on the way."""
    limits, is_finite = np.finfo(node.dtype.compute.numpy), np.isfinite(magnitude)
    if node.op == "sum":
        return np.asarray(magnitude.sum(node.attrs, where=is_finite) > limits.max)
    smallest = np.minimum(np.abs(operand.low), np.abs(operand.high))
    overflows = magnitude.prod(node.attrs, where=is_finite & (magnitude > 1)) > limits.max
    return np.asarray(overflows | (smallest.prod(node.attrs, where=(smallest > 0) & (smallest < 1)) < limits.tiny))


def _position_bounds(node: Node, operand: Bounds) -> Bounds:
    """Return the first and the last position that an argmax or argmin may give."""
    (axis,) = node.attrs
    exact = np.asarray(OPS[node.op].reference(operand.low, node.attrs))
    if operand.low is operand.high:
        return exactly(exact)
    if node.op == "argmax":
        contenders = operand.high >= operand.low.max(axis, keepdims=True)
    else:
        contenders = operand.low <= operand.high.min(axis, keepdims=True)
    contenders |= operand.is_unknown.any(axis, keepdims=True)
    first = np.where(contenders.any(axis), contenders.argmax(axis), 0)
    return Bounds(first, np.asarray(contenders.shape[axis] - 1 - np.flip(contenders, axis).argmax(axis)))


def _gather_bounds(node: Node, data: Bounds, indices: Bounds, shape: tuple[int, ...]) -> Bounds:
    """Gather from both ends of the data. An element whose index is uncertain is unknown."""

    def take(values: Array, positions: Array) -> Array:
        return widen(np.asarray(OPS[node.op].reference([values, positions], shape, node.attrs, ())))

    if indices.low is indices.high:
        return map_ends(lambda end: take(end, indices.low), data)
    is_sure = indices.low == indices.high
    result = map_ends(lambda end: take(end, np.where(is_sure, indices.low, 0)), data)
    places = np.arange(data.low.size).reshape(data.low.shape)
    moved = take(places, np.where(is_sure, indices.low, 0)) != take(places, np.where(is_sure, indices.low, -1))
    return unknown_where(result, moved, node.dtype)


def _or_stored(bounds: Bounds, dtype: DType) -> Bounds:
    """Widen bounds to a half value's rounding. It stays in float32 in a kernel and is rounded between kernels."""
    stored = map_ends(lambda end: widen(convert(end, dtype)), bounds)
    return Bounds(np.minimum(bounds.low, stored.low), np.maximum(bounds.high, stored.high))
