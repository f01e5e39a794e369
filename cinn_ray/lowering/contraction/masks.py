"""The keys that a mask made from positions hides, so that attention can skip their blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Expr, const, walk
from cinn_ray.ir.index import ONE, ZERO


@dataclass(frozen=True)
class KeyBounds:
    """A query sees no key below any of the starts, nor from any of the stops on. Each is linear in the query."""

    starts: tuple[Expr, ...]
    stops: tuple[Expr, ...]

    def __bool__(self) -> bool:
        return bool(self.starts or self.stops)

    def visible(self, query: Expr, first: Expr, last: Expr, keys: Expr) -> tuple[Expr, Expr]:
        """Return the start and the stop that hold for all queries from `first` to `last`."""

        def extreme(bound: Expr, is_highest: bool) -> Expr:
            rises = (index.as_int(index.stride(bound, query) or ZERO) or 0) > 0
            lowest_at, highest_at = (first, last) if rises else (last, first)
            return index.substitute(bound, {query: highest_at if is_highest else lowest_at})

        stop = reduce(index.minimum, (index.maximum(extreme(it, True), 0) for it in self.stops), keys)
        start = reduce(index.maximum, (extreme(it, False) for it in self.starts), ZERO)
        return (index.minimum(start, stop) if self.starts else ZERO), stop


def find_key_bounds(score: Expr, query: Expr, key: Expr) -> KeyBounds:
    """Find the comparisons of the key with the query of which one outcome alone makes the score -inf."""
    starts, stops = list[Expr](), list[Expr]()
    for test in walk([score]):
        if test.op != "is_negative" or not _is_linear(test.args[0], query, key):
            continue
        rest = index.substitute(test.args[0], {key: ZERO})
        rises = index.stride(test.args[0], key) is ONE
        border = index.mul(rest, -1) if rises else index.add(rest, 1)  # The first key at which the test turns.
        for outcome in (TRUE, FALSE):
            if _assuming(score, {test: outcome}) is const(-math.inf, score.dtype):
                holds_before_border = TRUE if rises else FALSE
                bounds = starts if outcome is holds_before_border else stops
                bounds.append(border)
    return KeyBounds(tuple(starts), tuple(stops))


def _is_linear(gap: Expr, query: Expr, key: Expr) -> bool:
    """Return whether `gap` is plus or minus the key, plus a multiple of the query, plus a function of the dims."""
    key_slope, query_slope = index.stride(gap, key), index.stride(gap, query)
    if key_slope is None or index.as_int(key_slope) not in (1, -1):
        return False
    if query_slope is None or index.as_int(query_slope) is None:
        return False
    others = gap.variables - {query, key}
    # The placeholders for positions, such as the batch's, all have this prefix.
    return not any(it.attr.startswith("at_") for it in others)


def _assuming(root: Expr, known: Mapping[Expr, Expr]) -> Expr:
    """Replace some subexpressions with known values, and fold the constants that follow from that."""
    done = dict(known)
    for expr in walk([root], lambda part: part not in known):
        if expr not in done:
            done[expr] = _folded(index.rebuild(expr, [done[arg] for arg in expr.args]))
    return done[root]


def _folded(expr: Expr) -> Expr:
    """Fold the ops on constants that masks use. `apply` has already folded `select`, `and` and `not`."""
    if expr.op == "or" and expr.dtype is DType.BOOL and TRUE in expr.args:
        return TRUE
    if expr.op == "select" and expr.args[1] is expr.args[2]:  # An outer mask hides what an inner one has hidden.
        return expr.args[1]
    if not expr.args or any(arg.op != "const" for arg in expr.args):
        return expr
    if expr.op == "equal":
        return TRUE if expr.args[0].attr == expr.args[1].attr else FALSE
    is_exact = expr.args[0].dtype is DType.BOOL or (expr.dtype.is_float and math.isinf(expr.args[0].attr))
    return const(expr.args[0].attr, expr.dtype) if expr.op == "cast" and is_exact else expr
