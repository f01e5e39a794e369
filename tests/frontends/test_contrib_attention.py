"""onnxruntime's attention ops and its RotaryEmbedding, against its CPU kernels."""

import numpy as np
import pytest

import cinn_ray
from cinn_ray.errors import CheckError, InputError
from cinn_ray.ir import index
from cinn_ray.ir.expr import const, var
from cinn_ray.lowering.contraction.description import describe_contraction
from cinn_ray.symbolic import dims
from tests.frontends.contrib import DIMS, assert_close, attention_groups, check, contrib, feeds_of, in_onnxruntime
from tests.helpers import EXHAUSTIVE, build, random
from tests.lowering.test_attention import evaluated

ANGLES = random(90, 8) * 3
WEIGHTS = {"w": random(10, 48) / 3, "bias": random(48), "cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
WEIGHTS |= {"cos4": WEIGHTS["cos"][:, :4].copy(), "sin4": WEIGHTS["sin"][:, :4].copy()}
X, QKV = "float[b, s, 10] x", "float[b, s, 16] q, float[b, t, 16] k, float[b, t, 16] v"
SELF = QKV.replace(" t,", " s,")
PAST = "float[b, 2, p, 8] pk, float[b, 2, p, 8] pv"


def attention(inputs, operands, options="", outputs="y"):
    return f"({X}{inputs}) => ({outputs}) {{ {outputs} = ms.Attention<num_heads = 2{options}>(x, w, bias{operands}) }}"


def multi_head(inputs, operands, options="", outputs="y"):
    return f"({inputs}) => ({outputs}) {{ {outputs} = ms.MultiHeadAttention<num_heads = 2{options}>({operands}) }}"


# A small filter value shows that padding is added to the scores, while causality hides keys altogether.
SOFT, CAUSAL = ", mask_filter_value = -2.0", ", unidirectional = 1"
CASES = {
    "plain": attention("", "", ", scale = 0.2"),
    "ends": attention(", int32[b] m", ", m", SOFT),
    "ends and starts": attention(", int32[twice] m", ", m", SOFT),
    "raw mask": attention(", int32[b, s] m", ", m", SOFT + CAUSAL),
    "lowest filter": attention(", int32[b, s] m", ", m", CAUSAL + ", mask_filter_value = -3.4028234663852886e38"),
    "dummy mask": attention(", int32[b, 1] m", ", m"),
    "mask for each query": attention(", int32[b, s, s] m", ", m", SOFT),
    "other hidden sizes": attention(", float[1, 2, s, s] a", ', "", "", a', ", qkv_hidden_sizes = [12, 12, 24]"),
    "past": attention(", int32[b, total] m, float[2, b, 2, p, 8] past", ", m, past", SOFT + CAUSAL, "y, present"),
    "cross": multi_head(f"{QKV}, int32[b, t] m, float[b, 1, s, t] a", "q, k, v, bias, m, a", SOFT, "y, nk, nv"),
    "causal cross": multi_head(QKV, "q, k, v", CAUSAL),
    "wide values": multi_head(f"{QKV.replace('16] v', '24] v')}, int32[b] m", 'q, k, v, "", m', SOFT + ", scale = 0.2"),
    "cached keys": multi_head("float[b, s, 16] q, float[b, 2, t, 8] k, float[b, 2, t, 8] v", "q, k, v, bias"),
    "multi-head past": multi_head(
        f"{SELF}, int32[b, s, total] m, {PAST}", 'q, k, v, bias, m, "", pk, pv', SOFT + CAUSAL, "y, nk, nv"
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_is_one_group_that_matches_onnxruntime(case):
    model = contrib(CASES[case], **WEIGHTS)
    assert len(attention_groups(model)) == 1
    check(model, [feeds_of(model, sizes) for sizes in DIMS], compiles=EXHAUSTIVE or case == "past")


def test_a_mask_of_rank_1_is_read_by_its_length():
    model = contrib(attention(", int32[t] m", ", m"), **WEIGHTS)
    masks = [[4, 2], [5, 3, 1, 2], [4, 2, 0, 5, 10, 0, 5, 10]]
    check(model, [feeds_of(model, DIMS[0], m=np.int32(mask)) for mask in masks])
    if EXHAUSTIVE:
        with pytest.raises(InputError, match="a mask of rank 1 has batch"):
            build(model, has_buckets=False).run(feeds_of(model, DIMS[0], m=np.int32([1, 2, 3])))


@pytest.mark.parametrize(
    ("inputs", "operands"),
    [("float[b, s, 2, 3, 8] qkv", 'qkv, "", "", bias'), ("float[b, s, 16] q, float[b, t, 2, 2, 8] kv", "q, kv")],
)
def test_packed_operands_which_onnxruntime_lacks_on_a_cpu(inputs, operands):
    def in_numpy(_, feeds):
        if "qkv" in feeds:
            q, k, v = np.moveaxis(feeds["qkv"], 3, 0) + WEIGHTS["bias"].reshape(3, 1, 1, 2, 8)
        else:
            q, (k, v) = feeds["q"].reshape(*feeds["q"].shape[:2], 2, 8), np.moveaxis(feeds["kv"], 3, 0)
        weights = np.exp(np.einsum("bshd,bthd->bhst", q, k, dtype=float) / np.sqrt(8))
        y = np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)
        return {"y": np.float32(y.reshape(*y.shape[:2], 16))}

    model = contrib(multi_head(inputs, operands), **WEIGHTS)
    assert len(attention_groups(model)) == 1
    check(model, [feeds_of(model, sizes) for sizes in DIMS], in_numpy)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("float[b, s, 24] x, int64[b, s] at", "interleaved = 0"),
        ("float[b, s, 24] x, int64[1] at", "interleaved = 1, num_heads = 3"),
        ("float[b, s, 24] x, int64[b, s] at", "num_heads = 2, rotary_embedding_dim = 8"),
        ("float[b, 3, s, 8] x, int64[b, s] at", "scale = 1.0"),
        ("float[b, 3, s, 12] x, int64[1] at", "interleaved = 1, num_heads = 3, rotary_embedding_dim = 8"),
    ],
)
def test_rotary_embedding_matches_onnxruntime(inputs, options):
    model = contrib(f"({inputs}) => (y) {{ y = ms.RotaryEmbedding<{options}>(x, at, cos4, sin4) }}", **WEIGHTS)
    check(model, [feeds_of(model, sizes) for sizes in DIMS])


