"""Seeded graphs around matrix products: any operand views, any ops behind them, and often a second product."""

import numpy as np

from tests.helpers import parse, random

SIZES = (0, 1, 1, 2, 3, 5, 16, 17, 35)


class RandomProducts:
    def __init__(self, rng):
        self.rng, self.inputs, self.weights, self.nodes, self.outputs = rng, {}, {}, [], []
        *batch, rows, depth, columns = (self.dim(name) for name in "abmkn"[rng.randrange(3) :])
        value = self.op("MatMul", self.operand([*batch, rows, depth]), self.right(batch, depth, columns))
        value = self.elementwise(value, shape := [*batch, rows, columns])
        if rng.random() < 0.6:
            value, shape = self.along_rows(value, shape), [*batch, rows, self.dim("w")]
            value = self.elementwise(self.op("MatMul", value, self.right(batch, columns, shape[-1])), shape)
        if rng.random() < 0.5:
            order = rng.sample(range(len(shape) - 1), len(shape) - 1)
            value = self.op(f"Transpose<perm = {[*order, len(shape) - 1]}>", value)
        if rng.random() < 0.2:
            value = self.op("Neg", self.op("Flatten<axis = -1>", value))
        inputs = ", ".join(f"float[{', '.join(map(str, shape))}] {name}" for name, shape in self.inputs.items())
        outputs = ", ".join(dict.fromkeys([*self.outputs, value]))
        self.text = f"({inputs.replace('[]', '')}) => ({outputs}) {{ {'  '.join(self.nodes)} }}"
        self.model = parse(self.text, **self.weights)

    def feeds(self):
        sizes = {name: self.rng.choice(SIZES) for name in "abmknw"}
        sizes |= {f"{name}_or_1": self.rng.choice([size, 1]) for name, size in sizes.items()}
        shapes = ([sizes.get(dim, dim) for dim in shape] for shape in self.inputs.values())
        return {name: random(*shape, seed=at) for at, (name, shape) in enumerate(zip(self.inputs, shapes, strict=True))}

    def dim(self, name):
        return self.rng.choice([name, name, 1, 4 if name in "ab" else self.rng.choice([2, 16, 21])])

    def op(self, name, *operands):
        self.nodes.append(f"v{len(self.nodes)} = {name}({', '.join(operands)})")
        self.outputs += [f"v{len(self.nodes) - 1}"] * (self.rng.random() < 0.03)
        return f"v{len(self.nodes) - 1}"

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value)
        return name

    def source(self, shape):
        if all(isinstance(dim, int) for dim in shape) and self.rng.random() < 0.7:
            return self.constant(random(*shape, seed=len(self.weights)))
        self.inputs[name := f"x{len(self.inputs)}"] = shape
        return name

    def operand(self, shape):
        rng, kind = self.rng, self.rng.randrange(7) if shape else 0
        if kind == 3:
            return self.op(rng.choice(["Abs", "Neg", "Tanh"]), self.operand(shape))
        if kind == 4:
            order = rng.sample(range(len(shape)), len(shape))
            return self.op(f"Transpose<perm = {np.argsort(order).tolist()}>", self.operand([shape[at] for at in order]))
        axis = rng.randrange(len(shape)) if shape else 0
        if kind == 5 and isinstance(size := shape[axis], int):
            step = rng.choice([1, 2])
            wider = self.operand([*shape[:axis], step * size + 1, *shape[axis + 1 :]])
            return self.op("Slice", wider, *(self.constant([it]) for it in (1, step * size + 1, axis, step)))
        return self.source(shape)

    def smaller(self, shape):
        """A shape that broadcasts to this one."""
        kept = shape[self.rng.randrange(len(shape) + 1) :] if self.rng.random() < 0.4 else shape
        return [self.rng.choice([dim] * 6 + [1, 1, f"{dim}_or_1" if isinstance(dim, str) else dim]) for dim in kept]

    def right(self, batch, depth, columns):
        return self.operand([*self.smaller(batch), depth, columns])

    def elementwise(self, value, shape):
        for _ in range(self.rng.randrange(3)):
            kind = self.rng.randrange(4)
            if kind == 0:
                value = self.op("Mul", value, self.op("Tanh", value))
            elif kind == 1:
                value = self.op("Div", value, self.constant(np.float32(3)))
            else:
                value = self.op(self.rng.choice(["Add", "Mul", "Max"]), value, self.operand(self.smaller(shape)))
        return value

    def along_rows(self, value, shape):
        if self.rng.random() < 0.6:
            return self.elementwise(self.op("Softmax", value), shape)
        found = self.op(self.rng.choice(["ReduceSum", "ReduceMax"]), value, self.constant([-1]))
        return self.op("Sub", value, self.elementwise(found, [*shape[:-1], 1]))
