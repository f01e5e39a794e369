"""GEMM, GEMV and flash attention as the bodies of Triton functions."""

import math
from contextlib import nullcontext

from cinn_ray.backends.gpu.triton.printer import TilePrinter
from cinn_ray.backends.gpu.triton.scaled_steps import (
    BlockStep,
    DequantizingGemvStep,
    DequantizingStep,
    block_operands,
    legal_block_k,
)
from cinn_ray.backends.gpu.triton.steps import (
    MIN_TILE,
    ByteStep,
    GemvStep,
    Step,
    Tile,
    operand,
    spell_dot,
    unless_whole,
)
from cinn_ray.backends.target import Target
from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import Buffer, Expr, cast, var
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.lowering.contraction.description import Attention, Contraction, Operands, Row
from cinn_ray.lowering.contraction.gpu_finish import PartialSums
from cinn_ray.lowering.contraction.schedules import GpuContractionSchedule
from cinn_ray.lowering.contraction.softmax import Partials, as_operand, normalized, shift_for
from cinn_ray.lowering.gpu.schedule import power_of_two

_MAX_HEAD_TILE = 256
_LOG2_E = math.log2(math.e)


class TileKernel:
    """Writes the body of one launch. `blocks` is the first axis of its grid, and `split_k` the second."""

    def __init__(
        self, contraction: Contraction, schedule: GpuContractionSchedule, target: Target, out: TilePrinter
    ) -> None:
        self._contraction, self._schedule, self._target, self._out = contraction, schedule, target, out
        self._height = 1 if schedule.method == "gemv" else schedule.block_m
        self._width = _head_tile(contraction.n) if isinstance(contraction, Attention) else schedule.block_n
        self._m_blocks = index.ceildiv(contraction.m, self._height)
        self._n_blocks = index.ceildiv(contraction.n, self._width)
        self.blocks = index.mul(contraction.matrices, self._m_blocks, self._n_blocks)
        parts = schedule.split_k
        self.partials = (
            Partials(contraction, parts) if isinstance(contraction, Attention) else PartialSums(contraction, parts)
        )

    def write(self) -> None:
        """Write the whole body: find the block's tile of the output, and compute it."""
        contraction, out, parts = self._contraction, self._out, self._schedule.split_k
        self._part = out.program("part", 1, index.add(parts)) if parts > 1 else ZERO
        m_block, n_block = self._place(out.program("block", 0, self.blocks))
        self._top = out.let("top", index.mul(m_block, self._height), contraction.m)
        left = out.let("left", index.mul(n_block, self._width), contraction.n)
        self._rows = out.positions("rows", self._top, self._height, 0, unless_whole(contraction.m, self._height))
        self._row = Row(*out.divmod(self._rows, contraction.group))
        self._columns = out.positions("columns", left, self._width, 1, unless_whole(contraction.n, self._width))
        if isinstance(contraction, Attention):
            self._attention(contraction)
        else:
            self._gemm()

    def _place(self, block: Expr) -> tuple[Expr, Expr]:
        """Bind the batch's variables, and return the number of the block's tile along M and along N."""
        contraction, out, group = self._contraction, self._out, self._schedule.group_m
        m_blocks, n_blocks = out.let("downs", self._m_blocks), out.let("acrosses", self._n_blocks)
        tiles = index.mul(m_blocks, n_blocks)
        matrix = out.let("matrix", index.floordiv(block, tiles) if contraction.batch else ZERO, contraction.matrices)
        out.bind(contraction.in_batch(matrix), contraction.batch)
        tile = out.let("tile", index.sub(block, index.mul(matrix, tiles)), index.mul(self._m_blocks, self._n_blocks))
        if isinstance(contraction, Attention):  # Under a causal mask the last rows take longest, so they start first.
            m_block = out.let("down", index.floordiv(tile, n_blocks), self._m_blocks)
            return index.sub(index.sub(m_blocks, 1), m_block), index.sub(tile, index.mul(m_block, n_blocks))
        # Blocks go down a band of `group_m` tiles before they move across, so that they share B in the L2 cache.
        band = out.let("band", index.floordiv(tile, index.mul(n_blocks, group)), self._m_blocks)
        rows = out.let("band_rows", index.minimum(index.sub(m_blocks, index.mul(band, group)), group), index.add(group))
        rest = out.let("in_band", index.sub(tile, index.mul(band, group, n_blocks)), index.mul(group, self._n_blocks))
        n_block = out.let("across", index.floordiv(rest, rows), self._n_blocks)
        return index.add(index.mul(band, group), index.sub(rest, index.mul(n_block, rows))), n_block

    def _gemm(self) -> None:
        """Write the loop over this block's part of K, and then the epilogue or the store of its partial sums."""
        gemm, out, parts, step = self._contraction, self._out, self._schedule.split_k, self._step()
        share = index.mul(index.ceildiv(gemm.k, parts * step.tile.k), step.tile.k)
        start = out.let("start", index.mul(self._part, share))
        stop = out.let("stop", index.minimum(index.add(start, share), gemm.k)) if parts > 1 else gemm.k
        self._accumulate("sums", start, stop, share, step)
        sums = out.name(step.total("sums"))
        if isinstance(self.partials, PartialSums) and parts > 1:
            offset = self.partials.element(self._part, self._rows, self._columns)
            shape, mask = (self._height, self._width), out.mask(self._rows, self._columns)
            out.store(self.partials.buffers[0], offset, sums, shape, mask)
        else:
            self._epilogue(var(sums, gemm.operands.accumulator))

    def _step(self) -> Step:
        """Return the writer of the loop's body that suits the operands and the schedule's method."""
        gemm, method = self._contraction, self._schedule.method
        kind: type[Step]
        if method == "gemv":
            kind = DequantizingGemvStep if gemm.quantization else GemvStep
        elif gemm.quantization:
            kind = BlockStep if block_operands(gemm, self._target) else DequantizingStep
        else:
            kind = ByteStep if gemm.operands.dtype is DType.I8 else Step
        block_k = legal_block_k(gemm, self._target, method, self._schedule.block_k)
        return kind(gemm, Tile(self._row, self._columns, self._height, self._width, block_k), self._target, self._out)

    def _accumulate(self, name: str, start: Expr, stop: Expr, max_length: Expr, step: Step) -> None:
        """Run `step` over a range of K. If that may exceed its `max_k`, each chunk gets an accumulator of its own."""
        out, block_k, known_length = self._out, step.tile.k, index.as_int(max_length)
        if known_length is not None and known_length <= step.max_k:
            with step.accumulating(name), out.loop("term", start, stop, block_k) as first:
                step.add(first, name)
            return
        steps = max(step.max_k // block_k, 1)
        if known_length is not None:  # Chunks are even, so that none is too short to fill the pipeline.
            steps = math.ceil(known_length / block_k / math.ceil(known_length / block_k / steps))
        step.clear(name)
        with out.loop("stretch", start, stop, steps * block_k) as chunk:
            end = index.minimum(index.add(chunk, steps * block_k), stop)
            with step.accumulating(f"some_{name}"), out.loop("term", chunk, end, block_k) as first:
                step.add(first, f"some_{name}")
            out.line(f"{name} += some_{name}")

    def _attention(self, attention: Attention) -> None:
        """Write flash attention: a loop over blocks of keys, with an online softmax between its two dots."""
        out, height, size, head = self._out, self._height, self._schedule.block_n, _head_tile(attention.k)
        start, stop = self._own_keys(attention)
        has_whole_head = index.ceildiv(attention.k, head) is ONE

        def queries(first: Expr) -> str:
            ks = out.positions("terms_along", first, head, 1, unless_whole(attention.k, head))
            return operand(out, attention.a(self._row, ks), attention.operands.dtype, (height, head), ks)

        loaded_queries = queries(ZERO) if has_whole_head else ""
        out.line(f"peak = tl.full({(height, 1)}, float('-inf'), tl.float32)")
        out.line(f"total = tl.zeros({(height, 1)}, tl.float32)")
        out.line(f"sums = tl.zeros({(height, self._width)}, tl.float32)")
        with out.loop("key", start, stop, size) as key:
            key_columns, key_rows = (
                out.positions("keys_along", key, size, 1, stop),
                out.positions("keys_down", key, size, 0, stop),
            )
            out.line(f"products = tl.zeros({(height, size)}, tl.float32)")
            with nullcontext(ZERO) if has_whole_head else out.loop("term", ZERO, attention.k, head) as first:
                ks = out.positions("terms_down", first, head, 0, unless_whole(attention.k, head))
                keys = operand(out, attention.b(ks, key_columns), attention.operands.dtype, (head, size), ks)
                self._dot("products", loaded_queries or queries(first), keys, attention.operands)
            score = out.value(attention.score(_named("products"), self._row, key_columns))
            out.line(f"scores = tl.where({out.mask(key_columns)}, {score}, float('-inf'))")
            # These maxima drop a NaN, which still reaches the total through its own weight.
            out.line("new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])")
            shift = out.value(shift_for(_named("new_peak")))
            out.line(f"weights = tl.exp2((scores - {shift}) * {_LOG2_E})")
            out.line(f"rescale = tl.exp2((peak - {shift}) * {_LOG2_E})")
            out.line("total = total * rescale + tl.sum(weights, 1)[:, None]")
            out.line("sums = sums * rescale")
            out.line("peak = new_peak")
            weights = out.value(cast(as_operand(_named("weights"), attention), attention.weights.dtype))
            values = operand(
                out, attention.value(key_rows, self._columns), attention.weights.dtype, (size, self._width), key_rows
            )
            self._dot("sums", weights, values, attention.weights)
        if isinstance(self.partials, Partials) and self.partials.parts > 1:
            self._store_state(self.partials)
        else:
            self._epilogue(normalized(_named("sums"), _named("total"), attention))

    def _own_keys(self, attention: Attention) -> tuple[Expr, Expr]:
        """Return the start and the stop of this block's part of the keys that its rows can see."""
        out, size, parts = self._out, self._schedule.block_n, self._schedule.split_k
        last = index.sub(index.minimum(index.add(self._top, self._height), attention.m), 1)
        start, stop = attention.visible_keys(self._top, out.let("bottom", last, attention.m))
        start, stop = out.let("first_key", start, attention.keys), out.let("end_key", stop, attention.keys)
        if parts == 1:
            return start, stop
        share = out.let("share", index.mul(index.ceildiv(index.sub(stop, start), parts * size), size))
        start = out.let("start", index.add(start, index.mul(self._part, share)))
        return start, out.let("stop", index.minimum(index.add(start, share), stop))

    def _store_state(self, partials: Partials) -> None:
        """Store this part's peaks, totals and weighted sums, for the launch that merges the parts."""
        out, (peaks, totals, weighted) = self._out, partials.buffers
        rows: dict[Buffer, str] = {peaks: "peak", totals: "total"}
        for buffer, name in rows.items():  # Blocks with other columns of a wide head write the same values.
            out.store(buffer, partials.row(self._part, self._rows), name, (self._height, 1), out.mask(self._rows))
        offset = partials.element(self._part, self._rows, self._columns)
        out.store(weighted, offset, "sums", (self._height, self._width), out.mask(self._rows, self._columns))

    def _dot(self, into: str, a: str, b: str, operands: Operands) -> None:
        self._out.line(f"{into} = {spell_dot(a, b, into, operands, self._target)}")

    def _epilogue(self, total: Expr) -> None:
        """Apply the epilogue to the accumulator, and store the block's tile."""
        contraction, out = self._contraction, self._out
        offset, value = contraction.result(total, self._row, self._columns)
        shape, mask = (self._height, self._width), out.mask(self._rows, self._columns)
        out.store(contraction.output, offset, out.value(value), shape, mask)


def _named(name: str) -> Expr:
    """Return the variable for a float32 tile that the function has assigned."""
    return var(name, DType.F32)


def _head_tile(size: Expr) -> int:
    """Return a tile's size along a head: all of it, unless the head is very wide or known only at run time."""
    known = index.as_int(size)
    if known is None or known > _MAX_HEAD_TILE:
        return _MAX_HEAD_TILE // 4
    return max(power_of_two(known), MIN_TILE)
