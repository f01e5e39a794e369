"""Random inputs that suit a group's ops, and the bounds that the reference gives for its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from cinn_ray.dtypes import Array, DType, round_to_tf32
from cinn_ray.formats.records import Point
from cinn_ray.fusion.info import Body
from cinn_ray.graph import reference
from cinn_ray.graph.bounds import Bounds
from cinn_ray.graph.node import Node, topological
from cinn_ray.graph.ops import GATHERS
from cinn_ray.symbolic.dims import evaluate_dims
from cinn_ray.tuning.probes import (
    MAX_CHEAP_MULTIPLY_ADDS,
    PERIOD,
    ProbeCase,
    Uniform,
    digest_bounds,
    encode_probe,
    fixed_values,
)


class Draw(NamedTuple):
    """The ranges from which random inputs are drawn."""

    min_float: float
    max_float: float
    min_integer: int
    max_integer: int


# These are tried in turn until the results are informative. Elsewhere `draw` is an index into them.
DRAWS = (Draw(-2.0, 2.0, -9, 9), Draw(0.1, 0.9, 1, 4), Draw(1.1, 3.0, 0, 1), Draw(0.0, 0.0, 0, 0))
SAME_SIGN_DRAW = 1
_MAX_COPIED_BYTES = 4 << 20
_BYTE_SPREAD, _OUTLIER_SHARE = 14, 0.002


@dataclass(frozen=True)
class Case:
    """The inputs of one call of a group, and the bounds within which its outputs must lie."""

    inputs: list[Array]
    expected: list[Bounds] | None  # It is None if an index is out of bounds. A kernel reports it only if used.
    draw: int


def concrete_shapes(nodes: Sequence[Node], body: Body, point: Point) -> list[tuple[int, ...]]:
    sizes = dict(zip(body.symbols, point, strict=True))
    return [tuple(evaluate_dims(node.shape, sizes)) for node in nodes]


def expected_bounds(body: Body, point: Point, inputs: Sequence[Array]) -> list[Bounds] | None:
    """Return the reference's bounds on each output, or None if an index is out of bounds."""
    try:
        return reference.evaluate(
            body.outputs, dict(zip(body.inputs, inputs, strict=True)), dict(zip(body.symbols, point, strict=True))
        )
    except IndexError:
        return None


def make_probe(body: Body, points: Sequence[Point]) -> bytes:
    """Return what a runner would check at these points, in a form that can be stored, or b"" if that shows nothing."""

    def fixed_inputs(body: Body, point: Point, draw: int) -> list[Array]:
        return [fixed_values(rule, seed) for seed, rule in enumerate(_input_rules(body, point, draw))]

    cases = []
    # A server pays for the probe as it starts. The first two points, of ones and of ragged sizes, are always kept.
    cheap = [each for each in points[2:] if _multiply_adds(body, each) <= MAX_CHEAP_MULTIPLY_ADDS]
    for point in (*points[:2], *cheap):
        case = _best_case(body, point, fixed_inputs)
        if case.expected is not None:
            shapes = concrete_shapes(body.outputs, body, point)
            outputs = [(shape, node.dtype) for shape, node in zip(shapes, body.outputs, strict=True)]
            digests = list(map(digest_bounds, case.expected))
            rules = _input_rules(body, point, case.draw)
            cases.append(ProbeCase(point, rules, outputs, digests, _multiply_adds(body, point)))
    has_results = any(prod(shape) for case in cases for shape, _ in case.outputs)
    return encode_probe(cases) if has_results else b""


def _multiply_adds(body: Body, point: Point) -> int:
    """Return the work of the group's first contraction, or 0 if it has none."""
    if not body.contractions:
        return 0
    return prod(evaluate_dims(body.extents, dict(zip(body.symbols, point, strict=True))))


def _best_case(body: Body, point: Point, draw_inputs: Callable[[Body, Point, int], list[Array]]) -> Case:
    """Return the case of the first draw whose results are mostly finite and varied, or else of the best draw."""
    best, best_score = None, -2.0
    for draw in range(len(DRAWS)):
        # A small copy lets go of the block that it came from. A large table would be copied for each shape.
        inputs = [it if it.nbytes > _MAX_COPIED_BYTES else np.array(it) for it in draw_inputs(body, point, draw)]
        expected = expected_bounds(body, point, inputs)
        score = -1.0 if expected is None else min(map(_information, expected))
        if score > best_score:
            best, best_score = Case(inputs, expected, draw), score
        if score > 0.75:
            break
    assert best
    return best


