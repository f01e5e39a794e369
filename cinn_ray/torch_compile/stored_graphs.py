"""FX graphs of ATen's ops as JSON, and back.

FX turns a graph into Python source, so no stored text may reach that but as a string literal or a checked identifier.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._python_dispatch import _disable_current_modes

from cinn_ray.formats.trace import StoredGraph
from cinn_ray.frontends.torch.eager import IN_ATEN
from cinn_ray.torch_compile.plain_data import (
    NotStorable,
    decode_argument,
    decode_expression,
    encode_argument,
    encode_expression,
    symbols_of,
)

# A custom op's rules for shapes and gradients can change between processes, and no key would tell.
NAMESPACES = ("aten", "prims", "cinn_ray")
_MAX_CONSTANT_BYTES = 1 << 16
_OPERATORS = "abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow rshift sub truediv"
_SYMBOLIC = "_sym_sqrt sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum"
_FUNCTIONS = (
    {name: getattr(operator, name) for name in _OPERATORS.split()}
    | {name: getattr(torch, name) for name in _SYMBOLIC.split()}
    | {function.__name__: function for function in (math.ceil, math.floor, math.trunc, round, *IN_ATEN.values())}
)
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_NUMBERS = {"int": (torch.SymInt, int), "float": (torch.SymFloat, float), "bool": (torch.SymBool, bool)}


def encode_graph(module: Any, runners: Sequence[Any] | None = None) -> StoredGraph:
    """Return a graph as JSON.

    A split graph comes with the `runners` that it calls. Any other is a traced one, whose fake values are stored too.
    """
    numbers: dict[Any, int] = {}
    stored = StoredGraph(nodes=[], constants={})
    functions: dict[Any, Any] = _FUNCTION_NAMES | {runner: at for at, runner in enumerate(runners or ())}
    for node in module.graph.nodes:
        target = None
        if node.op == "call_function":
            target = functions[node.target] if node.target in functions else _op_name(node.target)
        elif node.op == "get_attr":
            stored["constants"][node.name] = _encode_constant(operator.attrgetter(node.target)(module))
        elif node.op not in ("placeholder", "output") and (node.op, node.target) != ("call_method", "size"):
            raise NotStorable(f"a call of {node.target}")
        keywords = {name: encode_argument(value, numbers) for name, value in node.kwargs.items()}
        value = _encode_value(node.meta.get("val")) if runners is None else None
        stored["nodes"].append([node.op, node.name, target, encode_argument([*node.args], numbers), keywords, value])
        numbers[node] = len(numbers)
    return stored


def decode_split_graph(stored: StoredGraph, runners: Sequence[Any]) -> Any:
    """Return a module that runs a split graph."""
    graph, nodes, constants = torch.fx.Graph(), list[Any](), dict[str, Any]()
    for kind, name, target, arguments, keywords, _ in stored["nodes"]:
        if not all(text.isidentifier() for text in (name, *keywords)):
            raise NotStorable("a name that is no identifier")
        if kind == "call_function":
            target = runners[target] if isinstance(target, int) else _function(target)
        elif kind == "get_attr":
            target = f"_constant{len(constants)}"
            constants[target] = _decode_constant(*stored["constants"][name])
        else:
            target = {"placeholder": name, "call_method": "size", "output": "output"}[kind]
        keywords = {key: decode_argument(value, nodes) for key, value in keywords.items()}
        nodes.append(graph.create_node(kind, target, tuple(decode_argument(arguments, nodes)), keywords, name))
    return torch.fx.GraphModule(constants, graph)


def decode_traced_graph(stored: StoredGraph, environment: Any) -> Any:
    """Return a graph as AOTAutograd gave it, with fake values whose symbols are this ShapeEnv's."""
    module, values = decode_split_graph(stored, ()), _ValueReader(environment)
    with _disable_current_modes(), FakeTensorMode(shape_env=environment), environment.suppress_guards():
        for node, (*_, value) in zip(module.graph.nodes, stored["nodes"], strict=True):
            node.meta["val"] = values.read(value)
    return module


def _op_name(target: Any) -> str:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in NAMESPACES:
        raise NotStorable(f"a call of {getattr(target, '__name__', target)}")
    return str(target)


@cache
def _function(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    namespace, packet, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    _op_name(op)
    return op


def describe_tensor(tensor: Any) -> list[Any]:
    """Return the type, shape, strides and offset of a dense tensor on the CPU, real or fake."""
    if not tensor.is_cpu:
        raise NotStorable("a tensor that is not on the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise NotStorable("a tensor that is sparse, nested, conjugated or negated")
    sizes = [[*map(_encode_size, each)] for each in (tensor.shape, tensor.stride(), [tensor.storage_offset()])]
    return [encode_argument(tensor.dtype, {}), *sizes]


def _encode_size(size: Any) -> Any:
    return size if isinstance(size, int) else encode_expression(size.node.expr)


def _encode_value(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"tensor": describe_tensor(value)}
    if isinstance(value, list | tuple):
        return {"several": list(map(_encode_value, value))}
    for name, (kind, _) in _NUMBERS.items():
        if isinstance(value, kind):
            return {name: encode_expression(value.node.expr)}
    return {"constant": encode_argument(value, {})}


class _ValueReader:
    """Makes the fake tensors and symbolic numbers that nodes gave."""

    def __init__(self, environment: Any) -> None:
        self._environment, self._symbols = environment, symbols_of(environment)

    def read(self, data: Mapping[str, Any]) -> Any:
        ((kind, content),) = data.items()
        if kind == "constant":
            return decode_argument(content, [])
        if kind == "several":
            return tuple(map(self.read, content))
        if kind != "tensor":
            return self._number(kind, content)
        shape, strides, (offset,) = (
            [size if isinstance(size, int) else self._number("int", size) for size in sizes] for sizes in content[1:]
        )
        # A fake tensor has no memory, so one that is large enough for any view costs nothing.
        memory = torch.empty(1 << 56, dtype=decode_argument(content[0], []), device="cpu")
        return memory.as_strided(shape, strides, offset)

    def _number(self, kind: str, data: Any) -> Any:
        (wrap, python_type), term = _NUMBERS[kind], decode_expression(data, self._symbols)
        hint = python_type(term.xreplace(self._environment.backed_var_to_val))
        return wrap(SymNode(term, self._environment, python_type, hint))


def _encode_constant(tensor: Any) -> list[Any]:
    """Return a tensor that tracing made of a literal in the program."""
    if type(tensor) is not torch.Tensor or not tensor.is_contiguous() or tensor.nbytes > _MAX_CONSTANT_BYTES:
        raise NotStorable("a subgraph or a large constant")
    dtype, shape, strides, _ = describe_tensor(tensor)
    with _disable_current_modes():
        return [dtype, shape, strides, encode_argument(tensor.flatten().tolist(), {})]


def _decode_constant(dtype: Any, shape: list[int], strides: list[int], values: list[Any]) -> Any:
    with _disable_current_modes(), torch.inference_mode(False):
        flat = torch.tensor(decode_argument(values, []), dtype=decode_argument(dtype, []), device="cpu")
        return flat.as_strided(shape, strides).detach()
