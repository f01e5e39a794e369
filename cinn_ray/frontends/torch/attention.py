"""PyTorch's scaled dot-product attention, and the fused kernels that tracing turns it into."""

import math
from typing import Any

from cinn_ray.dtypes import DType
from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch.call import Call, Converter
from cinn_ray.graph.attention import attention, for_each_head, softmax_or_zeros, window_masks
from cinn_ray.graph.builder import GraphBuilder, normalize_axis
from cinn_ray.graph.composites import widen
from cinn_ray.graph.node import Node, topological
from cinn_ray.symbolic.dims import Dim


def _attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    *_: object,
) -> Node:
    """Convert scaled_dot_product_attention. The shapes tell whether heads are grouped, without `enable_gqa`."""
    windows = _causal(call.g, query, key, 0) if is_causal else []
    masks = [mask] if mask else []
    if call.node.target.namespace == "aten" and _has_fused_kernel(query, key, value):
        return _attend(call, query, key, value, masks, windows, dropout, scale)
    return _attend(call, query, key, value, masks + windows, [], dropout, scale)


def _has_fused_kernel(*operands: Node) -> bool:
    """Return whether PyTorch's fused kernels take these operands, which need rank 4 and one batch and head size."""
    return all(it.rank == 4 for it in operands) and len({(it.shape[0], it.shape[3]) for it in operands}) == 1


def expand_batch(call: Call, query: Node, key: Node, value: Node) -> tuple[Node, Node, Node]:
    """Broadcast an attention's operands to the batch axes of its result, and give each an axis of heads."""
    g = call.g
    *batch, heads = call.shape[:-2] or (1,)
    query = g.expand(query, (*batch, heads, *query.shape[-2:]))
    # Keys and values keep their own number of heads, which is 1 where they have no such axis.
    key, value = (g.expand(each, (*batch, 1, *each.shape[-2:])) for each in (key, value))
    return query, key, value


def _causal(g: GraphBuilder, query: Node, key: Node, offset: Dim) -> list[Node]:
    return window_masks(g, query.shape[-2], key.shape[-2], g.dim(offset), None, 0)


def _attend(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    added: list[Node],
    windows: list[Node],
    dropout: float,
    scale: float | None,
) -> Node:
    """Build attention with masks that are `added` to the scores, and `windows` that hide keys outright.

    A NaN score shows through an added mask, as it does in PyTorch. Only a fused kernel's windows hide one.
    """
    if dropout:
        raise UnsupportedError("its dropout draws random numbers")
    g = call.g
    query, key, value = expand_batch(call, query, key, value)
    # Kernels skip the blocks of keys that a mask made from positions hides, which is worth one pass over the keys.
    positional = [mask for mask in added if any(node.op == "iota" for node in topological([mask]))]
    biases = [_as_bias(g, mask, query.dtype.compute) for mask in added if mask not in positional]
    output = attention(g, query, key, value, positional + windows, scale, biases=biases).output
    return g.apply("select", _has_non_finite_score(g, query, key, scale), math.nan, output) if positional else output


def _as_bias(g: GraphBuilder, mask: Node, dtype: DType) -> Node:
    """Return a mask as numbers to add to the scores."""
    return g.apply("select", mask, 0, g.const(-math.inf, dtype)) if mask.dtype is DType.BOOL else mask


def _has_non_finite_score(g: GraphBuilder, query: Node, key: Node, scale: float | None) -> Node:
    """Return, for each query, whether its score for some key is NaN or +inf.

    One of its features times that feature's extreme over the keys is then NaN or +inf too.
    """
    signed = widen(g, query) if scale is None else g.apply("mul", widen(g, query), scale)
    extremes = (for_each_head(g, g.reduce(op, widen(g, key), [-2], True), query.shape[-3]) for op in ("max", "min"))
    peaks = g.apply("maximum", *(g.apply("mul", signed, each) for each in extremes))
    is_bad = g.apply("not", g.apply("less", g.reduce("max", peaks, [-1], keepdims=True), math.inf))
    return g.apply("and", is_bad, g.apply("less", 0, g.dim(key.shape[-2])))


def _cpu_flash(
    call: Call, query: Node, key: Node, value: Node, dropout: float, is_causal: bool, mask: Node | None, scale: Any
) -> Node:
    return _attention(call, query, key, value, mask, dropout, is_causal, scale)


def _cuda_flash(
    call: Call, query: Node, key: Node, value: Node, dropout: float, is_causal: bool, _: bool, scale: Any
) -> Node:
    """Convert CUDA's flash attention, whose causal mask aligns the last query with the last key, not the first."""
    windows = _causal(call.g, query, key, key.shape[-2] - query.shape[-2]) if is_causal else []
    return _attend(call, query, key, value, [], windows, dropout, scale)


def _efficient_or_cudnn(
    call: Call, query: Node, key: Node, value: Node, bias: Node | None, _: bool, dropout: float, *rest: Any
) -> Node:
    is_causal, scale = rest[0], rest[-1]  # Between them, cuDNN's has a flag for debugging.
    return _attention(call, query, key, value, bias, dropout, is_causal, scale)


def _safe_softmax(call: Call, x: Node, axis: int, _: object) -> Node:
    """Convert the softmax that gives zeros for a row of -inf."""
    g, x = call.g, call.promoted(x)
    x = x if x.rank else g.reshape(x, [1])
    axis, swap = normalize_axis(axis, x.rank), list(range(x.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return g.transpose(softmax_or_zeros(g, g.transpose(x, swap)), swap)


# These have further results for the backward pass, and are ours only where nothing reads those.
FUSED_KERNELS: dict[str, Converter] = {
    "_scaled_dot_product_cudnn_attention.default": _efficient_or_cudnn,
    "_scaled_dot_product_efficient_attention.default": _efficient_or_cudnn,
    "_scaled_dot_product_flash_attention.default": _cuda_flash,
    "_scaled_dot_product_flash_attention_for_cpu.default": _cpu_flash,
}
CONVERTERS: dict[str, Converter] = {
    **FUSED_KERNELS,
    "_safe_softmax": _safe_softmax,
    "cinn_ray.scaled_dot_product_attention": _attention,
    "scaled_dot_product_attention": _attention,
}
