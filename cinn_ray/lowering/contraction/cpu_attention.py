"""Flash attention on a CPU.

A task packs the keys and values that its rows can see. It then takes a block of rows through them a block at a time,
so that no more than one block of scores exists.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, Expr, apply, cast, const, load
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Block, For, Let, Mma, Stage, Store, Tile
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.contraction.cpu_cache import find_cache, from_key
from cinn_ray.lowering.contraction.cpu_tiles import (
    MIN_ROWS,
    CpuTiles,
    Element,
    length,
    offset_in,
    only_if,
    round_up,
    unless,
    whole,
)
from cinn_ray.lowering.contraction.description import Attention
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from cinn_ray.lowering.contraction.softmax import Partials, normalized, shift_for, weight_of
from cinn_ray.lowering.cpu.loops import Range, in_blocks
from cinn_ray.lowering.nests import Nest, Result
from cinn_ray.lowering.values import reshaped

# A task needs this many rows for each matrix of the batch, counting up to four, to be worth packing keys for.
# With few matrices a higher limit would leave threads idle.
_ROWS_WORTH_PACKING = 24
_MAX_GEMV_ROWS = 4
_MAX_ROWS_IN_PLACE = 16  # Micro-kernels that read a cache in place take one query of up to so many heads.


def attention_stages(attention: Attention, schedule: CpuContractionSchedule, context: LoweringContext) -> list[Stage]:
    """Return the stage that attends, and the one that merges its parts if the keys are split."""
    lowering = _Lowering(attention, schedule, context)
    return [lowering.attend(), lowering.merge()] if schedule.split_k > 1 else [lowering.attend()]


class _Lowering:
    """Builds the stages of one attention. A unit of work is some rows of one matrix, with one part of its keys."""

    def __init__(self, attention: Attention, schedule: CpuContractionSchedule, context: LoweringContext) -> None:
        self._attention, self._schedule, self._context = attention, schedule, context
        self._tiles, self._partials = CpuTiles(attention, schedule, context), Partials(attention, schedule.split_k)
        self._dtype, self._unit = attention.operands.accumulator, context.fresh("unit")
        self._part = context.fresh("split")
        # One query reads the keys where they lie. With as many keys as queries, that is not worth its code.
        self._cache = find_cache(attention)
        if self._cache:
            max_rows = max(min(attention.group, _MAX_ROWS_IN_PLACE), _MAX_GEMV_ROWS)
        else:
            max_rows = min(attention.group, _MAX_GEMV_ROWS)
        self._is_gemv = FALSE if attention.is_square else index.less(attention.m, max_rows + 1)

    def attend(self) -> Stage:
        """Return the stage that packs each unit's keys and values, and takes its rows through them."""
        attention, schedule, tiles, precompute = self._attention, self._schedule, self._tiles, self._context.precompute
        wanted_blocks = precompute("wanted", index.floordiv(schedule.tasks, index.maximum(attention.matrices, 1)))
        min_rows = index.mul(index.minimum(index.maximum(attention.matrices, 1), 4), _ROWS_WORTH_PACKING)
        wanted_blocks = index.minimum(wanted_blocks, index.floordiv(attention.m, precompute("fewest", min_rows)))
        height, m_blocks = tiles.cut(attention.m, wanted_blocks, schedule.tile_m)
        sizes = [attention.matrices, m_blocks, index.add(schedule.split_k)]
        _, m_block, part = reshaped((self._unit,), [ZERO], sizes, {})
        name_rows, rows = tiles.chunk(m_block, height, attention.m)
        name_keys, keys = self._own_keys(rows)
        pack_keys, packed_keys = tiles.pack(attention.b, whole(attention.k), keys)
        pack_values, packed_values = tiles.pack(attention.value, keys, whole(attention.n))
        body = (
            Let(self._part, part),
            *name_rows,
            *name_keys,
            *unless(self._is_gemv, pack_keys + pack_values),
            *in_blocks(
                rows,
                schedule.block_m,
                lambda some: self._row_block(some, keys, packed_keys, packed_values),
                self._context,
            ),
        )
        work_per_score = index.add(attention.k, attention.n, 2 * tiles.panel)
        work = index.mul(index.maximum(height, MIN_ROWS), keys.max_length, work_per_score)
        return tiles.stage(self._unit, precompute("parts", index.mul(m_blocks, schedule.split_k)), work, body)

    def merge(self) -> Stage:
        """Return the stage that combines the parts of split keys, and applies the epilogue."""
        attention, unit = self._attention, self._context.fresh("unit")
        rows, columns = whole(attention.m), whole(attention.n)
        body = self._tiles.epilogue(self._partials.merged, rows, columns)
        return self._tiles.stage(unit, ONE, index.mul(attention.m, attention.n, self._schedule.split_k), body)

    def _own_keys(self, rows: Range) -> tuple[Block, Range]:
        """Return the keys of this unit's part that its rows can see, after the `Let`s that name their ends."""
        attention, parts = self._attention, self._schedule.split_k
        start, stop = attention.visible_keys(rows.start, index.sub(rows.stop, 1))
        if parts == 1:
            return self._tiles.span(start, stop, attention.keys)
        share = self._context.precompute("share", round_up(index.ceildiv(attention.keys, parts), self._tiles.panel))
        stop = index.minimum(stop, index.mul(index.add(self._part, 1), share))
        return self._tiles.span(index.minimum(index.maximum(start, index.mul(self._part, share)), stop), stop, share)

    def _row_block(self, rows: Range, own: Range, packed_keys: Tile, packed_values: Tile) -> Block:
        """Take a block of rows through its keys. With no key there is still one step, which clears its state."""
        attention, tiles, context = self._attention, self._tiles, self._context
        name_visible, visible = self._visible(rows, own)
        size, count = tiles.cut(own.max_length, index.ceildiv(own.max_length, self._schedule.block_n), tiles.panel)
        step = context.fresh("step")
        k_offset = ZERO if count is ONE else index.mul(step, size)
        start = index.add(visible.start, k_offset)
        name_keys, keys = tiles.span(start, index.minimum(index.add(start, size), visible.stop), size)
        scores = tiles.accumulators(rows.max_length, size)
        skipped = index.sub(start, own.start)  # So many of the packed keys lie before this step's.
        state = _State(rows, whole(attention.n), tiles.accumulators(rows.max_length, attention.n), context)

        def key_panels(k_range: Range) -> tuple[Block, Tile]:
            moved = replace(packed_keys, offset=index.mul(skipped, attention.k))
            return (), tiles.advance_k(moved, k_range.start)

        def rescaled(row: Expr, column: Expr) -> Expr:
            return apply("mul", state.sum(row, column), state.get("rescale", row))

        values = tiles.advance_k(packed_values, skipped)
        queries, workspace = tiles.a_operand(attention.a, rows), tiles.workspace(rows)
        # Only an instruction for narrow types needs the weights rounded. FMA takes them as they are.
        is_narrow = bool(self._schedule.instruction)
        weights = tiles.accumulators(rows.max_length, size, attention.weights.dtype) if is_narrow else scores
        softmax = partial(self._softmax, scores, weights, state, keys)
        pv_dot = Mma(state.sums, weights, values, length(rows), attention.n, length(keys), k_offset, workspace)
        qk_dot = tiles.multiply(scores, queries, key_panels, rows, keys, attention.k, workspace)
        body = (
            *name_keys,
            *only_if(self._is_gemv, self._score_in_place(scores, rows, keys)),
            *unless(self._is_gemv, qk_dot),
            *in_blocks(rows, self._schedule.softmax_rows, softmax, context),
            *only_if(index.less(0, k_offset), self._change_sums(state, rescaled)),
            *only_if(self._is_gemv, self._add_values(scores, state, keys, k_offset)),
            *unless(self._is_gemv, (pv_dot,)),
        )
        steps = ONE if count is ONE else index.maximum(index.ceildiv(length(visible), size), 1)
        empty = {"peak": const(-math.inf, self._dtype), "total": const(0, self._dtype)}
        return (
            *name_visible,
            *self._update(state, rows, lambda _: empty),
            For(step, ZERO, steps, body),
            *self._finish(state),
        )

    def _visible(self, rows: Range, own: Range) -> tuple[Block, Range]:
        """Narrow the unit's keys to those that these rows can see, starting at the edge of a panel."""
        if not self._attention.bounds:
            return (), own
        start, stop = self._attention.visible_keys(rows.start, index.sub(rows.stop, 1))
        stop, panel = index.maximum(index.minimum(stop, own.stop), own.start), self._tiles.panel
        hidden = index.maximum(index.sub(index.minimum(start, stop), own.start), 0) if start is not ZERO else ZERO
        return self._tiles.span(
            index.add(own.start, index.mul(index.floordiv(hidden, panel), panel)), stop, own.max_length
        )

    def _softmax(self, scores: Tile, weights: Tile, state: "_State", keys: Range, rows: Range) -> Block:
        """Turn a few rows of scores into weights while they stay in the L1 cache, and update their state.

        A GEMV finds its weights in place of the scores.
        """
        attention, row, key = self._attention, self._context.fresh("line"), self._context.fresh("j")
        masked = self._tiles.accumulators(rows.max_length, keys.max_length)
        in_scores, in_masked = offset_in(scores, state.rows, keys, row, key), offset_in(masked, rows, keys, row, key)
        score = attention.score(load(scores.buffer, in_scores), row, key)
        weight = weight_of(load(masked.buffer, in_masked), state.get("shift", row))
        stores_weights = tuple(
            Result((it.buffer,), offset_in(it, state.rows, keys, row, key), (cast(weight, it.buffer.dtype),))
            for it in ((weights,) if weights is scores or self._is_gemv is FALSE else (weights, scores))
        )
        # A sum of known length needs no wider total.
        one_block = replace(keys, max_length=const(self._schedule.block_n))

        def sweep(stores: tuple[Result, ...], term: Expr, combiner: str) -> Block:
            """Make the stores for each key, and in the same loop reduce `term` into each row's `block`."""
            reduced = Result((state.buffers["block"],), state.slot(row), (term,), combiner)
            return self._tiles.nest(Nest((row,), (key,), (*stores, reduced)), {row: rows, key: one_block}, key)

        def new_peak(row: Expr) -> dict[str, Expr]:
            old = state.get("peak", row)
            peak = apply("maximum", old, state.get("block", row))
            return {"rescale": weight_of(old, shift_for(peak)), "shift": shift_for(peak), "peak": peak}

        def new_total(row: Expr) -> dict[str, Expr]:
            earlier = apply("mul", state.get("total", row), state.get("rescale", row))
            return {"total": apply("add", earlier, state.get("block", row))}

        return (
            *sweep((Result((masked.buffer,), in_masked, (score,)),), score, "max"),
            *self._update(state, rows, new_peak),
            *sweep(stores_weights, weight, "sum"),
            *self._update(state, rows, new_total),
        )

    def _update(self, state: "_State", rows: Range, values: Callable[[Expr], dict[str, Expr]]) -> Block:
        """Set some fields of each row's state, in the order in which `values` gives them."""
        row = self._context.fresh("line")
        results = (Result((state.buffers[name],), state.slot(row), (it,)) for name, it in values(row).items())
        return self._tiles.nest(Nest((row,), (), tuple(results)), {row: rows}, row, is_unrolled=False)

    def _change_sums(self, state: "_State", value: Element) -> Block:
        """Overwrite each of the rows' weighted sums of values."""

        def place(row: Expr, column: Expr) -> tuple[Expr, Expr]:
            return state.place(row, column), value(row, column)

        return self._tiles.store(state.sums.buffer, place, state.rows, state.columns)

    def _score_in_place(self, scores: Tile, rows: Range, keys: Range) -> Block:
        """Compute the scores of a few rows without packing the keys."""
        attention, tiles, terms = self._attention, self._tiles, whole(self._attention.k)
        if not self._cache:
            return tiles.gemv(scores, attention.a, attention.b, rows, keys, terms)
        queries, cached = tiles.accumulators(rows.max_length, attention.k), from_key(self._cache.keys, keys.start)
        copy = tiles.store(
            queries.buffer, lambda row, k: (offset_in(queries, rows, terms, row, k), attention.a(row, k)), rows, terms
        )
        return *copy, Mma(scores, queries, cached, length(rows), length(keys), attention.k, ZERO, b_layout="columns")

    def _add_values(self, scores: Tile, state: "_State", keys: Range, k_offset: Expr) -> Block:
        """Add weights @ values to the sums as a GEMV. `k_offset` is the number of keys that they already hold."""
        if self._cache:
            values, sizes = from_key(self._cache.values, keys.start), (length(state.rows), self._attention.n)
            return (Mma(state.sums, scores, values, *sizes, length(keys), k_offset, b_layout="rows"),)
        block = self._tiles.accumulators(state.rows.max_length, state.columns.max_length)

        def weight(row: Expr, key: Expr) -> Expr:
            return load(scores.buffer, offset_in(scores, state.rows, keys, row, key))

        def added(row: Expr, column: Expr) -> Expr:
            new = load(block.buffer, state.place(row, column))
            return apply("select", index.less(0, k_offset), apply("add", state.sum(row, column), new), new)

        gemv = self._tiles.gemv(block, weight, self._attention.value, state.rows, state.columns, keys)
        return *gemv, *self._change_sums(state, added)

    def _finish(self, state: "_State") -> Block:
        """Normalize the rows and apply the epilogue, or with split keys, store their state for `merge`."""
        tiles, partials, rows = self._tiles, self._partials, state.rows

        def result(row: Expr, column: Expr) -> Expr:
            return normalized(state.sum(row, column), state.get("total", row), self._attention)

        def weighted(row: Expr, column: Expr) -> tuple[Expr, Expr]:
            return partials.element(self._part, row, column), state.sum(row, column)

        if partials.parts == 1:
            return tiles.epilogue(result, rows, state.columns)
        (peaks, totals, sums), row = partials.buffers, self._context.fresh("line")
        place = partials.row(self._part, row)
        stores = Store(peaks, place, state.get("peak", row)), Store(totals, place, state.get("total", row))
        return For(row, rows.start, rows.stop, stores), *tiles.store(sums, weighted, rows, state.columns)


class _State:
    """The online softmax of a block of rows: the weighted `sums` of values, and five numbers for each row.

    `peak` is the largest score so far, and `total` the sum of the weights. `shift` is what is taken from the current
    keys' scores, and `rescale` moves earlier sums to it. `block` holds the current keys' maximum, and then their sum.
    """

    def __init__(self, rows: Range, columns: Range, sums: Tile, context: LoweringContext) -> None:
        self.rows, self.columns, self.sums = rows, columns, sums
        names = "peak", "total", "block", "shift", "rescale"
        self.buffers = {name: context.local(sums.buffer.dtype, rows.max_length) for name in names}

    def slot(self, row: Expr) -> Expr:
        return index.sub(row, self.rows.start)

    def get(self, name: str, row: Expr) -> Expr:
        return load(self.buffers[name], self.slot(row))

    def place(self, row: Expr, column: Expr) -> Expr:
        """Return the offset of an element of `sums`."""
        return offset_in(self.sums, self.rows, self.columns, row, column)

    def sum(self, row: Expr, column: Expr) -> Expr:
        return load(self.sums.buffer, self.place(row, column))
