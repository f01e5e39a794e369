"""A movement op that the compiler knows only from its row."""

import numpy as np
import pytest

from cinn_ray.errors import InputError, ModelError
from cinn_ray.frontends.onnx.converters import CONVERTERS
from cinn_ray.graph.op_spec import Kind, Movement, OpSpec, Read
from cinn_ray.graph.ops import OPS
from cinn_ray.planning.sampling import check_points
from tests.helpers import assert_within_reference, build, planned, random

MODEL = "(float[n] x) => (float[n, 3] y) { e = Abs(x)  r = Flatten(e)  y = Neg(r) }"


class CyclicWindow(Movement):
    """Row i holds the attrs[0] elements from i on, wrapped around. None of them may come twice."""

    name, attr = "cyclic_window", "taps"

    def shape(self, draft, constraints):
        return (*draft.inputs[0].shape, *draft.attrs)

    def reference(self, operands, shape, attrs, dims):
        return np.stack([np.roll(operands[0], -tap) for tap in range(attrs[0])], -1)

    def index_map(self, node, position, index):
        size, moved = index.of(node.shape[0]), index.add(*position)
        return [Read(node.inputs[0], (index.sub(moved, index.mul(size, index.floordiv(moved, size))),))]

    def requirements(self, node):
        return [("at_most", node.attrs[0], node.shape[0])]


@pytest.fixture
def with_row(monkeypatch):
    row = CyclicWindow()
    monkeypatch.setitem(OPS, row.name, OpSpec(row.name, row.kind, row.reference, attr=row.attr, movement=row))
    monkeypatch.setitem(CONVERTERS, "Flatten", lambda g, call: g.move(row.name, [call[0]], [3]))


def test_a_row_is_all_that_fusion_and_lowering_need(with_row):
    (group,) = planned(MODEL).groups
    assert group.unsplit.info.summary == "abs cyclic_window neg -> float32[d0, 3]"
    model = build(MODEL)
    np.testing.assert_array_equal(
        model.run({"x": np.float32([1, -2, 3])})["y"], [[-1, -2, -3], [-2, -3, -1], [-3, -1, -2]]
    )
    feeds = {"x": random(131)}
    assert_within_reference(MODEL, feeds, model.run(feeds))


def test_the_plan_and_the_sampler_keep_a_rows_requirements(with_row):
    whole = planned(MODEL)
    assert min(check_points(whole.groups[0].leaves, whole.constraints)) == (3,)
    with pytest.raises(InputError, match="needs 3 to be at most n"):
        build(MODEL).run({"x": random(2)})


def test_a_movement_op_without_an_index_map_is_refused():
    with pytest.raises(ValueError, match="must have a `movement`"):
        OpSpec("roll", Kind.INJECTIVE)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("GatherND<batch_dims = 1>(x, i)", "ranks of its data and indices, 2 and 1, but is 1"),
        ("GatherND<batch_dims = -1>(x, i)", "batch_dims must be at least 0"),
        ("MaxPool<kernel_shape: ints = []>(x)", "kernel must have at least one axis"),
    ],
)
def test_attributes_that_fit_no_axes_are_refused(node, message):
    with pytest.raises(ModelError, match=message):
        planned(f"(float[1, 3] x, int64[1] i) => (y) {{ y = {node} }}")
