"""The cinn-ray program, which gathers the commands and turns errors into messages and exit codes."""

import errno
import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from cinn_ray.cli import db, jobs
from cinn_ray.cli.conform import conform
from cinn_ray.cli.doctor import doctor
from cinn_ray.cli.explain import explain
from cinn_ray.cli.report import report
from cinn_ray.cli.run import run
from cinn_ray.cli.submit import submit, warm_archive
from cinn_ray.cli.terminal import console
from cinn_ray.cli.warm import warm
from cinn_ray.errors import CinnRayError
from cinn_ray.formats.versions import RELEASE

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(warm)
app.command()(run)
app.command()(doctor)
app.command()(conform)
app.command()(explain)
app.command()(report)
app.command()(submit)
app.command(hidden=True)(warm_archive)
app.add_typer(jobs.app, name="jobs")
app.add_typer(db.app, name="db")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cinn-ray {RELEASE}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Compile and tune a model once on Ray, then serve every shape from a kernel database."""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop Ray and clean up, as for Ctrl-C.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: console(stderr=True).print(f"warning: {message}")
            app(prog_name="cinn-ray")
    except CinnRayError as error:
        _fail(str(error), error.exit_code)
    except MemoryError:
        _fail("This machine has run out of memory. Give smaller inputs or ranges, or use a larger one.", 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room, and run this again.", 1)


def _fail(message: str, code: int) -> NoReturn:
    console(stderr=True).print(f"error: {message}")
    sys.exit(code)
