"""The memory of a part's outputs on the CPU, which its next call takes again if nothing else holds it by then."""

import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from cinn_ray.runtime.cpu.allocator import trim_by_the_clock
from cinn_ray.runtime.memory import MIN_POOLED_BYTES, SPARE_BYTES
from cinn_ray.util.pages import ask_for_huge_pages

OutputType: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], Any]  # This is a shape, strides and a dtype.

_MAX_KEPT_BYTES = 1 << 29  # All parts together keep no more.
_kept_bytes: dict[int, int] = {}  # This goes by the id of each OutputStorages.


class OutputStorages:
    """Keeps the large storages of a part's last call. malloc would give their pages back between training steps."""

    def __init__(self) -> None:
        self._last: list[tuple[Sequence[OutputType], dict[int, Any]]] = []  # Whoever pops the one entry owns it.
        self._is_used = False
        self.trimmed_at = time.monotonic()
        weakref.finalize(self, _kept_bytes.pop, id(self), None).atexit = False

    def empty(self, types: Sequence[OutputType]) -> list[Any]:
        """Return new tensors of these types. Storages are taken again only for the very same list."""
        try:
            last_types, storages = self._last.pop()
        except IndexError:
            last_types, storages = (), {}
        is_repeated = last_types is types
        if not is_repeated:
            storages.clear()
        tensors = []
        for at, (shape, strides, dtype) in enumerate(types):
            if at in storages and _is_idle(storages, at):
                tensors.append(torch.empty(0, dtype=dtype, device="cpu").set_(storages[at][0], 0, shape, strides))
                continue
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            if tensor.nbytes >= MIN_POOLED_BYTES:
                ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
                storages[at] = tensor.untyped_storage(), tensor.nbytes
            tensors.append(tensor)
        if is_repeated or self._may_keep(sum(size for _, size in storages.values())):
            self._last[:], self._is_used = [(types, storages)], True
        return tensors

    def trim(self) -> None:
        """Let the storages go unless a call has come since the last time."""
        if not self._is_used:
            self._last.clear()
            _kept_bytes.pop(id(self), None)
        self._is_used, self.trimmed_at = False, time.monotonic()

    def _may_keep(self, size: int) -> bool:
        _kept_bytes.pop(id(self), None)
        total = size + sum(_kept_bytes.copy().values())
        if not size or total > _MAX_KEPT_BYTES:
            return False
        _kept_bytes[id(self)] = size
        if total > SPARE_BYTES:
            trim_by_the_clock(self)
        return True


def _is_idle(storages: dict[int, Any], at: int) -> bool:
    """Return whether no tensor, variable or other process holds a storage, and it is as we made it."""
    if sys.getrefcount(storages[at][0]) > 2:  # Its entry holds it, and so does that call.
        return False
    storage, size = storages[at]
    is_unchanged = storage.nbytes() == size and storage.resizable() and not storage.is_shared()
    return bool(is_unchanged and torch._C._storage_Use_Count(storage._cdata) == 1)
