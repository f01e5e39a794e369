"""Very long and very wide ONNX graphs, with their results from numpy. Every link of a chain moves its result."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.helpers import random

ROWS, COLUMNS = 3, 8
CONSTANTS = {
    "one": np.float32(1), "half": np.float32(0.5), "w": np.arange(COLUMNS, dtype=np.float32) % 3 - 1,
    "zero": np.array([0]), "last": np.array([1]), "unit": np.array([1]), "cube": np.array([-1, 2, 4]),
    "flat": np.array([-1, COLUMNS]), "width": np.array([COLUMNS]),
    "turn": np.roll(np.eye(COLUMNS, dtype=np.float32), 1, 1),
}  # fmt: skip


class Graph:
    def __init__(self):
        self.nodes = []

    def __call__(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        return name


# A link takes the last value's name and contents, and gives the next. Its numbers stay whole, and so exact.
def elementwise(g, x, values):
    return g("Neg", g("Neg", g("Add", g("Add", x, "one"), "w"))), values + 1 + CONSTANTS["w"]


def reductions(g, x, values):
    least = g("ReduceMin", x, "last")
    return g("Add", g("Sub", x, least), "w"), values - values.min(1, keepdims=True) + CONSTANTS["w"]


def views(g, x, values):
    turned = g("Reshape", g("Transpose", g("Reshape", x, "cube"), perm=[0, 2, 1]), "flat")
    return g("Add", turned, "one"), values.reshape(-1, 2, 4).transpose(0, 2, 1).reshape(-1, COLUMNS) + 1


def shapes(g, x, values):
    rows = g("Sub", g("Add", g("Gather", g("Shape", x), "zero"), "unit"), "unit")
    return g("Add", g("Reshape", x, g("Concat", rows, "width", axis=0)), "one"), values + 1


def diamonds(g, x, values):
    left, right = g("Relu", x), g("Relu", g("Neg", x))
    return g("Add", x, g("Sign", g("Add", left, right))), values + np.sign(abs(values))


def products(g, x, values):
    return g("Add", g("MatMul", x, "turn"), "one"), np.roll(values, 1, 1) + 1


def chain(link, count):
    g, x = Graph(), "x"
    feeds = {"x": (values := np.rint(4 * random(ROWS, COLUMNS)))}
    while len(g.nodes) < count:
        x, values = link(g, x, values)
    return g, {"x": ["n", COLUMNS]}, feeds, values


def arithmetic(count):
    """One size, which goes through the whole chain."""
    g, rows = Graph(), ROWS
    size = g("Gather", g("Shape", "x"), "zero")
    while len(g.nodes) < count:
        size, rows = g("Sub", g("Add", size, "width"), "unit"), rows + COLUMNS - 1
    g("Add", "x", g("Cast", size, to=TensorProto.FLOAT))
    return g, {"x": ["n", COLUMNS]}, {"x": (x := random(ROWS, COLUMNS))}, x + np.float32(rows)


def wide(op, shape_of, count, **attributes):
    g, names = Graph(), [f"x{number}" for number in range(count)]
    g(op, *names, **attributes)
    shapes = {name: shape_of(number) for number, name in enumerate(names)}
    sizes = [[dim if isinstance(dim, int) else ROWS for dim in shape] for shape in shapes.values()]
    arrays = [np.rint(4 * random(*size, seed=seed)) for seed, size in enumerate(sizes)]
    expected = sum(arrays) if op == "Sum" else np.concatenate(arrays, attributes["axis"])
    return g, shapes, dict(zip(names, arrays, strict=True)), expected


WIDE = {
    "concat": lambda count: wide("Concat", lambda number: ["n", 1 + number % 5], count, axis=1),
    "concat-rows": lambda count: wide("Concat", lambda _: ["n", COLUMNS], count, axis=0),
    "concat-ragged": lambda count: wide("Concat", lambda number: [f"n{number or ''}", COLUMNS], count, axis=0),
    "concat-unnamed": lambda count: wide("Concat", lambda _: [None, COLUMNS], count, axis=1),
    "sum": lambda count: wide("Sum", lambda _: ["n", COLUMNS], count),
}
LINKS = (elementwise, reductions, views, shapes, diamonds, products)
KINDS = (
    {link.__name__: lambda count, link=link: chain(link, count) for link in LINKS} | {"arithmetic": arithmetic} | WIDE
)


def make(kind, size):
    """A model, inputs for it, and its output y."""
    g, inputs, feeds, expected = KINDS[kind](size)
    g.nodes[-1].output[0] = "y"
    graph = helper.make_graph(
        g.nodes,
        kind,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, None])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in CONSTANTS.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), feeds, expected