def _input_rules(body: Body, point: Point, draw: int) -> list[Uniform]:
    """Return the distribution of each input under a draw, narrowed so that gather indices stay in bounds."""
    min_float, max_float, min_integer, max_integer = DRAWS[draw]
    index_ranges, rules = _index_ranges(body, point), []
    # A dot may cut a TF32 operand as it likes. One that needs no cutting leaves no room to hide a dropped term.
    is_tf32 = any(node.attrs for node in body.contractions[:1])
    multiplied = _multiplied_bytes(body)
    for node, shape in zip(body.inputs, concrete_shapes(body.inputs, body, point), strict=True):
        if node.dtype.is_float:
            rules.append(Uniform(shape, node.dtype, min_float, max_float, is_tf32))
            continue
        low, high = max(min_integer, int(node.dtype.limits[0])), min(max_integer, int(node.dtype.limits[1]))
        if node in multiplied and not draw:
            low, high = map(int, node.dtype.limits)
        if node in index_ranges:
            valid, (smallest, largest) = index_ranges[node], map(int, node.dtype.limits)
            start = min(max(valid.start, 0 if valid.stop > 0 else smallest), largest)
            low, high = start, max(start, min(valid.stop - 1, largest, start + high if draw else largest))
        rules.append(Uniform(shape, node.dtype, low, high))
    return rules


def _multiplied_bytes(body: Body) -> set[Node]:
    """Return the bytes that a contraction's operands are made from. Only their whole range shows a saturated sum."""
    operands = (operand for dot in body.contractions for operand in dot.inputs)
    return {node for node in topological(operands) if node.dtype in (DType.U8, DType.I8)}


class InputFactory:
    """A runner's seeded source of random inputs."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._floats: tuple[object, Array] = (None, np.empty(0))

    def case(self, body: Body, point: Point) -> Case:
        return _best_case(body, point, self.draw)

    def draw(self, body: Body, point: Point, draw: int) -> list[Array]:
        """Return a group's inputs. Floats are views of one kept block, since making them takes longer than timing."""
        rules = _input_rules(body, point, draw)
        main = max((rule.dtype for rule in rules if rule.dtype.is_float), key=list(DType).index, default=None)
        sizes = [prod(rule.shape) for rule in rules]
        block = self._block(main, draw, sum(sizes) + 64 * len(sizes)) if main else np.empty(0)
        arrays, start = [], 0
        factors = _multiplied_bytes(body) if any(dot.dtype.is_integer for dot in body.contractions) else set()
        for node, rule, size in zip(body.inputs, rules, sizes, strict=True):
            if rule.dtype.is_float:
                values = block[start : start + size]
                start += -(-size // 64) * 64
                values = round_to_tf32(values) if rule.is_tf32 else values
            else:
                period = self._random.integers(int(rule.low), int(rule.high) + 1, min(size, PERIOD))
                if node in factors and not draw:
                    period = self._bell_shaped(period, rule)
                values = np.resize(period.astype(rule.dtype.numpy), size)
            arrays.append(values.astype(rule.dtype.numpy, copy=False).reshape(rule.shape))
        return arrays

    def _bell_shaped(self, uniform: Array, rule: Uniform) -> Array:
        """Return bytes that crowd around the middle, as a model's do, with a few outliers. That decides their speed."""
        usual = np.rint(self._random.normal((rule.low + rule.high) / 2, _BYTE_SPREAD, uniform.size))
        return np.where(self._random.random(uniform.size) < _OUTLIER_SHARE, uniform, usual.clip(rule.low, rule.high))

    def _block(self, dtype: DType, draw: int, size: int) -> Array:
        """Return at least `size` random floats, which are those of the last call if they fit."""
        kind, block = self._floats
        if kind != (dtype, draw) or block.size < size:
            period = self._random.uniform(DRAWS[draw].min_float, DRAWS[draw].max_float, min(size, PERIOD))
            # The block has room to spare, since the next shape is often a little larger.
            block = np.resize(period.astype(dtype.numpy), size + size // 8)
            self._floats = (dtype, draw), block
        return block


def _index_ranges(body: Body, point: Point) -> dict[Node, range]:
    """Return, for each input that indices come from, the values that keep those indices in bounds.

    Constants that are added on the way are allowed for. Other arithmetic is left to the narrower draws.
    """
    ranges: dict[Node, range] = {}
    for user in (node for node in body.nodes if node.op in (*GATHERS, "scatter")):
        (data,) = concrete_shapes(user.inputs[:1], body, point)
        axes = GATHERS[user.op].indexed_axes(user) if user.op in GATHERS else user.attrs[:1]
        size, offsets = min(data[axis] for axis in axes), {user.inputs[1]: 0}
        for node in reversed(topological([user.inputs[1]])):
            for operand in node.inputs:
                offsets.setdefault(operand, offsets[node] + _constant_term(node))
            known = ranges.get(node, range(-offsets[node], size - offsets[node]))
            ranges[node] = range(max(known.start, -offsets[node]), min(known.stop, size - offsets[node]))
    return ranges


def _constant_term(node: Node) -> int:
    """Return the integer that an op adds to its other operand, or 0."""
    if node.dtype.is_float or node.op not in ("add", "sub"):
        return 0
    left, right = (int(operand.value) if operand.op == "const" else 0 for operand in node.inputs)
    return left + right if node.op == "add" else -right


def _information(bounds: Bounds) -> float:
    """Score from 0 to 1 how well an output would show a wrong kernel: it should be finite, and not constant."""
    values = bounds.high.ravel()[:: max(1, bounds.high.size // 4096)]
    if values.size < 2:
        return 1.0 if np.isfinite(values).all() else 0.0
    return float(np.isfinite(values).mean()) * (1.0 if (values != values[0]).any() else 0.5)
