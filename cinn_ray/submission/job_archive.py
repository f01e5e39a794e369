"""A job as files that can travel: its fields, and its models' plans. The cluster sees no weight and no front end."""

import gzip
import json
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.names import is_hub_name
from cinn_ray.planning.restoring import freeze_model, thaw_model
from cinn_ray.warming.job import Job
from cinn_ray.warming.models import dim_names, plan_models, without_aliases

_JOB = "job.json"
_PLANS = "plans.json.gz"


def pack(job: Job, folder: Path, warn: Callable[[str], None]) -> tuple[list[str], list[str]]:
    """Plan the job, and write its archive into a folder. Return the names of the packed and the unreadable models."""
    try:
        plans, errors = plan_models(job)
    except ModelError as error:
        if len(job.models) == 1:
            raise
        raise ModelError(f"{error} None of the job's models can be read, so nothing was submitted.") from error
    plans_by_name = list(zip(_names(job.models), plans, strict=True))  # One file may come with several precisions.
    skipped = [name for name, own_plans in plans_by_name if not own_plans]
    for name, problem in zip(skipped, errors, strict=False):
        warn(f"{name} is left out. {problem}")
    models = [replace(model, label=name) for name, own_plans in plans_by_name for model in own_plans]
    job = without_aliases(job, models)
    dims = dim_names(models, job, is_complete=bool(models) and not skipped)
    if skipped:  # The job drops the dims that only a skipped model may have.
        shapes = tuple((known, weight) for sizes, weight in job.shapes if (known := _only(sizes, dims)))
        job = replace(job, ranges=_only(job.ranges, dims), shapes=shapes)
    job = replace(job, models=(), values={}, model_settings=())  # The input values are now in the plans.
    (folder / _JOB).write_text(json.dumps({field.name: getattr(job, field.name) for field in fields(job)}), "utf-8")
    (folder / _PLANS).write_bytes(gzip.compress(json.dumps(list(map(freeze_model, models))).encode()))
    return list(dict.fromkeys(model.label for model in models)), skipped


def unpack(folder: Path) -> Job:
    """Return the job that `pack` wrote into a folder, with planned models in place of their files."""
    job = Job(**_with_tuples(json.loads((folder / _JOB).read_text("utf-8"))))
    return replace(job, models=tuple(map(thaw_model, json.loads(gzip.decompress((folder / _PLANS).read_bytes())))))


def _names(sources: Sequence[object]) -> list[str]:
    """Return paths from the deepest folder that holds them all, so that two files called model.onnx stay apart."""
    paths = {
        source: os.path.normpath(Path(source).absolute()) for source in map(str, sources) if not is_hub_name(source)
    }
    root = os.path.commonpath([Path(path).parent for path in paths.values()] or [Path()])
    return [os.path.relpath(paths[source], root) if source in paths else source for source in map(str, sources)]


def _only(ranges: Mapping[str, tuple[int, int]], dims: Container[str]) -> dict[str, tuple[int, int]]:
    return {name: ends for name, ends in ranges.items() if name in dims}


def _with_tuples(value: Any) -> Any:
    """Turn the lists that JSON gave back into the tuples that a job holds."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
