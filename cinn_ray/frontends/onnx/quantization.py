"""ONNX's and Microsoft's ops that quantize and dequantize."""

from collections.abc import Callable

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.call import Call, Converter, element_type
from cinn_ray.frontends.onnx.contrib import INT, ContribOp
from cinn_ray.frontends.onnx.fields import FOUR_BIT_TYPES
from cinn_ray.graph import composites, quantization
from cinn_ray.graph.builder import GraphBuilder, normalize_axis
from cinn_ray.graph.node import Node
from cinn_ray.graph.quantization import Quantization, Quantized, count_blocks, unpack_nibbles
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Shape

SCALE_TYPES = (DType.F32, DType.F16, DType.BF16)
_CODE_TYPES = (DType.U8, DType.I8, DType.U16, DType.I16)


def check_type(what: str, dtype: DType, compiled: tuple[DType, ...]) -> None:
    if dtype not in compiled:
        raise UnsupportedError(f"its {what} is {dtype}, and only {', '.join(compiled)} are compiled")


def _quantization(g: GraphBuilder, call: Call, shape: Shape, dtype: DType, bits: int) -> Quantization:
    """Return the scale and zero point of a QuantizeLinear or DequantizeLinear whose codes have this type."""
    scale, rank, block_size = call[1], len(shape), call.get("block_size", 0)
    check_type("scale", scale.dtype, SCALE_TYPES)
    zero_point = call.optional(2)
    if zero_point and (zero_point.dtype, call.bits(2)) != (dtype, bits):
        raise ModelError("its zero point must have the type of its quantized values")
    if block_size < 0:
        raise ModelError(f"its block_size must not be negative, but is {block_size}")
    axis, wanted = 0, [1] * rank
    if dims.product(g.shape(scale)) != 1 or (block_size and scale.rank > 1):
        axis = normalize_axis(call.get("axis", 1), rank)
        if scale.rank != (rank if block_size else 1):
            raise ModelError(f"its scale must be one number or have rank {rank if block_size else 1}")
        wanted = list(shape) if block_size else wanted
        wanted[axis] = count_blocks(shape[axis], block_size or 1)
        for size, needed in zip(scale.shape, wanted if block_size else [wanted[axis]], strict=True):
            g.constraints.unify(size, needed)
    if zero_point and block_size and zero_point.rank > 1:
        zero_point = composites.stretch_to(g, zero_point, wanted)
    zero_point = zero_point or g.const(0, dtype)
    zero_shape = [1] * rank if dims.product(g.shape(zero_point)) == 1 else wanted
    is_blocked = block_size and wanted != [1] * rank
    return Quantization(
        g.reshape(scale, wanted), g.reshape(zero_point, zero_shape), bits, axis, block_size if is_blocked else 1
    )


def _quantize(g: GraphBuilder, call: Call) -> Node:
    x, dtype, bits = call[0], DType.U8, 8
    check_type("input", x.dtype, (*SCALE_TYPES, DType.I32))
    if code := call.get("output_dtype"):
        dtype = FOUR_BIT_TYPES.get(code) or element_type(code)
        bits = 4 if code in FOUR_BIT_TYPES else 8 * dtype.size
    elif call.optional(2):
        dtype, bits = call[2].dtype, call.bits(2)
    check_type("result", dtype, _CODE_TYPES)
    form = _quantization(g, call, g.shape(x), dtype, bits)
    precision = element_type(call.get("precision")) if call.get("precision") else call[1].dtype
    check_type("precision", precision, (*SCALE_TYPES, DType.F64))
    if bits == 4:
        call.quantized.four_bit.add(call.outputs[0])
    return quantization.quantize(g, x, form, precision)


def _dequantize(g: GraphBuilder, call: Call) -> Node:
    codes = call[0]
    check_type("input", codes.dtype, (*_CODE_TYPES, DType.I32))
    form = _quantization(g, call, g.shape(codes), codes.dtype, call.bits(0))
    dtype = element_type(call.get("output_dtype")) if call.get("output_dtype") else call[1].dtype
    check_type("result", dtype, SCALE_TYPES)
    packed = call.quantized.packed.get(codes) if form.bits == 4 else None
    return dequantized(g, call, Quantized(codes, form, packed), dtype)


def dequantized(g: GraphBuilder, call: Call, tensor: Quantized, dtype: DType) -> Node:
    """Dequantize a tensor, and remember its codes for the readers that can take those instead."""
    result = g.cast(quantization.dequantize(g, tensor), dtype)
    call.quantized.dequantized[result] = tensor
    return result


