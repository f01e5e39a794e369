"""ONNX's convolutions, and the attributes that they share with its pools."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.onnx.call import Call, Converter
from cinn_ray.frontends.onnx.contrib import FLOATS, INT, INTS, STRING, ContribOp, with_shape
from cinn_ray.frontends.onnx.quantization import SCALE_TYPES, check_type
from cinn_ray.graph import activations, composites, convolution
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.convolution import Window, add_bias, per_filter
from cinn_ray.graph.node import Node
from cinn_ray.graph.quantization import Quantization, Quantized
from cinn_ray.graph.quantized_convolution import has_plain_sums, integer_convolution, product_scale
from cinn_ray.graph.transposed_convolution import convolve_transposed, covered_sizes
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_BYTES = (DType.U8, DType.I8)
# Each activation of a FusedConv has its function, and the number of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], int]] = {
    "": (lambda _, x: x, 0),
    "Clip": (composites.clip, 2),
    "HardSigmoid": (activations.hard_sigmoid, 2),
    "LeakyRelu": (activations.leaky_relu, 1),
    "Relu": (activations.relu, 0),
    "Sigmoid": (activations.sigmoid, 0),
    "Tanh": (lambda g, x: g.apply("tanh", x), 0),
}


def window_of(g: GraphBuilder, call: Call, kernel: Sequence[int]) -> Window:
    """Return the window that a node's attributes describe over its first input."""
    count, mode = len(kernel), call.get("auto_pad", b"").decode() or "NOTSET"
    pads = call.get("pads", [0] * 2 * count) if mode == "NOTSET" else [0] * 2 * count
    if len(pads) != 2 * count or call[0].rank != count + 2:
        raise ModelError(f"a kernel of {count} axes needs an input of rank {count + 2}, and {2 * count} pads")
    strides, dilations = (call.get(name) or [1] * count for name in ("strides", "dilations"))
    window = Window(kernel, strides, dilations, list(zip(pads[:count], pads[count:], strict=True)))
    if mode in ("NOTSET", "VALID"):
        return window
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"its auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, not {mode!r}")
    return convolution.with_same_padding(window, g.shape(call[0])[2:], is_odd_one_first=mode == "SAME_LOWER")


def _convolution_window(g: GraphBuilder, call: Call, weights: Node) -> Window:
    convolution.check_ranks(call[0], weights)
    window = window_of(g, call, g.shape(weights)[2:])
    if (stated := call.get("kernel_shape")) and list(stated) != list(window.kernel):
        raise ModelError(f"its kernel_shape is {list(stated)}, but its weights have {list(window.kernel)}")
    return window


def _check_floats(call: Call) -> None:
    dtypes = list(dict.fromkeys(each.dtype for each in call.inputs if each))
    if len(dtypes) > 1 or not dtypes[0].is_float:
        raise ModelError(f"its inputs must be floats of one type, but are {' and '.join(dtypes)}")


def _conv_sums(g: GraphBuilder, call: Call) -> Node:
    """Return a Conv's result in the accumulator's type. It reads the codes of dequantized operands if it can."""
    _check_floats(call)
    window, groups = _convolution_window(g, call, call[1]), call.get("group", 1)
    x, weights = (call.quantized.codes_of(g, call[position]) for position in (0, 1))
    if x and weights and has_plain_sums(g, x, weights):
        sums = g.cast(integer_convolution(g, call.folder, x, weights, window, groups), DType.F32)
        sums = g.apply("mul", sums, per_filter(g, product_scale(g, x, weights), sums))
    else:
        sums = convolution.convolve(g, call[0], call[1], window, groups)
    return add_bias(g, sums, call.optional(2))


def _fused_conv(g: GraphBuilder, call: Call) -> Node:
    name, parameters = call.get("activation", b"").decode(), call.get("activation_params", [])
    activate, count = _ACTIVATIONS.get(name, (None, 0))
    if not activate or len(parameters) != count:
        raise UnsupportedError(f"its activation {name!r} with {len(parameters)} parameters is not compiled")
    sums = _conv_sums(g, call)
    if residual := call.optional(3):
        sums = g.apply("add", sums, g.cast(with_shape(g, residual, sums.shape), sums.dtype))
    return g.cast(activate(g, sums, *parameters), call[0].dtype)


