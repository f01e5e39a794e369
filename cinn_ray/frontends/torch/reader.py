"""Turning the nodes of an FX graph into ours, one at a time."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.keyed_builder import KeyedBuilder
from cinn_ray.frontends.torch import (
    attention,
    checks,
    convolution,
    elementwise,
    movement,
    norms,
    pooling,
    reductions,
    resampling,
    sorting,
)
from cinn_ray.frontends.torch.call import Call, Converter
from cinn_ray.frontends.torch.sizes import NUMBERS, FxNode, Sizes, TensorType, traced
from cinn_ray.graph.node import Graph, Node, Partition
from cinn_ray.symbolic import dims

# A key is an overload's name, or an op's where all of its overloads take their arguments in one order.
CONVERTERS = {
    name: converter
    for family in (
        attention,
        checks,
        convolution,
        elementwise,
        movement,
        norms,
        pooling,
        reductions,
        resampling,
        sorting,
    )
    for name, converter in family.CONVERTERS.items()
}
_SCALARS = ("number", "Optional[number]")


def op_name(node: FxNode) -> str:
    """Return a node's op without the overload, as in aten.add."""
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))


def find_in(table: Collection[str], target: Any) -> str | None:
    """Return the name under which a table has an overload or its op, or None."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    names = (str(each).removeprefix("aten.") for each in (target, target.overloadpacket))
    return next((name for name in names if name in table), None)


def is_item(node: FxNode) -> bool:
    """Return whether a node picks one of an op's several results."""
    return node.target is operator.getitem


def _input_size(dim: dims.Dim, new_name: str) -> int | str:
    if dims.is_static(dim):
        return int(dim)
    return str(dim.name) if dims.is_symbol(dim) else new_name


class Reader:
    """A builder of our graph from FX nodes, which keeps the value of each node that it has read."""

    def __init__(self, sizes: Sizes, converters: Mapping[str, Converter] = CONVERTERS) -> None:
        self.builder, self.sizes, self._converters = KeyedBuilder(), sizes, converters
        self.values: dict[FxNode, Any] = {}  # Each is a Node, or a list of them.
        for symbol in sorted(set().union(*map(dims.free_symbols, sizes.meanings.values())), key=str):
            self.builder.constraints.declare(symbol.name)

    def add_input(self, name: str, kind: TensorType) -> Node:
        """Add an input. A plan's sizes are numbers or names, so any other size gets a name that must equal it."""
        shape = [_input_size(dim, f"{name}.{axis}") for axis, dim in enumerate(kind.shape)]
        self.builder.constraints.origin = f"input {name!r}"
        node = self.builder.input(name, kind.dtype, shape)
        for named, dim in zip(node.shape, kind.shape, strict=True):
            if dims.free_symbols(named).isdisjoint(dims.free_symbols(dim)):
                self.builder.constraints.unify(named, dim)
            else:
                self.builder.constraints.require("equal", named, dim)
        return self.builder.reshape(node, kind.shape)

    def convert(self, node: FxNode) -> None:
        """Add a node's ops to the graph, or raise `UnsupportedError`."""
        if is_item(node):
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        g, value = self.builder, traced(node)
        if not (name := find_in(self._converters, node.target)):
            raise UnsupportedError(f"{op_name(node)} is not compiled")
        has_several = value is None or isinstance(value, tuple | list)
        values = (value or ()) if has_several else [value]
        count = 1 if name in attention.FUSED_KERNELS else len(values)  # We compute so many of the results.
        if any(is_item(user) and user.args[1] >= count and user.users for user in node.users):
            raise UnsupportedError("of its results, only the output is compiled")
        call = Call(g, node, [self.sizes.type_of(each) for each in values[:count]])
        g.constraints.origin = op_name(node)
        arguments = [
            self._argument(node.args[at] if at < len(node.args) else node.kwargs.get(it.name, it.default_value), it)
            for at, it in enumerate(node.target._schema.arguments)
        ]
        for argument, declared in zip(arguments, node.target._schema.arguments, strict=True):
            if str(declared.type) in _SCALARS:
                checks.check_scalar(argument, call.dtype)
        made = self._converters[name](call, *arguments)
        results = [
            g.cast(g.reshape(result, kind.shape), kind.dtype)
            for result, kind in zip([made] if isinstance(made, Node) else made, call.results, strict=True)
        ]
        self.values[node] = results + [None] * (len(values) - count) if has_several else results[0]

    def finish(
        self, outputs: dict[str, Node], partitions: Sequence[Partition] = (), names: Sequence[str] = ()
    ) -> Graph:
        """Return the graph, with the checks of its data that PyTorch makes."""
        boundary = [node for partition in partitions for node in partition.inputs.values() if node]
        checks.add_data_checks(self.builder, [*outputs.values(), *boundary])
        return replace(self.builder.finish(outputs, partitions, names), adds_masks=True)

    def _argument(self, value: Any, declared: Any) -> Any:
        """Return an FX argument as converters take it: as a Node, a dim or a plain value."""
        if isinstance(value, tuple | list):
            return [self._argument(each, declared) for each in value]
        if not isinstance(value, torch.fx.Node):
            return value
        if type(traced(value)) in (int, float, bool):
            return traced(value)
        if self.sizes.is_dim(value):
            return self.sizes.dim(traced(value))
        if type(traced(value)) in NUMBERS and str(declared.type) not in ("Tensor", *_SCALARS):
            raise UnsupportedError(f"its {declared.name} does not follow from the sizes of the inputs")
        return self.values[value]
