"""Which kernels a job's models need: each distinct group once, with every bucket that any of its uses reaches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, floor, prod
from typing import TypeAlias

from cinn_ray.formats.buckets import GENERIC, lower_edges
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.records import Point
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.fusion.leaves import Leaf
from cinn_ray.graph.ops import OPS
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.planning.ranges import ranges_of, tunable
from cinn_ray.planning.sampling import Ranges, check_points, reachable_buckets
from cinn_ray.runtime.dispatch import cell_of
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.tuning.task import BucketRequest

# Costs are in the unit of `OpSpec.cost`.
_ACCESS_COST = 4
_MULTIPLY_ADD_COST = 0.5  # Beside these, the ops around a contraction hardly count.
_CALL_COST = 1e4
_NEARBY = 0.25  # A recorded shape is also timed at one whose dims differ by up to this share.
Shapes: TypeAlias = Sequence[tuple[Ranges, float]]  # Each has ranges of some dims, and the weight of such calls.


@dataclass
class Demand:
    """The kernels needed for one FusionInfo: an unsplit group, a leaf of a broadcast tree, or, most often, both."""

    leaves: Sequence[Leaf]  # The last is its first use. The others are earlier siblings, which take precedence.
    constraints: Constraints
    uses: int = 0
    needs_generic: bool = False
    unnamed_share: float = 1.0  # This share of the calls is at shapes that the job does not name.
    weight_bytes: int = 0  # The largest of its models has so many bytes of constant matrices.
    buckets: dict[str, BucketRequest] = field(default_factory=dict)

    @property
    def info(self) -> FusionInfo:
        return self.leaves[-1].described.info

    @property
    def labels(self) -> list[str]:
        """The buckets that need a kernel, with the generic one first."""
        return [GENERIC, *self.buckets] if self.needs_generic else list(self.buckets)

    @property
    def calls(self) -> float:
        """How often it is called at the shapes that the job names."""
        return sum(request.calls for request in self.buckets.values())

    @cached_property
    def cost(self) -> float:
        """About how much time models spend in it, in no unit: at the shapes that the job names, or else at all."""
        body = self.info.body
        if body.contractions:
            per_element = _MULTIPLY_ADD_COST * len(body.contractions)
        else:
            per_element = sum(OPS[node.op].cost for node in body.nodes) + _ACCESS_COST * len(body.inputs + body.outputs)
        has_named_calls = bool(self.calls)

        def in_bucket(label: str, request: BucketRequest) -> float:
            calls = request.calls if has_named_calls else self.uses * self.unnamed_share / len(self.buckets)
            elements = prod(max(edge, 1) for edge in lower_edges(label))
            return calls * (_CALL_COST + per_element * elements)

        return _CALL_COST + sum(in_bucket(label, request) for label, request in self.buckets.items())

    @cached_property
    def check_points(self) -> tuple[Point, ...]:
        return check_points(self.leaves, self.constraints)


def collect_demands(
    models: Sequence[PlannedModel],
    ranges: Ranges | None,
    share: bool = True,
    shapes: Shapes = (),
    all_leaves: bool = False,
) -> list[Demand]:
    """Return a demand for each distinct group and leaf of the models.

    Without ranges, only generic kernels are demanded. Without `share`, each use of a group is a demand of its own. With
    `all_leaves`, a leaf that the ranges do not reach is a demand for nothing.
    """
    demands: dict[tuple[str, object], Demand] = {}
    for number, model in enumerate(models):
        reached: dict[object, list[BucketRequest]] = {}
        own_ranges, weight_bytes = ranges_of(model, ranges or {}), _weight_bytes(model)
        for position, group in enumerate(model.groups):
            user = None if share else (number, position)
            whole = Demand([Leaf((), group.unsplit)], model.constraints)
            whole = demands.setdefault((whole.info.hash, user), whole)
            whole.needs_generic = True
            whole.uses += 1
            for count, leaf in enumerate(group.leaves if ranges is not None else (), start=1):
                described = leaf.described
                use = (described.info.hash, described.dims, tuple(each.conditions for each in group.leaves[:count]))
                if use not in reached:
                    reached[use] = _requests(group.leaves[:count], model, own_ranges, shapes)
                demand = demands.setdefault(
                    (described.info.hash, user), Demand(group.leaves[:count], model.constraints)
                )
                if demand is not whole:
                    demand.uses += 1
                demand.unnamed_share = 0 if shapes else 1
                demand.weight_bytes = max(demand.weight_bytes, weight_bytes)
                for request in reached[use]:
                    _merge(demand.buckets, request)
    return [demand for demand in demands.values() if demand.labels or all_leaves]


def add_traffic(demands: list[Demand], model: PlannedModel, shapes: Sequence[tuple[Mapping[str, int], float]]) -> None:
    """Add the buckets that some shapes fall in, each given with its share of all calls."""
    plan, shares = model.plan, defaultdict[tuple[str, str], float](float)
    busiest: dict[str, dict[str, Mapping[str, int]]] = defaultdict(dict)  # The keys are a hash, then a bucket.
    for dims, share in sorted(shapes, key=lambda shape: -shape[1]):
        sizes = evaluate(plan["formulas"], [dims[name] for name in plan["dims"]])
        for leaf, label in filter(None, (cell_of(step, sizes) for step in plan["steps"] if step["kind"] == "kernel")):
            shares[leaf["fusion_hash"], label] += share
            busiest[leaf["fusion_hash"]].setdefault(label, dims)
    known, weight_bytes = {demand.info.hash: demand for demand in demands}, _weight_bytes(model)
    for leaves in (group.leaves[: count + 1] for group in model.groups for count in range(len(group.leaves))):
        name = leaves[-1].described.info.hash
        for label, dims in list(busiest[name].items()):
            if requests := _requests_around(leaves, model.constraints, dims, label, shares[name, label]):
                if name not in known:
                    known[name] = Demand(leaves, model.constraints, uses=1)
                    demands.append(known[name])
                known[name].weight_bytes = max(known[name].weight_bytes, weight_bytes)
                for request in requests:
                    _merge(known[name].buckets, request)
                del busiest[name][label]


def _weight_bytes(model: PlannedModel) -> int:
    """Add up the model's constant matrices, whose sizes depend on no dim. Of a table, a call reads only a few rows."""
    sizes = evaluate(model.plan["formulas"], [1] * len(model.plan["dims"]))
    return sum(sizes[buffer["bytes"]] for buffer in model.plan["buffers"] if buffer["kind"] == "matrix")


