"""The files beside an ONNX model that hold its weights."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from cinn_ray.errors import ModelError
from cinn_ray.frontends.model_file import FileRange, ModelFile

_MAX_NUMBER_LENGTH = 20
_MAX_OPEN_FILES = 16  # A model may have a file for each tensor, and more of those than a process may open.


class ExternalFiles:
    """The data files that a model's tensors name, which must lie inside its folder."""

    def __init__(self, model: Path, tensors: Iterable[Mapping[str, str]]) -> None:
        """Open all the files now, so that the weights are those of one moment, however late they are read."""
        self._folder = model.absolute().parent
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        self._roots = Path(os.path.realpath(self._folder)), Path(os.path.realpath(model)).parent
        self._files: dict[str, ModelFile] = {}
        locations = dict.fromkeys(entries.get("location", "") for entries in tensors)
        for location in locations:
            with suppress(ModelError):  # It is reported only if a weight in it is needed.
                self._files[location] = self._open(location, "A weight")
        self.absent = [location for location in locations if location not in self._files]

    @property
    def opened(self) -> list[ModelFile]:
        return list(self._files.values())

    def byte_range(self, entries: Mapping[str, str], size: int | None, weight: str) -> FileRange:
        """Return the bytes that a tensor's external_data entries name.

        `size` is the length that its type and shape imply, if that is known. `weight` is what errors call it.
        """
        location = entries.get("location", "")
        if location not in self._files:
            self._open(location, weight)
            raise ModelError(f"{weight} is in {location}, which came after the model was opened. Try again.")
        data = self._files[location].whole
        start = _number(entries, "offset", weight)
        implied_length = max(len(data) - start, 0) if size is None else size
        end = start + (_number(entries, "length", weight) or implied_length)
        if end > len(data):
            raise ModelError(
                f"{weight} ends at byte {end} of {location}, which has {len(data)}. That file is cut short "
                "or belongs to another export; copy both again."
            )
        return data[start:end]

    def _open(self, location: str, weight: str) -> ModelFile:
        path = self._locate(location, weight)
        try:
            return ModelFile(path, stays_open=len(self._files) < _MAX_OPEN_FILES)
        except ModelError as error:
            raise ModelError(f"{weight} is stored in a file that must lie beside it. {error}") from error

    def _locate(self, location: str, weight: str) -> Path:
        """Return a location's path, or raise if it leads outside the model's folder."""
        if not location or "\0" in location:
            raise ModelError(f"{weight} is stored in another file, but names none. Export the model again.")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(
                f"{weight} points outside the model's folder, at {location}. Save the model with its data beside it."
            )
        path = self._folder / location
        real = Path(os.path.realpath(path))
        if not any(map(real.is_relative_to, self._roots)):
            raise ModelError(
                f"{weight} is in {location}, a link that leads outside the model's folder, to {real}. Copy that file "
                "in its place, or keep the model beside it."
            )
        return path


def _number(entries: Mapping[str, str], key: str, weight: str) -> int:
    text = entries.get(key, "0").strip()
    if not text.isdecimal() or len(text) > _MAX_NUMBER_LENGTH:
        raise ModelError(f"{weight} has the {key} {text!r}, which is no number of bytes. Export the model again.")
    return int(text)
