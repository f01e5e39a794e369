"""Which nodes of an FX graph are ours, and an order in which we and PyTorch take few turns."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

from cinn_ray.errors import ModelError
from cinn_ray.frontends.torch.movement import VIEWS
from cinn_ray.frontends.torch.reader import CONVERTERS, Reader, find_in, is_item
from cinn_ray.frontends.torch.sizes import FxNode, Sizes, traced
from cinn_ray.graph.node import postorder


class Role(Enum):
    GIVEN = auto()  # An input or an attribute.
    OURS = auto()
    THEIRS = auto()
    # These two cost nothing, so each side makes them again wherever it needs them.
    VIEW = auto()
    SIZE = auto()


class Stages:
    def __init__(self, graph: Any, sizes: Sizes, suits: Callable[[FxNode], bool] = lambda _: True) -> None:
        """`suits` may turn down a node that we could compile."""
        self._sizes, self._suits = sizes, suits
        self.roles: dict[FxNode, Role] = {}
        self.refusals: dict[FxNode, str] = {}  # Why an op that has a converter is PyTorch's.
        for node in graph.nodes:
            if node.op != "output":
                self.roles[node] = self._role(node)

    def turns(self) -> list[tuple[Role, list[FxNode]]]:
        """PyTorch's nodes keep their order, so that random numbers are drawn as without us."""
        ops = [node for node, role in self.roles.items() if role in (Role.OURS, Role.THEIRS) and not is_item(node)]
        turn: dict[FxNode, int] = {}  # Even for PyTorch, odd for us.
        readers: dict[FxNode, list[FxNode]] = defaultdict(list)
        latest = 0
        for node in ops:
            is_ours, producers = self.roles[node] is Role.OURS, self._producers(node)
            earliest = max([0 if is_ours else latest, *(turn[each] for each in producers)])
            turn[node] = earliest + (earliest % 2 != is_ours)
            latest = latest if is_ours else turn[node]
            for producer in producers:
                readers[producer].append(node)
        for node in reversed(ops):  # Beside its first reader, an op may fuse with it and never be stored.
            if self.roles[node] is Role.OURS and readers[node]:
                first = min(turn[reader] for reader in readers[node])
                turn[node] = first - (first % 2 == 0)
        members: dict[int, list[FxNode]] = defaultdict(list)
        for node in ops:
            members[turn[node]] += [node, *filter(is_item, node.users)]
        return [(self.roles[nodes[0]], nodes) for _, nodes in sorted(members.items())]

    def with_views(self, nodes: Iterable[FxNode]) -> list[FxNode]:
        """The nodes, each after the views that it reads."""
        return postorder(nodes, lambda node: [it for it in node.all_input_nodes if self.roles[it] is Role.VIEW])

    def _producers(self, reader: FxNode) -> list[FxNode]:
        """The ops that must have run before it. We know sizes without any."""
        seen_through = (Role.VIEW,) if self.roles[reader] is Role.OURS else (Role.VIEW, Role.SIZE)

        def is_open(node: FxNode) -> bool:
            return node is reader or is_item(node) or self.roles[node] in seen_through

        reached = postorder([reader], lambda node: node.all_input_nodes if is_open(node) else ())
        return [node for node in reached if not is_open(node) and self.roles[node] in (Role.OURS, Role.THEIRS)]

    def _role(self, node: FxNode) -> Role:
        if node.op in ("placeholder", "get_attr"):
            return Role.GIVEN
        if is_item(node):
            return self.roles[node.args[0]]
        if self._sizes.is_dim(node):
            return Role.SIZE
        if not find_in(CONVERTERS, node.target):
            return Role.THEIRS
        try:
            self._try_alone(node)
        except ModelError as error:
            self.refusals[node] = str(error)
            return Role.THEIRS
        return Role.THEIRS if not self._suits(node) else Role.VIEW if find_in(VIEWS, node.target) else Role.OURS

    def _try_alone(self, node: FxNode) -> None:
        reader = Reader(self._sizes)
        for operand in node.all_input_nodes:
            if not isinstance(traced(operand), int | float):
                reader.values[operand] = reader.builder.foreign(operand.name, *self._sizes.type_of(traced(operand)))
        reader.convert(node)
