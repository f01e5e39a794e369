"""Planning a job's models, and matching the dims that the job names with theirs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cinn_ray.errors import ModelError, UsageError, suggest
from cinn_ray.errors.quoting import with_margin
from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import PlannedModel, plan_model
from cinn_ray.planning.ranges import check_signs
from cinn_ray.planning.specializations import plan_specializations
from cinn_ray.warming.job import Job
from cinn_ray.warming.options import Ranges


def plan_models(job: Job) -> tuple[list[list[PlannedModel]], list[str]]:
    """Return the plans of each model, and the errors of those that cannot be compiled, which get no plans.

    Raise if no model can be compiled.
    """
    plans, errors = [], []
    for model, own in job.models_with_settings:
        try:
            if isinstance(model, PlannedModel):
                plans.append([model])
            else:
                source = open_model(model, job.fallback, job.denied_ops, own["precision"])
                planned = plan_specializations(source, job.values) + list(map(plan_model, source.variants()))
                plans.append(_with_own_ranges(planned, own["dims"]))
        except ModelError as error:
            plans.append([])
            errors.append(str(error))
    if errors and not any(plans):
        raise ModelError(with_margin("\n".join(errors)))
    unused = job.values.keys() - {name for some in plans for plan in some for name in plan.constants}
    if unused and plans and not errors:
        raise UsageError(f"No model has an input {min(unused, key=str)!r} that decides a shape, so it takes no value.")
    return plans, errors


def _with_own_ranges(plans: list[PlannedModel], ranges: Ranges) -> list[PlannedModel]:
    """Give one model's plans the ranges that the job file names for it alone."""
    if not ranges:
        return plans
    own = without_aliases(Job(ranges=ranges), plans)
    dim_names(plans, own, is_complete=True)
    return [replace(plan, own_ranges=own.ranges) for plan in plans]


def without_aliases(job: Job, models: Sequence[PlannedModel]) -> Job:
    """Give the range of a placeholder such as "?" to each dim that it stands for, unless that has its own.

    An axis of a computed tensor stands for no dim if its size follows from the inputs. It is a dim only while its op
    runs in the fallback, and a job file must outlive that.
    """
    aliases: dict[str, list[str]] = {}
    named = {*job.ranges, *(name for sizes, _ in job.shapes for name in sizes)}
    for name in named.difference(*(model.plan["dims"] for model in models)):
        tensor, _, axis = name.rpartition(".")
        if axis.isdecimal() and any(tensor in model.computed_tensors for model in models):
            aliases[name] = []
    for model in models:
        for alias, names in model.dim_aliases.items():
            aliases.setdefault(alias, []).extend(name for name in names if name in model.plan["dims"])

    def spell_out(ranges: Mapping[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
        shared = {name: ends for alias, ends in ranges.items() for name in aliases.get(alias, ())}
        return shared | {name: ends for name, ends in ranges.items() if name not in aliases}

    shapes = tuple((spell_out(sizes), weight) for sizes, weight in job.shapes)
    return replace(job, ranges=spell_out(job.ranges), shapes=shapes)


def dim_names(models: Sequence[PlannedModel], job: Job, is_complete: bool) -> list[str]:
    """Return the names of the models' dynamic dims, and raise if the job names any other.

    Unless `is_complete`, some of the job's models could not be read, and an unknown name may be one of theirs.
    """
    names = list(dict.fromkeys(name for model in models for name in model.plan["dims"]))
    for name in (*job.ranges, *(name for sizes, _ in job.shapes for name in sizes)):
        if name not in names and is_complete:
            owner = f"{models[0].label} has no" if len(models) == 1 else "No model has a"
            listing = f"The dynamic dims are {', '.join(names)}." if names else "All dims are fixed."
            raise UsageError(f"{owner} dim {name!r}.{suggest(name, names)} {listing}")
    for model in models:
        for ranges in (job.ranges, *(sizes for sizes, _ in job.shapes)):
            check_signs(model, ranges)
    return names
