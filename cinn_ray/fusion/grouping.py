"""Cutting a graph into fusion groups.

Ops are visited from the outputs back. Each starts as a group and merges into the groups that read it where the
rules allow and no cycle arises: trivial ops sink into their consumers, reductions grow into trees and take the
broadcasts that follow them. Views and cheap ops are copied into every reader. Last, siblings merge.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Literal

from cinn_ray.fusion.contractions import find_contraction_groups
from cinn_ray.fusion.repeats import pattern_of
from cinn_ray.fusion.rules import Refusal, find_refusal, window_reductions
from cinn_ray.graph.node import Node, constants_among, postorder, stored_as, topological
from cinn_ray.graph.ops import OPS, VIEWS, Kind
from cinn_ray.symbolic import dims

_MAX_COPIES = 4


@dataclass(frozen=True)
class Border:
    """A merge that was refused. The group reads or writes the value, or shares it as an input with the other."""

    side: Literal["reads", "writes", "shares"]
    value: Node
    across: Node  # This is an output of the other group.
    refusal: Refusal


@dataclass(frozen=True)
class Group:
    """The ops of one kernel in topological order, and those of them that are stored."""

    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]
    borders: tuple[Border, ...]


def find_groups(outputs: Sequence[Node]) -> list[Group]:
    """Cut the graph under the outputs into groups, in an order in which they can run."""
    return _Fuser(outputs).run()


@dataclass(eq=False)
class _Unit:
    """A group while it is still growing."""

    number: int
    last: int  # This is the position of the last node that it owns.
    nodes: set[Node]
    owned: set[Node]  # Unlike its copies of other nodes, these are what other units read.
    closed: Refusal | None  # If nothing may merge into it, this says why.
    exposed: set[Node]  # It owns these, and they may still be needed outside.
    readers: set["_Unit"]
    producers: set["_Unit"] = field(default_factory=set)
    downstream: int = 0  # This has a bit for the number of each unit that waits for this one.

    @property
    def is_fusible(self) -> bool:
        return self.closed is None


class _Fuser:
    """The state of one run of `find_groups`."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._order = topological(outputs)
        self._position = {node: position for position, node in enumerate(self._order)}
        self._results = {stored_as(node) for node in outputs}
        self._contractions = find_contraction_groups(self._order, self._results)
        self._units: dict[_Unit, None] = {}
        self._numbers = count()
        self._merged_into: dict[_Unit, _Unit] = {}
        self._users: dict[Node, list[_Unit]] = defaultdict(list)
        self._refused: list[tuple[Node, _Unit, _Unit, Refusal]] = []
        self._verdicts: dict[Hashable, Refusal | None] = {}
        self._after_reduction: set[Node] = set()
        self._constants = constants_among(self._order)
        self._window_reductions = window_reductions(self._order)
        for node in self._order:
            kind = OPS[node.op].kind
            inherits = kind < Kind.REDUCTION and not self._after_reduction.isdisjoint(node.inputs)
            if kind is Kind.REDUCTION or inherits:
                self._after_reduction.add(node)

    def run(self) -> list[Group]:
        for node in reversed(self._order):
            if OPS[node.op].kind is not Kind.SOURCE and (self._users[node] or node in self._results):
                self._place(node)
        self._merge_siblings()
        return self._in_running_order()

    def _place(self, node: Node) -> None:
        """Copy a node into its readers, or start a unit for it and merge that with as many of them as possible."""
        if nodes := self._contractions.get(node):
            self._place_closed(node, nodes)
            return
        if node.op in VIEWS or not node.inputs or self._is_cheap_to_repeat(node):
            self._copy_into_readers(node)
            if not self._users[node] and node not in self._results:
                return
        unit = self._new_unit(node, None)
        self._use(node.inputs, unit)
        waiting = self._readers(node)
        while waiting:  # A reader that joins may have been the step between the unit and one that was refused.
            for reader in waiting:
                unit = self._try_merge(unit, self._current(reader), node)
            refused = [reader for reader in waiting if self._current(reader) is not unit]
            waiting = refused if len(refused) < len(waiting) else []

    def _place_closed(self, output: Node, nodes: set[Node]) -> None:
        """Make the group of a contraction or of an opaque op a unit that nothing else merges with."""
        if output.op == "append":
            refusal = Refusal.CACHE
        elif OPS[output.op].kind is Kind.OPAQUE:
            refusal = Refusal.OPAQUE
        else:
            refusal = Refusal.PRODUCT
        unit = self._new_unit(output, refusal)
        unit.nodes.update(nodes)
        self._use((operand for each in self._sorted(nodes) for operand in each.inputs if operand not in nodes), unit)
        self._refused += ((output, unit, reader, refusal) for reader in self._readers(output))

    def _is_cheap_to_repeat(self, node: Node) -> bool:
        """Return whether an op is better copied into each reader than stored.

        Readers of a copy load its one operand in place of its result, and a whole pass over memory is saved.
        """
        operands = [operand for operand in node.inputs if operand.op != "const"]
        readers = self._readers(node)
        users = (user for reader in readers for user in reader.nodes if node in user.inputs)
        return (
            OPS[node.op].kind is Kind.ELEMENTWISE
            and OPS[node.op].cost <= 1
            and len(operands) == 1
            and operands[0].dtype.size <= node.dtype.size
            and node not in self._results
            and 2 <= len(readers) <= _MAX_COPIES
            and all(reader.is_fusible for reader in readers)
            and not any(OPS[user.op].kind is Kind.BROADCAST for user in users)
        )

    def _copy_into_readers(self, node: Node) -> None:
        """Copy a node into each reader that the rules allow. The others stay its users."""
        kept = []
        for reader in self._readers(node):
            # A reshape has no memory of its own to read, so it always goes into its reader.
            free = not node.inputs or node.op == "reshape"
            if reader.is_fusible and (free or not self._broken_rule(reader.nodes | {node}, [reader])):
                reader.nodes.add(node)
                self._use(node.inputs, reader)
            else:
                kept.append(reader)
        self._users[node] = kept

    def _merge_siblings(self) -> None:
        """Merge the units that walk the same tensor, so that they read it once."""
        for node in self._order:
            size = dims.product(node.shape)
            walkers = [
                unit
                for unit in self._readers(node)
                if unit.is_fusible and node not in unit.nodes and self._largest_size(unit) == size
            ]
            for unit in walkers[1:]:
                self._try_merge(self._current(walkers[0]), self._current(unit), node)

    def _try_merge(self, first: _Unit, second: _Unit, link: Node) -> _Unit:
        """Merge two units if allowed, and return the one that now holds `first`.

        `second` reads `link`, which `first` makes or also reads.
        """
        if first is second:
            return first
        if refusal := self._refusal(first, second):
            self._refused.append((link, first, second, refusal))
            return first
        second.exposed = set(self._outputs([first, second]))
        second.nodes |= first.nodes
        second.owned |= first.owned
        second.producers |= first.producers
        second.readers = set(self._other_readers(first, second))
        second.last = max(first.last, second.last)
        second.downstream = (first.downstream | second.downstream) & ~(1 << first.number | 1 << second.number)
        first.downstream = 0  # Or the memory would grow with the square of a chain's length.
        self._merged_into[first] = second
        del self._units[first]
        self._update_downstream(second)
        return second

    def _update_downstream(self, merged: _Unit) -> None:
        """Record that all which came before either half of a merged unit now precede all that followed either."""
        following, stack = merged.downstream | 1 << merged.number, list(merged.producers)
        while stack:
            unit = self._current(stack.pop())
            if unit is not merged and following & ~unit.downstream:
                unit.downstream |= following
                stack.extend(unit.producers)

    def _other_readers(self, first: _Unit, second: _Unit) -> Iterator[_Unit]:
        """Yield the units that read either of these two, other than themselves."""
        readers = map(self._current, chain(first.readers, second.readers))
        return (reader for reader in readers if reader is not first and reader is not second)

    def _refusal(self, first: _Unit, second: _Unit) -> Refusal | None:
        """Return why two units cannot merge, or None if they can."""
        if second.closed:
            return second.closed
        if self._is_worth_running_at_load(first, second) or self._is_worth_running_at_load(second, first):
            return Refusal.AT_LOAD
        reductions = {node for node in first.owned | second.owned if OPS[node.op].kind is Kind.REDUCTION}
        if len(reductions) > 1 and not reductions.isdisjoint(self._window_reductions):
            return Refusal.WINDOW
        either = 1 << first.number | 1 << second.number
        if any(other.downstream & either for other in self._other_readers(first, second)):
            return Refusal.CYCLE
        return self._broken_rule(first.nodes | second.nodes, [first, second])

    def _is_worth_running_at_load(self, unit: _Unit, other: _Unit) -> bool:
        """Return whether a unit reduces only constants, and would do so in every call if it joined the other."""
        return (
            self._constants.issuperset(unit.owned)
            and not self._constants.issuperset(other.owned)
            and any(OPS[node.op].kind is Kind.REDUCTION for node in unit.owned)
        )

    def _broken_rule(self, nodes: set[Node], units: Sequence[_Unit]) -> Refusal | None:
        """Return the rule that these nodes would break as one kernel, if any. Each pattern is judged once."""
        ordered, outputs = self._sorted(nodes), self._outputs(units)
        key = pattern_of(ordered, outputs)[0], tuple(node in self._after_reduction for node in ordered)
        if key not in self._verdicts:
            self._verdicts[key] = find_refusal(ordered, outputs, self._after_reduction)
        return self._verdicts[key]

    def _outputs(self, units: Sequence[_Unit]) -> list[Node]:
        """Return the nodes that these units must store if they are one."""
        return self._sorted(
            node
            for unit in units
            for node in unit.exposed
            if node in self._results or any(reader not in units for reader in self._readers(node))
        )

    def _new_unit(self, node: Node, closed: Refusal | None) -> _Unit:
        unit = _Unit(
            number=next(self._numbers),
            last=self._position[node],
            nodes={node},
            owned={node},
            closed=closed,
            exposed={node},
            readers=set(self._readers(node)),
        )
        for reader in unit.readers:
            unit.downstream |= 1 << reader.number | reader.downstream
            reader.producers.add(unit)
        self._units[unit] = None
        return unit

    def _use(self, operands: Iterable[Node], unit: _Unit) -> None:
        """Record that a unit reads these nodes from outside itself."""
        for operand in operands:
            self._users[operand].append(unit)

    def _readers(self, node: Node) -> list[_Unit]:
        """Return the units that read a node, earliest first."""
        return list(dict.fromkeys(self._current(unit) for unit in reversed(self._users[node])))

    def _current(self, unit: _Unit) -> _Unit:
        """Return the unit that this one has been merged into by now."""
        while unit in self._merged_into:
            unit = self._merged_into[unit]
        return unit

    def _largest_size(self, unit: _Unit) -> dims.Dim:
        """Return the number of elements of the largest tensor that a unit loops over."""
        walked = (node.inputs[0] if OPS[node.op].kind is Kind.REDUCTION else node for node in self._sorted(unit.nodes))
        return max((dims.product(node.shape) for node in walked), key=dims.typical)

    def _sorted(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def _in_running_order(self) -> list[Group]:
        """Return the finished groups, each after those that it reads."""
        units = sorted(self._units, key=lambda unit: unit.last)
        producers: dict[_Unit, list[_Unit]] = {unit: [] for unit in units}
        for unit in units:
            for reader in {self._current(reader) for reader in unit.readers} - {unit}:
                producers[reader].append(unit)
        outputs = {unit: tuple(self._outputs([unit])) for unit in postorder(units, producers.__getitem__)}
        borders = self._borders(outputs)
        return [Group(tuple(self._sorted(unit.nodes)), outputs[unit], tuple(borders[unit])) for unit in outputs]

    def _borders(self, outputs: Mapping[_Unit, Sequence[Node]]) -> dict[_Unit, list[Border]]:
        """Return the last refusal at each value between units that stayed apart."""
        last = {(link, self._current(a), self._current(b)): refusal for link, a, b, refusal in self._refused}
        chained = {frozenset((first, second)) for link, first, second in last if link in first.owned}
        borders: dict[_Unit, list[Border]] = defaultdict(list)
        for (link, first, second), refusal in sorted(last.items(), key=lambda item: self._position[item[0][0]]):
            is_made = link in first.owned
            if first is not second and (is_made or frozenset((first, second)) not in chained):
                borders[first].append(Border("writes" if is_made else "shares", link, outputs[second][0], refusal))
                borders[second].append(Border("reads" if is_made else "shares", link, outputs[first][0], refusal))
        return borders
