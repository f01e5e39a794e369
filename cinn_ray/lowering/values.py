"""The expression for one element of a tensor, with every trivial op that leads to it inlined."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from cinn_ray.dtypes import DType
from cinn_ray.graph.node import Node, postorder
from cinn_ray.graph.op_spec import Read
from cinn_ray.graph.ops import OPS, Kind
from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Buffer, Expr, apply, cast, const, load, var, walk
from cinn_ray.ir.index import ONE, ZERO, Extents
from cinn_ray.symbolic import dims

Position: TypeAlias = tuple[Expr, ...]
# An element comes with the condition under which it exists: a concat evaluates all its inputs but may read only one.
Element: TypeAlias = tuple[Node, Position, Expr]

_MAX_INDEX_CONSTANT = 2**31


def to_index(dim: dims.Dim) -> Expr:
    """Return a dim of a group as an index expression."""
    return index.add(*(index.mul(number, *(var(part.name) for part in parts)) for number, parts in dims.terms(dim)))


def flat_offset(position: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """Return the offset of a position in a dense, row-major tensor."""
    offset = ZERO
    for coordinate, extent in zip(position, extents, strict=True):
        offset = index.add(index.mul(offset, extent), coordinate)
    return offset


def extents_of(node: Node) -> list[Expr]:
    return [to_index(dim) for dim in node.shape]


def reshaped(position: Position, new: Sequence[Expr], old: Sequence[Expr], extents: Extents) -> Position:
    """Convert a position in the new shape to that of the same element in the old.

    Runs of axes with equal products convert one by one, which keeps divisions to the axes that need them.
    """
    if min(len(new), len(old)) > 1 and new[-1] is old[-1]:  # The axes before it may be equal without showing it.
        return (*reshaped(position[:-1], new[:-1], old[:-1], extents), ZERO if old[-1] is ONE else position[-1])
    new_prefixes = {index.mul(*new[:end]): end for end in range(len(new) + 1)}
    coordinates: list[Expr] = []
    old_start = new_start = 0
    for old_end in range(1, len(old) + 1):
        new_end = len(new) if old_end == len(old) else new_prefixes.get(index.mul(*old[:old_end]), -1)
        if new_end < new_start:
            continue
        rest = flat_offset(position[new_start:new_end], new[new_start:new_end])
        for axis in range(old_start, old_end):
            below = index.mul(*old[axis + 1 : old_end])
            coordinates.append(ZERO if old[axis] is ONE else index.floordiv(rest, below, extents))
            rest = index.sub(rest, index.mul(coordinates[-1], below))
        old_start, new_start = old_end, new_end
    return tuple(coordinates)


class _Moved(NamedTuple):
    """What a movement op's index map gave for one element."""

    reads: list[Read]
    checks: list[Expr]  # These are the indices that came from tensors and may be out of bounds.


class Inliner:
    """Builds the expressions for elements, in their compute types. Nodes in `stored` are read from memory."""

    def __init__(self, stored: Mapping[Node, Buffer], extents: Extents) -> None:
        self._stored = stored
        self._extents = extents
        self._values: dict[Element, Expr] = {}
        self._operands: dict[Element, list[Element]] = {}
        self._moved: dict[Element, _Moved] = {}

    def value(self, node: Node, position: Position, guard: Expr = TRUE) -> Expr:
        """Return the expression for one element. It reads memory only where `guard` holds."""
        root = (node, position, guard)
        for element in postorder([root], self._pending_operands):
            if element not in self._values:
                operands = [self._values[operand] for operand in self._operands[element]]
                self._values[element] = self._compute(*element, operands)
        return self._values[root]

    def _pending_operands(self, element: Element) -> list[Element]:
        """Return the elements that this one is computed from, or none if it has its expression already."""
        if element not in self._operands:
            self._operands[element] = self._find_operands(*element)
        return [] if element in self._values else self._operands[element]

    def _find_operands(self, node: Node, position: Position, guard: Expr) -> list[Element]:
        """Return the elements that an element is computed from, running the index map of a movement op."""
        spec = OPS[node.op]
        if node in self._stored or not node.inputs:
            return []
        if spec.kind is Kind.ELEMENTWISE:
            return [(operand, position, guard) for operand in node.inputs]
        assert spec.movement, f"{node.op} has no index map, so it must be stored"
        arithmetic = _IndexArithmetic(self, self._extents, guard)
        reads = spec.movement.index_map(node, position, arithmetic)
        self._moved[node, position, guard] = _Moved(reads, arithmetic.checks)
        return _guarded(reads, arithmetic.exists)

    def _compute(self, node: Node, position: Position, guard: Expr, operands: list[Expr]) -> Expr:
        """Return an element's expression, given those of its operands."""
        if node in self._stored:
            return cast(load(self._stored[node], flat_offset(position, extents_of(node)), guard), node.dtype.compute)
        if moved := self._moved.get((node, position, guard)):
            return _after_checks(_choose(operands, moved.reads), moved.checks)
        if node.op == "const":
            return const(node.value, node.dtype.compute)
        if node.op in ("dim", "iota"):
            return to_index(node.dims[0]) if node.op == "dim" else position[0]
        if node.op == "cast":
            return cast(cast(operands[0], node.dtype), node.dtype.compute)
        if node.op in _INDEX_ARITHMETIC and all(map(_is_index, operands)):
            return _INDEX_ARITHMETIC[node.op](*operands)  # Masks built from positions can then split their loops.
        return apply(node.op, *operands)


