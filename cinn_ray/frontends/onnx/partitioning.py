"""Gathering the nodes that go to onnxruntime into few and large partitions.

Each node gets a level: even ones are ours and odd ones onnxruntime's, so a path climbs only where it passes from one to
the other. All fallback nodes of a level are one partition, which gives the fewest partitions possible.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import onnx

from cinn_ray.frontends.onnx.topology import first_output, inputs_of
from cinn_ray.graph.node import postorder

_MAX_LIGHT_NODES = 4  # Such as a residual add and its activation, which onnxruntime fuses into its convolutions.


class Role(Enum):
    """What a node that we can compile would gain from being compiled."""

    SHAPE = auto()  # It folds away.
    LIGHT = auto()  # It is elementwise, or only moves data.
    IMAGE = auto()  # It convolves or pools. Each side has its own layout for that, so a cut costs two transpositions.
    HEAVY = auto()  # It reduces or multiplies matrices.
    QUANTIZE = auto()  # onnxruntime fuses it into the op before it.
    DEQUANTIZE = auto()  # onnxruntime fuses it into the op after it.
    KEPT = auto()  # onnxruntime may lack it for these types.


class Run(NamedTuple):
    """Consecutive nodes that are all ours, or all one partition for onnxruntime."""

    is_fallback: bool
    nodes: list[onnx.NodeProto]


def partition(
    nodes: Sequence[onnx.NodeProto], roles: Mapping[str, Role], outputs: Collection[str], inputs: Collection[str]
) -> Iterator[Run]:
    """Yield the nodes as runs, in an order that can execute. A node without a role goes to onnxruntime."""
    edges = _Edges(nodes, roles)
    fallback = {at for at, role in enumerate(edges.roles) if role is None}
    fallback |= {
        at for island in edges.islands(fallback) if edges.is_worth_absorbing(island, fallback) for at in island
    }
    for at, producers in enumerate(edges.producers):
        # Here the two operands of a residual sum would have unrelated dims, and so a broadcast tree.
        if edges.roles[at] is Role.LIGHT and len(producers) > 1 and fallback.issuperset(producers):
            fallback.add(at)
    fallback |= edges.quantizers_around(fallback)
    depends_on_inputs: list[bool] = []
    for at, node in enumerate(nodes):
        depends_on_inputs.append(
            any(name in inputs for name in inputs_of(node)) or any(depends_on_inputs[it] for it in edges.producers[at])
        )
    for at in reversed(range(len(nodes))):  # What follows from weights alone is best seen there as a constant.
        is_movable = edges.roles[at] not in (Role.SHAPE, Role.KEPT) and not any(
            it in outputs for it in nodes[at].output
        )
        if is_movable and not depends_on_inputs[at] and fallback.issuperset(edges.consumers[at]):
            fallback.add(at)
    levels = edges.levels(fallback)
    for at in sorted(fallback, reverse=True):  # Each runs as late as it can, so that less crosses between partitions.
        if edges.consumers[at] and fallback.issuperset(edges.consumers[at]):
            levels[at] = min(levels[consumer] for consumer in edges.consumers[at])
    for level, members in groupby(sorted(range(len(nodes)), key=levels.__getitem__), levels.__getitem__):
        yield Run(_is_fallback_level(level), [nodes[at] for at in members])


def _is_fallback_level(level: int) -> bool:
    return level % 2 == 1


class _Edges:
    """The producers and consumers of each node, all by position."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], roles: Mapping[str, Role]) -> None:
        self.roles = [roles.get(first_output(node)) for node in nodes]
        makers = {  # A constant of ours is copied into whichever partition reads it.
            name: at for at, node in enumerate(nodes) if node.input or not self.roles[at] for name in node.output
        }
        self.producers = [[makers[name] for name in inputs_of(node) if name in makers] for node in nodes]
        self.consumers: dict[int, list[int]] = defaultdict(list)
        for at, producers in enumerate(self.producers):
            for producer in producers:
                self.consumers[producer].append(at)

    def levels(self, fallback: set[int]) -> list[int]:
        """Return the lowest level that each node can have."""
        found: list[int] = []
        for at, producers in enumerate(self.producers):
            least = max((found[producer] for producer in producers), default=0)
            found.append(least if _is_fallback_level(least) == (at in fallback) else least + 1)
        return found

    def islands(self, fallback: set[int]) -> Iterator[set[int]]:
        """Yield each set of our nodes that is connected within one level."""
        levels, seen = self.levels(fallback), set(fallback)

        def unseen_neighbours(at: int) -> list[int]:
            found = [
                it for it in (*self.producers[at], *self.consumers[at]) if levels[it] == levels[at] and it not in seen
            ]
            seen.update(found)
            return found

        for at in range(len(levels)):
            if at not in seen:
                seen.add(at)
                yield set(postorder([at], unseen_neighbours))

    def quantizers_around(self, fallback: set[int]) -> set[int]:
        """Return the nodes that onnxruntime needs beside the fallback's, to run those on integers.

        They dequantize its inputs and quantize its outputs, the latter maybe after one activation.
        """
        found: set[int] = set()
        for at, role in enumerate(self.roles):
            follows = bool(self.producers[at]) and fallback.issuperset(self.producers[at])
            if role is Role.DEQUANTIZE and not fallback.isdisjoint(self.consumers[at]):
                found.add(at)
            if role is Role.QUANTIZE and not fallback.isdisjoint(self.producers[at]):
                found.add(at)
            if role is Role.LIGHT and follows and [self.roles[it] for it in self.consumers[at]] == [Role.QUANTIZE]:
                found.update([at, *self.consumers[at]])
        return found

    def is_worth_absorbing(self, island: set[int], fallback: set[int]) -> bool:
        """Return whether an island lies between two partitions and is too small to be worth parting them."""
        working = [self.roles[at] for at in island if self.roles[at] is not Role.SHAPE]
        if Role.QUANTIZE in working or Role.DEQUANTIZE in working:  # There each light op runs on the codes.
            is_small = Role.KEPT not in working and working.count(Role.HEAVY) + working.count(Role.IMAGE) <= 1
        else:
            is_light = len(working) <= _MAX_LIGHT_NODES and set(working) <= {Role.LIGHT, Role.IMAGE}
            is_small = is_light or working == [Role.HEAVY]
        shape_users = {it for at in island if self.roles[at] is Role.SHAPE for it in self.consumers[at]}
        return (
            is_small
            and shape_users <= island | fallback
            and any(not fallback.isdisjoint(self.producers[at]) for at in island)
            and any(not fallback.isdisjoint(self.consumers[at]) for at in island)
        )
