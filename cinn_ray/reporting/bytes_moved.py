"""Counting the bytes that one call of a group has to read and write, for its bandwidth."""

from collections.abc import Sequence
from math import prod

from cinn_ray.dtypes import DType
from cinn_ray.formats.fusion_record import FusionRecord, evaluate_dim
from cinn_ray.graph.ops import OPS


def bytes_moved(record: FusionRecord, point: Sequence[int]) -> float:
    """Return the bytes of each output, and of as much of each input as the outputs can depend on.

    It reads the record itself, so that a group whose ops came from a later release still has a figure. With a type
    of such a release, the figure is 0.
    """
    entries, buffers = record.entries, (*range(len(record.inputs)), *record.outputs)
    if not {entries[number].dtype for number in buffers} <= set(DType):
        return 0
    sizes: list[int] = [prod(evaluate_dim(dim, point) for dim in entry.shape) for entry in entries]
    reached = [size if number in record.outputs else 0.0 for number, size in enumerate(sizes)]
    for number, entry in reversed(list(enumerate(entries))):
        is_movement = entry.op in OPS and OPS[entry.op].movement is not None
        for slot, operand in enumerate(entry.operands):
            # A movement op takes one element for each that it gives, however large its operand is.
            for_each = 1 if is_movement and slot == 0 else max(1, sizes[operand] / max(sizes[number], 1))
            reached[operand] = min(sizes[operand], reached[operand] + for_each * reached[number])
    return sum(reached[number] * DType(entries[number].dtype).size for number in buffers)
