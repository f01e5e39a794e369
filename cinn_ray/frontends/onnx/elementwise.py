"""ONNX's elementwise ops and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce

from cinn_ray.dtypes import DType
from cinn_ray.frontends import spelled_out_norms
from cinn_ray.frontends.onnx.call import Call, Converter, element_type
from cinn_ray.frontends.onnx.fields import FOUR_BIT_TYPES
from cinn_ray.graph import activations, composites, integers, norms, quantization
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import Node

_MAX_FLOAT32 = 3.4028234663852886e38
_SAME_NAME = (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor",
    "Log", "Log1p", "Neg", "Not", "Sin", "Sinh", "Sqrt", "Tan", "Tanh",
)  # fmt: skip
_UNARY = {name: name.lower() for name in _SAME_NAME} | {"BitwiseNot": "not", "Round": "rint"}
_BINARY = {
    "Add": "add", "Sub": "sub", "And": "and", "Or": "or", "Xor": "xor", "BitwiseAnd": "and",
    "BitwiseOr": "or", "BitwiseXor": "xor", "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal",
}  # fmt: skip


def _direct(op: str, positions: tuple[int, ...], g: GraphBuilder, call: Call) -> Node:
    """Apply one of our ops to the inputs at these positions."""
    return g.apply(op, *(call[position] for position in positions))


def _div_or_mul(op: str, g: GraphBuilder, call: Call) -> Node:
    """Convert a Div or a Mul, or the whole layer norm that it ends if an exporter spelled one out."""
    norm = spelled_out_norms.find_layer_norm(g, op, call[0], call[1], call.folder)
    return norms.standardize(g, *norm)[0] if norm else g.apply(op, call[0], call[1])


def _variadic(op: str, g: GraphBuilder, call: Call) -> Node:
    """Fold a binary op over all the inputs, from the left."""
    return reduce(partial(g.apply, op), call.operands)


def _activation(function: Callable[[GraphBuilder, Node, Call], Node]) -> Converter:
    """Return a converter that computes the function in float32 for a half type."""
    return lambda g, call: g.cast(function(g, composites.widen(g, call[0]), call), call[0].dtype)


def _selu(g: GraphBuilder, x: Node, call: Call) -> Node:
    elu = activations.elu(g, x, call.get("alpha", 1.6732631921768188))
    return g.apply("mul", elu, call.get("gamma", 1.0507010221481323))


def _gelu(g: GraphBuilder, x: Node, call: Call) -> Node:
    is_exact = call.choice("approximate", "none", "tanh") == "none"
    return activations.gelu(g, x) if is_exact else activations.gelu_tanh(g, x)


def _erf(g: GraphBuilder, call: Call) -> Node:
    x = call[0]  # Its first version takes integers too.
    return g.cast(g.apply("erf", g.cast(x, DType.F64) if x.dtype.is_integer else x), x.dtype)


def _cast(g: GraphBuilder, call: Call) -> Node:
    code = call.need("to")
    return (
        _to_four_bits(g, call, FOUR_BIT_TYPES[code]) if code in FOUR_BIT_TYPES else g.cast(call[0], element_type(code))
    )


def _cast_like(g: GraphBuilder, call: Call) -> Node:
    return _to_four_bits(g, call, call[1].dtype) if call.bits(1) == 4 else g.cast(call[0], call[1].dtype)


def _to_four_bits(g: GraphBuilder, call: Call, dtype: DType) -> Node:
    """Round a float to the nearest integer, as ONNX does for these types alone, and keep an integer's low bits.

    A float that is out of range has no defined result, and gives 0 as in ONNX's reference.
    """
    call.quantized.four_bit.add(call.outputs[0])
    if not call[0].dtype.is_float:
        return quantization.wrap_to_nibble(g, call[0], dtype)
    rounded = g.cast(g.apply("rint", call[0]), dtype)
    return g.apply("select", g.apply("equal", quantization.wrap_to_nibble(g, rounded, dtype), rounded), rounded, 0)


def _clip(g: GraphBuilder, call: Call) -> Node:
    if call.opset < 11:
        return composites.clip(g, call[0], call.get("min", -_MAX_FLOAT32), call.get("max", _MAX_FLOAT32))
    # A bound with one element is a scalar whatever its rank, and adds no axis.
    low, high = (
        g.reshape(bound, []) if bound and set(g.shape(bound)) == {1} else bound for bound in map(call.optional, (1, 2))
    )
    return composites.clip(g, call[0], low, high)


def _shrink(g: GraphBuilder, call: Call) -> Node:
    x = composites.widen(g, call[0]) if call[0].dtype.is_float else g.cast(call[0], DType.F64)
    bias, edge = call.get("bias", 0.0), call.get("lambd", 0.5)
    above = g.apply("select", g.apply("less", edge, x), g.apply("sub", x, bias), 0)
    return g.cast(g.apply("select", g.apply("less", x, -edge), g.apply("add", x, bias), above), call[0].dtype)


def _is_inf(g: GraphBuilder, call: Call) -> Node:
    """Test for each infinity that the attributes ask for. Stored keys have this form, and not `composites.is_inf`."""
    found = g.const(False, DType.BOOL, call[0].shape)
    for attribute, infinity in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        if call.get(attribute, 1):
            found = g.apply("or", found, g.apply("equal", call[0], infinity))
    return found


def _mean(g: GraphBuilder, call: Call) -> Node:
    return g.apply("div", _variadic("add", g, call), len(call.inputs))


def _bit_shift(g: GraphBuilder, call: Call) -> Node:
    direction = call.choice("direction", "LEFT", "RIGHT")  # ONNX's checker has required it.
    return g.apply("shift_left" if direction == "LEFT" else "shift_right", call[0], call[1])


_ACTIVATIONS: dict[str, Callable[[GraphBuilder, Node, Call], Node]] = {
    "Celu": lambda g, x, call: activations.elu(g, x, call.get("alpha", 1.0), call.get("alpha", 1.0)),
    "Elu": lambda g, x, call: activations.elu(g, x, call.get("alpha", 1.0)),
    "Gelu": _gelu,
    "HardSigmoid": lambda g, x, call: activations.hard_sigmoid(g, x, call.get("alpha", 0.2), call.get("beta", 0.5)),
    "HardSwish": lambda g, x, _: activations.hard_swish(g, x),
    "LeakyRelu": lambda g, x, call: activations.leaky_relu(g, x, call.get("alpha", 0.01)),
    "Mish": lambda g, x, _: g.apply("mul", x, g.apply("tanh", activations.softplus(g, x))),
    "Selu": _selu,
    "Sigmoid": lambda g, x, _: activations.sigmoid(g, x),
    "Softplus": lambda g, x, _: activations.softplus(g, x),
    "Softsign": lambda g, x, _: activations.softsign(g, x),
    "Swish": lambda g, x, call: activations.silu(g, x, call.get("alpha", 1.0)),
    "ThresholdedRelu": lambda g, x, call: activations.thresholded_relu(g, x, call.get("alpha", 1.0)),
}

CONVERTERS: dict[str, Converter] = {
    **{name: partial(_direct, op, (0,)) for name, op in _UNARY.items()},
    **{name: partial(_direct, op, (0, 1)) for name, op in _BINARY.items()},
    **{name: _activation(function) for name, function in _ACTIVATIONS.items()},
    "Div": partial(_div_or_mul, "div"),
    "BitShift": _bit_shift,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Erf": _erf,
    "Greater": partial(_direct, "less", (1, 0)),
    "GreaterOrEqual": partial(_direct, "less_equal", (1, 0)),
    "Identity": lambda _, call: call[0],
    "IsInf": _is_inf,
    "IsNaN": lambda g, call: composites.is_nan(g, call[0]),
    "Max": partial(_variadic, "maximum"),
    "Mean": _mean,
    "Min": partial(_variadic, "minimum"),
    "Mod": lambda g, call: g.apply("rem" if call.get("fmod") else "mod", call[0], call[1]),
    "Mul": partial(_div_or_mul, "mul"),
    "Pow": lambda g, call: integers.power(g, call[0], call[1]),
    "PRelu": lambda g, call: activations.leaky_relu(g, call[0], call[1]),
    "Reciprocal": lambda g, call: composites.reciprocal(g, call[0]),
    "Relu": lambda g, call: activations.relu(g, call[0]),
    "Shrink": _shrink,
    "Sign": lambda g, call: composites.sign(g, call[0]),
    "Sum": partial(_variadic, "add"),
    "Where": partial(_direct, "select", (0, 1, 2)),
}
