"""CINN's hand-written tile configs as schedules of ours, which are the baseline that tuning must not lose to.

CINN leaves vectorization off by default, and keeps a row in registers only where its length is bounded.
"""

from typing import NamedTuple

from cinn_ray.backends.gpu.workload import GpuWorkload
from cinn_ray.lowering.gpu.schedule import GpuSchedule, power_of_two

_WARP = 32  # The table's unit, whatever the device has.
_MAX_IN_REGISTERS = 8


class _TileConfig(NamedTuple):
    """One entry of CINN's table."""

    warps: int
    threads_per_row: int
    blocks_per_row: int = 1
    rows_per_thread: int = 1


def cinn_schedule(work: GpuWorkload) -> GpuSchedule:
    """Return the schedule that CINN's table gives for a workload."""
    warps, threads_per_row, blocks, repeat = _columns(work) if work.is_columnar else _rows(work)
    elements_per_thread = -(-work.longest // threads_per_row) if work.reduces and not work.is_columnar else 0
    row_blocks = -(-work.rows // (_WARP * warps // threads_per_row))
    return GpuSchedule(
        threads=_WARP * warps,
        team=threads_per_row,
        held=elements_per_thread if elements_per_thread <= _MAX_IN_REGISTERS else 0,
        keep="most",
        vector_bytes=0,
        repeat=repeat,
        # CINN cuts a row only where no reduced value is broadcast back.
        split=power_of_two(blocks * row_blocks) if blocks > 1 and work.passes == 1 else 1,
    )


def _rows(work: GpuWorkload) -> _TileConfig:
    """Look up the config for a reduction of the contiguous axis."""
    rows, length = work.rows, work.length
    if not work.has_static_rows:
        if length <= 256:
            return _TileConfig(8, _WARP, rows_per_thread=256 // power_of_two(length) if work.has_static_length else 1)
        if length > 2048:
            return _TileConfig(32, 1024)
        warps = -(-length // 256) if work.has_static_length else 8
        return _TileConfig(warps, _WARP * warps)
    if not work.has_static_length:
        if length <= 2048:
            return _TileConfig(8, 256)
        blocks = _floor_power_of_two(work.multiprocessors // rows)
        return _TileConfig(32, 1024, blocks_per_row=blocks if length > 4096 * blocks else 1)
    chunks = -(-length // _WARP)
    if (chunks <= 8 and rows > 1) or rows > 128 * chunks:
        repeat = _static_repeat(work, -(-rows // 8)) if chunks == 1 else 1
        return _TileConfig(min(rows, 8), _WARP, rows_per_thread=repeat)
    warps = min(chunks, _WARP)
    return _TileConfig(warps, _WARP * warps, blocks_per_row=_static_blocks(work, rows, _WARP * warps, _WARP * warps))


def _columns(work: GpuWorkload) -> _TileConfig:
    """Look up the config for a group that keeps the contiguous axis."""
    rows, length = work.rows, work.length
    if work.has_static_rows and work.has_static_length:
        if length > 16:
            return _TileConfig(16, 16, blocks_per_row=_static_blocks(work, -(-rows // _WARP), 512, 16))
        warps = min(-(-rows // _WARP), 8)
        repeat = 1 if work.reduces else _static_repeat(work, -(-rows // (_WARP * warps)))
        return _TileConfig(warps, 1, rows_per_thread=repeat)
    if not work.reduces:
        if rows < 1024:
            return _TileConfig(power_of_two(-(-rows // _WARP)), 1)
        return _TileConfig(32, 1, rows_per_thread=4)
    if work.has_static_length and length <= 16:
        return _TileConfig(8, 1)
    blocks = _floor_power_of_two(work.multiprocessors // -(-rows // _WARP)) if work.has_static_rows else 1
    return _TileConfig(16, 16, blocks_per_row=blocks if length > 64 * blocks else 1)


def _static_repeat(work: GpuWorkload, blocks: int) -> int:
    """Return the rows per thread, up to 4, that still leave about four blocks for each multiprocessor."""
    return power_of_two(min(max(blocks // (4 * work.multiprocessors), 1), 4))


def _static_blocks(work: GpuWorkload, row_blocks: int, threads: int, threads_per_row: int) -> int:
    """Return as many blocks per row as fill the device, while each thread still has about 32 steps."""
    capacity = work.multiprocessors * (1024 // threads)
    return max(min(capacity // row_blocks, work.multiprocessors, work.length // (32 * threads_per_row)), 1)


def _floor_power_of_two(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
