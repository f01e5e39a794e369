"""The ops of transformers' attention, masks and pools, in forms that fuse and that skip what a mask hides."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from cinn_ray.dtypes import DType
from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.torch import reader
from cinn_ray.frontends.torch.attention import expand_batch
from cinn_ray.frontends.torch.call import Call, Converter
from cinn_ray.frontends.torch.decompositions import Rule
from cinn_ray.graph.attention import attention, window_masks
from cinn_ray.graph.node import Node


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
    """Convert scaled_dot_product_attention, with masks that hide keys outright.

    In PyTorch a NaN in a hidden key shows in the result, but finding one would take a pass over the whole cache.
    """
    if dropout:
        raise UnsupportedError("its dropout draws random numbers")
    g = call.g
    query, key, value = expand_batch(call, query, key, value)
    masks = window_masks(g, query.shape[-2], key.shape[-2], g.dim(0), None, 0) if is_causal else []
    biases: list[Node] = []
    if mask:
        (masks if mask.dtype is DType.BOOL else biases).append(mask)
    return attention(g, query, key, value, masks, scale, biases=biases).output


def _index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node | Sequence[Node]:
    """Read a tensor where it lies if each axis is indexed by all its positions in order, as padding masks are."""
    axes = [_counted_axis(each, size, len(call.shape)) for each, size in zip(indices, call.g.shape(x), strict=False)]
    counted = [axis for axis in axes if axis is not None]
    if len(counted) == x.rank and counted == sorted(set(counted)):
        return x
    usual: Converter = reader.CONVERTERS["index.Tensor"]
    return usual(call, x, indices)


def _counted_axis(index: Node | None, size: object, rank: int) -> int | None:
    """Return the axis along which an index is 0, 1, 2 and so on up to `size`, if it has no other."""
    if index is None or index.rank != rank or size not in index.shape:
        return None
    inner = index
    while inner.op == "reshape" or (inner.op == "add" and inner.inputs[1].op == "const" and inner.inputs[1].value == 0):
        inner = inner.inputs[0]
    return index.shape.index(size) if inner.op == "iota" and inner.shape == (size,) else None


def _put_number(x: Any, indices: Sequence[Any], value: Any, accumulate: bool = False) -> Any:
    """Write one number under a mask, or at some points of a matrix, by a selection. Audio models pad with both."""
    if accumulate or value.dim() or any(it is None for it in indices):
        return NotImplemented
    if len(indices) == 1 and indices[0].dtype is torch.bool:
        return torch.where(indices[0][(..., *[None] * (x.dim() - indices[0].dim()))], value.to(x.dtype), x)
    if len(indices) != 2 or x.dim() != 2 or any(it.dim() != 1 or it.dtype is not torch.int64 for it in indices):
        return NotImplemented
    places = map(torch.arange, x.shape)
    # Indexing the places wraps a negative index, and reports one that is out of bounds.
    rows, columns = (each == each[index][:, None] for each, index in zip(places, indices, strict=True))
    return torch.where((rows[:, :, None] & columns[:, None, :]).any(0), value.to(x.dtype), x)


def _pool(op: Any, x: Any, sizes: Sequence[int]) -> Any:
    """Pool whole axes by a mean. PyTorch's own rule then sets strides, with an op that we do not compile."""
    return x.mean(list(range(-len(sizes), 0)), True) if all(size == 1 for size in sizes) else op.decompose(x, sizes)


_POOLS = torch.ops.aten.adaptive_avg_pool1d.default, torch.ops.aten.adaptive_avg_pool2d.default
DECOMPOSITIONS: dict[Any, Rule] = {op: partial(_pool, op) for op in _POOLS}
DECOMPOSITIONS[torch.ops.aten.index_put.default] = _put_number
CONVERTERS: dict[str, Converter] = reader.CONVERTERS | {
    "index.Tensor": _index,
    "scaled_dot_product_attention": _attention,
}
