"""The graph that a Group and its tensors add to, and how a user's arguments become its sizes, axes and types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, suggest
from cinn_ray.frontends.keyed_builder import KeyedBuilder
from cinn_ray.graph.node import Node
from cinn_ray.limits import MAX_COUNT
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

Size: TypeAlias = int | str
Axes: TypeAlias = int | Sequence[int] | None

_MAX_SHOWN_BITS = 256


class Draft(KeyedBuilder):
    """The builder behind a Group, which checks a user's arguments and hides sympy from them."""

    def __init__(self) -> None:
        super().__init__()
        self._spelled: dict[str, Dim] = {}

    @contextmanager
    def step(self, name: str, *operands: object) -> Iterator[None]:
        """Name the operation being built, in the nodes that it makes and in any error."""
        self.constraints.origin = name
        try:
            yield
        except (ModelError, OverflowError) as error:  # Python's integers can be too large for any type.
            subject = f" of {' and '.join(map(_shown, operands))}" if operands else ""
            raise ModelError(f"Cannot build {name}{subject}: {error}.") from None

    def spell(self, node: Node) -> tuple[Size, ...]:
        """Return a node's shape without sympy. A dynamic size is a text that `size` takes back."""
        shape = self.shape(node)
        self._spelled |= {str(dim): dim for dim in shape if not dims.is_static(dim)}
        return tuple(dim if dims.is_static(dim) else str(dim) for dim in shape)

    def size(self, size: object) -> Dim:
        """Return the dim for a number, a dim's name, or a text that `spell` gave."""
        if not isinstance(size, str):
            return whole_number(size, "a size is a whole number or the name of a dim")
        known = {symbol.name: symbol for symbol in self.constraints.symbols} | self._spelled
        if size not in known:
            raise ModelError(f"no input has a dim {size!r}.{suggest(size, known)}".removesuffix("."))
        return self.constraints.resolve(known[size])

    def sizes(self, given: Sequence[object]) -> list[Dim]:
        return list(map(self.size, unpacked(given)))

    def number(self, value: object, dtype: DType) -> Node:
        """Return a Python number as a constant of a tensor's type, or raise if that cannot hold it."""
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, int | float):
            raise ModelError(f"a {type(value).__name__} is no tensor or number; pass arrays through Group.weight")
        if not dtype.is_float and (isinstance(value, float) or not dtype.limits[0] <= value <= dtype.limits[1]):
            raise ModelError(f"{_shown(value)} is no {dtype}; convert the tensor with astype")
        return self.const(value, dtype)


def _shown(operand: object) -> str:
    is_long = isinstance(operand, int) and operand.bit_length() > _MAX_SHOWN_BITS
    return "a very large integer" if is_long else repr(operand)


def unpacked(arguments: Sequence[Any]) -> Sequence[Any]:
    """Return variadic arguments as one sequence. As in numpy, `f(2, 3)` and `f((2, 3))` are the same."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments


def whole_number(value: object, rule: str) -> int:
    """Return an integer argument, or raise an error that quotes the rule which it breaks."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ModelError(f"{rule}, not {value!r}")
    if abs(int(value)) > MAX_COUNT:
        raise ModelError(f"{rule}, of at most 64 bits")
    return int(value)


def read_axes(axes: Axes, rank: int) -> list[int]:
    listed = range(rank) if axes is None else unpacked([axes])
    return [whole_number(axis, "an axis is a whole number") for axis in listed]


def read_dtype(dtype: Any) -> DType:
    """Return our type for a name, or for one of numpy's types."""
    try:
        return DType(dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    except (TypeError, ValueError):
        raise ModelError(f"{dtype!r} is none of the types {', '.join(DType)}") from None
