"""Turning symbolic floats into constants without running Dynamo again.

With `dynamic=True` each Python float, such as a norm's epsilon, is an input of the graph. AOTAutograd finds those that
must be constants, and asks Dynamo to start over without them. That doubles the time to the first answer, and all that
Dynamo then does differently is to erase those inputs from its finished graph. So we erase them.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx.experimental.symbolic_shapes import guard_scalar


def float_symbol(node: Any) -> str:
    """Return the name of the symbolic float that an input of Dynamo's graph brings, or "" if it brings none."""
    number = getattr(node.meta.get("example_value"), "item_memo", None)
    return "" if number is None else str(getattr(number.node._expr, "name", ""))


@contextmanager
def finding_constant_floats() -> Iterator[set[str]]:
    """Give the set to which AOTAutograd adds the floats that must be constants.

    PyTorch keeps the names for later graphs, which would then differ between a cold start and a warm one.
    """
    names = TensorifyState.force_specializations
    before = set(names)
    try:
        yield names
    finally:
        names.intersection_update(before)


def guard_floats(module: Any, names: Container[str]) -> dict[int, float]:
    """Guard on the values of these floats, and return those whose inputs can go, by their position."""
    return {
        at: guard_scalar(node.meta["example_value"].item_memo)
        for at, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if float_symbol(node) in names and all(user.target == "item" for user in node.users)
    }


def erase_floats(module: Any, values: dict[int, float]) -> None:
    """Put constants in the place of the inputs at these positions."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for at, value in values.items():
        for item in list(placeholders[at].users):
            item.replace_all_uses_with(value)
            module.graph.erase_node(item)
        module.graph.erase_node(placeholders[at])
    module.recompile()
