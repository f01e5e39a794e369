"""ONNX's and Microsoft's matrix products of quantized operands."""

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.call import Call, Converter
from cinn_ray.frontends.onnx.contrib import INT, ContribOp
from cinn_ray.frontends.onnx.quantization import SCALE_TYPES, check_type
from cinn_ray.graph import composites, quantization
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import Node
from cinn_ray.graph.quantization import Quantization, Quantized, count_blocks, unpack_nibbles
from cinn_ray.graph.quantized_matmul import block_matmul, integer_matmul, scaled_integer_matmul
from cinn_ray.symbolic import dims

_BYTES = (DType.U8, DType.I8)
_LEFT, _RIGHT = -2, -1  # Each is the axis of that operand which the product keeps.
_INT8_ACCURACY = 4
_MIN_BLOCK_SIZE = 16


def _operand(g: GraphBuilder, codes: Node, scale: Node | None, zero_point: Node | None, kept: int) -> Quantized:
    """Return an operand as a matrix or a batch of them, quantized per tensor or per channel of the `kept` axis."""
    check_type("operand", codes.dtype, _BYTES)
    scale, zero_point = scale or g.const(1, DType.F32), zero_point or g.const(0, codes.dtype)
    check_type("scale", scale.dtype, SCALE_TYPES)
    if zero_point.dtype is not codes.dtype or not codes.rank:
        raise ModelError("each operand must have at least one axis, and the type of its zero point")
    matrices = g.unsqueeze(codes, [kept]) if codes.rank == 1 else codes
    per_channel = list(g.shape(matrices))
    per_channel[_LEFT if kept == _RIGHT else _RIGHT] = 1

    def aligned(parameter: Node) -> Node:
        shape = g.shape(parameter)
        if dims.product(shape) == 1:
            return g.reshape(parameter, [1] * matrices.rank)
        if parameter.rank == 1:
            shape = (*shape, 1) if kept == _LEFT else (1, *shape)
        if len(shape) > matrices.rank:
            raise ModelError("a scale or zero point has more axes than its operand")
        shape = (1,) * (matrices.rank - len(shape)) + shape
        pairs = zip(shape, per_channel, strict=True)
        return g.reshape(parameter, [1 if size == 1 else g.constraints.unify(size, wanted) for size, wanted in pairs])

    return Quantized(matrices, Quantization(aligned(scale), aligned(zero_point), bits=8))


def _matmul_integer(g: GraphBuilder, call: Call) -> Node:
    a, b = _operand(g, call[0], None, call.optional(2), _LEFT), _operand(g, call[1], None, call.optional(3), _RIGHT)
    sums = integer_matmul(g, call.folder, a.codes, a.quantization.zero_point, b.codes, b.quantization.zero_point)
    return composites.drop_vector_axes(g, sums, call[0], call[1])


def _qlinear_matmul(g: GraphBuilder, call: Call) -> Node:
    a, b = _operand(g, call[0], call[1], call[2], _LEFT), _operand(g, call[3], call[4], call[5], _RIGHT)
    check_type("scale", call[6].dtype, SCALE_TYPES)
    check_type("result", call[7].dtype, _BYTES)
    if any(dims.product(g.shape(call[position])) != 1 for position in (6, 7)):
        raise UnsupportedError("its result has several scales or zero points")
    sums = integer_matmul(g, call.folder, a.codes, a.quantization.zero_point, b.codes, b.quantization.zero_point)
    a_scale, b_scale, scale, zero_point = (
        g.cast(each, DType.F32)
        for each in (a.quantization.scale, b.quantization.scale, g.reshape(call[6], []), g.reshape(call[7], []))
    )
    multiplier = g.apply("div", g.apply("mul", a_scale, b_scale), scale)
    steps = g.apply("rint", g.apply("mul", g.cast(sums, DType.F32), multiplier))
    return composites.drop_vector_axes(g, g.cast(g.apply("add", steps, zero_point), call[7].dtype), call[0], call[3])


def _with_bias(g: GraphBuilder, product: Node, bias: Node | None, dtype: DType) -> Node:
    if bias:
        if bias.dtype is not dtype:
            raise ModelError(f"its bias must be {dtype}, but is {bias.dtype}")
        product = g.apply("add", product, g.reshape(composites.widen(g, bias), product.shape[-1:]))
    return g.cast(product, dtype)


def _matmul_integer_to_float(g: GraphBuilder, call: Call) -> Node:
    a = _operand(g, call[0], call[2], call.optional(4), _LEFT)
    b = _operand(g, call[1], call[3], call.optional(5), _RIGHT)
    if call[2].rank == 1 and g.shape(call[2]) != (1,):
        raise UnsupportedError("its a_scale is a vector")  # The schema leaves open which axis that lies along.
    product = _with_bias(g, scaled_integer_matmul(g, call.folder, a, b), call.optional(6), call[2].dtype)
    return composites.drop_vector_axes(g, product, call[0], call[1])


