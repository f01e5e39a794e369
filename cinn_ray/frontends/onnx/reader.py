"""Turning ONNX's nodes into ours, one at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import onnx

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.call import Call, Converter, element_type
from cinn_ray.frontends.onnx.converters import CONTRIB_OPS, CONVERTERS, MIN_OPSET
from cinn_ray.frontends.onnx.fields import ELEMENT_TYPES, FOUR_BIT_TYPES, STANDARD_DOMAINS, marked_name
from cinn_ray.frontends.onnx.hoisting import hoist_weights
from cinn_ray.frontends.onnx.messages import is_placeholder
from cinn_ray.frontends.onnx.quantized_values import QuantizedValues
from cinn_ray.frontends.onnx.stripped_source import StrippedSource
from cinn_ray.frontends.onnx.topology import first_output, inline_branch, inputs_of, op_name
from cinn_ray.frontends.source import FED, LENGTH, RANK, NeedsSpecialization, ReadWeight
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Graph, Node, Partition
from cinn_ray.graph.scalars import ScalarFolder
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim, FormulaTable


class UnsupportedNodeError(Exception):
    """A valid node that must go to onnxruntime. Without a reason, its op is none of ours."""

    def __init__(self, node: onnx.NodeProto, reason: str = "") -> None:
        self.node, self.reason = first_output(node), reason


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def _size_of(dim: onnx.TensorShapeProto.Dimension, unnamed: str) -> int | str:
    """Return an input's dim as a number or a name. `unnamed` is the name for one that has none of its own."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return unnamed if is_placeholder(dim.dim_param) else str(dim.dim_param)


def _describe_output(value: onnx.ValueInfoProto, input_dims: Collection[int | str]) -> dict[str, Any]:
    """Return what a model declares of an output. A name that no input has tells nothing of a size."""
    tensor = value.type.tensor_type
    sizes = [_size_of(dim, "") for dim in tensor.shape.dim]
    shape = [size if isinstance(size, int) or size in input_dims else None for size in sizes]
    dtype = (ELEMENT_TYPES | FOUR_BIT_TYPES).get(tensor.elem_type)
    return {"name": value.name, "dtype": dtype, "shape": shape if tensor.HasField("shape") else None}


