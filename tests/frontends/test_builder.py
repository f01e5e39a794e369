import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn_ray
from cinn_ray import Group
from cinn_ray.errors import InputError, ModelError
from tests.helpers import LAYER_NORM, expected_bounds, only_info, parse, random

FEEDS = {"x": random(3, 5, 4), "y": random(5, 1), "i": np.array([[-3, 2, -1], [1, 0, -2]])}
FUNCTIONS = "floor ceil round sqrt exp expm1 log log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
# Each means the same to numpy, or else comes with numpy's spelling.
EXPRESSIONS = [
    *"""
    x + y; 1 - x; x * np.float32(2); 2 / x; x // y; x % y; x ** 2; 2 ** x; -x; abs(x); x @ x.transpose(0, -1, 1)
    x < y; x <= 0; 0.5 < x; x >= y; i == 2; i != 2; i // 2; 7 // (i * 2 + 1); i % -2; i ** 3; i & 6; 1 | i; i ^ 5
    i << 2; i >> 1; ~(x > 0) & (y < 0); x.astype("int32"); i.astype(np.float64); x.reshape(-1, 2); x.transpose()
    x.reshape(x.reshape(-1).shape); x[0]; x[-1, 1:]; x[..., None, ::-2]; x[:, -2::-1, 3]; x[:, 4:100]; x[:, 3:1]; x[i]
    x[:, i, 1:]; x.sum(); x.sum((0, 2), keepdims=True); x.prod(-1); x.max(1); x.min(); x.mean(0); x.argmax(1)
    x.argmin(-1, keepdims=True); (x > 0).sum(1)
    """.replace("\n", ";").strip("; ").split(";"),
    *((f"x.{name}()", f"np.{name}(x)") for name in FUNCTIONS.split()),
    ("x.maximum(y).minimum(1)", "np.minimum(np.maximum(x, y), 1)"),
    ("abs(x).rsqrt()", "abs(x) ** -0.5"),
    ("y.broadcast_to(x.shape)", "np.broadcast_to(y, x.shape)"),
    ("g.where(x > 0, y, 2)", "np.where(x > 0, y, 2)"),
    ("g.concat([x, -x], 1)", "np.concatenate([x, -x], 1)"),
    ("g.arange('m') * g.size('n')", "np.arange(5) * 3"),
    ("g.weight(np.arange(9))[:'m']", "np.arange(5)"),
]  # fmt: skip


def inputs():
    g = Group()
    tensors = {"x": g.input("x", ["n", "m", 4]), "y": g.input("y", ["m", 1]), "i": g.input("i", [2, 3], np.int64)}
    return g, {"g": g, "np": np, "Group": Group, **tensors}


def one_output(function, shape=("n", 24), dtype="float32", weight=None):
    g = Group("norm")
    g.output("y", function(g.input("x", shape, dtype), g.weight(random(24, dtype=dtype) if weight is None else weight)))
    return g


@pytest.mark.parametrize("case", EXPRESSIONS, ids=str)
def test_operations_follow_numpy(case):
    ours, numpys = (case.strip(),) * 2 if isinstance(case, str) else case
    g, names = inputs()
    g.output("z", result := eval(ours, names))
    with np.errstate(invalid="ignore"):
        expected = eval(numpys, {"np": np, **FEEDS})
    assert result.dtype == expected.dtype
    for end in expected_bounds(g, FEEDS)["z"].ends:
        assert end.shape == expected.shape
        assert_allclose(end, expected, rtol=1e-4, atol=1e-4)


def layer_norm(x, w):
    deviation = x - x.mean(-1, keepdims=True)
    return deviation * ((deviation**2).mean(-1, keepdims=True) + 1e-5).rsqrt() * w


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (layer_norm, "LayerNormalization(x, w)"),
        (lambda x, w: x.layer_norm(w), "LayerNormalization(x, w)"),
        (lambda x, w: x.layer_norm(w, w, epsilon=0.5), "LayerNormalization<epsilon = 0.5>(x, w, w)"),
        (lambda x, w: x.rms_norm(w), "RMSNormalization(x, w)"),
        (lambda x, _: x.softmax(0), "Softmax<axis = 0>(x)"),
        (lambda x, _: x.gelu(), "Gelu(x)"),
        (lambda x, _: x.gelu(approximate=True), 'Gelu<approximate = "tanh">(x)'),
        (lambda x, _: x.sigmoid(), "Sigmoid(x)"),
        (lambda x, _: x.erf(), "Erf(x)"),
    ],
)
def test_a_computation_shares_onnxs_kernels(function, op):
    text = LAYER_NORM.replace("LayerNormalization(x, w)", op)
    assert only_info(one_output(function)).hash == only_info(parse(text, opset=23)).hash


def test_a_half_norm_shares_onnxs_kernels():
    group = one_output(lambda x, w: x.layer_norm(w), dtype="float16")
    assert only_info(group).hash == only_info(LAYER_NORM.replace("float", "float16")).hash


