"""The cinn-ray program."""

import signal
import sys
from typing import Annotated

import typer

from cinn_ray.cli import db, jobs
from cinn_ray.cli.doctor import doctor
from cinn_ray.cli.explain import explain
from cinn_ray.cli.report import report
from cinn_ray.cli.run import run
from cinn_ray.cli.submit import submit, warm_parcel
from cinn_ray.cli.terminal import console
from cinn_ray.cli.warm import warm
from cinn_ray.errors import CinnRayError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(warm)
app.command()(run)
app.command()(doctor)
app.command()(explain)
app.command()(report)
app.command()(submit)
app.command(hidden=True)(warm_parcel)
app.add_typer(jobs.app, name="jobs")
app.add_typer(db.app, name="db")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"cinn-ray {version('cinn-ray')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Compile and tune a model once on Ray, then serve every shape from a kernel database."""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop Ray and clean up, as for Ctrl-C.
    try:
        app(prog_name="cinn-ray")
    except CinnRayError as error:
        console(stderr=True).print(f"error: {error}")
        sys.exit(error.exit_code)
