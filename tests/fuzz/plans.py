"""Random graphs whose intermediates, inputs and weights are outputs too, with their plans checked by interpretation.

python -m tests.fuzz.plans [--graphs N] [--first SEED]
"""

import argparse
import random
import traceback

import numpy as np
import onnx
from onnx import TensorProto as T

from cinn_ray.dtypes import DType
from cinn_ray.errors import InputError
from cinn_ray.formats.precision import PRECISIONS
from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model
from tests.fuzz.cases import Run, feeds_of
from tests.fuzz.graphs import MAX_RANK, _with
from tests.fuzz.interpreter import interpret, middle
from tests.fuzz.quantized import with_nibbles
from tests.fuzz.windows import WindowGraph
from tests.helpers import expected_bounds

KINDS = ("plain", "partitioned", "session")
_FALLBACK = "Softsign"
_TOKENS, _PAST = "a", "p"
_MOVES = {
    "transpose": 7, "undo": 3, "layout": 4, "reshape": 2, "unit_axis": 4, "convolve": 4, "convolve_transposed": 1,
    "pool": 2, "project": 5, "siblings": 4, "attend": 3, "unary": 4, "binary": 3, "scalar": 2, "cast": 2, "slice": 1,
    "concat": 1, "reduce": 1, "expand": 1, "look_up": 1, "stored_tensor": 1, "blocks": 1, "checked": 1,
}  # fmt: skip
_OWN_MOVES = {
    "plain": {"quantized_product": 2},
    "partitioned": {"fall_back": 12},
    "session": {"cache": 14, "undo": 6, "encode": 4, "concat": 0},  # A concat of an input would count as a cache.
}


