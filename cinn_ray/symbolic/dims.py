"""Dims: Python integers, or sympy expressions kept in expanded form. Only a scalar input's symbol can be negative."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from math import prod
from typing import Any, TypeAlias

import sympy

from cinn_ray.formats.buckets import TYPICAL_SIZE
from cinn_ray.formats.formulas import Formula, evaluate

Dim: TypeAlias = Any  # It is an int or a sympy.Expr, but sympy ships no types.
Shape: TypeAlias = tuple[Dim, ...]


class FloorDiv(sympy.Function):  # type: ignore[misc]
    """Division that rounds down, and gives 0 for a divisor of 0."""

    is_integer = True

    @classmethod
    def eval(cls, left: Dim, right: Dim) -> Dim:
        if right == 0:
            return sympy.Integer(0)
        if left.is_Integer and right.is_Integer:
            return left // right
        quotient = exact_quotient(left, right)
        return None if quotient is None else sympy.sympify(quotient)

    def _eval_is_nonnegative(self) -> bool | None:
        return True if all(map(is_nonnegative, self.args)) else None


class Broadcast(sympy.Function):  # type: ignore[misc]
    """The size that several dims broadcast to."""

    is_integer = True
    is_nonnegative = True

    @classmethod
    def eval(cls, *args: Dim) -> Dim:
        flat = {part for arg in args for part in (arg.args if isinstance(arg, cls) else (arg,)) if part != 1}
        if numbers := [part for part in flat if part.is_Integer]:
            return max(numbers)
        if len(flat) <= 1:
            return flat.pop() if flat else sympy.Integer(1)
        ordered = tuple(sorted(flat, key=sympy.default_sort_key))
        return None if ordered == args else cls(*ordered)


class _Extreme(sympy.Function):  # type: ignore[misc]
    """The base of Min and Max. sympy's own take time that grows exponentially with their nesting."""

    is_integer = True
    sign: int

    @classmethod
    def eval(cls, *args: Dim) -> Dim:
        flat = {part for arg in args for part in cls._spread(arg)}
        kept = [
            part
            for part in flat
            if not any(other != part and is_nonnegative(cls.sign * (other - part)) for other in flat)
        ]
        ordered = tuple(sorted(kept, key=sympy.default_sort_key))
        if len(ordered) == 1:
            return ordered[0]
        return None if ordered == args else cls(*ordered)  # To sympy, None means that nothing simplifies.

    @classmethod
    def _spread(cls, arg: Dim) -> list[Dim]:
        """Return Max(a, b) + c as [a + c, b + c], and any other argument alone."""
        offset, rest = arg.as_coeff_Add()
        return [part + offset for part in rest.args] if isinstance(rest, cls) else [arg]


class Max(_Extreme):
    sign = 1

    def _eval_is_nonnegative(self) -> bool | None:
        return any(map(is_nonnegative, self.args)) or None


class Min(_Extreme):
    sign = -1

    def _eval_is_nonnegative(self) -> bool | None:
        return all(map(is_nonnegative, self.args)) or None


def symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def signed_symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True)


def is_static(dim: Dim) -> bool:
    return isinstance(dim, int)


def is_symbol(dim: Dim) -> bool:
    return isinstance(dim, sympy.Symbol)


def free_symbols(dim: Dim) -> set[Dim]:
    return set() if is_static(dim) else set(dim.free_symbols)


@lru_cache(maxsize=1 << 16)
def signed_symbols(dim: Dim) -> frozenset[Dim]:
    """Return those of a dim's symbols that are the values of scalar inputs."""
    if is_symbol(dim):
        return frozenset(() if dim.is_nonnegative else [dim])
    return frozenset().union(*map(signed_symbols, getattr(dim, "args", ())))


@lru_cache(maxsize=1 << 16)
def canonical(dim: Dim) -> Dim:
    """Return the one spelling of a dim, so that `==` decides equality of polynomials."""
    expanded = sympy.expand(dim, deep=False) if isinstance(dim, sympy.Basic) else sympy.Integer(int(dim))
    if expanded.is_Add:
        expanded = sympy.Add(*(sympy.expand(term, deep=False) for term in expanded.args))
    return int(expanded) if expanded.is_Integer else expanded


def total(dims: Iterable[Dim]) -> Dim:
    return canonical(sympy.Add(*dims))


def product(dims: Iterable[Dim]) -> Dim:
    return _product(tuple(dims))


@lru_cache(maxsize=1 << 16)
def _product(dims: Shape) -> Dim:
    return canonical(prod(dims))


def minimum(left: Dim, right: Dim) -> Dim:
    return canonical(Min(canonical(left), canonical(right)))


def maximum(left: Dim, right: Dim) -> Dim:
    return canonical(Max(canonical(left), canonical(right)))


def floor_divide(left: Dim, right: Dim) -> Dim:
    return canonical(FloorDiv(canonical(left), canonical(right)))


def is_negative_flag(dim: Dim) -> Dim:
    """Return a dim that is 1 where this one is negative and 0 elsewhere, for formulas to choose with."""
    return minimum(1, maximum(0, -dim))


def is_zero_flag(dim: Dim) -> Dim:
    return canonical(1 - minimum(1, magnitude(dim)))


def magnitude(dim: Dim) -> Dim:
    """Return a dim's absolute value, in a form that shows it to be at least 0."""
    return maximum(maximum(dim, -dim), 0)


def is_nonnegative(dim: Dim) -> bool:
    """Return true only where the signs of a dim's terms show that it is at least 0."""
    return all(number >= 0 and all(part.is_nonnegative for part in parts) for number, parts in terms(canonical(dim)))


