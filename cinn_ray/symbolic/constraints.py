"""What a model demands of its dims, and the simpler dims that follow from it."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import sympy

from cinn_ray.errors import ModelError
from cinn_ray.formats.formulas import relation_holds
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim, Shape

_MAX_PROBED_SYMBOLS = 3
_PHRASES = {
    "equal": "{left} and {right} to be equal",
    "differ": "{left} and {right} to differ",
    "at_most": "{left} to be at most {right}",
    "broadcast": "{left} and {right} to be equal, or one of them to be 1",
}


@dataclass(frozen=True)
class Requirement:
    """A relation that the plan checks before anything runs."""

    relation: str
    left: Dim
    right: Dim
    message: str


class Constraints:
    """A model's dims, which of them are known to be equal, and the requirements that a call must meet."""

    def __init__(self) -> None:
        self.symbols: list[Dim] = []
        self.elements: dict[str, list[Dim]] = {}  # Each scalar input's values are these symbols.
        self.origin = ""  # Messages name this, the model's op that is being read.
        self.replacements: dict[Dim, Dim] = {}  # Each key was unified with its value, which now spells both.
        self.partition_starts: list[int] = []  # So many symbols are known when each partition starts.
        self._kept: set[Dim] = set()  # These are the values of `replacements`, which are often few.
        self._positions: dict[Dim, int] = {}
        self._requirements: dict[tuple[str, Dim, Dim], Requirement] = {}

    @property
    def requirements(self) -> list[Requirement]:
        return list(self._requirements.values())

    def declare(self, name: str, is_signed: bool = False) -> Dim:
        """Return the symbol of this name, which is added to the model's dims if it is new."""
        symbol = dims.signed_symbol(name) if is_signed else dims.symbol(name)
        if symbol not in self._positions:
            self._positions[symbol] = len(self.symbols)
            self.symbols.append(symbol)
        return symbol

    def declare_elements(self, name: str, count: int) -> list[Dim]:
        """Return a symbol for each element of a scalar input: NAME[0] and so on, or just NAME for a lone one."""
        if name not in self.elements:
            taken, symbols = {symbol.name for symbol in self.symbols}, []
            for position in range(count):
                own = name if count == 1 else f"{name}[{position}]"
                while own in taken:
                    own += "[0]"
                symbols.append(self.declare(own, is_signed=True))
            self.elements[name] = symbols
        return self.elements[name]

    def describe_elements(self, name: str) -> Any:
        """Return the field that a plan's input has if it is a scalar one."""
        return {"elements": [symbol.name for symbol in self.elements[name]]} if self.elements.get(name) else {}

    def begin_partition(self) -> None:
        """Note that the symbols which are declared from now on are known only once a partition has run."""
        self.partition_starts.append(len(self.symbols))

    def resolve(self, dim: Dim) -> Dim:
        """Return the simplest dim that is known to equal this one."""
        return dims.substitute(dims.canonical(dim), self.replacements)

    def resolve_shape(self, shape: Shape) -> Shape:
        return tuple(map(self.resolve, shape))

    def require(self, relation: str, left: Dim, right: Dim, reason: str = "") -> None:
        """Have the plan check a relation, unless it plainly holds. Raise ModelError for numbers that break it."""
        left, right = self.resolve(left), self.resolve(right)
        if (left == right and relation != "differ") or (relation == "at_most" and dims.is_nonnegative(right - left)):
            return
        need = "needs " + _PHRASES[relation].format(left=_describe(left), right=_describe(right))
        if reason:
            need += f" ({reason})"
        if not (dims.is_static(left) and dims.is_static(right)):
            requirement = Requirement(relation, left, right, f"{self.origin} {need}")
            self._requirements.setdefault((relation, left, right), requirement)
        elif not relation_holds(relation, left, right):
            raise ModelError(f"its shapes do not fit: it {need}")

    def unify(self, left: Dim, right: Dim) -> Dim:
        """Require two dims to be equal, and from now on spell both as one."""
        self.require("equal", left, right)
        kept, dropped = sorted((self.resolve(left), self.resolve(right)), key=self._complexity)
        if dims.is_symbol(kept) and not dims.is_symbol(dropped) and kept not in dims.free_symbols(dropped):
            kept, dropped = dropped, kept  # Eliminating a symbol keeps the most structure: total = past + new.
        if self.partition_starts and self._partitions_before(kept) > self._partitions_before(dropped):
            kept, dropped = dropped, kept  # What runs before a partition cannot be sized by what comes out of it.
        if kept != dropped and (dims.is_static(kept) or not kept.has(dropped)):
            self._respell(dropped, kept)
            self.replacements[dropped] = kept
        return kept

    def broadcast(self, left: Dim, right: Dim) -> Dim:
        """Return the size that two dims broadcast to, and require that they do."""
        left, right = self.resolve(left), self.resolve(right)
        if left == right or 1 in (left, right):
            return right if left == 1 else left
        if (dims.is_static(left) and dims.is_static(right)) or not _can_stretch(left, right):
            return self.unify(left, right)
        self.require("broadcast", left, right)
        return dims.canonical(dims.Broadcast(left, right))

    def _respell(self, dropped: Dim, kept: Dim) -> None:
        """Replace a dropped dim inside the earlier replacements too."""
        if any(other.has(dropped) for other in self._kept if not dims.is_static(other)):
            self.replacements = {old: dims.substitute(new, {dropped: kept}) for old, new in self.replacements.items()}
            self._kept = set(self.replacements.values())
        self._kept.add(kept)

    def _partitions_before(self, dim: Dim) -> int:
        """Return how many partitions must have started before a dim is known."""
        return bisect_right(
            self.partition_starts, max(map(self._positions.__getitem__, dims.free_symbols(dim)), default=-1)
        )

    def _complexity(self, dim: Dim) -> tuple[int, list[int]]:
        """Return a sort key that puts numbers first, then short formulas, then those of earlier symbols."""
        if dims.is_static(dim):
            return -1, []
        return sum(1 for _ in sympy.preorder_traversal(dim)), sorted(map(self._positions.__getitem__, dim.free_symbols))


def _describe(dim: Dim) -> str:
    """Return a dim for a message. The formula that clamps a scalar input's value would tell a user nothing."""
    values = dims.signed_symbols(dim)
    if not values or all(map(dims.is_symbol, dims.factors(dim))):
        return str(dim)
    return f"a size that follows from {', '.join(sorted(map(str, values)))}"


def _can_stretch(left: Dim, right: Dim) -> bool:
    """Return whether one side can be 1 while the other is not.

    Dims are piecewise linear, so this happens at small sizes or beside one of their constants if it happens at
    all. Were a case missed, the plan's equality check would refuse that input; no value could come out wrong.
    """
    symbols = sorted(dims.free_symbols(left) | dims.free_symbols(right), key=str)
    if len(symbols) > _MAX_PROBED_SYMBOLS or dims.signed_symbols(left) or dims.signed_symbols(right):
        return True
    constants = {abs(int(number)) for side in (left, right) for number in sympy.sympify(side).atoms(sympy.Integer)}
    probes = {*range(65 if len(symbols) == 1 else 9), *(max(0, c + step) for c in constants for step in range(-2, 3))}
    grid = np.array(list(product(probes, repeat=len(symbols))), dtype=object).T
    left_sizes, right_sizes = dims.evaluate_dims([left, right], dict(zip(symbols, grid, strict=True)))
    return bool(np.any((left_sizes == 1) != (right_sizes == 1)))
