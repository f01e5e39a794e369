"""The arenas and outputs of a CPU's calls, which are kept for the next call until they go unused."""

import os
import threading
import time
import weakref
from contextlib import suppress
from functools import cache
from typing import Protocol

from cinn_ray.limits import TRIM_CALLS
from cinn_ray.runtime.memory import SPARE_BYTES, HostBlock, OutputPool, is_oversized, with_headroom

TRIM_SECONDS = 5.0  # Faulting the pages in again after such a pause costs little beside it.
_POLL_SECONDS = 1.0


class Trimmable(Protocol):
    trimmed_at: float

    def trim(self) -> None: ...


_watched: set["weakref.ref[Trimmable]"] = set()  # A WeakSet cannot be read while another thread adds to it.


class Arena:
    """The workspace of one call at a time."""

    __slots__ = ("block", "peak")

    def __init__(self) -> None:
        self.block = HostBlock(0)
        self.peak = 0  # No call since the last trim has needed more bytes than this.


class CachingAllocator:
    """Keeps a model's idle arenas and output blocks.

    It is lock-free, so that it survives `fork` and signal handlers. An arena belongs to whoever took it off the list.
    """

    def __init__(self) -> None:
        self.outputs = OutputPool(self._allocate)
        self.arenas: list[Arena] = []  # These are idle, and the most recently used is last.
        self.is_watched = False  # A model that has allocated little counts no calls and starts no thread.
        self._allocated_bytes = 0
        self._calls_until_trim, self.trimmed_at = TRIM_CALLS, time.monotonic()

    def count_call(self) -> None:
        """Count one call of the model, and trim after every TRIM_CALLS of them."""
        self._calls_until_trim -= 1
        if self._calls_until_trim < 0:
            self.trim()

    def take_arena(self, size: int) -> Arena:
        """Return an arena of at least `size` bytes that no other call uses. The caller appends it to `arenas` again."""
        try:
            arena = self.arenas.pop()
        except IndexError:
            arena = Arena()
        if size > arena.peak:
            if size > arena.block.capacity:
                capacity = with_headroom(size) if arena.block.capacity else size
                arena.block = HostBlock(0)  # Otherwise the old and the new block would be held at once.
                arena.block = self._allocate(capacity)
            arena.peak = size
        return arena

    def trim(self) -> None:
        """Give back what has not been needed since the last time."""
        self._calls_until_trim, self.trimmed_at = TRIM_CALLS, time.monotonic()
        dropped, arenas = self.outputs.trim(), self.arenas.copy()
        oversized = [arena for arena in arenas if is_oversized(arena.block.capacity, arena.peak)]
        for arena in arenas:
            arena.peak = 0
        if sum(arena.block.capacity for arena in oversized) > SPARE_BYTES:
            for arena in oversized:
                with suppress(ValueError):  # A call has just taken it.
                    self.arenas.remove(arena)
                    dropped.append(arena.block)
        for block in dropped:
            block.release_pages()

    def _allocate(self, size: int) -> HostBlock:
        self._allocated_bytes += size
        if self._allocated_bytes > SPARE_BYTES:
            self.is_watched = True
            trim_by_the_clock(self)
        return HostBlock(size)


def trim_by_the_clock(allocator: Trimmable) -> None:
    """Have a thread call its `trim` every TRIM_SECONDS, for as long as it lives."""
    _watched.add(weakref.ref(allocator, _watched.discard))
    with suppress(RuntimeError):  # Python is exiting, or the process may start no more threads.
        _start_trimming(os.getpid())


@cache
def _start_trimming(process: int) -> None:
    """Start the trimming thread, once in each process, since a forked child has none of its parent's threads."""
    threading.Thread(target=_trim_for_ever, name="cinn-ray-trim", daemon=True).start()


def _trim_for_ever() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        _trim_those_due()


def _trim_those_due() -> None:
    """Trim by the clock, since counting calls is of no use for a model that gets few or none."""
    for reference in _watched.copy():
        if (allocator := reference()) and time.monotonic() - allocator.trimmed_at >= TRIM_SECONDS:
            allocator.trim()
