"""Finding and running a compiler."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from cinn_ray.errors import BuildError, CompileError

_SECONDS = 120
_NO_ROOM = "The temporary folder, which $TMPDIR can name, must have room."
_MIN_ROOM = 1 << 20


def find_program(variable: str, usual: Sequence[str], advice: str) -> list[str]:
    """Return the command in an environment variable, or else the first of the usual ones that is on PATH."""
    try:
        chosen = shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} is {os.environ[variable]!r}, which is no command: {error}. {advice}") from error
    for command in [chosen] if chosen else [[name] for name in usual]:
        if shutil.which(command[0]):
            return command
    names = " or ".join(filter(None, [", ".join(usual[:-1]), usual[-1]]))
    missing = f"{variable} is {chosen[0]!r}, which is not on PATH" if chosen else f"there is no {names} on PATH"
    raise BuildError(f"Compiling needs a compiler, but {missing}. {advice} A warmed database needs none.")


@cache
def version_of(*command: str) -> str:
    """Return the first line that a compiler prints of its version, or its name if it prints none."""
    asking = [*command, "--version"]
    try:
        printed = subprocess.run(asking, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise BuildError(f"`{shlex.join(asking)}` did not finish in {_SECONDS} s. Check that compiler.") from None
    return printed.stdout.decode(errors="replace").strip().partition("\n")[0] or command[0]


def run_compiler(
    command: Sequence[str], source: str, suffix: str, advice: str = "", libraries: Sequence[str] = (), **variables: str
) -> bytes:
    """Run `command SOURCE -o BINARY libraries` with `variables` set, and return the binary. Errors carry `advice`."""
    try:
        with tempfile.TemporaryDirectory(prefix="cinn-ray-") as folder:
            given, made = Path(folder, f"kernel.{suffix}"), Path(folder, "kernel.out")
            given.write_text(source, "utf-8")
            status, log = _run([*command, str(given), "-o", str(made), *libraries], os.environ | variables)
            if status and shutil.disk_usage(folder).free < _MIN_ROOM:
                raise BuildError(f"Cannot compile, since {Path(folder).parent} is full. {_NO_ROOM}")
            if status:
                raise CompileError(f"{command[0]} ended with status {status}. {advice}\n{log[:2000]}".strip())
            if not made.exists():
                raise CompileError(f"{command[0]} ended with status 0, but wrote no binary. {advice}".strip())
            return made.read_bytes()
    except OSError as error:
        raise BuildError(f"Cannot compile: {error}. {_NO_ROOM} {advice}") from error


def _run(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, str]:
    """Run a compiler with a time limit, and return its exit status and its log."""
    # In a group of its own, so that a timeout ends the compiler proper and not just its driver.
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace", env=environment, process_group=0
    ) as run:
        try:
            log = run.communicate(timeout=_SECONDS)[1]
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            raise CompileError(f"{command[0]} did not finish in {_SECONDS} s.") from None
    return run.returncode, log
