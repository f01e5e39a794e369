"""The second reading of an ONNX model with nodes for onnxruntime, which builds its graph and its partitions."""

from collections import Counter
from collections.abc import Sequence
from math import prod

import numpy as np
import onnx

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError
from cinn_ray.frontends.onnx.call import element_type
from cinn_ray.frontends.onnx.partition_models import partition_model
from cinn_ray.frontends.onnx.partitioning import Run
from cinn_ray.frontends.onnx.probing_reader import ProbingReader, onnx_type_of
from cinn_ray.frontends.onnx.reader import Reader, UnsupportedNodeError
from cinn_ray.frontends.onnx.sessions import start_session
from cinn_ray.frontends.onnx.stripped_source import StrippedSource
from cinn_ray.frontends.onnx.topology import inputs_of, op_name
from cinn_ray.frontends.onnx.weight_restoring import encode_partition
from cinn_ray.frontends.source import ReadWeight
from cinn_ray.graph.node import Graph, Node, Partition
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_PASSED_THROUGH_TYPES = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)  # An output may have these, beside ours.
_MAX_EMBEDDED_ELEMENTS = 4096


class PartitionedReader(Reader):
    """A reader that takes types from the probe. `problem` starts the error if onnxruntime fails too."""

    def __init__(
        self,
        model: onnx.ModelProto,
        source: StrippedSource,
        read_weight: ReadWeight,
        probe: ProbingReader,
        problem: str,
    ) -> None:
        super().__init__(model, source, read_weight, probe)
        self._probe, self._problem = probe, problem
        self._renamed: dict[Dim, Dim] = {}  # This maps the probe's dims that only a partition's outputs can tell.

    def read_runs(self, runs: Sequence[Run]) -> Graph:
        """Compile our runs of nodes, make a partition of each other run, and return the graph."""
        last_use = {name: at for at, (_, nodes) in enumerate(runs) for node in nodes for name in inputs_of(node)}
        last_use |= {value.name: len(runs) for value in self.model.graph.output}
        self._makers = {name: node for _, nodes in runs for node in nodes for name in node.output}
        partitions = []
        for at, (is_fallback, nodes) in enumerate(runs):
            if is_fallback:
                wanted = [name for node in nodes for name in node.output if last_use.get(name, -1) > at]
                partitions.append(self._make_partition(nodes, wanted))
            else:
                for node in nodes:
                    self.convert(node)
        return self.finish(partitions)

    def _make_partition(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str]) -> Partition:
        """Encode nodes as a model that gives the `wanted` values, and check that onnxruntime takes it."""
        made = {name for node in nodes for name in node.output}
        inputs: dict[str, Node | None] = {}
        weights: dict[str, str] = {}
        constants: dict[str, Array] = {}
        for name in dict.fromkeys(name for node in nodes for name in inputs_of(node) if name not in made):
            value = None if name in self.opaque or name in self.source.tensors else self.value(name)
            if value and name in self.quantized.four_bit:  # onnxruntime takes no such array, so it must make it too.
                if name not in self._makers:
                    raise ModelError(f"{self._problem}, and onnxruntime cannot take {name!r}, which has 4 bits.")
                raise UnsupportedNodeError(self._makers[name])
            if name in self.source.tensors or (value and value.op == "weight"):
                weights[name] = value.name if value else name
            elif value and (constant := self._embedded_constant(value)) is not None:
                constants[name] = constant
            else:
                inputs[name] = value
        types = {name: onnx_type_of(self, name) for name in inputs}
        code = encode_partition(
            partition_model(self.model, nodes, types, constants, wanted).SerializeToString(), weights
        )
        with_weights = self.source.restorer.with_weights(code)
        try:
            start_session(with_weights, optimizes=False)
        except ModelError as error:
            raise ModelError(f"{self._problem}, and {error}.") from error
        self.builder.constraints.begin_partition()
        outputs = {name: self._partition_output(name) for name in wanted}
        for name, node in (inputs | outputs).items():
            if node and node.dtype is DType.BF16:
                raise ModelError(f"{self._problem}, and onnxruntime cannot exchange {name!r}, which is bfloat16.")
        return Partition("onnxruntime", code, Counter(op_name(node) for node in nodes), inputs, outputs)

    def _embedded_constant(self, value: Node) -> Array | None:
        """Return a constant's values, if they are to be copied into the partition."""
        if value.op == "literal":
            return self.builder.literals[value.name]
        is_small = all(map(dims.is_static, value.shape)) and prod(value.shape) <= _MAX_EMBEDDED_ELEMENTS
        return np.full(value.shape, value.value) if value.op == "const" and is_small else None

    def _partition_output(self, name: str) -> Node | None:
        """Add one of a partition's outputs to the graph. An opaque one has no node."""
        if name in self._probe.opaque or name in self._probe.quantized.four_bit:
            self.opaque[name] = onnx_type_of(self._probe, name)
            element = self.opaque[name].tensor_type.elem_type
            if element not in _PASSED_THROUGH_TYPES and any(value.name == name for value in self.model.graph.output):
                with self.reading(f"output {name!r}"):
                    element_type(element)  # onnxruntime would give its bits as other numbers.
            return None
        known, shape, constraints = self._probe.values[name], [], self.builder.constraints
        for axis, dim in enumerate(known.shape):
            if dim not in self._renamed and not dims.free_symbols(dim) <= set(constraints.symbols):
                self._renamed[dim] = constraints.declare(f"{name}.{axis}")
            shape.append(self._renamed.get(dim, dim))
        self.values[name] = self.builder.foreign(name, known.dtype, shape)
        return self.values[name]
