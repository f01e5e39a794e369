"""The interval that a correct result lies in. Comparing with one needs only numpy."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import prod
from operator import itemgetter

import numpy as np

from cinn_ray.dtypes import Array, DType

# Kernels add at most a few hundred terms in a row before they change to a wider accumulator, and rounding errors
# mostly cancel, so a sum stays within this many epsilons of the sum of its terms' magnitudes.
MAX_SUM_ULPS = 32
_CHUNK = 15_000  # Of float64, this is under the size from which malloc maps fresh pages for each array.


@dataclass(frozen=True)
class Bounds:
    """The lowest and highest right value of each element.

    NaN in both means NaN, and NaN in one alone means that nothing is known.
    """

    low: Array
    high: Array

    @property
    def ends(self) -> tuple[Array, ...]:
        """Both ends, or only one where they are the same array."""
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def is_unknown(self) -> Array:
        return np.asarray((self.low != self.low) != (self.high != self.high))

    @property
    def holds_zero(self) -> Array:
        return np.asarray((self.low <= 0) & (self.high >= 0))

    def admits(self, values: Array) -> Array:
        """Return for each element whether its value is right."""
        values = widen(values)
        inside = (self.low <= values) & (values <= self.high)
        return np.asarray(inside | self.is_unknown | ((self.low != self.low) & (values != values)))


def widen(values: Array) -> Array:
    """Return floats as float64, and other types as they are."""
    return np.asarray(values, np.float64) if DType(values.dtype.name).is_float else np.asarray(values)


def with_rounding_error(bounds: Bounds, ulps: float, dtype: DType) -> Bounds:
    """Allow for an error of `ulps` in the type that the op computes in, with its underflow and overflow."""
    compute = dtype.compute

    def moved(end: Array, direction: int) -> Array:
        if compute is DType.F32 and ulps <= 0.5:
            return end.astype(np.float32).astype(np.float64)  # Correctly rounded ops give exactly this.
        slack = max(ulps, 1) * (compute.epsilon * np.abs(end) + np.finfo(compute.numpy).smallest_subnormal)
        return np.where(np.isfinite(end), end + direction * slack, end).astype(compute.numpy).astype(np.float64)

    if bounds.low is bounds.high and compute is DType.F32 and ulps <= 0.5:
        return exactly(moved(np.asarray(bounds.low), 0))
    return Bounds(moved(np.asarray(bounds.low), -1), moved(np.asarray(bounds.high), 1))


def unknown_where(bounds: Bounds, where: Array, dtype: DType) -> Bounds:
    """Return the bounds, but with nothing known of the elements where `where` holds."""
    low, high = (-np.inf, np.nan) if dtype.is_float else np.array(dtype.limits, dtype.numpy)
    return Bounds(np.where(where, low, bounds.low), np.where(where, high, bounds.high))


def exactly(values: Array) -> Bounds:
    """Return the bounds that admit only these values."""
    return Bounds(values, values)


def map_ends(function: Callable[..., Array], bounds: Bounds) -> Bounds:
    """Apply a monotonic function to both ends, and only once if they are the same array."""
    low = function(bounds.low)
    return exactly(low) if bounds.low is bounds.high else Bounds(low, function(bounds.high))


def in_chunks(function: Callable[[list[Bounds]], Bounds], operands: list[Bounds]) -> Bounds:
    """Apply an elementwise function to operands of one shape, a chunk at a time, so that its temporaries stay in cache.

    Whether its result is exact must not depend on the values.
    """
    shape = operands[0].low.shape
    if prod(shape) <= _CHUNK:
        return function(operands)
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= _CHUNK)
    step, result = _CHUNK // prod(shape[axis + 1 :]), None
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        place: tuple[int | slice, ...] = (*outer, slice(start, start + step))
        chunk = function([map_ends(itemgetter(place), operand) for operand in operands])
        result = result or map_ends(lambda end: np.empty(shape, end.dtype), chunk)
        for whole, part in zip(result.ends, chunk.ends, strict=True):
            whole[place] = part
    assert result
    return result
