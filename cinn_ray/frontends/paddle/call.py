"""What a converter sees of one Paddle op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.paddle.program import Op
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

Value: TypeAlias = Node | list[Node]


@dataclass(frozen=True)
class Call:
    """One Paddle op with its operands as our nodes. `call[i]` is an operand that must be one tensor."""

    op: Op
    inputs: Sequence[Value | None]
    folder: Folder
    # It returns the values of a tensor that decides a shape. The flag says whether scalar inputs may become dims.
    contents: Callable[[Node, bool], Array]
    random_key: Callable[[int], Node]  # It derives a new key from the op's seed.

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        if node is None:
            raise ModelError(f"its operand {position} is missing")
        return node

    def optional(self, position: int) -> Node | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(value, list):
            raise ModelError(f"its operand {position} must be one tensor, but is a list")
        return value

    def tensors(self, position: int) -> list[Node]:
        """Return an operand that is a list of tensors. A lone tensor counts as a list of one."""
        value = self.inputs[position]
        return value if isinstance(value, list) else [self[position]]

    @property
    def dtype(self) -> DType:
        """The type that the program states for its result."""
        if self.op.type is None:
            raise UnsupportedError("its result is not a dense tensor of a supported type")
        return self.op.type.dtype

    def get(self, name: str, default: Any = None) -> Any:
        """Return an optional attribute."""
        return self.op.attributes.get(name, default)

    def need(self, name: str) -> Any:
        """Return a required attribute."""
        if name not in self.op.attributes:
            raise ModelError(f"its attribute {name!r} is missing")
        return self.op.attributes[name]

    def values(self, position: int) -> list[Dim]:
        """Return sizes or bounds, which come as one tensor or as a list of scalars."""
        return [value for node in self.tensors(position) for value in self.contents(node, True).ravel().tolist()]

    def constants(self, position: int) -> list[Dim]:
        """Return an operand that decides more than sizes, so that each value needs a plan of its own."""
        return [value for node in self.tensors(position) for value in self.contents(node, False).ravel().tolist()]

    def integers(self, position: int) -> list[int]:
        """Return an operand's values, which must be constants."""
        values = self.constants(position)
        if not all(isinstance(value, int | float) for value in values):
            raise UnsupportedError(f"its operand {position} depends on a dynamic dim")
        return list(map(int, values))

    def integer(self, position: int) -> int:
        (value,) = self.integers(position)
        return value

    def size(self, position: int) -> Dim:
        """Return an operand that is one count. Paddle writes some counts as floats."""
        (value,) = self.values(position)
        return dims.canonical(value)


def scalar(g: GraphBuilder, node: Node, dtype: DType) -> Node:
    """Return a tensor of one element as a scalar of this type. Paddle passes most numbers so, in any type."""
    return g.cast(g.reshape(node, []), dtype)


def number(g: GraphBuilder, value: float, dtype: DType) -> Node:
    """Return an attribute's value as a scalar, converted as a cast converts it."""
    return g.cast(g.const(value, DType.I64 if isinstance(value, int) else DType.F64), dtype)


# A converter returns the op's first result, or a tuple of them all. A list of tensors counts as one result.
Converter: TypeAlias = Callable[[GraphBuilder, Call], Value | tuple[Node, ...]]
