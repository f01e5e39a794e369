"""C source to shared libraries, with the system's compiler."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from cinn_ray.backends.headers import read_native
from cinn_ray.errors import BuildError, CompileError

_SECONDS = 120
_NEEDED = "cinn-ray needs gcc 12 or clang 14 or later, which $CC can name."
_NO_ROOM = "The temporary folder, which $TMPDIR can name, must have room."
_LEAST_ROOM = 1 << 20
# Contraction stays off: fusing x * s into x * s - max would leave the maximum minus itself nonzero.
# Null checks stay in: gcc 12 writes some addresses of backward loops as offsets from 0, then takes those for null
# dereferences and deletes the whole call.
_FLAGS = (
    "-O2 -std=gnu11 -shared -fPIC -s -w -fvisibility=hidden -fwrapv -fno-strict-aliasing -ffp-contract=off "
    "-fno-math-errno -fno-trapping-math -fno-tree-vectorize -fno-asynchronous-unwind-tables "
    "-fno-delete-null-pointer-checks"
)


def kernel_source(body: str, lanes: int) -> str:
    """A file that compiles by itself."""
    headers = read_native("types.h", "cpu/abi.h", "cpu/prelude.h", "scalar.h", "cpu/vector.h", "cpu/math.h")
    return f"#define LANES {lanes}\n\n{headers}\n{body}"


def find_compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BuildError(f"CC is {os.environ['CC']!r}, which is no command: {error}. {_NEEDED}") from error
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC is {chosen[0]!r}, which is not on PATH" if chosen else "there is no cc, gcc or clang on PATH"
    raise BuildError(f"Compiling needs a C compiler, but {missing}. {_NEEDED} A warmed database needs none.")


def compile_kernel(source: str, march: str) -> bytes:
    return _compile(source, [f"-march={march}", "-nostartfiles", "-lm"])


@cache
def compile_runner() -> bytes:
    source = read_native("types.h", "cpu/abi.h", "cpu/threads.h", "cpu/matmul.h", "cpu/runner.c")
    return _compile("#define _GNU_SOURCE\n" + source, ["-pthread"])


def _compile(source: str, flags: list[str]) -> bytes:
    try:
        return _run_compiler(source, flags)
    except OSError as error:
        raise BuildError(f"Cannot compile: {error}. {_NO_ROOM} {_NEEDED}") from error


def _run_compiler(source: str, flags: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="cinn-ray-") as folder:
        library = Path(folder, "kernel.so")
        command = [*find_compiler(), *_FLAGS.split(), "-pipe", "-x", "c", "-", "-o", str(library), *flags]
        # In a group of its own, so that a timeout ends the compiler proper and not just its driver.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
        ) as run:
            try:
                log = run.communicate(source, _SECONDS)[1]
            except subprocess.TimeoutExpired:
                os.killpg(run.pid, signal.SIGKILL)
                raise CompileError(f"{command[0]} did not finish in {_SECONDS} s.") from None
        if run.returncode and shutil.disk_usage(folder).free < _LEAST_ROOM:
            raise BuildError(f"Cannot compile, since {Path(folder).parent} is full. {_NO_ROOM}")
        if run.returncode:
            raise CompileError(f"{command[0]} ended with status {run.returncode}. {_NEEDED}\n{log[:2000]}".strip())
        return library.read_bytes()
