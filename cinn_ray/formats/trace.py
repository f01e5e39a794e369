"""A trace: what AOTAutograd and splitting made of one graph from Dynamo, as JSON.

It is stored as a plan without steps, so that whatever copies, checks, signs or removes plans does so for traces too.
"""

import re
from typing import Any, TypedDict


class StoredGraph(TypedDict):
    """An FX graph. Each node is its kind, name, target, arguments, keywords and, in a traced graph, its value."""

    nodes: list[list[Any]]
    constants: dict[str, Any]


class SplitGraph(TypedDict):
    """A graph that calls our parts, and how many ops of each name they and PyTorch run."""

    graph: StoredGraph
    parts: list[Any]  # Each is a `PartSpec`.
    symbols: dict[str, str]  # This has PyTorch's symbol for each of the parts' dims.
    compiled: dict[str, int]
    left: dict[str, int]


class Guards(TypedDict):
    """What tracing assumed of the symbolic sizes and floats, beyond what Dynamo had."""

    conditions: list[Any]
    ranges: list[tuple[str, Any, Any]]


class Trace(TypedDict):
    """The graphs go by "forward" and "backward". A backward graph is split only once it is needed."""

    guards: Guards
    floats: list[str]  # These symbolic floats became constants, and so are no inputs of the graphs.
    wrapper: Any  # This describes the mutations, aliases and saved tensors that AOTAutograd handles around them.
    weights: list[int]  # These are positions among the forward graph's inputs.
    traced: dict[str, StoredGraph]
    split: dict[str, SplitGraph]
    part_keys: list[str]  # The parts' plans are stored under these.


def part_keys_in(text: str) -> list[str]:
    """Return the keys of the parts that a stored trace calls, or none for another plan, without parsing it."""
    found = re.search(r'"part_keys":\[([^\]]*)\]', text)
    return re.findall(r"[0-9a-f]+", found[1]) if found else []
