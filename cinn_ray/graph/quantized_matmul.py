"""Matrix products of quantized operands, in the two forms that kernels have: an integer `dot` and `scaled_dot`."""

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError
from cinn_ray.graph import composites, quantization
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Node, constants_among, topological
from cinn_ray.graph.quantization import Quantized, count_blocks
from cinn_ray.symbolic import dims

MAX_EXACT_TERMS = (2**31 - 1) // 255**2  # An int32 sum of more products of 8-bit codes could wrap.


def integer_matmul(g: GraphBuilder, folder: Folder, a: Node, a_zero: Node, b: Node, b_zero: Node) -> Node:
    """Return (a - a_zero) @ (b - b_zero) in int32, for matrices of 8-bit integers or batches of them.

    Each zero point has its operand's type and rank, and does not vary along K.
    """
    # The dot takes uint8 by int8. Flipping the top bit moves codes and zero point by the same 128.
    unsigned, signed = with_sign(g, a, DType.U8), with_sign(g, b, DType.I8)
    sums = g.dot(unsigned, signed)
    a_offset, b_offset = (
        g.cast(with_sign(g, zero, dtype), DType.I32) for zero, dtype in ((a_zero, DType.U8), (b_zero, DType.I8))
    )
    a_is_centred = folder.is_all(a_zero, 0 if a.dtype is DType.U8 else -128)
    b_is_centred = folder.is_all(b_zero, 0 if b.dtype is DType.I8 else 128)
    if not a_is_centred:
        column_sums = g.reduce("sum", g.cast(signed, DType.I32), [-2], keepdims=True)
        if not b_is_centred:
            column_sums = g.apply("sub", column_sums, g.apply("mul", b_offset, g.dim(b.shape[-2], DType.I32)))
        sums = g.apply("sub", sums, g.apply("mul", a_offset, column_sums))
    if not b_is_centred:
        row_sums = g.reduce("sum", g.cast(unsigned, DType.I32), [-1], keepdims=True)
        sums = g.apply("sub", sums, g.apply("mul", b_offset, row_sums))
    return sums


def scaled_integer_matmul(g: GraphBuilder, folder: Folder, a: Quantized, b: Quantized) -> Node:
    """Return the float32 product of two tensors of 8-bit codes whose quantization does not vary along K."""
    left, right = a.quantization, b.quantization
    sums = integer_matmul(g, folder, a.codes, left.zero_point, b.codes, right.zero_point)
    scale = g.apply("mul", g.cast(left.scale, DType.F32), g.cast(right.scale, DType.F32))
    return g.apply("mul", g.cast(sums, DType.F32), scale)


def block_matmul(
    g: GraphBuilder, a: Node, codes: Node, scales: Node, zero_points: Node, block_size: int, quantizes_a: bool = False
) -> Node:
    """Multiply floats of any rank by a matrix as `scaled_dot` takes it, whose last block may reach past K.

    If it `quantizes_a`, each block of a row is first rounded to int8, with its largest magnitude as 127.
    """
    *batch, k = a.shape
    m, (blocks, n) = dims.product(batch), scales.shape
    rows, a_scales = _pad(g, g.reshape(a, (m, k)), 1, blocks * block_size), None
    if quantizes_a:
        wide = g.reshape(composites.widen(g, rows), (m, blocks, block_size))
        largest = g.reduce("max", g.apply("abs", wide), [2], keepdims=True)
        inverse = g.apply("select", g.apply("equal", largest, 0), 0, g.apply("div", 127, largest))
        rows = g.reshape(g.cast(g.apply("rint", g.apply("mul", wide, inverse)), DType.I8), rows.shape)
        a_scales = g.reshape(g.apply("div", largest, 127), (m, blocks))
    return g.reshape(g.scaled_dot(rows, codes, scales, zero_points, a_scales), (*batch, n))


