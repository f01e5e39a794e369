"""Random ONNX graphs with symbolic dims, and random schedules to run them with."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cinn_ray.lowering.gpu.schedule import GpuSchedule
from cinn_ray.lowering.schedule import Schedule

FLOATS = [TensorProto.FLOAT] * 5 + [TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16]
INTEGERS = [TensorProto.INT64, TensorProto.INT32, TensorProto.INT8, TensorProto.UINT8, TensorProto.UINT16]
SIZES = [1, 2, 3, 5, 8, 9, 16, 17, 33, 70, 72]


def random_schedule(rng):
    split = rng.choice([1, 1, 1, 3, 8])
    return Schedule(
        fuse_rows=split == 1 and rng.random() < 0.8,
        keep=rng.choice(["none", "costly", "most", "all"]),
        vector=rng.choice(["along", "along", "across"]),
        order=rng.choice(["output", "input"]),
        unroll=rng.choice([1, 1, 2, 3]),
        rows=rng.choice([1, 2, 4]),
        tile=rng.choice([8, 16, 64]),
        block=rng.choice([2, 4, 16]),
        split=split,
        threads=rng.random() < 0.8,
        grain=rng.choice([16, 300, 16384]),
        stream=rng.random() < 0.3,
        prefetch=rng.choice(["none", "inputs", "all"]),
        reciprocals=rng.random() < 0.5,
        online=rng.random() < 0.7,
        pack_rows=rng.random() < 0.5,
    )


def random_gpu_schedule(rng):
    team = rng.choice([0, 1, 2, 4, 16, 32, 64, 96, 256])
    return GpuSchedule(
        threads=rng.choice([96, 192] if team == 96 else [32, 64, 256]),
        team=team,
        held=rng.choice([0, 2, 8, 16]),
        keep=rng.choice(["none", "costly", "most", "all"]),
        vector_bytes=rng.choice([0, 8, 16, 16]),
        repeat=rng.choice([1, 1, 2, 3]),
        unroll=rng.choice([1, 4]),
        split=rng.choice([1, 1, 1, 64]),
        tile=rng.choice([0, 32, 64]),
    )


class RandomGraph:
    """A value is (name, shape). A dim is a number, a symbol's name, or an opaque label for a computed size."""

    def __init__(self, rng):
        self.rng = rng
        self.nodes, self.inputs, self.weights = [], {}, []
        self.is_float = rng.random() < 0.85
        self.dtype = rng.choice(FLOATS if self.is_float else INTEGERS)
        first = [rng.choice(["a", "b", "c", "a", 4, 6, 12, 40, 1]) for _ in range(rng.randint(1, 4))]
        values = [self.input(first)]
        moves = [self.unary, self.binary, self.binary, self.normalize, self.reduce, self.transpose, self.reshape]
        moves += [self.slice, self.concat, self.gather, self.select, self.position, self.matmul, self.stretch, self.pad]
        moves += [self.triangle, self.regroup]
        for _ in range(rng.randint(2, 10)):
            name, shape = rng.choice(values[-3:])
            self.others = values
            values.append((rng.choice(moves) if shape else self.unary)(name, list(shape)))
        outputs = dict.fromkeys([values[-1][0], *(name for name, _ in rng.sample(values, rng.choice([0, 0, 1, 2])))])
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info(name, dtype, shape) for name, (dtype, shape) in self.inputs.items()],
            [helper.make_tensor_value_info(name, self.dtype, None) for name in outputs],
            self.weights,
        )
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def feeds(self):
        sizes = {name: self.rng.choice(SIZES) for name in "abc"}
        while np.prod([sizes.get(dim, dim) for dim in self.inputs["x0"][1]]) > 20000 and max(sizes.values()) > 2:
            sizes[max(sizes, key=sizes.get)] = self.rng.choice([1, 2])
        numbers = np.random.default_rng(self.rng.randrange(2**32))
        feeds = {}
        for name, (dtype, shape) in self.inputs.items():
            for dim in shape:
                if str(dim).startswith("or_one"):
                    sizes.setdefault(dim, self.rng.choice([1, sizes[dim[-1]]]))
            concrete = [sizes.get(dim, dim) for dim in shape]
            if name.startswith("index"):
                feeds[name] = numbers.integers(-1, 1, concrete)
            else:
                values = numbers.standard_normal(concrete) if self.is_float else numbers.integers(-20, 20, concrete)
                feeds[name] = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(dtype))
        return feeds

    def input(self, shape, dtype=None, stem="x"):
        name = f"{stem}{len(self.inputs)}"
        self.inputs[name] = (dtype or self.dtype, shape)
        return name, shape

    def constant(self, value, dtype=TensorProto.INT64):
        name = f"w{len(self.weights)}"
        self.weights.append(
            numpy_helper.from_array(np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(dtype)), name)
        )
        return name

    def op(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def label(self):
        return f"?{len(self.nodes)}"

    def axis(self, shape):
        return self.rng.randrange(len(shape))

    def partner(self, shape):
        alike = [name for name, other in self.others if list(other) == shape]
        if alike and self.rng.random() < 0.5:
            return self.rng.choice(alike)
        dims = [1 if str(dim)[0] == "?" or self.rng.random() < 0.3 else dim for dim in shape]
        return self.input(dims[self.rng.randint(0, len(dims) // 2) :])[0]

    def unary(self, name, shape):
        ops = ["Tanh", "Sigmoid", "Erf", "Relu", "Neg", "Abs", "Sin", "Floor", "Softplus", "Gelu", "Exp", "Sqrt"]
        return self.op(self.rng.choice(ops if self.is_float else ["Abs", "BitwiseNot", "Sign"]), name), shape

    def binary(self, name, shape):
        ops = ["Add", "Sub", "Mul", "Max", "Min", "Div", *([] if self.is_float else ["Mod", "BitwiseXor"])]
        return self.op(self.rng.choice(ops), *self.rng.sample([name, self.partner(shape)], 2)), shape

    def stretch(self, name, shape):
        dims = [f"or_one{len(self.inputs)}{dim}" if dim in ("a", "b", "c") else 1 for dim in shape]
        return self.op("Add", name, self.input(dims)[0]), shape

    def select(self, name, shape):
        condition = self.op(self.rng.choice(["Less", "GreaterOrEqual"]), name, self.partner(shape))
        return self.op("Where", condition, name, self.constant(3, self.dtype)), shape

    def normalize(self, name, shape):
        if self.is_float and self.rng.random() < 0.5:
            return self.op(self.rng.choice(["Softmax", "LogSoftmax"]), name, axis=self.axis(shape)), shape
        return self.op("Sub", name, self.reduce(name, shape, keepdims=1)[0]), shape

    def reduce(self, name, shape, keepdims=None):
        axes = self.rng.sample(range(len(shape)), self.rng.randint(1, min(2, len(shape))))
        keepdims = keepdims or self.rng.randint(0, 1)
        op = self.rng.choice(["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"])
        kept = [1 if axis in axes else dim for axis, dim in enumerate(shape) if keepdims or axis not in axes]
        return self.op(op, name, self.constant(axes), keepdims=keepdims), kept

    def position(self, name, shape):
        axis = self.axis(shape)
        found = self.op(
            self.rng.choice(["ArgMax", "ArgMin"]), name, axis=axis, select_last_index=self.rng.randint(0, 1)
        )
        shape[axis] = 1
        picks = self.rng.random() < 0.5
        return self.op("GatherElements", name, found, axis=axis) if picks else self.op(
            "Cast", found, to=self.dtype
        ), shape

    def transpose(self, name, shape):
        perm = self.rng.sample(range(len(shape)), len(shape))
        return self.op("Transpose", name, perm=perm), [shape[axis] for axis in perm]

    def reshape(self, name, shape):
        axis = self.axis(shape)
        dims = self.op("Shape", name)

        def reshaped(middle, skipped):
            before = self.op("Slice", dims, self.constant([0]), self.constant([axis]))
            after = self.op("Slice", dims, self.constant([axis + skipped]), self.constant([99]))
            return self.op("Reshape", name, self.op("Concat", before, self.constant(middle), after, axis=0))

        if isinstance(shape[axis], int) and shape[axis] % 2 == 0 and len(shape) < 5:
            parts = self.rng.sample([2, shape[axis] // 2], 2)
            return reshaped(parts, 1), [*shape[:axis], *parts, *shape[axis + 1 :]]
        merged = shape[axis : axis + 2]
        result = reshaped([-1], 2)
        size = int(np.prod(merged)) if all(isinstance(dim, int) for dim in merged) else self.label()
        return result, [*shape[:axis], size, *shape[axis + 2 :]]

    def triangle(self, name, shape):
        if len(shape) < 2:
            return self.unary(name, shape)
        return self.op("Trilu", name, self.constant(self.rng.randint(-3, 9)), upper=self.rng.randint(0, 1)), shape

    def regroup(self, name, shape):
        flat = self.op("Reshape", name, self.constant([-1]))
        doubled = self.op("Concat", flat, self.unary(flat, shape)[0], axis=0)
        return self.op("Reshape", doubled, self.constant([-1, 2])), [self.label(), 2]

    def slice(self, name, shape):
        axis = self.axis(shape)
        start, end, step = self.rng.choice([(0, 3, 1), (-2, 2**62, 1), (0, 2**62, 2), (-1, -(2**62), -1), (-1, -6, -2)])
        result = self.op("Slice", name, *(self.constant([value]) for value in (start, end, axis, step)))
        shape[axis] = len(range(shape[axis])[start:end:step]) if isinstance(shape[axis], int) else self.label()
        return result, shape

    def concat(self, name, shape):
        axis = self.axis(shape)
        pieces = [name, self.unary(name, shape)[0], name][: self.rng.randint(2, 3)]
        result = self.op("Concat", *pieces, axis=axis)
        shape[axis] = shape[axis] * len(pieces) if isinstance(shape[axis], int) else self.label()
        return result, shape

    def pad(self, name, shape):
        axis = self.axis(shape)
        pads = self.constant([1, 2]), self.constant(7, self.dtype), self.constant([axis])
        result = self.op("Pad", name, *pads, mode=self.rng.choice(["constant", "edge", "wrap"]))
        shape[axis] = shape[axis] + 3 if isinstance(shape[axis], int) else self.label()
        return result, shape

    def gather(self, name, shape):
        axis = self.axis(shape)
        indices, dims = self.input([self.rng.choice([3, 9])], TensorProto.INT64, "index")
        return self.op("Gather", name, indices, axis=axis), [*shape[:axis], *dims, *shape[axis + 1 :]]

    def matmul(self, name, shape):
        if str(shape[-1])[0] == "?":
            return self.unary(name, shape)
        if isinstance(shape[-1], int):
            weight = np.random.default_rng(0).uniform(0, 2, (6, shape[-1]))
            right = self.op("Transpose", self.constant(weight, self.dtype))
        else:
            right = self.input([*self.rng.choice([[], [1] * (len(shape) - 2)]), shape[-1], 6])[0]
        return self.op("MatMul", name, right), [*shape[:-1], 6]
