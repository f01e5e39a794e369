"""Index arithmetic: polynomials in normal form over loop variables, dims and opaque terms.

A remainder is written x - d * (x // d), so delinearizing an index and linearizing it again cancels by itself.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from math import prod
from typing import TypeAlias

from cinn_ray.dtypes import DType
from cinn_ray.formats.buckets import TYPICAL_SIZE
from cinn_ray.graph.ops import OPS
from cinn_ray.ir.expr import FALSE, TRUE, Expr, apply, const, walk

Index: TypeAlias = Expr | int
Monomial: TypeAlias = tuple[Expr, ...]
Extents: TypeAlias = Mapping[Expr, Expr]  # Each loop variable runs from 0 up to its extent.

ZERO, ONE = const(0), const(1)


def terms(value: Index) -> dict[Monomial, int]:
    """Return the coefficient of each monomial. The constant term's monomial is the empty tuple."""
    if isinstance(value, int) or value.op == "const":
        number = value if isinstance(value, int) else value.attr
        return {(): number} if number else {}
    if value.op != "poly":
        return {(value,): 1}
    return {tuple(value.args[slot] for slot in slots): coefficient for coefficient, slots in value.attr}


def _from_terms(found: Mapping[Monomial, int]) -> Expr:
    """Build the one expression that stands for this polynomial, so that equal polynomials are one object."""
    found = {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
    if set(found) <= {()}:
        return const(found.get((), 0))
    atoms = sorted({atom for monomial in found for atom in monomial}, key=_order)
    if found == {(atoms[0],): 1}:
        return atoms[0]
    rows = sorted((coefficient, tuple(map(atoms.index, monomial))) for monomial, coefficient in found.items())
    return Expr("poly", DType.I64, atoms, tuple(rows))


def _order(atom: Expr) -> int:
    return atom.order


def add(*values: Index) -> Expr:
    total: dict[Monomial, int] = defaultdict(int)
    for value in values:
        for monomial, coefficient in terms(value).items():
            total[monomial] += coefficient
    return _from_terms(total)


def mul(*values: Index) -> Expr:
    total: dict[Monomial, int] = {(): 1}
    for value in values:
        previous, total = total, defaultdict(int)
        for right, right_coefficient in terms(value).items():
            for left, left_coefficient in previous.items():
                total[tuple(sorted(left + right, key=_order))] += left_coefficient * right_coefficient
    return _from_terms(total)


def sub(left: Index, right: Index) -> Expr:
    return add(left, mul(-1, right))


def as_int(value: Expr) -> int | None:
    """Return the value of a constant, and None for any other expression."""
    return int(value.attr) if value.op == "const" else None


def minimum(left: Index, right: Index) -> Expr:
    gap = as_int(sub(right, left))
    return apply("minimum", add(left), add(right)) if gap is None else add(left if gap >= 0 else right)


def maximum(left: Index, right: Index) -> Expr:
    gap = as_int(sub(right, left))
    return apply("maximum", add(left), add(right)) if gap is None else add(right if gap >= 0 else left)


def less(left: Index, right: Index) -> Expr:
    """Return the condition left < right, which is TRUE or FALSE if the two differ by a constant."""
    gap = sub(left, right)
    if gap.op == "const":
        return TRUE if gap.attr < 0 else FALSE
    return Expr("is_negative", DType.BOOL, (gap,))


def floordiv(value: Index, divisor: Index, extents: Extents | None = None) -> Expr:
    """Divide and round down. A divisor of 0 gives an unspecified number and never a fault.

    Given the loops' `extents`, this also drops a remainder that they show to be below the divisor.
    """
    divisor = add(divisor)
    if divisor is ZERO:
        return ZERO
    whole, rest = _divide(add(value), divisor)
    if rest is ZERO or (rest.op == divisor.op == "const") or (extents and is_within(rest, divisor, extents)):
        return whole
    return add(whole, Expr("floordiv", DType.I64, (rest, divisor)))


def ceildiv(value: Index, divisor: Index) -> Expr:
    return floordiv(add(value, divisor, -1), divisor)


def _divide(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Return (q, r) with value = q * divisor + r. Each term that the divisor's leading term divides goes to q."""
    leading, scale = max(terms(divisor).items(), key=lambda term: (len(term[0]), [atom.order for atom in term[0]]))

    def step(monomial: Monomial, coefficient: int) -> Expr | None:
        rest = list(monomial)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        divides = coefficient % scale == 0 or not monomial
        return mul(coefficient // scale, *rest) if divides and coefficient // scale else None

    whole = ZERO
    while part := next(filter(None, (step(*term) for term in terms(value).items())), None):
        whole, value = add(whole, part), sub(value, mul(part, divisor))
    return whole, value


def urem(value: Expr, extent: Index) -> Expr:
    """Return value % extent, for a value that is not negative and a positive extent."""
    return ZERO if add(extent) is ONE else Expr("urem", DType.I64, (value, add(extent)))


def udiv(value: Expr, divisor: Index, extent: Index) -> Expr:
    """Return value // divisor, for operands that are not negative. `extent` bounds the result from above."""
    return value if add(divisor) is ONE else Expr("udiv", DType.I64, (value, add(divisor), add(extent)))


def is_within(value: Expr, limit: Expr, extents: Extents) -> bool:
    """Return whether 0 <= value < limit is certain wherever the loops run."""
    return is_nonnegative(value, extents) and is_nonnegative(sub(limit, add(value, 1)), extents)


def is_nonnegative(value: Expr, extents: Extents) -> bool:
    """Return whether value >= 0 is certain wherever the loops run. Every variable is at least 0."""
    for variable in sorted(value.variables & extents.keys(), key=_order):
        slope = stride(value, variable)
        if slope is None:
            return False
        if not _has_no_negative_term(slope):
            if not _has_no_negative_term(mul(-1, slope)):
                return False
            value = substitute(value, {variable: sub(extents[variable], 1)})
    return _has_no_negative_term(value)


def fold_comparisons(value: Expr, extents: Extents) -> Expr:
    """Replace each comparison of indices that the loops' extents decide with its outcome."""

    def decide(expr: Expr) -> Expr | None:
        if expr.op != "is_negative":
            return None
        if is_nonnegative(expr.args[0], extents):
            return FALSE
        return TRUE if is_nonnegative(sub(-1, expr.args[0]), extents) else None

    return rewrite(value, decide, lambda part: bool(part.variables))


def modulo_terms(value: Expr, modulus: int) -> Expr:
    """Reduce each coefficient by the modulus. ZERO means that the value is always a multiple of it."""
    return _from_terms({monomial: number % modulus for monomial, number in terms(value).items()})


def _has_no_negative_term(value: Expr) -> bool:
    return all(number > 0 and all(atom.op == "var" for atom in atoms) for atoms, number in terms(value).items())


def stride(value: Expr, variable: Expr) -> Expr | None:
    """Return how much the value grows when the variable grows by one, or None if that differs between steps."""
    slope = {}
    for monomial, coefficient in terms(value).items():
        varying = [atom for atom in monomial if variable in atom.variables]
        if varying == [variable]:
            slope[tuple(atom for atom in monomial if atom is not variable)] = coefficient
        elif varying:
            return None
    return _from_terms(slope)


@lru_cache(maxsize=4096)
def typical(value: Expr) -> int:
    """Estimate a value with each unknown at a typical size, so that extents and strides can be ranked."""
    return abs(sum(number * prod(TYPICAL_SIZE for _ in atoms) for atoms, number in terms(value).items()))


def rebuild(expr: Expr, args: list[Expr]) -> Expr:
    """Apply the expression's op to other operands, and bring the result to normal form."""
    if tuple(args) == expr.args:
        return expr
    if expr.op == "poly":
        return reduce(
            add, (mul(coefficient, *(args[slot] for slot in slots)) for coefficient, slots in expr.attr), ZERO
        )
    if expr.op == "is_negative":
        return less(args[0], 0)
    if expr.op in OPS and expr.op != "cast":
        return apply(expr.op, *args)
    return Expr(expr.op, expr.dtype, args, expr.attr, expr.lanes)


def rewrite(expr: Expr, replace: Callable[[Expr], Expr | None], enter: Callable[[Expr], bool]) -> Expr:
    """Replace subexpressions, outermost first, looking only where `enter` holds."""
    done: dict[Expr, Expr] = {}
    for part in walk([expr], lambda part: enter(part) and replace(part) is None):
        replacement = replace(part)
        if replacement is None:
            replacement = rebuild(part, [done[arg] for arg in part.args]) if enter(part) else part
        done[part] = replacement
    return done[expr]


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace variables with expressions, and bring the result to normal form."""
    return rewrite(expr, replacements.get, lambda part: not part.variables.isdisjoint(replacements))
