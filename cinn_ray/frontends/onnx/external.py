"""The files beside an ONNX model that hold its weights."""

import os
from collections.abc import Mapping
from pathlib import Path

from cinn_ray.errors import ModelError
from cinn_ray.frontends.wire import map_file

_LONGEST_NUMBER = 20


class ExternalFiles:
    def __init__(self, model: Path) -> None:
        self.folder = model.absolute().parent
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        self._roots = Path(os.path.realpath(self.folder)), Path(os.path.realpath(model)).parent
        self._maps: dict[str, memoryview] = {}

    def whole(self, entries: Mapping[str, str], weight: str) -> memoryview:
        """The file that a weight is in. `weight` is what to call it."""
        location = entries.get("location", "")
        if location not in self._maps:  # Each map holds a descriptor.
            path = self._locate(location, weight)
            try:
                self._maps[location] = map_file(path)
            except ModelError as error:
                raise ModelError(f"{weight} is stored in a file that must lie beside it. {error}") from error
        return self._maps[location]

    def part(self, entries: Mapping[str, str], weight: str) -> memoryview:
        data = self.whole(entries, weight)
        start = _number(entries, "offset", 0, weight)
        end = start + _number(entries, "length", max(len(data) - start, 0), weight)
        if end > len(data):
            raise ModelError(
                f"{weight} ends at byte {end} of {entries['location']}, which has {len(data)}. That file is cut short "
                "or belongs to another export; copy both again."
            )
        return data[start:end]

    def _locate(self, location: str, weight: str) -> Path:
        if not location or "\0" in location:
            raise ModelError(f"{weight} is stored in another file, but names none. Export the model again.")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(
                f"{weight} points outside the model's folder, at {location}. Save the model with its data beside it."
            )
        path = self.folder / location
        if not any(map(Path(real := os.path.realpath(path)).is_relative_to, self._roots)):
            raise ModelError(
                f"{weight} is in {location}, a link that leads outside the model's folder, to {real}. Copy that file "
                "in its place, or keep the model beside it."
            )
        return path


def _number(entries: Mapping[str, str], key: str, default: int, weight: str) -> int:
    text = entries.get(key, str(default)).strip()
    if not text.isdecimal() or len(text) > _LONGEST_NUMBER:
        raise ModelError(f"{weight} has the {key} {text!r}, which is no number of bytes. Export the model again.")
    return int(text)
