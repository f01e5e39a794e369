"""Flash attention on every target: its values, and the work and the memory that it saves."""

import numpy as np
import pytest

from cinn_ray.backends.cpu.launcher import NativeKernel
from cinn_ray.backends.registry import backend_of
from cinn_ray.ir import index
from cinn_ray.ir.expr import const, var
from cinn_ray.lowering.contraction.cpu_cache import find_cache
from cinn_ray.lowering.contraction.description import describe_contraction
from tests.helpers import (
    EXHAUSTIVE,
    FAMILIES,
    GPU_FAMILIES,
    HOST,
    assert_within_reference,
    build,
    compile_source,
    only_info,
    parse,
    planned,
    random,
)
from tests.lowering.contractions import check, feeds_for

HEADS = """(float[b, m, 36] q, float[b, n, 36] k, float[b, n, 36] v, float[b, 1, 1, n] mask) => (y) {
    shape = Constant<value_ints = [0, 0, 2, 18]>()  scale = Constant<value_float = 3.0>()
    q4 = Reshape(q, shape)  k4 = Reshape(k, shape)  v4 = Reshape(v, shape)  qt = Transpose<perm = [0, 2, 1, 3]>(q4)
    kt = Transpose<perm = [0, 2, 3, 1]>(k4)  vt = Transpose<perm = [0, 2, 1, 3]>(v4)
    s = MatMul(qt, kt)  scaled = Div(s, scale)  masked = Add(scaled, mask)  p = Softmax(masked)  o = MatMul(p, vt)
    y = Transpose<perm = [0, 2, 1, 3]>(o) }"""
SPELLED_OUT = """(float[b, m, k] q, float[b, k, n] t, float[b, n, k] v) => (y) <int64[1] last = {-1}> {
    s = MatMul(q, t)  peak = ReduceMax(s, last)  shifted = Sub(s, peak)  e = Exp(shifted)  total = ReduceSum(e, last)
    p = Div(e, total)  y = MatMul(p, v) }"""
# As PyTorch exports it: a mask of positions and padding that is added, and NaN weights set to 0.
EXPORTED = """(float[b, 2, m, 8] q, float[b, 2, 8, n] t, float[b, 2, n, 8] v, bool[b, 1, 1, n] kept) => (y)
    <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float none = {0}, float hidden = {-inf},
     int64 reach = {20}> {
    qs = Shape<start = 2, end = 3>(q)  ts = Shape<start = 3>(t)  queries = Squeeze(qs)  keys = Squeeze(ts)
    past = Sub(keys, queries)  i = Range(zero, queries, one)  j = Range(zero, keys, one)  moved = Add(i, past)
    place = Unsqueeze(moved, last)  causal = LessOrEqual(j, place)  gap = Sub(place, j)  near = Less(gap, reach)
    window = And(causal, near)  seen = And(window, kept)  bias = Where(seen, none, hidden)
    s = MatMul(q, t)  masked = Add(s, bias)  p = Softmax(masked)  bad = IsNaN(p)  safe = Where(bad, none, p)
    y = MatMul(safe, v) }"""


def grouped(dtype="float", options="is_causal = 1", size=20):
    return (
        f"({dtype}[b, 6, m, {size}] q, {dtype}[b, 2, n, {size}] k, {dtype}[b, 2, n, 24] v) => (y) "
        f"{{ y = Attention<{options}>(q, k, v) }}"
    )


CASES = {
    "heads": HEADS,
    "spelled out": SPELLED_OUT,
    "exported": EXPORTED,
    "grouped": grouped(),
    "float16": grouped("float16"),
    "bfloat16": grouped("bfloat16", "softcap = 2.0"),
    "double": grouped("double"),
    "wide head": grouped(size=260),
}
ALL_FAMILIES = FAMILIES | GPU_FAMILIES


def model_of(case):
    return parse(CASES[case], opset=23)


def built(model, family, request, **options):
    if family in GPU_FAMILIES:
        request.getfixturevalue("gpu")
    return build(model, ALL_FAMILIES[family], **options)


def visible_keys(case, first_row, last_row, **sizes):
    (group,) = planned(model_of(case)).groups
    info = group.unsplit.info
    own = {var(it.name): const(sizes[dim.name]) for it, dim in zip(info.body.symbols, group.unsplit.dims, strict=True)}
    ends = describe_contraction(info).visible_keys(const(first_row), const(last_row))
    return tuple(evaluated(index.substitute(end, own)) for end in ends)


def evaluated(expr):
    if expr.op == "const":
        return expr.attr
    values = [evaluated(arg) for arg in expr.args]
    if expr.op == "poly":
        return index.rebuild(expr, list(map(const, values))).attr
    return {"minimum": min, "maximum": max}[expr.op](values)


@pytest.mark.parametrize("family", ALL_FAMILIES if EXHAUSTIVE else ["tiled-rows", "gpu-generic", "gpu-warp-rows"])
@pytest.mark.parametrize("case", CASES)
def test_each_spelling_is_one_kernel_that_is_right_at_any_shape(case, family, request):
    model = model_of(case)
    assert [node.op for node in only_info(model).body.contractions] == ["scores", "softmax_dot"]
    check(model, built(model, family, request))


@pytest.mark.parametrize("case", ["exported", "grouped"])
def test_every_family_of_schedules_is_right_at_any_shape(case, schedule):
    check(model := model_of(case), build(model, schedule))


@pytest.mark.parametrize("family", ["default", "gpu-grid"])
@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_a_precision_keeps_attention_one_kernel(precision, family, request):
    model = model_of("heads")
    assert len(planned(model, precision).plan["steps"]) == 1
    check(model, built(model, family, request, precision=precision), precision)


