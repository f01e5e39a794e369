"""A GPU schedule: the choices that change a kernel's speed and never its meaning."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Limits:
    warp: int
    most_threads: int
    shared_bytes: int


@dataclass(frozen=True)
class GpuSchedule:
    """A row is what one result of a reduction is made from. A team is the threads that share a row."""

    # In a block, which takes threads // team rows side by side.
    threads: int = 256
    # Up to a warp, a team reduces by shuffles; a larger one goes through shared memory. 0 leaves `team`, `held` and
    # `split` to follow from the group's static sizes.
    team: int = 0
    # The most elements of a row that each thread keeps in registers. With 0 the row is read again for each nest.
    held: int = 0
    # With held rows, which values that several nests need are kept, where the rest are computed again.
    keep: Literal["none", "costly", "most", "all"] = "all"
    # Bytes in one access to memory; 0 for one element at a time.
    vector_bytes: int = 16
    # Rows that a team takes one after another. Without a reduction: accesses that a thread has in flight.
    repeat: int = 1
    # Accesses in flight along a row that is not held.
    unroll: int = 4
    # Rows are cut into parts for several blocks until the grid has about this many.
    split: int = 1
    # The side of the tiles that a transposition goes through in shared memory; 0 for none.
    tile: int = 32


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
