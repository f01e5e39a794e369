"""ONNX's ops that make, measure or rearrange tensors."""

import numpy as np
from onnx import numpy_helper

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.call import Call, Converter, element_type
from cinn_ray.frontends.onnx.fields import FOUR_BIT_TYPES
from cinn_ray.frontends.onnx.quantization import dequantized
from cinn_ray.graph import composites, integers, numpy_like, quantization
from cinn_ray.graph.builder import GraphBuilder, normalize_axes, normalize_axis
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_NO_LIMIT = 2**62  # Exporters write "to the end" as a number near the limits of int64.


def _constant(g: GraphBuilder, call: Call) -> Node:
    for name, value in call.attributes.items():
        if name == "value" and value.data_type in FOUR_BIT_TYPES:
            call.quantized.four_bit.add(call.outputs[0])
            return g.literal(numpy_helper.to_array(value).astype(FOUR_BIT_TYPES[value.data_type].numpy))
        if name == "value":
            element_type(value.data_type)
            return g.literal(numpy_helper.to_array(value))
        if name.startswith(("value_float", "value_int")):
            return g.literal(np.array(value, np.float32 if "float" in name else np.int64))
        if name == "sparse_value":
            dense = np.zeros(tuple(value.dims), element_type(value.values.data_type).numpy)
            places = numpy_helper.to_array(value.indices)  # These are flat positions, or rows of coordinates.
            flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)
            dense.put(flat, numpy_helper.to_array(value.values))
            return g.literal(dense)
    raise UnsupportedError("only constants of numbers are supported")


def _constant_of_shape(g: GraphBuilder, call: Call) -> Node:
    value = g.reshape(_constant(g, call), []) if call.attributes else g.const(0, DType.F32)
    return g.expand(value, call.values(0))


def _shape(g: GraphBuilder, call: Call) -> Node:
    sizes = g.shape(call[0])[call.get("start", 0) : call.get("end")]
    return call.folder.tensor(np.array(sizes, np.int64 if all(map(dims.is_static, sizes)) else object), DType.I64)


def _reshape(g: GraphBuilder, call: Call) -> Node:
    shape = call.values(1)
    return numpy_like.reshape(g, call[0], shape if call.get("allowzero") else numpy_like.copy_zeros(g, call[0], shape))


def _flatten(g: GraphBuilder, call: Call) -> Node:
    axis, shape = call.get("axis", 1), call[0].shape
    if abs(axis) > len(shape):
        raise ModelError(f"its axis must be from {-len(shape)} to {len(shape)}, not {axis}")
    return g.reshape(call[0], [dims.product(shape[:axis]), dims.product(shape[axis:])])


def _squeeze(g: GraphBuilder, call: Call) -> Node:
    shape, axes = g.shape(call[0]), call.integers(1, "axes")
    if axes is None:
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        # Without axes a symbolic dim of 1 would go as well, and the rank cannot change from call to call.
        for size in shape:
            if dims.signed_symbols(size):
                raise UnsupportedError("the value of an input decides its rank")
            if not dims.is_static(size):
                g.constraints.require("differ", size, 1, "since it has no axes and so would drop that one too")
    dropped = normalize_axes(axes, len(shape))
    for axis in dropped:
        g.constraints.unify(shape[axis], 1)
    return g.reshape(call[0], [size for axis, size in enumerate(shape) if axis not in dropped])


def _from_start(index: Dim, size: Dim) -> Dim:
    """Return a slice's bound as an offset from the start of its axis. A negative one counts from the end."""
    if dims.is_static(index) and abs(index) >= _NO_LIMIT:
        return size if index > 0 else -1
    return index + size * dims.is_negative_flag(index)


def _slice(g: GraphBuilder, call: Call) -> Node:
    result, starts, ends = call[0], call.values(1, "starts"), call.values(2, "ends")
    axes = call.integers(3, "axes") or range(len(starts))
    for start, end, axis, step in zip(starts, ends, axes, call.integers(4) or [1] * len(starts), strict=True):
        if step == 0:
            raise ModelError("its step is 0")
        axis = normalize_axis(axis, result.rank)
        size = g.shape(result)[axis]
        # Clamps that could only matter to an empty slice are left out, which keeps its size a short expression.
        first, end = dims.maximum(_from_start(start, size), 0), _from_start(end, size)
        if step > 0:
            span = dims.minimum(end, size) - first
        else:
            first = dims.minimum(first, size - 1)
            span = first - dims.maximum(end, -1)
        count = dims.floor_divide(dims.maximum(span, 0) + abs(step) - 1, abs(step))
        result = g.slice(result, axis, numpy_like.start_within(first, size), count, step)
    return result


def _split(g: GraphBuilder, call: Call) -> list[Node]:
    axis = normalize_axis(call.get("axis", 0), call[0].rank)
    total, count = g.shape(call[0])[axis], len(call.outputs)
    sizes = call.values(1) if call.optional(1) else call.get("split")
    if call.get("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {call.get('num_outputs')}, but it has {count} outputs")
    if not sizes:
        share = dims.exact_quotient(total, count) or dims.floor_divide(total + count - 1, count)
        sizes = [share] * (count - 1) + [total - share * (count - 1)]
    return composites.split(g, call[0], axis, sizes)


def _gather(g: GraphBuilder, call: Call) -> Node:
    """Take a dequantized table's codes first, so that it stays small."""
    axis = normalize_axis(call.get("axis", 0), call[0].rank)
    if table := call.quantized.codes_of(g, call[0]):
        return dequantized(g, call, quantization.gather(g, table, call[1], axis), call[0].dtype)
    return g.gather(call[0], call[1], axis)


