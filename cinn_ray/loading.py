"""Loading a model to serve it. With its plan and kernels stored, this imports neither Ray, sympy nor onnx."""

import hashlib
import platform
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cinn_ray.backends.cpu.launcher import load_runner
from cinn_ray.backends.cpu.target import available_threads, parse_target, runnable_targets
from cinn_ray.errors import BuildError, DatabaseError, MissError, UsageError
from cinn_ray.frontends.onnx.outline import ModelSource, Outline
from cinn_ray.records import KernelRecord
from cinn_ray.runtime.model import Model, Stats
from cinn_ray.runtime.plan import Plan, kernel_steps, variants
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database, Location
from cinn_ray.symbolic.buckets import GENERIC

if TYPE_CHECKING:
    from cinn_ray.planning.planner import PlannedModel

_Table = dict[tuple[str, str], KernelRecord]


def load(
    model: ModelSource,
    db: Location = None,
    target: str | None = None,
    on_miss: Literal["compile", "error"] = "compile",
    threads: int | None = None,
    fallback: bool = True,
) -> Model:
    """A model ready to run from the database's kernels.

    Every op that this release supports runs in its own kernels or in BLAS, so `fallback` changes nothing yet.
    """
    if on_miss not in ("compile", "error"):
        raise UsageError(f"on_miss must be 'compile' or 'error', not {on_miss!r}.")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise UsageError(f"threads must be a whole number, 1 or more, not {threads!r}.")
    targets, outline, database = _acceptable_targets(target), Outline(model), Database(db)

    planned = None
    plans = store.find_plans(
        database, outline.key, lambda name: hashlib.sha256(outline.read(name).tobytes()).hexdigest()
    )
    for plan in plans:
        kernels, missing = _stored_kernels(database, plan, targets)
        if not missing:
            break
    else:
        from cinn_ray.planning.planner import plan_model

        planned = plan_model(outline)
        plan = planned.plan
        kernels, missing = _stored_kernels(database, plan, targets)
    groups = {step["generic"]["fusion_hash"] for step in kernel_steps(plan)}
    runner_code = store.find_runner(database, platform.machine())
    if on_miss == "error" and (missing or runner_code is None):
        lack = f"{len(missing)} of the {len(groups)} groups of {outline.label}" if missing else "the runner"
        where = (
            f"{database} has no {targets[0]} code for {lack}"
            if database.exists()
            else f"There is no database at {database}"
        )
        raise MissError(f"{where}. Warm it first: cinn-ray warm {outline.label} --db {database}")

    saves: list[Callable[[], None]] = []
    if runner_code is None:
        from cinn_ray.backends.cpu.compiler import compile_runner

        runner_code = compile_runner()
        saves.append(partial(store.save_runner, database, platform.machine(), runner_code))
    if planned and on_miss == "compile":
        if missing:
            kernels |= _compile(planned, missing, targets[0], runner_code, database, saves)
        saves.append(partial(store.save_plan, database, Path(outline.label).name, planned.key, planned.constants, plan))
    try:
        for save in saves:
            save()
    except DatabaseError as error:
        warnings.warn(f"{error} The model will run, but the next load will repeat this work.", stacklevel=2)
    stats = Stats(hits=len(groups) - len(missing), compiles=len(missing))
    return Model(plan, outline.read, kernels, load_runner(runner_code), threads or available_threads(), stats)


def _acceptable_targets(wanted: str | None) -> list[str]:
    """Fastest first."""
    best = parse_target(wanted or "cpu")
    runnable = [target.name for target in runnable_targets()]
    if best.name not in runnable:
        raise UsageError(f"This machine cannot run {best.name}. It can run {', '.join(runnable)}.")
    return runnable if (wanted or "cpu").strip().lower() == "cpu" else [best.name]


def _stored_kernels(database: Database, plan: Plan, targets: Sequence[str]) -> tuple[_Table, set[str]]:
    """The best row for each bucket, and the groups that have no generic kernel."""
    steps = kernel_steps(plan)
    rows = store.find_kernels(database, {each["fusion_hash"] for step in steps for each in variants(step)}, targets)
    if damaged := [row for row in rows if not row.is_intact]:
        raise DatabaseError(
            f"The binary of group {damaged[0].fusion_hash[:12]}, bucket {damaged[0].record.bucket}, in {database} has "
            f"been altered or lost, so it was not loaded. Warm the model again for {damaged[0].target} to rebuild it."
        )
    rows.sort(key=lambda row: (-targets.index(row.target), row.record.status != "untuned", row.revision))
    kernels = {(row.fusion_hash, row.record.bucket): row.record for row in rows}
    return kernels, {name for step in steps if (name := step["generic"]["fusion_hash"], GENERIC) not in kernels}


def _compile(
    planned: "PlannedModel",
    missing: set[str],
    target: str,
    runner_code: bytes,
    database: Database,
    saves: list[Callable[[], None]],
) -> _Table:
    from cinn_ray.planning.demand import collect_demands
    from cinn_ray.tuning.search import tune
    from cinn_ray.tuning.task import Task
    from cinn_ray.tuning.workers import LocalWorkers

    workers = LocalWorkers(runner_code)
    kernels = {}
    for demand in collect_demands([planned], ranges=None):
        info = demand.info
        if info.hash in missing:
            result = tune(Task(info.text, target, needs_generic=True, check_points=demand.check_points), workers)
            if result.failure:
                raise BuildError(f"Group {info.hash[:12]} ({info.summary}) of {planned.label}: {result.failure}")
            kernels[info.hash, GENERIC] = result.kernels[0]
            saves.append(partial(store.save_group, database, info.text, info.summary, target, result.kernels, ()))
    return kernels
