"""The counters that `torch_backend` offers as `stats`."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class BackendStats:
    """Totals over all graphs that this process has compiled. Views and arithmetic on sizes are not counted as ops."""

    compiled: Counter[str] = field(default_factory=Counter)  # These ops run in our kernels.
    left: Counter[str] = field(default_factory=Counter)  # PyTorch runs these ops.
    parts: int = 0  # A part is a run of our ops, which takes one call.
    traced: int = 0  # This many of Dynamo's graphs went through AOTAutograd and were split.
    restored: int = 0  # This many came from the database instead.
    unstored: Counter[str] = field(default_factory=Counter)  # So many cannot be stored, for each reason.
    hits: int = 0
    compiles: int = 0
    eager_calls: int = 0  # PyTorch ran this many calls of a graph or a part in our place.
    too_slow: Counter[str] = field(default_factory=Counter)  # So many calls on a GPU avoided a slow kernel, by reason.
    packs: int = 0  # A part's weights were packed this many times.
    unpacked: Counter[str] = field(default_factory=Counter)  # So many weights were read in place, for each reason.
    copies: Counter[str] = field(default_factory=Counter)  # An input of each type and layout was copied so often.

    def reset(self) -> None:
        vars(self).update(vars(BackendStats()))


stats = BackendStats()
