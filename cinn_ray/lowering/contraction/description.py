"""A group with contractions as the expressions that every target builds its tiles from.

Each expression gives one element, in terms of the batch's variables. Views, casts and masks are already inlined, so a
lowering only decides who computes which elements, and in what order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.graph.node import Node, topological
from cinn_ray.graph.ops import VIEWS, ZeroRows
from cinn_ray.ir import index
from cinn_ray.ir.expr import Buffer, Expr, apply, cast, var
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.lowering.contraction.masks import KeyBounds, find_key_bounds
from cinn_ray.lowering.contraction.quantization import Matrix, Quantization
from cinn_ray.lowering.nests import argument_buffers
from cinn_ray.lowering.values import Inliner, extents_of, flat_offset, reshaped
from cinn_ray.symbolic import dims

_ROW, _HEAD, _COLUMN, _K, _KEY = map(var, ("at_row", "at_head", "at_column", "at_term", "at_key"))


class Row(NamedTuple):
    """A row of attention whose heads are folded, for a lowering that divides it in a way of its own."""

    query: Expr
    head: Expr


class Operands(NamedTuple):
    """The type that both operands of a dot hold their values in, and the one that it accumulates in.

    With int8 that is the type of b, and a is uint8.
    """

    dtype: DType
    accumulator: DType
    is_tf32: bool


@dataclass(frozen=True)
class Contraction:
    """A GEMM with its prologues and its epilogue. The operands a and b come in the accumulator's type."""

    arguments: tuple[Buffer, ...]  # The inputs, and then the output.
    batch: Mapping[Expr, Expr]  # The extent of each variable.
    m: Expr
    n: Expr  # The output's columns.
    k: Expr
    group: int  # The query heads that are folded into M, which is 1 in a GEMM.
    operands: Operands
    packed: Buffer | None  # The constant matrix in panels, if b or its codes are one.
    quantization: Quantization | None  # A `scaled_dot` has this. Its a and b come dequantized.
    has_window: bool  # It is a GEMM that reads through sliding windows, as a convolution does.
    _a: Expr
    _b: Expr
    _epilogue: Expr
    _offset: Expr

    @property
    def matrices(self) -> Expr:
        """The number of matrices in the batch."""
        return index.mul(*self.batch.values())

    @property
    def matrix(self) -> Expr:
        """The number of the matrix that the batch's variables point at."""
        return flat_offset(list(self.batch), list(self.batch.values()))

    @property
    def output(self) -> Buffer:
        return self.arguments[-1]

    def in_batch(self, matrix: Expr) -> dict[Expr, Expr]:
        """Return the values of the batch's variables at the matrix with this number."""
        return dict(zip(self.batch, reshaped((matrix,), [self.matrices], list(self.batch.values()), {}), strict=True))

    def a(self, row: Expr | Row, k: Expr) -> Expr:
        """Return an element of A, with its prologue applied."""
        return index.substitute(self._a, {**self._at(row), _K: k})

    def b(self, k: Expr, column: Expr) -> Expr:
        """Return an element of B, with its prologue applied. In attention, a column of B is a key."""
        return index.substitute(self._b, {_K: k, _COLUMN: column, _KEY: column})

    def result(self, total: Expr, row: Expr | Row, column: Expr) -> tuple[Expr, Expr]:
        """Apply the epilogue to the accumulator `total`, and return the output element's offset and value."""
        place = {**self._at(row), _COLUMN: column, _accumulated(total.dtype): total}
        return index.substitute(self._offset, place), cast(index.substitute(self._epilogue, place), self.output.dtype)

    def _at(self, row: Expr | Row) -> dict[Expr, Expr]:
        """Return the values of the placeholders for the query and the head of a row."""
        if isinstance(row, Row):
            return {_ROW: row.query, _HEAD: row.head}
        query = index.floordiv(row, self.group)
        return {_ROW: query, _HEAD: index.sub(row, index.mul(query, self.group))}


