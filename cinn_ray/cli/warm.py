"""This is `cinn-ray warm`, whose flags follow from the fields of a job."""

import sys
from dataclasses import asdict
from functools import partial
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cinn_ray.cli.progress import ProgressLog, showing_progress
from cinn_ray.cli.terminal import JsonOption, brief_place, console, job_flag, print_json, print_table, ratio
from cinn_ray.errors.quoting import command
from cinn_ray.util.units import counted
from cinn_ray.warming.job import FLAGS, Job, make_job

if TYPE_CHECKING:
    from cinn_ray.warming.summary import Summary

_ModelsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="MODEL...", help="Models' files, folders or hf:// names, or one JOB.toml.")
]


def warm(models: _ModelsArgument, as_json: JsonOption, **flags: Any) -> None:
    """Compile and tune the kernels that the database lacks for some models."""
    # A flag that was left out must not override the job file.
    given = {key: FLAGS[key].convert(value) for key, value in flags.items() if value is not None and value is not False}
    run_and_report(make_job(models or [], **given), as_json)


def _signature() -> Signature:
    """Return the signature from which typer makes the command, with a parameter for each flag of a job."""

    def parameter(name: str, annotation: object, default: object) -> Parameter:
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    parameters = [parameter("models", _ModelsArgument, None)]
    for key, flag in sorted(FLAGS.items(), key=lambda item: item[1].position):
        if flag.kind is bool:
            parameters.append(parameter(key, Annotated[bool, job_flag(key)], False))
        else:
            parameters.append(parameter(key, Annotated[flag.kind | None, job_flag(key)], None))
    return Signature([*parameters, parameter("as_json", JsonOption, False)])


warm.__signature__ = _signature()  # type: ignore[attr-defined]


def run_and_report(job: Job, as_json: bool) -> None:
    """Show progress and the summary, and exit with the job's code."""
    from cinn_ray.warming.run import run_job

    if job.watch:
        _watch(job, as_json)
        return
    with showing_progress() as on_progress:
        summary = run_job(job, on_progress=on_progress)
    _report(summary, job, as_json)
    fails_check = job.check and summary.left > 0
    if fails_check:
        _print_failed_check(summary, job)
    raise typer.Exit(1 if summary.failed or fails_check else 0)


def _watch(job: Job, as_json: bool) -> None:
    """Report each round. A signal is how a watcher is meant to end, so it is no failure."""
    from cinn_ray.storage.connection import Database
    from cinn_ray.warming.run import run_watcher

    errors = console(stderr=True)
    errors.print(f"Watching {Database(job.db)} for the shapes that servers record.")
    on_summary = partial(_report, job=job, as_json=as_json)
    try:
        run_watcher(job, ProgressLog(), on_summary, lambda message: errors.print(f"error: {message}"))
    except KeyboardInterrupt:
        errors.print("Stopped. What is stored is kept, and so are the shapes that are not yet tuned.")


def _report(summary: "Summary", job: Job, as_json: bool) -> None:
    if as_json:
        print_json(asdict(summary))
    else:
        _print_summary(summary, job)
    sys.stdout.flush()
    for failure in summary.failures:
        console(stderr=True).print(f"error: {failure}")


def _print_failed_check(summary: "Summary", job: Job) -> None:
    errors = console(stderr=True)
    lack = "missing or untuned" if job.mode == "check tuned" else "missing"
    for group in summary.details:
        if group.left:
            errors.print(f"{group.fusion_hash[:12]} for {group.target}, {lack}: {'  '.join(group.left_buckets)}")
    errors.print(f"error: {summary.left} of {summary.kernels} kernels are {lack}. Warm without --check.")
    if job.mode == "check tuned":
        unpin = command("cinn-ray", "db", "pin", "HASH", "--bucket", "LABEL", "--remove", "--db", summary.db)
        errors.print(f"A bucket that is pinned is not tuned until `{unpin}` frees it.")


def _print_summary(summary: "Summary", job: Job) -> None:
    from cinn_ray.planning.sampling import DEFAULT_RANGE

    is_dry_run = job.mode != "build"
    counts = ("uses", "kernels", *(("stored", "left") if is_dry_run else ("new", "gain")))
    rows = [
        (
            group.fusion_hash[:12],
            brief_place(group.target, group.hardware),
            group.uses,
            group.kernels,
            *((group.kernels - group.left, group.left) if is_dry_run else (group.compiled, ratio(group.gain))),
            group.ops,
        )
        for group in summary.details
    ]
    if rows:
        print_table(("group", "target", *counts, "ops"), rows, counts)
    out, unfinished = console(), sum(1 for group in summary.details if group.left)
    groups = f"{counted(summary.groups, 'group')} ({summary.unique_groups} unique)"
    out.print()
    verb = "needs" if summary.groups == 1 else "need"
    out.print(f"{groups} {verb} {counted(summary.kernels, 'kernel')}: ", end="")
    if is_dry_run:
        out.print(f"{summary.cached} stored, {summary.left} left.")
        if job.mode == "dry run":
            trials = counted(unfinished * job.trials, "trial")
            out.print(f"The job would search {counted(unfinished, 'group')}, with at most {trials} in all.")
    else:
        out.print(
            f"{summary.compiled} compiled, {summary.cached} cached, {summary.failed} failed. "
            f"{counted(summary.trials, 'trial')} in {summary.seconds:.1f} s."
        )
    if summary.library_ops:
        out.print(
            "Outside our kernels: " + ", ".join(f"{name} x{count}" for name, count in summary.library_ops.items())
        )
    for name in summary.default_dims:
        low, high = DEFAULT_RANGE
        option = command("--dim", f"{name}=LO..HI")
        out.print(f"{name} was given no range, so it got the default, {low}..{high}. Set one with {option}.")
    for note in summary.notes:
        out.print(note)
    is_idle = is_dry_run or not (summary.details or summary.library_ops)
    out.print(f"{'Nothing was written to' if is_idle else 'Stored in'} {summary.db}")
