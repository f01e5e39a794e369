"""The order of the passes over contractions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cinn_ray.graph.contractions.attention import find_attention
from cinn_ray.graph.contractions.caches import apply_before_appending, separate_new_rows
from cinn_ray.graph.contractions.channels_last import sink_transpositions
from cinn_ray.graph.contractions.editing import needs_kernel
from cinn_ray.graph.contractions.hoisting import hoist_into_epilogues
from cinn_ray.graph.contractions.matrices import (
    ConstantMatrix,
    Matrices,
    gather_from_matrices,
    share_right_operands,
    stack_rows,
)
from cinn_ray.graph.contractions.precision import narrow_operands
from cinn_ray.graph.contractions.siblings import merge_siblings
from cinn_ray.graph.node import Node, stored_as, topological
from cinn_ray.graph.ops import GEMMS


class Arranged(NamedTuple):
    """A graph after the passes over its contractions."""

    copies: dict[Node, Node]  # This says what to compute in place of each root.
    matrices: dict[Node, ConstantMatrix]  # This says what each `matrix` node among those stands for.


def arrange_contractions(roots: Sequence[Node], precision: str, adds_masks: bool = False) -> Arranged:
    """Run the passes over the nodes under some roots. The result is the same for every target."""
    copies, matrices = {root: root for root in roots}, Matrices()
    if not any(node.op in (*GEMMS, "window", "append") for node in topological(roots)):
        return Arranged(copies, {})
    passes: list[Callable[[Sequence[Node]], dict[Node, Node]]] = [
        sink_transpositions,
        partial(narrow_operands, precision=precision),
        partial(find_attention, adds_masks=adds_masks),  # It must see dots before they are reshaped or packed.
        hoist_into_epilogues,
        partial(share_right_operands, matrices=matrices),
        partial(merge_siblings, matrices=matrices),  # It needs the matrices, and the scales in the epilogues.
        stack_rows,
        partial(gather_from_matrices, matrices=matrices),
        apply_before_appending,  # A rounding in one sibling's epilogue would have kept it from merging.
        separate_new_rows,
    ]
    for run in passes:
        changed = run(list(copies.values()))
        copies = {root: changed[copy] for root, copy in copies.items()}
    copies = _with_own_memory(copies)
    return Arranged(copies, {node: matrices[node] for node in topological(copies.values()) if node.op == "matrix"})


def _with_own_memory(copies: dict[Node, Node]) -> dict[Node, Node]:
    """Copy each root that the passes have turned into a source, a cache or another root, or into a reshape of one.

    That happens to a transposition which cancels or moves only axes of size 1, and to an op that moves to a cache's
    new rows. No kernel would write such an output.
    """
    results: dict[Node, Node] = {}
    owners: dict[Node, Node] = {}
    for root, copy in copies.items():
        before, after = stored_as(root), stored_as(copy)
        lost_its_kernel = needs_kernel(before) and not needs_kernel(after)
        if lost_its_kernel or owners.setdefault(after, before) is not before:
            copy = Node("copy", (copy,), copy.dtype, copy.shape)
        results[root] = copy
    return results
