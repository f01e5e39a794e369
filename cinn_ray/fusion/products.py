"""The ops that go into one kernel with a matrix product.

Such a group has one output. Its spine runs from the product to that output, through elementwise ops and reshapes. It
may pass through reductions of the product's rows and into a second product, as attention does. Operands bring along
the views and cheap ops that they are read through.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from heapq import heappop, heappush

from cinn_ray.fusion.rules import MOST_OPS
from cinn_ray.graph.node import Node, postorder
from cinn_ray.graph.ops import COSTLY, OPS, VIEWS, Kind
from cinn_ray.graph.panels import is_own_product
from cinn_ray.symbolic import dims

_LONGEST_SPINE = MOST_OPS // 4
_MOST_SPREAD_OPS = 12
_WIDEST_HEAD = 512  # A task of two products holds both right operands whole.


def find_product_groups(order: Sequence[Node], results: Set[Node]) -> dict[Node, set[Node]]:
    """The nodes of each group, by its output. `order` is topological."""
    return dict(_Finder(order, results).groups())


class _Finder:
    def __init__(self, order: Sequence[Node], results: Set[Node]) -> None:
        self._order, self._results = order, results
        self._position = {node: position for position, node in enumerate(order)}
        self._taken: set[Node] = set()
        self._users: dict[Node, set[Node]] = defaultdict(set)
        self._spread: dict[Node, int] = {}  # Ops that make a large tensor cheaply from small ones, and how many.
        for node in order:
            for operand in node.inputs:
                self._users[operand].add(node)
            spec = OPS[node.op]
            if node.op == "broadcast" or spec.kind is Kind.GENERATOR:
                self._spread[node] = 1
            elif node.op in VIEWS or (spec.kind is Kind.ELEMENTWISE and spec.cost < COSTLY):
                count = 1 + sum(self._spread.get(operand, _MOST_SPREAD_OPS) for operand in node.inputs)
                if count <= _MOST_SPREAD_OPS:
                    self._spread[node] = count

    def groups(self) -> Iterator[tuple[Node, set[Node]]]:
        spines = []
        for first in self._order:
            if first not in self._taken and is_own_product(first):
                spine = self._through_second_product(first) or [first]
                spines.append(spine + self._epilogue(spine[-1]))
                self._taken.update(spines[-1])
        for spine in spines:  # Only now, or one might copy a view that ends a later spine.
            nodes = set(spine)
            for node in spine:
                for operand in set(node.inputs).difference(spine):
                    nodes.update(self._operand(operand) if node.op == "matmul" else self._side(operand))
            yield spine[-1], nodes

    def _grow(self, start: Node, accepts: Callable[[Node, Set[Node]], bool]) -> Iterator[list[Node]]:
        """Longer and longer runs of what follows a node. Nothing outside one reads any but its last node."""
        run: list[Node] = []
        inside, unread = {start}, {start: len(self._users[start])}
        waiting = sorted(self._position[user] for user in self._users[start])
        last = start
        while waiting and last not in self._results and len(run) < _LONGEST_SPINE:
            node = self._order[heappop(waiting)]
            if node in inside:
                continue
            if node in self._taken or not accepts(node, inside):
                return
            for operand in inside.intersection(node.inputs):
                unread[operand] -= 1
            run.append(last := node)
            inside.add(node)
            if not any(unread.values()):
                yield list(run)
            unread[node] = len(self._users[node])
            for user in self._users[node]:
                heappush(waiting, self._position[user])

    def _epilogue(self, product: Node) -> list[Node]:
        def accepts(node: Node, _: Set[Node]) -> bool:
            return node.op == "reshape" or OPS[node.op].kind is Kind.ELEMENTWISE or moves_rows(node)

        def moves_rows(node: Node) -> bool:
            return node.op == "transpose" and node.attrs[-1] == node.rank - 1 and node.shape[-1] == product.shape[-1]

        best: list[Node] = []
        for run in self._grow(product, accepts):
            if any(node.op == "transpose" for node in run[:-1]):
                break
            if run[-1].op != "reshape":  # That has no memory of its own.
                best = run
        return best

    def _through_second_product(self, first: Node) -> list[Node]:
        *_, width = first.shape
        narrow: set[Node] = set()  # Those with one value for each row.

        def accepts(node: Node, inside: Set[Node]) -> bool:
            kind, source = OPS[node.op].kind, node.inputs[0]
            is_narrow = not narrow.isdisjoint(node.inputs)
            if node.op == "matmul":
                fits = source.shape == first.shape and node.shape[:-1] == first.shape[:-1] and not is_narrow
                return fits and node.inputs[1] not in inside and is_own_product(node) and _is_head(node, node.shape[-1])
            if node.op == "broadcast":
                rows = source.shape[:-1] if source.rank == node.rank and source.shape[-1:] == (1,) else source.shape
                return is_narrow and node.shape == (*rows, width) and node.attrs == tuple(range(source.rank))
            if kind is Kind.REDUCTION:
                narrow.add(node)
                is_plain = node.op in ("sum", "max", "min") and node.attrs == (source.rank - 1,)
                return is_plain and not is_narrow and source.shape[-1] == width
            if is_narrow:
                narrow.add(node)
            return node.op == "reshape" or kind is Kind.ELEMENTWISE

        if width != 1 and _is_head(first, first.inputs[0].shape[-1]):
            for run in self._grow(first, accepts):
                if any(node.op == "matmul" for node in run[:-1]):
                    break
                if run[-1].op == "matmul" and narrow:
                    return [first, *run]
        return []

    def _operand(self, node: Node) -> Iterator[Node]:
        """What is done while an operand is read or packed."""
        while True:
            variables = [operand for operand in node.inputs if operand.op != "const"]
            is_cheap = OPS[node.op].kind is Kind.ELEMENTWISE and OPS[node.op].cost <= COSTLY and len(variables) == 1
            is_private = len(self._users[node]) == 1 and node not in self._results
            if node in self._taken or not (node.op in VIEWS or (is_cheap and is_private)):
                yield from [node] * (OPS[node.op].kind is Kind.GENERATOR)
                return
            yield node
            yield from (operand for operand in node.inputs if operand.op == "const")
            if not variables or _joins_last_axis(node):
                return
            node = variables[0]

    def _side(self, root: Node) -> list[Node]:
        """The same for another operand of an elementwise op. What lies under a broadcast is computed once, apart."""
        found: list[Node] = []

        def operands(item: tuple[Node, bool]) -> list[tuple[Node, bool]]:
            node, is_repeated = item
            is_free = node.op in VIEWS or OPS[node.op].kind is Kind.GENERATOR
            if node in self._taken or not (is_free or (node in self._spread and not is_repeated)):
                return []
            found.append(node)
            below = () if _joins_last_axis(node) else node.inputs
            return [(operand, is_repeated or node.op == "broadcast") for operand in below]

        postorder([(root, False)], operands)
        return found


def _is_head(product: Node, size: dims.Dim) -> bool:
    return not product.attrs and not (dims.is_static(size) and size > _WIDEST_HEAD)


def _joins_last_axis(node: Node) -> bool:
    """Reading a view through such a reshape would divide indices in the innermost loop."""
    if node.op != "reshape":
        return False
    old, new = ([1, *(size for size in each.shape if size != 1)][-1] for each in (node.inputs[0], node))
    return old != new and dims.exact_quotient(old, new) is None
