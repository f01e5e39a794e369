"""Against what real Paddle computed."""

import json
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn_ray
from cinn_ray.errors import InputError, ModelError
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.paddle.reader import CONVERTERS
from cinn_ray.graph.node import topological
from cinn_ray.runtime.feeds import compute_sizes
from tests.helpers import EXHAUSTIVE, expected_bounds, planned

IS_FRESH = "CINN_RAY_TEST_PADDLE_MODELS" in os.environ
OP_MODELS = [
    "functions",
    "activations",
    "pairs",
    "integers",
    "reductions",
    "movement",
    "sorting",
    "making",
    "convolutions",
    "pools",
    "weights",
    "no_weights",
]
slow = pytest.mark.skipif(not IS_FRESH, reason="`make paddle-check` runs it")


def calls(prefix):
    """The inputs and the labelled outputs of each."""
    found = {}
    with np.load(prefix.with_suffix(".npz")) as arrays:
        for key, array in arrays.items():
            number, side, name = key.split(" ", 2)
            found.setdefault(number, {"in": {}, "out": {}})[side][name] = array
    return [(call["in"], call["out"]) for call in found.values()]


def assert_as_paddle(ours, paddles, label, tolerance=1e-5):
    assert ours.shape == paddles.shape, label
    if paddles.dtype.kind == "f":
        tolerance = tolerance if paddles.dtype == np.float32 else 1e-12
        assert_allclose(ours, paddles, rtol=tolerance, atol=tolerance, err_msg=label)
    else:
        assert_array_equal(ours, paddles, err_msg=label)


@pytest.mark.parametrize("name", OP_MODELS)
def test_ops_mean_what_they_do_in_paddle(saved, name):
    source = open_model(saved / name)
    nodes = source.graph(source.read).outputs.values()
    for feeds, expected in calls(saved / name):
        bounds = expected_bounds(source, feeds).values()
        for (label, paddles), node, each in zip(expected.items(), nodes, bounds, strict=True):
            assert node.dtype.numpy == paddles.dtype, label
            for end in each.ends:
                assert_as_paddle(end, paddles, label)


@pytest.mark.parametrize(
    "name",
    [
        "encoder",
        "decoder",
        pytest.param("resnet", marks=pytest.mark.skipif(not (IS_FRESH or EXHAUSTIVE), reason="It is exhaustive.")),
        *(pytest.param(name, marks=slow) for name in ("base_encoder", "resampling", *OP_MODELS)),
    ],
)
def test_kernels_give_paddles_outputs(saved, db, name):
    model = cinn_ray.load(saved / name, db)
    for feeds, expected in calls(saved / name):
        for (label, paddles), ours in zip(expected.items(), model.run(feeds).values(), strict=True):
            assert_as_paddle(ours, paddles, label, 1e-4 if name == "base_encoder" else 1e-5)


def test_every_converter_meets_a_real_file(saved):
    met = {op.name for name in (*OP_MODELS, "random", "resampling") for op in open_model(saved / name).ops}
    met |= {op.name for name in ("encoder", "decoder") for op in open_model(saved / name).ops}
    assert CONVERTERS.keys() - met == {"assign_value", "batch_norm", "shape"}  # Other names of ops that are met.


def test_dims_are_named_by_input_and_axis_and_their_equalities_are_checked(saved):
    plan = planned(saved / "encoder").plan
    assert plan["dims"] == ["ids.0", "ids.1", "mask.0", "mask.1"]
    with pytest.raises(InputError, match=r"add op \d+ needs ids.1 and mask.1 to be equal.* but they are 5 and 3"):
        compute_sizes(plan, [(1, 5), (1, 3)])


def test_shape_arithmetic_runs_no_kernel(saved):
    source = open_model(saved / "sized")
    assert {node.op for node in topological(source.graph(source.read).outputs.values())} == {
        "input", "dim", "cast", "broadcast", "mul",
    }  # fmt: skip


