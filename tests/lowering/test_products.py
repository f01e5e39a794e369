"""Groups with matrix products, at ragged and empty sizes, against the float64 reference of the unfused graph."""

from random import Random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cinn_ray.backends.cpu.compiler import compile_runner
from cinn_ray.backends.cpu.target import runnable_targets
from cinn_ray.graph import reference
from cinn_ray.ir.stmt import Multiply, statements
from cinn_ray.lowering.product_schedule import ProductSchedule
from cinn_ray.lowering.products import lower_products
from cinn_ray.planning.demand import collect_demands
from cinn_ray.symbolic.dims import evaluate_dims
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import CpuPlace, Task
from cinn_ray.tuning.workers import LocalWorkers
from tests.fuzz.products import RandomProducts
from tests.fuzz.schedules import random_product_schedule
from tests.helpers import (
    DEFAULT,
    EXHAUSTIVE,
    FAMILIES,
    HOST,
    assert_within_reference,
    build,
    only_info,
    parse,
    planned,
    random,
)

WEIGHTS = {"w": random(37, 53), "bias": random(53), "table": random(53, 37), "half": random(37, 53, dtype=np.float16)}
HEADS = """shape = Constant<value_ints = [0, 0, 2, 18]>()  scale = Constant<value_float = 3.0>()
    q4 = Reshape(q, shape)  k4 = Reshape(k, shape)  v4 = Reshape(v, shape)  qt = Transpose<perm = [0, 2, 1, 3]>(q4)
    kt = Transpose<perm = [0, 2, 3, 1]>(k4)  vt = Transpose<perm = [0, 2, 1, 3]>(v4)
    s = MatMul(qt, kt)  scaled = Div(s, scale)  masked = Add(scaled, mask)  p = Softmax(masked)  o = MatMul(p, vt)
    y = Transpose<perm = [0, 2, 1, 3]>(o)"""
# Inputs, nodes, and the number of steps in a call.
CASES = {
    "plain": ("float[m, k] x, float[k, n] z", "y = MatMul(x, z)", 1),
    "dense": ("float[b, m, 37] x, float[b, m, 53] r", "p = MatMul(x, w) s = Add(p, bias) g = Gelu(s) y = Add(g, r)", 1),
    "transposed": (
        "float[b, k, m] x, float[b, n, k] z",
        "l = Transpose<perm = [0, 2, 1]>(x) r = Transpose<perm = [0, 2, 1]>(z) e = Abs(r) y = MatMul(l, e)",
        1,
    ),
    "stretched": ("float[b, 1, m, 5] x, float[k, 5, n] z, float[n] c", "p = MatMul(x, z) y = Less(p, c)", 1),
    "tied": ("int64[m] ids", "e = Gather(table, ids) y = Gemm<transB = 1>(e, table)", 2),
    "half": ("float16[m, 37] x", "y = MatMul(x, half)", 1),
    "column": ("float[m, 53] x", "y = MatMul(x, bias)", 1),
    "vector": ("float[k] x, float[b, k, n] z", "y = MatMul(x, z)", 1),
    "attention": ("float[b, m, 36] q, float[b, n, 36] k, float[b, n, 36] v, float[b, 1, 1, n] mask", HEADS, 1),
}
SMALL_BLOCKS = FAMILIES["tiled-rows"]
SIZES = st.one_of(st.integers(0, 3), st.integers(4, 70), st.sampled_from([15, 16, 17, 48, 49, 64, 130]))


def model_of(case):
    inputs, nodes, _ = CASES[case]
    return parse(f"({inputs}) => (y) {{ {nodes} }}", **{name: it for name, it in WEIGHTS.items() if name in nodes})


def feeds_for(model, sizes):
    feeds = {}
    for number, value in enumerate(model.graph.input):
        kind = value.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        values = random(*shape, seed=number, dtype=np.float16 if kind.elem_type == 10 else np.float32)
        feeds[value.name] = (values * 20).astype(np.int64).clip(-53, 52) if value.name == "ids" else values
    return feeds


def check(model, loaded):
    @settings(max_examples=12)
    @given(st.integers(0, 3), SIZES, SIZES, SIZES)
    @example(1, 1, 1, 1)
    @example(2, 0, 5, 3)
    @example(2, 5, 0, 3)
    @example(2, 5, 3, 0)
    @example(1, 139, 67, 9)
    def at(b, m, n, k):
        feeds = feeds_for(model, {"b": b, "m": m, "n": n, "k": k})
        assert_within_reference(model, feeds, loaded.run(feeds))

    at()


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_group_is_right_at_any_shape(case):
    model = model_of(case)
    plan = planned(model)
    assert (len(plan.plan["steps"]), plan.library_ops) == (CASES[case][2], {})
    for schedule in (DEFAULT, SMALL_BLOCKS, FAMILIES["split"]) if EXHAUSTIVE else [DEFAULT]:
        check(model, build(model, schedule))


