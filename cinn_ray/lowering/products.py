"""A group with one or two matrix products to a kernel.

A task multiplies a block into memory of its own, and takes that through the ops that follow while it is in cache.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cinn_ray.dtypes import PANEL
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.graph.node import Node
from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Buffer, Expr, Scope, apply, cast, load
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Block, For, If, Kernel, Let, LoopKind, Matrix, Multiply, Stage
from cinn_ray.lowering.loops import NestEmitter, Range, in_blocks
from cinn_ray.lowering.nests import Nest, Program, Result, argument_buffers
from cinn_ray.lowering.operands import left_block, length, local_matrix, pack_block, packed_block, round_up, runs_along
from cinn_ray.lowering.product_schedule import ProductSchedule
from cinn_ray.lowering.schedule import Schedule
from cinn_ray.lowering.spine import lower_spine
from cinn_ray.lowering.values import Inliner, extents_of, flat_offset, reshaped, to_index
from cinn_ray.lowering.workspace import Workspace

_GRAIN = 1 << 17  # Multiply-adds that are worth a task.
_FEWEST_ROWS = 8  # Fewer take as long, since loading the right operand sets the pace.
_ROWS_WORTH_PACKING = 24  # For each matrix, up to four. With few matrices, threads would otherwise be idle.

_Place = Callable[[Expr, Expr], tuple[Buffer, Expr]]  # Where the element at a row and a column lies.
_Operand = Callable[[Range], tuple[Block, Matrix]]  # For some terms: what must run first, and where it then lies.


def lower_products(info: FusionInfo, schedule: ProductSchedule, lanes: int) -> Kernel:
    lowering = _Lowering(info, schedule)
    stage = lowering.stage()
    return lowering.workspace.kernel(info, Program(lowering.arguments, (), {}), [stage], lanes)


class _Lowering:
    def __init__(self, info: FusionInfo, schedule: ProductSchedule) -> None:
        body, self._schedule, self.workspace = info.body, schedule, Workspace()
        inputs, (self._output,) = argument_buffers(body)
        self.arguments = (*inputs, self._output)
        self._stored = dict(zip(body.inputs, inputs, strict=True))
        self._products, (self._result,) = body.products, body.outputs
        *self._batch_sizes, self._height, _ = extents_of(self._products[0])
        self._batch = [self.workspace.fresh("batch") for _ in self._batch_sizes]
        self._matrices = index.mul(*self._batch_sizes)

    def stage(self) -> Stage:
        workspace, once = self.workspace, self.workspace.once
        unit, task = workspace.fresh("unit"), workspace.fresh("task")
        parts, work, body = (self._single if len(self._products) == 1 else self._double)(unit)
        units = once("units", index.mul(self._matrices, parts))
        digits = reshaped((index.floordiv(unit, parts),), [self._matrices], self._batch_sizes, {})
        body = (*map(Let, self._batch, digits), *body)
        share = once(
            "share", index.maximum(once("share", index.floordiv(_GRAIN, index.maximum(once("work", work), 1))), 1)
        )
        first = index.mul(task, share)
        loop = For(unit, first, index.minimum(index.add(first, share), units), body)
        count = index.ceildiv(units, share)
        kind = LoopKind.PARALLEL if self._schedule.threads and count is not ONE else LoopKind.SERIAL
        return Stage(For(task, ZERO, count, (loop,), kind), workspace.take_buffers())

    def _single(self, unit: Expr) -> tuple[Expr, Expr, Block]:
        """The blocks in each matrix, the work in each block, and the block with this number."""
        schedule, (product,), once = self._schedule, self._products, self.workspace.once
        width, depth = to_index(product.shape[-1]), _depth(product)
        height, downs = self._cut(self._height, index.ceildiv(self._height, schedule.block_rows), schedule.tile_rows)
        work = once("work", index.mul(index.maximum(height, _FEWEST_ROWS), index.maximum(depth, PANEL)))
        wanted = once("wanted", index.ceildiv(schedule.tasks, index.maximum(index.mul(self._matrices, downs), 1)))
        wanted = once("wanted", index.minimum(wanted, index.floordiv(index.mul(work, width), _GRAIN)))
        parts = index.maximum(wanted, index.ceildiv(width, schedule.block_columns))
        panels, acrosses = self._cut(index.ceildiv(width, PANEL), parts, schedule.tile_panels)
        down, across = reshaped((unit,), [ZERO], [self._matrices, downs, acrosses], {})[1:]
        panel = self.workspace.fresh("panel")
        name_rows, rows = self._span(index.mul(down, height), height, self._height)
        name_columns, columns = self._span(index.mul(panel, PANEL), index.mul(panels, PANEL), width)

        def right(terms: Range) -> tuple[Block, Matrix]:
            if product.attrs:
                source = product.inputs[1]
                while source not in self._stored:  # Past the reshapes that axes of size 1 leave.
                    (source,) = source.inputs
                return (), _from_term(packed_block(self._stored[source], depth, panel), terms.start)
            return self._pack(product, terms, columns)

        sums = local_matrix(rows.most, columns.most, self.workspace)
        is_thin = FALSE if product.attrs else TRUE if width is ONE else index.less(self._height, 2)
        thin = () if product.attrs else self._add_up(product, sums, partial(self._operand, product, 0), rows, columns)
        body = (
            Let(panel, index.mul(across, panels)),
            *name_rows,
            *name_columns,
            *_only_if(is_thin, thin),
            *_unless(is_thin, self._multiply(product, sums, self._left(product, rows), right, rows, columns)),
            *self._finish(product, sums, rows, columns),
        )
        return once("parts", index.mul(downs, acrosses)), index.mul(work, columns.most), body

    def _double(self, unit: Expr) -> tuple[Expr, Expr, Block]:
        """A task packs both right operands, and then takes its rows through everything a few at a time."""
        schedule, (first, second), workspace = self._schedule, self._products, self.workspace
        depth, middle, width = (Range(ZERO, it, it) for it in (_depth(first), _depth(second), extents_of(second)[-1]))
        wanted = workspace.once("wanted", index.floordiv(schedule.tasks, index.maximum(self._matrices, 1)))
        fewest = index.mul(index.minimum(index.maximum(self._matrices, 1), 4), _ROWS_WORTH_PACKING)
        wanted = index.minimum(wanted, index.floordiv(self._height, workspace.once("fewest", fewest)))
        height, downs = self._cut(self._height, wanted, schedule.tile_rows)
        down = reshaped((unit,), [ZERO], [self._matrices, downs], {})[1]
        name_rows, own = self._span(index.mul(down, height), height, self._height)
        (pack_keys, keys), (pack_values, values) = self._pack(first, depth, middle), self._pack(second, middle, width)
        # With as many keys as queries, one row is too little work to be worth its code.
        is_thin = FALSE if self._height is middle.stop else index.less(self._height, 2)

        def block(rows: Range) -> Block:
            scores, sums = (local_matrix(rows.most, each.most, workspace) for each in (middle, width))
            place = _in_block(scores, rows, middle)

            def some_rows(few: Range) -> Block:
                return self._spine(first, second.inputs[0], place, place, few, middle)

            def weights(terms: Range) -> tuple[Block, Matrix]:
                return (), replace(scores, offset=terms.start)

            return (
                *_only_if(is_thin, self._add_up(first, scores, partial(self._operand, first, 0), rows, middle)),
                *_unless(is_thin, self._multiply(first, scores, self._left(first, rows), _whole(keys), rows, middle)),
                *in_blocks(rows, schedule.rows, some_rows, workspace),
                *_only_if(is_thin, self._add_up(second, sums, lambda *at: load(*place(*at)), rows, width)),
                *_unless(is_thin, self._multiply(second, sums, weights, _whole(values), rows, width)),
                *self._finish(second, sums, rows, width),
            )

        body = (
            *name_rows,
            *_unless(is_thin, pack_keys + pack_values),
            *in_blocks(own, schedule.block_rows, block, workspace),
        )
        each_score = index.add(depth.stop, width.stop, 2 * PANEL)
        return downs, index.mul(index.maximum(height, _FEWEST_ROWS), middle.stop, each_score), body

    def _cut(self, extent: Expr, parts: Expr, multiple: int) -> tuple[Expr, Expr]:
        """The size and the number of about so many even parts."""
        even = index.ceildiv(index.maximum(extent, 1), index.maximum(self.workspace.once("parts", parts), 1))
        size = self.workspace.once("size", round_up(even, multiple))
        return size, self.workspace.once("count", index.ceildiv(extent, size))

    def _span(self, start: Expr, size: Expr, extent: Expr) -> tuple[Block, Range]:
        first, stop = self.workspace.fresh("first"), self.workspace.fresh("stop")
        names = Let(first, start), Let(stop, index.minimum(index.add(first, size), extent))
        return names, Range(first, stop, size)

    def _multiply(
        self, product: Node, sums: Matrix, left: _Operand, right: _Operand, rows: Range, columns: Range
    ) -> Block:
        """With no terms there is still one step, which clears the sums."""
        depth, step = _depth(product), self.workspace.fresh("step")
        size, count = self._cut(depth, index.ceildiv(depth, self._schedule.depth), PANEL)
        start = ZERO if count is ONE else index.mul(step, size)
        is_even = index.mul(size, count) is depth
        stop = index.add(start, size) if is_even else index.minimum(index.add(start, size), depth)
        terms = Range(start, stop, size)
        (copy_left, lefts), (copy_right, rights) = left(terms), right(terms)
        multiply = Multiply(sums, lefts, rights, length(rows), length(columns), length(terms), start)
        return (For(step, ZERO, index.maximum(count, 1), (*copy_left, *copy_right, multiply)),)

    def _add_up(
        self, product: Node, sums: Matrix, left: Callable[[Expr, Expr], Expr], rows: Range, columns: Range
    ) -> Block:
        """As an ordinary reduction. With one row or column each element is used once, so packing it would not pay."""
        row, column, term = map(self.workspace.fresh, ("line", "j", "k"))
        factors, depth = (left(row, term), self._operand(product, 1, term, column)), _depth(product)
        matrix, across = (factors[0], row) if product.shape[-1] == 1 else (factors[1], column)
        buffer, offset = _in_block(sums, rows, columns)(row, column)
        nest = Nest((row, column), (term,), (Result((buffer,), offset, (apply("mul", *factors),), "sum"),))
        ranges = {row: rows, column: columns, term: Range(ZERO, depth, depth)}
        vector = term if runs_along(matrix, term) else across
        return NestEmitter(nest, ranges, vector, Schedule(unroll=self._schedule.unroll), self.workspace).emit()

    def _left(self, product: Node, rows: Range) -> _Operand:
        row, term = self.workspace.fresh("line"), self.workspace.fresh("k")
        value = self._operand(product, 0, row, term)
        return lambda terms: left_block(value, row, term, rows, terms, self._schedule.copy_left, self.workspace)

    def _pack(self, product: Node, terms: Range, columns: Range) -> tuple[Block, Matrix]:
        term, column = self.workspace.fresh("k"), self.workspace.fresh("j")
        value = self._operand(product, 1, term, column)
        return pack_block(value, term, column, terms, columns, self.workspace)

    def _operand(self, product: Node, side: int, row: Expr, column: Expr) -> Expr:
        return self._element(_stretched(product, side), row, column)

    def _element(self, node: Node, *last: Expr) -> Expr:
        """Of a tensor with the products' batch."""
        extents = dict(zip((*self._batch, *last), extents_of(node), strict=True))
        position = tuple(ZERO if extent is ONE else variable for variable, extent in extents.items())
        return Inliner(self._stored, extents).value(node, position)

    def _finish(self, product: Node, sums: Matrix, rows: Range, columns: Range) -> Block:
        """The output may be a transposition that moves whole rows."""
        end, width = self._result, extents_of(product)[-1]
        while end.op == "reshape":
            (end,) = end.inputs
        sizes = [*self._batch_sizes, self._height]

        def place(row: Expr, column: Expr) -> tuple[Buffer, Expr]:
            position, shape = (*self._batch, row), sizes
            if end.op == "transpose":
                source = extents_of(end.inputs[0])[: None if width is ONE else -1]
                digits = reshaped(position, sizes, source, dict(zip(position, sizes, strict=True)))
                order = end.attrs[: len(source)]
                position, shape = tuple(digits[axis] for axis in order), [source[axis] for axis in order]
            return self._output, index.add(index.mul(flat_offset(position, shape), width), column)

        last = end.inputs[0] if end.op == "transpose" else end
        return self._spine(product, last, _in_block(sums, rows, columns), place, rows, columns)

    def _spine(self, product: Node, end: Node, source: _Place, target: _Place, rows: Range, columns: Range) -> Block:
        spine = lower_spine(product, end, self._schedule.keep)
        row, column, (given, *sides, made) = spine.row, spine.column, spine.program.arguments
        places = {given: source(row, column), made: target(row, column)}
        for nest in spine.program.nests:
            for buffer in (each for each in nest.stored if each.scope is Scope.GLOBAL):
                is_wide = any(buffer in it.buffers and column in it.offset.variables for it in nest.results)
                stride = self.workspace.once("stride", round_up(columns.most, PANEL)) if is_wide else ONE
                local = Matrix(self.workspace.local(buffer.dtype, index.mul(rows.most, stride)), ZERO, stride)
                places[buffer] = _in_block(local, rows, columns)(row, column if is_wide else columns.start)
        values = {buffer: load(*place) for buffer, place in places.items()}
        for buffer, (node, is_wide) in zip(sides, spine.sides, strict=True):
            aligned = Node("reshape", (node,), node.dtype, product.shape if is_wide else product.shape[:-1])
            values[buffer] = cast(self._element(aligned, *(row, column)[: 1 + is_wide]), node.dtype.storage)

        def moved(result: Result) -> Result:
            buffer, offset = places[result.buffers[0]]
            return Result((buffer,), offset, tuple(map(read, result.values)), result.combiner)

        def read(value: Expr) -> Expr:
            return index.rewrite(
                value, lambda it: values[it.attr] if it.op == "load" else None, lambda it: bool(it.buffers)
            )

        block: Block = ()
        for nest in spine.program.nests:
            ranges = {loop: span for loop, span in ((row, rows), (column, columns)) if loop in nest.loops}
            placed, vector = replace(nest, results=tuple(map(moved, nest.results))), [*ranges][-1]
            schedule = Schedule(
                unroll=self._schedule.unroll if vector is column else 1, reciprocals=self._schedule.reciprocals
            )
            block += NestEmitter(placed, ranges, vector, schedule, self.workspace).emit()
        return block


def _only_if(condition: Expr, block: Block) -> Block:
    return block if condition is TRUE else () if condition is FALSE else (If(condition, block),)


def _unless(condition: Expr, block: Block) -> Block:
    return _only_if(apply("not", condition), block)


def _depth(product: Node) -> Expr:
    return to_index(product.inputs[0].shape[-1])


def _stretched(product: Node, side: int) -> Node:
    """An operand with the product's whole batch."""
    operand = product.inputs[side]
    axes = tuple(range(product.rank - operand.rank, product.rank))
    return Node("broadcast", (operand,), operand.dtype, (*product.shape[:-2], *operand.shape[-2:]), axes)


def _from_term(panels: Matrix, term: Expr) -> Matrix:
    return replace(panels, offset=index.add(panels.offset, index.mul(term, PANEL)))


def _whole(panels: Matrix) -> _Operand:
    return lambda terms: ((), _from_term(panels, terms.start))


def _in_block(matrix: Matrix, rows: Range, columns: Range) -> _Place:
    def place(row: Expr, column: Expr) -> tuple[Buffer, Expr]:
        above = index.mul(index.sub(row, rows.start), matrix.stride)
        return matrix.buffer, index.add(above, index.sub(column, columns.start))

    return place
