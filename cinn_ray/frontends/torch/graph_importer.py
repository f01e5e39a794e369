"""Reading an exported program: its ops become ours where they can, and the rest partitions for PyTorch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export.graph_signature import OutputKind

from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.source import describe_refusal
from cinn_ray.frontends.torch.call import Converter
from cinn_ray.frontends.torch.devices import lacks_cpu_kernel
from cinn_ray.frontends.torch.partitions import encode_partition, value_name
from cinn_ray.frontends.torch.placement import Placement, Role
from cinn_ray.frontends.torch.reader import CONVERTERS, Reader, is_item, op_name
from cinn_ray.frontends.torch.sizes import NUMBERS, FxNode, Sizes, traced
from cinn_ray.graph.node import Graph, Node, Partition


class GraphImporter(ABC):
    """A builder of the graph of one decomposed program, and of its partitions."""

    def __init__(
        self,
        decomposed: Any,
        output_names: Sequence[str],
        sizes: Sizes,
        allows_fallback: bool,
        converters: Mapping[str, Converter] = CONVERTERS,
    ) -> None:
        graph = decomposed.graph
        for spec in decomposed.graph_signature.output_specs:
            if spec.kind is not OutputKind.USER_OUTPUT:
                raise ModelError(
                    f"it changes {spec.target or 'outside state'!r}, and `run` changes nothing. Export it in eval() "
                    "mode, and return the new value as an output"
                )
        named = zip(output_names, graph.output_node().args[0], strict=True)
        self._outputs = {name: node for name, node in named if isinstance(node, torch.fx.Node)}
        for node in list(graph.nodes):
            if op_name(node) == "aten._assert_tensor_metadata":  # Our inputs have one type, and are contiguous.
                graph.erase_node(node)
        self._sizes, self._allows_fallback = sizes, allows_fallback
        self._reader = Reader(sizes, converters)
        self._placement = Placement(graph, sizes)

    def run(self) -> Graph:
        if not self._outputs:
            raise ModelError("it has no tensor among its outputs")
        self._check_fallback()
        self._add_sources()
        partitions = self._add_assumptions()
        for role, nodes in self._placement.phases():
            if role is Role.COMPILED:
                self._convert(nodes)
            else:
                partitions.append(self._make_partition(nodes))
        compiled = {name: it for name, it in self._outputs.items() if self._placement.roles[it] is not Role.FALLBACK}
        outputs = {name: self._value(node) for name, node in compiled.items()}
        return self._reader.finish(outputs, partitions, list(self._outputs))

    @abstractmethod
    def _add_sources(self) -> None:
        """Add the program's inputs and weights to the graph."""

    @abstractmethod
    def _add_assumptions(self) -> list[Partition]:
        """Require what tracing may have relied on, and return the partitions that check what no requirement can state.

        Outside these assumptions, the program need not be the model.
        """

    def _check_fallback(self) -> None:
        """Raise if there are ops for PyTorch that it may not run, or could not run rightly."""
        fallback = [node for node, role in self._placement.roles.items() if role is Role.FALLBACK and not is_item(node)]
        if fallback and not self._allows_fallback:
            reasons = {op_name(node): reason for node, reason in self._placement.refusals.items()}
            listing = ", ".join(
                describe_refusal(op, count, "node", reasons.get(op, ""))
                for op, count in sorted(Counter(map(op_name, fallback)).items())
            )
            raise ModelError(
                f"it has ops that cinn-ray does not compile: {listing}. Allow the fallback to PyTorch, or export the "
                "model without them"
            )
        for node in fallback:
            if lacks_cpu_kernel(node.target):
                raise ModelError(
                    f"it uses {op_name(node)}, which cinn-ray does not compile and PyTorch cannot run on a CPU. Export "
                    "the model on the CPU"
                )
            if "as_strided" in op_name(node):
                base = traced(node.args[0])
                if self._placement.roles[node.args[0]] is Role.VIEW or not base.is_contiguous() or base._is_view():
                    raise ModelError(
                        f"{op_name(node)} depends on strides that are not kept. Call contiguous() before it"
                    )

    def _convert(self, nodes: Sequence[FxNode]) -> None:
        for node in self._placement.with_views(nodes):
            if node not in self._reader.values:
                self._reader.convert(node)

    def _value(self, node: FxNode) -> Any:
        """Return our node for an FX node, or None for a value that only PyTorch can use."""
        if self._placement.roles[node] is Role.SIZE:
            return self._reader.builder.dim(self._sizes.dim(traced(node)))
        self._convert([node])
        return self._reader.values[node]

    def _make_partition(self, nodes: Sequence[FxNode]) -> Partition:
        """Encode nodes as a partition for PyTorch, and add its boundary tensors to the graph."""
        own, nodes = nodes, self._with_inner_views(nodes)
        inside, g = set(nodes), self._reader.builder
        operands = dict.fromkeys(it for node in nodes for it in node.all_input_nodes if it not in inside)
        boundary = {value_name(node): node for node in own if self._is_read_outside(node, inside)}
        results = {name: node for name, node in self._outputs.items() if node in inside and not self._is_view(node)}
        numbers = [value_name(node) for node in operands if type(traced(node)) in NUMBERS]
        code = encode_partition(nodes, numbers, [*boundary.values(), *results.values()])
        inputs = {value_name(node): self._value(node) for node in operands}
        g.constraints.begin_partition()
        outputs: dict[str, Node | None] = dict.fromkeys([*boundary, *results])
        for name, node in boundary.items():
            with suppress(UnsupportedError):
                outputs[name] = g.foreign(name, *self._sizes.type_of(traced(node)))
            self._reader.values[node] = outputs[name]
        return Partition("PyTorch", code, Counter(op_name(node) for node in own if not is_item(node)), inputs, outputs)

    def _with_inner_views(self, nodes: Sequence[FxNode]) -> list[FxNode]:
        """Add the views that a partition must make itself, since we get its values only once it has ended."""
        inside = dict[FxNode, None]()
        for node in self._placement.with_views(nodes):
            if not self._is_view(node) or any(operand in inside for operand in node.all_input_nodes):
                inside[node] = None
        return list(inside)

    def _is_read_outside(self, node: FxNode, inside: Container[FxNode]) -> bool:
        """Return whether a value must leave its partition. For a view that is read outside, its base leaves instead."""
        for user in node.users:
            if user not in inside:
                if user.op != "output" or self._is_view(node):
                    return True
            elif self._is_view(user) and self._is_read_outside(user, inside):
                return True
        return False

    def _is_view(self, node: FxNode) -> bool:
        return self._placement.roles[node] is Role.VIEW