@pytest.mark.parametrize("case", ["dense", "attention"])
def test_blocks_and_stretches_may_be_smaller_than_the_operands(case):
    check(model := model_of(case), build(model, SMALL_BLOCKS))


@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.march)
def test_every_tile_of_every_target_adds_exactly(target):
    loaded, draw = build(model_of("plain"), target=target), np.random.default_rng(0).integers
    for rows in (*range(1, 10), 17):
        for columns, depth in ((1, 1), (16, 4), (31, 7), (48, 2), (64, 13), (80, 600)):
            x, z = (draw(-9, 10, shape).astype(np.float32) for shape in ((rows, depth), (depth, columns)))
            np.testing.assert_array_equal(loaded.run({"x": x, "z": z})["y"], x @ z)


def test_a_nan_or_an_infinity_reaches_only_its_own_row_and_column():
    x, z = np.ones((11, 5), np.float32), np.ones((5, 19), np.float32)
    x[3, 4], z[0, 18] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(build(model_of("plain")).run({"x": x, "z": z})["y"], x @ z)


def test_bits_depend_on_neither_threads_nor_blocks_nor_the_other_rows():
    model = model_of("plain")
    feeds = {"x": random(150, 300), "z": random(300, 200)}
    expected = build(model, threads=1).run(feeds)["y"]
    np.testing.assert_array_equal(build(model, threads=3).run(feeds)["y"], expected)
    np.testing.assert_array_equal(build(model).run(feeds | {"x": feeds["x"][7:9]})["y"], expected[7:9])
    other = ProductSchedule(tile_rows=2, block_rows=10, block_columns=32, depth=256)
    np.testing.assert_array_equal(build(model, other).run(feeds)["y"], expected)


def check_random_products(rng):
    graph, target = RandomProducts(rng), rng.choice(runnable_targets())
    model = build(graph.model, random_product_schedule(rng, target), target, has_buckets=rng.random() < 0.7)
    for _ in range(4):
        feeds = graph.feeds()
        assert_within_reference(graph.model, feeds, model.run(feeds))


@pytest.mark.parametrize("seed", range(200 if EXHAUSTIVE else 8))
def test_any_schedule_of_any_graph_around_products_gives_the_reference_values(seed):
    check_random_products(Random(seed))


def test_one_row_or_column_is_added_up_where_it_lies_unless_its_matrix_is_packed_already():
    def multiplies(text):
        info = only_info(parse(text, w=WEIGHTS["w"]))
        kernel = lower_products(info, ProductSchedule(), lanes=8)
        return any(isinstance(stmt, Multiply) for stmt in statements(kernel.stages[0].tasks.body))

    assert not multiplies("(float[1, k] x, float[k, n] z) => (y) { y = MatMul(x, z) }")
    assert not multiplies("(float[m, k] x, float[k, 1] z) => (y) { y = MatMul(x, z) }")
    assert multiplies("(float[1, 37] x) => (y) { y = MatMul(x, w) }")


def test_buckets_are_tuned_but_for_those_too_large_to_time():
    (demand,) = collect_demands([planned(model_of("dense"))], {"b": (1, 1), "m": (1, 1 << 20)})
    timed = [label for label, request in demand.buckets.items() if request.fits_memory]
    assert (timed[2], len(demand.buckets) - len(timed)) == ("B=1,M=5..16,N=53,K=37", 1)
    task = Task(
        demand.info.text, HOST.name, CpuPlace(HOST.name), True, demand.check_points, (demand.buckets[timed[2]],), 1
    )
    result = tune(task, LocalWorkers(compile_runner()))
    assert [trial.outcome for trial in result.trials] == ["timed", "timed"]
    assert [kernel.status for kernel in result.kernels] == ["tuned", "untuned"]


def test_an_exact_product_is_divided_exactly():
    model = parse(
        "(float[n, 2] x) => (y) <float d = {41}> { p = MatMul(x, w)  q = Div(p, d)  y = Floor(q) }",
        w=np.ones((2, 2), np.float32),
    )
    assert build(model).run({"x": [[40, 1], [41, 41]]})["y"].tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize("name", ["dense", "vector"])
def test_the_reference_takes_a_large_operand_in_parts(name, monkeypatch):
    (group,) = planned(model_of(name)).groups
    body = group.unsplit.info.body
    sizes = dict.fromkeys(body.symbols, 35)
    inputs = {node: random(*evaluate_dims(node.shape, sizes)) for node in body.inputs}
    (whole,) = reference.evaluate(body.outputs, inputs, sizes)
    monkeypatch.setattr(reference, "_MOST_WIDENED", 1300)
    (parts,) = reference.evaluate(body.outputs, inputs, sizes)
    np.testing.assert_allclose(parts.ends, whole.ends, rtol=1e-6, atol=1e-6)
