"""Five of CINN's passes have no counterpart, because their work is done before the pipeline starts."""

import re

import pytest

from cinn_ray.backends.gpu.printer import print_stage
from cinn_ray.dtypes import DType
from cinn_ray.graph.node import postorder
from cinn_ray.ir.expr import Scope
from cinn_ray.ir.index import less
from cinn_ray.ir.stmt import THREAD, Barrier, For, If, Let, Reduce, Store, bound_variables, statements
from cinn_ray.ir.verifier import InvalidIRError
from cinn_ray.lowering.gpu.schedule import GpuSchedule
from tests.helpers import DEFAULT, LAYER_NORM, SOFTMAX, assert_within_reference, build, random
from tests.passes.kernels import (
    ARGMAX,
    SQUARES,
    TRANSPOSE,
    T,
    all_statements,
    count_ops,
    lowered,
    optimized,
    threads,
    when,
    written,
)


def accumulators(kernel):
    found = (each for stmt in all_statements(kernel, Reduce) for each in stmt.accumulators)
    return [(each.kind, *(variable.dtype for variable in each.variables)) for each in found]


@pytest.mark.parametrize("plan", [DEFAULT, GpuSchedule(team=8, held=4)], ids=["cpu", "cuda"])
def test_lowering_realizes_composite_reductions(plan):
    assert accumulators(lowered(ARGMAX.replace("m]", "24]"), plan)) == [("argmax", DType.F32, DType.I64)]
    # The mean, and then the squared distances from it.
    assert accumulators(lowered(LAYER_NORM, plan)) == [("sum", DType.F32)] * 2


def names_behind(roots, kernel):
    values = {let.variable: [let.value] for let in all_statements(kernel, Let)}
    return {expr.attr for expr in postorder(roots, lambda expr: values.get(expr, expr.args)) if expr.op == "var"}


def test_no_barrier_is_under_a_test_that_differs_between_threads():
    for model, plan in [
        (TRANSPOSE, GpuSchedule()),
        (SOFTMAX, GpuSchedule(threads=128, team=64, repeat=2)),
        (SQUARES, GpuSchedule(threads=128, team=64, split=8)),
    ]:
        kernel = optimized(model, plan)
        assert all_statements(kernel, Barrier)
        around = [test for test in all_statements(kernel, If) if Barrier() in statements(test.body)]
        assert THREAD.attr not in names_behind([test.condition for test in around], kernel)
    with pytest.raises(InvalidIRError, match="not reached by all threads"):
        written(threads(4, when(less(T, 1), Barrier())))


def test_math_calls_are_spelled_by_dtype_and_half_powers_are_roots():
    for dtype, call in [("float", "logf"), ("double", "log")]:
        kernel = optimized(f"({dtype}[n] x) => ({dtype}[n] y) {{ y = Log(x) }}", GpuSchedule())
        assert set(re.findall(r"logf?(?=\()", print_stage("stage", kernel, kernel.stages[0]))) == {call}
    for exponent, powers, roots in [(0.5, 0, 1), (-0.5, 0, 1), (0.75, 1, 0)]:
        kernel = lowered(f"(float[n] x) => (float[n] y) <float e = {{{exponent}}}> {{ y = Pow(x, e) }}")
        assert (count_ops(kernel, "pow"), count_ops(kernel, "sqrt")) == (powers, roots)


def test_an_op_with_several_outputs_becomes_a_store_for_each():
    model = """(float[n, 24] x, float[24] w) => (float[n, 24] y, float[n, 1] mean, float[n, 1] scale) {
        y, mean, scale = LayerNormalization(x, w) }"""
    stores = all_statements(lowered(model, GpuSchedule()), Store)
    assert sorted(each.buffer.name for each in stores if each.buffer.scope is Scope.OUTPUT) == ["out0", "out1", "out2"]
    feeds = {"x": random(5, 24), "w": random(24)}
    assert_within_reference(model, feeds, build(model).run(feeds))


@pytest.mark.parametrize("plan", [DEFAULT, GpuSchedule(tile=0)], ids=["cpu", "cuda"])
def test_lowering_substitutes_iteration_variables(plan):
    """The nest's loops stand for tensor axes. A store is indexed by the schedule's loops, with nothing in between."""
    kernel = lowered(TRANSPOSE, plan)
    body = (kernel.stages[0].tasks,)
    assert {type(stmt) for stmt in statements(body)} <= {For, If, Store}
    (store,) = all_statements(kernel, Store)
    loops = bound_variables(body)
    assert (store.offset.variables | store.value.variables) - set(kernel.sizes) <= loops
    assert len(loops & store.offset.variables) >= 2
