"""The first reading of an ONNX model, which finds the nodes that must go to onnxruntime and their types."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx
from onnx.helper import make_tensor_type_proto

from cinn_ray.dtypes import DType
from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.onnx.fields import ELEMENT_TYPES, FOUR_BIT_TYPES
from cinn_ray.frontends.onnx.partition_models import infer_types, partition_model
from cinn_ray.frontends.onnx.partitioning import Role
from cinn_ray.frontends.onnx.reader import Reader, UnsupportedNodeError
from cinn_ray.frontends.onnx.topology import first_output, inputs_of, op_name
from cinn_ray.graph.node import postorder
from cinn_ray.graph.ops import OPS, Kind
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}
_FOUR_BIT_CODES = {dtype: code for code, dtype in FOUR_BIT_TYPES.items()}
_QUANTIZED_ROLES = {
    "QuantizeLinear": Role.QUANTIZE, "DequantizeLinear": Role.DEQUANTIZE, "QLinearConv": Role.HEAVY,
    **dict.fromkeys(("QLinearMatMul", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"), Role.HEAVY),
    "QLinearAdd": Role.LIGHT, "QLinearMul": Role.LIGHT, "QLinearGlobalAveragePool": Role.HEAVY,
}  # fmt: skip
_IMAGE_OPS = ("Conv", "FusedConv", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_COMMON_TYPES = (DType.F32, DType.I64, DType.BOOL)


def onnx_type_of(reader: Reader, name: str) -> onnx.TypeProto:
    """Return the ONNX type of a value that the reader has seen, with dynamic dims by name."""
    if stored := reader.source.tensors.get(name):
        return make_tensor_type_proto(stored.element_type, stored.shape)
    if name in reader.opaque:
        return reader.opaque[name]
    node = reader.value(name)
    shape = [dim if dims.is_static(dim) else str(dim) for dim in reader.builder.shape(node)]
    codes = _FOUR_BIT_CODES if name in reader.quantized.four_bit else _CODES
    return make_tensor_type_proto(codes[node.dtype], shape)


class ProbingReader(Reader):
    """A reader that compiles every node that it can. If that is all of them, its graph is the final one."""

    def read_all(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Read the nodes, and return them with each If that can be decided replaced by its branch."""
        self.has_branched, self.has_fallback = False, False
        self.refused: list[tuple[onnx.NodeProto, str]] = []  # It leaves out those that only read an opaque value.
        self._compiled: list[onnx.NodeProto] = []
        self._stated = {value.name: value.type for value in (*self.model.graph.value_info, *self.model.graph.output)}
        inlined, waiting = [], list(reversed(nodes))
        while waiting:
            node = waiting.pop()
            try:
                if op_name(node) == "If" and "If" not in self.source.denied:
                    waiting += reversed(self.take_branch(node))
                    self.has_branched = True
                    continue
                self.convert(node)
                self._compiled.append(node)
            except UnsupportedNodeError as error:
                if not error.reason or self.opaque.keys().isdisjoint(node.input):
                    self.refused.append((node, error.reason))
                self.has_fallback = True
                with self.reading_node(node):
                    self._infer_outputs(node)
            inlined.append(node)
        return inlined

    @property
    def roles(self) -> dict[str, Role]:
        """The role of each node that we can compile, by its first output."""
        return {first_output(node): self._role(node) for node in self._compiled}

    def _role(self, node: onnx.NodeProto) -> Role:
        if not node.input or first_output(node) in self.from_shapes:
            return Role.SHAPE
        operands, results = ([self.value(name) for name in names if name] for names in (node.input, node.output))
        if node.op_type in _QUANTIZED_ROLES and all(each.dtype is not DType.BF16 for each in operands + results):
            return _QUANTIZED_ROLES[node.op_type]
        if any(each.dtype not in _COMMON_TYPES for each in operands + results) or results[0].dtype is not DType.F32:
            return Role.KEPT
        if node.op_type in _IMAGE_OPS:
            return Role.IMAGE
        made = set(postorder(results, lambda each: () if each in operands else each.inputs)) - set(operands)
        return Role.HEAVY if any(OPS[each.op].kind >= Kind.REDUCTION for each in made) else Role.LIGHT

    def _infer_outputs(self, node: onnx.NodeProto) -> None:
        """Infer the types of a fallback node's outputs, so that the nodes after it can be read."""
        known: dict[str, Dim] = {}
        constants, names = {}, inputs_of(node)
        for name in names:
            with suppress(UnsupportedError):
                value = self.value(name)
                known |= {str(dim): dim for dim in self.builder.shape(value)}
                decides_shape = value.dtype is DType.I64 or node.op_type in ("Resize", "Upsample")
                contents = self.folder.contents(value) if decides_shape else None
                if contents is not None and contents.dtype != object:
                    constants[name] = contents
        types = {name: onnx_type_of(self, name) for name in names if name not in constants}
        partition = partition_model(self.model, [node], types, constants, filter(None, node.output))
        partition.ParseFromString(self.source.restorer.restore(partition.SerializeToString()))
        self.builder.constraints.begin_partition()
        for name, kind in infer_types(partition, self._stated, self.source.allows_fallback).items():
            tensor = kind.tensor_type
            if not tensor.HasField("shape") or tensor.elem_type not in ELEMENT_TYPES:
                self.opaque[name] = kind
                continue
            shape = [self._size(dim, known, f"{name}.{axis}") for axis, dim in enumerate(tensor.shape.dim)]
            self.values[name] = self.builder.foreign(name, ELEMENT_TYPES[tensor.elem_type], shape)

    def _size(self, dim: onnx.TensorShapeProto.Dimension, known: Mapping[str, Dim], new_name: str) -> Dim:
        """Return an inferred dim as a number, as a dim of the node's inputs, or else as a new symbol."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return known[dim.dim_param] if dim.dim_param in known else self.builder.constraints.declare(new_name)
