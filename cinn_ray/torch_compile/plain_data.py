"""The arguments of PyTorch's ops and its symbolic expressions as JSON, and back.

Reading looks names up in fixed tables, and never evaluates a text.
"""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo


class NotStorable(Exception):
    """A graph holds something that plain data cannot describe in full. The message says what."""


_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_MEMBERS = {str(it): it for it in vars(torch).values() if isinstance(it, _ENUMS)}
_ATOMS = {"true": sympy.true, "false": sympy.false, "oo": sympy.oo, "-oo": -sympy.oo, "ioo": int_oo, "-ioo": -int_oo}
_SYMPY_FUNCTIONS = """
    Abs Add And Equality GreaterThan LessThan Max Min Mod Mul Not Or Pow StrictGreaterThan StrictLessThan Unequality
"""
_FUNCTIONS = {name: getattr(sympy, name) for name in _SYMPY_FUNCTIONS.split()} | {
    f"torch.{name}": it
    for name, it in vars(functions).items()
    if isinstance(it, type) and issubclass(it, sympy.Basic) and it.__module__ == functions.__name__
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}


def encode_argument(value: Any, numbers: Mapping[Any, int]) -> Any:
    """Return an FX node's argument as JSON, in which unequal types stay apart. `numbers` numbers the nodes."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, torch.fx.Node):
        return {"node": numbers[value]}
    if isinstance(value, list):
        return [encode_argument(each, numbers) for each in value]
    if type(value) in (tuple, torch.Size):
        return {type(value).__name__: encode_argument(list(value), numbers)}
    if type(value) is slice:
        return {"slice": encode_argument([value.start, value.stop, value.step], numbers)}
    if type(value) is float:
        return {"float": value.hex()}
    if type(value) is complex:
        return {"complex": encode_argument([value.real, value.imag], numbers)}
    if isinstance(value, _ENUMS):
        return {"member": str(value)}
    if isinstance(value, torch.device) and value.type == "cpu":
        return {"cpu": value.index}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise NotStorable(f"an argument of type {type(value).__name__}")


def decode_argument(data: Any, nodes: list[Any]) -> Any:
    if isinstance(data, list):
        return [decode_argument(each, nodes) for each in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    return nodes[content] if kind == "node" else _READERS[kind](decode_argument(content, nodes))


_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "Size": torch.Size,
    "slice": lambda parts: slice(*parts),
    "float": float.fromhex,
    "complex": lambda parts: complex(*parts),
    "member": _MEMBERS.__getitem__,
    "cpu": lambda index: torch.device("cpu", index),
    "ellipsis": lambda _: Ellipsis,
}


def encode_expression(term: Any) -> Any:
    """Return a sympy expression as JSON: an integer, a symbol's name, or a function's name with its operands."""
    if isinstance(term, int) or term.is_Integer:
        return int(term)
    if term.is_Symbol:
        return term.name
    if term.is_Float:
        return ["float", float(term).hex()]
    if term.is_Rational:
        return ["ratio", term.p, term.q]
    if type(term) in _FUNCTION_NAMES:
        return [_FUNCTION_NAMES[type(term)], *map(encode_expression, term.args)]
    for name, atom in _ATOMS.items():
        if term is atom:
            return [name]
    raise NotStorable(f"a size that uses {type(term).__name__}")


def decode_expression(data: Any, symbols: Mapping[str, Any]) -> Any:
    if isinstance(data, int):
        return sympy.Integer(data)
    if isinstance(data, str):
        return symbols[data]
    name, *operands = data
    if name == "float":
        return sympy.Float(float.fromhex(*operands))
    if name == "ratio":
        return sympy.Rational(*map(int, operands))
    if name in _ATOMS:
        return _ATOMS[name]
    return _FUNCTIONS[name](*(decode_expression(each, symbols) for each in operands))


def symbols_of(environment: Any) -> dict[str, Any]:
    """Return the symbols of a ShapeEnv that the inputs give values to, by name."""
    return {symbol.name: symbol for symbol in environment.backed_var_to_val}
