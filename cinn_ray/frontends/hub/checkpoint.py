"""A model's safetensors, in one file or in shards. The safetensors library would map them, which `ModelFile` avoids."""

import json
from collections.abc import Iterator
from math import prod
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.repository import Folder, Repository
from cinn_ray.frontends.model_file import FileRange, ModelFile, aligned_empty, read_array, read_rows

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {dtype.name: dtype for dtype in DType}  # The format spells the types as we do.
_LENGTH_BYTES = 8
_MAX_JSON_BYTES = 100_000_000  # This is the format's limit for a header.


class StoredTensor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    data: FileRange

    def read(self, dtype: DType) -> Array:
        """Return the tensor as `dtype`, which is its own type or float32."""
        if dtype is self.dtype:
            return read_array(self.data, self.shape, dtype.numpy)
        values, start = aligned_empty(self.shape, dtype.numpy), 0
        for block in self.lend(dtype, self.shape[0] if self.shape else 1):
            values.reshape(-1)[start : start + block.size] = block.reshape(-1)
            start += block.size
        return values

    def lend(self, dtype: DType, rows: int) -> Iterator[Array]:
        if self.dtype is DType.BF16:  # Its bits spare the slow import of numpy's bfloat16.
            blocks = read_rows(self.data, rows, DType.U16.numpy)
            if dtype is DType.BF16:
                return blocks
            return (np.left_shift(block, 16, dtype=np.uint32).view(np.float32) for block in blocks)
        return (block.astype(dtype.numpy, copy=False) for block in read_rows(self.data, rows, self.dtype.numpy))


class Checkpoint:
    """The tensors of a model by name. Opening one reads only the files' headers."""

    def __init__(self, place: Folder | Repository, named: object = None) -> None:
        """Open the file or the index that the config has `named`, or else the one with the usual name."""
        self.files: list[ModelFile] = []
        self.tensors: dict[str, StoredTensor] = {}
        first = place.find(_WHOLE, _INDEX) if named is None else _find_named(place, str(named))
        if not first:
            raise ModelError(
                f"{place.label} has neither {_WHOLE} nor {_INDEX}, and pickled weights are never read. If it holds an "
                ".onnx or a .pt2 file, add that file's path to the name. Otherwise load the model with transformers, "
                "and give the folder that its save_pretrained writes."
            )
        if first.suffix == ".safetensors":
            self._add(first)
            return
        self.files.append(ModelFile(first))
        shards = read_json(self.files[0], first).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise ModelError(f"{first} has no weight_map from tensors to files. Save the model again.")
        for name in sorted(set(shards.values())):
            if not (shard := place.find(name)):
                raise ModelError(f"{place.label} lacks {name}, which its {first.name} lists. Copy the model again.")
            self._add(shard)

    def _add(self, path: Path) -> None:
        self.files.append(ModelFile(path))
        try:
            found = _read_header(self.files[-1].whole, path)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ModelError(
                f"{path} is no safetensors file, or is damaged ({error}). Delete it, or copy it again."
            ) from error
        if twice := found.keys() & self.tensors.keys():
            raise ModelError(f"{path} and another shard both hold {min(twice)!r}. Save the model again.")
        self.tensors |= found


def _find_named(place: Folder | Repository, name: str) -> Path:
    if name.endswith((".safetensors", ".safetensors.index.json")) and (path := place.find(name)):
        return path
    raise ModelError(
        f"The config of {place.label} gives {name!r} as its transformers_weights, which is not among its safetensors "
        "files. Mend the config, or save the model again."
    )


def read_json(file: ModelFile, path: Path) -> dict[str, Any]:
    try:
        found = json.loads(bytes(file.whole[:_MAX_JSON_BYTES]))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend it, or copy it again.") from error
    if not isinstance(found, dict):
        raise ModelError(f"{path} does not hold a JSON object. Mend it, or copy it again.")
    return found


def _read_header(whole: FileRange, path: Path) -> dict[str, StoredTensor]:
    length = int.from_bytes(bytes(whole[:_LENGTH_BYTES]), "little")
    if length > _MAX_JSON_BYTES:
        raise ValueError("it has no header")
    end_of_header, tensors = _LENGTH_BYTES + length, {}
    _check_size(whole, end_of_header, path)
    for name, entry in json.loads(bytes(whole[_LENGTH_BYTES:end_of_header])).items():
        if name == "__metadata__":
            continue
        if not (dtype := _DTYPES.get(entry["dtype"])):
            raise ModelError(
                f"{name!r} in {path} is of type {entry['dtype']}, which is not compiled. Use a checkpoint that is not "
                "quantized."
            )
        shape, (start, end) = tuple(map(index, entry["shape"])), map(index, entry["data_offsets"])
        if min((start, *shape)) < 0 or end - start != prod(shape) * dtype.size:
            raise ValueError(f"the bytes of {name!r} do not fit its shape")
        _check_size(whole, end_of_header + end, path)
        tensors[name] = StoredTensor(dtype, shape, whole[end_of_header + start : end_of_header + end])
    return tensors


def _check_size(whole: FileRange, end: int, path: Path) -> None:
    if end > len(whole):
        raise ModelError(
            f"{path} is cut off: it has {len(whole):,} bytes, and its header tells of at least {end:,}. Delete "
            f"{path.resolve() if path.is_symlink() else 'it'}, and download or copy it again."
        )
