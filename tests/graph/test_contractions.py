"""The graph passes over contractions: the form that they give, and that it has the model's values."""

import numpy as np
import pytest

from cinn_ray.dtypes import DType
from cinn_ray.graph.contractions.pipeline import arrange_contractions
from cinn_ray.graph.node import topological
from tests.helpers import assert_within_reference, build, graph_of, parse, planned, random

WEIGHTS = {name: random(32, 32, seed=seed) / 4 for seed, name in enumerate(("wq", "wk", "wv", "wo"))}
WEIGHTS |= {name: random(32, seed=seed) for seed, name in enumerate(("bq", "bv", "gain"))}
# As PyTorch exports a layer: the keys have no bias, and queries and keys are scaled after they are split into heads.
LAYER = """(float[b, n, 32] tokens) => (y)
    <int64[4] heads = {0, 0, 2, 16}, int64[3] joined = {0, 0, 32}, float s = {0.5}> {
    x = LayerNormalization(tokens, gain)  q0 = MatMul(x, wq)  q1 = Add(bq, q0)  k1 = MatMul(x, wk)
    v0 = MatMul(x, wv)  v1 = Add(v0, bv)  q2 = Reshape(q1, heads)  k2 = Reshape(k1, heads)  v2 = Reshape(v1, heads)
    q3 = Transpose<perm = [0, 2, 1, 3]>(q2)  k3 = Transpose<perm = [0, 2, 3, 1]>(k2)
    v = Transpose<perm = [0, 2, 1, 3]>(v2)
    q = Mul(q3, s)  k = Mul(k3, s)  scores = MatMul(q, k)  p = Softmax(scores)  o = MatMul(p, v)
    t = Transpose<perm = [0, 2, 1, 3]>(o)  r = Reshape(t, joined)  d = MatMul(r, wo)  y = Add(d, x) }"""


def arranged(model, precision=""):
    copies, matrices = arrange_contractions(list(graph_of(model).outputs.values()), precision)
    return topological(copies.values()), matrices


def bodies(model, precision=""):
    return [group.unsplit.info.body for group in planned(model, precision).groups if group.leaves]


@pytest.mark.parametrize("precision", ["", "bfloat16", "float16", "tf32"])
def test_queries_keys_and_values_are_one_launch_that_attention_reads_as_it_lies(precision):
    model = parse(LAYER, **WEIGHTS)
    norm, projections, attention, output = bodies(model, precision)
    stored = DType(precision) if "16" in precision else DType.F32
    assert [(node.dtype, node.shape[-1]) for node in projections.outputs] == [(stored, 96)]
    assert {node.dtype for body in (attention, output) for dot in body.contractions for node in dot.inputs[1:]} == {
        stored
    }
    assert [node.dtype for node in attention.inputs] == [stored]
    assert "mul" not in {node.op for node in attention.nodes}
    # The residual reads the norm unrounded, so the norm also stores a rounded copy.
    assert len(norm.outputs) == (2 if precision else 1)
    feeds = {"tokens": random(2, 19, 32)}
    assert_within_reference(model, feeds, build(model, precision=precision).run(feeds), precision)


def test_siblings_with_epilogues_of_their_own_stay_apart():
    text = "(float[n, 32] x) => (y) { a = MatMul(x, wq)  b = MatMul(x, wk)  g = Sigmoid(a)  y = Mul(g, b) }"
    assert [len(body.contractions) for body in bodies(parse(text, wq=WEIGHTS["wq"], wk=WEIGHTS["wk"]))] == [1, 1]


@pytest.mark.parametrize("precision", ["", "tf32", "float16"])
def test_a_half_weight_is_never_widened(precision):
    weight = random(32, 24, dtype=np.float16)
    model = parse("(float[n, 24] x) => (y) { c = Cast<to = 1>(w)  y = Gemm<transB = 1>(x, c) }", w=weight)
    (matrix,) = arranged(model, precision)[1].values()
    assert (matrix.dtype, [(part.source.op, part.is_transposed) for part in matrix.parts]) == (
        DType.F16,
        [("weight", True)],
    )