def _requests_around(
    leaves: Sequence[Leaf], constraints: Constraints, dims: Mapping[str, int], label: str, calls: float
) -> list[BucketRequest]:
    """Request a bucket at an odd shape nearby and at the shape itself, if this use of the leaf lies in it."""

    def within(margin: float) -> list[BucketRequest]:
        sizes = {name: tunable(size) for name, size in dims.items()}
        ranges = {name: (ceil(it - abs(it) * margin), floor(it + abs(it) * margin)) for name, it in sizes.items()}
        return [each for each in reachable_buckets(leaves, constraints, ranges) if each.label == label]

    exact = [replace(request, calls=calls) for request in within(0)]
    return within(_NEARBY) + exact if exact else []


def _requests(leaves: Sequence[Leaf], model: PlannedModel, ranges: Ranges, shapes: Shapes) -> list[BucketRequest]:
    """Request the buckets that the ranges reach, and those of the named shapes, which are timed at those shapes."""
    found = {request.label: request for request in reachable_buckets(leaves, model.constraints, ranges)}
    total = sum(weight for _, weight in shapes)
    for sizes, weight in shapes:
        named = (
            reachable_buckets(leaves, model.constraints, {**ranges, **sizes})
            if sizes.keys() & model.plan["dims"]
            else []
        )
        for request in named:
            _merge(found, replace(request, calls=weight / total / len(named)))
    return list(found.values())


def _merge(buckets: dict[str, BucketRequest], request: BucketRequest) -> None:
    """Add a request to `buckets`. If its bucket is there, add up the calls, and time it at the busier shape."""
    known = buckets.setdefault(request.label, request)
    if known is not request and request.calls:
        # A named shape that is too large to time does not keep its bucket from being timed at others.
        takes_over = request.calls > known.calls and (request.fits_memory or not known.fits_memory)
        earlier = known.points[:1] if known.fits_memory == request.fits_memory else ()
        chosen = replace(request, points=tuple(dict.fromkeys(earlier + request.points[-1:]))) if takes_over else known
        buckets[request.label] = replace(chosen, calls=known.calls + request.calls)
