"""An ONNX model as its graph and its weights, separated without the onnx package.

Importing onnx takes longer than everything else that `load` does, and its parser copies every weight twice.
"""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.formats.records import OPTION_DIGITS, UNNAMED
from cinn_ray.frontends.file_signatures import describe_other_file, is_text
from cinn_ray.frontends.model_file import Data, ModelFile
from cinn_ray.frontends.onnx.external_data import ExternalFiles
from cinn_ray.frontends.onnx.fields import GRAPH_NODE, MODEL_GRAPH, NODE_OUTPUT
from cinn_ray.frontends.onnx.messages import Message, placeholder_axes
from cinn_ray.frontends.onnx.stored_tensors import TensorReader
from cinn_ray.frontends.onnx.stripping import StrippedModel
from cinn_ray.frontends.onnx.weight_restoring import WeightRestorer
from cinn_ray.frontends.source import FED, ModelSource, Source


class StrippedSource(Source):
    """The part of `OnnxSource` that the importer reads. `graph_bytes` is the model without its weights."""

    def __init__(self, source: ModelSource, allows_fallback: bool = True, denied: Collection[str] = ()) -> None:
        self.allows_fallback, self.denied = allows_fallback, sorted(set(denied))
        file, files = None, None
        if isinstance(source, str | os.PathLike):
            self.label, file = os.fspath(source), ModelFile(Path(source))
            self._files = [file]
            data: Data = file.whole
        elif hasattr(source, "SerializeToString"):
            self.label, data = UNNAMED, memoryview(source.SerializeToString())
        else:
            raise ModelError(f"A model is the path of a file or a ModelProto, not a {type(source).__name__}.")
        try:
            stripped = StrippedModel(data, self.label)
        except (IndexError, ValueError, RecursionError) as error:
            raise _not_onnx(data, self.label) from error
        self.graph_bytes, self.tensors, self._digest = stripped.model, stripped.tensors, stripped.digest
        self.defaults, self.inner_bytes = stripped.defaults, stripped.inner_bytes
        self.four_bit_types, self._integers = stripped.four_bit_types, stripped.integer_inputs
        self.integer_inputs = [name for name in self._integers if name not in self.tensors]
        self.onnx_interface = bytes(stripped.interface)
        self._ops_with_weights = list(dict.fromkeys(stripped.ops_with_weights))
        parts = [part for tensor in self.tensors.values() for part in tensor.sparse or [tensor]]
        if file and (external := [part.external for part in parts if part.external]):
            files = ExternalFiles(Path(self.label), external)
            self._files = [file, *files.opened]
        self.absent_files = files.absent if files else []  # Its tensors name these, and they could not be opened.
        self._reader: TensorReader | None = TensorReader(self.tensors, self.label, files)

    @property
    def graph_key(self) -> str:
        """The model's digest. Denied ops and fed defaults change only its first digits, so the rest names the file."""
        options = [*self.denied, *(name + FED for name in self.fed)]
        digest = hashlib.sha256(" ".join(options).encode()).hexdigest()
        return digest[:OPTION_DIGITS] + self._digest[OPTION_DIGITS:] if options else self._digest

    @property
    def fed(self) -> list[str]:
        """The initializers that calls replace with inputs of their own. They are no longer among the tensors."""
        return [name for name in self.defaults if name + FED in self.specialized_values]

    def specialized(self, values: Mapping[str, Array]) -> Self:
        source = super().specialized(values)
        if fed := set(source.fed):
            source.tensors = {name: tensor for name, tensor in self.tensors.items() if name not in fed}
            source.integer_inputs = [name for name in self._integers if name not in source.tensors]
        return source

    @property
    def weight_names(self) -> Sequence[str]:
        return list(self.tensors)

    def read(self, name: str) -> Array:
        assert self._reader, "once it is detached, its weights are held"
        return self._reader.read(name)

    def lend(self, name: str, rows: int) -> Iterator[Array]:
        assert self._reader, "once it is detached, its weights are held"
        return self._reader.lend(name, rows)

    def check(self, name: str) -> None:
        """Raise unless all of a weight's data is there."""
        if self._reader:
            self._reader.check(name)

    def digest(self, name: str) -> str:
        """Return a weight's digest, or "" if a stored plan asks for a specialized value that is not given."""
        return super().digest(name) if name in self.tensors or name in self.specialized_values else ""

    @property
    def dim_aliases(self) -> Mapping[str, Sequence[str]]:
        return placeholder_axes(Message(memoryview(self.graph_bytes)).message(MODEL_GRAPH))

    @property
    def computed_tensors(self) -> frozenset[str]:
        nodes = Message(memoryview(self.graph_bytes)).message(MODEL_GRAPH).messages(GRAPH_NODE)
        return frozenset(name for node in nodes for name in node.texts(NODE_OUTPUT))

    def detach(self) -> None:
        super().detach()
        self._reader = None
        for tensor in self.tensors.values():
            tensor.payload, tensor.sparse = [], None

    @property
    def restorer(self) -> WeightRestorer:
        return WeightRestorer(self.tensors, self.read)


def _not_onnx(data: Data, label: str) -> ModelError:
    """Return the error for a file that does not parse, which says what it is if that can be told."""
    if other := describe_other_file(data):
        return ModelError(f"{label} is not an ONNX model. {other}")
    if is_text(data):
        return ModelError(f"{label} is not an ONNX model. It is a text file. Give the binary .onnx file.")
    return ModelError(f"{label} is not an ONNX model, or is cut short. Copy or export it again.")
