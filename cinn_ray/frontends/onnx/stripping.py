"""Taking the weights out of an encoded ONNX model, wherever they are. All other fields pass through as bytes.

An initializer or a Constant of the main graph goes by its own name. Any other is an inner weight: one in a subgraph,
a function or an attribute. It gets a name here, and leaves that name behind as a mark in its doc string. The mark
follows it through the inlining of functions and branches and into a stored partition.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from cinn_ray.frontends.model_file import Data, in_memory
from cinn_ray.frontends.onnx import fields
from cinn_ray.frontends.onnx.messages import Message
from cinn_ray.frontends.onnx.stored_tensors import StoredTensor, parse_tensor
from cinn_ray.frontends.protobuf_wire import (
    encode_field,
    encode_number,
    field_header,
    read_fields,
    read_text,
    read_varints,
)
from cinn_ray.frontends.source import check_node_count

_MAX_PLAIN_NODE_BYTES = 1024  # Parsing every node would slow `load`, so a smaller one is only searched.
_MAX_LITERAL_BYTES = 64  # A tensor attribute this small, such as a shape, is part of the graph.
# This finds external data, a sparse tensor, or an attribute whose encoded length leaves room for more than a literal.
# In the last case, 0x2a is the tag of a node's attribute, a varint length follows, and 0x0a is the tag of its name.
_SIGN_OF_WEIGHTS = re.compile(re.escape(fields.LOCATION_KEY) + rb"|sparse_value|\x2a([\x44-\x7f]|[\x80-\xff].)\n", re.S)
# The ops of these keep coefficients, trees and vocabularies in lists.
_DOMAINS_WITH_TABLES = ("ai.onnx.ml", "ai.onnx.contrib", "com.microsoft")
_OPS_WITH_TABLES = ("Constant", "TfIdfVectorizer")
_TABLES = (fields.ATTRIBUTE_STRING, fields.ATTRIBUTE_FLOATS, fields.ATTRIBUTE_INTS, fields.ATTRIBUTE_STRINGS)
_MODEL_INTERFACE = (
    fields.MODEL_IR_VERSION, fields.MODEL_PRODUCER, fields.MODEL_DOMAIN, fields.MODEL_VERSION, fields.MODEL_DOC,
    fields.MODEL_METADATA,
)  # fmt: skip
_GRAPH_INTERFACE = (fields.GRAPH_INPUT, fields.GRAPH_OUTPUT, fields.GRAPH_NAME, fields.GRAPH_DOC)
_HASH_CHUNK_BYTES = 1 << 20

# By field number, each function maps a field's value to the whole encoding that replaces the field.
_Rewrites = Mapping[int, Callable[[Data], bytes]]


def _rewrite(message: Data, rewrites: _Rewrites) -> bytes:
    """Return a message with some of its fields replaced, and the others as they are."""
    return b"".join(
        rewrites[number](value) if number in rewrites else in_memory(whole)
        for number, value, whole in read_fields(message)
    )


def _as_field(number: int, rewrite: Callable[[Data], bytes]) -> Callable[[Data], bytes]:
    """Wrap a rewrite of a value, so that its result is encoded as the field of this number."""
    return lambda value: encode_field(number, rewrite(value))


def _in_place(rewrites: _Rewrites) -> _Rewrites:
    """Wrap rewrites of values, so that each result goes back into the field that it came from."""
    return {number: _as_field(number, rewrite) for number, rewrite in rewrites.items()}


class StrippedModel:
    """An encoded `model` with no weights but small constants, and the `tensors` that were taken out.

    `digest` leaves out only the main graph's weights, since the types of a fallback op's outputs may follow from the
    others. The methods that are named after a kind of message each return that message stripped.
    """

    def __init__(self, data: Data, label: str) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._keyed: list[Data | bytes] = []  # The digest is taken over these.
        self.inner_bytes = 0  # This is the total size of the inner weights whose size is known.
        self._inner_weights = 0
        self._inline_weights = 0  # This counts the inner weights that are not in external data.
        # These ops hold inline inner weights, which release 0.1.0 copied into its plans.
        self.ops_with_weights: list[str] = []
        self.four_bit_types: dict[str, str] = {}  # This has the name of such a type, by input and output.
        self.interface = bytearray()  # This encodes the model with only its inputs, outputs and metadata.
        self._label = label
        self._inputs: list[str] = []
        self.integer_inputs: list[str] = []  # It leaves out those with several axes and a dynamic one, which are data.
        parts, ir_version, has_graph = list[Data | bytes](), 0, False
        for number, value, whole in read_fields(data):
            if number == fields.MODEL_GRAPH:
                parts.append(encode_field(number, self._main_graph(value)))
                has_graph = True
                continue
            if number in _MODEL_INTERFACE:
                self.interface += bytes(whole)
            if number == fields.MODEL_IR_VERSION:
                ir_version = next(read_varints(value), 0)
            parts.append(encode_field(number, self._function(value)) if number == fields.MODEL_FUNCTION else whole)
            self._keyed.append(whole)
        if not has_graph:
            raise ValueError("no graph")
        self.model, self.digest = b"".join(map(bytes, parts)), _digest(self._keyed)
        has_defaults = ir_version >= fields.FIRST_IR_WITH_DEFAULTS
        # An initializer that is also an input is a default, which a call may replace.
        self.defaults = [name for name in self._inputs if has_defaults and name in self.tensors]

    def _main_graph(self, graph: Data) -> bytes:
        """Strip the main graph, and add its fields to the digest.

        The digest sees a dense initializer or a large Constant without its values, and any other field as it came.
        """
        parts: list[memoryview | bytes] = []
        keyed: list[Data | bytes] = []
        nodes, interface = 0, bytearray()
        for number, value, whole in read_fields(graph):
            stripped: memoryview | bytes | None = None  # It stays None for a field that passes through.
            for_digest: Data | bytes = whole
            if number == fields.GRAPH_NODE:
                nodes += 1
                check_node_count(nodes, self._label)
                if len(value) > _MAX_PLAIN_NODE_BYTES or _SIGN_OF_WEIGHTS.search(in_memory(value)):
                    if (constant := self._main_constant(value)) is None:
                        stripped = encode_field(number, self._node(value))
                    else:
                        stripped = for_digest = encode_field(number, constant)
            elif number == fields.GRAPH_INITIALIZER:
                tensor = parse_tensor(value, keeps_strings=True)
                self.tensors[read_text(memoryview(tensor.header), fields.TENSOR_NAME)] = tensor
                stripped = for_digest = encode_field(number, tensor.header)
            elif number == fields.GRAPH_SPARSE:
                tensor = _parse_sparse(value)
                self.tensors[read_text(memoryview(tensor.header), fields.TENSOR_NAME)] = tensor
                stripped = encode_field(fields.GRAPH_INITIALIZER, tensor.header)
            elif number in (fields.GRAPH_INPUT, fields.GRAPH_OUTPUT):
                self._note_value(Message(value), is_input=number == fields.GRAPH_INPUT)
            if number in _GRAPH_INTERFACE:
                interface += bytes(whole)
            parts.append(in_memory(whole) if stripped is None else stripped)
            keyed.append(for_digest)
        self.interface += encode_field(fields.MODEL_GRAPH, bytes(interface))
        self._keyed += field_header(fields.MODEL_GRAPH, sum(map(len, keyed))), *keyed
        return b"".join(parts)

    def _note_value(self, value: Message, is_input: bool) -> None:
        name = value.text(fields.VALUE_NAME)
        tensor = value.message(fields.VALUE_TYPE).message(fields.TYPE_TENSOR)
        code = tensor.number(fields.TYPE_ELEMENT)
        if is_input:
            self._inputs.append(name)
        if is_input and code in fields.ELEMENT_TYPES and fields.ELEMENT_TYPES[code].is_integer:
            axes = tensor.message(fields.TYPE_SHAPE).messages(fields.SHAPE_DIM)
            if len(axes) < 2 or all(axis.values[fields.DIM_VALUE] for axis in axes):
                self.integer_inputs.append(name)
        if code in fields.FOUR_BIT_TYPES:
            self.four_bit_types[name] = fields.FOUR_BIT_TYPES[code].replace("8", "4")

    def _main_constant(self, node: Data) -> bytes | None:
        """Strip a Constant of the main graph with a dense tensor. Return None for any other node."""
        found: list[StoredTensor] = []

        def strip(value: Data) -> bytes:
            found.append(parse_tensor(value, keeps_strings=True))
            return found[-1].header

        if read_text(node, fields.NODE_OP) != "Constant":
            return None
        attribute = partial(_rewrite, rewrites=_in_place({fields.ATTRIBUTE_TENSOR: strip}))
        stripped = _rewrite(node, _in_place({fields.NODE_ATTRIBUTE: attribute}))
        if not found:
            return None
        is_large = len(node) > _MAX_PLAIN_NODE_BYTES or fields.LOCATION_KEY in bytes(node)
        if is_large or _is_weight(found[-1]):
            self.tensors[read_text(node, fields.NODE_OUTPUT)] = found[-1]
        # A small weight keeps its values: stored keys include them, and another key would not find its stored plans.
        return stripped if is_large else bytes(node)

    def _function(self, function: Data) -> bytes:
        return _rewrite(
            function, _in_place({fields.FUNCTION_NODE: self._node, fields.FUNCTION_DEFAULT: self._attribute})
        )

    def _graph(self, graph: Data) -> bytes:
        rewrites = _in_place({fields.GRAPH_NODE: self._node, fields.GRAPH_INITIALIZER: self._initializer})
        sparse = _as_field(fields.GRAPH_INITIALIZER, lambda value: self._take_out(_parse_sparse(value)))
        return _rewrite(graph, {**rewrites, fields.GRAPH_SPARSE: sparse})

    def _node(self, node: Data) -> bytes:
        """Strip a node's attributes. A Constant's sparse or listed weight becomes a dense tensor in `value`."""
        if len(node) <= _MAX_PLAIN_NODE_BYTES and not _SIGN_OF_WEIGHTS.search(in_memory(node)):
            return bytes(node)
        op = read_text(node, fields.NODE_OP)
        has_tables = op in _OPS_WITH_TABLES or read_text(node, fields.NODE_DOMAIN) in _DOMAINS_WITH_TABLES
        limit = _MAX_PLAIN_NODE_BYTES if op == "Constant" else _MAX_LITERAL_BYTES

        def strip(attribute: Data) -> bytes:
            if op == "Constant" and (tensor := _constant_in_another_form(attribute)) and _is_weight(tensor):
                value = encode_field(fields.ATTRIBUTE_TENSOR, self._take_out(tensor))
                kind = encode_number(fields.ATTRIBUTE_TYPE, fields.IS_TENSOR)
                return encode_field(fields.ATTRIBUTE_NAME, b"value") + value + kind
            return self._table(attribute) if has_tables and _is_table(attribute, limit) else self._attribute(attribute)

        before = self._inline_weights
        stripped = _rewrite(node, _in_place({fields.NODE_ATTRIBUTE: strip}))
        if self._inline_weights > before:
            self.ops_with_weights.append(op)
        return stripped

    def _attribute(self, attribute: Data) -> bytes:
        rewrites = dict.fromkeys((fields.ATTRIBUTE_TENSOR, fields.ATTRIBUTE_TENSORS), self._tensor)
        graphs = dict.fromkeys((fields.ATTRIBUTE_GRAPH, fields.ATTRIBUTE_GRAPHS), self._graph)
        return _rewrite(attribute, _in_place({**rewrites, **graphs}))

    def _table(self, attribute: Data) -> bytes:
        """Take a long list out. Its length stays in the graph, since the op's shapes may follow from it."""
        own = read_text(attribute, fields.ATTRIBUTE_NAME)
        mark = self._mark(f"{own} of {len(attribute)} bytes", StoredTensor(payload=[attribute]))
        return encode_field(fields.ATTRIBUTE_NAME, own.encode()) + encode_field(fields.ATTRIBUTE_DOC, mark)

    def _tensor(self, data: Data) -> bytes:
        tensor = parse_tensor(data)
        return self._take_out(tensor) if _is_weight(tensor) else _without_external_entries(data)

    def _initializer(self, data: Data) -> bytes:
        """Strip an inner graph's initializer, unless it is a scalar or integers that may be a shape."""
        tensor = parse_tensor(data)
        is_literal = not _is_weight(tensor) and (not tensor.shape or tensor.element_type == fields.INT64)
        return _without_external_entries(data) if is_literal else self._take_out(tensor)

    def _take_out(self, tensor: StoredTensor) -> bytes:
        """Record a tensor as an inner weight, and return the marked header that stands for it."""
        own = read_text(memoryview(tensor.header), fields.TENSOR_NAME)
        return tensor.header + encode_field(fields.TENSOR_DOC, self._mark(own, tensor))

    def _mark(self, own_name: str, tensor: StoredTensor) -> bytes:
        """Record an inner weight under a new name, and return the mark with that name."""
        self.inner_bytes += tensor.size or 0
        self._inner_weights += 1
        if not tensor.external:
            self._inline_weights += 1
        name = f"{own_name} (inner weight {self._inner_weights})".lstrip()
        self.tensors[name] = tensor
        return (fields.MARK + name).encode()