def terms(dim: Dim) -> list[tuple[int, list[Dim]]]:
    """Return a dim as a sum of (coefficient, factors). A factor is a symbol or a function such as Min."""
    result = []
    for term in sympy.Add.make_args(sympy.sympify(dim)):
        coefficient, rest = term.as_coeff_Mul()
        powers = [factor.as_base_exp() for factor in sympy.Mul.make_args(rest) if factor != 1]
        result.append((int(coefficient), [base for base, power in powers for _ in range(power)]))
    return result


def factors(dim: Dim) -> list[Dim]:
    """Return the distinct factors of all of a dim's terms."""
    return [] if is_static(dim) else list(dict.fromkeys(factor for _, found in terms(dim) for factor in found))


@lru_cache(maxsize=1 << 16)
def exact_quotient(whole: Dim, part: Dim) -> Dim | None:
    """Return `whole / part` if that is a polynomial with integer coefficients, or else None."""
    whole, part = canonical(whole), canonical(part)
    if part == 0:
        return None
    if is_static(whole):
        return whole // part if is_static(part) and whole % part == 0 else None
    # This is long division. sympy's own takes time and stack that grow steeply with the number of symbols.
    found = list(dict.fromkeys(factors(whole) + factors(part)))
    numbers = {factor: number for number, factor in enumerate(found)}
    rest, divisor = _monomials(whole, numbers), _monomials(part, numbers)
    leading, quotient = max(divisor), []
    while rest:
        top = max(rest)
        others, scale = Counter(top[1:]), rest[top] / divisor[leading]
        others.subtract(leading[1:])
        if min(others.values(), default=0) < 0 or not scale.is_Integer:
            return None
        quotient.append(sympy.Mul(scale, *(found[number] for number in others.elements())))
        for monomial, coefficient in divisor.items():
            key = _monomial([*others.elements(), *monomial[1:]])
            if left := rest.pop(key, 0) - scale * coefficient:
                rest[key] = left
    return total(quotient)


def whole_factor(whole: Dim, part: Dim) -> int | None:
    """Return `whole / part` if that is a positive constant, or else None."""
    quotient = exact_quotient(whole, part)
    return quotient if isinstance(quotient, int) and quotient > 0 else None


def _monomials(dim: Dim, numbers: Mapping[Dim, int]) -> dict[tuple[int, ...], Dim]:
    """Return the coefficient of each of a dim's monomials. `numbers` gives each factor's number."""
    coefficients = (term.as_coeff_Mul()[0] for term in sympy.Add.make_args(sympy.sympify(dim)))
    keys = (_monomial([numbers[part] for part in parts]) for _, parts in terms(dim))
    return dict(zip(keys, coefficients, strict=True))


def _monomial(numbers: Sequence[int]) -> tuple[int, ...]:
    """Return a monomial's degree and its factors' numbers, which sort in an order that multiplying keeps."""
    return len(numbers), *sorted(numbers, reverse=True)


def substitute(dim: Dim, replacements: Mapping[Dim, Dim]) -> Dim:
    if is_static(dim) or not replacements:
        return dim
    return canonical(dim.xreplace(replacements))


@lru_cache(maxsize=1 << 16)
def typical(dim: Dim) -> int:
    """Return a dim's value when all symbols have a typical size, by which sizes are ranked."""
    return int(substitute(dim, dict.fromkeys(free_symbols(dim), TYPICAL_SIZE)))


class FormulaTable:
    """Collects dims as rows that `formulas.evaluate` computes from the given symbols."""

    def __init__(self, symbols: Sequence[Dim]) -> None:
        self.rows: list[Formula] = [("dim", position, 0) for position in range(len(symbols))]
        self._known: dict[Dim, int] = {name: position for position, name in enumerate(symbols)}

    def row(self, dim: Dim) -> int:
        """Return the number of the row that computes a dim, and add the rows that it needs."""
        dim = canonical(dim)
        if dim not in self._known:
            self._known[dim] = self._append(("int", dim, 0)) if is_static(dim) else self._compound(dim)
        return self._known[dim]

    def _compound(self, dim: Dim) -> int:
        if dim.is_Pow:
            name, operands = "mul", [dim.base] * int(dim.exp)
        else:
            name, operands = type(dim).__name__.lower(), dim.args
        return reduce(lambda left, right: self._append((name, left, right)), [self.row(part) for part in operands])

    def _append(self, row: Formula) -> int:
        self.rows.append(row)
        return len(self.rows) - 1


def from_formulas(formulas: Sequence[Formula], symbols: Sequence[Dim]) -> list[Dim]:
    """Return the dim of each row, which reverses what a FormulaTable does."""
    functions = {each.__name__.lower(): each for each in (sympy.Add, sympy.Mul, Min, Max, FloorDiv, Broadcast)}
    rows: list[Dim] = []
    for name, left, right in formulas:
        if name == "dim":
            rows.append(symbols[left])
        elif name == "int":
            rows.append(canonical(left))
        else:
            rows.append(canonical(functions[name](rows[left], rows[right])))
    return rows


def evaluate_dims(dims: Sequence[Dim], sizes: Mapping[Dim, Any]) -> list[Any]:
    """Return the values of dims at the given sizes of their symbols, which may be arrays."""
    table = FormulaTable(list(sizes))
    rows = [table.row(dim) for dim in dims]
    values = evaluate(table.rows, list(sizes.values()))
    return [values[row] for row in rows]
