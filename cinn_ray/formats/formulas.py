"""Dim expressions as a flat table of integer operations, which evaluates without sympy."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

# ("dim", i, 0) is the model's i-th dim and ("int", n, 0) a number; any other row combines two earlier rows.
Formula: TypeAlias = tuple[str, int, int]

# These are branch-free, so that the same rules serve Python integers and numpy arrays of them.
# A division by 0 gives 0, and "broadcast" gives the right size if the left is 1, and else the left.
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "min": lambda left, right: left + (right - left) * (right < left),
    "max": lambda left, right: left + (right - left) * (right > left),
    "floordiv": lambda left, right: left // (right + (right == 0)) * (right != 0),
    "broadcast": lambda left, right: left + (right - left) * (left == 1),
}


def evaluate(formulas: Sequence[Formula], dims: Sequence[Any]) -> list[Any]:
    """Return the value of every row, given the model's dims as integers or as arrays."""
    values: list[Any] = []
    for name, left, right in formulas:
        if name == "dim":
            values.append(dims[left])
        elif name == "int":
            values.append(left)
        else:
            values.append(_OPERATIONS[name](values[left], values[right]))
    return values


def relation_holds(relation: str, left: Any, right: Any) -> Any:
    """Return whether two sizes, or arrays of them, meet a plan's requirement.

    A relation other than "equal", "differ" and "at_most" asks whether they broadcast.
    """
    if relation == "equal":
        return left == right
    if relation == "differ":
        return left != right
    if relation == "at_most":
        return left <= right
    return (left == right) | (left == 1) | (right == 1)


def rows_over(formulas: Sequence[Formula], dims: Collection[int]) -> set[int]:
    """Return the rows that depend on any of these dims."""
    rows: set[int] = set()
    for row, (name, left, right) in enumerate(formulas):
        is_such_a_dim = name == "dim" and left in dims
        reads_such_a_row = name not in ("dim", "int") and (left in rows or right in rows)
        if is_such_a_dim or reads_such_a_row:
            rows.add(row)
    return rows


def dims_under(formulas: Sequence[Formula], rows: set[int]) -> set[int]:
    """Return the numbers of the dims that these rows depend on. The rows in between are added to `rows`."""
    for row in reversed(range(len(formulas))):
        if row in rows and formulas[row][0] not in ("dim", "int"):
            rows.update(formulas[row][1:])
    return {formulas[row][1] for row in rows if formulas[row][0] == "dim"}
