"""Whether a set of ops is worth being one kernel.

Lowering gives right values for any set, so these rules are about speed alone.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from enum import Enum

from cinn_ray.fusion.axes import AxisMap
from cinn_ray.graph.node import Node
from cinn_ray.graph.ops import COSTLY, MAX_CONCAT_INPUTS, OPS, Kind
from cinn_ray.symbolic import dims

MAX_OPS = 128
MAX_BUFFERS = 384  # This leaves room for dims among the 512 arguments of a CUDA kernel.
_MAX_VIEWS_OF_A_VALUE = 4


class Refusal(Enum):
    """Why two groups stay apart."""

    PRODUCT = "a matrix product takes only views and cheap ops before it, and a chain of ops after it"
    OPAQUE = "a sort or a scatter takes only views and cheap ops before it"
    CACHE = "the value is stored in a session's cache"
    CYCLE = "a third step lies between the two groups, so one kernel would wait for itself"
    OP_LIMIT = f"one kernel would have more than {MAX_OPS} ops"
    BUFFER_LIMIT = f"one kernel would have more than {MAX_BUFFERS} buffers"
    # `explain --json` gives these names, so this one keeps its documented spelling.
    PIECE_LIMIT = f"one kernel would join more than {MAX_CONCAT_INPUTS} concat inputs"
    VIEW_LIMIT = f"a value would be computed again for more than {_MAX_VIEWS_OF_A_VALUE} views of it"
    RECOMPUTE = "a costly op would be computed again for each element that it is broadcast to"
    AT_LOAD = "a reduction of weights alone runs once, at load"
    WINDOW = "a sliding window is reduced in a kernel of its own, and costly ops are not repeated for each tap"
    MATERIALIZED = "the value is read many times over, so it is stored first"
    LOOPS = "the loops do not align, so the outputs and reductions would share no rows"


def find_refusal(nodes: Sequence[Node], outputs: Collection[Node], after_reduction: Set[Node]) -> Refusal | None:
    """Return the rule that these nodes would break as one kernel, or None.

    `nodes` are in topological order. `after_reduction` holds those that follow a reduction through trivial ops.
    """
    if len(nodes) > MAX_OPS:
        return Refusal.OP_LIMIT
    if len({operand for node in nodes for operand in node.inputs}.difference(nodes)) + len(outputs) > MAX_BUFFERS:
        return Refusal.BUFFER_LIMIT
    if _most_concat_inputs(nodes) > MAX_CONCAT_INPUTS:
        return Refusal.PIECE_LIMIT
    if not {operand for node in nodes for operand in node.inputs if operand.op == "materialize"}.isdisjoint(nodes):
        return Refusal.MATERIALIZED
    return _excess_work(nodes, outputs, after_reduction) or (None if _loops_align(nodes, outputs) else Refusal.LOOPS)


def window_reductions(nodes: Sequence[Node]) -> set[Node]:
    """Return the reductions over sliding windows. Another reduction in their kernel would leave it few rows."""
    patches: set[Node] = set()
    for node in nodes:
        if node.op == "window" or (OPS[node.op].kind < Kind.REDUCTION and not patches.isdisjoint(node.inputs)):
            patches.add(node)
    return {node for node in nodes if OPS[node.op].kind is Kind.REDUCTION and node.inputs[0] in patches}


def _most_concat_inputs(nodes: Sequence[Node]) -> int:
    """Return the most inputs of any concat, counting those of the concats that nest in it."""
    counts: dict[Node, int] = {}
    for node in nodes:
        if node.op == "concat":
            counts[node] = sum(counts.get(operand, 1) for operand in node.inputs)
    return max(counts.values(), default=0)


def _excess_work(nodes: Sequence[Node], outputs: Collection[Node], after_reduction: Set[Node]) -> Refusal | None:
    """Return a refusal if inlining would repeat too much work.

    An inlined op runs once for each chain of views that reads it, and once for each element it is broadcast to.
    """
    chains: dict[Node, set[tuple[Node, ...]]] = defaultdict(set)
    for node in reversed(nodes):
        spec = OPS[node.op]
        if spec.kind is Kind.REDUCTION:
            chains[node] = {()}
        elif node in outputs:
            chains[node].add(())
        if node.inputs and len(chains[node]) > _MAX_VIEWS_OF_A_VALUE:
            return Refusal.VIEW_LIMIT
        repeated = any(OPS[view.op].kind is Kind.BROADCAST for chain in chains[node] for view in chain)
        # What follows a reduction is kept for its row, and a scalar is hoisted out of every loop.
        if repeated and spec.cost >= COSTLY and node not in after_reduction and dims.product(node.shape) != 1:
            return Refusal.RECOMPUTE
        if spec.cost >= COSTLY and any(view.op == "window" for chain in chains[node] for view in chain):
            return Refusal.WINDOW
        moves = spec.movement and node.op != "reshape"
        for operand in node.inputs:
            chains[operand] |= {(*chain, node) for chain in chains[node]} if moves else chains[node]
    return None


def _loops_align(nodes: Sequence[Node], outputs: Collection[Node]) -> bool:
    """Return whether all outputs and reductions share outer loops, so that a row stays in cache for them all."""
    reductions = [node for node in nodes if OPS[node.op].kind is Kind.REDUCTION]
    anchors = {*reductions, *outputs}
    if len(anchors) == 1:
        return True
    axes = AxisMap(nodes)
    spaces = {node: frozenset(axes.loops(node)) for node in anchors}
    output_spaces = {spaces[node] for node in outputs}
    reduced_spaces = {frozenset(axes.loops(node.inputs[0])) for node in reductions}
    if len(output_spaces) > 1 and not output_spaces <= reduced_spaces | {spaces[node] for node in reductions}:
        return False
    if not reductions or frozenset.intersection(*spaces.values()):
        return True
    # Reductions of a whole tensor leave no rows to share, but still save passes over it.
    whole = not any(spaces[node] for node in reductions)
    return whole and len(reduced_spaces) == 1 and output_spaces <= reduced_spaces | {frozenset()}
