"""The range of each of a model's dims."""

import ast
import operator
from collections.abc import Mapping
from contextlib import suppress
from itertools import product

from cinn_ray.errors import UsageError
from cinn_ray.formats.plan import signed_dims
from cinn_ray.limits import MAX_DIM
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.planning.sampling import DEFAULT_RANGE, Ranges

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= dict.fromkeys((ast.Div, ast.FloorDiv), operator.floordiv)
_MAX_DIMS_IN_A_NAME = 6


def ranges_of(model: PlannedModel, given: Ranges) -> dict[str, tuple[int, int]]:
    """Return each dim's range: the model's own, or as given, or as declared, or as a name such as "past + seq" implies.

    Such a name is only a hint. Exporters write some that are false, and other runtimes never check them.
    """
    check_signs(model, given)
    names = model.plan["dims"]
    ranges = {name: ends for name, ends in {**model.ranges, **given, **model.own_ranges}.items() if name in names}
    for name in names:
        with suppress(SyntaxError, KeyError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
            tree = ast.parse(name.strip(), mode="eval").body
            parts = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & set(names) - {name})
            if name not in ranges and 0 < len(parts) <= _MAX_DIMS_IN_A_NAME:
                corners = product(*(ranges.get(part, DEFAULT_RANGE) for part in parts))
                sizes = [max(_evaluate(tree, dict(zip(parts, corner, strict=True))), 0) for corner in corners]
                ranges[name] = min(sizes), max(sizes)
    return {name: (tunable(low), tunable(high)) for name, (low, high) in ranges.items()}


def check_signs(model: PlannedModel, ranges: Ranges) -> None:
    """Raise if the range of an axis goes below 0, as only that of a scalar input may."""
    axes = set(model.plan["dims"]) - signed_dims(model.plan["inputs"])
    for name, (low, high) in ranges.items():
        if low < 0 and name in axes:
            raise UsageError(f"The range of {name} must be from 0 to 2^40, since it is a size, not {low}..{high}.")


def tunable(size: int) -> int:
    """Return the nearest size that a range may reach. A scalar input can be far larger, to mean "to the end"."""
    return max(-MAX_DIM, min(size, MAX_DIM))


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> int:
    """Return the value of a dim's name that is a formula, or raise ValueError or KeyError if it is not one."""
    match node:
        case ast.Name(name):
            return sizes[name]
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, sign, right):
            return int(_OPERATORS[type(sign)](_evaluate(left, sizes), _evaluate(right, sizes)))
        case ast.Call(ast.Name("floor"), [inner]):
            return _evaluate(inner, sizes)
    raise ValueError(node)
