"""The C and C++ text that comes with the package."""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath

from cinn_ray.errors import BuildError

_MARK = "\0"  # No source has this character.


@cache
def read_native(*names: str) -> str:
    """Join the named files. "cpu/abi.h" lies in cpu/native, and "scalar.h" in the folder that all back ends share."""
    paths = map(PurePosixPath, names)
    return "\n".join(
        files(__package__).joinpath(f"{path.parent}/native/{path.name}").read_text("utf-8") for path in paths
    )


def abridge(source: str) -> str:
    """Replace each of the package's headers in a source with its digest. They are most of a kernel's text."""
    for digest, text in _headers().items():
        source = source.replace(text, f"{_MARK}{digest}{_MARK}")
    return source


def unabridge(source: str) -> str:
    """Return the source that `abridge` was given."""
    parts = source.split(_MARK)
    try:
        parts[1::2] = (_headers()[digest] for digest in parts[1::2])
    except KeyError:
        raise BuildError(
            "The cluster's nodes have different versions of cinn-ray. Install the same one on all, or use `submit`."
        ) from None
    return "".join(parts)


@cache
def _headers() -> dict[str, str]:
    """Return the text of each header by its digest."""
    texts = (path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("**/native/*.h")))
    return {hashlib.sha256(text.encode()).hexdigest()[:12]: text for text in texts}
