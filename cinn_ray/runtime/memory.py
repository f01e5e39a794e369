"""Aligned memory, and a pool that saves large outputs from faulting in fresh pages on every call."""

import mmap
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import OutOfMemoryError
from cinn_ray.util.pages import madvise
from cinn_ray.util.units import format_size

ALIGNMENT = 64
MIN_POOLED_BYTES = 1 << 16  # The allocator recycles smaller blocks well by itself.
SPARE_BYTES = 4 << 20  # Up to this much unused memory is kept, since freeing it would gain nothing.
_PAGE = 4096
_MAX_IDLE_BYTES = 1 << 29
_MAX_IDLE_BLOCKS = 16


def aligned_bytes(size: int) -> Array:
    """Return uninitialized bytes that start at a cache line, or at a page if they are many.

    Large arrays from numpy start just after a page border. An output that started just after its input would have
    each store mistaken for a later load's address, which makes some kernels twice as slow.
    """
    border = _PAGE if size >= MIN_POOLED_BYTES else ALIGNMENT
    try:
        block = np.empty(size + border, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(
            f"The model needs {format_size(size)} in one block, which cannot be allocated. Give smaller inputs, or "
            "use a machine with more memory."
        ) from None
    start = -block.ctypes.data % border
    return block[start : start + size]


def with_headroom(size: int) -> int:
    """Return a capacity for `size` bytes that leaves room for a sequence to grow a little."""
    return size + size // 8


def is_oversized(capacity: int, needed: int) -> bool:
    return capacity > 2 * needed


class _Sized(Protocol):
    capacity: int


B = TypeVar("B", bound=_Sized)


class BlockPool(Generic[B]):
    """Keeps idle blocks of memory for reuse.

    It is lock-free, since a block can come back in any thread and inside any call: each step is one deque operation.
    """

    def __init__(self, allocate: Callable[[int], B], max_idle_blocks: int, max_idle_bytes: int) -> None:
        self._allocate, self._max_idle_bytes = allocate, max_idle_bytes
        self._idle: deque[B] = deque(maxlen=max_idle_blocks)
        self._unused: set[int] = set()  # The blocks with these ids have been idle since the last trim.

    def take(self, size: int) -> B:
        """Return an idle block of between `size` and twice as many bytes, or else a new one."""
        for block in reversed(self._idle.copy()):  # The most recently used is the likeliest to be in cache.
            if size <= block.capacity <= 2 * size:
                try:
                    self._idle.remove(block)
                except ValueError:  # Another thread took it.
                    continue
                if self._unused:
                    self._unused.discard(id(block))
                return block
        return self._allocate(with_headroom(size))

    def take_back(self, block: B) -> None:
        """Keep a block for reuse, and drop the oldest ones beyond the limits."""
        if block.capacity <= self._max_idle_bytes:
            self._idle.append(block)
        while len(self._idle) > 1 and sum(each.capacity for each in self._idle.copy()) > self._max_idle_bytes:
            with suppress(IndexError):  # Another thread emptied it.
                self._idle.popleft()

    def trim(self) -> list[B]:
        """Drop the blocks that nothing has taken since the last time, and return them."""
        stale = [block for block in self._idle.copy() if id(block) in self._unused]
        dropped = []
        if sum(block.capacity for block in stale) > SPARE_BYTES:
            for block in stale:
                with suppress(ValueError):  # Another thread took it.
                    self._idle.remove(block)
                    dropped.append(block)
        self._unused = set(map(id, self._idle.copy()))
        return dropped

    def clear(self) -> None:
        self._idle.clear()


class HostBlock:
    """A block of aligned memory on the host."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.memory = aligned_bytes(capacity)
        self.interface = self.memory.__array_interface__

    def release_pages(self) -> None:
        """Give the block's pages back to the system. malloc would keep them, up to 64 MiB a thread."""
        address = self.memory.ctypes.data
        skipped = -address % mmap.PAGESIZE
        pages = (self.capacity - skipped) // mmap.PAGESIZE
        if pages > 0:
            madvise(address + skipped, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


class _Lease:
    """The base of a pooled array and of all its views. When the last of them goes, the block is idle again."""

    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, pool: "OutputPool", block: HostBlock) -> None:
        self._pool, self._block, self.__array_interface__ = pool, block, block.interface

    def __del__(self) -> None:
        self._pool.take_back(self._block)


class OutputPool(BlockPool[HostBlock]):
    """Makes numpy arrays whose memory returns to the pool when they and their views are dropped."""

    def __init__(self, allocate: Callable[[int], HostBlock] = HostBlock) -> None:
        super().__init__(allocate, _MAX_IDLE_BLOCKS, _MAX_IDLE_BYTES)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        return np.ndarray(shape, dtype, np.asarray(_Lease(self, self.take(size))))