class SharingGraph(WindowGraph):
    """Its tensors are tiny and have many axes of size 1, and a move may start from any earlier value."""

    def __init__(self, kind, recipe):
        self.rng = rng = random.Random(recipe[0])
        self.nodes, self.inputs, self.weights, self.outputs = [], [], [], []
        self.matrices, self.presents, self.perms = [], {}, {}
        shape = [rng.choice([1, 1, 2, "b"]), _TOKENS, *rng.choices([1, 1, 2, 4], k=rng.randint(1, 2))]
        if kind != "session":
            shape[1] = rng.choice([_TOKENS, 1, 3])
            shape = rng.sample(shape, rng.choice([len(shape), len(shape), 2]))
        self.exposure, moves = rng.choice([0.03, 0.1, 0.25, 0.5]), _MOVES | _OWN_MOVES[kind]
        self.values = [self.input(T.FLOAT, shape)]
        for seed in recipe[1:]:
            self.rng = rng = random.Random(seed)
            (move,) = rng.choices(list(moves), list(moves.values()))
            x = self.values[-1] if rng.random() < 0.7 else rng.choice(self.values)
            if x is not self.values[-1] and rng.random() < 0.8:
                self.outputs.append(self.values[-1])
            self.values.append(getattr(self, move)(x if x.shape else self.expand(x)))
        if kind == "session" and not self.presents:
            self.values.append(self.unary(self.cache(self.values[0])))
        if kind == "session":  # It needs an output besides its caches.
            self.outputs += [*self.presents.values(), self.inputs[0]]

    def model(self):
        model = with_nibbles(super().model())
        for value in model.graph.output:
            value.ClearField("type")
        return model

    def exposed(self, value):
        if value.dtype in (T.FLOAT, T.FLOAT16) and self.rng.random() < self.exposure:
            self.outputs.append(value)
        return value

    def op(self, op, *inputs, **options):
        return self.exposed(super().op(op, *inputs, **options))

    def input(self, dtype, shape):
        return self.exposed(super().input(dtype, shape))

    def weight(self, dtype, shape):
        return self.exposed(super().weight(dtype, shape))

    def unary(self, x):
        return self.op(self.rng.choice(["Neg", "Abs", "Tanh", "Relu", "Identity"]), x)

    def binary(self, x, other=None):
        operands = self.rng.sample([x, other or self.partner(x)], 2)
        return self.op(self.rng.choice(["Add", "Sub", "Mul", "Max"]), *operands, shape=x.shape)

    def cast(self, x):
        return self.to(x, T.FLOAT if x.dtype == T.FLOAT16 else T.FLOAT16)

    def reduce(self, x, keepdims=None):
        axis, keepdims = self.axis(x), keepdims or self.rng.randrange(2)
        shape = _with(x.shape, axis, *[1] * keepdims)
        return self.op("ReduceSum", x, self.constant([axis]), shape=shape, keepdims=keepdims)

    def permuted(self, x, perm):
        result = self.op("Transpose", x, shape=[x.shape[axis] for axis in perm], perm=perm)
        self.perms[len(perm)] = perm
        return result

    def transpose(self, x):
        return self.permuted(x, self.rng.sample(range(len(x.shape)), len(x.shape)))

    def undo(self, x):
        """The inverse of the last transposition of this rank, or of that which shows a cache."""
        perm = self.perms.get(len(x.shape))
        return self.permuted(x, np.argsort(perm).tolist()) if perm else self.transpose(x)

    def layout(self, x):
        """To channels first, or to channels last."""
        first, *others = range(len(x.shape))
        step = self.rng.choice([1, -1])
        return self.permuted(x, [first, *others[step:], *others[:step]])

    def unit_axis(self, x):
        ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
        if ones and self.rng.random() < 0.6:
            axis = self.rng.choice(ones)
            return self.op("Squeeze", x, self.constant([axis]), shape=_with(x.shape, axis))
        if len(x.shape) >= MAX_RANK - 1:
            return self.unary(x)
        axis = self.rng.randint(0, len(x.shape))
        return self.op("Unsqueeze", x, self.constant([axis]), shape=_with(x.shape, axis, 1, dropped=0))

    def grouping(self, x):
        groups = self.rng.choice([1, 1, x.shape[1]])
        return groups, x.shape[1] // groups, self.rng.choice([1, 1, 2])

    def with_columns(self, x):
        """With two axes or more, of which the last is static."""
        while len(x.shape) < 2 or not isinstance(x.shape[-1], int):
            if len(x.shape) >= MAX_RANK:
                x = self.op("ReduceSum", x, self.constant([-1]), shape=(*x.shape[:-1], 1))
            else:
                x = self.op("Unsqueeze", x, self.constant([-1]), shape=(*x.shape, 1))
        return x

    def rows(self, x, _dtype=None):
        """The left operand of a product. Mostly it has several terms, since an outer product is left as it is."""
        x = self.with_columns(x)
        if x.shape[-1] == 1 and self.rng.random() < 0.7:
            return self.op("Mul", x, self.weight(x.dtype, [4]), shape=(*x.shape[:-1], 4))
        return x

    def quantized_product(self, x):
        return self.real(self.rng.choice([self.integer_matmul, self.pair_matmul])(self.to(x, T.FLOAT)))

    def checked(self, x):
        """An integer division, whose divisor the plan checks."""
        number = self.input(T.INT64, [1])
        divisor = self.op("Add", self.op("Abs", number), self.constant(1))
        return self.op("Add", x, self.to(self.op("Div", self.constant([20]), divisor), x.dtype))

    def matrix(self, dtype, depth):
        """A right operand, which may be an earlier one again."""
        rng, width = self.rng, self.rng.choice([1, 2, 4, 4])
        known = [it for it in (*self.matrices, *self.values) if it.dtype == dtype and it.shape[:-1] == (depth,)]
        if known and rng.random() < 0.3:
            return rng.choice(known)
        makers = [self.weight] * 4 + [
            self.input,
            lambda dtype, shape: self.flipped(self.weight(dtype, shape[::-1])),
            lambda dtype, shape: self.unary(self.weight(dtype, shape)),
            lambda dtype, shape: self.to(self.weight(T.FLOAT16, shape), dtype),
            lambda dtype, shape: self.dequantized(shape, dtype),
            lambda dtype, shape: self.project(self.input(dtype, shape)),
        ]
        self.matrices.append(rng.choice(makers)(dtype, (depth, width)))
        return self.matrices[-1]

    def project(self, x):
        x = self.rows(x)
        right = self.matrix(x.dtype, x.shape[-1])
        y = self.product("MatMul", x, right, width=right.shape[-1])
        if isinstance(y.shape[-1], int) and self.rng.random() < 0.4:
            return self.op("Add", y, self.weight(y.dtype, y.shape[-1:]))
        return y

    def blocks(self, x):
        """Products of codes in blocks."""
        x, rng = self.rows(x), self.rng
        for _ in range(rng.randint(1, 3)):
            width, blocks = rng.choice([1, 2, 4]), -(-x.shape[-1] // 16)
            operands = self.codes(T.UINT8, (width, blocks, 8)), self.scales((width, blocks), x.dtype)
            form = {"K": x.shape[-1], "N": width, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
            self.outputs.append(self.transpose(self.product("MatMulNBits", x, *operands, width=width, **form)))
        return self.outputs.pop()

    def siblings(self, x):
        """Products of one operand. They merge only if none is an output, so mostly just their views are."""
        x, rng, exposure = self.rows(x), self.rng, self.exposure
        for _ in range(rng.randint(2, 3)):
            self.exposure = exposure / 4
            width = rng.choice([2, 4])
            y = self.product("MatMul", x, self.weight(x.dtype, (x.shape[-1], width)), width=width)
            y = self.op("Add", y, self.weight(y.dtype, [width])) if rng.random() < 0.4 else y
            self.exposure = exposure
            self.values.append(rng.choice([self.transpose, self.transpose, self.layout, self.slice])(y))
            self.outputs.append(rng.choice([self.unary, self.transpose, self.unit_axis])(self.values[-1]))
        return self.outputs.pop()

    def attend(self, x):
        """Over itself, or over any other value with the same batch and width, as a cache has."""
        x = self.with_columns(x)
        alike = [
            it
            for it in (x, *self.values)
            if (it.dtype, len(it.shape), it.shape[:-2], it.shape[-1:])
            == (x.dtype, len(x.shape), x.shape[:-2], x.shape[-1:])
        ]
        queries, keys = self.rng.choice(alike), self.rng.choice([x, *alike])
        values = self.rng.choice([it for it in alike if it.shape == keys.shape])
        scores = self.product("MatMul", queries, self.flipped(keys), width=keys.shape[-2])
        return self.op("MatMul", self.op("Softmax", scores), values, shape=queries.shape)

    def look_up(self, x):
        """Rows of a table that is a right operand too."""
        x = self.rows(x)
        table = self.weight(x.dtype, (3, x.shape[-1]))
        rows = self.op("Gather", table, self.indices(table, 0, [1]), shape=(1, x.shape[-1]))
        return self.product("MatMul", self.op("Add", x, rows), self.flipped(table), width=3)

    def stored_tensor(self, x):
        return self.weight(x.dtype, [dim if isinstance(dim, int) and dim < 5 else 2 for dim in x.shape])

    def fall_back(self, x):
        return self.op(_FALLBACK, self.to(x, T.FLOAT))

    def encode(self, x):
        """A product with a matrix that follows from an input with no tokens, which a session computes only once."""
        x = self.rows(x)
        encoded = self.project(self.input(x.dtype, (x.shape[-1], 2)))
        self.values += [encoded, self.unit_axis(encoded), self.unary(encoded)]
        return self.product("MatMul", x, self.values[-1], width=encoded.shape[-1])

    def cache(self, x):
        """Append it, or else the latest value with an axis of tokens. Later moves may read the past too."""
        batch = self.inputs[0].shape[0]

        def has_rows(it):
            is_known = all(isinstance(dim, int) or dim in (_TOKENS, batch) for dim in it.shape)
            return is_known and len(it.shape) >= 3 and it.shape.count(_TOKENS) == 1

        rows = next(filter(has_rows, (x, *reversed(self.values))))
        axis = rows.shape.index(_TOKENS)
        past = self.input(rows.dtype, _with(rows.shape, axis, _PAST))
        self.values.append(past)
        self.presents[past.name] = self.op("Concat", past, rows, shape=_with(rows.shape, axis, "?all"), axis=axis)
        self.perms[len(rows.shape)] = list(_with(range(1, len(rows.shape)), axis, 0, dropped=0))
        if self.rng.random() < 0.25:  # Something that has the new tokens alone, and depends on this cache.
            read = self.rng.choice([past, self.presents[past.name]])
            total = self.op("ReduceSum", read, self.constant([axis]), shape=_with(rows.shape, axis, 1))
            return self.op("Add", rows, total)
        return self.presents[past.name]


def draw(seed):
    """The kind of plan, the recipe and the precision."""
    rng = random.Random(seed)
    recipe = [rng.getrandbits(32) for _ in range(rng.randint(3, 12))]
    return KINDS[seed % len(KINDS)], recipe, rng.choice(["", "", "", "", *PRECISIONS])


def check(kind, recipe, precision):
    """Compare what the plan computes with the reference on the model's own graph. Gives the plan."""
    graph = SharingGraph(kind, recipe)
    model = graph.model()
    source = open_model(model, precision=precision, denied=[_FALLBACK])
    source = source.for_session() if kind == "session" else source
    planned = plan_model(source)
    run, rng = interpret(planned, source), random.Random(recipe[0])
    is_narrow = precision or any(value.dtype == T.FLOAT16 for value in graph.values)
    sizes, feeds = {"b": rng.choice([1, 2]), _PAST: 0}, {}
    for call in range(2 if kind == "session" else 1):
        sizes[_TOKENS] = rng.choice([1, 2, 3])
        fresh = feeds_of(model, Run(sizes, call))
        feeds = fresh | feeds | {it.name: fresh[it.name] for it in graph.inputs if _TOKENS in it.shape}
        try:
            outputs = run({name: array for name, array in feeds.items() if name not in graph.presents})
        except InputError:
            if kind == "session" and any("Conv" in it.op_type or "Pool" in it.op_type for it in graph.nodes):
                break  # A window may not fit the empty past.
            raise
        wanted = expected_bounds(model, feeds, precision)
        for name, array in outputs.items():
            _assert_near(name, array, wanted[name], 0.03 if is_narrow else 1e-4)
        for past, present in graph.presents.items():
            feeds[past] = middle(wanted[present.name], DType(feeds[past].dtype.name))
        sizes[_PAST] += sizes[_TOKENS]
    return planned.plan


def _assert_near(name, array, bounds, tolerance):
    """The bounds leave no room for a cache that was rounded elsewhere, or for a partition's own precision."""
    assert array.shape == bounds.low.shape, name
    scale = np.abs(bounds.low[np.isfinite(bounds.low)]).max(initial=1)
    distance = np.abs(array - np.clip(array, bounds.low, bounds.high))
    wrong = ~(bounds.admits(array) | (distance <= tolerance * scale))
    assert not wrong.any(), f"{name}: {array[wrong][:4]} is not {bounds.low[wrong][:4]} to {bounds.high[wrong][:4]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0)
    args, failures = parser.parse_args(), 0
    for seed in range(args.first, args.first + args.graphs):
        kind, recipe, precision = draw(seed)
        try:
            check(kind, recipe, precision)
        except Exception:
            failures += 1
            print(f"Seed {seed}, {kind}, precision {precision!r}:\n{traceback.format_exc(-3)}")
            print(onnx.printer.to_text(SharingGraph(kind, recipe).model()), flush=True)
    raise SystemExit(f"{failures} of {args.graphs} graphs failed." if failures else 0)


if __name__ == "__main__":
    main()
