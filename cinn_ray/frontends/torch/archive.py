"""A file from `torch.export.save`: its program as JSON, and its weights. Reading them needs no PyTorch."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError
from cinn_ray.frontends.source import ReadWeight, RunPiece, Source

if TYPE_CHECKING:
    from cinn_ray.graph.node import Graph

_SCALAR_TYPES = {
    1: DType.U8, 2: DType.I8, 3: DType.I16, 4: DType.I32, 5: DType.I64, 6: DType.F16, 7: DType.F32, 8: DType.F64,
    12: DType.BOOL, 13: DType.BF16, 28: DType.U16, 34: DType.U32, 35: DType.U64,
}  # fmt: skip


class Archive(Source):
    def __init__(self, path: str | os.PathLike[str], allows_fallback: bool = True) -> None:
        self.label, self.allows_fallback = os.fspath(path), allows_fallback
        self.payloads: dict[str, Any] = {}  # Parameters, buffers and constants, by name.
        with self._reading():
            self._zip = zipfile.ZipFile(path)  # Kept open, so that a file put in its place changes nothing.
            root = self._zip.namelist()[0].partition("/")[0]
            self.program = json.loads(self._zip.read(f"{root}/models/model.json"))
            for kind in ("weights", "constants"):
                folder = f"{root}/data/{kind}"
                for name, entry in json.loads(self._zip.read(f"{folder}/model_{kind}_config.json"))["config"].items():
                    self.payloads[name] = entry | {"path_name": f"{folder}/{entry['path_name']}"}

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(_essence(self.program), sort_keys=True).encode()).hexdigest()

    def read(self, name: str) -> Array:
        """A copy. The file holds a tensor's whole storage, which others may share."""
        with self._reading():
            meta = self.payloads[name]["tensor_meta"]
            dtype = _SCALAR_TYPES[meta["dtype"]].numpy
            shape = [size["as_int"] for size in meta["sizes"]]
            if 0 in shape:
                return np.empty(shape, dtype)
            strides = [stride["as_int"] * dtype.itemsize for stride in meta["strides"]]
            offset = meta["storage_offset"]["as_int"] * dtype.itemsize
            return np.ndarray(shape, dtype, self._zip.read(self.payloads[name]["path_name"]), offset, strides).copy()

    def graph(self, read_weight: ReadWeight) -> "Graph":
        self._require_torch("Compiling")
        from cinn_ray.frontends.torch.exported import import_program

        graph, self.ranges = import_program(self)
        return graph

    def open_piece(self, code: str, threads: int) -> RunPiece:
        self._require_torch("Running some ops of")
        from cinn_ray.frontends.torch.pieces import open_piece

        return open_piece(code, self.label)

    def _require_torch(self, purpose: str) -> None:
        if not find_spec("torch"):
            raise ModelError(f"{purpose} {self.label} needs PyTorch. Install it: pip install 'cinn-ray[torch]'")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(f"Cannot read {self.label}: {error.strerror}.") from error
        except (zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.label} is not a file from torch.export.save, or is damaged or from an older PyTorch ({error}). "
                "Export the model again."
            ) from error


def _essence(value: Any) -> Any:
    """Without stack traces, which hold paths, and without the sizes of the example inputs."""
    if isinstance(value, dict):
        is_node = isinstance(value.get("target"), str) or isinstance(value.get("module_call_graph"), list)
        dropped = "metadata" if is_node else "hint" if "expr_str" in value else None  # A tensor may have either name.
        return {key: _essence(each) for key, each in value.items() if key != dropped}
    return list(map(_essence, value)) if isinstance(value, list) else value
