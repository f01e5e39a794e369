"""onnxruntime's ops for decoders: GroupQueryAttention, which also updates a KV cache, and RotaryEmbedding."""

from collections.abc import Sequence
from functools import partial, reduce

from cinn_ray.dtypes import DType
from cinn_ray.frontends.onnx.attention import merge_heads, split_heads, to_heads
from cinn_ray.frontends.onnx.call import Call
from cinn_ray.frontends.onnx.contrib import (
    FLOAT,
    INT,
    STRING,
    ContribOp,
    check_floats,
    look_up,
    refuse_options,
    refuse_unless,
    with_shape,
)
from cinn_ray.frontends.onnx.contrib_attention import head_count, is_set, score_biases
from cinn_ray.graph import composites
from cinn_ray.graph.attention import attention, rotate, window_masks
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import Append, Check, Node
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.dims import Dim

_PAST_KEY, _PAST_VALUE, _SEQLENS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS = range(3, 11)


def _rotary_embedding(g: GraphBuilder, call: Call) -> Node:
    check_floats(call, {0: [3, 4], 2: [2], 3: [2]})
    refuse_options(call, is_packed_batching=0, scale=1.0)
    x, positions, rotary_dim = call[0], call[1], 2 * call[2].shape[1]
    refuse_unless(positions.dtype is DType.I64, f"its position_ids of {positions.dtype}")
    if partial_size := call.get("rotary_embedding_dim"):
        refuse_unless(
            not dims.is_static(rotary_dim) or rotary_dim == partial_size, "a cache of another width than it rotates"
        )
        g.constraints.unify(rotary_dim, partial_size)
    heads, heads_axis = x, 1
    if x.rank == 3:
        count = head_count(call) if partial_size or call.get("num_heads") else dims.floor_divide(x.shape[2], rotary_dim)
        heads, heads_axis = split_heads(g, x, count), 2
    if not partial_size:
        g.constraints.unify(rotary_dim, heads.shape[3])
    batch, length = x.shape[0], x.shape[-2]
    if positions.rank < 2:  # It is the position of the first token.
        positions = g.apply("add", g.reshape(positions, (1, 1)), g.iota(length))
    else:
        with_shape(g, positions, (batch, length))
    cos, sin = (g.unsqueeze(look_up(g, call[at], positions), [heads_axis]) for at in (2, 3))
    return g.reshape(rotate(g, heads, cos, sin, is_set(call, "interleaved")), x.shape)


def _group_query_attention(g: GraphBuilder, call: Call) -> list[Node]:
    """Return the output, and the present keys and values."""
    _check_form(call)
    query, key, value = _unpacked(g, call)
    batch, _, length, _ = g.shape(query)
    empty_shape = batch, key.shape[1], 0, key.shape[3]
    pasts = [call.optional(at) or g.const(0, key.dtype, empty_shape) for at in (_PAST_KEY, _PAST_VALUE)]
    capacity = g.constraints.unify(pasts[0].shape[2], pasts[1].shape[2])
    total = _total_length(g, call, length, capacity)
    is_prompt = g.apply("equal", g.dim(total), g.dim(length))
    ends = g.apply("add", g.cast(g.reshape(call[_SEQLENS], (batch, 1)), DType.I64), 1)
    _check_lengths(g, ends, g.apply("select", is_prompt, 1, g.dim(length)), total)
    # A prompt starts the cache and may end in padding. Any later tokens are the last of their sequence.
    starts = g.apply("select", is_prompt, 0, g.apply("maximum", g.apply("sub", ends, g.dim(length)), 0))
    if is_set(call, "do_rotary"):
        positions = _positions(g, call, starts, is_prompt, length)
        cos, sin = (g.unsqueeze(look_up(g, call[at], positions), [1]) for at in (_COS, _SIN))
        query, key = (rotate(g, each, cos, sin, is_set(call, "rotary_interleaved")) for each in (query, key))
    present_length = dims.maximum(total, capacity)
    presents = [_appended(g, *pair, starts, present_length) for pair in zip(pasts, (key, value), strict=True)]
    _note_appends(g, presents, pasts, (key, value), starts)
    key, value = (g.slice(each, 2, 0, total) for each in presents)
    masks = [*score_biases(g, call.optional(_BIAS), length, total), *_masks(g, call, starts, ends, length, total)]
    output = attention(g, query, key, value, masks, call.get("scale") or None, max(call.get("softcap", 0), 0)).output
    return [merge_heads(g, g.cast(output, query.dtype)), *presents]


