"""Laying a constant K x N matrix out in the `Packing` that a kernel asks for."""

from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from cinn_ray.dtypes import Array, DType, round_to_tf32
from cinn_ray.formats.manifest import Packing
from cinn_ray.runtime.memory import aligned_bytes

_TILE = 256  # A transposition or a rounding goes by squares of this side, which stay in the cache.

PackedWeights: TypeAlias = MutableMapping[Hashable, Any]  # The values are arrays, or a device's allocations.


@dataclass(frozen=True)
class Weights:
    """Access to a model's weights. The functions are the `Source` methods of the same names."""

    read: Callable[[str], Array]
    lend: Callable[[str, int], Iterator[Array]]
    packed: PackedWeights = field(default_factory=dict)  # All plans of a model share these.
    note_packed: Callable[[str, Callable[[], Array]], None] = lambda name, unpack: None
    identify: Callable[[str], Hashable] = lambda name: name  # Weights of one identity have the same values.
    are_deferred: bool = False  # If so, the model runs only as the copies that `with_weights` makes.
    # The plans also share their other constants, but only while one of them holds it, since many fit only one plan.
    shared: MutableMapping[Hashable, Any] = field(default_factory=WeakValueDictionary)


class Layout(NamedTuple):
    """The form of a packed K x N matrix. An interleaved one is packed as a matrix of words."""

    k: int
    n: int
    dtype: DType
    panel: int
    interleave: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.n // self.panel), -(-self.k // self.interleave), self.panel

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.interleave * self.dtype.size

    def view(self, memory: Array) -> Array:
        return memory.view(self.dtype.numpy if self.interleave == 1 else np.uint32).reshape(self.shape)

    def interleaved(self, rows: Array) -> Array:
        """Return some rows of the matrix as `view` takes them. Only the last rows may leave a word unfilled."""
        if self.interleave == 1:
            return rows
        with np.errstate(over="ignore", invalid="ignore"):
            bits = rows.astype(self.dtype.numpy, copy=False).view(f"u{self.dtype.size}")
        if missing := -len(bits) % self.interleave:
            bits = np.pad(bits, [(0, missing), (0, 0)])
        if bits.T.flags.c_contiguous:
            return bits.T.view(np.uint32).T
        words = bits[:: self.interleave].astype(np.uint32)
        for place in range(1, self.interleave):
            words |= np.left_shift(bits[place :: self.interleave], 8 * self.dtype.size * place, dtype=np.uint32)
        return words


def packed_copy(matrix: Array, packing: Packing) -> Array:
    """Return a new array that holds the matrix packed in this way."""
    k, n = matrix.shape
    layout = Layout(k, n, DType(matrix.dtype.name), *packing)
    panels = layout.view(aligned_bytes(layout.bytes))
    pack_columns(layout.interleaved(matrix), 0, panels)
    finish_panels(panels, n)
    return panels


def pack_columns(columns: Array, start: int, panels: Array) -> None:
    """Write columns into a packed matrix from column `start` on, rounding them to its type, to nearest even."""
    (k, count), panel = columns.shape, panels.shape[2]
    number, lane = divmod(start, panel)
    head = min(count, -start % panel)
    whole, tail = divmod(count - head, panel)
    with np.errstate(over="ignore", invalid="ignore"):  # What is too large for the type becomes an infinity.
        if head:
            panels[number, :, lane : lane + head] = columns[:, :head]
            number += 1
        if whole and k:
            _pack_whole_panels(columns[:, head : count - tail], panels[number : number + whole])
        if tail:
            panels[number + whole, :, :tail] = columns[:, count - tail :]


def unpack_columns(
    layout: Layout, panels: Array, start: int, count: int, is_transposed: bool, shape: Sequence[int]
) -> Array:
    """Return the weight that some of the matrix's columns were packed from."""
    numbers, lanes = np.divmod(np.arange(start, start + count), layout.panel)
    rows = np.ascontiguousarray(panels[numbers, :, lanes]).view(layout.dtype.numpy)[:, : layout.k]
    return np.ascontiguousarray(rows if is_transposed else rows.T).reshape(shape)


def finish_panels(panels: Array, n: int, rounding: str | None = None) -> None:
    """Clear the padding after column `n`, and round float32 further if the matrix asks for that."""
    if used := n % panels.shape[2]:
        panels[-1, :, used:] = 0
    if rounding == "tf32":
        values = panels.reshape(-1)
        for start in range(0, values.size, _TILE**2):
            values[start : start + _TILE**2] = round_to_tf32(values[start : start + _TILE**2])


def _pack_whole_panels(columns: Array, panels: Array) -> None:
    """Fill panels from exactly as many columns as they hold, by the fastest copy that their layout allows."""
    count, k, panel = panels.shape
    if columns.strides[1] != columns.itemsize:  # It lies column by column, so each panel's part of it is together.
        panels[...] = columns.T.reshape(count, panel, k).transpose(0, 2, 1)
    elif panel > 1 and columns.dtype == panels.dtype:  # As one element, a row of a panel is copied three times as fast.
        line = np.dtype((np.void, panel * columns.itemsize))
        panels.view(line)[..., 0] = columns.view(line).T
    else:
        across = max(_TILE // panel, 1)
        for row in range(0, k, _TILE):
            for number in range(0, count, across):
                tile = columns[row : row + _TILE, number * panel : (number + across) * panel].astype(panels.dtype)
                panels[number : number + across, row : row + _TILE] = tile.reshape(len(tile), -1, panel).swapaxes(0, 1)
