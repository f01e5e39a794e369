"""Ed25519 keys, as openssl and ssh-keygen write them. No message here quotes a key.

`cryptography` is imported only once there is a key, so that a server that uses none does not wait for it.
"""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from cinn_ray.errors import UsageError
from cinn_ray.util.files import cause_of, with_home

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

TRUSTED_KEYS_VARIABLE = "CINN_RAY_TRUSTED_KEYS"

PublicKey: TypeAlias = str  # These are its 32 bytes in hex.
TrustedKeys: TypeAlias = frozenset[PublicKey]

_MAX_KEY_FILE_BYTES = 1 << 20
_PRIVATE = "PRIVATE KEY-----"
# This matches a PEM block, or else a line that is no comment.
_ENTRY = re.compile(r"-----BEGIN [^-]+-----.*?-----END [^-]+-----|^[ \t]*[^#\s][^\n]*", re.DOTALL | re.MULTILINE)
_MAKE_ONE = "Make one with `openssl genpkey -algorithm ed25519 -out KEY` or `ssh-keygen -t ed25519 -N '' -f KEY`."
_PUBLIC_HALF = "Give its public half, which `openssl pkey -in KEY -pubout` or `ssh-keygen -y -f KEY` prints."


class SigningKey:
    """A private key. It cannot be pickled, so it never travels to a worker."""

    def __init__(self, key: "Ed25519PrivateKey") -> None:
        self.sign: Callable[[bytes], bytes] = lambda message: key.sign(message)
        self.public: PublicKey = key.public_key().public_bytes_raw().hex()


def parse_key_path(path: object) -> str:
    """Return the path of a private key's file, without opening it. A key that is given in its place is refused."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError("To sign, give the path of a private key's file.")
    if _PRIVATE in str(os.fspath(path)):
        raise UsageError("To sign, give the path of a private key's file, and not the key itself.")
    return str(os.fspath(path))


def read_signing_key(path: object) -> SigningKey:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key

    file = with_home(parse_key_path(path))
    text = _read_text(file, f"the signing key {file}")
    if _PRIVATE not in text:
        is_public = "PUBLIC KEY-----" in text or text.startswith("ssh-")
        what = "is a public key, and signing needs the private one." if is_public else f"is no private key. {_MAKE_ONE}"
        raise UsageError(f"{file} {what}")
    is_openssh = "OPENSSH PRIVATE KEY" in text
    try:
        key = (load_ssh_private_key if is_openssh else load_pem_private_key)(text.encode(), None)
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        if "password" not in str(error).lower():  # The error's type differs between releases of the library.
            raise UsageError(f"The signing key {file} is damaged, or is not an Ed25519 key. {_MAKE_ONE}") from None
        cure = "`ssh-keygen -p -N '' -f COPY`" if is_openssh else "`openssl pkey -in KEY -out COPY`"
        raise UsageError(
            f"The signing key {file} is encrypted. Give a copy without a passphrase, which {cure} makes."
        ) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(f"The signing key {file} is not an Ed25519 key. {_MAKE_ONE}")
    return SigningKey(key)


def trusted_keys() -> TrustedKeys | None:
    """Return the public keys that the environment names, or None if it asks for no signatures.

    The files are read on each call, so a key that is taken out counts for nothing from the next lookup on.
    """
    value = os.environ.get(TRUSTED_KEYS_VARIABLE)
    if value is None:
        return None
    if _PRIVATE in value or value.lstrip().startswith(("ssh-ed25519 ", "-----")):
        return _parse_public_keys(value, f"${TRUSTED_KEYS_VARIABLE}")
    names = [name for name in value.split(os.pathsep) if name.strip()]
    if not names:
        raise UsageError(f"${TRUSTED_KEYS_VARIABLE} is set but empty. Name a file of public keys in it, or unset it.")
    keys: TrustedKeys = frozenset()
    for name in names:
        label = f"{name}, which ${TRUSTED_KEYS_VARIABLE} names,"
        keys |= _parse_public_keys(_read_text(with_home(name), label.rstrip(",")), label)
    return keys


@lru_cache(maxsize=16)
def _parse_public_keys(text: str, label: str) -> TrustedKeys:
    """Return the keys in a text of PEM blocks, OpenSSH lines and comments. Anything else in it is an error."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key, load_ssh_public_key

    if _PRIVATE in text:
        raise UsageError(f"{label} holds a private key, which no server should have. {_PUBLIC_HALF}")
    keys = set()
    for number, entry in enumerate(_ENTRY.findall(re.sub(r"(?m)^[ \t]+", "", text)), 1):
        try:
            key = (load_pem_public_key if entry.startswith("-----") else load_ssh_public_key)(entry.encode())
        except (ValueError, UnsupportedAlgorithm):
            raise UsageError(f"In {label} entry {number} is no public key in PEM's or OpenSSH's form.") from None
        if not isinstance(key, Ed25519PublicKey):
            raise UsageError(f"In {label} key {number} is not an Ed25519 key. {_MAKE_ONE}")
        keys.add(key.public_bytes_raw().hex())
    if not keys:
        raise UsageError(f"{label} holds no key. Add a public key to it, or unset the variable.")
    return frozenset(keys)


def _read_text(path: Path, label: str) -> str:
    """Read a file of keys, which may be a pipe from a store of secrets."""
    try:
        with path.open("rb") as file:
            return file.read(_MAX_KEY_FILE_BYTES).decode("utf-8-sig", errors="replace")
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {label}: {cause_of(error)}. Check the path and its permissions.") from error


@lru_cache(maxsize=1 << 14)  # Models share groups, and a server that refreshes reads the same rows again.
def is_valid(signer: PublicKey, signature: str, message: bytes) -> bool:
    """Return whether a signature, in hex, is this key's for the message."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(signer)).verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


def fingerprint(key: PublicKey) -> str:
    """Return a key's fingerprint as `ssh-keygen -l` prints it."""
    blob = b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + bytes.fromhex(key)
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
