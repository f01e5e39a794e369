"""Each test spoils a right plan as a bug in the planner might."""

import pytest

from cinn_ray.formats.plan import kernel_calls
from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model
from cinn_ray.planning.verification import verify_plan
from tests.helpers import parse, planned, random

PRODUCTS = """(float[n, 4] x) => (y) {
    t = Tanh(w)  a = MatMul(x, t)  b = MatMul(a, t)  c = MatMul(b, t)  d = MatMul(c, t)  y = Add(d, a) }"""
PARTITIONED = "(float[n] x) => (y) { a = Neg(x)  b = Abs(a)  y = Exp(b) }"
DECODER = """(float[1, s, 4] x, float[1, p, 4] past) => (y, present) {
    present = Concat<axis = 1>(past, x)  y = ReduceSum(present) }"""


def products():
    return planned(parse(PRODUCTS, w=random(4, 4)))


def assert_refused(model, words):
    counts = {each.info.hash: len(each.inputs) for group in model.groups for each in group.forms}
    with pytest.raises(AssertionError, match=f"{words}.*bug in cinn-ray"):
        verify_plan(model.plan, counts)


def test_planning_raises_if_a_rewrite_leaves_an_output_unwritten(monkeypatch):
    monkeypatch.setattr("cinn_ray.graph.contractions.pipeline._with_own_memory", lambda copies: copies)
    with pytest.raises(AssertionError, match=r"the caller reads buffer 0 \(output 'y'\)"):
        planned("""(float[b, 1, h, w] x) => (y, z) {
            y = MaxPool<kernel_shape = [1, 2]>(x)  z = Transpose<perm = [0, 2, 3, 1]>(y) }""")


@pytest.mark.parametrize(
    ("steps", "order", "words"),
    [
        ("steps", [1, 0, 2, 3], "step 0 reads .*arena"),
        ("steps", [0, 1, 2], "the caller reads .*'y'"),
        ("steps", [0, 1, 2, 3, 3], "step 4 writes .*'y'"),
        ("preparation", [], "matrix .* reads .*prepared"),
    ],
)
def test_each_step_must_run_once_and_in_order(steps, order, words):
    model = products()
    model.plan[steps] = [model.plan[steps][position] for position in order]
    assert_refused(model, words)


def test_a_slot_of_the_arena_must_keep_a_buffer_until_its_last_use():
    model = products()
    first, second = (model.plan["buffers"][step["generic"]["buffers"][-1]] for step in model.plan["steps"][:2])
    second["key"] = first["key"]
    assert_refused(model, "step 3 reads .*arena")


def test_a_leaf_must_write_what_its_step_does():
    model = products()
    leaf = kernel_calls(model.plan["steps"][-1])[-1]
    leaf["buffers"] = leaf["buffers"][:-1]
    assert_refused(model, "the caller reads .*'y'")


def test_an_input_must_be_one_that_the_caller_feeds():
    model = products()
    model.plan["inputs"].clear()
    assert_refused(model, "step 0 reads .*input 'x'")


@pytest.mark.parametrize(("steps_before", "words"), [(0, "partition 0 reads"), (2, "step 1 reads")])
def test_a_partition_must_come_between_its_steps(steps_before, words):
    model = planned(PARTITIONED, denied=["Abs"])
    model.plan["pieces"][0]["steps"] = steps_before
    assert_refused(model, words)


def test_a_cache_is_whole_only_once_its_new_rows_are_written():
    model = plan_model(open_model(parse(DECODER)).for_session())
    model.plan["steps"].reverse()
    assert_refused(model, "step 0 reads .*'past'")