def test_the_key_follows_the_graph_and_not_the_weights():
    assert one_output(layer_norm).key == one_output(layer_norm, weight=random(24, seed=1)).key

    def demanding(x, w):
        x[3]
        return x * w

    groups = [
        one_output(each) for each in (lambda x, w: x * w, lambda x, w: x * w * 2, lambda x, w: x * w * 3, demanding)
    ]
    groups += [one_output(lambda x, w: x * w, shape) for shape in (["m", 24], [2, 24])]
    assert len({group.key for group in groups}) == len(groups)


def test_a_group_is_warmed_served_and_queried_like_a_model(db, without_ray):
    weight = random(24)
    group = one_output(lambda x, w: x[1:] * w + x[0], weight=weight)
    summary = cinn_ray.warm(group, {"n": (2, 4)}, "cpu", db, trials=0)
    assert len(cinn_ray.KernelDatabase(db).ls(model=group)) == summary.kernels > 0
    assert "norm" in str(cinn_ray.KernelDatabase(db).models())
    x = random(3, 24)
    expected = x[1:] * weight + x[0]
    weight[:] = 0
    model = cinn_ray.load(group, db, on_miss="error")
    assert_array_equal(model.run({"x": x})["y"], expected)
    with pytest.raises(InputError, match="index needs 1 to be at most n"):
        model.run({"x": x[:0]})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("x + i", r"add of float32\[n, m, 4\] and int64\[2, 3\]: its types differ; convert one with astype"),
        ("x + i.astype('float32')", "3 to be equal"),
        ("i * 0.5", "0.5 is no int64"),
        ("i.astype('uint8') + 256", "256 is no uint8"),
        ("i / 2", "it takes floats"),
        ("i.mean()", "it takes floats"),
        ("i.exp()", "not defined for int64"),
        ("np.ones(4) * x", "pass arrays through Group.weight"),
        ("x + Group().input('x', [4])", "belongs to another Group"),
        ("x > 0 and y > 0", "Use Group.where"),
        ("list(x)", "cannot be iterated"),
        ("x.sum(3)", "axis 3 does not exist"),
        ("x.sum('n')", "an axis is a whole number"),
        ("x.argmax(None)", "an axis is a whole number"),
        ("x.reshape('nn', -1)", "no input has a dim 'nn'. Did you mean 'n'"),
        ("x.reshape(-1, -1)", "only one of its sizes"),
        ("i.reshape(4, -1)", "shapes do not fit"),
        ("i.broadcast_to(1, 3)", "shapes do not fit"),
        ("x.transpose(0, 1)", "no order of the 3 axes"),
        ("x[0, 0, 4]", "shapes do not fit"),
        ("x[0, 0, 0, 0]", "more indices than its 3 axes"),
        ("x[i, i]", "at most one of its indices"),
        ("x[x > 0]", "indices must be integers"),
        ("x[np.arange(2)]", "an index is a whole number"),
        ("x[::0]", "step is 0"),
        ("x.gelu(approximate='none')", "True or False"),
        ("x.astype('float')", "none of the types"),
        ("g.where(x, x, 0)", "condition must be bool"),
        ("g.where(x > 0, 1, 0)", "a number alone has no type"),
        ("g.concat([])", "one or more tensors"),
        ("g.input('x', [1])", "already has one"),
        ("g.input('z', [-1])", "a name such as 'rows'"),
        ("g.input('z', 'n')", "must be a list"),
        ("g.weight([1.0])", "takes a numpy array"),
        ("g.output(x, 'z')", "its name comes first"),
        ("g.key", "has no outputs"),
    ],
)
def test_a_mistake_raises_where_it_is_made(mistake, message):
    with pytest.raises(ModelError, match=message):
        eval(mistake, inputs()[1])


@pytest.mark.parametrize(("dtype", "released"), [("float32", "f5d922329f4e261a"), ("float16", "1f638b250166dc38")])
def test_a_group_with_products_keeps_the_key_that_it_had_in_release_0_1(dtype, released):
    g = cinn_ray.Group()
    x = g.input("x", ["n", 8], dtype)
    g.output("y", x @ g.weight(np.ones((8, 8), dtype)) + x @ g.weight(np.ones(8, dtype)).reshape(8, 1))
    assert g.key[:16] == released


def floor_division():
    g = cinn_ray.Group()
    g.output("z", g.input("x", ["n"]) // g.input("y", ["n"]))
    return g


def test_floor_division_of_extreme_floats_follows_numpy(shared_db):
    values = np.float32([-np.inf, -3e38, -2e38, -7.5, -1, -0.1, 0, 0.1, 1, 3, 2e38, 3e38, np.inf, np.nan])
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = x // y
    assert_array_equal(cinn_ray.load(floor_division(), shared_db).run({"x": x, "y": y})["z"], expected)


def test_a_corrected_floor_division_keeps_the_key_that_it_had_in_release_0_1():
    assert floor_division().key[:16] == "e93b0d28dec88248"
    assert floor_division().corrected_ops() == ["floor_divide"]
