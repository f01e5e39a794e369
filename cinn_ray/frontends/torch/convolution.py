"""ATen's convolution, which also stands for the transposed ones."""

from collections.abc import Sequence
from typing import Any

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch.call import Call, Converter
from cinn_ray.graph.convolution import Window, add_bias, convolve
from cinn_ray.graph.node import Node
from cinn_ray.graph.transposed_convolution import convolve_transposed
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim


def _convolution(call: Call, x: Node, weights: Node, bias: Node | None, *options: Any) -> Node:
    g, (strides, padding, dilations, is_transposed, output_padding, groups) = call.g, options

    def for_each_axis(values: Sequence[Dim]) -> list[Dim]:
        return list(values) * (x.rank - 2 if len(values) == 1 else 1)

    if not all(map(dims.is_static, [*strides, *padding, *dilations, *output_padding, groups])):
        raise UnsupportedError("its strides, padding, dilation or groups depend on a dynamic dim")
    if not x.dtype.is_float or (bias and bias.dtype is not x.dtype):
        raise UnsupportedError("it is compiled only for floats of one type")
    padding = for_each_axis(padding)
    extras = for_each_axis(output_padding if is_transposed else [0])
    pads = [(pad, pad - extra) for pad, extra in zip(padding, extras, strict=True)]
    window = Window(g.shape(weights)[2:], for_each_axis(strides), for_each_axis(dilations), pads)
    limits = map(max, window.strides, window.dilations)
    if min(*padding, *extras) < 0 or any(extra >= limit for extra, limit in zip(extras, limits, strict=False)):
        raise UnsupportedError("its padding is out of range")  # Tracing lets that pass, and the kernel raises.
    sums = (convolve_transposed if is_transposed else convolve)(g, x, weights, window, groups)
    for ours, theirs in zip(sums.shape, call.shape, strict=True):  # PyTorch spells the same sizes in its own way.
        g.constraints.unify(ours, theirs)
    return add_bias(g, sums, bias)


CONVERTERS: dict[str, Converter] = {"convolution.default": _convolution}
