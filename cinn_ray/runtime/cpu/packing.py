"""Laying constant matrices out in panels, at load."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.units import PANEL

LendWeight: TypeAlias = Callable[[str], AbstractContextManager[Array]]


class Layout(NamedTuple):
    depth: int
    width: int
    is_transposed: int  # Whether the source holds it column by column.


def pack(source: Array, layout: Layout, memory: Array) -> None:
    """Element (k, n) goes to [n // PANEL, k, n % PANEL], and the last panel is filled up with zeros."""
    depth, width, is_transposed = layout
    values, panels = source.reshape(-1).view(np.float32), memory.view(np.float32).reshape(-1, depth, PANEL)
    matrix = values.reshape(width, depth).T if is_transposed else values.reshape(depth, width)
    whole, rest = divmod(width, PANEL)
    if is_transposed:
        panels[:whole] = matrix.T[: whole * PANEL].reshape(whole, PANEL, depth).transpose(0, 2, 1)
    elif whole:  # As one element, a row of a panel is copied three times as fast.
        line = np.dtype((np.void, PANEL * values.itemsize))
        panels[:whole].view(line)[..., 0] = matrix[:, : whole * PANEL].view(line).T
    if rest:
        panels[whole, :, :rest], panels[whole, :, rest:] = matrix[:, whole * PANEL :], 0


class PackedWeights:
    """Those of one model, which all of its plans share."""

    def __init__(self, lend: LendWeight) -> None:
        self._lend = lend
        self._packed: dict[tuple[str, Layout], Array] = {}

    def get(self, name: str, layout: Layout, memory: Array) -> Array:
        """`memory` stays untouched, and so takes no pages, if the weight is packed already."""
        if (name, layout) not in self._packed:
            with self._lend(name) as values:
                pack(values, layout, memory)
            self._packed[name, layout] = memory
        return self._packed[name, layout]
