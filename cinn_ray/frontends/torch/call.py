"""One use of an ATen op, as its converter sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cinn_ray.dtypes import DType
from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.keyed_builder import KeyedBuilder
from cinn_ray.frontends.torch.sizes import FxNode, TensorType
from cinn_ray.graph.node import Node
from cinn_ray.symbolic.dims import Shape


@dataclass(frozen=True)
class Call:
    """One FX node being converted, with the builder and the types of its results."""

    g: KeyedBuilder
    node: FxNode
    results: Sequence[TensorType]  # PyTorch's tracing found these.

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    def cast(self, x: Node, dtype: DType) -> Node:
        """Cast as PyTorch does. A float that a narrow integer cannot hold wraps, where our cast would saturate."""
        wraps = x.dtype.is_float and dtype.is_integer and (dtype.size < 4 or dtype is DType.U32)
        return self.g.cast(self.g.cast(x, DType.I64) if wraps else x, dtype)

    def tensor(self, value: Any, dtype: DType) -> Node:
        """Return a tensor, a number or a dim as a node of this type."""
        if isinstance(value, Node):
            return self.cast(value, dtype)
        if isinstance(value, complex):
            raise UnsupportedError("complex numbers are not compiled")
        if not isinstance(value, int | float):
            return self.g.dim(value, dtype)
        try:
            return self.g.const(value, dtype)
        except (OverflowError, ValueError) as error:
            raise UnsupportedError(f"{value} does not fit {dtype}") from error

    def promoted(self, value: Any) -> Node:
        """Return an operand rounded to the result's type, and then widened to the type that computes it."""
        return self.g.cast(self.tensor(value, self.dtype), self.dtype.compute)


# A converter takes a Call and then every argument of the op's schema. What it returns is cast and reshaped to the
# results' types, so no converter deals with `keepdim`, or with a `dtype` that only the result has.
Converter: TypeAlias = Callable[..., Node | Sequence[Node]]
