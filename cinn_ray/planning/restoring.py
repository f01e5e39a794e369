"""A planned model from its stored plan, so that it can be tuned without its file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cinn_ray.formats.plan import KernelCall, Plan, kernel_steps, signed_dims
from cinn_ray.fusion.info import Described, FusionInfo
from cinn_ray.fusion.leaves import Leaf
from cinn_ray.planning.plan_builder import PlannedGroup
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.symbolic.constraints import Constraints
from cinn_ray.symbolic.dims import FormulaTable, from_formulas


def restore_model(
    label: str, key: str, constants: Mapping[str, str], plan: Plan, revision: int, records: Mapping[str, str]
) -> PlannedModel:
    """Rebuild a planned model from its plan. `records` holds that of each group and leaf, by hash."""
    constraints, infos = Constraints(), {name: FusionInfo(text) for name, text in records.items()}
    signed = signed_dims(plan["inputs"])
    rows = from_formulas(plan["formulas"], [constraints.declare(name, name in signed) for name in plan["dims"]])
    for relation, left, right, _ in plan["requirements"]:
        constraints.require(relation, rows[left], rows[right])

    def leaf(call: KernelCall) -> Leaf:
        described = Described(infos[call["fusion_hash"]], (), (), tuple(rows[row] for row in call["dims"]))
        return Leaf(tuple((rows[left], rows[right]) for left, right in call["conditions"]), described)

    groups = [
        PlannedGroup(leaf(step["generic"]).described, list(map(leaf, step["leaves"])), ())
        for step in kernel_steps(plan)
    ]
    library_ops = sum((Counter(partition["ops"]) for partition in plan.get("pieces", ())), Counter[str]())
    return PlannedModel(label, key, dict(constants), plan, groups, constraints, library_ops, revision)


def freeze_model(model: PlannedModel) -> dict[str, Any]:
    """Return a planned model as JSON, for a job's archive.

    It adds which dims were found to be equal: a plan does not say, and a range for one binds the other.
    """
    table = FormulaTable(model.constraints.symbols)
    replacements = [(table.row(old), table.row(new)) for old, new in model.constraints.replacements.items()]
    names = "label", "key", "constants", "plan", "revision", "ranges", "own_ranges"
    return {name: getattr(model, name) for name in names} | {
        "records": list(model.records),
        "equal": [table.rows, replacements],
    }


def thaw_model(frozen: Mapping[str, Any]) -> PlannedModel:
    """Rebuild a planned model from what `freeze_model` returned."""
    records = {FusionInfo(text).hash: text for text in frozen["records"]}
    model = restore_model(
        frozen["label"], frozen["key"], frozen["constants"], frozen["plan"], frozen["revision"], records
    )
    formulas, replacements = frozen["equal"]
    rows = from_formulas(formulas, model.constraints.symbols)
    model.constraints.replacements = {rows[old]: rows[new] for old, new in replacements}
    ranges, own_ranges = (
        {name: (low, high) for name, (low, high) in frozen[key].items()} for key in ("ranges", "own_ranges")
    )
    return replace(model, ranges=ranges, own_ranges=own_ranges)
