import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinn_ray.errors import ModelError
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.constraints import Constraints

A, B = dims.symbol("a"), dims.symbol("b")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.floor_divide, lambda left, right: left // right if right else 0),
]
trees = st.recursive(
    st.sampled_from([A, B]) | st.integers(-4, 9),
    lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=6,
)


def fold(tree, side, leaf):
    if not isinstance(tree, tuple):
        return leaf(tree)
    return tree[0][side](fold(tree[1], side, leaf), fold(tree[2], side, leaf))


@given(trees, st.integers(1, 40), st.integers(1, 40))
def test_formulas_equal_python_integers(tree, a, b):
    sizes = {A: a, B: b}
    assert dims.evaluate_dims([fold(tree, 0, lambda leaf: leaf)], sizes) == [
        fold(tree, 1, lambda leaf: sizes.get(leaf, leaf))
    ]


@pytest.mark.parametrize(
    ("whole", "part", "quotient"),
    [(12 * A * B, 4 * A, 3 * B), (2 * A + 2 * B, A + B, 2), (A, 2, None), (A + 1, A, None), (6, A, None)],
)
def test_exact_quotient(whole, part, quotient):
    assert dims.exact_quotient(whole, part) == quotient


def constraints():
    made = Constraints()
    made.declare("a"), made.declare("b")
    return made


def test_a_clamped_dim_unifies_with_its_symbol_and_is_checked():
    made = constraints()
    assert made.broadcast(dims.minimum(A, 512), A) == A
    assert made.resolve(3 * dims.minimum(A, 512)) == 3 * A
    assert [each.relation for each in made.requirements] == ["equal"]


@pytest.mark.parametrize("other", [B, A + 1, 5])
def test_dims_that_can_stretch_stay_apart(other):
    made = constraints()
    made.broadcast(A, other)
    assert not made.replacements
    assert [each.relation for each in made.requirements] == ["broadcast"]


def test_numbers_that_cannot_broadcast_are_refused():
    with pytest.raises(ModelError, match="3 and 5"):
        constraints().broadcast(3, 5)
