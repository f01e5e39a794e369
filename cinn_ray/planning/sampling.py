"""The buckets that a model's ranges reach, and concrete shapes to check and time each group at.

Sizes are drawn for the model's own dims and carried through to the group's, so they keep every relation between
those, even the ones that the group's record does not state.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.formats.buckets import UPPER_EDGES, Extent, bucket_label
from cinn_ray.formats.formulas import relation_holds
from cinn_ray.formats.records import Point
from cinn_ray.fusion.info import Body
from cinn_ray.fusion.leaves import Leaf
from cinn_ray.graph.node import Node
from cinn_ray.graph.op_spec import Relation
from cinn_ray.graph.ops import OPAQUES, OPS, Kind
from cinn_ray.limits import GROWTH_BUDGET, MAX_CHECKED_ELEMENTS, MEMORY_BUDGET
from cinn_ray.symbolic import dims
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.symbolic.dims import Dim, evaluate_dims
from cinn_ray.tuning.task import BucketRequest

DEFAULT_RANGE = (1, 512)
_CONTRACTION_GROWTH = 4 * GROWTH_BUDGET  # Large ones are not bound by memory, and a GPU runs them in a millisecond.

_QUICKLY_CHECKED_ELEMENTS = 1 << 17
_MAX_SAMPLES = 1 << 16
_MAX_SAMPLED_SIZES = 1 << 20  # This counts the sizes of all dims together.
_MAX_EXACT = 2.0**52  # Sizes are held as floats.
_RAGGED = (3, 19, 5, 37, 2, 7)
_SMALL_SIZES = (*range(10), 12, 16, 19, 24, 32, 37, 48, 64, 67, 96, 128, 131, 256, 257, 512, 1024, 2049, 4096, 4099)
_SMALL_VALUES = (-3, -1, 0, 1, 2, 5)  # Scalar inputs also get these.

Ranges = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class _Samples:
    """Shapes that a group can be given. Each array has one column for each shape."""

    model_dims: Array
    group_dims: Array
    extents: Array
    bytes: Array
    elements: Array  # This is the size of the largest tensor that the group computes.

    def point(self, column: int) -> Point:
        return tuple(int(size) for size in self.group_dims[:, column])


def reachable_buckets(leaves: Sequence[Leaf], constraints: Constraints, ranges: Ranges) -> list[BucketRequest]:
    """Return a request for each bucket of the last of `leaves` that the ranges reach.

    The other leaves are its earlier siblings, which take their own shapes first.
    """
    symbols = _symbols(leaves[-1])
    # A range given for a dim also binds the dim that it was found to equal.
    given = {
        constraints.resolve(symbol): ranges[symbol.name] for symbol in constraints.symbols if symbol.name in ranges
    }
    limits = {symbol: ranges.get(symbol.name) or given.get(symbol, DEFAULT_RANGE) for symbol in symbols}
    limits |= {
        dim: limit for dim, limit in given.items() if dim not in limits and dims.free_symbols(dim) <= set(symbols)
    }
    exhaustive = prod(limits[symbol][1] - limits[symbol][0] + 1 for symbol in symbols) <= _MAX_SAMPLES
    choices = [
        np.arange(low, high + 1) if exhaustive else _spread(low, high)
        for low, high in (limits[symbol] for symbol in symbols)
    ]
    samples = _sample(leaves, constraints, dict(zip(symbols, combinations(choices), strict=True)), limits)
    if not samples.bytes.size:
        return []
    body = leaves[-1].described.info.body
    growth = _CONTRACTION_GROWTH if body.contractions else GROWTH_BUDGET
    is_affordable = samples.bytes <= min(samples.bytes.min() + growth, MEMORY_BUDGET)
    smallest = samples.point(samples.extents.prod(axis=0).argmin())
    statics = [dims.is_static(extent) for extent in body.extents]
    cells: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for column, cell in enumerate(np.searchsorted(UPPER_EDGES, samples.extents).T.tolist()):
        cells[tuple(cell)].append(column)
    spans = np.array([_signed_log(np.array(limits[symbol])) for symbol in symbols]).reshape(-1, 2)
    requests = []
    for _, members in sorted(cells.items()):
        columns = np.array(members)
        sizes = samples.extents[:, columns[0]]
        label = bucket_label(
            [
                Extent(name, int(size), fixed)
                for name, size, fixed in zip(body.extent_names, sizes, statics, strict=True)
            ]
        )
        affordable = columns[is_affordable[columns]]
        points = _representatives(samples, affordable if affordable.size else columns, spans)
        requests.append(BucketRequest(label, points, fits_memory=bool(affordable.size), smallest=smallest))
    return requests


def check_points(leaves: Sequence[Leaf], constraints: Constraints) -> tuple[Point, ...]:
    """Return small shapes to check the last of `leaves` at, with ragged tails, ones and zeros.

    There are none if even the smallest is too much for the reference.
    """
    symbols = _symbols(leaves[-1])
    count = len(symbols)
    proposals = _proposals(count)
    if long := _sequence_symbols(leaves[-1]):  # Only where both are long does a causal mask leave several blocks.
        proposals.append([131 if symbol in long else 1 for symbol in symbols])
    if any(node.op == "window" for node in leaves[-1].described.info.body.nodes):
        # Strides shrink an image, so deep in a network only a large one still has both a height and a width.
        proposals += [
            [1 if other == one else 128 + 64 * other for other in range(count)] for one in range(min(count, 4))
        ]
    wanted = np.array(proposals, float).reshape(len(proposals), count).T
    grid = np.hstack([wanted, *(combinations([np.array(sizes)] * count) for sizes in ((1, 19), _SMALL_SIZES))])
    if has_scalars := any(map(dims.signed_symbols, symbols)):
        choices = [_SMALL_VALUES if dims.signed_symbols(symbol) else (2, 7, 24) for symbol in symbols]
        grid = np.hstack([grid, combinations(list(map(np.array, choices)))])
    samples = _sample(leaves, constraints, dict(zip(symbols, grid, strict=True)), {})
    sizes = samples.model_dims
    filled = samples.elements[(sizes > 0).all(axis=0)]
    if has_scalars:  # Most values of a slice's ends make it empty, so it is the group's own dims that must vary.
        sizes, filled = samples.group_dims, samples.elements[samples.elements > 0]
        wanted = np.array(_proposals(len(sizes)), float).T
    if not filled.size or filled.min() > MAX_CHECKED_ELEMENTS:
        return ()
    affordable = samples.elements <= max(_QUICKLY_CHECKED_ELEMENTS, min(4 * filled.min(), MAX_CHECKED_ELEMENTS))
    columns = np.flatnonzero(affordable & (samples.bytes <= max(MEMORY_BUDGET, samples.bytes.min())))
    distances = (np.abs(np.log(sizes[:, columns] + 0.01).T - np.log(it + 0.01)).sum(axis=1) for it in wanted.T)
    return tuple(dict.fromkeys(samples.point(columns[distance.argmin()]) for distance in distances))


def _proposals(count: int) -> list[list[int]]:
    """Return sizes for so many dims that every kernel should be checked near."""
    ragged = [_RAGGED[position % len(_RAGGED)] for position in range(count)]
    proposals = [[1] * count, ragged, [7] * count, [24] * count]  # GPUs have other code for multiples of a vector.
    for position in range(min(count, 4)):
        proposals += [
            [size if other == position else rest for other in range(count)]
            for size, rest in ((131, 3), (520, 2), (1, 5), (0, 3))
        ]
    return proposals


def _sequence_symbols(leaf: Leaf) -> set[Dim]:
    """Return the model's dims that count the queries and keys of attention. Other groups have none."""
    body = leaf.described.info.body
    if len(body.contractions) < 2:
        return set()
    meanings = dict(zip(body.symbols, leaf.described.dims, strict=True))
    return {symbol for extent in body.extents[1:3] for symbol in dims.free_symbols(dims.substitute(extent, meanings))}


