"""Pickling a loaded model as the arguments that load it again. Its kernels and its files do not travel."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from cinn_ray.errors import DatabaseError, ModelError
from cinn_ray.frontends.model_file import ModelFile, Stamp, in_memory
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.source import ModelSource, Source
from cinn_ray.runtime.model import Model
from cinn_ray.storage.location import Location, ServerAddress, resolve

_Load: TypeAlias = Callable[..., Model]
_HASHED_AT_ONCE = 1 << 22

# This maps a URL without its password to the whole URL that a model was loaded with.
_secret_urls: dict[str, str] = {}


@dataclass(frozen=True)
class Serialized:
    """A ModelProto as it was when it was loaded, whatever its owner does to it later."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


class Origin:
    """The arguments that a model was loaded with, and the state of its files at that time."""

    def __init__(
        self, load: _Load, model: ModelSource, source: Source, databases: Mapping[str, Location], **options: Any
    ) -> None:
        """`databases` and `options` are arguments of `load`."""
        self._load, self._options, self._stamps = load, options, source.stamps
        self._databases = {argument: _public_name(location) for argument, location in databases.items()}
        self._model = (source.location or Path(source.label).absolute()) if self._stamps else model
        self._key = model.graph_key if isinstance(model, Source) else None

    def __call__(self) -> tuple[_Load, tuple[Any, ...]]:
        """Return a function and its arguments, as `__reduce__` does, or raise if the model's files have changed."""
        from multiprocessing.context import get_spawning_popen

        if isinstance(self._model, Source) and self._model.graph_key != self._key:
            raise _changed_since_loading(f"Group {self._model.label!r}")
        for stamp in self._stamps:
            if not stamp.is_current():
                raise _changed_since_loading(stamp.path)
        # A pickle may be stored or sent anywhere, so it gets a password only on the way to a child of this process.
        databases = {name: _with_password(it) if get_spawning_popen() else it for name, it in self._databases.items()}
        return _load_again, (self._load, self._model, _digest(self._stamps), databases, self._options)


def _public_name(location: Location) -> str:
    """Return a database's absolute path, or its URL without the password, which this process remembers."""
    place = resolve(location)
    if not isinstance(place, ServerAddress):
        return str(place)
    if place.secrets:
        _secret_urls[place.url] = os.fspath(location or os.environ["CINN_RAY_DB"])
    return place.url


def _with_password(name: str) -> str:
    """Put back the password that this process was given for a database. Without one, libpq looks for its own."""
    with suppress(DatabaseError):
        if name not in _secret_urls:
            _public_name(None)  # $CINN_RAY_DB may name the same database.
    return _secret_urls.get(name, name)


def _changed_since_loading(what: object) -> ModelError:
    return ModelError(
        f"Cannot pickle or copy this model: {what} has changed or gone since it was loaded, and the copy would be "
        "loaded from there. Load the model again first."
    )


def _load_again(
    load: _Load, model: ModelSource, digest: str, databases: Mapping[str, str], options: Mapping[str, Any]
) -> Model:
    """Load a pickled model, if its files hold what they held when it was pickled."""
    stamps = open_model(model).stamps if isinstance(model, str | Path) else ()
    if _digest(stamps) == digest:
        loaded = load(model, **{name: _with_password(it) for name, it in databases.items()}, **options)
        if all(stamp.is_current() for stamp in stamps):
            return loaded
    raise ModelError(
        f"Cannot unpickle a model: {model} or its weights are not what it was loaded from. Put those files there, or "
        "load and pickle the new model."
    )


@lru_cache(maxsize=16)  # A pool may send the model with every task.
def _digest(stamps: tuple[Stamp, ...]) -> str:
    """Hash the files' contents, since their copies on another machine have other dates."""
    digest = hashlib.sha256()
    for stamp in stamps:
        data = ModelFile(stamp.path).whole
        for start in range(0, len(data), _HASHED_AT_ONCE):
            digest.update(in_memory(data[start : start + _HASHED_AT_ONCE]))
        if not stamp.is_current():
            raise _changed_since_loading(stamp.path)
    return digest.hexdigest()
