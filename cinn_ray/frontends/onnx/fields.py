"""The field numbers of onnx.proto that are read without onnx, and the mark that stands where a weight was taken out."""

from cinn_ray.dtypes import DType

MODEL_IR_VERSION, MODEL_GRAPH, MODEL_FUNCTION = 1, 7, 25
MODEL_PRODUCER, MODEL_DOMAIN, MODEL_VERSION, MODEL_DOC, MODEL_METADATA = 2, 4, 5, 6, 14
FUNCTION_NAME, FUNCTION_INPUT, FUNCTION_OUTPUT, FUNCTION_NODE, FUNCTION_DOMAIN, FUNCTION_DEFAULT = 1, 4, 5, 7, 10, 11
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_SPARSE = 1, 5, 11, 12, 15
GRAPH_NAME, GRAPH_DOC = 2, 10
NODE_INPUT, NODE_OUTPUT, NODE_OP, NODE_ATTRIBUTE, NODE_DOMAIN = 1, 2, 4, 5, 7
ATTRIBUTE_NAME, ATTRIBUTE_INT, ATTRIBUTE_DOC, ATTRIBUTE_TYPE, ATTRIBUTE_REFERENCE = 1, 3, 13, 20, 21
ATTRIBUTE_TENSOR, ATTRIBUTE_TENSORS, ATTRIBUTE_GRAPH, ATTRIBUTE_GRAPHS, ATTRIBUTE_SPARSE = 5, 10, 6, 11, 22
ATTRIBUTE_FLOAT, ATTRIBUTE_STRING, ATTRIBUTE_FLOATS, ATTRIBUTE_INTS, ATTRIBUTE_STRINGS = 2, 4, 7, 8, 9
SPARSE_VALUES, SPARSE_INDICES, SPARSE_DIMS = 1, 2, 3
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME, TENSOR_DOC, TENSOR_EXTERNAL, TENSOR_LOCATION = 1, 2, 8, 12, 13, 14
TENSOR_RAW, TENSOR_STRINGS, TENSOR_FLOATS, TENSOR_INT64S = 9, 6, 4, 7
TENSOR_VARINTS = (5, TENSOR_INT64S, 11)
TENSOR_NUMBERS = (TENSOR_RAW, TENSOR_FLOATS, 10, *TENSOR_VARINTS)
VALUE_NAME, VALUE_TYPE = 1, 2
TYPE_TENSOR, TYPE_ELEMENT, TYPE_SHAPE, SHAPE_DIM, DIM_VALUE, DIM_NAME = 1, 1, 2, 1, 1, 2
TYPE_SEQUENCE, TYPE_MAP, TYPE_OPTIONAL = 4, 5, 9
ENTRY_KEY, ENTRY_VALUE = 1, 2

FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initializer had to be listed as an input.
STANDARD_DOMAINS = ("", "ai.onnx")
IS_TENSOR, IS_EXTERNAL = 4, 1  # These are an attribute's type and a tensor's location.
FLOAT, INT64 = 1, 7
ELEMENT_TYPES = {
    FLOAT: DType.F32, 2: DType.U8, 3: DType.I8, 4: DType.U16, 5: DType.I16, 6: DType.I32, INT64: DType.I64,
    9: DType.BOOL, 10: DType.F16, 11: DType.F64, 12: DType.U32, 13: DType.U64, 16: DType.BF16,
}  # fmt: skip
FOUR_BIT_TYPES = {21: DType.U8, 22: DType.I8}  # A graph holds each element of UINT4 and INT4 in one of these.
# This adds those, and the types that only onnxruntime computes in: complex numbers, small floats and smaller integers.
ELEMENT_BITS = {code: 8 * dtype.size for code, dtype in ELEMENT_TYPES.items()} | {
    14: 64, 15: 128, 17: 8, 18: 8, 19: 8, 20: 8, 21: 4, 22: 4, 23: 4, 24: 8, 25: 2, 26: 2, 27: 6, 28: 6,
}  # fmt: skip

LOCATION_KEY = b"\n\x08location\x12"  # Only external data is encoded so.
MARK = "cinn-ray took out: "  # This stands in a doc_string, before the weight's name.


def marked_name(doc_string: str | bytes) -> str:
    """Return the name of the weight that a mark stands for, or "". A doc_string that is not UTF-8 comes as bytes."""
    return doc_string.removeprefix(MARK) if isinstance(doc_string, str) and doc_string.startswith(MARK) else ""