def test_fma_takes_the_weights_of_float16_values_unrounded():
    text = "(float16[1, 2, m, 8] q, float16[1, 2, n, 8] k, float16[1, 2, n, 8] v) => (y) { y = Attention(q, k, v) }"
    q, k, v = (np.abs(random(1, 2, 40 if seed == 0 else 6, 8, dtype=np.float16, seed=seed)) for seed in range(3))
    y = build(parse(text, opset=23), has_buckets=False).run({"q": q, "k": k, "v": v})["y"]
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) / np.sqrt(8))
    exact = weights @ v / weights.sum(-1, keepdims=True)
    assert (np.abs(y - exact) <= 0.501 * np.spacing(y).astype(float)).all()


DECODING = [  # Each has the type, the heads that share a key, the sizes of a key and a value, a family and the lanes.
    ("float", 3, 32, 80, "split", 8),
    ("bfloat16", 7, 16, 64, "default", 16),
    ("float16", 1, 48, 16, "tiled-rows", 4),
]
if EXHAUSTIVE:
    DECODING += [("float", 4, 64, 144, family, lanes) for family in FAMILIES for lanes in (4, 8, 16)]


@pytest.mark.parametrize(("dtype", "group", "size", "width", "family", "lanes"), DECODING)
def test_a_few_queries_read_a_cache_where_it_lies(dtype, group, size, width, family, lanes, monkeypatch):
    monkeypatch.setattr("cinn_ray.backends.cpu.contraction_backend.lanes_for", lambda *_: lanes)
    text = f"""({dtype}[b, {2 * group}, m, {size}] q, {dtype}[n, b, 2, {size}] k, {dtype}[n, b, 2, {width}] v,
        bool[b, 1, m, n] mask) => (y) {{
        keys = Transpose<perm = [1, 2, 0, 3]>(k)  values = Transpose<perm = [1, 2, 0, 3]>(v)
        y = Attention(q, keys, values, mask) }}"""
    model = parse(text, opset=23)
    assert find_cache(describe_contraction(only_info(model)))
    loaded = build(model, FAMILIES[family], has_buckets=False)
    for m, n in [(1, 0), (1, 1), (1, 66), (1, 603), (2, 7), (4, 131), (5, 19)]:
        feeds = feeds_for(model, {"b": 2, "m": m, "n": n})
        assert_within_reference(model, feeds, loaded.run(feeds))


def test_a_mask_of_positions_bounds_the_keys_of_a_block():
    assert visible_keys("exported", 32, 47, b=1, m=100, n=300) == (213, 248)
    assert visible_keys("exported", 0, 15, b=1, m=100, n=30) == (0, 0)
    assert visible_keys("grouped", 48, 95, b=1, m=100, n=100) == (0, 32)  # Three heads share each query.
    assert visible_keys("heads", 0, 15, b=1, m=100, n=300) == (0, 300)


def test_the_values_of_skipped_blocks_are_never_read(schedule):
    """A NaN among the values would reach the result even with a weight of 0."""
    feeds = {"q": random(1, 6, 5, 20), "k": random(1, 2, 200, 20), "v": random(1, 2, 200, 24)}
    loaded = build(model_of("grouped"), schedule)
    expected = loaded.run(feeds)["y"]
    feeds["k"][:, :, 1 + 4 :] = feeds["v"][:, :, 5:] = np.nan
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(loaded.run(feeds)["y"], expected)


@pytest.mark.parametrize("family", ["tiled-rows", "split", "gpu-generic", "gpu-grid"])
@pytest.mark.parametrize("case", ["heads", "exported"])
def test_rows_without_a_softmax_give_what_the_model_says(case, family, request):
    """The exported form gives zeros for them, and the plain one NaN."""
    model = model_of(case)
    if case == "heads":
        feeds = {name: random(3, 40, 36) for name in "qkv"} | {"mask": np.zeros((3, 1, 1, 40), np.float32)}
        feeds["mask"][0], feeds["mask"][1, ..., :35], feeds["mask"][2, ..., 17] = -np.inf, -np.inf, np.inf
    else:
        feeds = {"q": random(3, 2, 9, 8), "t": random(3, 2, 8, 40), "v": random(3, 2, 40, 8)}
        feeds["kept"] = np.ones((3, 1, 1, 40), bool)
        feeds["kept"][0], feeds["t"][2, :, 0, 30] = False, np.nan
    result = built(model, family, request).run(feeds)
    np.testing.assert_array_equal(result["y"][::2], np.nan if case == "heads" else 0)
    assert np.isfinite(result["y"][1]).all()
    assert_within_reference(model, feeds, result)


def test_heads_that_share_their_keys_are_rows_of_one_matrix():
    assert [describe_contraction(only_info(model_of(case))).group for case in ("grouped", "heads")] == [3, 1]


def test_scratch_grows_no_faster_than_the_sequence():
    info = only_info(model_of("exported"))
    backend = backend_of(HOST, info)
    kernel = NativeKernel(compile_source(backend.generate(info, backend.generic)).code)
    small, large = (kernel.scratch_bytes([size] * len(info.body.symbols), 2) for size in (2048, 8192))
    assert small < large < 4 * small


def test_scores_that_something_else_reads_are_not_fused():
    model = parse(SPELLED_OUT.replace("=> (y)", "=> (y, p)"))
    assert [len(group.unsplit.info.body.contractions) for group in planned(model).groups] == [1, 0, 1]
