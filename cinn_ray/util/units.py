"""Parsing and printing names, counts, times and sizes as people write them. `name` is an option's, for errors."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from numbers import Integral
from typing import TypeGuard, cast

from cinn_ray.errors import UsageError
from cinn_ray.limits import MAX_COUNT

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"(\d{1,40}(?:\.\d+)?)"
_MIN_BARE_BYTES = 10_000
_MAX_NAMED = 10
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def parse_count(name: str, value: object, least: int = 0, most: int = MAX_COUNT) -> int:
    if not is_integer(value) or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if value > most:
        raise UsageError(f"{name} must be a whole number of at most {most:,}.")
    return int(value)


def listed_names(name: str, value: object) -> tuple[str, ...]:
    """Return as a tuple an argument that takes no name, one or several."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if value and not all(isinstance(each, str) for each in names):
        raise UsageError(f"{name} must be a name or a list of names, not {value!r}.")
    return cast(tuple[str, ...], names if value else ())


def parse_time(name: str, value: object) -> float:
    """Return the seconds in a number, a timedelta or a text such as "30m"."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value.total_seconds()
    if match := re.fullmatch(rf"{_NUMBER}\s*([smhdw]?)", str(value).lower().strip()):
        return float(match[1]) * _SECONDS[match[2]]
    raise UsageError(f"{name} must be seconds, or a time such as 90s, 30m, 8h or 14d, not {value!r}.")


def parse_age(name: str, value: object, removes: bool = False) -> float:
    """Return an age in seconds, and refuse one whose unit is in doubt.

    With `removes`, a small bare number is refused too: it may well mean days, and what is removed does not come back.
    """
    text, seconds = str(value).strip(), parse_time(name, value)
    if text.endswith("M"):
        months = float(text[:-1])
        raise UsageError(f"{name} {text} could be months or minutes. Write {30 * months:g}d or {months:g}m.")
    if removes and re.fullmatch(_NUMBER, text) and 0 < seconds < _SECONDS["d"]:
        raise UsageError(
            f"{name} {text} needs a unit. Write {text}d for days, {text}h for hours or {text}s for seconds."
        )
    return seconds


def parse_size(name: str, value: object) -> int:
    """Return the bytes in a number or a text such as "500MB" or "2GiB"."""
    text = str(value).lower().strip()
    if re.fullmatch(_NUMBER, text) and 0 < float(text) < _MIN_BARE_BYTES:  # No model fits in so few bytes.
        raise UsageError(f"{name} {text} needs a unit. Write {text}MB or {text}GB, or 0 to keep nothing.")
    if match := re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?))?b?", text):
        return int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])
    raise UsageError(f"{name} must be bytes, or a size such as 500MB or 2GiB, not {value!r}.")


def format_size(size: int) -> str:
    if size >= 10**18:
        return "over a million TB"
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{size} B"


def format_time(seconds: float) -> str:
    """Spell a time in one unit, such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * _SECONDS["h"]:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / _SECONDS['h']:.1f} h" if seconds < 2 * _SECONDS["d"] else f"{seconds / _SECONDS['d']:.1f} d"


def snake_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return names in lower case with underscores, sorted and each once."""
    return tuple(sorted({str(name).strip().lower().replace("-", "_") for name in names}))


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 kernel" or "3 kernels"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some_of(items: Sequence[str]) -> str:
    """List the first few items, and count the rest."""
    named = "; ".join(items[:_MAX_NAMED])
    return f"{named} and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else named
