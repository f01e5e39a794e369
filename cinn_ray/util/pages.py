"""Advice to the system about the pages of a block of memory."""

import ctypes
import mmap

MIN_HUGE_BYTES = 1 << 22
_MADV_HUGEPAGE = 14  # A Python that was built against an old C library lacks the name.

madvise = ctypes.CDLL(None).madvise
madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def ask_for_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages for another allocator's new block, as numpy does. Page faults outlast most kernels."""
    if size >= MIN_HUGE_BYTES:
        skipped = -address % mmap.PAGESIZE
        madvise(address + skipped, size - skipped, _MADV_HUGEPAGE)
