"""Paddle's convolutions and their transposes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.frontends.paddle.call import Call, Converter
from cinn_ray.graph import convolution
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.convolution import Window
from cinn_ray.graph.node import Node
from cinn_ray.graph.transposed_convolution import convolve_transposed, covered_sizes


def _window(g: GraphBuilder, call: Call, x: Node) -> Window:
    return padded_window(g, call, x, g.shape(call[1])[2:], call.need("dilations"))


def padded_window(g: GraphBuilder, call: Call, x: Node, kernel: Sequence[int], dilations: Sequence[int]) -> Window:
    """Return the window with an op's strides and padding."""
    mode, pads = call.get("padding_algorithm", "EXPLICIT"), call.need("paddings")
    window = Window(kernel, call.need("strides"), dilations, [(0, 0)] * len(kernel))
    if mode == "SAME":  # Paddle then ignores the dilations.
        return convolution.with_same_padding(replace(window, dilations=[1] * len(kernel)), g.shape(x)[2:])
    if mode == "VALID":
        return window
    if mode != "EXPLICIT":
        raise ModelError(f"its padding_algorithm must be EXPLICIT, SAME or VALID, not {mode!r}")
    before, after = (pads, pads) if len(pads) == len(kernel) else (pads[::2], pads[1::2])
    return replace(window, pads=list(zip(before, after, strict=True)))


def _convolve(g: GraphBuilder, call: Call, x: Node) -> Node:
    return convolution.convolve(g, x, call[1], _window(g, call, x), call.need("groups"))


def _convolve_transposed(g: GraphBuilder, call: Call, x: Node) -> Node:
    window = _window(g, call, x)
    sizes = call.get("output_size") if "output_size" in call.op.attributes else call.values(2)
    if sizes:
        ends = zip(covered_sizes(g.shape(x)[2:], window), window.pads, sizes, strict=True)
        extras = [g.constraints.resolve(size - covered + sum(pads)) for covered, pads, size in ends]
        for extra, stride in zip(extras, window.strides, strict=True):
            g.constraints.require("at_most", 0, extra, "its output_size is too small")
            g.constraints.require("at_most", extra + 1, stride, "its output_size is too large")
    else:
        extras = call.need("output_padding") or [0] * len(window.kernel)
    pads = [(before, after - extra) for (before, after), extra in zip(window.pads, extras, strict=True)]
    return convolve_transposed(g, x, call[1], replace(window, pads=pads), call.need("groups"))


def in_any_layout(apply: Callable[[GraphBuilder, Call, Node], Node], g: GraphBuilder, call: Call) -> Node:
    """Apply an op to images whose channels come first or last. Any weights have one layout for both."""
    if not call[0].dtype.is_float:
        raise UnsupportedError(f"it is not compiled for {call[0].dtype}")
    is_last = call.get("data_format") in ("NWC", "NHWC", "NDHWC")
    result = g.cast(apply(g, call, convolution.to_channels_first(g, call[0]) if is_last else call[0]), call[0].dtype)
    return convolution.to_channels_last(g, result) if is_last else result


_KINDS = ("conv2d", "conv3d", "depthwise_conv2d")
CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_KINDS, partial(in_any_layout, _convolve)),
    **{f"{kind}_transpose": partial(in_any_layout, _convolve_transposed) for kind in _KINDS},
}
