"""What a converter sees of one ONNX node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.fields import ELEMENT_TYPES
from cinn_ray.frontends.onnx.quantized_values import QuantizedValues
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


@dataclass(frozen=True)
class Call:
    """One ONNX node with its inputs as our nodes. `call[i]` is an input that must be there."""

    opset: int
    inputs: Sequence[Node | None]
    attributes: dict[str, Any]
    outputs: Sequence[str]  # An output that is left out has an empty name.
    folder: Folder
    # Unlike the folder's, this may raise NeedsSpecialization. The flag says whether scalar inputs may become dims.
    contents: Callable[[Node, bool], Array | None]
    input_names: Sequence[str]
    quantized: QuantizedValues

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        if node is None:
            raise ModelError(f"its input {position} is missing")
        return node

    @property
    def operands(self) -> list[Node]:
        """All the inputs of a variadic op, of which there must be at least one."""
        return [self[position] for position in range(max(1, len(self.inputs)))]

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def bits(self, position: int) -> int:
        """Return the width of an input's elements in the model. Its node holds those of 4 bits in 8."""
        return 4 if self.input_names[position] in self.quantized.four_bit else 8 * self[position].dtype.size

    def get(self, name: str, default: Any = None) -> Any:
        """Return an optional attribute."""
        return self.attributes.get(name, default)

    def need(self, name: str) -> Any:
        """Return a required attribute."""
        if name not in self.attributes:
            raise ModelError(f"its attribute {name!r} is missing")
        return self.attributes[name]

    def choice(self, name: str, default: str, *others: str) -> str:
        """Return an attribute that names one of a few modes. ONNX's checker takes any text for it."""
        given: str = self.get(name, default.encode()).decode(errors="replace")
        if given != default and given not in others:
            raise ModelError(f"its {name} must be {', '.join([default, *others[:-1]])} or {others[-1]}, not {given!r}")
        return given

    def values(self, position: int, attribute: str = "") -> list[Dim]:
        """Return the contents of an input that decides a shape, or the attribute that older opsets have for it."""
        if attribute in self.attributes:
            return list(self.attributes[attribute])
        return self._read(position, True)

    def constants(self, position: int) -> list[Dim]:
        """Return the contents of an input that decides more than sizes, so that each value needs a plan of its own."""
        return self._read(position, False)

    def _read(self, position: int, as_dims: bool) -> list[Dim]:
        contents = self.contents(self[position], as_dims)
        if contents is None:
            raise UnsupportedError(f"its input {position} decides a shape, and depends on the values of a tensor")
        return list(contents.ravel().tolist())

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """Return constants such as axes, which older opsets give as an attribute, or None if they are left out."""
        if self.optional(position) is None:
            return self.attributes.get(attribute)
        values = self.constants(position)
        if not all(map(dims.is_static, values)):
            raise UnsupportedError(f"its input {position} depends on a dynamic dim")
        return values


Converter: TypeAlias = Callable[[GraphBuilder, Call], Node | Sequence[Node | None]]  # None is not compiled.


def element_type(code: int) -> DType:
    """Return our type for one of ONNX's codes."""
    if code not in ELEMENT_TYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise UnsupportedError(f"its element type {name} is not supported; the supported ones are {', '.join(DType)}")
    return ELEMENT_TYPES[code]