def matmul_on_codes(
    g: GraphBuilder, folder: Folder, a: Node, b: Node, a_codes: Quantized | None, b_codes: Quantized | None
) -> Node | None:
    """Return a @ b in float32 from the codes that the operands were dequantized from, if a kernel can read them."""
    if a.dtype is not b.dtype or 0 in (a.rank, b.rank):
        raise ModelError("its operands must have one type and at least one axis each")
    k = g.constraints.unify(a.shape[-1], b.shape[max(b.rank - 2, 0)])
    if not dims.is_static(k):
        return None
    if a_codes and b_codes and k <= MAX_EXACT_TERMS and _has_plain_sums(a_codes, -1, b_codes, -2):
        return scaled_integer_matmul(g, folder, a_codes, b_codes)
    if b_codes and _is_weight_matrix(b_codes):
        return _weight_matmul(g, folder, a, b_codes)
    if a_codes and _is_weight_matrix(a_codes):
        rows, weight = composites.transpose_matrices(g, b), quantization.transpose(g, a_codes, (1, 0))
        product = _weight_matmul(g, folder, rows, weight)
        return product and composites.transpose_matrices(g, product)
    return None


def _has_plain_sums(a: Quantized, a_axis: int, b: Quantized, b_axis: int) -> bool:
    """Return whether both are matrices of 8-bit codes, with one scale and zero point along these axes, their K."""
    return all(
        each.codes.rank >= 2
        and (each.quantization.bits, each.quantization.block_size) == (8, 1)
        and not each.quantization.varies_along(axis)
        for each, axis in ((a, a_axis), (b, b_axis))
    )


def _is_weight_matrix(tensor: Quantized) -> bool:
    """Return whether a tensor is a matrix of small codes that is known at load."""
    parts = topological([tensor.codes, tensor.quantization.scale, tensor.quantization.zero_point])
    is_fixed = constants_among(parts).issuperset(parts)
    return is_fixed and tensor.codes.rank == 2 and tensor.quantization.bits <= 8 and 0 not in tensor.codes.shape


def _weight_matmul(g: GraphBuilder, folder: Folder, a: Node, weight: Quantized) -> Node | None:
    """Multiply by a constant matrix of codes. Return None unless its blocks are whole bytes that lie along K."""
    (k, n), form = weight.codes.shape, weight.quantization
    per_byte = 8 // form.bits
    if form.block_size > 1 and form.axis == 1:
        return None
    per_word = 4 * per_byte  # A CPU's micro-kernels read only blocks of whole words, so a single block is padded.
    block_size = form.block_size if form.varies_along(0) else count_blocks(k, per_word) * per_word
    if block_size == 1 or block_size % per_byte:
        return None
    shape, middle = (count_blocks(k, block_size), n), 2 ** (form.bits - 1)
    offset = middle if weight.codes.dtype is DType.I8 else 0

    def unsigned(codes: Node) -> Node:
        return g.apply("add", g.cast(codes, DType.U8), offset) if offset else codes

    codes = _pad(g, unsigned(weight.codes), 0, shape[0] * block_size)
    if form.bits == 4:
        low, high = (g.slice(codes, 0, first, codes.shape[0] // 2, 2) for first in (0, 1))
        codes = g.apply("or", low, g.apply("shift_left", high, 4))
    is_symmetric = folder.is_all(form.zero_point, middle - offset)
    zero_points = g.const(middle, DType.U8) if is_symmetric else unsigned(form.zero_point)
    return block_matmul(g, a, codes, g.expand(form.scale, shape), g.expand(zero_points, shape), block_size)


def with_sign(g: GraphBuilder, codes: Node, dtype: DType) -> Node:
    """Turn int8 into uint8 by adding 128, or uint8 into int8 by subtracting it."""
    return codes if codes.dtype is dtype else g.cast(g.apply("xor", g.cast(codes, DType.U8), 128), dtype)


def _pad(g: GraphBuilder, x: Node, axis: int, size: int) -> Node:
    """Extend an axis with zeros to this size."""
    shape = g.shape(x)
    return g.concat([x, g.const(0, x.dtype, (*shape[:axis], size - shape[axis], *shape[axis + 1 :]))], axis)
