"""A saved Paddle model: NAME.json, and NAME.pdiparams unless it has no weights."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.frontends.model_file import Data, FileChangedError, ModelFile, read_array, read_rows
from cinn_ray.frontends.paddle.corrections import corrected_ops
from cinn_ray.frontends.paddle.parameters import find_payloads
from cinn_ray.frontends.paddle.program import PARAMETER, TensorType, parse_program
from cinn_ray.frontends.source import ReadWeight, Source, check_node_count
from cinn_ray.util.files import is_file

if TYPE_CHECKING:
    from cinn_ray.graph.node import Graph

_SAVE = "paddle.jit.save(layer, NAME, input_spec) under Paddle 3, which writes NAME.json and NAME.pdiparams"


class PaddleSource(Source):
    """A model from `paddle.jit.save`. It has no fallback, so we must compile all of its ops."""

    def __init__(self, prefix: str, suffix: str) -> None:
        """Open the files at a prefix. `suffix` is that of the file that the user named, if any."""
        self.label = f"{prefix}.json"
        if suffix == ".pdparams":
            raise ModelError(
                f"{prefix}{suffix} is a checkpoint, which has no program. Load it into its layer, and call {_SAVE}."
            )
        if suffix == ".pdmodel" or (not is_file(self.label) and is_file(f"{prefix}.pdmodel")):
            raise ModelError(f"{prefix}.pdmodel is in the format of Paddle 2. Save the model again with {_SAVE}.")
        program = ModelFile(Path(self.label))
        self._files = [program]
        self._text = bytes(program.whole)
        self.ops = parse_program(self._text, self.label)
        check_node_count(len(self.ops), self.label)
        self._types: dict[str, TensorType] = {}
        for op in self.ops:
            if op.name == PARAMETER:
                if op.type is None:
                    raise ModelError(f"Weight {op.attributes['name']!r} of {self.label} has an unsupported type.")
                self._types[op.attributes["name"]] = op.type
        inputs = (op for op in self.ops if op.name == "data")
        self.integer_inputs = [op.attributes["name"] for op in inputs if op.type and op.type.dtype.is_integer]
        self._payloads = self._open_weights(Path(f"{prefix}.pdiparams")) if self._types else {}

    @property
    def graph_key(self) -> str:
        return hashlib.sha256(self._text).hexdigest()

    @property
    def weight_names(self) -> Sequence[str]:
        return list(self._types)

    def read(self, name: str) -> Array:
        stored = self._types[name]
        return read_array(self._payloads[name], stored.shape, stored.dtype.numpy)

    def lend(self, name: str, rows: int) -> Iterator[Array]:
        return read_rows(self._payloads[name], rows, self._types[name].dtype.numpy)

    def digest(self, name: str) -> str:
        """Return a weight's digest, or "" if a stored plan asks for a specialized value that is not given."""
        return super().digest(name) if name in self._types or name in self.specialized_values else ""

    def corrected_ops(self) -> list[str]:
        return list(dict.fromkeys(corrected_ops(self.ops)))

    def detach(self) -> None:
        super().detach()
        self._payloads.clear()

    def graph(self, read_weight: ReadWeight) -> "Graph":
        from cinn_ray.frontends.paddle.reader import Reader

        return Reader(self.ops, self, read_weight).read()

    def _open_weights(self, path: Path) -> dict[str, Data]:
        file = ModelFile(path)
        self._files = [*self._files, file]
        try:
            return find_payloads(file.whole, self._types)
        except FileChangedError:
            raise
        except ModelError as error:
            raise ModelError(
                f"{path} {error}. It is damaged, or was not saved together with {self.label}; copy or save both again."
            ) from error
