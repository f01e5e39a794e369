"""Compiling and storing what `load` finds missing. This imports the compiler, so a warm `load` never imports it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from cinn_ray.backends.cpu.target import available_threads
from cinn_ray.backends.registry import build_launcher
from cinn_ray.backends.targets import launcher_name
from cinn_ray.errors import BuildError, DatabaseError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.records import StoredKernel
from cinn_ray.formats.versions import REVISION
from cinn_ray.kernel_lookup.lookup import LookupResult
from cinn_ray.planning.demand import collect_demands
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.runtime.host import Host
from cinn_ray.storage.connection import Database
from cinn_ray.storage.plans import save_plan
from cinn_ray.storage.serving import PlanEntry
from cinn_ray.storage.tuning_results import GroupResult, save_groups, save_launcher
from cinn_ray.tuning.prebuilding import PrebuildingWorkers
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import CpuSpec, Task
from cinn_ray.util.keys import TRUSTED_KEYS_VARIABLE

_Save = Callable[[], None]


def compile_missing(database: Database, found: LookupResult, entry: PlanEntry, planned: PlannedModel | None) -> None:
    """Add to `found` the launcher and kernels that it lacks, and store them and a new plan if the database lets us."""
    saves: list[_Save] = []
    if found.launcher is None:
        target = found.host.targets[0]
        found.launcher = build_launcher(target)
        saves.append(partial(save_launcher, database, launcher_name(target), found.launcher))
    if planned:
        if found.missing:
            found.kernels |= _compile_groups(planned, found.missing, found.host, found.launcher, database, saves)
        saves.append(partial(save_plan, database, entry, planned.records))
    if not saves:
        return
    if database.trusted_keys is not None:  # What it stored would be unsigned, and the next load would refuse that.
        warn(
            f"Under ${TRUSTED_KEYS_VARIABLE}, `load` stores nothing in {database}, since it cannot sign. The model "
            "will run, but the next load will repeat this work unless you warm it with --sign.",
            stacklevel=6,
        )
        return
    try:
        database.require_no_bundle()
        for save in saves:
            save()
    except DatabaseError as error:
        warn(f"{error} The model will run, but the next load will repeat this work.", stacklevel=6)


def _compile_groups(
    planned: PlannedModel,
    missing: set[str],
    host: Host,
    launcher_code: bytes,
    database: Database,
    saves: list[_Save],
) -> dict[tuple[str, str], StoredKernel]:
    """Compile and check each missing group's generic kernel, and append to `saves` the call that stores it."""
    target, stored_as = host.targets[0], host.stored_names[0]
    place = host.gpu or CpuSpec(target, host.threads)
    demands = [demand for demand in collect_demands([planned], ranges=None) if demand.info.hash in missing]
    tasks = [Task(it.info.text, target, place, True, it.check_points, disabled=tuple(host.disabled)) for it in demands]
    workers, kernels = PrebuildingWorkers(launcher_code, host.ordinal), {}
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(available_threads(), thread_name_prefix="cinn-ray compiler")
        stack.callback(pool.shutdown, cancel_futures=True)
        workers.start(tasks, pool)
        results = [tune(task, workers) for task in tasks]
    for info, result in zip((demand.info for demand in demands), results, strict=True):
        if result.failure:
            raise BuildError(f"Group {info.hash[:12]} ({info.summary}) of {planned.label}: {result.failure}")
        kernels[info.hash, GENERIC] = StoredKernel(
            **vars(result.kernels[0]), fusion_hash=info.hash, target=stored_as, revision=REVISION, ops=info.summary
        )
        found = GroupResult(info.text, info.summary, stored_as, result.kernels, checks=result.checks)
        saves.append(partial(save_groups, database, [found]))
    return kernels
