"""The ops that go into one kernel with a GEMM or with attention.

Such a group has one output. Its epilogue runs from the last contraction to that output, through elementwise ops and
reshapes. Each operand brings its prologue: the views and cheap ops that it is read through.
A group with an opaque op has such prologues too, but no epilogue.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from heapq import heappop, heappush

from cinn_ray.dtypes import DType
from cinn_ray.fusion.rules import MAX_OPS
from cinn_ray.graph.contractions.editing import is_elementwise, is_rounding, variables
from cinn_ray.graph.contractions.tiles import joins_tiles
from cinn_ray.graph.node import Node, postorder
from cinn_ray.graph.ops import COSTLY, GEMMS, OPAQUES, OPS, VIEWS, Kind
from cinn_ray.symbolic import dims

_MAX_EPILOGUE_OPS = MAX_OPS // 4
_MAX_EXPANSION_OPS = 16
_MAX_OPERAND_OPS = MAX_OPS // 2


def find_contraction_groups(order: Sequence[Node], results: Set[Node]) -> dict[Node, set[Node]]:
    """Return the nodes of each group, by its output. `order` is topological."""
    return dict(_Finder(order, results).groups())


class _Finder:
    """Grows a group around each contraction. No two groups own the same op, but they may copy the same views."""

    def __init__(self, order: Sequence[Node], results: Set[Node]) -> None:
        self._order, self._results = order, results
        self._position = {node: position for position, node in enumerate(order)}
        self._taken: set[Node] = set()
        self._users: dict[Node, set[Node]] = defaultdict(set)
        # For each large tensor that is made cheaply from small ones, this counts the ops that make it.
        self._expansions: dict[Node, int] = {}
        self._after_window: set[Node] = set()  # The kernel of a pool or a depthwise convolution does these for free.
        for node in order:
            follows = OPS[node.op].kind is not Kind.CONTRACTION and not self._after_window.isdisjoint(node.inputs)
            if follows or node.op == "window":
                self._after_window.add(node)
            for operand in node.inputs:
                self._users[operand].add(node)
            if OPS[node.op].kind in (Kind.BROADCAST, Kind.GENERATOR):
                self._expansions[node] = 1
            elif node.op in VIEWS or (_is_fusible(node) and OPS[node.op].cost < COSTLY):
                count = 1 + sum(self._expansions.get(operand, _MAX_EXPANSION_OPS) for operand in node.inputs)
                if count <= _MAX_EXPANSION_OPS:
                    self._expansions[node] = count

    def groups(self) -> Iterator[tuple[Node, set[Node]]]:
        """Yield each group's output and its nodes."""
        cores = {node: _score_ops(node) for node in self._order if node.op in (*GEMMS, "softmax_dot")}
        self._taken.update(cores, *cores.values())
        chains = []
        for last, scores in cores.items():
            chains.append([*scores, last, *self._epilogue(last)])
            self._taken.update(chains[-1])
        # Operands come after all epilogues, or one group might copy the end of a later one.
        for chain, scores in zip(chains, cores.values(), strict=True):
            nodes = set(chain)
            for node in chain:
                for operand in set(node.inputs).difference(chain):
                    if OPS[node.op].kind is Kind.CONTRACTION and operand in node.inputs[:2]:
                        nodes.update(self._prologue(operand))
                    else:
                        nodes.update(self._inlined(operand, is_mask=node in scores))
            yield chain[-1], nodes
        for node in self._order:
            if node.op in OPAQUES:
                yield node, {node}.union(*map(self._prologue, node.inputs))
            elif node.op == "append":
                yield node, {node, *(operand for operand in node.inputs if operand.op == "reshape")}

    def _epilogue(self, contraction: Node) -> list[Node]:
        """Return the longest run of ops after a contraction such that nothing outside reads any but the last."""
        run: list[Node] = []
        inside, unread = {contraction}, {contraction: len(self._users[contraction])}
        waiting = sorted(self._position[user] for user in self._users[contraction])
        last, length = contraction, 0
        while waiting and last not in self._results and last.op != "transpose" and len(run) < _MAX_EPILOGUE_OPS:
            node = self._order[heappop(waiting)]
            if node in inside:
                continue
            moves_rows = node.op == "transpose" and node.attrs[-1] == node.rank - 1
            fits = node.op == "reshape" or _is_fusible(node) or (moves_rows and node.shape[-1] == contraction.shape[-1])
            if node in self._taken or not fits:
                break
            for operand in inside.intersection(node.inputs):
                unread[operand] -= 1
            last = node
            run.append(node)
            inside.add(node)
            # A reshape has no memory of its own, and a half type is better stored before it is widened.
            may_end = node.op != "reshape" and (node in self._results or not _is_widening(node))
            if may_end and not any(unread.values()):
                length = len(run)
            unread[node] = len(self._users[node])
            for user in self._users[node]:
                heappush(waiting, self._position[user])
        return run[:length]

    def _prologue(self, node: Node) -> Iterator[Node]:
        """Yield an operand's prologue: the views and cheap ops that are fused into its load or its packing."""
        chain = []
        while node not in self._taken and (node.op in VIEWS or self._is_cheap(node)):
            chain.append(node)
            (node,) = variables(node) or node.inputs[:1]
            if _joins_last_axis(chain[-1]) and not _views_a_window(node):
                break
        # A memory-bound producer can store a rounded copy, which tensor cores then read straight from memory.
        is_stored_anyway = not node.inputs or node.op == "append" or node in self._taken or node in self._results
        for link in chain:
            if (is_rounding(link) and not is_stored_anyway) or _is_quantizing(link):
                return
            yield link
            yield from (operand for operand in link.inputs if operand.op == "const")
        if OPS[node.op].kind is Kind.GENERATOR:
            yield node

    def _is_cheap(self, node: Node) -> bool:
        """Return whether this is a cheap op on one tensor, whose result nothing else needs stored."""
        is_unary = _is_fusible(node) and OPS[node.op].cost <= COSTLY and len(variables(node)) == 1
        if node in self._after_window and not _reads_a_window(node):
            return False
        return is_unary and node not in self._results and (len(self._users[node]) == 1 or is_rounding(node))

    def _inlined(self, root: Node, is_mask: bool) -> list[Node]:
        """Return the ops that are fused into the load of another operand of the epilogue, or of an op on the scores.

        What lies under a broadcast is computed once, apart. A mask is not, or it would grow with the square of the
        sequence, and could not bound the loop over keys.
        """
        found: list[Node] = []

        def operands(item: tuple[Node, bool]) -> list[tuple[Node, bool]]:
            node, is_repeated = item
            is_free = node.op in VIEWS or OPS[node.op].kind is Kind.GENERATOR or _is_widening(node)
            is_worthwhile = node in self._expansions and not is_repeated and len(found) < _MAX_OPERAND_OPS
            if node in self._taken or not (is_free or is_worthwhile):
                return []
            found.append(node)
            below = () if _joins_last_axis(node) else node.inputs
            repeats = OPS[node.op].kind is Kind.BROADCAST and not is_mask
            return [(operand, is_repeated or repeats) for operand in below]

        postorder([(root, False)], operands)
        return found