@dataclass(frozen=True)
class Attention(Contraction):
    """Attention, which is the epilogue of softmax(score(a @ b)) @ value.

    Heads of the queries that share their keys and values are folded into the rows: row r is head r % group of
    query r // group. A block of rows then reads each key once, and still spans few queries of a causal mask.
    """

    keys: Expr
    weights: Operands  # The types of the second dot, weights @ value.
    zero_rows: ZeroRows
    bounds: KeyBounds
    _score: Expr
    _value: Expr

    @property
    def is_square(self) -> bool:
        """Whether every call has as many queries as keys, so that none is a step of decoding."""
        return self.m is index.mul(self.keys, self.group)

    def score(self, dot_result: Expr, row: Expr | Row, key: Expr) -> Expr:
        """Apply the scaling, bias and mask to one element of a @ b."""
        return index.substitute(self._score, {**self._at(row), _KEY: key, _accumulated(dot_result.dtype): dot_result})

    def value(self, key: Expr, column: Expr) -> Expr:
        return index.substitute(self._value, {_KEY: key, _COLUMN: column})

    def visible_keys(self, first_row: Expr, last_row: Expr) -> tuple[Expr, Expr]:
        """Return a start and a stop, outside which the mask hides every key from all of these rows."""
        first, last = (index.floordiv(row, self.group) for row in (first_row, last_row))
        return self.bounds.visible(_ROW, first, last, self.keys)


def _accumulated(dtype: DType) -> Expr:
    """Return the placeholder for a dot's result in the expressions that follow it."""
    return var("accumulated", dtype)


@lru_cache(maxsize=16)
def describe_contraction(info: FusionInfo) -> Contraction:
    """Describe a group with one dot as a GEMM, and one with two as attention with the most heads folded."""
    first, *rest = info.body.contractions
    if not rest:
        return _Describer(info, 1).gemm()
    for group in _possible_groups(first):
        if found := _Describer(info, group).attention():
            return found
    raise AssertionError("a group of one head always fits")


def _possible_groups(scores: Node) -> list[int]:
    """List the numbers of heads that may share a key, largest first: those that a broadcast repeats the keys by."""
    batch = [size for size in scores.shape[:-2] if size != 1]
    if not batch:
        return [1]
    heads = batch[-1]
    sizes = {1, heads}
    for node in topological(scores.inputs[1:]):
        if node.op == "broadcast":
            sizes.update(node.shape)
    fitting = (size for size in sizes if dims.is_static(size) and size and dims.exact_quotient(heads, size))
    return sorted({1, *fitting}, reverse=True)


