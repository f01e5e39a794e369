"""Blocks of operands as a CPU's micro-kernels take them: in place where they lie right, and else copied."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from cinn_ray.dtypes import CACHE_LINE, DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Buffer, Expr, apply, const
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Block, For, If, Let, LoopKind, Mma, Stage, Store, Tile
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.contraction.cpu_gather import in_runs
from cinn_ray.lowering.contraction.cpu_methods import Method, method_of, packing_of, workspace_bytes
from cinn_ray.lowering.contraction.description import Contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from cinn_ray.lowering.cpu.loops import NestEmitter, Range
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.lowering.layout import runs_along
from cinn_ray.lowering.nests import Nest, Result

GRAIN = 1 << 17  # Multiply-adds that are worth a task.
MIN_ROWS = 8  # Fewer rows take as long, since loading B sets the pace.

Element: TypeAlias = Callable[[Expr, Expr], Expr]  # The value at a row and a column.
# For a range of K, it gives the statements that prepare that block of an operand, and where the block then lies.
Operand: TypeAlias = Callable[[Range], tuple[Block, Tile]]


def length(span: Range) -> Expr:
    return index.sub(span.stop, span.start)


def whole(extent: Expr) -> Range:
    return Range(ZERO, extent, extent)


def round_up(size: Expr, multiple: int) -> Expr:
    return index.mul(index.ceildiv(size, multiple), multiple)


def only_if(condition: Expr, block: Block) -> Block:
    """Put the block under a test, or keep or drop it whole if the condition is constant."""
    if condition is FALSE:
        return ()
    return block if condition is TRUE else (If(condition, block),)


def unless(condition: Expr, block: Block) -> Block:
    return only_if(apply("not", condition), block)


def offset_in(tile: Tile, rows: Range, columns: Range, row: Expr, column: Expr) -> Expr:
    """Return the offset of an element in a row-major tile that holds these rows and columns."""
    return index.add(index.mul(index.sub(row, rows.start), tile.stride), index.sub(column, columns.start))


class CpuTiles:
    """Emits the statements that GEMM and attention are both made of."""

    def __init__(self, contraction: Contraction, schedule: CpuContractionSchedule, context: LoweringContext) -> None:
        self._contraction, self._schedule, self._context = contraction, schedule, context
        self._dtype = contraction.operands.accumulator
        self.panel, self.method = packing_of(self._dtype).panel, method_of(contraction, schedule)

    def stage(self, unit: Expr, parts: Expr, work: Expr, body: Block) -> Stage:
        """Run the body for each unit. Each matrix has `parts` units, and a task takes enough of them to be worth it."""
        context, precompute, contraction = self._context, self._context.precompute, self._contraction
        units, task = precompute("units", index.mul(contraction.matrices, parts)), context.fresh("task")
        batch = contraction.in_batch(index.floordiv(unit, parts))
        share = precompute("share", index.floordiv(GRAIN, index.maximum(precompute("work", work), 1)))
        share = precompute("share", index.maximum(share, 1))
        first = index.mul(task, share)
        loop = For(
            unit, first, index.minimum(index.add(first, share), units), (*map(Let, batch, batch.values()), *body)
        )
        count = index.ceildiv(units, share)
        kind = LoopKind.PARALLEL if self._schedule.threads and count is not ONE else LoopKind.SERIAL
        return Stage(For(task, ZERO, count, (loop,), kind), context.take_buffers())

    def cut(self, extent: Expr, parts: Expr, multiple: int) -> tuple[Expr, Expr]:
        """Cut an extent into about `parts` even chunks, each a multiple of `multiple`. Return their size and number."""
        even = index.ceildiv(index.maximum(extent, 1), index.maximum(self._context.precompute("parts", parts), 1))
        size = self._context.precompute("size", round_up(even, multiple))
        return size, self._context.precompute("count", index.ceildiv(extent, size))

    def span(self, start: Expr, stop: Expr, max_length: Expr) -> tuple[Block, Range]:
        """Return a range whose ends are computed once, after the `Let`s that compute them."""
        ends = {it: self._context.fresh("end") for it in (start, stop) if it.args}
        return tuple(map(Let, ends.values(), ends)), Range(ends.get(start, start), ends.get(stop, stop), max_length)

    def chunk(self, number: Expr, size: Expr, extent: Expr) -> tuple[Block, Range]:
        """Return the range of one chunk of an extent, after the `Let`s that compute its ends."""
        first, stop = self._context.fresh("first"), self._context.fresh("stop")
        names = Let(first, index.mul(number, size)), Let(stop, index.minimum(index.add(first, size), extent))
        return names, Range(first, stop, size)

    def accumulators(self, rows: Expr, columns: Expr, dtype: DType | None = None) -> Tile:
        """Allocate a thread's own row-major tile, by default in the accumulator's type.

        Rows are an odd number of cache lines apart, so that they spread over all sets of a cache.
        """
        dtype = dtype or self._dtype
        line = CACHE_LINE // dtype.size
        padded = index.add(round_up(index.sub(columns, line), 2 * line), line)
        stride = self._context.precompute("stride", padded)
        return Tile(self._context.local(dtype, index.mul(rows, stride)), ZERO, stride)

    def workspace(self, rows: Range) -> tuple[Tile, ...]:
        """Allocate the memory that the micro-kernels need to multiply so many rows, if they need any."""
        if self.method is Method.FLOATS:
            return ()
        size = workspace_bytes(self.method, self._contraction, rows.max_length)
        return (Tile(self._context.local(DType.U8, size), ZERO, ZERO),)

    def multiply(
        self, into: Tile, a: Operand, b: Operand, rows: Range, columns: Range, k_extent: Expr, extras: tuple[Tile, ...]
    ) -> Block:
        """Compute into = a @ b in the micro-kernels, a block of K at a time.

        With K = 0 there is still one step, which clears the accumulators.
        """
        step = self._context.fresh("step")
        if self.method is Method.BLOCKS:
            size, count = k_extent, ONE
        else:
            # AMX reads narrow rows in place only in whole cache lines.
            multiple = CACHE_LINE if self.method is Method.WORDS else self.panel
            size, count = self.cut(k_extent, index.ceildiv(k_extent, self._schedule.block_k), multiple)
        start = ZERO if count is ONE else index.mul(step, size)
        is_even = index.mul(size, count) is k_extent
        k_range = Range(
            start, index.add(start, size) if is_even else index.minimum(index.add(start, size), k_extent), size
        )
        (copy_a, a_tile), (copy_b, b_tile) = a(k_range), b(k_range)
        mma = Mma(into, a_tile, b_tile, length(rows), length(columns), length(k_range), start, extras)
        return (For(step, ZERO, index.maximum(count, 1), (*copy_a, *copy_b, mma)),)

    def gemv(
        self, into: Tile, a: Element, b: Element, rows: Range, columns: Range, k_range: Range, is_column: bool = False
    ) -> Block:
        """Compute into = a @ b as an ordinary reduction. `is_column` says that B is the vector, and not A.

        With one row or column each element is used once, so packing it would not pay.
        """
        row, column, k = map(self._context.fresh, ("line", "j", "k"))
        factors = a(row, k), b(k, column)
        matrix, across = (factors[0], row) if is_column else (factors[1], column)
        total = Result((into.buffer,), offset_in(into, rows, columns, row, column), (apply("mul", *factors),), "sum")
        ranges = {row: rows, column: columns, k: k_range}
        return self.nest(Nest((row, column), (k,), (total,)), ranges, k if runs_along(matrix, k) else across)

    def nest(self, nest: Nest, ranges: dict[Expr, Range], vector: Expr, is_unrolled: bool = True) -> Block:
        """Emit a loop nest over the given ranges, vectorized along `vector`."""
        schedule = Schedule(unroll=self._schedule.unroll if is_unrolled else 1, reciprocals=True)
        return NestEmitter(nest, ranges, vector, schedule, self._context).emit()

    def store(
        self, buffer: Buffer, place: Callable[[Expr, Expr], tuple[Expr, Expr]], rows: Range, span: Range
    ) -> Block:
        """Write a block, given the offset and the value of each element."""
        row, column = self._context.fresh("line"), self._context.fresh("j")
        offset, value = place(row, column)
        return self.nest(
            Nest((row, column), (), (Result((buffer,), offset, (value,)),)), {row: rows, column: span}, column
        )

    def epilogue(self, accumulated: Element, rows: Range, columns: Range) -> Block:
        """Take a block of accumulators through the epilogue, and store it to the output."""
        contraction = self._contraction
        return self.store(
            contraction.output, lambda *position: contraction.result(accumulated(*position), *position), rows, columns
        )

    def a_operand(self, element: Element, rows: Range) -> Operand:
        """Return some rows of A as an operand: in place if they lie contiguous along K, and else as a copy."""
        row, k = self._context.fresh("line"), self._context.fresh("k")
        value = element(row, k)
        if self.method is Method.WORDS and value.op == "cast" and value.args[0].dtype.size < self._dtype.size:
            (value,) = value.args

        def block(k_range: Range) -> tuple[Block, Tile]:
            if not self._schedule.copy_a and value.op == "load" and value.args[1] is TRUE:
                offset = value.args[0]
                stride = index.stride(offset, row)
                if stride is not None and index.stride(offset, k) is ONE:
                    return (), Tile(value.attr, index.substitute(offset, {row: rows.start, k: k_range.start}), stride)
            copy = self.accumulators(rows.max_length, k_range.max_length, value.dtype)
            store = Store(copy.buffer, offset_in(copy, rows, k_range, row, k), value)
            along = in_runs(store, k, k_range, LoopKind.VECTOR, self._context)
            return (For(row, rows.start, rows.stop, (along,)),), copy

        return block

    def pack(self, element: Element, k_range: Range, columns: Range) -> tuple[Block, Tile]:
        """Return the statements that copy a block of B into panels, and those panels."""
        k, column, panel, lane = map(self._context.fresh, ("k", "j", "panel", "lane"))
        value, width, tile = element(k, column), self.panel, self._panels(k_range, columns)
        count = index.floordiv(length(columns), width)
        rest = index.sub(length(columns), index.mul(count, width))

        def copy(number: Expr, lanes: Expr, source: Expr, kind: LoopKind = LoopKind.VECTOR) -> For:
            offset = index.add(index.mul(number, tile.stride), index.mul(index.sub(k, k_range.start), width), lane)
            moved = index.substitute(source, {column: index.add(columns.start, index.mul(number, width), lane)})
            return For(lane, ZERO, lanes, (Store(tile.buffer, offset, moved),), kind)

        def over_k(inner: For) -> For:
            return For(k, k_range.start, k_range.stop, (inner,))

        full = copy(panel, const(width), value)
        is_transposed = runs_along(value, k)
        if is_transposed:
            block: Block = (For(panel, ZERO, count, (over_k(full),)),)
        else:
            block = (over_k(For(panel, ZERO, count, (full,))),)
        if rest is not ZERO:
            # The lanes past the end are multiplied too, and whatever lay there could be slow denormals.
            clear = over_k(copy(count, const(width), const(0, self._dtype)))
            # A ragged transposition in registers would take as long to compile as all the rest.
            last = copy(count, rest, value, LoopKind.SERIAL if is_transposed else LoopKind.VECTOR)
            block += (If(index.less(0, rest), (clear, over_k(last))),)
        return block, tile

    def prepacked(self, packed: Buffer, first_panel: Expr, k: Expr = ZERO) -> Tile:
        """Return the panels of a constant matrix from one of them on, starting `k` rows down."""
        stride = index.floordiv(packed.size, index.ceildiv(self._contraction.n, self.panel))
        return self.advance_k(Tile(packed, index.mul(first_panel, stride), stride), k)

    def advance_k(self, panels: Tile, k: Expr) -> Tile:
        """Return the same panels, starting `k` further along K."""
        return replace(panels, offset=index.add(panels.offset, index.mul(k, self.panel)))

    def _panels(self, k_range: Range, columns: Range) -> Tile:
        """Allocate a thread's own panels for a block of B."""
        stride = index.mul(k_range.max_length, self.panel)
        size = index.mul(index.ceildiv(columns.max_length, self.panel), stride)
        return Tile(self._context.local(self._dtype, size), ZERO, stride)
