"""How an option of a job is declared, and the parsers of those whose values have a form of their own.

`job.py` holds the declarations. Every command imports both modules, so neither may import the compiler.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeAlias

from cinn_ray.backends.targets import parse_target
from cinn_ray.errors import UsageError, suggest
from cinn_ray.limits import MAX_DIM, MAX_THREADS
from cinn_ray.util.units import is_integer, listed_names, parse_count

RangeLike: TypeAlias = int | str | Sequence[int]
Ranges: TypeAlias = Mapping[str, tuple[int, int]]  # The least and the greatest size of each dim.
WeightedShape: TypeAlias = tuple[Ranges, float]

_SHAPE_FORM = "Under [[shapes]], write dims = { batch = 1, seq = 128 } and weight = 5."


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class FileForm:
    """What a job file may give for an option."""

    kind: type | UnionType
    description: str  # It completes the sentence "KEY must be ...".
    item_kind: type | UnionType = str  # The type of each item, if the value is a list.

    def accepts(self, value: object) -> bool:
        if not isinstance(value, self.kind):
            return False
        return not isinstance(value, list) or all(isinstance(item, self.item_kind) for item in value)


@dataclass(frozen=True)
class Flag:
    """How the command line gives an option."""

    name: str
    help: str
    position: int  # `cinn-ray warm --help` lists the flags in this order.
    metavar: str | None = None
    kind: type = str  # A flag of `list[str]` may be repeated, and one of `bool` takes no value.
    convert: Callable[[Any], Any] = _unchanged  # It turns what was typed into the argument of `cinn_ray.warm`.


@dataclass(frozen=True)
class Option:
    """One setting of a job. An option that has a flag is also an argument of `cinn_ray.warm`."""

    key: str  # Its name in job files and in `cinn_ray.warm`.
    parse: Callable[[Any], Any] = _unchanged  # It checks a given value, and returns what the job holds.
    file: FileForm | None = None
    flag: Flag | None = None


def parse_ranges(dims: Any) -> dict[str, tuple[int, int]]:
    """Return the least and the greatest size of each dim, from a size, a pair or "LO..HI" for each."""
    if not isinstance(dims, Mapping) or not all(isinstance(name, str) for name in dims):
        raise UsageError("dims must be a dict from names to ranges, such as {'batch': (1, 64)}.")
    # TOML reads the unnamed dim `x.0 = ...` as a table.
    nested = {
        f"{name}.{axis}": size for name, axes in dims.items() if isinstance(axes, dict) for axis, size in axes.items()
    }
    flat = {name: size for name, size in dims.items() if not isinstance(size, dict)} | nested
    return {name: _parse_range(name, value) for name, value in flat.items()}


def _parse_range(name: str, value: Any) -> tuple[int, int]:
    ends = list(value) if isinstance(value, list | tuple) else [value, value]
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(-?\d{1,40})\s*(?:\.\.\s*(-?\d{1,40})\s*)?", value)):
        ends = [int(match[1]), int(match[2] or match[1])]
    if len(ends) != 2 or not all(is_integer(end) and abs(end) <= MAX_DIM for end in ends):
        raise UsageError(f"The range of {name} must be LO..HI, a pair or one size, from 0 to 2^40, not {value!r}.")
    low, high = map(int, ends)
    if low > high:
        raise UsageError(f"The range of {name} runs backwards: {low}..{high}. Did you mean {high}..{low}?")
    return low, high


def parse_shapes(shapes: Sequence[dict[str, Any]]) -> tuple[WeightedShape, ...]:
    """Return the ranges and the weight of each [[shapes]] table of a job file."""
    return tuple(map(_parse_shape, shapes))


def _parse_shape(shape: dict[str, Any]) -> WeightedShape:
    if unknown := shape.keys() - {"dims", "weight"}:
        key = min(unknown)
        raise UsageError(f"A shape has an unknown key {key!r}.{suggest(key, ('dims', 'weight'))} {_SHAPE_FORM}")
    sizes, weight = shape.get("dims"), shape.get("weight", 1)
    if not sizes or not isinstance(sizes, dict) or type(weight) not in (int, float) or not 0 < weight < math.inf:
        raise UsageError(f"A shape needs dims, and its weight must be above 0. {_SHAPE_FORM}")
    return parse_ranges(sizes), weight


def parse_address(address: str | None) -> str | None:
    """Return the address of a Ray cluster, or None for the embedded Ray."""
    # Given "local", Ray would start a cluster of its own, outside the environment that keeps it off the network.
    if address in (None, "", "local"):
        return None
    parts = re.fullmatch(r"[^/\s\0]+:(\d{1,5})", str(address))
    if address != "auto" and not (parts and 0 < int(parts[1]) < 2**16):
        raise UsageError(f"The address of a Ray cluster is its head's HOST:PORT, or auto, not {address!r}.")
    return address


def parse_targets(names: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(parse_target, listed_names("targets", names))))


def parse_thread_counts(counts: Sequence[object]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(parse_count("threads", each, 1, MAX_THREADS) for each in counts))


def parse_disabled_passes(names: object) -> tuple[str, ...]:
    from cinn_ray.passes.pipeline import check_optional

    return check_optional(listed_names("disable_passes", names))


def parse_input_values(values: object) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise UsageError("values must be a dict such as {'shape': [2, 3]}.")
    return values


def parse_requirement(level: object) -> object:
    if level not in ("stored", "tuned"):
        raise UsageError(f"A check can require kernels to be 'stored' or 'tuned', not {level!r}.")
    return level


def parse_dim_flags(flags: list[str]) -> dict[str, str]:
    """Return the text of each dim's range, from the values of the --dim flags."""
    ranges: dict[str, str] = {}
    for flag in flags:
        name, _, sizes = (part.strip() for part in flag.rpartition("="))
        if not name:
            raise UsageError(f"--dim takes NAME=LO..HI or NAME=N, not {flag!r}.")
        if ranges.setdefault(name, sizes) != sizes:
            raise UsageError(
                f"--dim {name} is given twice, as {ranges[name]} and {sizes}. Give one range that holds both."
            )
    return ranges


def parse_value_flags(flags: list[str] | None) -> dict[str, Any] | None:
    """Return the numbers for each input, from the values of the --value flags, or None if there are none."""
    values: dict[str, Any] = {}
    for flag in flags or ():
        name, _, numbers = flag.rpartition("=")
        try:
            value = json.loads(f"[{numbers.strip('[] ').lower()}]")
        except (ValueError, RecursionError):
            value = None
        if not name or value is None:
            raise UsageError(f"--value takes INPUT=N or INPUT=N,N,..., not {flag!r}.")
        if values.setdefault(name, value) != value:
            raise UsageError(
                f"--value {name} is given twice, as {values[name]} and {value}. Run the command once for each."
            )
    return values or None
