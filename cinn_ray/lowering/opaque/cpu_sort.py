"""An `argsort` on a CPU: one pass over each row collects candidates, and drops those that k others precede.

Once k candidates are in order, the last of them is the threshold. Vectors then skip each block of the row in which
nothing precedes it. Whatever the data, a row of n takes on the order of n log k steps.
"""

from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Expr, apply, cast, const, load
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Accumulate, Assign, Block, For, If, Kernel, Let, LoopKind, Reduce, Store
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.lowering.opaque.common import SortGroup, cpu_stage, merge_passes, one_if, two_to_the

_BLOCK = 64
_MAX_INSERTED = 32  # Up to this static k, each candidate goes straight to its place.


def lower_sort(info: FusionInfo, schedule: Schedule, lanes: int) -> Kernel:
    """Lower a group with an `argsort` to one stage, whose tasks each sort whole rows."""
    group, context = SortGroup(info.body), LoweringContext()
    stage = cpu_stage(group.rows, group.length, schedule, context, _RowSorter(group, context).row)
    return context.kernel(info, group.arguments, [stage], lanes)


class _RowSorter:
    """Builds the code for one row. Candidates are keys with their positions, and equal keys stay in the row's order."""

    def __init__(self, group: SortGroup, context: LoweringContext) -> None:
        self._group, self._context = group, context
        self._inserts = group.k.op == "const" and group.k.attr <= _MAX_INSERTED
        self._most = group.k if self._inserts else index.minimum(group.length, index.add(group.k, group.k, _BLOCK))
        # Merges go back and forth between two halves. Each has a spare slot, which is read or written but never used.
        self._half = context.precompute("half", index.add(self._most, 1))
        self._keys, self._places = (context.local(it, index.mul(self._half, 2)) for it in (group.key_type, DType.I64))
        self._count, self._base = context.fresh("count"), context.fresh("base")
        self._threshold, self._is_open = context.fresh("threshold", group.key_type), context.fresh("open", DType.BOOL)

    def row(self, row: Expr) -> Block:
        group, fresh = self._group, self._context.fresh
        start, at, found = fresh("start"), fresh("at"), self._context.accumulator("max", [DType.I32])
        stop, key = index.minimum(index.add(start, _BLOCK), group.length), group.operand(0, row, at)
        beats = group.precedes(key, self._threshold)
        is_candidate = apply("or", self._is_open, beats)
        scan = For(at, start, stop, (Accumulate(found, (cast(beats, DType.I32),)),), LoopKind.VECTOR)
        take = (If(is_candidate, self._insert(key, at)),) if self._inserts else self._append(key, at, is_candidate)
        has_any = apply("or", self._is_open, apply("less", const(0, DType.I32), found.variables[0]))
        block: Block = (Reduce((found,), (scan,)), If(has_any, (For(at, start, stop, take),)))
        if not self._inserts:
            has_room = apply("and", index.less(self._count, index.mul(group.k, 2)), index.less(stop, group.length))
            block += (If(apply("not", has_room), (self._merge_sort(), *self._keep_first())),)
        place = load(self._places, index.add(self._base, at))
        body = (
            Let(self._count, ZERO, mutable=True),
            Let(self._base, ZERO, mutable=True),
            Let(self._is_open, TRUE, mutable=True),  # There is no threshold yet.
            Let(self._threshold, const(0, group.key_type), mutable=True),
            For(start, ZERO, group.length, block, step=_BLOCK),
            For(at, ZERO, group.k, (Store(group.output, index.add(index.mul(row, group.k), at), place),)),
        )
        return (If(index.less(0, group.k), body),)

    def _put(self, slot: Expr, key: Expr, place: Expr) -> Block:
        return Store(self._keys, slot, key), Store(self._places, slot, place)

    def _move(self, slot: Expr, source: Expr) -> Block:
        named = self._context.fresh("source")
        return Let(named, source), *self._put(slot, load(self._keys, named), load(self._places, named))

    def _keep_first(self) -> Block:
        """Drop all but the first k of the sorted candidates, and make the last of those the threshold."""
        last = load(self._keys, index.add(self._base, self._group.k, -1))
        return Assign(self._count, self._group.k), Assign(self._threshold, last), Assign(self._is_open, FALSE)

    def _append(self, key: Expr, place: Expr, is_candidate: Expr) -> Block:
        counted = Assign(self._count, index.add(self._count, one_if(is_candidate)))
        return *self._put(index.add(self._base, self._count), key, place), counted

    def _insert(self, key: Expr, place: Expr) -> Block:
        """Move up by one each candidate that the key precedes, and put the key into the gap."""
        gap, step, moves = map(self._context.fresh, ("gap", "step", "moves"))
        slot = index.sub(self._count, step)
        shift = (
            Let(moves, one_if(self._group.precedes(key, load(self._keys, index.sub(slot, 1))))),
            *self._move(slot, index.sub(slot, moves)),
            Assign(gap, index.sub(gap, moves)),
        )
        return (
            Let(gap, self._count, mutable=True),
            For(step, ZERO, self._count, shift),
            *self._put(gap, key, place),
            Assign(self._count, index.add(self._count, 1)),
            If(index.less(index.sub(self._group.k, 1), self._count), self._keep_first()),
        )

    def _merge_sort(self) -> For:
        """Sort the candidates by merging runs of 1, 2, 4 and so on."""
        names = "level", "width", "pair", "slot", "left", "right", "takes_right"
        level, width, pair, slot, left, right, takes_right = map(self._context.fresh, names)
        first, other = index.mul(pair, width, 2), index.sub(self._half, self._base)
        middle, end = (index.minimum(index.add(first, index.mul(width, runs)), self._count) for runs in (1, 2))
        wins = self._group.precedes(*(load(self._keys, index.add(self._base, it)) for it in (right, left)))
        is_next = apply("and", index.less(right, end), apply("or", apply("not", index.less(left, middle)), wins))
        source = index.add(left, apply("and", index.sub(right, left), apply("neg", takes_right)))
        step = (
            Let(takes_right, one_if(is_next)),
            *self._move(index.add(other, slot), index.add(self._base, source)),
            Assign(left, index.add(left, index.sub(ONE, takes_right))),
            Assign(right, index.add(right, takes_right)),
        )
        merge = Let(left, first, mutable=True), Let(right, middle, mutable=True), For(slot, first, end, step)
        merges = For(pair, ZERO, index.ceildiv(self._count, index.mul(width, 2)), merge), Assign(self._base, other)
        body = Let(width, two_to_the(level)), If(index.less(width, self._count), merges)
        return For(level, ZERO, merge_passes(self._most), body)
