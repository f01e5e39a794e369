"""Paddle's ops that create tensors or give their shapes."""

import numpy as np

from cinn_ray.errors import UnsupportedError
from cinn_ray.frontends.paddle.call import Call, Converter, number, scalar
from cinn_ray.graph import composites, integers, numpy_like, random
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import Node
from cinn_ray.symbolic import dims


def _full_batch_size_like(g: GraphBuilder, call: Call) -> Node:
    shape = list(call.need("shape"))
    shape[call.need("output_dim_idx")] = call[0].shape[call.need("input_dim_idx")]
    return g.expand(number(g, call.need("value"), call.dtype), shape)


def _assign_value(g: GraphBuilder, call: Call) -> Node:
    return g.literal(np.array(call.need("values")).astype(call.dtype.numpy).reshape(call.need("shape")))


def _shape(g: GraphBuilder, call: Call) -> Node:
    sizes = g.shape(call[0])
    return call.folder.tensor(np.array(sizes, np.int64 if all(map(dims.is_static, sizes)) else object), call.dtype)


def _arange(g: GraphBuilder, call: Call) -> Node:
    (start,), (stop,), (step,) = call.values(0), call.values(1), call.constants(2)
    if not isinstance(step, int | float) or step == 0:
        raise UnsupportedError("its step must be a constant other than 0")
    length = composites.range_length(start, stop, step)
    wide = call.dtype.compute
    result = g.cast(g.iota(length), wide)
    result = result if step == 1 else g.apply("mul", result, scalar(g, call[2], wide))
    return g.cast(result if start == 0 else g.apply("add", result, scalar(g, call[0], wide)), call.dtype)


def _eye(g: GraphBuilder, call: Call) -> Node:
    height, width = call.size(0), call.size(1)
    rows, columns = g.iota(height), g.iota(numpy_like.instead_of_minus_one(g, width, height))
    return g.cast(g.apply("equal", g.unsqueeze(rows, [1]), columns), call.dtype)


def _one_hot(g: GraphBuilder, call: Call) -> Node:
    classes = g.iota(call.size(1))
    # The gather changes no index, and refuses one that is no class.
    indices = g.gather(classes, integers.without_negatives(g, call[0], call.size(1)), 0)
    return g.cast(g.apply("equal", g.unsqueeze(indices, [-1]), classes), call.dtype)


def _uniform(g: GraphBuilder, call: Call) -> Node:
    low, high = (scalar(g, call[position], call.dtype) for position in (1, 2))
    return random.uniform(g, call.random_key(call.need("seed")), call.values(0), low, high)


def _gaussian(g: GraphBuilder, call: Call) -> Node:
    standard = random.normal(g, call.random_key(call.need("seed")), call.values(0), call.dtype.compute)
    return g.cast(g.apply("add", g.apply("mul", standard, call.need("std")), call.need("mean")), call.dtype)


CONVERTERS: dict[str, Converter] = {
    "arange": _arange,
    "assign_value": _assign_value,
    "assign_value_": _assign_value,
    "eye": _eye,
    "full": lambda g, call: g.expand(number(g, call.need("value"), call.dtype), call.need("shape")),
    "full_batch_size_like": _full_batch_size_like,
    "full_int_array": lambda g, call: g.literal(np.array(call.need("value"), call.dtype.numpy)),
    "full_like": lambda g, call: g.expand(scalar(g, call[1], call.dtype), call[0].shape),
    "full_with_tensor": lambda g, call: g.expand(scalar(g, call[0], call.dtype), call.values(1)),
    "gaussian": _gaussian,
    "numel": lambda g, call: g.dim(dims.product(call[0].shape)),
    "one_hot": _one_hot,
    "shape": _shape,
    "shape64": _shape,
    "uniform": _uniform,
}