def test_a_half_residual_is_stored_once_and_widened_where_it_is_read():
    model = parse(
        """(float16[n, 32] x) => (y) {
        a = MatMul(x, wq)  a32 = Cast<to = 1>(a)  b = MatMul(a, wk)  b32 = Cast<to = 1>(b)  s32 = Add(b32, a32)
        s = Cast<to = 10>(s32)  c = MatMul(s, wv)  c32 = Cast<to = 1>(c)
        d = MatMul(x, wo)  d32 = Cast<to = 1>(d)  y = Add(c32, d32) }""",
        **{name: WEIGHTS[name].astype(np.float16) for name in ("wq", "wk", "wv", "wo")},
    )
    assert [it.outputs[0].dtype for it in bodies(model)] == [DType.F16, DType.F16, DType.F16, DType.F32]
    feeds = {"x": random(19, 32, dtype=np.float16)}
    assert_within_reference(model, feeds, build(model).run(feeds))


def test_the_packer_rounds_a_weight_with_no_kernel_at_load():
    plan = planned(parse("(float[n, 32] x) => (y) { y = MatMul(x, wq) }", wq=WEIGHTS["wq"]), "bfloat16").plan
    (matrix,) = (spec for spec in plan["buffers"] if spec["kind"] == "matrix")
    assert (matrix["dtype"], plan["preparation"], len(plan["steps"])) == ("bfloat16", [], 1)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_an_outer_product_is_not_rounded_so_rotary_angles_stay_exact(precision):
    model = parse("(float[32, 1] frequencies, float[1, n] positions) => (y) { y = MatMul(frequencies, positions) }")
    feeds = {"frequencies": random(32, 1), "positions": np.arange(4000, 4019, dtype=np.float32)[None]}
    angles = build(model, precision=precision).run(feeds)["y"]
    np.testing.assert_array_equal(angles, feeds["frequencies"] * feeds["positions"])


def test_a_softmax_between_two_weights_keeps_them_packed():
    text = "(float[n, 32] x) => (y) { s = MatMul(x, wq)  p = Softmax(s)  y = MatMul(p, wk) }"
    nodes, matrices = arranged(parse(text, wq=WEIGHTS["wq"], wk=WEIGHTS["wk"]))
    assert (len(matrices), [node.op for node in nodes].count("dot")) == (2, 2)


def test_float64_and_integer_products_ignore_the_precision():
    for kind in ("double", "int32"):
        model = parse(f"({kind}[n, n] x) => (y) {{ y = MatMul(x, x) }}")
        assert [it.unsplit.info for it in planned(model, "bfloat16").groups] == [
            it.unsplit.info for it in planned(model).groups
        ]


@pytest.mark.parametrize(
    ("middle", "is_attention"),
    [
        ("p = Softmax(s)", True),
        ("p = Softmax<axis = 0>(s)", False),
        ("p = LogSoftmax(s)", False),
        ("e = Exp(s)  t = ReduceSum(e, last)  p = Div(e, t)", False),
        ("m = ReduceMin(s, last)  d = Sub(s, m)  e = Exp(d)  t = ReduceSum(e, last)  p = Div(e, t)", False),
        ("m = ReduceMax(s, last)  d = Sub(s, m)  e = Exp(d)  t = ReduceSum(e, last)  p = Div(e, t)", True),
        (
            "m = ReduceMax(s, last)  d = Sub(s, m)  e = Exp(d)  t = ReduceSum<keepdims = 0>(e, last)  p = Div(e, t)",
            False,
        ),
        ("f = Transpose(s)  p = Softmax(f)", False),
        ("w = Softmax(s)  p = Mul(w, x)", False),
        ("m = ReduceMean(s, last)  d = Sub(s, m)  p = Softmax(d)", False),
    ],
)
def test_only_a_softmax_along_the_rows_of_the_scores_is_attention(middle, is_attention):
    model = parse(f"(float[n, n] x) => (y) <int64[1] last = {{1}}> {{ s = MatMul(x, x)  {middle}  y = MatMul(p, x) }}")
    assert any(node.op == "softmax_dot" for node in arranged(model)[0]) == is_attention
