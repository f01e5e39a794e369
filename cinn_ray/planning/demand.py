"""Which kernels a job's models need: each distinct group once, with every bucket that any of its uses reaches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cinn_ray.fusion.info import FusionInfo
from cinn_ray.fusion.leaves import Leaf
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.planning.sampling import Ranges, check_points, reachable_buckets
from cinn_ray.records import Point
from cinn_ray.symbolic.buckets import GENERIC
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.tuning.task import BucketRequest


@dataclass
class Demand:
    """For one FusionInfo: an unsplit group, a leaf of a broadcast tree, or, most often, both."""

    leaves: Sequence[Leaf]  # Its first use, after that one's earlier siblings.
    constraints: Constraints
    uses: int = 0
    needs_generic: bool = False
    buckets: dict[str, BucketRequest] = field(default_factory=dict)

    @property
    def info(self) -> FusionInfo:
        return self.leaves[-1].described.info

    @property
    def labels(self) -> list[str]:
        return [GENERIC] * self.needs_generic + list(self.buckets)

    @cached_property
    def check_points(self) -> tuple[Point, ...]:
        return check_points(self.leaves, self.constraints)


def collect_demands(models: Sequence[PlannedModel], ranges: Ranges | None, share: bool = True) -> list[Demand]:
    """Without ranges, generic kernels only. Without `share`, each use of a group is a demand of its own."""
    demands: dict[tuple[str, object], Demand] = {}
    for number, model in enumerate(models):
        reached: dict[object, list[BucketRequest]] = {}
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
                    reached[use] = reachable_buckets(group.leaves[:count], model.constraints, ranges or {})
                demand = demands.setdefault(
                    (described.info.hash, user), Demand(group.leaves[:count], model.constraints)
                )
                demand.uses += demand is not whole
                demand.buckets = {request.label: request for request in reached[use]} | demand.buckets
    return [demand for demand in demands.values() if demand.labels]
