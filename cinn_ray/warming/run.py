"""Warming: plan the models, find what the database lacks, tune that on Ray, and store each group as it ends."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from cinn_ray.backends.registry import build_launcher
from cinn_ray.backends.targets import is_any_gpu, launcher_name
from cinn_ray.errors import CinnRayError, ReadOnlyError, UsageError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.versions import LAUNCHER_ABI
from cinn_ray.frontends.hub.names import stored_name
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.source import ModelSource
from cinn_ray.kernel_lookup.lookup import split_outdated
from cinn_ray.planning.demand import Demand, collect_demands
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.scheduler.client import RayJob
from cinn_ray.scheduler.messages import Setup
from cinn_ray.scheduler.placement import HardwareRequest, Resources, local_resources, place_targets
from cinn_ray.storage import tuning_results
from cinn_ray.storage.access import require_rights_to_store
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.leases import Leases
from cinn_ray.storage.plans import has_plans, is_fresh, save_plan, sign_plan
from cinn_ray.storage.serving import PlanEntry, find_launcher, key_of, plans_of
from cinn_ray.tuning.builder import check_compiler
from cinn_ray.util.keys import TRUSTED_KEYS_VARIABLE, read_signing_key
from cinn_ray.warming.coordinator import Coordinator, OnProgress
from cinn_ray.warming.first_checks import check_stored_kernels
from cinn_ray.warming.history import JobHistory
from cinn_ray.warming.job import Job, make_job
from cinn_ray.warming.models import dim_names, plan_models, without_aliases
from cinn_ray.warming.options import RangeLike
from cinn_ray.warming.recorded_shapes import RecordedShapes
from cinn_ray.warming.summary import Summary, summarize
from cinn_ray.warming.watching import Watcher
from cinn_ray.warming.worklist import WorkItem, check_work, find_work, subtract_stored

_NOT_ASKED = Resources(cores=None, gpus=[])  # This stands for the resources of a cluster that has not been joined.


def warm(
    model: ModelSource | Sequence[ModelSource] = (),
    dims: Mapping[str, RangeLike] | None = None,
    targets: str | Sequence[str] | None = None,
    db: Location = None,
    trials: int | None = None,
    address: str | None = None,
    *,
    precision: object = None,
    workers: int | None = None,
    measuring_nodes: str | Sequence[str] | None = None,
    search_processes: int | None = None,
    cache: bool = True,
    disable_passes: Sequence[str] | None = None,
    time_budget: float | str | None = None,
    dry_run: bool = False,
    check: bool = False,
    require: str | None = None,
    misses: bool = False,
    watch: bool = False,
    misses_file: str | os.PathLike[str] | None = None,
    fallback: bool | None = None,
    deny_ops: Sequence[str] | None = None,
    values: Mapping[str, Any] | None = None,
    sign: str | os.PathLike[str] | None = None,
) -> Summary:
    """Compile and tune whatever the database lacks for these models, ranges and targets.

    With `watch` this never returns, and warns of what fails.
    """
    arguments = dict(locals())  # Each parameter after the first is an option of `Job`, under its key.
    arguments |= {"misses": misses or None, "watch": watch or None}  # The defaults must not override a job file.
    job = make_job(arguments.pop("model"), **arguments)
    if job.watch:
        run_watcher(job, lambda _: None, _warn_of_failures, partial(warn, stacklevel=1))
    return run_job(job)


def _warn_of_failures(summary: Summary) -> None:
    for failure in summary.failures:
        warn(failure, stacklevel=1)


def run_job(job: Job, recorded: RecordedShapes | None = None, on_progress: OnProgress = lambda _: None) -> Summary:
    """Carry out a job, which in a dry run or a check only reads the database. A watcher brings the recorded shapes."""
    start = time.monotonic()
    database = _open_database(job)
    kind = "round" if job.watch else "submit" if job.submission_id else "warm"
    with JobHistory(database, job, kind, on_progress) as history, ExitStack() as cleanup:
        if job.submission_id:  # Whoever submitted it looks for it in the database, even if it has nothing to build.
            require_rights_to_store(database, job.misses)
            history.begin(job, [model for model in job.models if isinstance(model, PlannedModel)])
        early_ray = _begin_ray(job, database, cleanup) if job.mode == "build" else None
        summary = _run(job, database, early_ray, start, history, recorded)
        history.summary = replace(summary, job=history.id if history.has_begun else None)
        return history.summary


def run_watcher(
    job: Job, on_progress: OnProgress, on_summary: Callable[[Summary], None], on_error: Callable[[str], None]
) -> NoReturn:
    """Run a job for whatever servers record, again and again, until an interrupt."""
    Watcher(job, _open_database(job), partial(run_job, on_progress=on_progress), on_summary, on_error).run()


def _open_database(job: Job) -> Database:
    """Return the job's database with its signer. A wrong file or key is refused here, before any work is done."""
    database = Database(job.db)
    database.signer = read_signing_key(job.sign) if job.sign else None
    if database.check_trust() is not None and job.mode == "build" and not job.sign:
        raise UsageError(
            f"Under ${TRUSTED_KEYS_VARIABLE}, nothing could run what this job would store, since it has no key to sign "
            "with. Give --sign KEY_FILE, or unset the variable."
        )
    database.exists()
    return database


