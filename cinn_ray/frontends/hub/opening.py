"""Opening a name on the hub."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.names import HubName
from cinn_ray.frontends.hub.repository import Repository
from cinn_ray.frontends.hub.source import HubSource
from cinn_ray.frontends.onnx.source import OnnxSource
from cinn_ray.frontends.source import Source

_SUFFIXES = (".onnx", ".pt2")


def open_hub_name(text: str, fallback: bool, open_file: Callable[[Path], Source]) -> Source:
    """Open a repository's model, or with `open_file` the file in it that the name ends in."""
    name = HubName.parse(text)
    if name.file and not name.file.lower().endswith(_SUFFIXES):
        whole = name._replace(file="")
        raise ModelError(f"{text} names no .onnx or .pt2 file. For the repository's safetensors, give {whole}.")
    repository = Repository(name)
    if not name.file:
        return HubSource(repository, fallback)
    if not (path := repository.find(name.file)):
        raise ModelError(f"{name.repository} has no file {name.file}. Check the path, which counts from its top.")
    source = open_file(path)
    if isinstance(source, OnnxSource) and source.absent_files:
        for location in source.absent_files:  # One that the repository lacks is reported if a weight needs it.
            repository.find(str(PurePosixPath(name.file).parent / location))
        source = open_file(path)
    source.label, source.location = repository.label, repository.location
    return source
