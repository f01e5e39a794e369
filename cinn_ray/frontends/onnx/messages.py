"""The nodes and inputs of an encoded ONNX model, read without the onnx package."""

import re
from collections import defaultdict
from collections.abc import Iterator

from cinn_ray.frontends.model_file import Data
from cinn_ray.frontends.onnx import fields
from cinn_ray.frontends.protobuf_wire import read_fields, read_varints

# Exporters write these for a dim that has no name, so two axes with one of them need not have one size.
_PLACEHOLDER = re.compile(r"[\W_]*|-\d+|none|null|unk|unknown|dyn|dynamic|any", re.IGNORECASE)


def is_placeholder(dim: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(dim.strip()))


class Message:
    """A protobuf message, whose fields are asked for by number. A singular field has its last value."""

    def __init__(self, data: Data) -> None:
        self.values: defaultdict[int, list[Data]] = defaultdict(list)
        for number, value, _ in read_fields(data):
            self.values[number].append(value)

    def messages(self, number: int) -> list["Message"]:
        return list(map(Message, self.values[number]))

    def message(self, number: int) -> "Message":
        """Return a singular field's message. Protobuf merges its occurrences, if there are several."""
        return Message(memoryview(b"".join(map(bytes, self.values[number]))))

    def texts(self, number: int) -> list[str]:
        return [bytes(value).decode(errors="replace") for value in self.values[number]]

    def text(self, number: int) -> str:
        texts = self.texts(number)
        return texts[-1] if texts else ""

    def numbers(self, number: int) -> list[int]:
        unsigned = (each for value in self.values[number] for each in read_varints(value))
        return [each - 2**64 if each >= 2**63 else each for each in unsigned]

    def number(self, number: int) -> int:
        numbers = self.numbers(number)
        return numbers[-1] if numbers else 0


def graph_inputs(graph: Message) -> Iterator[tuple[str, int, list[str] | None]]:
    """Yield each input's name, its element type, and the names of its dims if it has a shape."""
    for value in graph.messages(fields.GRAPH_INPUT):
        tensor = value.message(fields.VALUE_TYPE).message(fields.TYPE_TENSOR)
        dims = [dim.text(fields.DIM_NAME) for dim in tensor.message(fields.TYPE_SHAPE).messages(fields.SHAPE_DIM)]
        has_shape = bool(tensor.values[fields.TYPE_SHAPE])
        yield value.text(fields.VALUE_NAME), tensor.number(fields.TYPE_ELEMENT), dims if has_shape else None


def placeholder_axes(graph: Message) -> dict[str, list[str]]:
    """Return, for each placeholder among the inputs' dims, the INPUT.AXIS of each place that has it."""
    found = defaultdict(list)
    for name, _, dims in graph_inputs(graph):
        for axis, dim in enumerate(dims or ()):
            if dim and is_placeholder(dim):
                found[dim].append(f"{name}.{axis}")
    return dict(found)