class _IndexArithmetic:
    """The loop IR's version of the operations that index maps are written in, for one element."""

    of = staticmethod(to_index)
    add = staticmethod(index.add)
    sub = staticmethod(index.sub)
    mul = staticmethod(index.mul)
    minimum = staticmethod(index.minimum)
    less = staticmethod(index.less)

    def __init__(self, inliner: Inliner, extents: Extents, guard: Expr) -> None:
        self._inliner, self._extents, self._guard = inliner, extents, guard
        self.checks: list[Expr] = []
        self.exists = guard  # The element that the map points to may be read where this holds.

    def floordiv(self, value: index.Index, divisor: index.Index) -> Expr:
        return index.floordiv(value, divisor, self._extents)

    def reshaped(self, position: Position, new: dims.Shape, old: dims.Shape) -> Position:
        return reshaped(position, list(map(to_index, new)), list(map(to_index, old)), self._extents)

    def lookup(self, indices: Node, position: Position, size: dims.Dim) -> Expr:
        value, extent = cast(self._inliner.value(indices, position, self._guard), DType.I64), to_index(size)
        if index.is_within(value, extent, self._extents):
            return value
        self.checks.append(Expr("checked_index", DType.I64, (value, extent, self._guard)))
        self.exists = apply("and", self.exists, index.less(0, extent))  # A bad index becomes 0, which may not exist.
        return self.checks[-1]


_INDEX_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": index.add,
    "sub": index.sub,
    "less": index.less,
    "less_equal": lambda left, right: index.less(left, index.add(right, 1)),
}


def _is_index(value: Expr) -> bool:
    """Return whether a value is made of positions, dims and small numbers, and so is far from overflowing."""
    return value.dtype is DType.I64 and all(
        abs(number) < _MAX_INDEX_CONSTANT and all(atom.op == "var" for atom in atoms)
        for atoms, number in index.terms(value).items()
    )


def _after_checks(value: Expr, checks: Sequence[Expr]) -> Expr:
    """Make a value depend on each check of an index.

    A bad index is an error even where all of them give one value, as along an axis that is broadcast.
    """
    if not checks:
        return value
    made = set(walk([value], lambda part: part.op != "select"))
    for check in checks:
        if check not in made:
            value = apply("select", apply("equal", check, ZERO), value, value)
    return value


def _guarded(reads: Sequence[Read], guard: Expr) -> list[Element]:
    """Return the element of each read, guarded so that it is loaded only where that read is taken."""
    if len(reads) == 1:
        return [(reads[0].operand, reads[0].position, guard)]
    conditions = [FALSE, *(read.condition for read in reads[:-1]), TRUE]
    return [
        (read.operand, read.position, apply("and", guard, apply("and", apply("not", earlier), own)))
        for read, (earlier, own) in zip(reads, pairwise(conditions), strict=True)
    ]


def _choose(values: Sequence[Expr], reads: Sequence[Read]) -> Expr:
    """Select the value of the read that is taken, by a binary search on the conditions."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    first, second = _choose(values[:half], reads[:half]), _choose(values[half:], reads[half:])
    return apply("select", reads[half - 1].condition, first, second)
