"""What onnxruntime tells of a model: the types and shapes of its inputs and outputs, and its metadata."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cinn_ray.frontends.onnx import fields
from cinn_ray.frontends.onnx.messages import Message
from cinn_ray.runtime.model import Model
from cinn_ray.runtime.signature import TensorInfo

# These are ONNX's element types, in the order of their codes.
_ELEMENT_NAMES = (
    "undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "double",
    "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
    "float8e5m2fnuz", "uint4", "int4",
)  # fmt: skip
_NUMPY_NAMES = {"float32": "float", "float64": "double"}
_NO_VERSION = 2**63 - 1  # onnxruntime gives this for a model that states none.


@dataclass
class NodeArg:
    """An input or an output. `type` is a string such as "tensor(float)", and a size without a name is None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class Description(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata


def describe(model: Model) -> Description:
    """Describe a model as its ONNX file does. What that leaves open, or a model of another kind, the plan tells."""
    declared = Message(memoryview(model.onnx_interface))
    graph = declared.message(fields.MODEL_GRAPH)
    inputs, outputs = (graph.messages(number) for number in (fields.GRAPH_INPUT, fields.GRAPH_OUTPUT))
    names = {size for each in model.inputs for size in each.shape or () if isinstance(size, str)}
    known = {each.name: _from_plan(each, names) for each in (*model.outputs, *model.inputs)}
    if not model.onnx_interface:
        return Description(
            [known[name] for name in model.input_names], [known[it] for it in model.output_names], [], ModelMetadata()
        )
    listed = [_from_file(value, known) for value in inputs]
    has_defaults = declared.number(fields.MODEL_IR_VERSION) >= fields.FIRST_IR_WITH_DEFAULTS
    return Description(
        inputs=[each for each in listed if each.name in model.input_names],
        outputs=[_from_file(value, known) for value in outputs],
        overridable=[each for each in listed if has_defaults and each.name not in model.input_names],
        metadata=_metadata(declared, graph),
    )


def _from_plan(tensor: TensorInfo, dim_names: set[str]) -> NodeArg:
    element = "undefined" if tensor.dtype is None else _NUMPY_NAMES.get(tensor.dtype.name, tensor.dtype.name)
    shape = [size if isinstance(size, int) or size in dim_names else None for size in tensor.shape or ()]
    return NodeArg(tensor.name, f"tensor({element})", shape)


def _from_file(value: Message, known: dict[str, NodeArg]) -> NodeArg:
    name, kind = value.text(fields.VALUE_NAME), value.message(fields.VALUE_TYPE)
    planned = known.get(name, NodeArg(name, "", []))
    tensor = kind.message(fields.TYPE_TENSOR)
    shape = list(map(_size, tensor.message(fields.TYPE_SHAPE).messages(fields.SHAPE_DIM)))
    return NodeArg(name, _type_name(kind) or planned.type, shape if tensor.values[fields.TYPE_SHAPE] else planned.shape)


def _size(dim: Message) -> int | str | None:
    if dim.values[fields.DIM_VALUE]:
        return size if (size := dim.number(fields.DIM_VALUE)) >= 0 else None
    return dim.text(fields.DIM_NAME) or None


def _type_name(kind: Message) -> str:
    """Spell a TypeProto as ONNX does, or return "" if it is empty."""
    for number, word in ((fields.TYPE_SEQUENCE, "seq"), (fields.TYPE_OPTIONAL, "optional")):
        if kind.values[number]:
            return f"{word}({_type_name(kind.message(number).message(fields.TYPE_ELEMENT))})"
    if kind.values[fields.TYPE_MAP]:
        entries = kind.message(fields.TYPE_MAP)
        key = _ELEMENT_NAMES[entries.number(fields.ENTRY_KEY)]
        return f"map({key},{_type_name(entries.message(fields.ENTRY_VALUE))})"
    code = kind.message(fields.TYPE_TENSOR).number(fields.TYPE_ELEMENT)
    return f"tensor({_ELEMENT_NAMES[code]})" if 0 < code < len(_ELEMENT_NAMES) else ""


def _metadata(model: Message, graph: Message) -> ModelMetadata:
    entries = model.messages(fields.MODEL_METADATA)
    return ModelMetadata(
        producer_name=model.text(fields.MODEL_PRODUCER),
        graph_name=graph.text(fields.GRAPH_NAME),
        graph_description=graph.text(fields.GRAPH_DOC),
        domain=model.text(fields.MODEL_DOMAIN),
        description=model.text(fields.MODEL_DOC),
        version=model.number(fields.MODEL_VERSION) if model.values[fields.MODEL_VERSION] else _NO_VERSION,
        custom_metadata_map={each.text(fields.ENTRY_KEY): each.text(fields.ENTRY_VALUE) for each in entries},
    )
