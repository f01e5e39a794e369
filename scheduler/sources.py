"""The short form in which a kernel's source travels and is compared. Only builders and the database need all of it."""

import hashlib
import zlib
from base64 import b64decode, b64encode
from functools import cache
from pathlib import Path

from cinn_ray import backends
from cinn_ray.errors import BuildError
from cinn_ray.formats.manifest import without_manifest

_MARK = b"\0"  # No source has this character.


def abridge(source: str) -> str:
    """Replace each of the package's headers with its digest, and compress the rest. The manifest stays readable."""
    whole = source.encode()
    code = without_manifest(whole)
    manifest = whole[len(code) :]
    for digest, text in _headers().items():
        code = code.replace(text, _MARK + digest + _MARK)
    return (b64encode(zlib.compress(code)) + manifest).decode()


def unabridge(source: str) -> str:
    """Return the source that `abridge` was given."""
    packed, newline, manifest = source.partition("\n")
    parts = zlib.decompress(b64decode(packed)).split(_MARK)
    try:
        parts[1::2] = [_headers()[digest] for digest in parts[1::2]]
    except KeyError:
        raise BuildError(
            "The cluster's nodes have different versions of cinn-ray. Install the same one on all, or use `submit`."
        ) from None
    return b"".join(parts).decode() + newline + manifest


@cache
def _headers() -> dict[bytes, bytes]:
    """Return the text of each header by its digest."""
    texts = (path.read_bytes() for path in sorted(Path(backends.__file__).parent.glob("**/native/*.h")))
    return {hashlib.sha256(text).hexdigest()[:12].encode(): text for text in texts}
