"""A reduction over a small sliding window, such as a depthwise convolution or a pool, kept in registers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Expr, Scope, apply, cast
from cinn_ray.ir.index import ZERO
from cinn_ray.ir.stmt import Accumulate, Block, For, LoopKind, Reduce, Store, all_expressions, map_block
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.cpu.loops import Range
from cinn_ray.lowering.nests import LoopProgram, Nest, Result

_MAX_UNROLLED_TAPS = 32
_MAX_TAPS = 1024  # A longer float sum would need a wider total.


@dataclass(frozen=True)
class WindowNest:
    """The reduction, and all that is stored at each of its points once it is known."""

    nest: Nest
    epilogue: tuple[Result, ...]  # These load the reduction's result, which is in fact at hand.
    rest: tuple[Nest, ...]  # These of the group's nests run afterwards.

    @property
    def whole(self) -> Nest:
        """A nest with the accesses of both, by which loops are ranked."""
        (result,) = self.nest.results
        results = tuple(replace(it, values=(self.forwarded(it, result.values[0]),)) for it in self.epilogue)
        return replace(self.nest, results=results or (result,))

    def forwarded(self, stored: Result, total: Expr) -> Expr:
        """Return a value of the epilogue, with `total` in place of its loads of the reduction's result."""

        def forward(expr: Expr) -> Expr | None:
            return cast(total, expr.dtype) if expr.op == "load" and expr.attr in self.nest.stored else None

        return index.rewrite(stored.values[0], forward, lambda part: bool(part.buffers))


def find_window_nest(info: FusionInfo, program: LoopProgram) -> WindowNest | None:
    """Return the group's first nest with its epilogue, if that is one reduction over a small window."""
    if not program.nests or all(node.op != "window" for node in info.body.nodes):
        return None
    nest, *rest = program.nests
    sizes = [index.as_int(program.extents[loop]) or _MAX_TAPS + 1 for loop in nest.reduced]
    if not (sizes and nest.spatial) or sizes[-1] > _MAX_UNROLLED_TAPS or index.mul(*sizes).attr > _MAX_TAPS:
        return None
    if len(nest.results) > 1 or len(nest.stored) > 1:
        return None
    (result,), (home,) = nest.results, nest.stored
    is_epilogue = (
        bool(rest)
        and not rest[0].reduces
        and set(rest[0].loops) == set(nest.spatial)
        and all(expr.args[0] is result.offset for expr in rest[0].loads if expr.attr == home)
    )
    return WindowNest(nest, rest[0].results, tuple(rest[1:])) if is_epilogue else WindowNest(nest, (), tuple(rest))


