"""Laying constant matrices out in panels, at load."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from cinn_ray.dtypes import PANEL, Array


class Layout(NamedTuple):
    depth: int
    width: int
    is_transposed: int  # Whether the source holds it column by column.


PackedWeights: TypeAlias = dict[tuple[str, Layout], Array]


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


@dataclass(frozen=True)
class Weights:
    """A model's, as a `Source` gives them."""

    read: Callable[[str], Array]
    lend: Callable[[str], AbstractContextManager[Array]]
    packed: PackedWeights = field(default_factory=dict)  # All plans of a model share these.

    def in_panels(self, name: str, layout: Layout, memory: Array) -> Array:
        """`memory` stays untouched, and so takes no pages, if the weight is packed already."""
        if (name, layout) not in self.packed:
            with self.lend(name) as values:
                pack(values, layout, memory)
            self.packed[name, layout] = memory
        return self.packed[name, layout]
