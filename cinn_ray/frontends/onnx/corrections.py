"""Which of an ONNX model's ops release 0.1.0 compiled wrongly for some input. A warm `load` may ask, so this is light.

Types and ranks are followed only as far as is cheap, and an op is named wherever they leave a doubt.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from functools import partial

from cinn_ray.dtypes import Array, DType
from cinn_ray.frontends.onnx import fields
from cinn_ray.frontends.onnx.fields import ELEMENT_TYPES
from cinn_ray.frontends.onnx.light_inference import (
    UNKNOWN,
    Attributes,
    Value,
    infer_outputs,
    inline_value,
    integer_attribute,
    merge_branches,
    stored_value,
)
from cinn_ray.frontends.onnx.messages import Message, graph_inputs, placeholder_axes
from cinn_ray.frontends.onnx.stored_tensors import StoredTensor, parse_tensor

_NORMS = {
    "LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization",
    "MeanVarianceNormalization", "ReduceL2",
}  # fmt: skip
_GROWING_OPS = {
    "Add", "Sub", "Sum", "Mul", "Pow", "MatMul", "Gemm", "Einsum", "ReduceSum", "ReduceL1", "ReduceSumSquare",
    "ReduceProd",
}  # fmt: skip
_SUMS = {"ReduceMean", "GlobalAveragePool", "ReduceSum", "ReduceSumSquare"}
_MAX_EXACT_FLOAT = 2**24
_MAX_DIAGONAL = 2**62


def corrected_ops(
    model: Message, tensors: Mapping[str, StoredTensor], read: Callable[[str], Array], denied: Collection[str]
) -> list[str]:
    """Return the names of the ops that may have been wrong. `read` gives the values of one of the `tensors`."""
    graph = model.message(fields.MODEL_GRAPH)
    scope = {
        name: Value(ELEMENT_TYPES.get(code), None if dims is None else len(dims))
        for name, code, dims in graph_inputs(graph)
    }
    scope |= {name: stored_value(tensor, partial(read, name)) for name, tensor in tensors.items()}
    finder = _Finder(model.messages(fields.MODEL_FUNCTION), denied)
    finder.visit(graph.messages(fields.GRAPH_NODE), scope)
    repeated = (dim for dim, axes in placeholder_axes(graph).items() if len(axes) > 1)
    return [*dict.fromkeys(finder.found), *(f"dims named {dim!r}" for dim in repeated)]


class _Finder:
    """A walk through the nodes that release 0.1.0 compiled. It left the bodies of loops to onnxruntime."""

    def __init__(self, functions: Sequence[Message], denied: Collection[str]) -> None:
        self.found: list[str] = []
        self._functions = {(it.text(fields.FUNCTION_DOMAIN), it.text(fields.FUNCTION_NAME)): it for it in functions}
        self._denied = denied

    def visit(self, nodes: Sequence[Message], scope: MutableMapping[str, Value]) -> None:
        """Judge each node in turn, and add its outputs to the scope."""
        for node in nodes:
            domain, op = node.text(fields.NODE_DOMAIN), node.text(fields.NODE_OP)
            inputs = [scope.get(name, UNKNOWN) if name else None for name in node.texts(fields.NODE_INPUT)]
            outputs = node.texts(fields.NODE_OUTPUT)
            if (domain, op) in self._functions:
                scope.update(zip(outputs, self._visit_function((domain, op), inputs), strict=False))
            elif domain in fields.STANDARD_DOMAINS and outputs:
                attributes = {it.text(fields.ATTRIBUTE_NAME): it for it in node.messages(fields.NODE_ATTRIBUTE)}
                if op == "If" and op not in self._denied:
                    branches = [self._visit_branch(each, scope) for each in attributes.values()]
                    results = list(map(merge_branches, zip(*branches, strict=False)))
                else:
                    results = infer_outputs(op, inputs, attributes, len(outputs))
                    if op not in self._denied:
                        self._judge(op, inputs, attributes, results)
                for name, result in zip(outputs, results, strict=False):
                    scope.setdefault(name, result)  # A large Constant is known already, as a weight.

    def _judge(self, op: str, inputs: Sequence[Value | None], attributes: Attributes, results: Sequence[Value]) -> None:
        result = results[0]
        if _is_corrected(op, inputs, attributes, len(results)):
            self.found.append(op)
        elif op in ("Div", "Mul") and _is_spelled_out_layer_norm(result):
            self.found.append("a layer norm that is spelled out")
        elif op in _GROWING_OPS and result.magnitude and result.dtype and result.magnitude.may_wrap(result.dtype):
            self.found.append(f"{op} of dims")

    def _visit_function(self, name: tuple[str, str], inputs: Sequence[Value | None]) -> list[Value]:
        function = self._functions.pop(name)  # One that calls itself thus comes to an end.
        arguments = zip(function.texts(fields.FUNCTION_INPUT), inputs, strict=False)
        scope = {formal: value for formal, value in arguments if value}
        self.visit(function.messages(fields.FUNCTION_NODE), scope)
        self._functions[name] = function
        return [scope.get(output, UNKNOWN) for output in function.texts(fields.FUNCTION_OUTPUT)]

    def _visit_branch(self, attribute: Message, outer: MutableMapping[str, Value]) -> list[Value]:
        graph = attribute.message(fields.ATTRIBUTE_GRAPH)
        initializers = {
            Message(data).text(fields.TENSOR_NAME): inline_value(parse_tensor(data))
            for data in graph.values[fields.GRAPH_INITIALIZER]
        }
        scope = ChainMap(initializers, outer)
        self.visit(graph.messages(fields.GRAPH_NODE), scope)
        return [scope.get(output.text(fields.VALUE_NAME), UNKNOWN) for output in graph.messages(fields.GRAPH_OUTPUT)]


def _is_corrected(op: str, inputs: Sequence[Value | None], attributes: Attributes, output_count: int) -> bool:
    """Return whether the op's own decomposition has changed for such operands."""
    x, second = (value or UNKNOWN for value in [*inputs, None, None][:2])
    match op:
        case "BatchNormalization":
            return output_count > 1 or integer_attribute(attributes, "training_mode", 0) != 0
        case "LpNormalization":
            return integer_attribute(attributes, "p", 2) != 1
        case "ReduceMean":
            return x.dtype in (None, DType.I64, DType.U64)
        case "Trilu":
            return any(inputs[1:]) and not (second.magnitude and second.magnitude.bound <= _MAX_DIAGONAL)
        case "Pow":
            is_small = second.magnitude and max(second.magnitude.factor, second.magnitude.offset) < _MAX_EXACT_FLOAT
            is_wide = not second.dtype or (second.dtype.is_integer and second.dtype.size >= 4)
            return is_wide and not is_small and not (x.dtype and x.dtype.is_integer)
        case "Clip":
            return any(bound and bound.rank != 0 and (bound.rank or 1) > (x.rank or 0) for bound in inputs[1:])
    return op in _NORMS