def _begin_ray(job: Job, database: Database, cleanup: ExitStack) -> RayJob | None:
    """Let Ray start while a file that was never warmed is planned, since each takes seconds. Else return None."""
    files = [(model, own) for model, own in job.models_with_settings if isinstance(model, str | os.PathLike)]
    with suppress(CinnRayError):  # The job meets any such error again, in its turn.
        sources = (open_model(file, job.fallback, job.denied_ops, own["precision"]) for file, own in files)
        if not (job.address or job.misses) and any(not has_plans(database, source.key) for source in sources):
            setup = _setup(job, database)
            place_targets(setup.requested, local_resources(setup.requested))
            ray_job = cleanup.enter_context(RayJob(setup))
            ray_job.begin()
            return ray_job
    return None


def _setup(job: Job, database: Database) -> Setup:
    if job.measuring_nodes and not job.address:  # This is not known earlier, since `submit` brings its own address.
        raise UsageError("measuring_nodes names nodes of a cluster, so give it together with an address, or drop it.")
    requested = HardwareRequest(job.targets, job.gpus, job.threads, job.wait if job.address else 0, job.measuring_nodes)
    launchers = _launchers(database, job.targets)
    return Setup(requested, launchers, job.address, job.workers, job.search_processes)


def _launchers(database: Database, targets: Sequence[str]) -> dict[str, bytes]:
    """Return the native launcher for each machine among the targets, stored or newly built."""
    names = {name: target for target in targets if (name := launcher_name(target))}
    return {
        name: find_launcher(database, name, [LAUNCHER_ABI]) or build_launcher(target) for name, target in names.items()
    }


def _run(
    job: Job,
    database: Database,
    early_ray: RayJob | None,
    start: float,
    history: JobHistory,
    recorded: RecordedShapes | None,
) -> Summary:
    """Plan the models, build or survey what they demand, and sum it up."""
    plans, failures = plan_models(job)
    models = [model for some in plans for model in some]
    job = without_aliases(job, models)
    if job.misses:
        recorded = recorded or RecordedShapes(job, database, models)
        recorded.restore_models()
        if job.mode == "build":
            recorded.pass_on_uses()
    models, notes = (recorded.models, [recorded.note]) if recorded else (models, [])
    names = dim_names(models, job, is_complete=bool(models) and not failures)
    if recorded:
        job, demands = recorded.complete_job(job)
        failures += recorded.failures
        names = names if recorded.misses or job.ranges else []
    else:
        demands = collect_demands(models, job.ranges, job.cache, job.shapes, all_leaves=True)
    if not models or not job.targets:
        worklist = []
    elif job.mode == "build":
        worklist = _build(job, database, early_ray or RayJob(_setup(job, database)), models, demands, start, history)
        if recorded and job.trials:
            recorded.forget(worklist)
    else:
        worklist = _survey(job, database, demands)
        if job.check:
            failures += _missing_launchers(database, job.targets)
            failures += _outdated_plans(database, models)
    return summarize(job, models, failures, names, worklist, time.monotonic() - start, str(database), notes)


def _missing_launchers(database: Database, targets: Sequence[str]) -> Iterator[str]:
    for name in sorted(set(map(launcher_name, targets)) - {""}):
        if not find_launcher(database, name):
            yield f"{database} lacks the launcher for {name}, or has one that does not load here."


