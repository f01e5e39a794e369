import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cinn_ray
from cinn_ray.formats.formulas import evaluate
from cinn_ray.runtime.signature import describe_outputs
from tests.helpers import parse, planned


def described(tensors):
    return [(each.name, each.dtype, each.shape) for each in tensors]


def test_a_model_describes_itself_from_its_stored_plan(db):
    model = parse("(float[b, past, 4] k, float[b, seq, 4] new) => (y) { y = Concat<axis=1>(k, new) }")
    cinn_ray.load(model, db)
    loaded = cinn_ray.load(model, db, on_miss="error")
    assert described(loaded.inputs) == [("k", np.float32, ("b", "past", 4)), ("new", "float32", ("b", "seq", 4))]
    assert described(loaded.outputs) == [("y", np.float32, ("b", "past + seq", 4))]


def test_what_only_a_partition_can_tell_is_none():
    text = "(float[n, 3] x) => (at, y, string[n, 3] s) { at = NonZero(x) y = Relu(x) s = Cast<to=8>(x) }"
    expected = [("at", np.int64, (2, None)), ("y", np.float32, ("n", 3)), ("s", None, None)]
    assert described(describe_outputs(planned(text).plan)) == expected


def test_a_specialized_model_gives_what_its_file_declares(db):
    text = "(float[n, 3] x, int64[1] axes) => (float[n, other, 1] y, z) { y = Unsqueeze(x, axes) z = Relu(x) }"
    model = cinn_ray.load(parse(text), db)
    assert described(model.inputs) == [("x", np.float32, ("n", 3)), ("axes", np.int64, (1,))]
    assert described(model.outputs) == [("y", np.float32, ("n", None, 1)), ("z", None, None)]


def test_wrappers_show_what_the_caller_passes(db):
    text = "(int4[n] x, float s) => (float[n] y) { y = DequantizeLinear(x, s) }"
    model = cinn_ray.load(parse(text, s=np.array(2, np.float32)), db)
    assert described(model.inputs) == [("x", ml_dtypes.int4, ("n",))]
    assert described(model.outputs) == [("y", np.float32, ("n",))]


OPERATIONS = st.sampled_from(["add", "add", "mul", "mul", "floordiv", "min", "max"])


@pytest.mark.parametrize("sizes", [(7, 3), (2, 11)])
@given(st.lists(st.tuples(OPERATIONS, st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=4))
def test_a_formula_means_in_python_what_the_plan_computes(sizes, steps):
    formulas = [("dim", 0, 0), ("dim", 1, 0), ("int", -1, 0), ("int", -3, 0), ("int", 2, 0)]
    for name, left, right in steps:
        divisor = (0, 1, 4)[right % 3]
        formulas.append((name, -left % len(formulas), divisor if name == "floordiv" else ~right % len(formulas)))
    buffer = {"key": "y", "dtype": "float32", "shape": [len(formulas) - 1]}
    plan = {"formulas": formulas, "dims": ["a", "b"], "inputs": [{"shape": ["a", "b"]}], "buffers": [buffer]}
    (text,) = describe_outputs(plan | {"outputs": [0]})[0].shape
    assert text is None or eval(text, dict(zip("ab", sizes, strict=True))) == evaluate(formulas, sizes)[-1]
