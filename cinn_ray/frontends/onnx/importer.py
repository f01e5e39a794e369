"""Reading an ONNX graph into ours."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.frontends.onnx import elementwise, movement, reductions
from cinn_ray.frontends.onnx.call import Call, element_type
from cinn_ray.frontends.onnx.outline import Outline
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Graph, Node, postorder

CONVERTERS = {**elementwise.CONVERTERS, **movement.CONVERTERS, **reductions.CONVERTERS}
OLDEST_OPSET = 11
_STANDARD_DOMAINS = ("", "ai.onnx")


def import_model(outline: Outline, read_weight: Callable[[str], Array]) -> Graph:
    """`read_weight` is called for just those weights whose values shape the graph."""
    try:
        model = onnx.ModelProto.FromString(outline.graph_bytes)
    except DecodeError as error:
        raise ModelError(f"{outline.label} is not an ONNX model, or is damaged.") from error
    return _Importer(model, outline, read_weight).run()


def _is_text_throughout(graph: onnx.GraphProto) -> bool:
    """Protobuf gives bytes for a string that is not UTF-8."""
    values = (*graph.input, *graph.output)
    names = [value.name for value in values] + [
        dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim
    ]
    names += [name for node in graph.node for name in (node.op_type, node.domain, *node.input, *node.output)]
    return all(isinstance(name, str) for name in names)


class _Importer:
    def __init__(self, model: onnx.ModelProto, outline: Outline, read_weight: Callable[[str], Array]) -> None:
        self._graph = model.graph
        self._outline = outline
        self._read_weight = read_weight
        self._builder = GraphBuilder()
        self._folder = Folder(self._builder, read_weight)
        self._values: dict[str, Node] = {}
        self._from_shapes: set[str] = set()
        self._opset = max(
            (entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), default=0
        )

    def run(self) -> Graph:
        newest = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= self._opset <= newest:
            raise ModelError(
                f"{self._outline.label} uses opset {self._opset}, and cinn-ray reads opsets {OLDEST_OPSET} to "
                f"{newest}. Export it again with one of those, or convert it with onnx.version_converter."
            )
        if not self._graph.output:
            raise ModelError(f"{self._outline.label} has no outputs.")
        if not _is_text_throughout(self._graph):
            raise ModelError(f"{self._outline.label} is damaged: some of its names are not text.")
        nodes = self._needed_nodes()
        self._refuse_unsupported(nodes)
        for value in self._graph.input:
            if value.name not in self._outline.tensors:
                with self._reading(f"input {value.name!r}"):
                    self._values[value.name] = self._input(value)
        for node in nodes:
            with self._reading(f"{node.op_type} node {node.name or next(filter(None, node.output))!r}"):
                self._convert(node)
        outputs = {}
        for value in self._graph.output:
            with self._reading(f"output {value.name!r}"):
                outputs[value.name] = self._value(value.name)
        return self._builder.finish(outputs)

    def _needed_nodes(self) -> list[onnx.NodeProto]:
        """In an order that follows the wiring alone, so that the order in the file changes nothing."""
        nodes = list(self._graph.node)
        makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
        needs = {
            position: [makers[name] for name in node.input if name in makers] for position, node in enumerate(nodes)
        }
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            stuck = nodes[error.args[1][0]]
            raise ModelError(f"{self._outline.label} has a cycle through {stuck.output[0]!r}.") from error
        roots = [makers[value.name] for value in self._graph.output if value.name in makers]
        return [nodes[position] for position in postorder(roots, needs.__getitem__)]

    def _refuse_unsupported(self, nodes: list[onnx.NodeProto]) -> None:
        names = (
            node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}" for node in nodes
        )
        missing = Counter(name for name in names if name not in CONVERTERS)
        if missing:
            listed = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in sorted(missing.items()))
            raise ModelError(
                f"{self._outline.label} uses ops that cinn-ray cannot compile: {listed}. Export the model without "
                "them, or cut out the part to compile with onnx.utils.extract_model."
            )

    @contextmanager
    def _reading(self, origin: str) -> Iterator[None]:
        self._builder.constraints.origin = origin
        try:
            yield
        except ModelError as error:
            raise ModelError(f"Cannot compile {origin} of {self._outline.label}: {error}.") from error
        except (ValueError, IndexError, OverflowError) as error:
            raise ModelError(
                f"Cannot compile {origin} of {self._outline.label}: its inputs or attributes are not what the op "
                f"takes ({error}). Check the model with onnx.checker.check_model(model, full_check=True)."
            ) from error

    def _input(self, value: onnx.ValueInfoProto) -> Node:
        tensor = value.type.tensor_type
        if not tensor.HasField("shape"):
            raise ModelError("it must be a tensor with a stated rank")
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or f"{value.name}.{axis}"
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        return self._builder.input(value.name, element_type(tensor.elem_type), shape)

    def _value(self, name: str) -> Node:
        if name not in self._values:
            if name not in self._outline.tensors:
                raise ModelError(f"nothing in the model makes {name!r}")
            stored = self._outline.tensors[name]
            dtype = element_type(stored.element_type)
            # Scalars such as epsilon fold into kernels. Any other weight stays data, so fine-tunes share kernels.
            self._values[name] = (
                self._builder.weight(name, dtype, stored.shape)
                if stored.shape
                else self._builder.literal(self._read_weight(name))
            )
        return self._values[name]

    def _convert(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant" and node.output[0] in self._outline.tensors:
            return
        self._check(node)
        inputs = [self._value(name) if name else None for name in node.input]
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        call = Call(node.op_type, self._opset, inputs, attributes, len(node.output), self._folder)
        made = CONVERTERS[node.op_type](self._builder, call)
        results = [made] if isinstance(made, Node) else made
        if any(node.output[len(results) :]):
            raise ModelError(f"only its first {len(results)} outputs are supported")
        from_shapes = node.op_type in ("Shape", "Size") or not self._from_shapes.isdisjoint(node.input)
        for name, result in zip(node.output, results, strict=False):
            self._values[name] = self._fold(name, result) if from_shapes else result

    def _check(self, node: onnx.NodeProto) -> None:
        """Against the op's schema, so that converters can trust their attributes' types."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(_STANDARD_DOMAINS, self._opset)
        node.domain = ""
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ModelError(f"it is not valid ONNX ({str(error).splitlines()[0].rstrip('.')})") from error

    def _fold(self, name: str, node: Node) -> Node:
        """Replace shape arithmetic with its result, so that it never runs as a kernel."""
        contents = None if node.dtype.is_float else self._folder.contents(node)
        if contents is None:
            return node
        self._from_shapes.add(name)
        return self._folder.tensor(np.asarray(contents), node.dtype)