def _conv_transpose(g: GraphBuilder, call: Call) -> Node:
    _check_floats(call)
    x, window, mode = call[0], _convolution_window(g, call, call[1]), call.get("auto_pad", b"NOTSET").decode()
    space, count = g.shape(x)[2:], len(window.kernel)
    extras, wanted = call.get("output_padding") or [0] * count, call.get("output_shape") or []
    if len(extras) != count or len(wanted) not in (0, count, count + 2) or min(extras) < 0:
        raise ModelError(f"its output_shape and output_padding must each have {count} sizes, and none may be negative")
    wanted = wanted[-count:]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(space, window.strides, strict=True)]
    pads = []
    for axis, covered in enumerate(covered_sizes(space, window)):
        before, after = window.pads[axis]
        if wanted:
            total = dims.canonical(covered + extras[axis] - wanted[axis])
            if not call.get("output_shape") and total < 0:  # ONNX's text and its shape inference disagree on the size.
                raise UnsupportedError(f"its auto_pad is {mode}, and its stride is longer than its kernel")
            before = dims.floor_divide(dims.maximum(total, 0) + (0 if mode == "SAME_UPPER" else 1), 2)
            after = total - before
        pads.append((before, dims.canonical(after - extras[axis])))
    sums = convolve_transposed(g, x, call[1], replace(window, pads=pads), call.get("group", 1))
    return g.cast(add_bias(g, sums, call.optional(2)), x.dtype)


def _operand(g: GraphBuilder, codes: Node, scale: Node | None, zero_point: Node | None, count: Dim = 1) -> Quantized:
    """Return an operand whose scale and zero point are one number each, or `count` along its first axis."""
    check_type("operand", codes.dtype, _BYTES)
    scale, zero_point = scale or g.const(1, DType.F32), zero_point or g.const(0, codes.dtype)
    check_type("scale", scale.dtype, SCALE_TYPES)
    if zero_point.dtype is not codes.dtype:
        raise ModelError("each operand must have the type of its zero point")

    def aligned(parameter: Node) -> Node:
        size = dims.product(g.shape(parameter))
        return g.reshape(parameter, (1 if size == 1 else g.constraints.unify(size, count), *[1] * (codes.rank - 1)))

    return Quantized(codes, Quantization(aligned(scale), aligned(zero_point), bits=8))


def _conv_integer(g: GraphBuilder, call: Call) -> Node:
    window = _convolution_window(g, call, call[1])
    x = _operand(g, call[0], None, call.optional(2))
    weights = _operand(g, call[1], None, call.optional(3), call[1].shape[0])
    return integer_convolution(g, call.folder, x, weights, window, call.get("group", 1))


def _qlinear_conv(g: GraphBuilder, call: Call) -> Node:
    window, bias = _convolution_window(g, call, call[3]), call.optional(8)
    x, weights = _operand(g, call[0], call[1], call[2]), _operand(g, call[3], call[4], call[5], call[3].shape[0])
    check_type("scale", call[6].dtype, SCALE_TYPES)
    check_type("result", call[7].dtype, _BYTES)
    if bias and bias.dtype is not DType.I32:
        raise ModelError(f"its bias must be int32, but is {bias.dtype}")
    sums = integer_convolution(g, call.folder, x, weights, window, call.get("group", 1))
    sums = g.cast(add_bias(g, sums, bias), DType.F32)
    scale, zero_point = (g.cast(g.reshape(call[position], []), DType.F32) for position in (6, 7))
    multiplier = per_filter(g, g.apply("div", product_scale(g, x, weights), scale), sums)
    return g.cast(g.apply("add", g.apply("rint", g.apply("mul", sums, multiplier)), zero_point), call[7].dtype)


CONVERTERS: dict[str, Converter] = {
    "Conv": lambda g, call: g.cast(_conv_sums(g, call), call[0].dtype),
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "QLinearConv": _qlinear_conv,
}
CONTRIB_OPS = {
    "com.microsoft.FusedConv": ContribOp(
        _fused_conv,
        "X W B? Z?",
        {"activation": STRING, "activation_params": FLOATS, "auto_pad": STRING, "group": INT}
        | dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), INTS),
    )
}