def _dynamic_quantize_matmul(g: GraphBuilder, call: Call) -> Node:
    check_type("input", call[0].dtype, (DType.F32,))
    tensor = quantization.quantize_dynamically(g, call[0])
    a = _operand(g, tensor.codes, tensor.quantization.scale, tensor.quantization.zero_point, _LEFT)
    b = _operand(g, call[1], call[2], call.optional(3), _RIGHT)
    product = _with_bias(g, scaled_integer_matmul(g, call.folder, a, b), call.optional(4), DType.F32)
    return composites.drop_vector_axes(g, product, call[0], call[1])


def _check_nbits_form(g: GraphBuilder, call: Call) -> None:
    bits, block_size = call.get("bits", 4), call.need("block_size")
    if bits not in (4, 8):
        raise UnsupportedError(f"its codes of {bits} bits are not compiled")
    if call.optional(4):
        raise UnsupportedError("its input 'g_idx' is not compiled")
    if call.get("weight_prepacked"):
        raise UnsupportedError("its weights are packed for another device")
    check_type("input", call[0].dtype, SCALE_TYPES)
    check_type("scale", call[2].dtype, SCALE_TYPES)
    check_type("weight", call[1].dtype, (DType.U8,))
    if any(not dims.is_static(size) or size == 0 for size in g.shape(call[1])):
        raise UnsupportedError("its weights are empty, or have a dynamic dim")
    if block_size < _MIN_BLOCK_SIZE or block_size.bit_count() != 1:
        raise ModelError(f"its block_size must be a power of 2 from {_MIN_BLOCK_SIZE} on, not {block_size}")
    if not 0 <= call.get("accuracy_level", 0) <= _INT8_ACCURACY:
        raise UnsupportedError(f"its accuracy_level {call.get('accuracy_level')} is not compiled")
    if not call[0].rank:
        raise ModelError("its input must have at least one axis")


def _nbits_zero_points(g: GraphBuilder, call: Call, n: int, blocks: int) -> Node:
    """Return a MatMulNBits' zero points as [N, blocks], one in each element."""
    bits, given = call.get("bits", 4), call.optional(3)
    middle = 2 ** (bits - 1)
    is_packed = given is not None and given.dtype is DType.U8 and bits == 4
    if given is None or call.folder.is_all(given, middle << 4 | middle if is_packed else middle):
        return g.const(middle, DType.U8, (n, blocks))
    check_type("zero point", given.dtype, (DType.U8, *SCALE_TYPES))
    if is_packed:
        return unpack_nibbles(g, g.reshape(given, (n, count_blocks(blocks, 2))), blocks)
    return g.reshape(given, (n, blocks))


def _matmul_nbits(g: GraphBuilder, call: Call) -> Node:
    _check_nbits_form(g, call)
    a, k, n, block_size = call[0], call.need("K"), call.need("N"), call.need("block_size")
    g.constraints.unify(a.shape[-1], k)
    blocks = count_blocks(k, block_size)
    by_column = (
        g.reshape(call[1], (n, blocks * block_size * call.get("bits", 4) // 8)),
        g.reshape(call[2], (n, blocks)),
        _nbits_zero_points(g, call, n, blocks),
    )
    codes, scales, zero_points = (g.transpose(each, (1, 0)) for each in by_column)
    # The level is the least accuracy that will do. As in onnxruntime, float zero points take the exact way.
    has_integer_zeros = not call.optional(3) or call[3].dtype is DType.U8
    quantizes_a = call.get("accuracy_level") == _INT8_ACCURACY and has_integer_zeros
    product = block_matmul(g, a, codes, scales, zero_points, block_size, quantizes_a)
    return _with_bias(g, product, call.optional(5), a.dtype)


CONVERTERS: dict[str, Converter] = {"MatMulInteger": _matmul_integer, "QLinearMatMul": _qlinear_matmul}
CONTRIB_OPS = {
    "com.microsoft.DynamicQuantizeMatMul": ContribOp(_dynamic_quantize_matmul, "A B b_scale b_zero_point? bias?"),
    "com.microsoft.MatMulIntegerToFloat": ContribOp(
        _matmul_integer_to_float, "A B a_scale b_scale a_zero_point? b_zero_point? bias?"
    ),
    "com.microsoft.MatMulNBits": ContribOp(
        _matmul_nbits,
        "A B scales zero_points? g_idx? bias?",
        dict.fromkeys(("K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked"), INT),
    ),
}
