"""The seal of a signed bundle: a signature of all its bytes, after its last page, where SQLite never looks.

Rows carry their own signatures, which go with them into other databases. The seal covers the rest of the file too.
"""

import hashlib
import os
import time
from pathlib import Path

from cinn_ray.errors import TrustError
from cinn_ray.storage.signatures import NO_TRUSTED_KEY, SIGN_IT
from cinn_ray.util.keys import PublicKey, SigningKey, TrustedKeys, fingerprint, is_valid

_KEY_BYTES, _SIGNATURE_BYTES = 32, 64
_HASHED_AT_ONCE = 1 << 20
_SETTLED_SECONDS = 2  # A file that was changed this recently could change again and keep its dates.

# torch.compile loads once for each part of a graph, so a file is hashed again only when its status changes.
_sealers: dict[Path, tuple[tuple[int, ...], PublicKey]] = {}


def seal(path: Path, key: SigningKey) -> None:
    """Append the seal to a finished bundle, whose header already says that it has one."""
    with path.open("r+b") as file:
        message = _message(file.fileno(), path.stat().st_size)
        file.seek(0, os.SEEK_END)
        file.write(bytes.fromhex(key.public) + key.sign(message))


def check_seal(path: Path, keys: TrustedKeys | None) -> None:
    """Raise unless the bundle is as it was sealed, and by one of these keys if any are given."""
    sealer = _sealer_of(path)
    if sealer is None:
        raise TrustError(f"{path} has been changed since it was signed, so it is refused. Copy or export it again.")
    if keys is not None and sealer not in keys:
        raise TrustError(f"{path} is refused, since its signer, {fingerprint(sealer)}, is {NO_TRUSTED_KEY}. {SIGN_IT}")


def _sealer_of(path: Path) -> PublicKey | None:
    """Return the key that sealed the file, or None if the seal does not match its bytes."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if (known := _sealers.get(path)) and known[0] == stamp:
            return known[1]
        is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        length = max(status.st_size - _KEY_BYTES - _SIGNATURE_BYTES, 0)
        trailer = os.pread(file.fileno(), _KEY_BYTES + _SIGNATURE_BYTES, length)
        sealer, signature = trailer[:_KEY_BYTES].hex(), trailer[_KEY_BYTES:].hex()
        if not is_valid(sealer, signature, _message(file.fileno(), length)):
            return None
    if is_settled:
        _sealers[path] = stamp, sealer
    return sealer


def _message(descriptor: int, length: int) -> bytes:
    digest = hashlib.sha256()
    for start in range(0, length, _HASHED_AT_ONCE):
        digest.update(os.pread(descriptor, min(_HASHED_AT_ONCE, length - start), start))
    return b"cinn-ray bundle 1\0" + digest.digest()
