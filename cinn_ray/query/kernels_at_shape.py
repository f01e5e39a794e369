"""Finding the stored kernels that would serve a model at one shape, for `db lookup`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

from cinn_ray.errors import UsageError, suggest
from cinn_ray.errors.quoting import command
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.formulas import Formula, evaluate
from cinn_ray.formats.plan import InputSpec, Plan, signed_dims
from cinn_ray.formats.precision import describe_precision, precision_of
from cinn_ray.formats.records import StoredKernel, is_module_name
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.source import ModelSource, NeedsSpecialization
from cinn_ray.kernel_lookup.lookup import look_up, look_up_stored, split_outdated
from cinn_ray.query.filters import find_models, is_stored_name
from cinn_ray.runtime.dispatch import cell_of
from cinn_ray.runtime.feeds import check_requirements
from cinn_ray.runtime.host import Host
from cinn_ray.storage.connection import Database
from cinn_ray.storage.plans import StoredModel
from cinn_ray.storage.rows import Row
from cinn_ray.storage.serving import find_plans, plans_of, read_records


def kernels_at_shape(
    database: Database, model: ModelSource, dims: Mapping[str, int], host: Host, precision: str
) -> list[Row]:
    """Return one row for each kernel that a call runs, in the order of first use."""
    database.require()
    plans = _plans(database, model, dims, precision)
    found = look_up_stored(database, plans, host) or look_up(database, plans[0], host)
    found.report_faults(database)
    sizes, groups = _sizes(found.plan["dims"], found.plan["formulas"], dims, found.plan["inputs"]), found.groups
    given = ", ".join(f"{name}={size}" for name, size in dims.items())
    check_requirements(found.plan["requirements"], sizes, given)
    # The key is the hash and the bucket of the kernel that runs, and the bucket that the shape lies in.
    uses: Counter[tuple[str, str, str | None]] = Counter()
    for step in found.plan["steps"]:
        if step["generic"]["fusion_hash"] in groups:
            leaf, bucket = cell_of(step, sizes) or (step["generic"], None)
            is_stored = (leaf["fusion_hash"], bucket) in found.kernels
            key = (leaf["fusion_hash"], str(bucket)) if is_stored else (step["generic"]["fusion_hash"], GENERIC)
            uses[*key, bucket] += 1
    records = read_records(database, {name for name, _, _ in uses})
    summaries = {name: summary for name, (_, summary) in records.items()}
    return [
        {"fusion_hash": name, "ops": summaries.get(name), "uses": count, "shape_bucket": wanted}
        | _describe(found.kernels.get((name, bucket)))
        for (name, bucket, wanted), count in uses.items()
    ]


def _describe(kernel: StoredKernel | None) -> Row:
    """Return a kernel's fields for the listing, most of them None if it is missing."""
    timing = kernel.timing if kernel else None
    own = ("bucket", "target", "hardware", "revision", "schedule")
    return {
        "status": kernel.status if kernel else "missing",
        "pinned": bool(kernel and kernel.is_pinned),
        **{name: getattr(kernel, name, None) for name in own},
        **{name: getattr(timing, name, None) for name in ("time_us", "default_time_us", "gain", "threads", "device")},
    }


def _plans(database: Database, model: ModelSource, dims: Mapping[str, int], precision: str) -> list[Plan]:
    """Return the model's stored plans, or else plan it, taking the branches that these dims choose."""
    if is_stored_name(model):
        if entries := plans_of(database, _named_model(database, str(model), precision).key):
            return [entry.plan for entry in entries]
        unsigned = "" if database.trusted_keys is None else ", or no trusted key has signed it"
        raise UsageError(f"The plan of {model} in {database} has been altered{unsigned}. Give the model's file.")
    source = open_model(model, precision=precision)
    if entries := find_plans(database, source.key, source.constant):
        right, outdated, _ = split_outdated(entries, source.label, source.corrected_ops)
        return right or outdated
    from cinn_ray.planning.planner import plan_model

    try:
        return [plan_model(source).plan]
    except NeedsSpecialization as need:
        if not need.condition:
            raise UsageError(
                f"{source.label} has a plan for each value of {need.name!r}. "
                f"Give an id from {database.hint('db models')}."
            ) from None
        names, formulas, row = need.condition
        holds = _sizes(names, formulas, {it: dims[it] for it in names if it in dims}, need.inputs)[row]
        specialized = source.specialized({**source.specialized_values, need.name: np.array(bool(holds))})
        return _plans(database, specialized, dims, precision)


def _named_model(database: Database, name: str, precision: str) -> StoredModel:
    """Return the one stored model that has this id, or this name and precision."""
    named = find_models(database, [name])
    named = [each for each in named if not each.sessions_of] or named
    fitting = [
        each for each in named if precision_of(each.key.graph_hash) == precision or (each.id == name and not precision)
    ]
    if not fitting:
        stored = " and ".join(dict.fromkeys(describe_precision(precision_of(each.key.graph_hash)) for each in named))
        raise UsageError(
            f"{name} was asked for {describe_precision(precision)}, but is stored only {stored}. "
            "Give the same --precision as it was warmed with."
        )
    if len(fitting) > 1 and all(any(map(is_module_name, each.names)) for each in fitting):
        raise UsageError(
            f"{name} is a compiled module, which has a plan for each of its parts. "
            f"{database.hint(f'db ls --model {name}')} lists their kernels."
        )
    if len(fitting) > 1:
        ids = ", ".join(each.id for each in fitting)
        raise UsageError(f"Several models are called {name}. Give the file, or one of their ids: {ids}.")
    return fitting[0]


def _sizes(
    names: Sequence[str], formulas: Sequence[Formula], dims: Mapping[str, int], inputs: Sequence[InputSpec]
) -> list[int]:
    """Check that `dims` gives a size to exactly these names, and return the value of every formula."""
    listing = f"The dynamic dims are {', '.join(names)}." if names else "All dims are fixed."
    for name, size in dims.items():
        if name not in names:
            raise UsageError(f"The model has no dim {name!r}.{suggest(name, names)} {listing}")
        if not isinstance(size, Integral) or (size < 0 and name not in signed_dims(inputs)):
            raise UsageError(f"The size of {name} must be one whole number, 0 or more, not {size!r}.")
    if absent := [name for name in names if name not in dims]:
        raise UsageError(f"Give the size of {absent[0]}, as in {command('--dim', f'{absent[0]}=8')}. {listing}")
    return evaluate(formulas, [int(dims[name]) for name in names])
