import operator
from math import prod

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cinn_ray.ir import index
from cinn_ray.ir.expr import const, var, walk

I, J, N = var("i"), var("j"), var("n")  # noqa: E741
EXTENTS = {I: const(6), J: N}
OPERATIONS = [
    (index.add, operator.add),
    (index.sub, operator.sub),
    (index.mul, operator.mul),
    (index.minimum, min),
    (index.maximum, max),
]
divisors = st.sampled_from([const(2), const(6), const(12), N, index.mul(3, N), index.add(N, 2)])
trees = st.recursive(
    st.sampled_from([I, J, N]) | st.integers(-7, 13).map(const),
    lambda parts: (
        st.tuples(st.sampled_from(OPERATIONS), parts, parts)
        | st.tuples(
            st.just((lambda left, right: index.floordiv(left, right, EXTENTS), operator.floordiv)), parts, divisors
        )
    ),
    max_leaves=8,
)
points = st.integers(1, 9).flatmap(
    lambda n: st.fixed_dictionaries({I: st.integers(0, 5), J: st.integers(0, n - 1), N: st.just(n)})
)


def evaluate(root, point):
    values = {}
    for expr in walk([root]):
        args = [values[arg] for arg in expr.args]
        if expr.op == "poly":
            values[expr] = sum(number * prod(args[slot] for slot in slots) for number, slots in expr.attr)
        elif args:
            values[expr] = {"minimum": min, "maximum": max, "floordiv": operator.floordiv}[expr.op](*args)
        else:
            values[expr] = point.get(expr, expr.attr)
    return values[root]


def fold(tree, side, leaf):
    return (
        tree[0][side](fold(tree[1], side, leaf), fold(tree[2], side, leaf)) if isinstance(tree, tuple) else leaf(tree)
    )


@settings(max_examples=400)
@given(trees, points)
def test_simplified_indices_equal_python_integers(tree, point):
    assert evaluate(fold(tree, 0, lambda leaf: leaf), point) == fold(tree, 1, lambda leaf: evaluate(leaf, point))


@given(trees, points)
def test_a_stride_is_the_step_between_neighbours(tree, point):
    value = fold(tree, 0, lambda leaf: leaf)
    stride = index.stride(value, I)
    assume(stride is not None)
    assert evaluate(value, point | {I: point[I] + 1}) - evaluate(value, point) == evaluate(stride, point)


def test_digits_come_apart_without_division():
    flat = index.add(index.mul(I, N), J)
    assert index.floordiv(flat, N, EXTENTS) is I
    assert index.floordiv(flat, index.mul(6, N), EXTENTS) is index.ZERO
    assert index.floordiv(index.add(flat, 1), N, EXTENTS) is not I
