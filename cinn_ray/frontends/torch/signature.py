"""How an exported program is called: the names of its inputs and outputs, and what it assumes of their sizes."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, reduce
from typing import Any

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch.guards import Guard, Term
from cinn_ray.frontends.torch.sizes import modulo
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim, Shape

_LAYOUT = ("stride", "storage_offset")


def _less(left: Dim, right: Dim) -> Dim:
    return dims.is_negative_flag(left - right)


def _differ(left: Dim, right: Dim) -> Dim:
    return _less(left, right) + _less(right, left)


# Truth values are the dims 0 and 1.
_OPERATORS: dict[object, Any] = {
    ast.Add: lambda left, right: left + right,
    ast.Sub: lambda left, right: left - right,
    ast.Mult: lambda left, right: left * right,
    ast.FloorDiv: dims.floor_divide,
    ast.Mod: modulo,
    ast.Lt: _less,
    ast.Gt: lambda left, right: _less(right, left),
    ast.LtE: lambda left, right: 1 - _less(right, left),
    ast.GtE: lambda left, right: 1 - _less(left, right),
    ast.NotEq: _differ,
    ast.Eq: lambda left, right: 1 - _differ(left, right),
    ast.And: dims.minimum,
    ast.Or: dims.maximum,
    "min": dims.minimum,
    "max": dims.maximum,
}


class Signature:
    """The structure of a program's arguments and results, read from its JSON."""

    def __init__(self, program: Mapping[str, Any]) -> None:
        own = program["graph_module"]["module_call_graph"][0]["signature"]
        self._inputs, self._outputs = (json.loads(own[name])[1] for name in ("in_spec", "out_spec"))
        self._argument_names = own.get("forward_arg_names") or []
        specs = program["graph_module"]["signature"]["input_specs"]
        arguments = (spec.get("constant_input") or spec.get("user_input") for spec in specs)
        self.input_names = [_name_in(each) for each in arguments if each]  # Constants are among them.

    def output_names(self, count: int) -> list[str]:
        """Return the keys if the result is a dict of tensors, and otherwise numbered names."""
        keys, children = _keys(self._outputs), self._outputs["children_spec"]
        is_flat = len(children) == count and not any(child["type"] for child in children)
        if keys and is_flat and all(isinstance(key, str) for key in keys):
            return keys
        return [f"output_{at}" for at in range(count)]

    def guards(self, text: str) -> Iterator[Guard]:
        """Yield a guard for each term of a conjunction, except those on strides, since inputs are made contiguous."""
        whole = ast.parse(text, mode="eval").body
        for conjunct in whole.values if isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And) else [whole]:
            if not any(
                isinstance(it, ast.Call) and getattr(it.func, "attr", "") in _LAYOUT for it in ast.walk(conjunct)
            ):
                shown, namer = ast.unparse(conjunct), _Namer(self._input_at)
                yield Guard(shown, ast.unparse(namer.visit(conjunct)), {name: it for it, name in namer.names.items()})

    def _input_at(self, path: str) -> str | None:
        """Return the name of the input at a path such as L['batch'].ids, or None.

        The file has no keys for a dataclass's fields or the like, but PyTorch names each input after its path.
        """
        if path in self._inputs_by_path:
            return self._inputs_by_path[path]
        keys = re.findall(r"""\['(.*?)'\]|\[(\d+)\]|\.(\w+)""", path)
        name = re.sub("[^a-z0-9]", "_", "_".join(map("".join, keys)).lower())
        is_ambiguous = f"{name}_1" in self.input_names  # Two paths with one name are told apart so.
        return name if name in self.input_names and not is_ambiguous else None

    @cached_property
    def _inputs_by_path(self) -> dict[str, str]:
        positional, keyword = self._inputs["children_spec"]
        named = [*zip(self._argument_names, positional["children_spec"], strict=False)]
        named += zip(_keys(keyword), keyword["children_spec"], strict=True)
        paths = [path for name, spec in named for path in _paths(f"L[{name!r}]", spec)]
        # The file lists the items of `*rest` as rest_0, rest_1 and so on, but its guards index `rest`.
        starred = [re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", path) for path in paths]
        flat = [f"L['flat_args'][{at}]" for at in range(len(self.input_names))]
        return {
            path: name for some in (starred, paths, flat) for path, name in zip(some, self.input_names, strict=False)
        }


class _Namer(ast.NodeTransformer):
    """A rewriter of a guard that puts a plain name in place of each size and each int argument."""

    def __init__(self, input_at: Callable[[str], str | None]) -> None:
        self._input_at = input_at
        self.names: dict[Term, str] = {}

    def visit(self, node: ast.AST) -> Any:
        path, axis = node, None
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(number))):
                path, axis = tensor, number
        if _is_path(path):
            name = self._input_at(ast.unparse(path))
            return ast.Name(self.names.setdefault(Term(name, axis), f"v{len(self.names)}")) if name else node
        return self.generic_visit(node)


def _is_path(node: ast.AST) -> bool:
    """Return whether an expression picks an argument, as L['batch'].ids[0] does."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id == "L"


def as_formula(guard: Guard, shapes: Mapping[str, Shape]) -> Dim | None:
    """Return a dim that is 1 where a guard holds, or None if no formula can state it. `shapes` has the inputs'."""
    sizes = {name: shapes[it.input][it.axis] for name, it in guard.terms.items() if it.axis is not None}
    try:
        return dims.canonical(_evaluate(ast.parse(guard.condition, mode="eval").body, sizes))
    except UnsupportedError:
        return None


def _name_in(argument: Any) -> str:
    if not isinstance(argument, dict):
        return str(argument)
    return _name_in(argument.get("name") or next(iter(argument.values())))


def _keys(spec: Mapping[str, Any]) -> list[Any]:
    """Return the keys of a pytree's dict or the like, and otherwise its positions."""
    context, count = spec["context"], len(spec["children_spec"])
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else None
    return keys if keys and len(keys) == count else list(range(count))


def _paths(path: str, spec: Mapping[str, Any]) -> Iterator[str]:
    """Yield the path of each leaf of a pytree."""
    if spec["type"] is None:
        yield path
    for key, child in zip(_keys(spec), spec["children_spec"], strict=True):
        yield from _paths(f"{path}[{key!r}]", child)


def _evaluate(node: ast.expr, sizes: Mapping[str, Dim]) -> Dim:
    match node:
        case ast.Constant(int(number)):
            return int(number)
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(ast.USub(), inner):
            return -_evaluate(inner, sizes)
        case ast.UnaryOp(ast.Not(), inner):
            return 1 - _evaluate(inner, sizes)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.BoolOp(sign, operands):
            return reduce(_OPERATORS[type(sign)], (_evaluate(operand, sizes) for operand in operands))
        case ast.Call(ast.Name("abs"), [inner]):
            return dims.maximum(value := _evaluate(inner, sizes), -value)
        case ast.Call(ast.Name(name), operands) if name in _OPERATORS:
            return reduce(_OPERATORS[name], (_evaluate(operand, sizes) for operand in operands))
    raise UnsupportedError(f"{ast.unparse(node)} is no formula over the dims")