def _check_form(call: Call) -> None:
    """Raise `UnsupportedError` for a form of GroupQueryAttention that we do not compile.

    Any qk_norm_epsilon passes, since it counts only beside the weights of those norms, which `ContribOp` refuses.
    """
    check_floats(call, {0: [3], 1: [3], 2: [3], _PAST_KEY: [4], _PAST_VALUE: [4], _COS: [2], _SIN: [2], _BIAS: [4]})
    refuse_options(call, k_quant_type=b"NONE", v_quant_type=b"NONE", kv_cache_bit_width=0)
    refuse_options(call, qk_output=0, sliding_window_cache=0)
    refuse_unless(call.get("smooth_softmax", -1) in (-1, 0), "smooth_softmax")
    for first, name in ((1, "key and value"), (_PAST_KEY, "past_key and past_value")):
        refuse_unless(bool(call.optional(first)) == bool(call.optional(first + 1)), f"one of {name} without the other")
    has_angles = call.optional(_COS) and call.optional(_SIN)
    refuse_unless(has_angles or not call.get("do_rotary"), "do_rotary without cos_cache and sin_cache")
    window = call.get("local_window_size", -1)
    refuse_unless(window == -1 or (window > 0 and call.get("causal", 1)), f"its local_window_size of {window}")
    refuse_unless(call[_SEQLENS].dtype is call[_TOTAL].dtype is DType.I32, "a length of another type than int32")


def _unpacked(g: GraphBuilder, call: Call) -> list[Node]:
    """Return the new queries, keys and values as [batch, heads, length, size]."""
    heads, kv_heads = head_count(call), head_count(call, "kv_num_heads")
    if not call.optional(1):
        return composites.split(g, to_heads(g, call[0], heads + 2 * kv_heads), 1, [heads, kv_heads, kv_heads])
    query = to_heads(g, call[0], heads)
    batch, _, length, size = g.shape(query)
    own_length = g.shape(call[1])[1]
    refuse_unless(own_length == length or not dims.is_static(own_length), "a key of another length than the query")
    return [query, *(to_heads(g, with_shape(g, call[at], (batch, length, kv_heads * size)), kv_heads) for at in (1, 2))]


def _total_length(g: GraphBuilder, call: Call, length: Dim, capacity: Dim) -> Dim:
    """Return total_sequence_length as a dim, since it decides whether the cache grows."""
    totals = call.values(_TOTAL)
    refuse_unless(len(totals) == 1, f"a total_sequence_length of {len(totals)} elements")
    reason = "since total_sequence_length counts the new tokens and those in the cache"
    g.constraints.require("at_most", length, totals[0], reason)
    g.constraints.require("at_most", totals[0], capacity + length, reason)
    return g.constraints.resolve(totals[0])


def _check_lengths(g: GraphBuilder, ends: Node, least: Node, total: Dim) -> None:
    """Make a call raise if a sequence's length is out of range. All layers of a model share one check."""
    is_outside = g.apply("or", g.apply("less", ends, least), g.apply("less", g.dim(total), ends))
    failed = g.reduce("max", is_outside, [0, 1])
    if all(check.failed is not g.cast(failed, DType.I64) for check in g.checks):
        g.check(
            failed,
            f"{g.constraints.origin} has a seqlens_k that is out of range. Give each sequence's length minus 1: that "
            "length is from 1 to total_sequence_length, and after the prompt it includes all of the new tokens.",
        )


