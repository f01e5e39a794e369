"""A planned model from its stored plan, so that it can be tuned without its file."""

from collections import Counter
from collections.abc import Mapping

from cinn_ray.fusion.info import Described, FusionInfo
from cinn_ray.fusion.leaves import Leaf
from cinn_ray.planning.planner import PlannedGroup, PlannedModel
from cinn_ray.runtime.plan import Plan, Variant, kernel_steps
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.symbolic.dims import from_formulas


def restore_model(
    label: str, key: str, constants: Mapping[str, str], plan: Plan, revision: int, records: Mapping[str, str]
) -> PlannedModel:
    """`records` holds that of each of the plan's groups and leaves, by hash."""
    constraints, infos = Constraints(), {name: FusionInfo(text) for name, text in records.items()}
    rows = from_formulas(plan["formulas"], [constraints.declare(name) for name in plan["dims"]])
    for relation, left, right, _ in plan["requirements"]:
        constraints.require(relation, rows[left], rows[right])

    def leaf(variant: Variant) -> Leaf:
        described = Described(infos[variant["fusion_hash"]], (), (), tuple(rows[row] for row in variant["dims"]))
        return Leaf(tuple((rows[left], rows[right]) for left, right in variant["conditions"]), described)

    groups = [
        PlannedGroup(leaf(step["generic"]).described, list(map(leaf, step["leaves"])), ())
        for step in kernel_steps(plan)
    ]
    products = Counter("MatMul" for step in plan["steps"] if step["kind"] == "matmul")
    return PlannedModel(label, key, dict(constants), plan, groups, constraints, products, revision)
