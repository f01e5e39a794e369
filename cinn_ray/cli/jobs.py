"""This is `cinn-ray jobs`, which lists and shows jobs, and follows and cancels submitted ones."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cinn_ray.cli.terminal import DbOption, JsonOption, console, print_json, print_table
from cinn_ray.errors import BuildError, UsageError
from cinn_ray.errors.quoting import command, with_margin
from cinn_ray.formats.jobs import ADDRESS_VARIABLE, Progress
from cinn_ray.util.units import counted, format_time

if TYPE_CHECKING:
    from cinn_ray.query.database import KernelDatabase
    from cinn_ray.scheduler.jobs import JobRecord, JobServer

app = typer.Typer(help="Look after jobs.", no_args_is_help=True)

AddressOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ray's job server, as http://HOST:8265. Default: $RAY_API_SERVER_ADDRESS."),
]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The id that submit or `jobs ls` printed.")]

INTERRUPTED = 130
_MAX_MODELS = 3  # A row of the table names at most so many.
_COLUMNS: Mapping[str, Callable[[Mapping[str, Any]], object]] = {
    **{name: itemgetter(name) for name in ("id", "kind", "status")},
    "done": lambda job: f"{job['done']}/{job['total']}",
    "failed": itemgetter("failed"),
    "time": lambda job: _time(job["seconds"]),
    "left": lambda job: _time(job["seconds_left"]),
    "started": itemgetter("started_at"),
    "by": itemgetter("started_by"),
    "models": lambda job: _some(job["settings"]["models"]),
}
_NUMERIC_COLUMNS = ("done", "failed", "time", "left")


@app.command("ls")
def list_jobs(db: DbOption = None, address: AddressOption = None, as_json: JsonOption = False) -> None:
    """List the jobs in a database, or those that cinn-ray submitted to a cluster."""
    if database := _choose_database(db, address):
        jobs = database.jobs()
        if as_json:
            print_json(jobs)
        else:
            print_table(list(_COLUMNS), ([cell(job) for cell in _COLUMNS.values()] for job in jobs), _NUMERIC_COLUMNS)
        return
    records = _connect(address).records()
    if as_json:
        print_json([asdict(record) for record in records])
        return
    rows = [(it.id, it.status, it.exit_code, it.submitted, it.seconds, _some(it.models)) for it in records]
    print_table(("id", "status", "exit", "submitted", "seconds", "models"), rows, ("exit", "seconds"))


@app.command()
def show(job_id: IdArgument, db: DbOption = None, address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Show a job's progress, settings and failures."""
    if database := _choose_database(db, address):
        record = database.job(job_id)
    else:
        server = _connect(address)
        record = asdict(server.find(job_id)) | {"progress": server.progress(job_id)}
    if as_json:
        print_json(record)
        return
    for name, value in _describe(record) if database else record.items():
        if value not in (None, ""):
            console().print(f"{name.replace('_', ' '):<10} {', '.join(value) if isinstance(value, list) else value}")


def _choose_database(db: str | None, address: str | None) -> "KernelDatabase | None":
    """Return the database to ask, or None for the cluster. An option outranks the environment."""
    if db and address:
        raise UsageError("Give --db to ask a database, or --address to ask a cluster, and not both.")
    if not db and (address or os.environ.get(ADDRESS_VARIABLE)):
        return None
    from cinn_ray.query.database import KernelDatabase
    from cinn_ray.storage.connection import Database

    if not db and not Database(None).exists():
        raise UsageError(
            "Name a database with --db, or a cluster's job server with --address http://HOST:8265, "
            f"or in {ADDRESS_VARIABLE}."
        )
    return KernelDatabase(db)


def _describe(job: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield the headings and the lines that show a job from the database."""
    yield from ((name, job[name]) for name in ("id", "status", "kind"))
    yield "progress", Progress(*(job[name] for name in ("id", "done", "total", "failed", "trials", "seconds_left")))
    yield "started", f"{job['started_at']} by {job['started_by']}"
    yield (
        "last seen" if job["status"] in ("running", "lost") else "ended",
        f"{job['seen_at']}, after {_time(job['seconds'])}",
    )
    yield "host", f"{job['host']}, with cinn-ray {job['version']}"
    for name, value in job["settings"].items():
        if value not in (None, "", [], {}):
            is_text = isinstance(value, str) or name in ("models", "targets")
            yield name, value if is_text else json.dumps(value)
    if summary := job["summary"]:
        counts = ", ".join(f"{summary[name]} {name}" for name in ("compiled", "cached", "failed", "left"))
        yield "summary", f"{counted(summary['kernels'], 'kernel')}: {counts}. {counted(summary['trials'], 'trial')}."
        yield from (("note", note) for note in summary["notes"])
    yield from (("failure", failure) for failure in job["failures"])


@app.command()
def logs(
    job_id: IdArgument,
    address: AddressOption = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the job ends.")] = False,
) -> None:
    """Print a job's log."""
    server = _connect(address)
    if follow:
        follow_log(server, job_id)
    else:
        print(server.log(job_id), end="")


@app.command()
def cancel(job_id: IdArgument, address: AddressOption = None) -> None:
    """Stop a job. What it has stored is kept."""
    record = _connect(address).cancel(job_id)
    if not record.has_ended:
        raise BuildError(f"{job_id} was told to stop, but is still {record.status}. Check again with `jobs show`.")
    ending = "is stopped. What it stored is kept" if record.status == "stopped" else f"had already {record.status}"
    console().print(f"{job_id} {ending}.")


def follow_log(server: "JobServer", job_id: str, stderr: bool = False) -> "JobRecord":
    """Print the log until the job ends. Leaving early does nothing to the job."""
    errors = console(stderr=True)
    try:
        write = partial(print, end="", flush=True, file=sys.stderr if stderr else sys.stdout)
        record = server.follow(job_id, write, lambda text: errors.print(with_margin(f"warning: {text}")))
    except KeyboardInterrupt:
        errors.print()
        cancel = command("cinn-ray", "jobs", "cancel", job_id, "--address", server.address)
        errors.print(f"The job goes on. Stop it with: {cancel}")
        raise typer.Exit(INTERRUPTED) from None
    except BuildError as error:
        raise BuildError(f"{error} The job {job_id} may still be running.") from error
    if record.status != "succeeded":
        errors.print(with_margin(f"{job_id} {record.status}. {record.message}".strip()))
    return record


def _connect(address: str | None) -> "JobServer":
    from cinn_ray.scheduler.jobs import JobServer

    return JobServer(address)


def _some(models: Sequence[str]) -> str:
    more = len(models) - _MAX_MODELS
    return ", ".join(models[:_MAX_MODELS]) + (f" and {more} more" if more > 0 else "")


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else format_time(seconds)