class Reader:
    """A builder of our graph from ONNX nodes, which keeps the node of each ONNX value by name."""

    def __init__(
        self, model: onnx.ModelProto, source: StrippedSource, read_weight: ReadWeight, earlier: "Reader | None" = None
    ) -> None:
        """Add the model's inputs, with the scalar inputs and the assumptions that an earlier reading found."""
        self.model, self.source, self._read_weight, self._opset = model, source, read_weight, opset_of(model)
        self.builder = GraphBuilder()
        self.folder = Folder(self.builder, read_weight)
        self._scalars = ScalarFolder(self.builder, read_weight, source.fixed_inputs)
        self._values_read: list[Dim] = []  # The node that is being read took these from its inputs' contents.
        self.values: dict[str, Node] = {}
        self.quantized = QuantizedValues(model.graph.node)
        self.opaque: dict[str, onnx.TypeProto] = {}  # onnxruntime gives these, and we lack their type or rank.
        self.from_shapes: set[str] = set()  # These values are shape arithmetic.
        self.assumptions: list[Dim] = []  # Each is 0 in all calls that take the inlined branches.
        self._inputs = [self._describe_input(value) for value in model.graph.input if value.name not in source.tensors]
        for spec in self._inputs:
            with self.reading(f"input {spec['name']!r}"):
                self._add_input(**spec)
        for name in source.fed:
            read_weight(name + FED)  # The plan then records what it was made for.
        self.input_names = set(self.values)
        self._axis_dims = list(self.builder.constraints.symbols)
        if earlier:
            for name in earlier.builder.constraints.elements:  # A plan lists the dims that a call brings first.
                self._scalars.take(self.values[name])
            for assumption in earlier.assumptions:
                self._assume(assumption)

    @property
    def _input_dims(self) -> list[Dim]:
        return [*self._axis_dims, *chain(*self.builder.constraints.elements.values())]

    def finish(self, partitions: Sequence[Partition] = ()) -> Graph:
        names, outputs = [value.name for value in self.model.graph.output], {}
        for name in names:
            if not any(name in partition.outputs for partition in partitions):
                with self.reading(f"output {name!r}"):
                    outputs[name] = self.value(name)
                    self._check_four_bit_output(name)
        return self.builder.finish(outputs, partitions, names)

    @contextmanager
    def reading(self, origin: str) -> Iterator[None]:
        """Name what is being read, in the nodes that are made and in any error."""
        self.builder.constraints.origin = origin
        try:
            yield
        except ModelError as error:
            raise ModelError(f"Cannot compile {origin} of {self.source.label}: {error}.") from error
        except (ValueError, IndexError, OverflowError) as error:
            raise ModelError(
                f"Cannot compile {origin} of {self.source.label}: its inputs or attributes are not what the op "
                f"takes ({error}). Check the model with onnx.checker.check_model(model, full_check=True)."
            ) from error

    @contextmanager
    def reading_node(self, node: onnx.NodeProto) -> Iterator[None]:
        """Name the node as `reading` does, and raise `UnsupportedNodeError` if it proves to be unsupported."""
        with self.reading(f"{node.op_type} node {node.name or first_output(node)!r}"):
            try:
                yield
            except UnsupportedError as error:
                raise UnsupportedNodeError(node, str(error)) from error

    def value(self, name: str) -> Node:
        """Return the node of an ONNX value, and add a weight on its first use."""
        if name in self.opaque:
            raise UnsupportedError(f"the type or the rank of {name!r} is not known")
        if name not in self.values:
            if name not in self.source.tensors:
                raise ModelError(f"nothing in the model makes {name!r}")
            self.values[name] = self._weight(name)
        return self.values[name]

    def _check_four_bit_output(self, name: str) -> None:
        """Raise unless the file states an output's 4-bit type, since `load` converts the outputs by that."""
        made = self.values[name].dtype.replace("8", "4") if name in self.quantized.four_bit else None
        if made != (stated := self.source.four_bit_types.get(name)):
            raise ModelError(f"it is {made or self.values[name].dtype}, but the model declares {stated or 'otherwise'}")

    def _weight(self, name: str) -> Node:
        stored = self.source.tensors[name]
        if stored.element_type in FOUR_BIT_TYPES and stored.stored_as:
            packed = self.builder.weight(name, *stored.stored_as)
            return self.quantized.unpack(self.builder, name, packed, stored.shape, FOUR_BIT_TYPES[stored.element_type])
        dtype = element_type(stored.element_type)
        # Scalars such as epsilon fold into kernels. Any other weight stays data, so fine-tunes share kernels. So do the
        # scales and zero points, which differ from layer to layer.
        if stored.shape or name in self.quantized.parameters:
            return self.builder.weight(name, dtype, stored.shape)
        return self.builder.literal(self._read_weight(name))

    def convert(self, node: onnx.NodeProto) -> None:
        """Add a node's ops to the graph, or raise `UnsupportedNodeError`."""
        if node.op_type == "Constant" and first_output(node) in self.source.tensors:
            return
        if node.op_type in self.source.denied or op_name(node) in self.source.denied:
            raise UnsupportedNodeError(node, "denied")
        if op_name(node) not in CONVERTERS and op_name(node) not in CONTRIB_OPS:
            raise UnsupportedNodeError(node)
        with self.reading_node(node):
            if any(marked_name(each.doc_string) or marked_name(each.t.doc_string) for each in node.attribute):
                raise UnsupportedError("it has an attribute that is large or in external data")
            converter = self._checked_converter(node)
            inputs = [self.value(name) if name else None for name in node.input]
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            self.quantized.follow(node)
            call = Call(
                opset=self._opset,
                inputs=inputs,
                attributes=attributes,
                outputs=node.output,
                folder=self.folder,
                contents=self._contents,
                input_names=node.input,
                quantized=self.quantized,
            )
            results = self._results(converter, call)
            if any(node.output[len(results) :]):
                raise UnsupportedError(f"only its first {len(results)} outputs are compiled")
            wanted = {name: result for name, result in zip(node.output, results, strict=False) if name}
            if missing := [name for name, result in wanted.items() if result is None]:
                raise UnsupportedError(f"its output {list(node.output).index(missing[0])} is not compiled")
            from_shapes = node.op_type in ("Shape", "Size") or not self.from_shapes.isdisjoint(node.input)
            for name, result in wanted.items():
                assert result
                self.values[name] = self._fold(name, result) if from_shapes else result

    def _results(self, converter: Converter, call: Call) -> Sequence[Node | None]:
        """Convert a node. If it cannot be done for all values of a scalar input, ask for one of them."""
        self._values_read = []
        try:
            made = converter(self.builder, call)
        except ModelError:
            sizes = (size for node in call.inputs if node for size in self.builder.shape(node))
            if name := self._scalars.input_behind([*self._values_read, *sizes]):
                raise self._needs_specialization(name) from None
            raise
        results = [made] if isinstance(made, Node) else made
        if name := self._scalars.overgrown_input(filter(None, results)):
            raise self._needs_specialization(name)
        return results

    def take_branch(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Return the nodes that stand for an If on shapes, constants or a flag among the inputs."""
        with self.reading_node(node):
            contents = self._contents(self.value(inputs_of(node)[0]), True)
            flag = None if contents is None else dims.canonical(contents.item())
            if flag is None or not dims.free_symbols(flag) <= set(self._input_dims):
                raise UnsupportedError("its condition depends on the values of a tensor")
            flag = self.builder.constraints.resolve(flag)
            holds = bool(flag) if dims.is_static(flag) else self._specialized_condition(flag)
            branches = {attribute.name: attribute.g for attribute in node.attribute}
            wanted = "then_branch" if holds else "else_branch"
            if wanted not in branches:
                raise ModelError(f"its attribute {wanted!r} is missing")
            hoist_weights(branches[wanted], self.source.tensors)
            return inline_branch(node, branches[wanted])

    def _specialized_condition(self, flag: Dim) -> bool:
        """Return whether a condition on the dims holds in the calls that this graph is for."""
        name = f"if {flag}"
        if name not in self.source.specialized_values:
            table = FormulaTable(self._input_dims)
            raise self._needs_specialization(
                name, ([symbol.name for symbol in self._input_dims], table.rows, table.row(flag))
            )
        holds = bool(self._read_weight(name))
        self._assume(flag - 1 if holds else flag)
        return holds

    def _assume(self, zero: Dim) -> None:
        self.assumptions.append(zero)
        self.builder.constraints.require("equal", zero, 0, "for the branch that was taken")

    def _contents(self, node: Node, as_dims: bool) -> Array | None:
        """Return a tensor that decides a shape.

        If only the model's inputs are unknown, their values become dims, or else this raises `NeedsSpecialization`.
        """
        contents = self.folder.contents(node)
        if contents is None:
            unknown = self.folder.unknown_inputs(node, only_shapes=self.source.allows_fallback)
            if unknown and all(each.name in self.input_names for each in unknown):
                contents = self._scalars.contents_given(node, unknown, as_dims, self._needs_value)
        if contents is not None and contents.dtype == object:
            self._values_read += contents.flat
        return contents

    def _needs_value(self, name: str, is_length: bool) -> NeedsSpecialization:
        if is_length:
            return self._needs_specialization(name + LENGTH, rank_of=name)
        return self._needs_specialization(name)

    def _needs_specialization(self, name: str, condition: Any = None, rank_of: str = "") -> NeedsSpecialization:
        inputs = [spec for spec in self._inputs if not (condition and spec["name"] in self.source.specialized_values)]
        if condition:
            inputs = [spec | self.builder.constraints.describe_elements(spec["name"]) for spec in inputs]
        names = {dim for spec in self._inputs for dim in spec["shape"] or ()}
        outputs = [_describe_output(value, names) for value in self.model.graph.output]
        return NeedsSpecialization(name, self.builder.constraints.origin, inputs, outputs, condition, rank_of)

    def _describe_input(self, value: onnx.ValueInfoProto) -> dict[str, Any]:
        """Return an input as a plan states it. The shape is None if not even its rank is known."""
        tensor, name = value.type.tensor_type, value.name
        with self.reading(f"input {name!r}"):
            if not value.type.HasField("tensor_type"):
                raise ModelError("it must be a tensor")
            dtype = FOUR_BIT_TYPES.get(tensor.elem_type) or element_type(tensor.elem_type)
        shape = None
        if tensor.HasField("shape"):
            shape = [_size_of(dim, f"{name}.{axis}") for axis, dim in enumerate(tensor.shape.dim)]
        elif name + RANK in self.source.specialized_values:
            shape = [f"{name}.{axis}" for axis in range(int(self._read_weight(name + RANK)))]
        return {"name": name, "dtype": dtype, "shape": shape}

    def _add_input(self, name: str, dtype: DType, shape: list[int | str] | None) -> None:
        if shape is None:
            raise self._needs_specialization(name + RANK, rank_of=name)
        if name in self.source.four_bit_types:
            self.quantized.four_bit.add(name)
        if name in self.source.specialized_values:
            self.values[name] = self.builder.literal(self._read_weight(name))
            self.from_shapes.add(name)
        else:
            self.values[name] = self.builder.input(name, dtype, shape)
            if name + LENGTH in self.source.specialized_values:
                self.builder.constraints.unify(self.values[name].shape[0], int(self._read_weight(name + LENGTH)))

    def _checked_converter(self, node: onnx.NodeProto) -> Converter:
        """Return a node's converter, once the node is known to fit it."""
        name = op_name(node)
        # onnxruntime had LayerNormalization in the standard domain before ONNX did, so that is in both tables.
        if name in CONVERTERS and (name not in CONTRIB_OPS or onnx.defs.has(name, self._opset)):
            self._check_schema(node)
            return CONVERTERS[name]
        versions = {entry.version for entry in self.model.opset_import if entry.domain == node.domain}
        if node.domain not in STANDARD_DOMAINS and versions - {1}:
            raise UnsupportedError(f"only version 1 of its domain is compiled, not {max(versions - {1})}")
        CONTRIB_OPS[name].check(node)
        return CONTRIB_OPS[name].convert

    def _check_schema(self, node: onnx.NodeProto) -> None:
        """Check a node against its op's schema, so that converters can trust their attributes' types."""
        # The checker refuses GroupNormalization 18 as deprecated. Its successor has the same inputs and attributes.
        opset = 21 if node.op_type == "GroupNormalization" and 18 <= self._opset < 21 else self._opset
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(STANDARD_DOMAINS, opset)
        node.domain = ""
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ModelError(f"it is not valid ONNX ({str(error).splitlines()[0].rstrip('.')})") from error
        if self._opset < MIN_OPSET and onnx.defs.get_schema(node.op_type, MIN_OPSET).since_version > self._opset:
            raise UnsupportedError(f"its form before opset {MIN_OPSET} is not compiled")

    def _fold(self, name: str, node: Node) -> Node:
        """Replace shape arithmetic with its result, so that it never runs as a kernel."""
        if (folded := self.folder.folded(node)) is None:
            return node
        self.from_shapes.add(name)
        return folded
