"""An `argsort` on a GPU: one block sorts each row, by merges in which each element finds its rank by binary search.

For a small k of a long row, each thread first finds the best of its own elements. The k-th best of those is a threshold
that all of the first k meet, and only what meets it is sorted.
"""

from typing import NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Buffer, Expr, Scope, apply, const, load
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Assign, Barrier, Block, For, If, Kernel, Let, LoopKind, Stage, Store
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.gpu.schedule import Limits, power_of_two
from cinn_ray.lowering.opaque.common import SortGroup, merge_passes, one_if, two_to_the

_MIN_FILTERED_SHARE = 4  # With fewer elements for each thread, a threshold would drop too few.


class _Item(NamedTuple):
    """A key and its position in the row. No two items of a row tie."""

    key: Expr
    place: Expr


class _Items(NamedTuple):
    """An array of items."""

    keys: Buffer
    places: Buffer

    def at(self, slot: Expr, mask: Expr = TRUE) -> _Item:
        return _Item(load(self.keys, slot, mask), load(self.places, slot, mask))

    def put(self, slot: Expr, item: _Item) -> Block:
        return Store(self.keys, slot, item.key), Store(self.places, slot, item.place)


def lower_sort(info: FusionInfo, threads: int, limits: Limits) -> Kernel:
    """Lower a group with an `argsort` to one stage, with a block of up to so many threads for each row."""
    group, context = SortGroup(info.body), LoweringContext()
    if (length := index.as_int(group.length)) is not None:
        threads = min(threads, max(power_of_two(length), limits.warp))
    return context.kernel(info, group.arguments, [_RowSorter(group, threads, context).stage()], limits.warp)


class _RowSorter:
    """Builds the code of one block. Merges go back and forth between the two halves of the row's scratch."""

    def __init__(self, group: SortGroup, threads: int, context: LoweringContext) -> None:
        self._group, self._threads, self._context = group, threads, context
        self._row, self._thread = context.fresh("row"), context.fresh("member")
        size = index.mul(group.rows, group.length, 2)
        self._items = _Items(
            Buffer("keys", group.key_type, size, Scope.GLOBAL), Buffer("places", DType.I64, size, Scope.GLOBAL)
        )
        self._start = index.mul(self._row, group.length, 2)

    def stage(self) -> Stage:
        group, context = self._group, self._context
        at, count, half = map(context.fresh, ("at", "count", "half"))
        total = context.tile(DType.I64, ONE, 0)
        is_long = index.less(_MIN_FILTERED_SHARE * self._threads, group.length)
        filters = apply("and", is_long, index.less(group.k, self._threads + 1))
        take_all = self._each(at, group.length, self._items.put(index.add(self._start, at), self._element(at)))
        place = self._items.at(index.add(self._start, half, at)).place
        body = (
            If(filters, self._filter(total)),
            If(apply("not", filters), (take_all, If(index.less(self._thread, 1), (Store(total, ZERO, group.length),)))),
            Barrier(),
            Let(count, load(total, ZERO)),
            Let(half, ZERO, mutable=True),
            self._merge_sort(count, half),
            self._each(at, group.k, (Store(group.output, index.add(index.mul(self._row, group.k), at), place),)),
        )
        block = For(self._thread, ZERO, const(self._threads), (If(index.less(0, group.k), body),), LoopKind.THREAD)
        return Stage(For(self._row, ZERO, group.rows, (block,), LoopKind.BLOCK), context.take_buffers())

    def _each(self, variable: Expr, count: Expr, body: Block) -> For:
        """Return a loop over this thread's share of `count` elements."""
        return For(variable, self._thread, count, body, step=self._threads)

    def _element(self, at: Expr) -> _Item:
        return _Item(self._group.operand(0, self._row, at), at)

    def _precedes(self, left: _Item, right: _Item) -> Expr:
        is_not_after = apply("not", self._group.precedes(right.key, left.key))
        wins_tie = apply("and", is_not_after, apply("less", left.place, right.place))
        return apply("or", self._group.precedes(left.key, right.key), wins_tie)

    def _filter(self, total: Buffer) -> Block:
        """Store the elements that meet the threshold, and their number in `total`."""
        group, context, thread, threads = self._group, self._context, self._thread, const(self._threads)
        at, other, rank, count, slot = map(context.fresh, ("at", "other", "rank", "count", "slot"))
        # The slot behind the threads' own holds the threshold.
        bests = _Items(*(context.tile(dtype, index.add(threads, 1), 0) for dtype in (group.key_type, DType.I64)))
        counts, element = context.tile(DType.I64, threads, 0), self._element(at)
        best = _Item(context.fresh("key", group.key_type), context.fresh("place"))
        meets = apply("not", self._precedes(bests.at(threads), element))
        keep = *self._items.put(index.add(self._start, slot), element), Assign(slot, index.add(slot, 1))
        return (
            *(Let(name, value, mutable=True) for name, value in zip(best, self._element(thread), strict=True)),
            *(Let(name, ZERO, mutable=True) for name in (rank, count, slot)),
            self._each(at, group.length, (If(self._precedes(element, best), tuple(map(Assign, best, element))),)),
            *bests.put(thread, best),
            Barrier(),
            For(other, ZERO, threads, (Assign(rank, index.add(rank, one_if(self._precedes(bests.at(other), best)))),)),
            If(apply("equal", index.add(rank, 1), group.k), bests.put(threads, best)),
            Barrier(),
            self._each(at, group.length, (Assign(count, index.add(count, one_if(meets))),)),
            Store(counts, thread, count),
            Barrier(),
            For(other, ZERO, thread, (Assign(slot, index.add(slot, load(counts, other))),)),
            self._each(at, group.length, (If(meets, keep),)),
            If(apply("equal", index.add(thread, 1), threads), (Store(total, ZERO, slot),)),
        )

    def _merge_sort(self, count: Expr, half: Expr) -> For:
        """Merge runs of 1, 2, 4 and so on. An item moves up by the number of those before it in the partner run."""
        level, width, at, step, ahead = map(self._context.fresh, ("level", "width", "at", "step", "ahead"))
        source, other = index.add(self._start, half), index.sub(self._group.length, half)
        item, own = self._items.at(index.add(source, at)), apply("and", at, apply("neg", width))
        partner, stride = apply("xor", own, width), two_to_the(index.sub(level, step))
        probe = index.add(ahead, stride, -1)
        exists = apply("and", index.less(probe, width), index.less(index.add(partner, probe), count))
        is_ahead = apply("and", exists, self._precedes(self._items.at(index.add(source, partner, probe), exists), item))
        slot = index.add(self._start, other, index.minimum(own, partner), index.sub(at, own), ahead)
        move = (
            Let(ahead, ZERO, mutable=True),
            For(
                step, ZERO, index.add(level, 1), (Assign(ahead, index.add(ahead, index.mul(stride, one_if(is_ahead)))),)
            ),
            *self._items.put(slot, item),
        )
        merges = self._each(at, count, move), Assign(half, other), Barrier()
        body = Let(width, two_to_the(level)), If(index.less(width, count), merges)
        return For(level, ZERO, merge_passes(self._group.length), body)