def _quantize_dynamically(g: GraphBuilder, call: Call) -> list[Node]:
    check_type("input", call[0].dtype, (DType.F32,))
    tensor = quantization.quantize_dynamically(g, call[0])
    return [tensor.codes, g.reshape(tensor.quantization.scale, []), g.reshape(tensor.quantization.zero_point, [])]


def _with_contrib_axis(converter: Callable[[GraphBuilder, Call], Node]) -> ContribOp:
    """Return Microsoft's form of an op, whose axis has no default."""

    def convert(g: GraphBuilder, call: Call) -> Node:
        if "axis" not in call.attributes and dims.product(g.shape(call[1])) != 1:
            raise UnsupportedError("it has several scales and no axis")
        return converter(g, call)

    return ContribOp(convert, "x scale zero_point?", {"axis": INT})


def _block_quantized_table(g: GraphBuilder, call: Call) -> Quantized:
    """Return the table of a GatherBlockQuantized. Its 4-bit codes have a type of their own, or are pairs in uint8."""
    data, scale, zero_point = call[0], call[2], call.optional(3)
    bits, block_size = call.get("bits", 4), call.get("block_size", 128)
    is_bytes = call.bits(0) == 8
    check_type("data", data.dtype, (DType.U8,) if is_bytes else (DType.U8, DType.I8))
    check_type("scale", scale.dtype, SCALE_TYPES)
    if bits not in ((4, 8) if is_bytes else (4,)):
        raise UnsupportedError(f"its codes of {bits} bits are not compiled")
    if block_size < 1 or scale.rank != data.rank or (zero_point and zero_point.rank != data.rank):
        raise ModelError("its block_size must be positive, and its scales and zero points must have its data's rank")
    if zero_point and (zero_point.dtype, call.bits(3)) != (data.dtype, call.bits(0)):
        raise ModelError("its zero points must have the type of its data")
    axis = normalize_axis(call.get("quantize_axis", 1), data.rank)
    codes, packed = data, None if is_bytes else call.quantized.packed.get(data)
    if is_bytes and (axis != data.rank - 1 or normalize_axis(call.get("gather_axis", 0), data.rank) != 0):
        raise UnsupportedError("data in uint8 must be gathered along its first axis and quantized along its last")
    if is_bytes and bits == 4:
        codes, packed = unpack_nibbles(g, data, 2 * data.shape[-1]), data
        if zero_point:
            g.constraints.unify(zero_point.shape[-1], count_blocks(scale.shape[-1], 2))
            zero_point = unpack_nibbles(g, zero_point, scale.shape[-1])
    wanted = [count_blocks(size, block_size) if at == axis else size for at, size in enumerate(codes.shape)]
    for parameter in filter(None, (scale, zero_point)):
        for size, needed in zip(parameter.shape, wanted, strict=True):
            g.constraints.unify(size, needed)
    zero_point = zero_point or g.const(2 ** (bits - 1) if is_bytes else 0, data.dtype, [1] * data.rank)
    return Quantized(codes, Quantization(scale, zero_point, bits, axis, block_size), packed)


def _gather_block_quantized(g: GraphBuilder, call: Call) -> Node:
    """Gather rows of a quantized table. Unlike Gather, this gives zeros for an index that is out of bounds."""
    table = _block_quantized_table(g, call)
    check_type("index", call[1].dtype, (DType.I32, DType.I64))
    axis, indices = normalize_axis(call.get("gather_axis", 0), table.codes.rank), g.cast(call[1], DType.I64)
    size = table.codes.shape[axis]
    inside = composites.clip(g, indices, g.dim(-size), g.dim(size - 1))
    values = quantization.dequantize(g, quantization.gather(g, table, inside, axis))
    is_inside = g.reshape(g.apply("equal", inside, indices), (*indices.shape, *[1] * (table.codes.rank - axis - 1)))
    return g.cast(g.apply("select", is_inside, values, 0), call[2].dtype)


CONVERTERS: dict[str, Converter] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
}
CONTRIB_OPS = {
    "com.microsoft.DequantizeLinear": _with_contrib_axis(_dequantize),
    "com.microsoft.GatherBlockQuantized": ContribOp(
        _gather_block_quantized,
        "data indices scales zero_points?",
        dict.fromkeys(("bits", "block_size", "gather_axis", "quantize_axis"), INT),
    ),
    "com.microsoft.QuantizeLinear": _with_contrib_axis(_quantize),
}
