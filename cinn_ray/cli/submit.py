"""This is `cinn-ray submit`, and the hidden command that is its other end on the cluster."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from cinn_ray.cli.jobs import INTERRUPTED, AddressOption, follow_log
from cinn_ray.cli.terminal import JsonOption, PrecisionOption, console, print_json
from cinn_ray.cli.warm import run_and_report
from cinn_ray.errors.quoting import command


def submit(
    file: Annotated[str, typer.Argument(metavar="JOB.toml", help="A job file, as for warm.")],
    address: AddressOption = None,
    db: Annotated[
        str | None, typer.Option("--db", metavar="URL", help="A PostgreSQL URL. Default: the job's, else $CINN_RAY_DB.")
    ] = None,
    precision: PrecisionOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Print the job's log, and end with its exit code.")] = False,
    install: Annotated[bool, typer.Option("--install", help="Have Ray install cinn-ray's dependencies.")] = False,
    sign: Annotated[
        str | None, typer.Option(metavar="KEY_FILE", help="Sign with the key at this path on the cluster's head node.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Hand a warming job to a Ray cluster's job server."""
    from cinn_ray.submission.submit import submit_job
    from cinn_ray.warming.job import make_job

    errors = console(stderr=True)
    job = make_job(file, db=db, address="auto", precision=precision, sign=sign)
    submission = submit_job(job, address, install, lambda text: errors.print(f"warning: {text}"))
    server, record, code = submission.server, submission.record, 0
    console(stderr=as_json).print(record.id)
    if wait:
        record = follow_log(server, record.id, stderr=as_json)
        # A job that never ran has no code, and one that a signal killed has a negative one.
        code = {"succeeded": 0, "stopped": INTERRUPTED}.get(record.status, max(record.exit_code or 1, 1))
    else:
        follow = command("cinn-ray", "jobs", "logs", record.id, "--follow", "--address", server.address)
        errors.print(f"Submitted. Follow it with: {follow}")
    if as_json:
        print_json(asdict(record) | {"skipped": submission.skipped})
    if submission.skipped and not code:
        code = 1
    raise typer.Exit(code)


def warm_archive() -> None:
    """Run the job that submit packed into the current folder."""
    from cinn_ray.submission.job_archive import unpack

    run_and_report(replace(unpack(Path.cwd()), address=os.environ.get("RAY_ADDRESS") or "auto"), as_json=False)
