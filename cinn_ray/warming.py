"""Warming: plan the models, find what the database lacks, tune that on Ray, and store each group as it ends."""

import math
import platform
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from cinn_ray.backends.cpu.compiler import compile_runner, find_compiler
from cinn_ray.backends.cuda.compiler import find_nvrtc
from cinn_ray.backends.targets import is_cuda
from cinn_ray.coordinator import Coordinator, Progress
from cinn_ray.errors import ModelError, ReadOnlyError, UsageError, suggest
from cinn_ray.frontends.onnx.outline import ModelSource, Outline
from cinn_ray.job import Job, RangeLike, make_job
from cinn_ray.planning.demand import collect_demands
from cinn_ray.planning.planner import PlannedModel, plan_model
from cinn_ray.scheduler.client import RayJob, Setup
from cinn_ray.scheduler.placement import Resources, Wants, local_resources, place_targets
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.plans import PlanEntry, plans_of, save_plan
from cinn_ray.summary import Summary, summarize
from cinn_ray.work import Work, find_work

_NOT_ASKED = Resources(cores=None, gpus=[], lack="")


def warm(
    model: ModelSource | Sequence[ModelSource],
    dims: Mapping[str, RangeLike] | None = None,
    targets: str | Sequence[str] | None = None,
    db: Location = None,
    trials: int | None = None,
    address: str | None = None,
    *,
    workers: int | None = None,
    cache: bool = True,
    disable_passes: Sequence[str] | None = None,
    time_budget: float | str | None = None,
    dry_run: bool = False,
) -> Summary:
    """Compile and tune whatever the database lacks for these models, ranges and targets."""
    options = {"db": db, "trials": trials, "address": address, "workers": workers, "disable_passes": disable_passes}
    return run_job(make_job(model, dims, targets, cache, time_budget=time_budget, **options), dry_run=dry_run)


def run_job(job: Job, progress: Progress = lambda done, total: None, dry_run: bool = False) -> Summary:
    start = time.monotonic()
    database = Database(job.db)
    database.exists()  # A wrong file is refused before any work is done.
    models, unread = _plan_models(job)
    names = _dim_names(models, job, is_complete=not unread)
    demands = collect_demands(models, job.ranges, job.cache, job.shapes)
    wants = Wants(job.targets, job.gpus, job.threads, job.wait if job.address and not dry_run else 0)
    stored_runner = store.find_runner(database, platform.machine())
    runner_code = (stored_runner or compile_runner()) if wants.uses_cpus and not dry_run else None

    def works_on(found: Resources) -> list[Work]:
        return find_work(demands, place_targets(wants, found), job, database)

    with RayJob(Setup(wants, runner_code, job.address, job.workers)) as ray_job:
        # A cluster is left alone unless there is work for it, or only it can say what its GPUs are.
        is_asked = bool(job.address and wants.uses_gpus)
        works = works_on(ray_job.start() if is_asked else _NOT_ASKED if job.address else local_resources(wants))
        if job.address and not is_asked and not dry_run and any(work.missing for work in works):
            works = works_on(ray_job.start())
        if not dry_run:
            todo = [work for work in works if work.missing]
            for target in {work.placement.target for work in todo} if not job.address else ():
                (find_nvrtc if is_cuda(target) else find_compiler)()
            if runner_code and not stored_runner:
                store.save_runner(database, platform.machine(), runner_code)
            for model in models:
                _save_plan(database, model)
            if todo:
                deadline = math.inf if job.time_budget is None else start + job.time_budget
                Coordinator(job, database, ray_job, deadline, progress).run(todo)
    return summarize(job, models, unread, names, works, time.monotonic() - start, str(database), dry_run)


def _save_plan(database: Database, model: PlannedModel) -> None:
    entry = PlanEntry(Path(model.label).name, model.key, model.constants, model.plan)
    try:
        save_plan(database, entry, model.records)
    except ReadOnlyError:
        # Warming what is warm only marks the plan as in use, and nothing is pruned from a read-only database.
        if not any(each.revision == entry.revision for each in plans_of(database, entry.key)):
            raise


def _plan_models(job: Job) -> tuple[list[PlannedModel], list[str]]:
    """Those that can be compiled, and what is wrong with each of the others. Raises if there are only those."""
    models, errors = [], []
    for source in job.models:
        try:
            models.append(plan_model(Outline(source)))
        except ModelError as error:
            errors.append(str(error))
    if not models:
        raise ModelError("\n".join(errors))
    return models, errors


def _dim_names(models: Sequence[PlannedModel], job: Job, is_complete: bool) -> list[str]:
    """Unless the models are all the job's, a name that none of them has may be that of another."""
    names = list(dict.fromkeys(name for model in models for name in model.plan["dims"]))
    for name in (*job.ranges, *(name for sizes, _ in job.shapes for name in sizes)):
        if name not in names and is_complete:
            owner = f"{models[0].label} has no" if len(models) == 1 else "No model has a"
            listing = f"The dynamic dims are {', '.join(names)}." if names else "All dims are fixed."
            raise UsageError(f"{owner} dim {name!r}.{suggest(name, names)} {listing}")
    return names