def _outdated_plans(database: Database, models: Sequence[PlannedModel]) -> Iterator[str]:
    """Yield a failure for each model whose only stored plan is known to be wrong.

    A server that may not compile would take such a plan, even if all kernels of the corrected one are stored.
    """
    for model in models:
        entries = plans_of(database, key_of(model.key, model.constants))
        right, _, fault = split_outdated(entries, model.label, model.corrected_ops.copy)
        if fault and not right:
            yield f"{fault} Warm it again."


def _survey(job: Job, database: Database, demands: Sequence[Demand]) -> list[WorkItem]:
    """Return what the database lacks, and build nothing."""
    if job.check:  # To a server it does not matter what a kernel was tuned on.
        job = replace(job, gpus=(), threads=(), address=job.address if any(map(is_any_gpu, job.targets)) else None)
    requested = HardwareRequest(job.targets, job.gpus, job.threads)
    with RayJob(Setup(requested, {}, job.address, job.workers)) as ray_job:
        worklist = find_work(demands, place_targets(requested, _resources(job, requested, ray_job)), job, database)
    if job.check:
        check_work(worklist, job, database, needs_tuning=job.mode == "check tuned")
    return worklist


def _resources(job: Job, requested: HardwareRequest, ray_job: RayJob) -> Resources:
    """Return the hardware to place targets on. A job that builds nothing joins a cluster only to know its GPUs."""
    if not job.address:
        return local_resources(requested)
    return ray_job.start() if requested.uses_gpus or job.mode == "build" else _NOT_ASKED


def _build(
    job: Job,
    database: Database,
    ray_job: RayJob,
    models: Sequence[PlannedModel],
    demands: Sequence[Demand],
    start: float,
    history: JobHistory,
) -> list[WorkItem]:
    """Store the launchers and the plans, and then build and tune the kernels that the database lacks."""
    requested = ray_job.setup.requested
    with ray_job, Leases(database) as leases:
        placements = place_targets(requested, _resources(job, requested, ray_job))
        worklist = find_work(demands, placements, job, database)
        has_work = any(work.missing or work.has_unchecked_rows for work in worklist)
        if not job.address:
            for target in {work.placement.target for work in worklist if work.missing}:
                check_compiler(target)
        if has_work:
            require_rights_to_store(database, job.misses)
            ray_job.begin()  # Nothing is stored if Ray cannot start.
            database.stop_being_a_bundle()
            history.begin(job, models)
            # These leases make pruning leave the models alone.
            leases.claim([(model.key, "", leases.owner) for model in models])
        for name, code in ray_job.setup.launchers.items():
            if code != find_launcher(database, name):
                tuning_results.save_launcher(database, name, code)
        for model in models:
            _save_plan(database, model)
        worklist = find_work(demands, placements, job, database)  # Pruning may have taken some in between.
        if any(work.has_unchecked_rows for work in worklist):
            worklist = _after_checks(worklist, job, database, ray_job, leases)
        if todo := [work for work in worklist if work.missing]:
            deadline = math.inf if job.time_budget is None else start + job.time_budget
            Coordinator(job, database, ray_job, deadline, history.note, history.id).run(todo, leases)
    return worklist


def _after_checks(
    worklist: Sequence[WorkItem], job: Job, database: Database, ray_job: RayJob, leases: Leases
) -> list[WorkItem]:
    """Check the stored kernels that have never run, and return the work anew, with those that failed as absent."""
    results = check_stored_kernels(worklist, job, database, ray_job, while_waiting=leases.renew)
    renewed = [WorkItem.wanted(work.demand, work.placement, job) for work in worklist]
    for work, result in zip(renewed, results, strict=True):
        subtract_stored([work], job, database)
        work.note_checks(result)
    return renewed


def _save_plan(database: Database, model: PlannedModel) -> None:
    entry = PlanEntry(stored_name(model.label), model.key, model.constants, model.plan, model.revision)
    try:
        if not is_fresh(database, entry):
            save_plan(database, entry, model.records)
        sign_plan(database, entry)
    except ReadOnlyError:
        # Warming what is warm only marks the plan as in use, and nothing is pruned from a read-only database.
        if not any(each.revision == entry.revision for each in plans_of(database, entry.key)):
            raise