def test_an_input_may_decide_a_shape(saved, db):
    model, x = cinn_ray.load(saved / "reshaped", db), np.zeros((2, 3, 4), np.float32)
    assert model.input_names == ("x", "shape")
    assert model.run({"x": x, "shape": [-1, 8]})["fetch_name_0"].shape == (3, 8)
    with pytest.raises(InputError, match="reshape op"):
        model.run({"x": x[:1], "shape": [-1, 8]})


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("reshape", {(-1, 8): (3, 8), (0, -1): (2, 12), (6, 4): (6, 4)}),
        ("tile", {(1, 2): (2, 3, 8), (3, 1): (2, 9, 4)}),
    ],
)
def test_one_plan_serves_all_values_of_a_shape(saved, db, tmp_path, op, expected):
    (tmp_path / "m.json").write_text((saved / "reshaped.json").read_text().replace("1.reshape", f"1.{op}"))
    model, x = cinn_ray.load(tmp_path / "m.json", db), np.zeros((2, 3, 4), np.float32)
    assert {shape: model.run({"x": x, "shape": shape})["fetch_name_0"].shape for shape in expected} == expected
    assert len(cinn_ray.KernelDatabase(db).models()) == 1


def test_unsupported_ops_are_named_at_once(saved, tmp_path):
    training = (saved / "unsupported.json").read_text().replace('true},"N":"is_test"', 'false},"N":"is_test"')
    (tmp_path / "training.json").write_text(training)
    listing = r"dropout \(1 op: it was saved for training.*\), mode \(2 ops\), nonzero \(1 op\)\."
    with pytest.raises(ModelError, match=listing):
        planned(tmp_path / "training")


def test_a_side_result_is_refused_by_name(saved, tmp_path):
    program = json.loads((saved / "layer_norm.json").read_text())
    *_, norm, fetch = program["program"]["regions"][0]["blocks"][0]["ops"]
    fetch["I"] = [{"%": norm["O"][1]["%"]}]
    (tmp_path / "mean.json").write_text(json.dumps(program))
    (tmp_path / "mean.pdiparams").write_bytes((saved / "layer_norm.pdiparams").read_bytes())
    with pytest.raises(ModelError, match="a result of layer_norm other than the first"):
        planned(tmp_path / "mean")


def only_op(saved, folder, name):
    """The first such op of a saved model, with an input in place of its first operand, and its other operands."""
    program = json.loads((saved / "integers.json").read_text())
    block = program["program"]["regions"][0]["blocks"][0]
    ops = block["ops"]
    op, data, fetch = (next(each for each in ops if each["#"] == f"1.{it}") for it in (name, "data", "fetch"))
    op["I"][0], fetch["I"] = {"%": data["O"][0]["%"]}, [{"%": op["O"][0]["%"]}]
    block["ops"] = [*(each for each in ops if each["#"] in ("p", "1.data", "1.full")), op, fetch]
    (folder / "one.json").write_text(json.dumps(program))
    (folder / "one.pdiparams").write_bytes((saved / "integers.pdiparams").read_bytes())
    return folder / "one.json"


@pytest.mark.parametrize("name", ["embedding", "one_hot"])
def test_an_id_that_is_out_of_range_is_an_error(saved, tmp_path, db, name):
    model = cinn_ray.load(only_op(saved, tmp_path, name), db)
    feeds = {key: np.ones_like(value) for key, value in calls(saved / "integers")[0][0].items()}
    ids = feeds[model.input_names[0]]
    ids.flat[-1] = 9
    assert model.run(feeds)["fetch_name_0"].shape[:-1] == ids.shape
    for ids.flat[-1] in (-1, -10, 10):
        with pytest.raises(InputError, match=f"out of bounds in {name} op"):
            model.run(feeds)


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_an_integer_division_by_zero_is_an_error(saved, tmp_path, db, name):
    model = cinn_ray.load(only_op(saved, tmp_path, name), db)
    i, j = (np.full_like(value, 7) for value in calls(saved / "integers")[0][0].values())
    assert_array_equal(model.run({"i": i, "j": j - 2})["fetch_name_0"], i // 5 if name == "floor_divide" else i % 5)
    j.flat[-1] = 0
    with pytest.raises(InputError, match=rf"{name} op \d+ divides an integer by 0"):
        model.run({"i": i, "j": j})
