"""Noticing every write to a weight, so that a packed copy of it is never stale.

A version counter would miss writes through `.data` and numpy, and an inference tensor has none. So a small tensor is
compared in full on each call. A large one has its storage marked as copy-on-write, with no other owner to copy it for.
PyTorch drops that mark whenever it hands out a pointer that could write, and a digest then tells whether one did.
The mark knows nothing of the pointers that were handed out before, so it is set only where there can be none.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128_digest

from cinn_ray.frontends.torch.parts import is_small
from cinn_ray.frontends.torch.tensors import holds_its_values
from cinn_ray.util.pages import ask_for_huge_pages

_SAMPLE_BYTES = 64
_SOLE_USE_COUNT = 2  # A storage is held by its one tensor, and by its own Python object.

_is_marked, _storage_address = torch._C._is_cow_tensor, torch._C._data_address
_digest_of = attrgetter("digest")


def address_of(tensor: Any) -> int:
    """Return a tensor's address. `data_ptr` would count as a write."""
    return int(_storage_address(tensor) + tensor.storage_offset() * tensor.itemsize)


def memory_at(address: int, size: int) -> memoryview:
    """Return bytes that keep nothing alive, and so may be read only while a caller holds their tensor."""
    return memoryview((ctypes.c_char * size).from_address(address))


class _Mark:
    """What is known of one storage that we marked. All parts that read the storage share this, as they do the mark."""

    __slots__ = ("address", "digest", "has_escaped", "sample")

    def __init__(self) -> None:
        self.address, self.sample = 0, b""
        self.digest = b""  # It is empty while the storage cannot be watched.
        self.has_escaped = False  # It once changed under its mark, so something keeps a raw pointer to it.


_marks: dict[int, _Mark] = {}  # These go by the id of the storage.
_lock = threading.RLock()


class Inspector:
    """Finds the digests of some tensors at one moment, and marks the large ones."""

    def __init__(self) -> None:
        self.refusals: dict[int, str] = {}  # This says why the tensor at each position cannot be watched.

    def digest(self, position: int, tensor: Any) -> bytes:
        """Return a digest of a dense tensor's values, or no bytes if it could change unnoticed."""
        if not holds_its_values(tensor):
            self.refusals[position] = "its memory does not hold its values"
            return b""
        if is_small(tensor):
            return xxh3_128_digest(memory_at(address_of(tensor), tensor.nbytes))
        with _lock:
            mark = _mark_of(tensor.untyped_storage())
            if mark.digest and _is_marked(tensor) and mark.address == address_of(tensor):
                if mark.sample == bytes(_sample(tensor)):
                    return mark.digest
                mark.has_escaped = True
            mark.digest = b""
            if reason := "a raw pointer writes to it" if mark.has_escaped else self._claim(tensor):
                self.refusals[position] = reason
                return b""
            mark = _mark_of(tensor.untyped_storage())  # It may have moved.
            mark.address, mark.sample = address_of(tensor), bytes(_sample(tensor))
            mark.digest = xxh3_128_digest(memory_at(mark.address, tensor.nbytes))
            return mark.digest

    def _claim(self, tensor: Any) -> str:
        """Mark a tensor's storage, or say why something else might write to it all the same."""
        storage = tensor.untyped_storage()
        if storage.is_shared():
            return "it is in shared memory"
        # An array from `numpy` or DLPack holds a tensor: another one, or this one if it needs no gradient.
        is_held = not tensor.requires_grad and tensor._use_count() > 1
        if is_held or torch._C._storage_Use_Count(storage._cdata) > _SOLE_USE_COUNT or storage.nbytes() > tensor.nbytes:
            return "another tensor or array shares its memory"
        if not _try_to_mark(tensor):
            if not any(address_of(tensor) in span for span in self._checkpoints):
                return "another library owns its memory"
            _move_to_own_storage(tensor)
            torch._lazy_clone(tensor.detach())
        return ""

    @cached_property
    def _checkpoints(self) -> list[range]:
        """The addresses of the files that PyTorch has mapped privately, as safetensors and `torch.load` have it do.

        It closes such a file. Python's `mmap` does not, and whoever holds one of those can still write to it.
        """
        still_open = set()
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                still_open.add(descriptor.stat().st_ino)
        mappings = (line.split()[:5] for line in Path("/proc/self/maps").read_bytes().splitlines())
        return [
            range(*(int(end, 16) for end in span.split(b"-")))
            for span, permissions, _, _, inode in mappings
            if permissions.endswith(b"p") and int(inode) and int(inode) not in still_open
        ]


class Snapshot:
    """Some tensors as they were when an `Inspector` took their digests. It does not keep them alive."""

    def __init__(self, tensors: Sequence[Any], digests: Sequence[bytes]) -> None:
        self._addresses = list(map(_storage_address, tensors))
        self._large = [at for at, tensor in enumerate(tensors) if not is_small(tensor)]
        self._marks = [_mark_of(tensors[at].untyped_storage()) for at in self._large]
        self._digests = [digests[at] for at in self._large]
        self._compared = [memory_at(address_of(it), it.nbytes) if is_small(it) else _sample(it) for it in tensors]
        self._contents = b"".join(self._compared)

    def matches(self, tensors: Sequence[Any]) -> bool:
        """Return whether tensors in the same storages, at the same offsets, are sure to have the same values."""
        return (
            list(map(_storage_address, tensors)) == self._addresses
            and all(map(_is_marked, map(tensors.__getitem__, self._large)))
            and list(map(_digest_of, self._marks)) == self._digests  # Another part may have set a mark again.
            and b"".join(self._compared) == self._contents
        )


def _mark_of(storage: Any) -> _Mark:
    if id(storage) not in _marks:
        _marks[id(storage)] = _Mark()
        weakref.finalize(storage, _marks.pop, id(storage)).atexit = False
    return _marks[id(storage)]


def _sample(tensor: Any) -> memoryview:
    """Return a few bytes of a large tensor, which show most writes by a pointer that was kept from `data_ptr`."""
    return memory_at(address_of(tensor) + tensor.nbytes // 2, _SAMPLE_BYTES)


def _try_to_mark(tensor: Any) -> bool:
    """Mark a storage, which PyTorch does only if it allocated the memory itself."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def _move_to_own_storage(tensor: Any) -> None:
    with torch.inference_mode(tensor.is_inference()):
        moved = torch.empty_like(tensor.detach())
        ask_for_huge_pages(moved.data_ptr(), moved.nbytes)
        tensor.data = moved.copy_(tensor.detach())