def _pad(g: GraphBuilder, call: Call) -> Node:
    """Pad one axis after another. A negative pad crops."""
    result, pads, mode = call[0], call.values(1, "pads"), call.choice("mode", "constant", "edge", "reflect", "wrap")
    listed = call.integers(3)
    axes = range(result.rank) if listed is None else listed
    if len(pads) != 2 * len(axes):
        raise ModelError(f"it needs {2 * len(axes)} pads, but has {len(pads)}")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis = normalize_axis(axis, result.rank)
        cuts = dims.maximum(-before, 0), dims.maximum(-after, 0)
        before, after = dims.maximum(before, 0), dims.maximum(after, 0)
        if mode == "constant":
            fill = g.reshape(call[2], []) if call.optional(2) else g.const(call.get("value", 0), result.dtype)
            edges = [g.expand(fill, (*result.shape[:axis], n, *result.shape[axis + 1 :])) for n in (before, after)]
            result = _crop(g, g.concat([edges[0], result, edges[1]], axis), axis, *cuts)
            continue
        result = _crop(g, result, axis, *cuts)
        size = result.shape[axis]
        spans = g.apply("sub", g.iota(before), g.dim(before)), g.apply("add", g.iota(after), g.dim(size))
        edges = [g.gather(result, _source_positions(g, positions, size, mode), axis) for positions in spans]
        result = g.concat([edges[0], result, edges[1]], axis)
    return result


def _crop(g: GraphBuilder, x: Node, axis: int, before: Dim, after: Dim) -> Node:
    g.constraints.require("at_most", before + after, x.shape[axis])
    return g.slice(x, axis, before, x.shape[axis] - before - after)


def _source_positions(g: GraphBuilder, positions: Node, size: Dim, mode: str) -> Node:
    """Map positions outside an axis to those inside it that a mode of Pad reads."""
    if mode == "edge":
        return composites.clip(g, positions, 0, g.dim(size - 1))
    if mode == "wrap":
        return g.apply("mod", positions, g.dim(size))
    period = g.dim(2 * size - 2)
    phase = g.apply("mod", positions, period)
    return g.apply("minimum", phase, g.apply("sub", period, phase))


def _range(g: GraphBuilder, call: Call) -> Node:
    (start,), (limit,), (delta,) = call.values(0), call.values(1), call.constants(2)
    dtype = call[0].dtype
    if not isinstance(delta, int | float) or delta == 0:
        raise UnsupportedError("its delta must be a constant other than 0")
    result = g.cast(g.iota(composites.range_length(start, limit, delta)), dtype.compute)
    if delta != 1:
        result = g.apply("mul", result, g.cast(call[2], dtype.compute))
    return g.cast(result if start == 0 else g.apply("add", result, g.cast(call[0], dtype.compute)), dtype)


def _tile(g: GraphBuilder, call: Call) -> Node:
    repeats = call.values(1)
    if len(repeats) != call[0].rank:
        raise ModelError(f"it needs {call[0].rank} repeats, but has {len(repeats)}")
    return composites.tile(g, call[0], repeats)


def _trilu(g: GraphBuilder, call: Call) -> Node:
    offset = integers.diagonal_offset(g, g.reshape(call[1], [])) if call.optional(1) else None
    return composites.triangle(g, call[0], offset, is_upper=bool(call.get("upper", 1)))


def _one_hot(g: GraphBuilder, call: Call) -> Node:
    (depth,) = call.values(1)
    depth = int(depth) if isinstance(depth, float) else depth
    axis = normalize_axis(call.get("axis", -1), call[0].rank + 1)
    indices = g.unsqueeze(g.cast(call[0], DType.I64), [axis])
    if call.opset >= 11:  # Until then a negative index was in no class.
        indices = g.apply("select", g.apply("less", indices, 0), g.apply("add", indices, g.dim(depth)), indices)
    classes = g.reshape(g.iota(depth), [depth] + [1] * (call[0].rank - axis))
    off, on = (g.slice(call[2], 0, position, 1) for position in range(2))
    return g.apply("select", g.apply("equal", indices, classes), on, off)


def _depth_to_space(g: GraphBuilder, call: Call) -> Node:
    (batch, channels, height, width), block = call[0].shape, call.need("blocksize")
    depth = dims.floor_divide(channels, block * block)
    if call.choice("mode", "DCR", "CRD") == "DCR":
        channel_axes, perm = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        channel_axes, perm = (depth, block, block), (0, 1, 4, 2, 5, 3)
    moved = g.transpose(g.reshape(call[0], (batch, *channel_axes, height, width)), perm)
    return g.reshape(moved, (batch, depth, height * block, width * block))


def _space_to_depth(g: GraphBuilder, call: Call) -> Node:
    (batch, channels, *spatial), block = call[0].shape, call.need("blocksize")
    height, width = (dims.floor_divide(size, block) for size in spatial)
    perm = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = g.transpose(g.reshape(call[0], (batch, channels, height, block, width, block)), perm)
    return g.reshape(moved, (batch, channels * block * block, height, width))


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda g, call: g.concat(call.operands, call.need("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda g, call: g.expand(call[0], call.values(1)),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda g, call: g.gather_elements(call[0], call[1], call.get("axis", 0)),
    "GatherND": lambda g, call: g.gather_nd(call[0], call[1], call.get("batch_dims", 0)),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda g, call: g.dim(dims.product(call[0].shape)),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda g, call: g.transpose(call[0], call.get("perm", range(call[0].rank)[::-1])),
    "Trilu": _trilu,
    "Unsqueeze": lambda g, call: g.unsqueeze(call[0], call.integers(1, "axes") or []),
}