class WindowEmitter:
    """Emits the two innermost loops: tiles of neighbouring pixels, and the vector loop within each.

    A tile's pixels and the window's last axis are unrolled together, so each element and weight is loaded once for all.
    """

    def __init__(self, window: WindowNest, extents: Mapping[Expr, Expr], lanes: int, context: LoweringContext) -> None:
        self._window, self._extents, self._lanes, self._context = window, extents, lanes, context

    def emit(self, loops: Sequence[Expr], ranges: Mapping[Expr, Range], pixels: int) -> Block:
        """Emit the loops, of which the last becomes lanes and the one before it is taken `pixels` at a time."""
        *outer, vector = loops
        if outer:
            pixel = outer.pop()
            body = self._tiles(pixel, ranges[pixel], vector, ranges[vector], pixels)
        else:
            body = self._split_borders(self._vector_loop(vector, ranges[vector], [{}]))
        for loop in reversed(outer):
            body = (For(loop, ranges[loop].start, ranges[loop].stop, body),)
        return body

    def _tiles(self, pixel: Expr, span: Range, vector: Expr, lanes: Range, pixels: int) -> Block:
        """Cover a range with tiles. The last one steps back over its neighbour, and stores the same values again."""

        def tiles(size: int, stop: Expr) -> Block:
            loop = self._vector_loop(vector, lanes, [{pixel: index.add(pixel, at)} for at in range(size)])
            starts = {**self._extents, pixel: index.sub(self._extents[pixel], size - 1)}
            first = {pixel: index.minimum(pixel, index.sub(span.stop, size))}
            # Only the columns at a tile's two ends can be padding, so the tests for the others fold away.
            body = map_block((loop,), lambda it: index.substitute(index.fold_comparisons(it, starts), first))
            assert isinstance(body[0], For)
            return (For(pixel, span.start, stop, self._split_borders(body[0]), step=size),)

        length = index.sub(span.stop, span.start)
        if known := index.as_int(length):  # The tiles are made as even as they can be.
            tile_count = ceil(known / pixels)
            return tiles(ceil(known / tile_count), span.stop)
        if length is ZERO or pixels == 1:
            return tiles(1, span.stop)
        fits = index.minimum(index.floordiv(length, pixels), 1)  # A shorter range goes one pixel at a time.
        covered = index.mul(fits, length)
        return tiles(pixels, index.add(span.start, covered)) + tiles(1, index.sub(span.stop, covered))

    def _split_borders(self, loop: For) -> Block:
        """Where lanes run along a padded axis, give its borders to scalars, and the rest to whole vectors."""
        low, high, outcomes = loop.start, loop.stop, {}
        for test in all_expressions(loop.body):
            if test.op != "is_negative" or test.buffers or not test.variables.isdisjoint(self._window.nest.reduced):
                continue
            slope = index.as_int(index.stride(test.args[0], loop.variable) or ZERO) or 0
            if slope > 0:  # The test holds before the border, and not from there on.
                border = index.ceildiv(index.mul(index.substitute(test.args[0], {loop.variable: ZERO}), -1), slope)
                if 2 * index.typical(border) <= index.typical(self._extents[loop.variable]):
                    low, outcomes[test] = index.maximum(low, border), FALSE
                else:
                    high, outcomes[test] = index.minimum(high, border), TRUE
        if not outcomes:
            return (loop,)
        inner = map_block(loop.body, lambda it: index.rewrite(it, outcomes.get, lambda part: bool(part.variables)))
        # The last vector steps back over its neighbour. If not even one fits, scalars take all.
        fits = index.less(index.add(low, self._lanes - 1), high)
        low, high = (apply("select", fits, end, loop.stop) for end in (low, high))
        start = self._context.fresh("lanes")
        first = index.minimum(start, index.sub(high, self._lanes))
        vectors = replace(loop, start=first, stop=index.add(first, self._lanes), body=inner)
        # One loop serves both borders, by jumping the gap between them.
        gap, count = index.sub(high, low), self._context.fresh("border")
        place = apply("select", apply("less", count, low), count, index.add(count, gap))
        border_body = map_block(loop.body, lambda it: index.substitute(it, {loop.variable: place}))
        scalars = For(count, loop.start, index.sub(loop.stop, gap), border_body)
        return For(start, low, high, (vectors,), step=self._lanes), scalars

    def _vector_loop(self, vector: Expr, span: Range, points: Sequence[dict[Expr, Expr]]) -> For:
        (result,), (*outer, last) = self._window.nest.results, self._window.nest.reduced
        (term,) = result.values
        accumulators = tuple(self._context.accumulator(result.combiner, [term.dtype]) for _ in points)
        body: Block = tuple(
            Accumulate(accumulator, (index.substitute(term, point | {last: index.add(tap)}),))
            for tap in range(self._extents[last].attr)
            for accumulator, point in zip(accumulators, points, strict=True)
        )
        for loop in reversed(outer):
            body = (For(loop, ZERO, self._extents[loop], body),)
        pairs = zip(accumulators, points, strict=True)
        stores = (store for accumulator, point in pairs for store in self._stores(accumulator.variables[0], point))
        return For(vector, span.start, span.stop, (Reduce(accumulators, body), *stores), LoopKind.VECTOR)

    def _stores(self, total: Expr, point: Mapping[Expr, Expr]) -> Block:
        """Store one pixel's epilogue, and its total too if anything else reads that."""
        (result,), (home,) = self._window.nest.results, self._window.nest.stored
        is_read = home.scope is Scope.OUTPUT or any(it.attr == home for nest in self._window.rest for it in nest.loads)
        values = [(result, total)] if is_read else []
        values += [(it, self._window.forwarded(it, total)) for it in self._window.epilogue]
        return tuple(
            Store(
                it.buffers[0],
                index.substitute(it.offset, point),
                cast(index.substitute(value, point), it.buffers[0].dtype),
            )
            for it, value in values
        )
