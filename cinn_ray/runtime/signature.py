"""The names, types and shapes of a model's inputs and outputs, as `model.inputs` and `model.outputs` give them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cinn_ray.dtypes import DType
from cinn_ray.formats.formulas import dims_under
from cinn_ray.formats.plan import Plan

_MAX_FORMULA_LENGTH = 80
_SUM, _PRODUCT, _ATOM = range(3)  # These are the levels of precedence, which decide where parentheses go.


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. Each size is a number, a dim's name or a formula of dims; None is what a call decides."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None


class _Text(NamedTuple):
    text: str
    precedence: int


def describe_specs(specs: Iterable[Mapping[str, Any]]) -> list[TensorInfo]:
    """Describe tensors that are given as a plan gives its inputs."""
    return [
        TensorInfo(
            spec["name"],
            DType(spec["dtype"]).numpy if spec["dtype"] else None,
            None if spec["shape"] is None else tuple(spec["shape"]),
        )
        for spec in specs
    ]


def describe_outputs(plan: Plan) -> list[TensorInfo]:
    buffers = plan["buffers"]
    if "pieces" in plan:
        given = {tensor[0]: tensor for partition in plan["pieces"] for tensor in partition["outputs"]}
        tensors = [given.get(tensor[0], tensor) if tensor[1] is None else tensor for tensor in plan["results"]]
    else:
        tensors = [(buffers[number]["key"], number, buffers[number]["shape"]) for number in plan["outputs"]]
    sizes = _spell_sizes(plan, {row for _, _, rows in tensors for row in rows})
    return [
        TensorInfo(name, None, None)
        if number is None
        else TensorInfo(name, DType(buffers[number]["dtype"]).numpy, tuple(sizes[row] for row in rows))
        for name, number, rows in tensors
    ]


def _spell_sizes(plan: Plan, wanted: set[int]) -> dict[int, int | str | None]:
    """Return each wanted row as a number or as text, or None if it is too long or only a partition can tell it."""
    formulas, names, rows = plan["formulas"], plan["dims"], set(wanted)
    dims_under(formulas, rows)
    declared = {dim for spec in plan["inputs"] for dim in (*spec["shape"], *spec.get("elements", ()))}
    texts: dict[int, _Text] = {}
    for row in sorted(rows):
        operation, left, right = formulas[row]
        if operation == "int":
            texts[row] = _Text(str(left), _ATOM)
        elif operation == "dim":
            if names[left] in declared:  # An exporter may have named it "past + seq".
                texts[row] = _Text(names[left], _SUM if set(names[left]) & set(" +-*/") else _ATOM)
        elif left in texts and right in texts:
            combined = _combine(operation, texts[left], texts[right])
            if len(combined.text) <= _MAX_FORMULA_LENGTH:
                texts[row] = combined
    spelled: dict[int, int | str | None] = {row: texts[row].text if row in texts else None for row in wanted}
    return spelled | {row: formulas[row][1] for row in wanted if formulas[row][0] == "int"}


def _combine(operation: str, left: _Text, right: _Text) -> _Text:
    """Spell one operation as Python would. A sum's number comes last, and a negative term is subtracted."""
    if operation == "add":
        if left.text.startswith("-") or (left.text.isdigit() and not right.text.startswith("-")):
            left, right = right, left
        sign, term = ("-", right.text[1:]) if right.text.startswith("-") else ("+", right.text)
        return _Text(f"{left.text} {sign} {term}", _SUM)
    if operation == "mul":
        factor = _parenthesized(right, _PRODUCT)
        return _Text(f"-{factor}" if left.text == "-1" else f"{_parenthesized(left, _PRODUCT)}*{factor}", _PRODUCT)
    if operation == "floordiv":  # It binds like a sum here, since `-a // b` and `c*a // b` would mean something else.
        dividend = f"({left.text})" if left.text.startswith("-") else _parenthesized(left, _PRODUCT)
        return _Text(f"{dividend} // {_parenthesized(right, _ATOM)}", _SUM)
    return _Text(f"{operation}({left.text}, {right.text})", _ATOM)


def _parenthesized(operand: _Text, precedence: int) -> str:
    return operand.text if operand.precedence >= precedence else f"({operand.text})"
