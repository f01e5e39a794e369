"""Building a graph op by op, with types and shapes inferred and checked on the way."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError
from cinn_ray.graph.node import Append, Check, Graph, Node, Partition
from cinn_ray.graph.opaque import Combine
from cinn_ray.graph.ops import GATHERS, MAX_CONCAT_INPUTS, OPAQUES, OPS
from cinn_ray.graph.rewrites import NodePool, constant_node, rename_dims
from cinn_ray.limits import MAX_AXES
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.symbolic.dims import Dim, Shape

Operand: TypeAlias = Node | float


def normalize_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front, or raise ModelError if it does not exist."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return distinct axes counted from the front, in order."""
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))


def _check_ranks(arrays: Iterable[Node], others: Iterable[Node]) -> None:
    """Raise if a tensor has too many axes. Those of size 1 count only for inputs and outputs, the `arrays`."""
    ranks = [(node.rank, node.name) for node in arrays]
    ranks += ((node.rank - node.shape.count(1), node.name) for node in others if node.rank > MAX_AXES)
    rank, name = max(ranks, default=(0, ""))
    if rank > MAX_AXES:
        raise ModelError(f"The tensor of {name} has {rank} axes, and the limit is {MAX_AXES}. Merge some of them.")


class GraphBuilder:
    """What front ends add ops to. Equal computations become one node, and `finish` gives the graph."""

    def __init__(self) -> None:
        self.constraints = Constraints()
        self.literals: dict[str, Array] = {}
        self.checks: list[Check] = []
        self.appends: dict[Node, Append] = {}
        self._inputs: dict[str, Node] = {}
        self._pool = NodePool()

    def finish(
        self, outputs: dict[str, Node], partitions: Sequence[Partition] = (), names: Sequence[str] = ()
    ) -> Graph:
        """Return the graph, with each dim in its simplest spelling. With partitions, `names` lists all outputs."""
        boundary = [
            node
            for partition in partitions
            for node in (*partition.inputs.values(), *partition.outputs.values())
            if node
        ]
        appends = {node: self.appends[node] for node in outputs.values() if node in self.appends}
        parts = [node for each in appends.values() for node in (each.past, each.rows)]
        flags = [check.failed for check in (*self.checks, *(each.check for each in appends.values())) if check]
        # Nodes made before two dims were unified still spell them apart.
        resolved = rename_dims([*outputs.values(), *boundary, *flags, *parts], self.constraints.resolve)

        def respell_check(check: Check) -> Check:
            return replace(check, failed=resolved[check.failed])

        def respell(partition: Partition) -> Partition:
            given = {name: node and resolved[node] for name, node in partition.inputs.items()}
            got = {name: node and resolved[node] for name, node in partition.outputs.items()}
            shapes = {name: node.shape for name, node in partition.outputs.items() if node}
            return replace(partition, inputs=given, outputs=got, stated_shapes=shapes)

        results = {name: resolved[node] for name, node in outputs.items()}
        _check_ranks({*self._inputs.values(), *results.values()}, resolved.values())
        checks = list(map(respell_check, dict.fromkeys(self.checks)))
        respelled = {
            resolved[node]: Append(resolved[it.past], resolved[it.rows], it.axis, it.check and respell_check(it.check))
            for node, it in appends.items()
        }
        partitions = list(map(respell, partitions))
        return Graph(
            self._inputs, results, self.literals, self.constraints, partitions, names, checks, appends=respelled
        )

    def check(self, failed: Node, message: str = "") -> None:
        """Make a call raise where this bool of rank 0 is true. Without a message, an index is out of bounds."""
        if failed.op != "const" or failed.value:
            self.checks.append(Check(self.cast(failed, DType.I64), self.constraints.origin, message))

    def shape(self, node: Node) -> Shape:
        """Return a node's shape, spelled by all that is known of the dims by now."""
        return self.constraints.resolve_shape(node.shape)

    @property
    def input_shapes(self) -> list[Shape]:
        return list(map(self.shape, self._inputs.values()))

    def input(self, name: str, dtype: DType, shape: Sequence[int | str]) -> Node:
        """Add an input of the model. A string in its shape declares a dim."""
        sizes = tuple(self.constraints.declare(dim) if isinstance(dim, str) else dim for dim in shape)
        self._inputs[name] = self._pool.add(Node("input", (), dtype, sizes, name=name))
        return self._inputs[name]

    def foreign(self, name: str, dtype: DType, shape: Sequence[Dim]) -> Node:
        """Add a tensor that a fallback partition gives."""
        return self._pool.add(Node("input", (), dtype, tuple(shape), name=name))

    def weight(self, name: str, dtype: DType, shape: Sequence[int]) -> Node:
        """Add a tensor whose values are read from the model's file at load."""
        return self._pool.add(Node("weight", (), dtype, tuple(shape), name=name))

    def literal(self, values: Array) -> Node:
        """Add a tensor whose values the plan itself carries."""
        if values.size == 1:
            return self._pool.add(constant_node(values, values.shape))
        name = str(len(self.literals))
        self.literals[name] = values
        return self._pool.add(Node("literal", (), DType(values.dtype.name), values.shape, name=name))

    def const(self, value: float, dtype: DType, shape: Sequence[Dim] = ()) -> Node:
        """Add a tensor that holds one number everywhere."""
        with np.errstate(over="ignore"):
            return self._pool.add(constant_node(np.array(value, dtype.numpy), self._checked_sizes(shape)))

    def dim(self, dim: Dim, dtype: DType = DType.I64) -> Node:
        """Add a scalar tensor that holds the value of a dim."""
        dim = self.constraints.resolve(dim)
        node = self.const(dim, DType.I64) if dims.is_static(dim) else self._add("dim", [], DType.I64, (), (), (dim,))
        return self.cast(node, dtype)

    def iota(self, size: Dim) -> Node:
        """Add the int64 vector 0, 1, 2 and so on."""
        return self._add("iota", [], DType.I64, self._checked_sizes([size]))

    def cast(self, node: Node, dtype: DType) -> Node:
        return self._add("cast", [node if dtype.is_float else self._rounded(node)], dtype, node.shape)

    def apply(self, op: str, *operands: Operand) -> Node:
        """Add an elementwise op with numpy's broadcasting. A Python number takes the type of the other operands."""
        values = operands[1:] if op == "select" else operands
        dtypes = list(dict.fromkeys(value.dtype for value in values if isinstance(value, Node)))
        if len(dtypes) != 1:
            raise ModelError(f"its operands must have one type, but have {' and '.join(dtypes)}")
        if not OPS[op].accepts(dtypes[0]):
            raise ModelError(f"it is not defined for {dtypes[0]}")
        nodes = [value if isinstance(value, Node) else self.const(value, dtypes[0]) for value in operands]
        if op == "select" and nodes[0].dtype is not DType.BOOL:
            raise ModelError(f"its condition must be bool, but is {nodes[0].dtype}")
        shape = self.broadcast_shapes(*(node.shape for node in nodes))
        nodes = list(map(self._rounded, nodes)) if OPS[op].gives_bool else nodes
        result = DType.BOOL if OPS[op].gives_bool else dtypes[0]
        return self._add(op, [self._broadcast_to(node, shape) for node in nodes], result, shape)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        """Return the shape that these broadcast to, and have the plan check that they do."""
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        sizes = [reduce(self.constraints.broadcast, column) for column in zip(*padded, strict=True)]
        return self.constraints.resolve_shape(tuple(sizes))

    def expand(self, node: Node, shape: Sequence[Dim]) -> Node:
        """Broadcast a node together with a shape, as ONNX's Expand does."""
        return self._broadcast_to(node, self.broadcast_shapes(node.shape, self._checked_sizes(shape)))

    def move(
        self, op: str, operands: Sequence[Node], attrs: Sequence[int] = (), sizes: Shape = (), shape: Shape = ()
    ) -> Node:
        """Add a movement op. Its row says what `attrs` and the dims in `sizes` hold, and whether it takes a `shape`."""
        return self._pool.add(self._movement_node(op, operands, attrs, sizes, shape))

    def reshape(self, node: Node, shape: Sequence[Dim]) -> Node:
        return self.move("reshape", [node], shape=self._checked_sizes(shape))

    def unsqueeze(self, node: Node, axes: Sequence[int]) -> Node:
        shape = list(node.shape)
        for axis in normalize_axes(axes, node.rank + len(axes)):
            shape.insert(axis, 1)
        return self.reshape(node, shape)

    def transpose(self, node: Node, perm: Sequence[int]) -> Node:
        return self.move("transpose", [node], perm)

    def slice(self, node: Node, axis: int, start: Dim, size: Dim, step: int = 1) -> Node:
        """Take `size` elements from `start` along an axis. The caller makes sure that they exist."""

        def along(value: Dim, others: Sequence[Dim]) -> Shape:
            return (*others[:axis], self.constraints.resolve(value), *others[axis + 1 :])

        starts, steps = along(start, [0] * node.rank), along(step, [1] * node.rank)
        return self.move("slice", [node], steps, starts, along(size, self.shape(node)))

    def concat(self, nodes: Sequence[Node], axis: int) -> Node:
        """Join tensors along an axis. Very many are joined in nested concats, and empty ones are left out."""
        axis = normalize_axis(axis, nodes[0].rank)
        if len(nodes) > MAX_CONCAT_INPUTS:
            width = MAX_CONCAT_INPUTS // 2
            return self.concat([self.concat(nodes[at : at + width], axis) for at in range(0, len(nodes), width)], axis)
        joined = self._movement_node("concat", nodes, [axis])
        filled = [node for node in nodes if node.shape[axis] != 0] or nodes[:1]
        return self._pool.add(replace(joined, inputs=tuple(filled)))

    def gather(self, data: Node, indices: Node, axis: int) -> Node:
        """Take elements along an axis. One constant index gives a slice, which the plan checks before a call runs."""
        axis = normalize_axis(axis, data.rank)
        gathered = self._movement_node("gather", [data, indices], [axis])
        if indices.op != "const" or dims.product(indices.shape) != 1:
            return self._pool.add(gathered)
        index, size = int(indices.value), self.constraints.resolve(data.shape[axis])
        self.constraints.require("at_most", -index if index < 0 else index + 1, size)
        return self.reshape(self.slice(data, axis, size + index if index < 0 else index, 1), gathered.shape)

    def gather_elements(self, data: Node, indices: Node, axis: int) -> Node:
        return self.move("gather_elements", [data, indices], [normalize_axis(axis, data.rank)])

    def gather_nd(self, data: Node, indices: Node, batch_dims: int) -> Node:
        return self.move("gather_nd", [data, indices], [batch_dims])

    def reduce(self, op: str, node: Node, axes: Sequence[int], keepdims: bool = False) -> Node:
        """Add a reduction. A sum or product of bools is an int64, and so is an argmax or argmin."""
        axes = normalize_axes(axes, node.rank)
        dtype = node.dtype
        if op.startswith("arg"):
            self.constraints.require("at_most", 1, node.shape[axes[0]])
            node, dtype = self._rounded(node), DType.I64
        elif dtype is DType.BOOL and op in ("sum", "prod"):
            node, dtype = self.cast(node, DType.I64), DType.I64
        shape = tuple(dim for axis, dim in enumerate(node.shape) if axis not in axes)
        result = self._add(op, [node], dtype, shape, axes)
        return self.unsqueeze(result, axes) if keepdims else result

    def dot(self, left: Node, right: Node) -> Node:
        """Add the matmul of tensors of rank 2 or more. The result has the accumulator's type.

        They are floats of one type, or uint8 by int8, whose sums are exact and wrap in int32.
        """
        assert left.dtype.is_float or (left.dtype, right.dtype) == (DType.U8, DType.I8)
        self.constraints.unify(left.shape[-1], right.shape[-2])
        batch = self.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        dtype = left.dtype.compute if left.dtype.is_float else DType.I32
        return self._add("dot", [left, right], dtype, (*batch, left.shape[-2], right.shape[-1]))

    def scaled_dot(self, a: Node, codes: Node, scales: Node, zero_points: Node, a_scales: Node | None = None) -> Node:
        """Add a @ ((codes - zero_points) * scales) in float32, for matrices with a static K of whole blocks.

        The codes are uint8: K rows of 8 bits, or K / 2 rows of two 4-bit codes, the earlier in the low bits. Scales and
        zero points have a row for each block. `a` is float, or int8 with a column of `a_scales` for each block.
        """
        (m, k), (rows, n), (blocks, _) = self.shape(a), codes.shape, scales.shape
        assert dims.is_static(k) and k in (rows, 2 * rows) and codes.dtype is DType.U8
        assert scales.shape == zero_points.shape == (blocks, n) and (a.dtype is DType.I8) == bool(a_scales)
        if 0 in (m, k, n):
            return self.const(0, DType.F32, (m, n))
        assert k % blocks == 0
        return self._add("scaled_dot", [a, codes, scales, zero_points, *filter(None, [a_scales])], DType.F32, (m, n))

    def argsort(self, rows: Node, k: Dim, descending: bool) -> Node:
        """Add the positions of the first k elements of each row of a matrix, in sorted order."""
        keys = self.cast(rows, DType.U8) if rows.dtype is DType.BOOL else self._rounded(rows)
        node = self._opaque("argsort", [keys], DType.I64, self._checked_sizes([rows.shape[0], k]), [int(descending)])
        return self.const(0, DType.I64, node.shape) if 0 in node.shape else node

    def scatter(self, data: Node, indices: Node, updates: Node, axis: int, combine: Combine) -> Node:
        """Add a copy of the data with each update put at its index along an axis."""
        if not data.rank == indices.rank == updates.rank:
            raise ModelError(f"its data, indices and updates have ranks {data.rank}, {indices.rank} and {updates.rank}")
        if not indices.dtype.is_integer:
            raise ModelError(f"its indices must be integers, but are {indices.dtype}")
        for own, theirs in zip(indices.shape, updates.shape, strict=True):
            self.constraints.unify(own, theirs)
        attrs = normalize_axis(axis, data.rank), int(combine)
        node = self._opaque("scatter", [data, indices, updates], data.dtype, data.shape, attrs)
        return data if 0 in self.shape(indices) else node

    def _opaque(self, op: str, operands: Sequence[Node], dtype: DType, shape: Shape, attrs: Sequence[int]) -> Node:
        """Add an opaque op, and have the plan check what its row requires."""
        node = self._add(op, operands, dtype, shape, attrs)
        for relation in OPAQUES[op].requirements(node):
            self.constraints.require(*relation)
        return node

    def _movement_node(
        self, op: str, operands: Sequence[Node], attrs: Sequence[int], sizes: Shape = (), shape: Shape = ()
    ) -> Node:
        """Make a node by its row's shape rule, and have the plan check what the row requires."""
        row = OPS[op].movement
        assert row, f"{op} is no movement op"
        sizes = tuple(map(dims.canonical, sizes))
        draft = Node(op, tuple(operands), operands[0].dtype, shape, tuple(attrs), sizes, self.constraints.origin)
        node = replace(draft, shape=tuple(map(dims.canonical, row.shape(draft, self.constraints))))
        if row.plan_checks_requirements:
            inherited = {size for operand in operands for size in operand.shape}
            self._checked_sizes([size for size in node.shape if size not in inherited])
            for relation in row.requirements(node):
                self.constraints.require(*relation)
        if op in GATHERS and not operands[1].dtype.is_integer:
            raise ModelError(f"its indices must be integers, but are {operands[1].dtype}")
        return node

    def _rounded(self, node: Node) -> Node:
        """Round a half value to its type, so that all comparisons see the same number.

        Otherwise it may reach one reader in float32 and another rounded.
        """
        if not node.dtype.is_half or not node.inputs or node.op == "cast":
            return node
        return self.cast(self.cast(node, DType.F32), node.dtype)

    def _broadcast_to(self, node: Node, shape: Shape) -> Node:
        if self.shape(node) == shape:
            return node
        return self.move("broadcast", [node], range(len(shape) - node.rank, len(shape)), shape=shape)

    def _checked_sizes(self, shape: Sequence[Dim]) -> Shape:
        """Return sizes in their simplest spelling, and have the plan check that none is negative."""
        for dim in shape:
            self.constraints.require("at_most", 0, dim)
        return self.constraints.resolve_shape(tuple(shape))

    def _add(
        self, op: str, inputs: Sequence[Node], dtype: DType, shape: Shape, attrs: Sequence[int] = (), sizes: Shape = ()
    ) -> Node:
        node = Node(op, tuple(inputs), dtype, shape, tuple(attrs), sizes)
        return self._pool.add(replace(node, name=self.constraints.origin))