def _is_spelled_out_layer_norm(result: Value) -> bool:
    """Return whether a quotient or a product combines x - mean with a power of mean((x - mean)²) + epsilon.

    This must hold wherever `spelled_out_norms` finds a norm in the graph.
    """
    if len(result.operands) != 2 or (result.dtype and result.dtype.is_half):
        return False
    left, right = result.operands
    if _is_deviation(left) and _is_power_of_variance(right):
        return True
    return result.op == "Mul" and _is_deviation(right) and _is_power_of_variance(left)


def _is_deviation(value: Value) -> bool:
    return value.op == "Sub" and any(_sums_behind(value.operands[1:]))


def _is_power_of_variance(value: Value) -> bool:
    base = value
    while base.op in ("Sqrt", "Reciprocal", "Pow") or (
        base.op == "Div" and list(base.operands[0].numbers or ()) == [1]
    ):
        base = base.operands[-1] if base.op == "Div" else base.operands[0]
    if base is value or base.op != "Add":
        return False
    for total in _sums_behind(base.operands):
        squared = total if total.op == "ReduceSumSquare" else total.operands[0]
        if squared.op in ("Pow", "Mul", "ReduceSumSquare") and _is_deviation(squared.operands[0]):
            return True
    return False


def _sums_behind(values: Iterable[Value]) -> Iterable[Value]:
    """Yield the reduction that each value comes from, if only reshapes and divisions lie between the two."""
    for value in values:
        source = value
        while source.op in ("Div", "Reshape", "Unsqueeze"):
            source = source.operands[0]
        if source.op in _SUMS:
            yield source