def _digest(parts: Iterable[Data | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        for start in range(0, len(part), _HASH_CHUNK_BYTES):
            digest.update(bytes(part[start : start + _HASH_CHUNK_BYTES]))
    return digest.hexdigest()


def _is_weight(tensor: StoredTensor) -> bool:
    is_outside = any(part.external for part in tensor.sparse or [tensor])
    return is_outside or (tensor.size or sum(map(len, tensor.payload))) > _MAX_LITERAL_BYTES


def _without_external_entries(tensor: Data) -> bytes:
    """Return a tensor with inline data, without any leftover entries that name a file."""
    leftovers = (fields.TENSOR_EXTERNAL, fields.TENSOR_LOCATION)
    if fields.LOCATION_KEY not in bytes(tensor):
        return bytes(tensor)
    return b"".join(bytes(whole) for number, _, whole in read_fields(tensor) if number not in leftovers)


def _is_table(attribute: Data, max_literal_bytes: int) -> bool:
    """Return whether an attribute is a string or a list that is too long to stay in the graph."""
    numbers = (number for number, _, _ in read_fields(attribute) if number != fields.ATTRIBUTE_NAME)
    return len(attribute) > max_literal_bytes and next(numbers, 0) in _TABLES


def _constant_in_another_form(attribute: Data) -> StoredTensor | None:
    """Return the tensor of a Constant that is sparse or a list of numbers, and otherwise None."""
    values: dict[int, list[Data]] = {}
    for number, value, _ in read_fields(attribute):
        values.setdefault(number, []).append(value)
    if sparse := values.get(fields.ATTRIBUTE_SPARSE):
        return _parse_sparse(sparse[-1])
    if floats := values.get(fields.ATTRIBUTE_FLOATS):
        return _make_tensor(fields.FLOAT, [sum(map(len, floats)) // 4], payload=floats)
    if ints := values.get(fields.ATTRIBUTE_INTS):
        tensor = _make_tensor(fields.INT64, [sum(1 for some in ints for _ in read_varints(some))], payload=ints)
        return replace(tensor, payload_field=fields.TENSOR_INT64S)
    return None


def _parse_sparse(data: Data) -> StoredTensor:
    """Parse a sparse tensor, and describe it as the dense tensor that reading it gives."""
    parts, shape = {fields.SPARSE_VALUES: StoredTensor(), fields.SPARSE_INDICES: StoredTensor()}, list[int]()
    for number, value, _ in read_fields(data):
        if number in parts:
            parts[number] = parse_tensor(value)
        elif number == fields.SPARSE_DIMS:
            shape.extend(read_varints(value))
    values, indices = parts.values()
    name = encode_field(fields.TENSOR_NAME, read_text(memoryview(values.header), fields.TENSOR_NAME).encode())
    tensor = _make_tensor(values.element_type, shape, payload=[])
    return replace(tensor, header=tensor.header + name, sparse=(values, indices))


def _make_tensor(element_type: int, shape: list[int], payload: list[Data]) -> StoredTensor:
    sizes = b"".join(encode_number(fields.TENSOR_DIMS, size) for size in shape)
    header = sizes + encode_number(fields.TENSOR_TYPE, element_type)
    return StoredTensor(header, element_type, shape, payload, fields.TENSOR_FLOATS)
