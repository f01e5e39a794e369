"""What the passes over contractions share: copying a graph with some nodes changed, and facts about its nodes."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from cinn_ray.graph.node import Node, constants_among, postorder, topological
from cinn_ray.graph.ops import OPS, VIEWS, Kind
from cinn_ray.graph.rewrites import NodePool, simplified
from cinn_ray.symbolic import dims


class Editor:
    """One pass over the nodes under some roots. Sources stay themselves, since the planner knows them by identity."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.roots, self.order = dict.fromkeys(roots), topological(roots)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.order:
            for operand in dict.fromkeys(node.inputs):
                self.users[operand].append(node)
        self.copies: dict[Node, Node] = {}
        self._pool, self._kept = NodePool(), set[Node]()

    def run(self, change: Callable[[Node, Node], Node]) -> dict[Node, Node]:
        """Return what stands for each root. `change` gets each node, and a copy that reads the changed operands."""
        for node in self.order:
            inputs = tuple(self.copies[operand] for operand in node.inputs)
            copy = node if inputs == node.inputs else replace(node, inputs=inputs)
            # Outside a kernel one reshape is looked through, so two must never follow each other.
            if _is_reshape_of_reshape(copy):
                copy = self.reshape(inputs[0], node.shape)
            self.copies[node] = change(node, copy)
            self._kept.add(self.copies[node])
        return {root: self.copies[root] for root in self.roots}

    def copy_early(self, root: Node) -> Node:
        """Return what stands for a node that `run` may not have reached. The pass must not change those before it."""
        early = ChainMap[Node, Node]({}, self.copies)
        for node in postorder([root], lambda node: () if node in self.copies else node.inputs):
            if node not in early:
                inputs = tuple(early[operand] for operand in node.inputs)
                early[node] = node if inputs == node.inputs else self.add(replace(node, inputs=inputs))
        return early[root]

    def add(self, node: Node) -> Node:
        """Return the node in normal form. Equal ones that this pass makes are one object."""
        normal = simplified(node)
        return normal if OPS[normal.op].kind is Kind.SOURCE or normal in self._kept else self._pool.add(normal)

    def reshape(self, node: Node, shape: dims.Shape) -> Node:
        if node.shape == shape:
            return node
        return self.add(Node("reshape", (node,), node.dtype, shape, name=node.name))

    def is_private(self, node: Node) -> bool:
        """Return whether one op reads the node, and nothing else needs it."""
        return len(self.users[node]) == 1 and node not in self.roots

    def beneath_views(self, node: Node, make: Callable[[Node], Node]) -> Node:
        """Apply an elementwise op to what a chain of views reads, and the same views to its result."""
        views = []
        while node.op in VIEWS:
            views.append(node)
            (node,) = node.inputs
        node = make(node)
        for view in reversed(views):
            node = self.add(replace(view, inputs=(node,), dtype=node.dtype))
        return node

    def constants(self) -> set[Node]:
        """Return the nodes that are known at load."""
        return constants_among(self.order)


def needs_kernel(node: Node) -> bool:
    """Return whether a kernel stores the node, and so can put it in any buffer. None stores a source or a cache."""
    return OPS[node.op].kind is not Kind.SOURCE and node.op != "append"


def is_elementwise(node: Node) -> bool:
    """Return whether an op is elementwise. A copy is not, since it only gives a result memory of its own."""
    return OPS[node.op].kind is Kind.ELEMENTWISE and node.op != "copy"


def variables(node: Node) -> list[Node]:
    """Return the operands that are not one number everywhere."""
    return [operand for operand in node.inputs if operand.op != "const"]


def is_rounding(node: Node) -> bool:
    """Return whether the op takes a float to fewer bits."""
    if node.op == "cast":
        source = node.inputs[0].dtype
        return source.is_float and node.dtype.is_float and node.dtype.size < source.size
    return node.op == "round_tf32"


def _is_reshape_of_reshape(node: Node) -> bool:
    return node.op == "reshape" and node.inputs[0].op == "reshape"
