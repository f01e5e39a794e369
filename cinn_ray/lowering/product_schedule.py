"""The schedule of a group with a matrix product."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ProductSchedule:
    # The most rows, and panels of 16 columns, that are added up in registers. Fewer rows take more panels.
    tile_rows: int = 6
    tile_panels: int = 1
    # The most rows and columns of a block, which goes through the whole group while it is in cache.
    block_rows: int = 96
    block_columns: int = 384
    # The most terms that are added in registers in one go. It alone decides how a product rounds.
    depth: int = 384
    # Blocks shrink until there are this many, if they stay worth a thread's while.
    tasks: int = 16
    threads: bool = True
    # Copy the left operand's block even where it could be read in place.
    copy_left: bool = False
    # Between two products: rows taken through all nests together, and which values are stored.
    rows: int = 8
    keep: Literal["none", "costly", "most", "all"] = "most"
    # Vectors in flight in the ops around the products.
    unroll: int = 2
    # Divide by what a row does not change through its reciprocal. The quotients have the same bits.
    reciprocals: bool = True
