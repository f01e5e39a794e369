"""Ops that have no vector form on a CPU, and go lane by lane."""

import numpy as np
import pytest

from cinn_ray.backends.cpu.codegen import generate_source
from tests.helpers import DEFAULT, HOST, build, only_info, random


def test_a_long_kernel_stops_copying_its_ops_for_each_lane():
    def chain(length):
        steps = "  ".join(f"v{n + 1} = Div(v{n}, three)  w{n + 1} = Add(w{n}, v{n + 1})" for n in range(length))
        return f"(int64[n] v0, int64[n] w0) => (w{length}) <int64 three = {{3}}> {{ {steps} }}"

    def copied(length):
        return generate_source(only_info(chain(length)), DEFAULT, HOST).count("; for_lanes result")

    assert 0 < copied(2) < copied(20) == copied(25)
    x = 3**30 + np.arange(37)
    (y,) = build(chain(20)).run({"v0": x, "w0": x}).values()
    np.testing.assert_array_equal(y, sum(x // 3**power for power in range(21)))


@pytest.mark.parametrize("width", [4, 6])
def test_an_index_is_divided_by_a_power_of_two_with_a_shift(width):
    model = f"""(float[n, {width}] x, float[m] z) => (y) <int64[1] flat = {{-1}}> {{
        t = Concat<axis = 1>(x, x)  u = Reshape(t, flat)  y = Concat<axis = 0>(z, u) }}"""
    assert ("floordiv(ramp" in generate_source(only_info(model), DEFAULT, HOST)) == (width == 6)
    x, z = random(19, width), random(21)
    np.testing.assert_array_equal(build(model).run({"x": x, "z": z})["y"], [*z, *np.hstack([x, x]).ravel()])