def grouped(options="", inputs="", operands="", is_packed=False, dtype="float", size=16):
    """A GroupQueryAttention whose lengths come from a mask, as in the models that onnxruntime-genai builds."""
    new = f"float[b, s, {4 * size}] q, float[b, s, {2 * size}] k, float[b, s, {2 * size}] v"
    new, names = (f"float[b, s, {8 * size}] q", 'q, "", ""') if is_packed else (new, "q, k, v")
    text = f"""({new}, float[b, 2, p, {size}] pk, float[b, 2, p, {size}] pv, int64[b, t] mask{inputs}) => (y, nk, nv)
        <int64[1] axes = {{1}}, int64 one = {{1}}> {{
        count = ReduceSum(mask, axes)  last = Sub(count, one)  seqlens = Cast<to = 6>(last)
        shape = Shape(mask)  width = Gather(shape, one)  total = Cast<to = 6>(width)
        y, nk, nv = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{options}>(
            {names}, pk, pv, seqlens, total{operands}) }}"""
    return contrib(text.replace("float[", f"{dtype}["), **WEIGHTS)


def step(model, new, capacity, total, lengths):
    mask = np.int64(np.arange(total) < np.array(lengths)[:, None])
    return feeds_of(model, {"b": len(lengths), "s": new, "p": capacity, "t": total}, mask=mask)