def _positions(g: GraphBuilder, call: Call, starts: Node, is_prompt: Node, length: Dim) -> Node:
    """Return the position of each new token. Of a prompt's position_ids only the first counts."""
    given = call.optional(_POSITIONS)
    if not given:
        return g.apply("add", starts, g.iota(length))
    refuse_unless(given.dtype is DType.I64, f"its position_ids of {given.dtype}")
    with_shape(g, given, (starts.shape[0], length))
    for size in given.shape:
        g.constraints.require("at_most", 1, size)
    first = g.slice(g.slice(given, 0, 0, 1), 1, 0, 1)
    return g.apply("select", is_prompt, g.apply("add", first, g.iota(length)), given)


def _appended(g: GraphBuilder, past: Node, new: Node, starts: Node, size: Dim) -> Node:
    """Return a cache of this size, in which each sequence has its past up to its start, the new rows, and zeros."""
    length = new.shape[2]
    offsets = g.apply("sub", g.iota(size), starts)
    rows = g.unsqueeze(composites.clip(g, offsets, 0, g.dim(length - 1)), [2])
    moved = g.transpose(g.gather_nd(g.transpose(new, (0, 2, 1, 3)), rows, 1), (0, 2, 1, 3))
    offsets = g.unsqueeze(offsets, [1, 3])
    kept = g.slice(g.concat([past, g.const(0, new.dtype, new.shape)], 2), 2, 0, size)
    later = g.apply("select", g.apply("less", offsets, g.dim(length)), moved, 0)
    return g.apply("select", g.apply("less", offsets, 0), kept, later)


def _note_appends(
    g: GraphBuilder, presents: Sequence[Node], pasts: Sequence[Node], rows: Sequence[Node], starts: Node
) -> None:
    """Tell a session that each present is its past and its new rows, so long as every sequence starts at one place."""
    is_elsewhere = g.apply("not", g.apply("equal", starts, g.dim(pasts[0].shape[2])))
    failed = g.cast(g.reduce("max", is_elsewhere, [0, 1]), DType.I64)
    message = (
        f"{g.constraints.origin} puts a padded sequence's new tokens over its padding, which a session cannot do. "
        "Give each sequence a session of its own."
    )
    for present, past, new in zip(presents, pasts, rows, strict=True):
        g.appends[present] = Append(past, new, 2, Check(failed, g.constraints.origin, message))


def _masks(g: GraphBuilder, call: Call, starts: Node, ends: Node, queries: Dim, keys: Dim) -> list[Node]:
    """Return the masks for each sequence's length, for causality and for the window."""
    masks = [g.apply("less", g.iota(keys), g.unsqueeze(ends, [2, 3]))]
    if is_set(call, "causal", 1):
        window = call.get("local_window_size", -1)
        before = None if window == -1 else window - 1  # The window includes the query's own key.
        masks += window_masks(g, queries, keys, g.unsqueeze(starts, [2, 3]), before, 0)
        # These hide no more, since a start lies from 0 to keys - queries. They follow from dims, so blocks are skipped.
        bounds = window_masks(g, queries, keys, g.dim(keys - queries), None, 0)
        bounds += window_masks(g, queries, keys, g.dim(0), before, None)
        masks.append(reduce(partial(g.apply, "and"), bounds))  # Only the last mask bounds the keys.
    return masks


_INTEGER_OPTIONS = (
    "causal", "do_rotary", "kv_cache_bit_width", "kv_num_heads", "local_window_size", "num_heads", "qk_output",
    "rotary_interleaved", "sliding_window_cache", "smooth_softmax",
)  # fmt: skip
CONTRIB_OPS = {
    "com.microsoft.GroupQueryAttention": ContribOp(
        _group_query_attention,
        "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? position_ids? "
        "attention_bias?",
        dict.fromkeys(_INTEGER_OPTIONS, INT)
        | {"k_quant_type": STRING, "v_quant_type": STRING, "qk_norm_epsilon": FLOAT, "scale": FLOAT, "softcap": FLOAT},
    ),
    "com.microsoft.RotaryEmbedding": ContribOp(
        _rotary_embedding,
        "input position_ids cos_cache sin_cache",
        {"interleaved": INT, "is_packed_batching": INT, "num_heads": INT, "rotary_embedding_dim": INT, "scale": FLOAT},
    ),
}