def _symbols(leaf: Leaf) -> list[Dim]:
    """Return the model's dims that a leaf's own dims and conditions depend on."""
    used = [*leaf.described.dims, *(side for condition in leaf.conditions for side in condition)]
    return list(dict.fromkeys(symbol for dim in used for symbol in sorted(dims.free_symbols(dim), key=str)))


def _spread(low: int, high: int) -> Array:
    """Return sizes about a fifth apart, with both ends, round numbers and their neighbours."""
    if low < 0:
        return np.concatenate([-_spread(max(-high, 1), -low)[::-1], _spread(0, high) if high >= 0 else []])
    rounds = [base * 2**power + step for power in range(high.bit_length()) for base in (1, 3) for step in (-1, 0, 1)]
    sizes = np.unique([low, high, *rounds, *np.geomspace(max(low, 1), max(high, 1), 4 * high.bit_length()).round()])
    return np.asarray(sizes[(low <= sizes) & (sizes <= high)])


def _signed_log(sizes: Array) -> Array:
    return np.asarray(np.sign(sizes) * np.log2(np.abs(sizes) + 1))


def combinations(choices: Sequence[Array]) -> Array:
    """Return all combinations as columns, or if they are too many a seeded sample that holds the corners."""
    if prod(map(len, choices)) <= _MAX_SAMPLES:
        # The order is that of numpy.meshgrid, which takes at most 32 axes.
        columns, rows = np.arange(prod(map(len, choices))), {}
        shape = len(choices), len(columns)
        for axis in sorted(range(len(choices)), key=lambda axis: 1 - axis if axis < 2 else axis, reverse=True):
            columns, digits = np.divmod(columns, len(choices[axis]))
            rows[axis] = choices[axis][digits]
        return np.array([rows[axis] for axis in range(len(choices))], float).reshape(shape)
    random = np.random.default_rng(0)
    # Some picks lie outside [0, 1] and are clipped to the ends. In half of the columns all dims move together.
    places = random.uniform(-0.15, 1.15, (len(choices), min(_MAX_SAMPLES, _MAX_SAMPLED_SIZES // len(choices) + 1)))
    places[:, ::2] = np.where(places[:, ::2] < 0, 0, places[0, ::2] + random.normal(0, 0.03, places[:, ::2].shape))
    picks = (np.clip(row, 0, 1) * (len(sizes) - 1) for row, sizes in zip(places, choices, strict=True))
    return np.array([sizes[pick.round().astype(int)] for pick, sizes in zip(picks, choices, strict=True)], float)


def _sample(
    leaves: Sequence[Leaf], constraints: Constraints, sizes: dict[Dim, Array], limits: Mapping[Dim, tuple[int, int]]
) -> _Samples:
    """Keep those columns of `sizes` that reach the last leaf, lie within the limits and meet every requirement."""
    *earlier, leaf = leaves
    body, count = leaf.described.info.body, max(map(len, sizes.values()), default=1)

    def columns(wanted: Sequence[Dim], at: Mapping[Dim, Array]) -> Array:
        at = {symbol: at[symbol] for dim in wanted for symbol in dims.free_symbols(dim)}
        return np.array([np.broadcast_to(value, count) for value in evaluate_dims(wanted, at)], float).reshape(
            -1, count
        )

    def holds(relation: str, left: Dim, right: Dim, at: Mapping[Dim, Array]) -> Array:
        return np.asarray(relation_holds(relation, *columns([left, right], at)))

    def is_visible(*sides: Dim) -> bool:
        return all(dims.free_symbols(side) <= sizes.keys() for side in sides)

    for condition in reversed(leaf.conditions):  # Random sizes would hardly ever be equal by themselves.
        free, other = sorted(condition, key=dims.is_symbol, reverse=True)
        if dims.is_symbol(free):
            sizes[free] = columns([other], sizes)[0]
    keep = np.ones(count, bool)
    for left, right in leaf.conditions:
        keep &= holds("equal", left, right, sizes)
    for sibling in earlier:
        if all(is_visible(*condition) for condition in sibling.conditions):
            keep &= ~np.all([holds("equal", *condition, sizes) for condition in sibling.conditions], axis=0)
    for each in constraints.requirements:
        if is_visible(each.left, each.right):
            keep &= holds(each.relation, each.left, each.right, sizes)
    for dim, (low, high) in limits.items():
        keep &= holds("at_most", low, dim, sizes) & holds("at_most", dim, high, sizes)
    own = dict(zip(body.symbols, columns(leaf.described.dims, sizes), strict=True))
    for relation, left, right in {each for node in body.nodes for each in _requirements(node)}:
        if left != right or relation == "differ":
            keep &= holds(relation, left, right, own)
    total, elements = _footprint(body)
    total_bytes = columns([total], own)[0]
    keep &= total_bytes < _MAX_EXACT
    return _Samples(
        model_dims=columns(list(sizes), sizes)[:, keep],
        group_dims=columns(body.symbols, own)[:, keep],
        extents=columns(body.extents, own)[:, keep],
        bytes=total_bytes[keep],
        elements=columns(elements, own).max(axis=0)[keep],
    )


def _footprint(body: Body) -> tuple[Dim, list[Dim]]:
    """Return the bytes of a group's buffers, and the element counts of the tensors that it computes."""
    total = sum(dims.product([*node.shape, node.dtype.size]) for node in (*body.inputs, *body.outputs))
    computed = [node for node in body.nodes if node.op != "input"] + list(body.outputs)
    return total, list({dims.product(node.shape) for node in computed})


def _requirements(node: Node) -> Iterator[Relation]:
    """Yield what the dims must satisfy for an op to stay within its operands."""
    yield from (("at_most", 0, dim) for dim in node.shape if not dims.is_static(dim))
    spec = OPS[node.op]
    if spec.movement:
        yield from spec.movement.requirements(node)
    elif node.op in OPAQUES:
        yield from OPAQUES[node.op].requirements(node)
    elif spec.kind is Kind.ELEMENTWISE:
        for operand in node.inputs:
            yield from (("equal", own, theirs) for own, theirs in zip(node.shape, operand.shape, strict=True))
    elif node.op in ("argmax", "argmin"):
        yield "at_most", 1, node.inputs[0].shape[node.attrs[0]]


def _representatives(samples: _Samples, columns: Array, spans: Array) -> tuple[Point, ...]:
    """Choose a bucket's shapes to time: an odd one in its lower half and a round one in its upper.

    Neither has a dim far ahead of the others. `spans` holds the logarithms of each dim's range.
    """
    extents, sizes = np.log2(samples.extents[:, columns] + 1), samples.model_dims[:, columns]
    low, high = extents.min(axis=1, keepdims=True), extents.max(axis=1, keepdims=True)
    progress = (_signed_log(sizes) - spans[:, :1]) / np.maximum(spans[:, 1:] - spans[:, :1], 1)
    lopsided = 4 * progress.std(axis=0) if len(sizes) else 0
    empty = 100 * (sizes == 0).sum(axis=0)
    not_odd, not_round = (sizes % 2 == 0).sum(axis=0), ((sizes > 8) & (sizes % 8 != 0)).sum(axis=0)
    scores = (
        np.abs(extents - (low + place * (high - low))).sum(axis=0) + lopsided + empty + misfit
        for place, misfit in ((0.3, not_odd), (0.8, not_round))
    )
    return tuple(dict.fromkeys(samples.point(columns[score.argmin()]) for score in scores))