def _is_fusible(node: Node) -> bool:
    return is_elementwise(node) and joins_tiles(node) and node.op != "materialize"


def _views_a_window(node: Node) -> bool:
    """Return whether this is a window, or a view of one. Stored, it would be many times the size of its image."""
    while node.op in VIEWS and node.op != "window":
        (node,) = node.inputs
    return node.op == "window"


def _reads_a_window(node: Node) -> bool:
    """Return whether a window lies beneath this op on one tensor, with only such ops and views between them."""
    while node.op != "window" and (node.op in VIEWS or (is_elementwise(node) and len(variables(node)) == 1)):
        (node,) = variables(node) or node.inputs
    return node.op == "window"


def _is_widening(node: Node) -> bool:
    """Return whether the op takes a half type to float32, which any reader can do as it loads."""
    source = node.inputs[0].dtype if node.op == "cast" else None
    return node.dtype is DType.F32 and source in (DType.F16, DType.BF16)


def _is_quantizing(node: Node) -> bool:
    """Return whether the op makes integers of floats. Each block of columns would repeat that in a prologue."""
    return node.op == "cast" and node.dtype.is_integer and node.inputs[0].dtype.is_float


def _score_ops(last: Node) -> list[Node]:
    """Return attention's first dot and the ops from there to the softmax. A GEMM has none."""
    if last.op != "softmax_dot":
        return []

    def operands(node: Node) -> Sequence[Node]:
        return node.inputs if node.op == "reshape" or is_elementwise(node) else ()

    found: dict[Node, None] = {}
    for node in postorder(last.inputs[:1], operands):
        if node.op == "scores" or (operands(node) and not found.keys().isdisjoint(node.inputs)):
            found[node] = None
    return list(found)


def _joins_last_axis(node: Node) -> bool:
    """Return whether the op merges axes into its last, so that a view beneath it would divide in the innermost loop."""

    def innermost(tensor: Node, axes: Sequence[int]) -> dims.Dim:
        return next((tensor.shape[axis] for axis in reversed(axes) if tensor.shape[axis] != 1), 1)

    row = OPS[node.op].movement
    for link in row.axis_links(node) if row else ():
        old, new = innermost(link.operand, link.operand_axes), innermost(node, link.own_axes)
        if old != new and dims.exact_quotient(old, new) is None:
            return True
    return False
