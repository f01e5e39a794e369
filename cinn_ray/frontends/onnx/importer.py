"""Reading an ONNX model: its nodes become ours where they can, and the rest partitions for onnxruntime."""

from collections import Counter
from collections.abc import Sequence

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from cinn_ray.errors import ModelError, UsageError, suggest
from cinn_ray.frontends.onnx.converters import CONTRIB_OPS, CONVERTERS
from cinn_ray.frontends.onnx.fields import MARK
from cinn_ray.frontends.onnx.hoisting import hoist_weights
from cinn_ray.frontends.onnx.partitioned_reader import PartitionedReader
from cinn_ray.frontends.onnx.partitioning import partition
from cinn_ray.frontends.onnx.probing_reader import ProbingReader
from cinn_ray.frontends.onnx.reader import UnsupportedNodeError, opset_of
from cinn_ray.frontends.onnx.stripped_source import StrippedSource
from cinn_ray.frontends.onnx.topology import inputs_of, needed_nodes, op_name
from cinn_ray.frontends.source import ReadWeight, describe_refusal
from cinn_ray.graph.node import Graph

# A partition's encoding holds at most 2 GiB, and only the weights of its main graph can be passed beside it.
_MAX_INNER_BYTES = 3 << 29


def import_model(source: StrippedSource, read_weight: ReadWeight) -> Graph:
    """Return a model's graph. One with nodes that we cannot compile is read twice, to partition it."""
    model = _parse(source)
    if MARK.encode() in source.graph_bytes:
        hoist_weights(model.graph, source.tensors, is_deep=source.inner_bytes > _MAX_INNER_BYTES)
    outputs = [value.name for value in model.graph.output]
    needed = needed_nodes(model.graph.node, outputs, source.label)
    for name in dict.fromkeys([*(name for node in needed for name in inputs_of(node)), *outputs]):
        if name in source.tensors:
            source.check(name)
    probe = ProbingReader(model, source, read_weight)
    nodes = probe.read_all(needed)
    if probe.has_branched:  # Read it again, without what only the other branches need.
        probe = ProbingReader(model, source, read_weight, probe)
        nodes = probe.read_all(needed_nodes(nodes, outputs, source.label))
    if not probe.has_fallback:
        return probe.finish()
    problem = f"{source.label} has ops that cinn-ray does not compile: {_list_ops(probe.refused)}"
    if not source.allows_fallback:
        raise ModelError(f"{problem}. Allow the fallback to onnxruntime, or export the model without them.")
    roles = dict(probe.roles)
    while True:
        reader = PartitionedReader(model, source, read_weight, probe, problem)
        try:
            return reader.read_runs(list(partition(nodes, roles, outputs, probe.input_names)))
        except UnsupportedNodeError as error:  # It needs a shape that now comes out of a partition as data.
            del roles[error.node]


def _parse(source: StrippedSource) -> onnx.ModelProto:
    """Parse and check the model without its weights, and inline its functions."""
    try:
        model = onnx.ModelProto.FromString(source.graph_bytes)
    except DecodeError as error:
        raise ModelError(f"{source.label} is not an ONNX model, or is damaged. Copy or export it again.") from error
    if not model.opset_import:  # It comes last in the file.
        raise ModelError(f"{source.label} names no opset, so it may be cut short. Copy or export it again.")
    if opset_of(model) > (newest := onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"{source.label} uses opset {opset_of(model)}, and the installed onnx knows none after {newest}. "
            "Upgrade onnx, or export the model with an older opset."
        )
    if not model.graph.output:
        raise ModelError(f"{source.label} has no outputs. Export it again, with at least one.")
    if not _is_text_throughout(model.graph):
        raise ModelError(f"{source.label} is damaged: some of its names are not text. Copy or export it again.")
    _check_names_are_unique(model.graph, source.label)
    ours = {*CONVERTERS, *CONTRIB_OPS, *(name.rpartition(".")[2] for name in CONTRIB_OPS)}
    for name in source.denied:
        if name not in ours and not onnx.defs.has(name):
            raise UsageError(f"ONNX has no op {name!r} to deny.{suggest(name, sorted(ours))}")
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The functions of {source.label} cannot be inlined: {error}") from error


def _is_text_throughout(graph: onnx.GraphProto) -> bool:
    """Return whether all names are text. Protobuf gives bytes for a string that is not UTF-8."""
    values = (*graph.input, *graph.output)
    names = [value.name for value in values] + [
        dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim
    ]
    names += [name for node in graph.node for name in (node.op_type, node.domain, *node.input, *node.output)]
    return all(isinstance(name, str) for name in names)


def _check_names_are_unique(graph: onnx.GraphProto, label: str) -> None:
    """Raise if two values share a name. An initializer may also be listed as an input."""
    weights = {each.name for each in graph.initializer}
    counts = Counter([*weights, *(each.name for each in graph.input if each.name not in weights)])
    counts.update(name for node in graph.node for name in node.output if name)
    if repeated := next((name for name, count in counts.items() if count > 1), None):
        raise ModelError(f"{label} defines {repeated!r} more than once. Give each value a name of its own.")


def _list_ops(refused: Sequence[tuple[onnx.NodeProto, str]]) -> str:
    counts = Counter(op_name(node) for node, _ in refused)
    reasons = {op_name(node): reason for node, reason in reversed(refused) if reason}
    return ", ".join(describe_refusal(op, count, "node", reasons.get(op, "")) for op, count in sorted(counts.items()))
