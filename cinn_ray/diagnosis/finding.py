"""What a check gives."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """An optional part that is absent is "ok". A "warning" works, but not for everything."""

    status: Literal["ok", "warning", "failed"]
    found: str
    fix: str | None = None
