"""The keys and values that a CPU's micro-kernels read where they lie, for the few queries of decoding."""

from typing import NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Expr, var
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Tile
from cinn_ray.lowering.contraction.description import Attention

_MAX_LANES = 16
_KEY, _TERM = var("cached_key"), var("cached_term")


class Cache(NamedTuple):
    """Where the first key and the first value of a matrix lie, and how far apart the next ones are."""

    keys: Tile
    values: Tile


def find_cache(attention: Attention) -> Cache | None:
    """Return the keys and values if each is stored as a run of whole vectors, and nothing is done to it on the way."""
    in_vectors = all(size and size % _MAX_LANES == 0 for size in map(index.as_int, (attention.k, attention.n)))
    if attention.is_square or attention.operands.accumulator is not DType.F32 or not in_vectors:
        return None
    keys, values = _as_rows(attention.b(_TERM, _KEY)), _as_rows(attention.value(_KEY, _TERM))
    return Cache(keys, values) if keys and values else None


def from_key(rows: Tile, key: Expr) -> Tile:
    """Return the same keys or values, starting at the one with this number."""
    return Tile(rows.buffer, index.add(rows.offset, index.mul(key, rows.stride)), rows.stride)


def _as_rows(element: Expr) -> Tile | None:
    """Return where an operand lies if its element is a plain load, with one contiguous row for each key."""
    if element.op == "cast" and element.args[0].dtype.is_half:
        (element,) = element.args
    if element.op != "load" or element.args[1] is not TRUE or index.stride(element.args[0], _TERM) is not ONE:
        return None
    stride = index.stride(element.args[0], _KEY)
    first = index.substitute(element.args[0], {_KEY: ZERO, _TERM: ZERO})
    return Tile(element.attr, first, stride) if stride else None
