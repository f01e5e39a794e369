import numpy as np
import pytest

from tests.helpers import SOFTMAX, expected_bounds, random


def bounds(model, **feeds):
    return expected_bounds(model, feeds)["y"]


def test_the_bounds_admit_float32_rounding_and_little_more():
    x = random(5, 100)
    weights = np.exp(x - x.max(1, keepdims=True))
    plain, limits = weights / weights.sum(1, keepdims=True), bounds(SOFTMAX, x=x)
    assert limits.admits(plain).all()
    assert not limits.admits(plain * np.float32(1 + 2e-5)).any()
    assert not limits.admits(np.full_like(plain, np.nan)).any()


def test_a_long_float64_sum_admits_its_exact_value():
    model = "(double[n, m] x) => (y) <int64[1] down = {0}> { y = ReduceSum(x, down) }"
    assert bounds(model, x=np.full((4096, 2), 0.1)).admits(np.full((1, 2), 4096 * 0.1)).all()


def test_integers_are_exact():
    limits = bounds("(int64[n] x) => (int64[n] y) { y = Mul(x, x) }", x=np.array([2**31 + 1]))
    assert [limits.admits(np.array([2**62 + 2**32 + step])).item() for step in (0, 1, 2)] == [False, True, False]


def test_only_a_comparison_that_rounding_can_tip_may_go_either_way():
    model = "(float[n] x) => (bool[n] y) <float one = {1}> { e = Exp(x)  y = Less(e, one) }"
    limits = bounds(model, x=np.float32([-1, 1e-9, 1]))
    assert limits.admits(np.array([True] * 3)).tolist() == [True, True, False]
    assert limits.admits(np.array([False] * 3)).tolist() == [False, True, True]


def test_nan_is_demanded_where_it_belongs():
    limits = bounds("(float[n] x) => (float[n] y) { y = Sqrt(x) }", x=np.float32([-1, -1]))
    assert limits.admits(np.float32([np.nan, 0])).tolist() == [True, False]


@pytest.mark.parametrize("body", ["y = ReduceMean(x)", "s = ReduceSum(x)  m = ReduceMax(x)  y = Mul(s, m)"])
def test_nan_from_inside_an_interval_is_admitted(body):
    assert bounds(f"(float[n] x) => (float[1] y) {{ {body} }}", x=random(0)).admits(np.float32([np.nan])).all()


@pytest.mark.parametrize("op", ["ReduceProd", "Sin", "Tan", "Asin"])
def test_well_conditioned_ops_on_inexact_operands_stay_tight(op):
    x = np.float32([-0.9, 0.3, 0.7])
    plain = {"ReduceProd": np.prod, "Sin": np.sin, "Tan": np.tan, "Asin": np.arcsin}[op](np.tanh(x.astype(float)))
    limits = bounds(f"(float[n] x) => (y) {{ t = Tanh(x)  y = {op}(t) }}", x=x)
    assert limits.admits(plain).all()
    assert not any(limits.admits(plain * factor).any() for factor in (1 - 1e-5, 1 + 1e-5, -1, np.nan))


@pytest.mark.parametrize(("op", "z", "right"), [("Max", np.nan, np.nan), ("Mod<fmod = 1>", 3, 0)])
def test_an_operand_near_zero_leaves_a_sure_result_sure(op, z, right):
    model = f"(float[n] x, float[n] z) => (y) {{ t = Tanh(x)  y = {op}(t, z) }}"
    limits = bounds(model, x=np.float32([0, 0]), z=np.float32([z, z]))
    assert limits.admits(np.float32([right, 0.5])).tolist() == [True, False]


def test_an_index_out_of_bounds_raises():
    with pytest.raises(IndexError):
        bounds("(float[n] x, int64[k] i) => (float[k] y) { y = Gather(x, i) }", x=random(3), i=np.array([3]))


@pytest.mark.parametrize("chunk", [4, 20, 100])
def test_chunks_give_the_bounds_of_the_whole(monkeypatch, chunk):
    model = """(float[2, 7, 5] x, float[7, 7] mask) => (y) {
        t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  m = Add(s, mask)  p = Softmax(m)
        a = MatMul(p, x)  y = Gelu(a)
    }"""
    feeds = {"x": random(2, 7, 5), "mask": np.triu(np.full((7, 7), -np.inf, np.float32), 1)}
    whole = bounds(model, **feeds)
    monkeypatch.setattr("cinn_ray.graph.bounds._CHUNK", chunk)
    assert np.isfinite(whole.ends).all()
    np.testing.assert_array_equal(bounds(model, **feeds).ends, whole.ends)
