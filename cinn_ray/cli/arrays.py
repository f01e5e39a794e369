"""Arrays in .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import UsageError


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is not an .npz file of arrays ({error}). Write it with numpy.savez(path, name=array)."
        ) from error
    # The format has no name for bfloat16, so numpy saves it as pairs of raw bytes.
    return {name: array.view(DType.BF16.numpy) if array.dtype == "V2" else array for name, array in arrays.items()}


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """The fallback can give sequences, whose members become NAME.0 and so on, and strings."""
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            arrays |= as_arrays({f"{name}.{position}": member for position, member in enumerate(value)})
        elif isinstance(value, np.ndarray):
            arrays[name] = value.astype(str) if value.dtype == object else value
        else:
            raise UsageError(
                f"Output {name!r} is no tensor, so an .npz file cannot hold it. Run the model from Python."
            )
    return arrays


def write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    # numpy.savez takes names as keywords, where an output called "file" would collide with its own.
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
