"""Parsing the path or URL that names a database. No error here quotes a URL, which may hold a password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from cinn_ray.errors import DatabaseError
from cinn_ray.util.files import cause_of, is_file, is_lfs_pointer
from cinn_ray.util.installation import lacking

Location: TypeAlias = str | os.PathLike[str] | None

MISSES_VARIABLE = "CINN_RAY_MISSES"

_SCHEMES = ("postgres", "postgresql", "postgresql+psycopg")
_HOST = r"(?:\[[^\]@/]*\]|[^\[\]:,@/?#]*)(?::\d*)?"
_AFTER_SCHEME = re.compile(
    rf"(?:(?P<user>[^:@/?#]*)(?::(?P<password>[^@/?#]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?#]*)?)(?:\?(?P<query>[^@]*))?"
)
_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
# These are libpq's other options. Any other name may be the tail of a password that holds an "&".
_OPTION = re.compile(
    r"host|hostaddr|port|dbname|user|passfile|service(file)?|options|connect_timeout|client_encoding|replication"
    r"|(fallback_)?application_name|keepalives(_idle|_interval|_count)?|tcp_user_timeout|target_session_attrs"
    r"|load_balance_hosts|channel_binding|require_auth|requirepeer|krbsrvname|gss(encmode|lib|delegation)"
    r"|ssl(mode|negotiation|compression|cert|certmode|key|keylogfile|rootcert|crl|crldir|sni)?|requiressl"
    r"|(ssl_)?m(in|ax)_protocol_version|oauth_(issuer|client_id|scope|ca_file)"
)
# This matches a URL that lost its scheme or, as in a Path, a slash, and libpq's key=value syntax. If such a text were
# taken for a file's name, messages would print its password.
_MEANT_FOR_A_SERVER = re.compile(
    rf"^[^/:]+:[^/]*@|(^|/)postgres(ql)?(\+\w+)?:|(^|[\s?&])({'|'.join(_SECRETS)})\s*=", re.IGNORECASE
)
_MALFORMED = (
    "The database URL is malformed; it is not shown, since it may hold a password. The form is "
    "postgresql://USER:PASSWORD@HOST:PORT/NAME?OPTION=VALUE, with libpq's options. Inside a password, write "
    "@ as %40, / as %2F, ? as %3F, # as %23 and & as %26, or leave it out and set PGPASSWORD."
)


@dataclass(frozen=True)
class ServerAddress:
    """A PostgreSQL URL, with its secrets kept apart from what may be printed."""

    url: str  # This is what libpq is given. It has no secrets.
    options: frozenset[str]  # These are the names of the options that the URL sets.
    secrets: dict[str, str] = field(repr=False)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cinn-ray")


def default_misses_file() -> Path:
    return _cache_folder() / "misses.db"


def resolve(location: Location) -> Path | ServerAddress:
    """Return the file or the server that a location names. With none, that is $CINN_RAY_DB or the user's cache."""
    if not isinstance(location, str | os.PathLike | None):
        raise DatabaseError(f"The database must be a file's path or a URL, not a {type(location).__name__}.")
    text = os.fspath(location or os.environ.get("CINN_RAY_DB") or _cache_folder() / "kernels.db")
    scheme, separator, rest = text.partition("://")
    if not separator:
        if _MEANT_FOR_A_SERVER.search(text) and not is_file(text):
            raise DatabaseError(_MALFORMED)
        return _file_path(text, expands=True)
    if scheme.lower() in _SCHEMES:
        return _server_address(rest)
    if scheme.lower().partition("+")[0] == "sqlite":
        return _sqlite_path(text)
    named = f", not {scheme}://" if re.fullmatch(r"[\w+]+", scheme) else ""
    raise DatabaseError(f"The database must be a file's path, or a URL that starts sqlite:// or postgresql://{named}.")


def _sqlite_path(text: str) -> Path:
    """Return the file that a sqlite:// URL names."""
    if lacking("sqlalchemy"):
        raise DatabaseError("The serving wheel takes no sqlite:// URL. Give the file's path.")
    import sqlalchemy as sa

    try:
        name = sa.make_url(text).database
    except (sa.exc.ArgumentError, ValueError):
        raise DatabaseError("The database must be a path, or a URL such as sqlite:///kernels.db.") from None
    if not name or name == ":memory:":
        raise DatabaseError("A database in memory would be lost when this process ends. Give a file's path.")
    return _file_path(name, expands=False)


def _file_path(name: str, expands: bool) -> Path:
    """Return the absolute path of a database file, which need not exist yet."""
    try:
        path = (Path(name).expanduser() if expands else Path(name)).resolve()
        if path.is_fifo() or path.is_dir():  # SQLite would wait for ever on a pipe.
            raise DatabaseError(f"{path} is not a file, so it is no kernel database. Give a path such as kernels.db.")
        if path.is_file() and os.access(path, os.R_OK) and is_lfs_pointer(path):
            raise DatabaseError(f"{path} is a Git LFS pointer; run `git lfs pull`.")
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).rstrip(".") if isinstance(error, RuntimeError) else cause_of(error)
        raise DatabaseError(f"Cannot use {name} as the kernel database: {cause}. Give another path.") from error
    return path


def _server_address(text: str) -> ServerAddress:
    """Parse what follows "postgresql://".

    This is stricter than libpq, which would take part of an unescaped password for a host and then print it.
    """
    parts = _AFTER_SCHEME.fullmatch(text)
    if not parts or "\0" in unquote(text):
        raise DatabaseError(_MALFORMED)
    options = [each.partition("=") for each in (parts["query"] or "").split("&") if each]
    if not all(equals and (name in _SECRETS or _OPTION.fullmatch(name)) for name, equals, _ in options):
        raise DatabaseError(_MALFORMED)
    secrets = [("password", parts["password"]), *((name, value) for name, _, value in options if name in _SECRETS)]
    public = {name: value for name, _, value in options if name not in _SECRETS}
    user = f"{parts['user']}@" if parts["user"] else ""
    query = "?" + "&".join(f"{name}={value}" for name, value in public.items()) if public else ""
    return ServerAddress(
        f"postgresql://{user}{parts['place']}{query}",
        frozenset(public),
        {name: unquote(value) for name, value in secrets if value},
    )
