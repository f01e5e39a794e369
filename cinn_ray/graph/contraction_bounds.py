"""The reference evaluator's intervals for matmuls and attention."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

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
from cinn_ray.graph.node import Node
from cinn_ray.graph.ops import ZeroRows

# A weight of attention goes through its own exponential and those that rescale it, and is divided by a sum.
_SOFTMAX_ULPS = 16 + MAX_SUM_ULPS
_MIN_TOTAL = 1e-3  # Below this, the scores are so uncertain that the weights could be anything.
_MAX_WIDENED = 1 << 20  # So many elements of a right operand are held in float64 at a time.


def contraction_bounds(node: Node, left: Bounds, right: Bounds, *quantization: Bounds) -> Bounds:
    """Return the bounds of a contraction from those of its operands."""
    if node.op == "scaled_dot":
        return _scaled_dot_bounds(node, left, right, *quantization)
    if node.dtype.is_integer:
        return _integer_dot_bounds(node, left, right)
    left = map_ends(widen, left)
    if node.op == "softmax_dot":
        return _softmax_dot_bounds(node, left, right)
    return _accumulated(node, _as_operand(left, node.inputs[0].dtype, node.attrs), right, node.attrs)


def weight_rounding(softmax_dot: Node) -> float:
    """Return the relative error with which a `softmax_dot` rounds its weights, as operands of its dot."""
    (_, *fraction_bits), dtype = softmax_dot.attrs, softmax_dot.inputs[1].dtype
    if dtype.is_half:
        return dtype.epsilon / 2
    return 2.0 ** -(fraction_bits[0] + 1) if fraction_bits else 0


def _scaled_dot_bounds(
    node: Node, a: Bounds, codes: Bounds, scales: Bounds, zeros: Bounds, a_scales: Bounds | None = None
) -> Bounds:
    """Return the bounds of a product of dequantized operands, some columns at a time."""
    k, blocks = a.low.shape[1], len(scales.low)
    left = _as_operand(a, node.inputs[0].dtype, ())
    if a_scales:
        left = _scaled(_as_floats(left), map_ends(lambda end: np.repeat(widen(end), k // blocks, 1), a_scales))

    def along_k(of_blocks: Bounds, dtype: DType, start: int, stop: int) -> Bounds:
        """Repeat some columns of the scales or the zero points for each row of their block."""
        own = _as_operand(map_ends(lambda end: end[:, start:stop], of_blocks), dtype, ())
        return map_ends(lambda end: np.repeat(end.astype(np.float64), k // blocks, 0), own)

    def columns(start: int, stop: int) -> Bounds:
        own = map_ends(lambda end: end[:, start:stop], codes)
        if len(own.low) < k:  # Each byte holds two codes of 4 bits.
            is_sure = own.low == own.high
            ends = (np.where(is_sure, own.low, 0), np.where(is_sure, own.high, 255))
            own = Bounds(*(np.stack([end & 15, end >> 4], 1).reshape(k, -1) for end in ends))
        scale = along_k(scales, node.inputs[2].dtype, start, stop)
        zero = along_k(zeros, node.inputs[3].dtype, start, stop)
        steps = with_rounding_error(Bounds(own.low - zero.high, own.high - zero.low), 0.5, DType.F32)
        return _sum_of_products(node, left, _scaled(steps, scale))

    # A kernel may add up a block's terms before it scales them.
    largest = reduce(np.maximum, (np.abs(end).sum(1, keepdims=True) for end in left.ends))
    steps = 255 + reduce(np.maximum, (np.abs(widen(end).astype(np.float64)).max(0) for end in zeros.ends))
    may_overflow = ~(largest * steps <= np.finfo(np.float32).max)
    return unknown_where(_by_columns(columns, codes.low.shape[1], k), may_overflow, node.dtype)


def _as_floats(bounds: Bounds) -> Bounds:
    return map_ends(lambda end: end.astype(np.float64), bounds)


def _scaled(values: Bounds, scales: Bounds) -> Bounds:
    """Return the bounds of an elementwise product in float32."""
    corners = [value * scale for value in values.ends for scale in scales.ends]
    return with_rounding_error(Bounds(reduce(np.minimum, corners), reduce(np.maximum, corners)), 0.5, DType.F32)


def _integer_dot_bounds(node: Node, left: Bounds, right: Bounds) -> Bounds:
    """Return exact sums, or where rounding could have tipped an operand, the range that they may lie in."""
    left = _as_floats(left)  # Sums of bytes are exact in float64, whose matmul is far faster than that of integers.

    def columns(start: int, stop: int) -> Bounds:
        own = _as_floats(map_ends(lambda end: end[..., start:stop], right))
        centre, slack = left.low @ own.low, np.zeros(())
        if left.low is not left.high or own.low is not own.high:
            slack = (left.high - left.low) @ np.maximum(-own.low, own.high) + left.low @ (own.high - own.low)
        low, high = ((centre + sign * slack).astype(np.int64).astype(np.int32) for sign in (-1, 1))
        return unknown_where(Bounds(low, high), (low > high) | (slack >= 2**31), node.dtype)

    width = right.low.shape[-1]
    result = _by_columns(columns, width, right.low.size // max(width, 1))
    return exactly(result.low) if np.array_equal(result.low, result.high) else result


def _by_columns(columns: Callable[[int, int], Bounds], width: int, column_size: int) -> Bounds:
    """Join the bounds of ranges of a product's columns. A weight can be too large to widen at once."""
    step = max(_MAX_WIDENED // max(column_size, 1), 1)
    chunks = [columns(start, start + step) for start in range(0, max(width, 1), step)]
    if len(chunks) == 1:
        return chunks[0]
    return Bounds(np.concatenate([it.low for it in chunks], -1), np.concatenate([it.high for it in chunks], -1))


def _softmax_dot_bounds(node: Node, scores: Bounds, values: Bounds) -> Bounds:
    """Return the bounds of the softmax of the scores times the values.

    A kernel rounds the weights before it knows their total, so each may be off by a rounding of any phase.
    """
    zero_rows, *fraction_bits = node.attrs
    dtype, keys, rounding = node.inputs[1].dtype, scores.low.shape[-1], weight_rounding(node)
    peak = scores.high.max(-1, keepdims=True, initial=-np.inf)
    is_empty = peak == -np.inf
    shift = np.where(is_empty, 0, peak)
    powers = map_ends(lambda end: np.exp(end - shift), scores)
    totals = map_ends(lambda end: end.sum(-1, keepdims=True), powers)

    def weights_of(operands: list[Bounds]) -> Bounds:
        own, power, total, top = operands
        least, most, ulps = power.low, power.high, _SOFTMAX_ULPS + 2 * np.minimum(top.low - own.low, 1000)
        error = (ulps + (keys / 16 if rounding else 0)) * node.dtype.epsilon + rounding
        # float16 keeps few bits of a small weight, and a GPU's exponential flushes a denormal one.
        smallest = 2.0**-25 if dtype is DType.F16 else np.finfo(node.dtype.numpy).tiny
        floor = np.where(own.high - top.low == -np.inf, 0, smallest)
        return Bounds(
            np.nan_to_num(least / (total.high - most + least)) * (1 - error) - floor,
            np.nan_to_num(most / (total.low - least + most)) * (1 + error) + floor,
        )

    of_rows = (map_ends(partial(np.broadcast_to, shape=scores.low.shape), it) for it in (totals, exactly(shift)))
    result = _accumulated(node, in_chunks(weights_of, [scores, powers, *of_rows]), values, fraction_bits)
    is_undefined = ((scores.low != scores.low) | (scores.low == np.inf)).any(-1, keepdims=True)
    gives_zeros = (is_empty & (zero_rows != ZeroRows.NONE)) | (is_undefined & (zero_rows == ZeroRows.UNDEFINED))
    special = np.where(gives_zeros | (keys == 0), 0, np.nan)
    result = map_ends(lambda end: np.where(is_empty | is_undefined, special, end), result)
    is_sure = is_empty | is_undefined | (np.isfinite(peak) & (totals.low > _MIN_TOTAL))
    # The values are added up before they are divided by the total of the weights.
    largest = reduce(np.maximum, (np.abs(widen(end)).sum(-2, keepdims=True) for end in values.ends))
    may_overflow = ~(largest <= np.finfo(node.dtype.numpy).max)
    return unknown_where(result, ~is_sure | scores.is_unknown.any(-1, keepdims=True) | may_overflow, node.dtype)


def _as_operand(bounds: Bounds, dtype: DType, fraction_bits: Sequence[int]) -> Bounds:
    """Return the bounds of what a dot multiplies, once it has rounded an operand to its type or cut its bits."""
    if dtype.is_half:
        return map_ends(lambda end: widen(convert(end, dtype)), bounds)
    bounds = map_ends(widen, bounds)
    if not fraction_bits:
        return bounds

    def cut(end: Array, whole: Callable[[Array], Array]) -> Array:
        step = np.ldexp(1.0, np.maximum(np.frexp(end)[1], -125) - 1 - fraction_bits[0])
        return np.asarray(whole(end / step) * step)

    return Bounds(cut(bounds.low, np.floor), cut(bounds.high, np.ceil))


def _accumulated(node: Node, left: Bounds, right: Bounds, fraction_bits: Sequence[int]) -> Bounds:
    """Return the bounds of left @ right, whose right operand is yet to be rounded as the dot takes it."""

    def columns(start: int, stop: int) -> Bounds:
        own = map_ends(lambda end: end[..., start:stop], right)
        return _sum_of_products(node, left, _as_operand(own, node.inputs[1].dtype, fraction_bits))

    width = right.low.shape[-1]
    return _by_columns(columns, width, right.low.size // max(width, 1))


def _sum_of_products(node: Node, left: Bounds, right: Bounds) -> Bounds:
    """Bound a matmul of intervals. The accumulator's error follows from its own type, not the operands'."""
    sizes = [reduce(np.maximum, map(np.abs, operand.ends)) for operand in (left, right)]
    middles = [
        operand.low if operand.low is operand.high else operand.low / 2 + operand.high / 2 for operand in (left, right)
    ]
    centre, magnitude = middles[0] @ middles[1], sizes[0] @ sizes[1]
    k, limits = left.low.shape[-1], np.finfo(node.dtype.numpy)
    slack = min(k, MAX_SUM_ULPS) * node.dtype.epsilon * magnitude + k * float(limits.smallest_subnormal)
    if node.inputs[1].dtype is DType.BF16:  # Its instructions flush denormal operands, products and sums.
        flushed = [np.where(size < limits.tiny, size, 0) for size in sizes]
        slack = slack + 2 * k * float(limits.tiny)
        if flushed[0].any() or flushed[1].any():
            slack = slack + flushed[0] @ sizes[1] + sizes[0] @ flushed[1]
    if left.low is not left.high:
        slack = slack + (left.high - left.low) / 2 @ sizes[1]
    if right.low is not right.high:
        slack = slack + sizes[0] @ ((right.high - right.low) / 2)
    return in_chunks(partial(_around, node.dtype), [exactly(it) for it in (centre, slack, magnitude)])


def _around(dtype: DType, sums: list[Bounds]) -> Bounds:
    """Return the bounds of sums, given their centres, their slack and the sums of their terms' magnitudes."""
    centre, slack, magnitude = (each.low for each in sums)
    may_overflow = ~np.isfinite(slack) | (magnitude > np.finfo(dtype.numpy).max)
    return unknown_where(with_rounding_error(Bounds(centre - slack, centre + slack), 1, dtype), may_overflow, dtype)
