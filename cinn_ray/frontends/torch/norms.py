"""ATen's variances and normalizations, and the norms that its decompositions spell out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.keyed_builder import KeyedBuilder
from cinn_ray.frontends.torch.call import Call, Converter
from cinn_ray.frontends.torch.reductions import Axes, reduced_axes
from cinn_ray.graph import composites, norms
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.composites import widen
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_Spread: TypeAlias = Callable[[norms.Moments, GraphBuilder, Node], Node]


def as_l2_norm(g: KeyedBuilder, root: Node) -> Node:
    """Return the stable norm if this is the square root of a sum of squares, and otherwise the root itself."""
    found = _summed_squares(root.inputs[0]) if root.op == "sqrt" else None
    return g.l2_norm(*found, plain=root) if found else root


def as_rms_norm(g: KeyedBuilder, product: Node) -> Node:
    """Return the stable norm if this is x * rsqrt(mean(x²) + epsilon), and otherwise the product itself."""
    if product.op != "mul":
        return product
    for x, factor in (product.inputs, product.inputs[::-1]):
        match factor:
            case Node("broadcast", (Node("div", (one, Node("sqrt", (Node("add", (mean, epsilon)),)))),)):
                found = _summed_squares(mean.inputs[0]) if mean.op == "div" else None
                if (
                    found
                    and found[0] is x
                    and one.op == epsilon.op == "const"
                    and one.value == 1
                    and epsilon.value >= 0
                ):
                    # Equal computations are one node, so the rest of the pattern is checked by building it.
                    is_mean = mean is composites.mean(g, composites.square(g, x), found[1])
                    return g.rms_normalize(x, found[1], float(epsilon.value)) if is_mean else product
    return product


def _summed_squares(total: Node) -> tuple[Node, Sequence[int]] | None:
    """Return x and the axes, if the node is a sum of x * x."""
    match total.inputs[0] if total.op == "reshape" else total:
        case Node("sum", (Node("mul", (x, other)),), attrs=axes) if x is other and x.dtype.is_float:
            return x, axes
    return None


def _spread_and_mean(spread: _Spread, call: Call, x: Node, axes: Axes, correction: Any, _: bool) -> Sequence[Node]:
    """Return a variance or a standard deviation, as `spread` chooses, and the mean."""
    g, x, axes = call.g, call.promoted(x), reduced_axes(x, axes)
    if correction == 0 and spread is norms.Moments.variance:
        return g.biased_variance_and_mean(x, axes)
    moments = norms.moments(g, x, axes)
    return [spread(moments, g, _bessel(call, x, axes, 1 if correction is None else correction)), moments.mean]


def _bessel(call: Call, x: Node, axes: Sequence[int], correction: Any) -> Node:
    """Return n / (n - correction), for the number of elements along the axes."""
    g = call.g
    count = g.dim(dims.product(x.shape[axis] for axis in axes), x.dtype)
    return g.apply("div", count, g.apply("maximum", g.apply("sub", count, call.tensor(correction, x.dtype)), 0))


def _affine(g: GraphBuilder, normal: Node, scale: Node | None, bias: Node | None) -> Node:
    if scale:
        return composites.affine(g, normal, scale, bias)
    return g.apply("add", normal, g.cast(bias, normal.dtype)) if bias else normal


def _per_channel(g: GraphBuilder, normal: Node, *parameters: Node | None) -> Node:
    shape = [normal.shape[1], *[1] * (normal.rank - 2)]
    return _affine(g, normal, *(each and g.reshape(each, shape) for each in parameters))


def _layer_norm(
    call: Call, x: Node, row: Sequence[object], scale: Node | None, bias: Node | None, epsilon: float
) -> list[Node]:
    g = call.g
    normal, average, factor = g.standardize(widen(g, x), range(x.rank - len(row), x.rank), epsilon)
    return [_affine(g, normal, scale, bias), average, factor]


def _group_norm(
    call: Call, x: Node, scale: Node | None, bias: Node | None, _: Dim, channels: Dim, area: Dim, *rest: Any
) -> list[Node]:
    g, (groups, epsilon) = call.g, rest
    normal, average, factor = norms.standardize_groups(g, widen(g, x), [x.shape[0], channels, area], 1, groups, epsilon)
    return [_per_channel(g, g.reshape(normal, x.shape), scale, bias), average, factor]


def _batch_norm(call: Call, x: Node, scale: Node | None, bias: Node | None, *rest: Any) -> list[Node]:
    """Convert a batch norm in training. If it is given the running statistics, it also returns their new values."""
    g, (*running, training, momentum, epsilon) = call.g, rest
    if not training:
        raise UnsupportedError("this form is compiled only for training")
    x, axes = widen(g, x), [0, *range(2, x.rank)]
    moments = norms.moments(g, x, axes, epsilon)
    normal, factor = moments.standardized(g, epsilon)
    results = [_per_channel(g, normal, scale, bias), moments.mean, factor]
    for old, new in zip(running, (moments.mean, moments.variance(g, _bessel(call, x, axes, 1))), strict=False):
        kept = g.apply("mul", g.cast(old, x.dtype), 1 - momentum)
        results.append(g.apply("add", g.apply("mul", g.reshape(new, old.shape), momentum), kept))
    return results


CONVERTERS: dict[str, Converter] = {
    "_native_batch_norm_legit.no_stats": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "std.correction": lambda *arguments: _spread_and_mean(norms.Moments.standard_deviation, *arguments)[0],
    "std_mean.correction": partial(_spread_and_mean, norms.Moments.standard_deviation),
    "var.correction": lambda *arguments: _spread_and_mean(norms.Moments.variance, *arguments)[0],
    "var_mean.correction": partial(_spread_and_mean, norms.Moments.variance),
}
