"""Moves that add convolutions and pools to a random graph, and between them the ops that the layout pass crosses."""

from onnx import TensorProto as T

from tests.fuzz.quantized import QuantizedGraph

WINDOW, BETWEEN = 1 << 33, 1 << 34  # A move whose seed has one of these bits is drawn from that table.
_WINDOWS = {"convolve": 7, "convolve_transposed": 3, "convolve_codes": 1, "pool": 2, "sample": 1}
_BETWEEN = {
    "transpose": 4, "reshape": 5, "slice": 3, "concat": 3, "reduce": 3, "binary": 5, "unary": 1, "normalize": 1,
    "expand": 1, "pad": 1, "gather": 1, "position": 1, "select": 1, "stretch": 1, "tile": 1, "output": 1,
}  # fmt: skip
_MAX_CHANNELS = 40


def with_windows(rng, recipe):
    """The first move slides a window, and so does about every third after it."""
    first, second, *others = recipe
    return [first, second | WINDOW, *(seed | (WINDOW if rng.random() < 0.3 else BETWEEN) for seed in others)]


class WindowGraph(QuantizedGraph):
    def moves(self, seed):
        return _WINDOWS if seed & WINDOW else _BETWEEN if seed & BETWEEN else super().moves(seed)

    def image(self, x):
        """As floats, with a fixed number of channels and at least one spatial axis."""
        x = self.to(x, T.FLOAT) if x.dtype == T.BFLOAT16 else self.real(x)
        while len(x.shape) < 3:
            x = self.expand(x)
        while not (fixed := [at for at, dim in enumerate(x.shape) if isinstance(dim, int) and dim <= _MAX_CHANNELS]):
            x = self.expand(x) if len(x.shape) < 5 else self.reduce(x, keepdims=1)
        if 1 in fixed:
            return x
        perm, axis = list(range(len(x.shape))), self.rng.choice(fixed)
        perm.insert(1, perm.pop(axis))
        return self.op("Transpose", x, shape=[x.shape[at] for at in perm], perm=perm)

    def window(self, x, is_transposed=False, is_pool=False):
        """The attributes and the spatial sizes of the result. They leave room for one position in any input."""
        rng, axes, sizes = self.rng, [], []
        is_pointwise, tiles = rng.random() < 0.2, is_transposed and rng.random() < 0.3
        for axis, size in enumerate(x.shape[2:]):
            kernel = 1 if is_pointwise else rng.choice([1, 2, 3, 3, 4][: 8 - len(x.shape)])
            stride = kernel if tiles else rng.choice([1, 1, 1, 2, 3])
            dilation = 1 if tiles or is_pool else rng.choice([1, 1, 1, 2])
            reach = (kernel - 1) * dilation
            total = rng.randint(0, reach) if is_transposed else reach + (not is_pool and rng.random() < 0.2)
            if isinstance(size, int) and not is_transposed:
                total = rng.randint(max(reach + 1 - size, 0), total)
            before = rng.randint(0, total)
            axes.append((kernel, stride, dilation, before, total - before))
            if not isinstance(size, int):
                sizes.append(size if (stride, total) == (1, reach) else f"?{len(self.nodes)}.{axis}")
            elif is_transposed:
                sizes.append((size - 1) * stride + reach + 1 - total)
            else:
                sizes.append((size + total - reach - 1) // stride + 1)
        kernel, strides, dilations, before, after = map(list, zip(*axes, strict=True))
        return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}, sizes

    def grouping(self, x):
        """The groups, and the channels and filters of each."""
        groups = self.rng.choice([1, 1, 1, x.shape[1], *(it for it in (2, 3) if x.shape[1] % it == 0)])
        depth = x.shape[1] // groups
        return groups, depth, self.rng.choice([1, 2, depth, *[4, 6, 17] * (groups == 1)])

    def kernels(self, dtype, shape):
        return self.weight(dtype, shape) if self.rng.random() < 0.8 else self.input(dtype, shape)

    def convolve(self, x, is_transposed=False):
        x = self.image(x)
        (attributes, sizes), (groups, depth, share) = self.window(x, is_transposed), self.grouping(x)
        op, shape = ("ConvTranspose", (groups * depth, share)) if is_transposed else ("Conv", (groups * share, depth))
        weights = self.kernels(x.dtype, [*shape, *attributes["kernel_shape"]])
        bias = [self.kernels(x.dtype, [groups * share])] if self.rng.random() < 0.5 else []
        return self.op(op, x, weights, *bias, shape=(x.shape[0], groups * share, *sizes), group=groups, **attributes)

    def convolve_transposed(self, x):
        return self.convolve(x, is_transposed=True)

    def convolve_codes(self, x):
        x, (left, right) = self.to(self.image(x), T.FLOAT), self.rng.choices([T.UINT8, T.INT8], k=2)
        (attributes, sizes), (groups, depth, share) = self.window(x), self.grouping(x)
        zero_point = self.zero_points(left, [])
        codes = self.op("QuantizeLinear", x, self.scales([]), zero_point, dtype=left)
        weights = self.codes(right, [groups * share, depth, *attributes["kernel_shape"]])
        shape = x.shape[0], groups * share, *sizes
        operands = codes, weights, zero_point, self.zero_points(right, [])
        return self.op("ConvInteger", *operands, dtype=T.INT32, shape=shape, group=groups, **attributes)

    def pool(self, x):
        attributes, sizes = self.window(x := self.image(x), is_pool=True)
        return self.op(self.rng.choice(["MaxPool", "AveragePool"]), x, shape=(*x.shape[:2], *sizes), **attributes)

    def sample(self, x):
        """All images of the batch share one grid, so that the batch may have any size."""
        x, rng = self.image(x), self.rng
        places, rank = [rng.choice([1, 2, 3]) for _ in x.shape[2:]], len(x.shape) - 2
        sizes = self.op("Concat", self.sizes(x, 0, 1), self.constant([*places, rank]), shape=[rank + 2], axis=0)
        grid = self.op("Expand", self.input(x.dtype, [*places, rank]), sizes, shape=[x.shape[0], *places, rank])
        attributes = {
            "mode": rng.choice(["nearest", "linear", "cubic"][: 3 if rank == 2 else 2]),
            "padding_mode": rng.choice(["zeros", "border", "reflection"]),
            "align_corners": rng.randrange(2),
        }
        return self.op("GridSample", x, grid, shape=(*x.shape[:2], *places), **attributes)
