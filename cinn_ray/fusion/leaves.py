"""A group's unsplit form and the leaves of its broadcast tree, each with its own FusionInfo."""

from dataclasses import dataclass
from functools import reduce

from cinn_ray.fusion.grouping import Group
from cinn_ray.fusion.info import Described, describe
from cinn_ray.graph.node import Node
from cinn_ray.graph.rewrites import with_dims
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.broadcast_tree import split_broadcasts
from cinn_ray.symbolic.dims import Dim


@dataclass(frozen=True)
class Leaf:
    """Serves the calls in which both dims of each condition are equal. All is in the model's terms."""

    conditions: tuple[tuple[Dim, Dim], ...]
    described: Described

    @property
    def condition(self) -> str:
        """For people: without the sizes of broadcast results, where those follow from the other conditions."""
        plain = [pair for pair in self.conditions if not any(isinstance(dim, dims.Broadcast) for dim in pair)]

        def resolved(dim: Dim) -> Dim:
            return reduce(lambda found, pair: dims.substitute(found, {pair[0]: pair[1]}), plain, dim)

        kept = [(a, b) for a, b in self.conditions if (a, b) in plain or resolved(a) != resolved(b)]
        return " and ".join(dict.fromkeys(f"{left} == {right}" for left, right in kept))


def split_group(group: Group) -> tuple[Described, list[Leaf]]:
    """A group with nothing to split is its own only leaf, and one with too many leaves gets none."""
    unsplit = describe(group.nodes, group.outputs)
    body = unsplit.info.body
    uncertain = [
        (source, node.shape[axis])
        for node in body.nodes
        if node.op == "broadcast"
        for source, axis in zip(node.inputs[0].shape, node.attrs, strict=True)
        if source not in (1, node.shape[axis])
    ]
    if not uncertain:
        return unsplit, [Leaf((), unsplit)]

    # Only a symbol can be replaced throughout a leaf, so a sum or product that is compared gets one of its own.
    meanings = dict(zip(body.symbols, unsplit.dims, strict=True))
    compounds = dict.fromkeys(
        dim for pair in uncertain for dim in pair if not dims.is_static(dim) and dim not in meanings
    )
    fresh = {dim: dims.symbol(f"c{position}") for position, dim in enumerate(compounds)}
    meanings |= {name: dims.substitute(dim, meanings) for dim, name in fresh.items()}
    copies: dict[Node, Node] = {}
    for node in body.nodes:
        copies[node] = with_dims(node, [copies[operand] for operand in node.inputs], lambda dim: fresh.get(dim, dim))
    inputs = {copies[own]: outside for own, outside in zip(body.inputs, unsplit.inputs, strict=True)}
    stores = [Node("copy", (copies[node],), node.dtype, copies[node].shape) for node in body.outputs]
    outputs = dict(zip(stores, unsplit.outputs, strict=True))
    ops = [node for node in copies.values() if node not in inputs] + stores

    leaves = []
    for branch in split_broadcasts([(fresh.get(a, a), fresh.get(b, b)) for a, b in uncertain], meanings):
        local = describe(ops, stores, branch.replacements)
        described = Described(
            local.info,
            tuple(inputs[node] for node in local.inputs),
            tuple(outputs[node] for node in local.outputs),
            tuple(dims.substitute(dim, meanings) for dim in local.dims),
        )
        conditions = tuple((dims.substitute(a, meanings), dims.substitute(b, meanings)) for a, b in branch.conditions)
        leaves.append(Leaf(conditions, described))
    return unsplit, leaves
