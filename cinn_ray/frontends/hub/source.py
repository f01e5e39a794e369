"""A config and its safetensors as a `Source`. Only `graph` imports PyTorch and transformers."""

import hashlib
import json
from collections.abc import Iterator
from copy import copy
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub import matching
from cinn_ray.frontends.hub.checkpoint import Checkpoint, StoredTensor, read_json
from cinn_ray.frontends.hub.repository import Folder, Repository
from cinn_ray.frontends.model_file import ModelFile, Stamp
from cinn_ray.frontends.source import ReadWeight, RunPartition, Source
from cinn_ray.util.installation import lacking

if TYPE_CHECKING:
    from cinn_ray.frontends.hub.importer import ImportedModel
    from cinn_ray.graph.node import Graph

CONFIG = "config.json"


class HubSource(Source):
    """A model whose code is that of transformers, and whose partitions run in PyTorch."""

    hides_cache = True

    def __init__(self, place: Folder | Repository, allows_fallback: bool = True) -> None:
        self.label, self._allows_fallback = place.label, allows_fallback
        if not (path := place.find(CONFIG)):
            raise ModelError(
                f"{self.label} has no {CONFIG}, so it is no model of transformers. If it holds an .onnx or a .pt2 "
                "file, add that file's path to the name."
            )
        self.location, self._config_file = place.location, ModelFile(path)
        self._config = read_json(self._config_file, path)
        if not isinstance(self._config.get("architectures") or [], list):
            raise ModelError(f"In {path}, architectures must be a list of the names of classes.")
        self._keeps_half_type = True
        # Its copies share these. The checkpoint opens late, so that an unknown architecture costs no download.
        self._checkpoint = cache(partial(Checkpoint, place, self._config.get("transformers_weights")))
        self._by_plain_name = cache(self._index)
        self._imported = cache(self._import)

    @property
    def graph_key(self) -> str:
        """A digest of the model's class. Each plan has the rest among its constants, as conditions."""
        names = ["transformers", self._config.get("model_type"), self._config.get("architectures")]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest()

    def value(self, name: str) -> Array:
        return np.array(matching.holds(name, self._config, self._checkpoint().tensors))

    def read(self, name: str) -> Array:
        tensor, dtype = self._find(name)
        return tensor.read(dtype)

    def read_bits(self, name: str) -> Array:
        tensor, dtype = self._find(name)
        return tensor._replace(dtype=DType.U16).read(DType.U16) if dtype is DType.BF16 else tensor.read(dtype)

    def lend(self, name: str, rows: int) -> Iterator[Array]:
        tensor, dtype = self._find(name)
        return tensor.lend(dtype, rows)

    def graph(self, read_weight: ReadWeight) -> "Graph":
        imported = self._imported()
        half = matching.half_type(self._checkpoint().tensors) if self._keeps_half_type else None
        for condition in imported.conditions:
            read_weight(condition)  # The plan then holds it among its constants.
        if half:
            read_weight(matching.matrices_condition(half))
        self.ranges, self.optional_inputs = imported.interface.ranges, imported.interface.optional
        return imported.with_matrices_in(half) if half else imported.graph

    def variants(self) -> list[Source]:
        """If the checkpoint has a half type, return the float32 source, whose plan serves fine-tunes of any type."""
        if not matching.half_type(self._checkpoint().tensors):
            return []
        widened = copy(self)
        widened._keeps_half_type = False
        return [widened]

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return tuple(file.stamp for file in (self._config_file, *self._checkpoint().files))

    def check_files(self) -> None:
        for file in (self._config_file, *self._checkpoint().files):
            file.check_in_place()

    def open_partition(self, code: str, threads: int) -> RunPartition:
        self._require("Running some ops of", "torch")
        from cinn_ray.frontends.torch.partitions import open_partition

        return open_partition(code, self.label)

    def _import(self) -> "ImportedModel":
        self._require("Compiling", "torch", "transformers")
        from cinn_ray.frontends.hub.importer import import_model

        return import_model(self._config, self._checkpoint, self.label, self._allows_fallback)

    def _require(self, purpose: str, *packages: str) -> None:
        if absent := lacking(*packages):
            raise ModelError(
                f"{purpose} {self.label} needs {' and '.join(absent)}. Install that: pip install 'cinn-ray[hub]'"
            )

    def _find(self, name: str) -> tuple[StoredTensor, DType]:
        weight = matching.WeightName.parse(name)
        return self._by_plain_name(weight.prefix)[weight.name], DType(weight.dtype)

    def _index(self, prefix: str) -> dict[str, Any]:
        return {matching.plain_name(name, prefix): tensor for name, tensor in self._checkpoint().tensors.items()}
