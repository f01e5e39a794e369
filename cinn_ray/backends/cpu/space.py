"""The CPU's schedule space: a good default for each size, and the changes worth trying from any schedule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

from cinn_ray.formats.records import Point
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir import index
from cinn_ray.ir.expr import Expr, const, var
from cinn_ray.lowering import layout
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.lowering.cpu.stages import shared_rows
from cinn_ray.lowering.cpu.windows import find_window_nest
from cinn_ray.lowering.merging import loop_program
from cinn_ray.lowering.online import find_online_reduction
from cinn_ray.lowering.reciprocals import with_reciprocals

GENERIC_SCHEDULE = Schedule()
_PAST_OWN_CACHE_BYTES = 256 << 10
_LARGE_BYTES = 1 << 20
_PAST_CACHE_BYTES = 12 << 20
_SHORT_ROW = 32  # Beyond this, gathering a row's elements into lanes costs more than folding lanes saves.
_MAX_PACKED_ROW_WIDTH = 128
_PACKED: dict[str, Any] = {"pack_rows": True, "tile": 2 * _MAX_PACKED_ROW_WIDTH, "block": 16}
_SPLIT: dict[str, Any] = {"fuse_rows": False, "split": 8, "grain": 4096}  # Coarser tasks would join the parts again.
_STREAMED: dict[str, Any] = {"stream": True, "prefetch": "inputs"}
_WINDOW_PIXELS = 7  # Their sums hide the latency of a multiply-add, and fit 16 registers beside their operands.
# These are all that change the kernel of a small window: its pixels in registers, and the size of its tasks.
_WINDOW_STEPS: list[dict[str, Any]] = [
    *({"unroll": pixels} for pixels in (4, 8, 7, 5, 2)),
    *({"grain": grain} for grain in (4096, 65536, 16384)),
    *({"threads": threads} for threads in (False, True)),
]


@dataclass(frozen=True)
class CpuWorkload:
    """What decides a CPU's schedule: the sizes and the kind of a group's largest nest at one shape."""

    lanes: int
    nests: int
    rows: int  # The units of work that threads can share without splitting a reduction.
    width: int  # Iterations of the contiguous loop.
    reduced: int  # The terms of each result of a reduction.
    elements: int
    bytes: int  # The size of all inputs and outputs.
    reduces: bool
    is_columnar: bool  # Lanes hold different results of a reduction.
    is_transposed: bool  # Some access is strided along the contiguous loop.
    divides: bool  # It divides by a value that is the same along the contiguous loop.
    can_pack: bool  # Its narrow rows lie end to end, and there are enough of them to pack.
    can_go_online: bool  # It has a softmax or a variance whose two reductions can share one visit to memory.
    is_window: bool = False  # It reduces a small sliding window, in registers.

    @property
    def is_short_of_rows(self) -> bool:
        """Whether it is a large reduction with too few rows to keep the threads busy."""
        return self.reduces and self.reduced >= 64 and self.elements >= 16384 and self.rows <= 16


def measure_workload(info: FusionInfo, point: Point, lanes: int) -> CpuWorkload:
    """Describe a group at one shape."""
    program = loop_program(info, GENERIC_SCHEDULE.keep)
    sizes = {var(symbol.name): const(size) for symbol, size in zip(info.body.symbols, point, strict=True)}

    def count(loops: Sequence[Expr]) -> int:
        return prod(index.substitute(program.extents[loop], sizes).attr for loop in loops)

    main = max(program.nests, key=lambda nest: (layout.size_of(nest.loops, program.extents), len(nest.reduced)))
    vector = layout.rank_vector_loops(main.loops, main, program.extents, lanes)[:1]
    rows, nests_keeping_none = shared_rows(program.nests), loop_program(info, "none").nests
    largest = [nest for nest in program.nests if set(nest.loops) == set(main.loops)]
    is_columnar = bool(main.reduced) and any(loop in main.spatial for loop in vector)
    tiles = -(-count([loop for loop in rows if loop in vector]) // GENERIC_SCHEDULE.tile)
    return CpuWorkload(
        lanes=lanes,
        nests=len(program.nests),
        rows=count([loop for loop in rows if loop not in vector]) * tiles,
        width=count(vector),
        reduced=count(main.reduced),
        elements=count(main.loops),
        bytes=sum(index.substitute(buffer.size, sizes).attr * buffer.dtype.size for buffer in program.arguments),
        reduces=bool(main.reduced),
        is_columnar=is_columnar,
        is_transposed=any(layout.strided_offsets(nest, loop) for nest in program.nests for loop in vector),
        divides=any(with_reciprocals(nest, loop) != nest for nest in largest for loop in vector),
        can_pack=is_columnar
        and count(vector) <= _MAX_PACKED_ROW_WIDTH
        and count(main.reduced) >= 32
        and any(layout.row_width(main, loop, vector[0]) for loop in main.reduced),
        can_go_online=any(
            find_online_reduction(nest, nests_keeping_none[at + 1 :])
            for at, nest in enumerate(nests_keeping_none)
            if nest.reduced
        ),
        is_window=find_window_nest(info, program) is not None,
    )


def default_schedule(work: CpuWorkload) -> Schedule:
    """Return the schedule that a bucket gets without tuning, and that its search starts from.

    Each distinct default is one more compile for a job that does not tune, so they are few.
    """
    if work.is_window:
        return replace(GENERIC_SCHEDULE, unroll=_WINDOW_PIXELS)
    # A divider takes as long for each lane however wide the vector, and the multipliers do not.
    schedule = replace(GENERIC_SCHEDULE, reciprocals=work.divides and work.lanes >= 16)
    is_short = work.width <= min(3 * work.lanes, _SHORT_ROW) if work.nests > 1 else work.width < work.lanes
    if work.reduces and not work.is_columnar and is_short and work.rows >= work.lanes:
        return _across(schedule, work)
    if work.is_transposed:
        schedule = replace(schedule, unroll=1)  # A tile of the transposition already fills the registers.
        if not work.reduces and 2 * work.width <= work.lanes:  # Most of each tile would be masked off.
            schedule = replace(schedule, vector="across")
    if work.can_pack:
        schedule = replace(schedule, **_PACKED)
    elif work.is_columnar and work.width <= 64:
        # Rows this narrow are read in order however many are taken, and leave nothing to unroll.
        schedule = replace(schedule, block=256, unroll=1)
    if work.is_short_of_rows and work.rows == 1 and work.elements >= 32768:
        schedule = replace(schedule, **_SPLIT)
    return replace(schedule, prefetch="all") if work.bytes >= _LARGE_BYTES else schedule


def _across(schedule: Schedule, work: CpuWorkload) -> Schedule:
    """Return the schedule for short rows, which gives each lane a row of its own."""
    kept = {name: getattr(schedule, name) for name in ("threads", "grain", "reciprocals")}
    return Schedule(vector="across", unroll=1, tile=4 * work.lanes, keep="all", block=64, **kept)


def suits(schedule: Schedule, work: CpuWorkload) -> bool:
    """Return False where a schedule cannot win, so that no time goes into measuring it."""
    if work.is_window:
        return schedule.fuse_rows and (schedule.threads or work.elements <= 1 << 20)
    is_narrow = work.width <= 8 * work.lanes and work.elements >= work.lanes * work.width
    # Wider tiles can leave one task, which ties in a race if the machine is busy at that moment.
    starves_threads = (
        work.is_columnar and schedule.split == 1 and schedule.tile > Schedule.tile * max(work.rows // 4, 1)
    )
    return (
        (schedule.vector == "along" or is_narrow or work.is_transposed)
        and ((schedule.threads and not starves_threads) or work.elements <= 1 << 18)
        and (schedule.split == 1 or work.is_short_of_rows)
        and (schedule.fuse_rows or work.is_short_of_rows or work.is_columnar or work.width <= 64 * work.lanes)
        and (not schedule.pack_rows or (work.can_pack and schedule.vector == "along"))
        and (not schedule.stream or work.bytes >= _PAST_CACHE_BYTES)
        and (schedule.prefetch == "none" or work.bytes >= _PAST_OWN_CACHE_BYTES)
    )


def neighbours(schedule: Schedule, work: CpuWorkload) -> Iterator[Schedule]:
    """Yield the schedules one step away, the most promising first."""
    if work.is_window:
        found = [replace(schedule, **changes) for changes in _WINDOW_STEPS]
        return (each for each in found if each != schedule and suits(each, work))
    is_across = schedule.vector == "across"
    tiles = work.is_columnar or work.is_transposed or is_across
    may_thread = schedule.threads and work.elements >= 2048
    is_large = work.bytes >= _LARGE_BYTES
    turned = {"vector": "along" if is_across else "across"}
    # Each step is whether it applies, and the fields that it changes.
    steps: list[tuple[bool, dict[str, Any]]] = [
        (work.is_transposed and work.width < 2 * work.lanes, turned),
        (not schedule.stream, _STREAMED),
        (True, {"stream": False, "prefetch": "all"}),
        (work.is_transposed, _STREAMED | {"tile": 32}),  # Few rows at once, lest they evict each other.
        (work.nests > 1 and not tiles, _STREAMED | {"keep": "costly"}),
        (schedule.split == 1, _SPLIT),
        # Few rows at once, end to end, are the streams that a processor's own prefetching follows best.
        (work.is_columnar and is_large and work.width > 256, _SPLIT | {"tile": 4096, "block": 2, "prefetch": "all"}),
        (schedule.split > 1, {"fuse_rows": True, "split": 1, "online": False}),
        (work.can_go_online and is_large, {"fuse_rows": False, "split": 64, "keep": "none", "online": True}),
        (is_across, {"vector": "along", "unroll": 1, "tile": Schedule.tile, "keep": Schedule.keep}),
        (may_thread and work.elements < 1 << 17, {"grain": 4096}),
        (work.nests > 1 and not tiles, {"rows": 4}),
        (True, {"unroll": 1 if work.width <= 2 * work.lanes else 2}),
        (work.nests > 1, {"keep": "costly"}),
        (tiles, {"tile": max(schedule.tile // 4, work.lanes * schedule.unroll)}),
        (tiles, {"tile": schedule.tile * 4}),
        (work.is_columnar or is_across, {"block": 256 if work.width <= 64 else 4}),
        (work.can_pack, {"pack_rows": False, "block": 256} if schedule.pack_rows else _PACKED),
        (work.is_transposed, turned),
        (work.elements >= 8192, {"threads": not schedule.threads}),
        (may_thread and work.elements >= 1 << 17, {"grain": 65536}),
        (work.nests > 1 and not tiles and work.width <= 256, {"rows": 16}),
        (True, {"prefetch": "none"}),
        (work.divides, {"reciprocals": not schedule.reciprocals}),
        (True, {"unroll": 8}),
        (True, {"prefetch": "inputs"}),
        (work.nests > 1, {"keep": "none"}),
        (work.is_transposed, {"order": "input" if schedule.order == "output" else "output"}),
        (work.is_columnar, {"block": 16}),
        (work.is_columnar, {"block": 64}),
        (schedule.split > 1, {"split": 32}),
        (work.nests > 1, {"fuse_rows": not schedule.fuse_rows}),
        (work.nests > 1, {"keep": "most"}),
        (work.nests > 1 and not tiles, {"rows": 2}),
        (tiles, {"tile": schedule.tile * 2}),
        (tiles, {"tile": max(schedule.tile // 2, work.lanes * schedule.unroll)}),
        *((True, {"unroll": unroll}) for unroll in (1, 2, 4)),
        (may_thread, {"grain": 8192}),
    ]
    found = [] if is_across or work.is_transposed else [_across(schedule, work)]
    found += [_step(schedule, **changes) for applies, changes in steps if applies]
    return (each for each in found if each != schedule and suits(each, work))


@lru_cache(maxsize=8192)
def _step(schedule: Schedule, **changes: Any) -> Schedule:
    """Return the changed schedule. Buckets and groups take the same steps, which are a seventh of a search's time."""
    return replace(schedule, **changes)
