"""Aligned memory, and a pool that saves large outputs from faulting in fresh pages on every call."""

from collections import deque
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array

ALIGNMENT = 64
POOLED_FROM = 1 << 16  # Bytes. The allocator recycles smaller blocks well by itself.
_PAGE = 4096
_MOST_IDLE_BYTES = 1 << 29
_MOST_IDLE_BLOCKS = 16


def aligned_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> Array:
    """Large arrays from numpy start just after a page border. An output that started just after its input would
    have each store mistaken for a later load's address, which makes some kernels twice as slow."""
    border = _PAGE if size >= POOLED_FROM else ALIGNMENT
    block = np.empty(size + border, np.uint8)
    start = -block.ctypes.data % border
    return block[start : start + size]


class _Block:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.memory = aligned_bytes(capacity)
        self.interface = self.memory.__array_interface__


class _Lease:
    """The base of a pooled array and of all its views. When the last of them goes, the block is idle again."""

    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, pool: "OutputPool", block: _Block) -> None:
        self._pool, self._block, self.__array_interface__ = pool, block, block.interface

    def __del__(self) -> None:
        self._pool.take_back(self._block)


class OutputPool:
    """Lock-free, since a lease can end in any thread and inside any call: each step is one atomic deque operation."""

    def __init__(self) -> None:
        self._idle: deque[_Block] = deque(maxlen=_MOST_IDLE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        return np.ndarray(shape, dtype, np.asarray(_Lease(self, self._block(size))))

    def take_back(self, block: _Block) -> None:
        if block.capacity <= _MOST_IDLE_BYTES:
            self._idle.append(block)

    def _block(self, size: int) -> _Block:
        idle = self._idle.copy()
        for block in reversed(idle):  # The most recently used is the likeliest to be in cache.
            if size <= block.capacity <= 2 * size:
                try:
                    self._idle.remove(block)
                except ValueError:  # Another thread took it.
                    continue
                return block
        if sum(block.capacity for block in idle) + size > _MOST_IDLE_BYTES:
            self._idle.clear()
        return _Block(size + size // 8)  # With room for a sequence to grow a little.
