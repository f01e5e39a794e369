"""The tensor graph that front ends build and the planner cuts into groups, and the order to walk it in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.symbolic.dims import Shape

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Node:
    """One op and the tensor that it gives. The op's row in `ops.OPS` says what `attrs` and `dims` hold."""

    op: str
    inputs: tuple["Node", ...] = field(repr=False)
    dtype: DType
    shape: Shape
    attrs: tuple[int, ...] = ()
    dims: Shape = ()
    name: str = ""  # A source has its own name, and any other node that of the model's op which it came from.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> Any:
        """The number that a `const` node is filled with."""
        return np.array(self.attrs[0], f"u{self.dtype.size}").view(self.dtype.numpy)[()]


@dataclass(frozen=True)
class Partition:
    """Ops that run in a fallback library. Its outputs are `input` nodes, or None if only partitions use them."""

    library: str
    code: str  # The front end's `open_partition` takes this.
    ops: Mapping[str, int]
    inputs: Mapping[str, Node | None]
    outputs: Mapping[str, Node | None]
    stated_shapes: Mapping[str, Shape] = field(default_factory=dict)  # These are its outputs', with no dims unified.


@dataclass(frozen=True)
class Check:
    """What a call's data must satisfy. The call raises if it does not, whether or not an output depends on it."""

    failed: Node  # This int64 of rank 0 is 1 or 0.
    op: str  # This names the model's op that makes the demand.
    message: str  # It is empty for an index that is out of bounds.


@dataclass(frozen=True)
class Append:
    """The two parts of a tensor that is a past with new rows after it, as a decoder's cache is."""

    past: Node
    rows: Node
    axis: int
    check: Check | None = None  # The tensor is those two only in the calls that pass this.


@dataclass(frozen=True)
class Graph:
    """A model as our ops, with what it demands of its dims and of its data."""

    inputs: dict[str, Node]
    outputs: dict[str, Node]  # Those that a partition gives are left out.
    literals: dict[str, Array]  # This holds the contents of `literal` nodes, by name.
    constraints: Constraints
    partitions: Sequence[Partition] = ()  # They run in this order.
    output_names: Sequence[str] = ()  # With partitions, this lists all outputs in order.
    checks: Sequence[Check] = ()
    adds_masks: bool = False  # If so, adding -inf to a score of attention does not hide its key: a NaN stays one.
    appends: Mapping[Node, Append] = field(default_factory=dict)  # These are not spelled as concats.


def stored_as(node: Node) -> Node:
    """Return the node whose memory holds this one: outside a kernel, a reshape moves nothing."""
    return node.inputs[0] if node.op == "reshape" else node


def postorder(roots: Iterable[T], children: Callable[[T], Sequence[T]]) -> list[T]:
    """Return everything that the roots reach, children first. It does not recurse, since graphs can be deep."""
    done: dict[T, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            done[item] = None
        elif item not in done:
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(children(item)))
    return list(done)


def constants_among(order: Sequence[Node]) -> set[Node]:
    """Return the nodes that are known at load. `order` has each node after its operands."""
    found: set[Node] = set()
    for node in order:
        is_fixed = node.op != "input" and all(map(dims.is_static, (*node.shape, *node.dims)))
        if is_fixed and found.issuperset(node.inputs):
            found.add(node)
    return found


def topological(roots: Iterable[Node]) -> list[Node]:
    """Return the nodes under the roots, each after its operands."""
    return postorder(roots, lambda node: node.inputs)
