"""Which of a part's parameters are packed, and for which of the modules that share its graph."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cinn_ray.dtypes import Array
from cinn_ray.errors import MissError
from cinn_ray.frontends.torch.parts import is_small
from cinn_ray.frontends.torch.tensors import DTYPES
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.packing import PackedWeights, Weights
from cinn_ray.torch_compile.stats import stats
from cinn_ray.torch_compile.watching import Inspector, Snapshot, address_of, memory_at

_MIN_USES = 4  # Weights that change after fewer calls than this did not repay their packing.
_MAX_WASTED_PACKS = 3  # After so many such packs in a row, the weights that changed are read in place.
_FIRST_REVIEW = 16  # After so many calls, we look whether the weights that are read in place have settled.

_Key = tuple[int, ...]
# All graphs share packed matrices by their values, since one module has a graph for each case that Dynamo tells apart.
_matrices: PackedWeights = weakref.WeakValueDictionary()


@dataclass
class _Usage:
    """The values that some weights were packed with, and the number of calls that this has served."""

    digests: dict[int, bytes]
    calls: int = 0


@dataclass
class _Packed:
    """A model with the weights of one module."""

    model: CpuModel
    usage: _Usage
    snapshot: Snapshot
    storages: list[Any]  # These are weak references, whose callbacks drop the model.


class PackedModels:
    """Gives a part the model for the weights of each call, and packs those when they are new or have changed.

    A weight that could change unnoticed, or that keeps changing, is made an input of another plan instead.
    """

    def __init__(self, weights: Sequence[int], load: Callable[[Sequence[int]], CpuModel | None]) -> None:
        """`load` gives the model whose weights are the inputs at some positions, or None if it fails to compile."""
        self._all, self._load = weights, load
        self._positions = list(weights)  # These are packed for now.
        self._packed: dict[_Key, _Packed] = {}
        self._dropped: _Usage | None = None  # This is of the last model that went because its weights were freed.
        self._wasted_packs = 0
        self._in_place: dict[int, bytes] = {}  # This has the digest that each other weight had at the last review.
        self._review_interval = self._calls_until_review = _FIRST_REVIEW
        self._lock = threading.RLock()

    def model_for(self, values: Sequence[Any]) -> CpuModel | None:
        """Return a model whose weights have the values that these inputs have now."""
        if self._in_place:
            self._calls_until_review -= 1
            if self._calls_until_review <= 0:
                with self._lock:
                    self._review(values)
        tensors = list(map(values.__getitem__, self._positions))
        packed = self._packed.get(_key(tensors))
        if not packed or not packed.snapshot.matches(tensors):
            with self._lock:
                packed = self._refresh(values)
            if not packed:
                return None
        packed.usage.calls += 1
        return packed.model

    def _refresh(self, values: Sequence[Any]) -> _Packed | None:
        inspector = Inspector()
        digests = {at: inspector.digest(at, values[at]) for at in self._positions}
        if inspector.refusals:
            stats.unpacked.update(inspector.refusals.values())
            self._read_in_place(dict.fromkeys(inspector.refusals, b""))
            return self._refresh(values)
        tensors = [values[at] for at in digests]
        old = self._packed.get(key := _key(tensors))
        if old and old.usage.digests == digests and old.snapshot.matches(tensors):  # A pointer was taken only to read.
            return old
        changed = self._changing(old.usage if old else self._dropped, digests)
        if changed and self._can_read_in_place(changed):
            stats.unpacked["it keeps changing"] += len(changed)
            self._read_in_place(changed)
            return self._refresh(values)
        # Loading may take seconds, and what another thread or process writes meanwhile must show in the next call.
        snapshot, drop = Snapshot(tensors, list(digests.values())), _dropping(self, key)
        if not (template := self._load(self._positions)):
            return None
        storages = [weakref.ref(tensor.untyped_storage(), drop) for tensor in tensors]
        packed = _Packed(template.with_weights(_as_weights(values, digests)), _Usage(digests), snapshot, storages)
        self._packed[key], self._dropped = packed, None
        if tensors:
            stats.packs += 1
        return packed

    def _changing(self, old: _Usage | None, digests: dict[int, bytes]) -> dict[int, bytes]:
        """Count a pack that replaces `old`. Return the new digests of what changed, if that happens too often."""
        self._wasted_packs = self._wasted_packs + 1 if old and old.calls < _MIN_USES else 0
        if not old or self._wasted_packs < _MAX_WASTED_PACKS:
            return {}
        # Where only the addresses changed, the tensors are made anew for each call.
        return {at: new for at, new in digests.items() if old.digests.get(at) != new} or digests

    def _can_read_in_place(self, changed: dict[int, bytes]) -> bool:
        """Load the plan that it takes. Packing again is right too, so a miss is no error."""
        try:
            return bool(self._load([at for at in self._positions if at not in changed]))
        except MissError:
            return False

    def _read_in_place(self, digests: dict[int, bytes]) -> None:
        self._in_place |= digests
        self._calls_until_review = self._review_interval
        self._choose_positions()

    def _review(self, values: Sequence[Any]) -> None:
        """Pack again if all that is read in place is as it was at the last review. Any less would be another plan."""
        inspector = Inspector()
        digests = {at: inspector.digest(at, values[at]) for at in self._in_place}
        watched = {at: digest for at, digest in digests.items() if digest}
        if watched and all(self._in_place[at] == digest for at, digest in watched.items()):
            self._in_place = dict.fromkeys(inspector.refusals, b"")
            self._review_interval *= 2  # So weights that come and go cost less and less.
            self._choose_positions()
        else:
            self._in_place = digests
        self._calls_until_review = self._review_interval

    def _choose_positions(self) -> None:
        self._positions = [at for at in self._all if at not in self._in_place]
        self._packed, self._dropped, self._wasted_packs = {}, None, 0

    def _drop(self, key: _Key) -> None:
        if packed := self._packed.pop(key, None):
            self._dropped = packed.usage


def _key(tensors: Sequence[Any]) -> _Key:
    return *map(id, map(torch.Tensor.untyped_storage, tensors)), *map(torch.Tensor.storage_offset, tensors)


def _dropping(models: PackedModels, key: _Key) -> Callable[[Any], None]:
    """Return the callback for a storage that is freed. It holds the models weakly, so they go with their graph."""
    method = weakref.WeakMethod(models._drop)

    def drop(_: Any) -> None:
        if bound := method():
            bound(key)

    return drop


def _as_weights(values: Sequence[Any], digests: dict[int, bytes]) -> Weights:
    """Return access to the weights that holds no tensor. Kernels may read a large one where it lies."""
    arrays, identities = {}, {}
    for at, digest in digests.items():
        tensor = values[at]
        array = np.frombuffer(memory_at(address_of(tensor), tensor.nbytes), DTYPES[tensor.dtype].numpy)
        arrays[f"x{at}"], identities[f"x{at}"] = array.copy() if is_small(tensor) else array, (digest, tensor.dtype)

    def lend(name: str, rows: int) -> Iterator[Array]:
        yield arrays[name].reshape(rows, -1)

    return Weights(arrays.__getitem__, lend, _matrices, identify=identities.__getitem__)