class _Describer:
    """Builds a group's description, on the assumption that `group` consecutive heads share their keys."""

    def __init__(self, info: FusionInfo, group: int) -> None:
        self._body, self._group = info.body, group
        inputs, outputs = argument_buffers(info.body)
        self._arguments = (*inputs, *outputs)
        self._stored = dict(zip(info.body.inputs, inputs, strict=True))
        *self._sizes, self._queries, _ = extents_of(info.body.contractions[0])
        names = [ZERO if size is ONE else var(f"at_batch{axis}") for axis, size in enumerate(self._sizes)]
        self._batch = {name: size for name, size in zip(names, self._sizes, strict=True) if name is not ZERO}
        self._position = names
        if group > 1:
            heads = list(self._batch)[-1]
            self._batch[heads] = index.floordiv(self._batch[heads], group)
            self._position[names.index(heads)] = index.add(index.mul(heads, group), _HEAD)

    def gemm(self) -> Contraction:
        (dot,) = self._body.contractions
        if dot.op != "scaled_dot":
            return self._contraction(dot, dot, self._operand(dot, 1, _K, _COLUMN))
        quantization = self._quantization(dot)
        gemm = self._contraction(dot, dot, quantization.dequantized_b(_K, _COLUMN))
        a = quantization.dequantized_a(_ROW, _K) if quantization.has_a_codes else gemm.a(Row(_ROW, ZERO), _K)
        return replace(gemm, quantization=quantization, _a=a)

    def _quantization(self, dot: Node) -> Quantization:
        def matrix(operand: Node) -> Matrix:
            element = cast(self._element(operand, *Matrix.PLACE), operand.dtype)
            return Matrix(cast(element, operand.dtype.compute), self._packed(operand))

        a, codes, scales, zero_points, *a_scales = dot.inputs
        k = a.shape[1]
        left = (matrix(a), matrix(a_scales[0])) if a_scales else ()
        return Quantization(
            8 * codes.shape[0] // k, k // scales.shape[0], *map(matrix, (codes, scales, zero_points)), *left
        )

    def attention(self) -> Attention | None:
        """Return the description, or None if the keys or the values differ between the heads of a group."""
        first, second = self._body.contractions
        keys, values = self._operand(first, 1, _K, _KEY), self._operand(second, 1, _KEY, _COLUMN)
        if _HEAD in keys.variables | values.variables:
            return None
        score = self._chain(first, second.inputs[0], _KEY)
        zero_rows, *fraction_bits = second.attrs
        return Attention(
            **vars(self._contraction(first, second, keys)),
            keys=extents_of(first)[-1],
            _score=score,
            _value=values,
            weights=Operands(second.inputs[1].dtype, second.dtype, bool(fraction_bits)),
            zero_rows=ZeroRows(zero_rows),
            bounds=find_key_bounds(score, _ROW, _KEY),
        )

    def _contraction(self, first: Node, last: Node, b: Expr) -> Contraction:
        """Describe what GEMM and attention share. `first` and `last` are the dots, which in a GEMM are one."""
        left, right, *_ = first.inputs
        is_typed = first.op != "scaled_dot" and (left.dtype is right.dtype or first.dtype.is_integer)
        end = self._body.outputs[0]
        while end.op == "reshape":
            (end,) = end.inputs
        return Contraction(
            arguments=self._arguments,
            batch=self._batch,
            m=index.mul(self._queries, self._group),
            n=extents_of(last)[-1],
            k=extents_of(left)[-1],
            operands=Operands(right.dtype if is_typed else first.dtype, first.dtype, bool(first.attrs)),
            group=self._group,
            _a=self._operand(first, 0, _ROW, _K),
            _b=b,
            packed=self._packed(right),
            quantization=None,
            has_window=first is last and any(node.op == "window" for node in self._body.nodes),
            _epilogue=self._chain(last, end.inputs[0] if end.op == "transpose" else end, _COLUMN),
            _offset=self._offset(end, extents_of(last)[-1]),
        )

    def _packed(self, operand: Node) -> Buffer | None:
        """Return the buffer of the constant matrix that the operand is a view of, or None if it is no such view."""
        while operand.op in VIEWS:
            (operand,) = operand.inputs
        return self._stored[operand] if operand.op == "input" and operand.attrs else None

    def _operand(self, dot: Node, number: int, row: Expr, column: Expr) -> Expr:
        """Return one element of the dot's operand with this number, in the accumulator's type.

        A half operand is rounded to its type even where the ops before it were computed in float32.
        """
        operand = dot.inputs[number]
        axes = tuple(range(dot.rank - operand.rank, dot.rank))
        stretched = Node("broadcast", (operand,), operand.dtype, (*dot.shape[:-2], *operand.shape[-2:]), axes)
        return cast(cast(self._element(stretched, row, column), operand.dtype), dot.dtype)

    def _element(self, node: Node, row: Expr, column: Expr) -> Expr:
        """Return the expression for one element of `node` in the current batch."""
        last = dict(zip((row, column), extents_of(node)[-2:], strict=True))
        position = (*self._position, *(ZERO if extent is ONE else name for name, extent in last.items()))
        return Inliner(self._stored, {**self._extents, **last}).value(node, position)

    @property
    def _extents(self) -> dict[Expr, Expr]:
        return {**self._batch, _HEAD: index.add(self._group)}

    def _chain(self, dot: Node, end: Node, column: Expr) -> Expr:
        """Return the expression of the ops from a dot to `end`, in terms of the dot's result.

        They keep the order of the elements, so each can take the dot's shape.
        """
        values = {dot: _accumulated(dot.dtype)}
        for node in topological([end]):
            if node is not dot and not values.keys().isdisjoint(node.inputs):
                operands = [
                    values.get(it) or self._element(Node("reshape", (it,), it.dtype, dot.shape), _ROW, column)
                    for it in node.inputs
                ]
                values[node] = _applied(node, operands)
        return values[end]

    def _offset(self, end: Node, width: Expr) -> Expr:
        """Return the offset of an element in the output, which may be a transposition that moves whole rows."""
        position, shape = (*self._position, _ROW), [*self._sizes, self._queries]
        if end.op == "transpose":
            source = extents_of(end.inputs[0])
            if width is not ONE:
                source = source[:-1]
            coordinates = reshaped(position, shape, source, {**self._extents, _ROW: self._queries})
            order = end.attrs[: len(source)]
            position, shape = tuple(coordinates[axis] for axis in order), [source[axis] for axis in order]
        return index.add(index.mul(flat_offset(position, shape), width), _COLUMN)


def _applied(node: Node, operands: Sequence[Expr]) -> Expr:
    """Apply one node of an epilogue to the expressions of its operands."""
    if node.op == "reshape":
        return operands[0]
    if node.op == "cast":
        return cast(cast(operands[0], node.dtype), node.dtype.compute)
    return apply(node.op, *operands)
