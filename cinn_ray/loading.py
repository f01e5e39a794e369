"""Loading a model to serve it. With its plan and kernels stored, this imports neither Ray, sympy nor onnx."""

import os
import platform
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cinn_ray.backends.cpu.launcher import load_runner
from cinn_ray.backends.targets import REVISION
from cinn_ray.errors import BuildError, DatabaseError, MissError, UsageError
from cinn_ray.frontends.onnx.outline import ModelSource, Outline
from cinn_ray.lookup import Found, look_up, look_up_stored
from cinn_ray.recording import Recorder
from cinn_ray.records import StoredKernel
from cinn_ray.runtime.cpu.model import CpuModel
from cinn_ray.runtime.host import Host, count_threads, find_host
from cinn_ray.runtime.model import Model, Stats
from cinn_ray.runtime.plan import fusion_hashes, kernel_steps
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.location import MISSES_VARIABLE
from cinn_ray.storage.plans import PlanEntry, find_plans, read_records, save_plan
from cinn_ray.symbolic.buckets import GENERIC

if TYPE_CHECKING:
    from cinn_ray.planning.planner import PlannedModel

_Table = dict[tuple[str, str], StoredKernel]


def load(
    model: ModelSource,
    db: Location = None,
    target: str | None = None,
    on_miss: Literal["compile", "error", "record"] = "compile",
    threads: int | None = None,
    fallback: bool = True,
    *,
    device: int = 0,
    disable_passes: Sequence[str] | None = None,
    misses_file: Location = None,
) -> Model:
    """A model ready to run from the database's kernels.

    Every op that this release supports runs in its own kernels or in BLAS, so `fallback` changes nothing yet.
    """
    if on_miss not in ("compile", "error", "record"):
        raise UsageError(f"on_miss must be 'compile', 'error' or 'record', not {on_miss!r}.")
    if misses_file and on_miss != "record":
        raise UsageError("misses_file is only written with on_miss='record'.")
    disabled: Sequence[str] = ()
    if disable_passes:
        from cinn_ray.passes.pipeline import check_optional

        disabled = check_optional(disable_passes)
    host = replace(find_host(target or "cpu", device, disabled), threads=count_threads(threads))
    outline, database = Outline(model), Database(db)

    entries = find_plans(database, outline.key, outline.digest)
    found = look_up_stored(database, [entry.plan for entry in entries], host, may_use_gpu=target is None)
    planned = None
    if found is None:
        from cinn_ray.planning.planner import plan_model

        planned = plan_model(outline)
        entries.append(PlanEntry(Path(outline.label).name, planned.key, planned.constants, planned.plan))
        found = look_up(database, planned.plan, host)
    found.report_damage(database)
    plan, host, kernels, missing, runner_code = found.plan, found.host, found.kernels, found.missing, found.runner_code
    groups = {step["generic"]["fusion_hash"] for step in kernel_steps(plan)}
    if on_miss == "error" and not found.is_complete:
        from cinn_ray.remedy import miss_message

        raise MissError(miss_message(database, host, model, planned, missing))

    saves: list[Callable[[], None]] = []
    if runner_code is None:
        from cinn_ray.backends.cpu.compiler import compile_runner

        runner_code = compile_runner()
        saves.append(partial(store.save_runner, database, platform.machine(), runner_code))
    if planned and on_miss != "error":
        if missing:
            kernels |= _compile(planned, missing, host, runner_code, database, saves)
        saves.append(partial(save_plan, database, entries[-1], planned.records))
    _save(database, saves)
    loaded = _assemble(found, outline, runner_code, Stats(hits=len(groups) - len(missing), compiles=len(missing)))
    if on_miss == "record":
        records = planned.records if planned else dict(read_records(database, fusion_hashes(plan)).values())
        file = misses_file or os.environ.get(MISSES_VARIABLE)
        entry = next(each for each in entries if each.plan is plan)
        loaded.counter = Recorder(database, Database(file) if file else None, entry, records, loaded.target)
        database.close()
    return loaded


def _save(database: Database, saves: Sequence[Callable[[], None]]) -> None:
    try:
        for save in saves and (database.require_no_bundle, *saves):
            save()
    except DatabaseError as error:
        warnings.warn(f"{error} The model will run, but the next load will repeat this work.", stacklevel=3)


def _assemble(found: Found, outline: Outline, runner_code: bytes, stats: Stats) -> Model:
    host, parts = found.host, (found.plan, outline.read, found.kernels)
    if host.gpu:
        from cinn_ray.runtime.cuda.model import CudaModel

        return CudaModel(*parts, host.ordinal, host.stored_names[0], stats)
    return CpuModel(*parts, load_runner(runner_code), host.threads, host.stored_names[0], stats)


def _compile(
    planned: "PlannedModel",
    missing: set[str],
    host: Host,
    runner_code: bytes,
    database: Database,
    saves: list[Callable[[], None]],
) -> _Table:
    from cinn_ray.planning.demand import collect_demands
    from cinn_ray.tuning.search import tune
    from cinn_ray.tuning.task import CpuPlace, Task
    from cinn_ray.tuning.workers import LocalWorkers

    workers, stored_as = LocalWorkers(runner_code, host.ordinal), host.stored_names[0]
    kernels = {}
    for demand in collect_demands([planned], ranges=None):
        info = demand.info
        if info.hash in missing:
            target = host.targets[0]
            task = Task(
                info.text,
                target,
                host.gpu or CpuPlace(target),
                True,
                demand.check_points,
                disabled=tuple(host.disabled),
            )
            result = tune(task, workers)
            if result.failure:
                raise BuildError(f"Group {info.hash[:12]} ({info.summary}) of {planned.label}: {result.failure}")
            fields = vars(result.kernels[0])
            kernels[info.hash, GENERIC] = StoredKernel(
                **fields, fusion_hash=info.hash, target=stored_as, revision=REVISION, ops=info.summary
            )
            saves.append(partial(store.save_group, database, info.text, info.summary, stored_as, result.kernels, ()))
    return kernels