# Each has the new tokens, the cache's length, the total length and each sequence's own.
STEPS = [
    (70, 0, 70, [70, 33]),  # A prompt with padding.
    (4, 9, 4, [2, 4]),  # The same, into a cache of full capacity.
    (1, 0, 1, [1]),
    (1, 70, 71, [71, 34, 1]),  # A token, by which the cache grows.
    (1, 9, 5, [3, 5]),
    (1, 9, 9, [9, 2]),
    (3, 6, 9, [9]),  # A later part of a prompt.
    (3, 12, 9, [7]),
]
ROTARY = ", do_rotary = 1"
GROUPED = {
    "plain": {},
    "genai": {"options": f"{ROTARY}, local_window_size = -1, softcap = 0.0, scale = 0.2", "operands": ", cos, sin"},
    "packed": {"options": f"{ROTARY}, rotary_interleaved = 1", "operands": ", cos, sin", "is_packed": True},
    "partly rotated": {"options": ROTARY, "operands": ", cos, sin", "size": 32},
    "positions": {"options": ROTARY, "inputs": ", int64[b, s] at", "operands": ", cos, sin, at"},
    "window": {"options": ", local_window_size = 3"},
    "softcap": {"options": ", softcap = 1.5", "inputs": ", float[b, 1, s, t] a", "operands": ', "", "", "", a'},
    "not causal": {"options": ", causal = 0"},
    "half": {"dtype": "float16"},
}


@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention_is_one_group_that_matches_onnxruntime(case):
    model = grouped(**GROUPED[case])
    assert len(attention_groups(model)) == 1
    check(model, [step(model, *each) for each in STEPS])


def test_decoding_ignores_the_unused_end_of_a_cache_and_refuses_bad_lengths():
    model = grouped(**GROUPED["genai"])
    built = build(model, has_buckets=False)
    for each in STEPS:
        feeds = step(model, *each)
        expected = in_onnxruntime(model, feeds)
        for row, length in enumerate(each[3]):
            feeds["pk"][row, :, max(length - each[0], 0) :] = feeds["pv"][row, :, max(length - each[0], 0) :] = np.nan
        assert_close(built.run(feeds), expected)
    for each in [(1, 4, 5, [5, 0]), (3, 4, 7, [2])]:
        with pytest.raises(CheckError, match="seqlens_k that is out of range"):
            built.run(step(model, *each))
    with pytest.raises(InputError, match="total_sequence_length counts the new tokens and those in the cache"):
        built.run(step(model, 1, 4, 6, [6]))


def test_a_total_length_that_is_an_input_is_a_dim(db):
    model = contrib(
        """(float[b, s, 48] q, int32[b] seqlens, int32 total) => (y, nk, nv) {
        y, nk, nv = ms.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(q, "", "", "", "", seqlens, total) }"""
    )
    loaded = cinn_ray.load(model, db, fallback=False)
    for total in (3, 5):
        feeds = {"q": random(2, total, 48), "seqlens": np.int32([total - 1, 1]), "total": np.array(total, np.int32)}
        assert_close(loaded.run(feeds), in_onnxruntime(model, feeds))
    assert len(cinn_ray.KernelDatabase(db).models()) == 1


def visible_keys(model, first_row, last_row, **sizes):
    (group,) = attention_groups(model)
    values = dims.evaluate_dims(group.dims, {dims.symbol(name): size for name, size in sizes.items()})
    own = {var(it.name): const(int(value)) for it, value in zip(group.info.body.symbols, values, strict=True)}
    ends = describe_contraction(group.info).visible_keys(const(first_row), const(last_row))
    return tuple(evaluated(index.substitute(end, own)) for end in ends)


def test_blocks_that_causality_or_a_window_hides_are_skipped():
    for case in ("past", "multi-head past"):
        assert visible_keys(contrib(CASES[case], **WEIGHTS), 16, 31, b=1, s=100, p=7, total=107) == (0, 39)
    # Two heads share each query, so these rows are the queries 32 to 47.
    assert visible_keys(grouped(), 64, 95, b=1, s=100, p=500, t=107) == (0, 55)
    assert visible_keys(grouped(**GROUPED["window"]), 64, 95, b=1, s=100, p=0, t=100) == (30, 48)
