"""C source to shared libraries, with the system's compiler."""

import platform
from functools import cache

from cinn_ray.backends.cpu.target import CpuTarget
from cinn_ray.backends.headers import read_native
from cinn_ray.backends.toolchain import find_program, run_compiler

_NEEDED = "cinn-ray needs gcc 12 or clang 14 or later, which ${} can name."
# Contraction stays off: fusing x * s into x * s - max would leave the maximum minus itself nonzero.
# Null checks stay in: gcc 12 writes some addresses of backward loops as offsets from 0, then takes those for null
# dereferences and deletes the whole call.
_FLAGS = (
    "-O2 -std=gnu11 -shared -fPIC -s -w -fvisibility=hidden -fwrapv -fno-strict-aliasing -ffp-contract=off "
    "-fno-math-errno -fno-trapping-math -fno-tree-vectorize -fno-asynchronous-unwind-tables "
    "-fno-delete-null-pointer-checks -pipe"
)


def kernel_source(body: str, lanes: int) -> str:
    """A file that compiles by itself."""
    headers = read_native("types.h", "cpu/abi.h", "cpu/prelude.h", "scalar.h", "cpu/vector.h", "cpu/math.h")
    return f"#define LANES {lanes}\n\n{headers}\n{body}"


def find_compiler(machine: str = platform.machine()) -> list[str]:
    usual = ["cc", "gcc", "clang"] if machine == platform.machine() else [f"{machine}-linux-gnu-gcc"]
    return find_program(_variable(machine), usual, _NEEDED.format(_variable(machine)))


def compile_kernel(source: str, target: CpuTarget) -> bytes:
    return _compile(source, target.machine, [f"-march={target.march}", "-nostartfiles", "-lm"])


@cache
def compile_runner(machine: str = platform.machine()) -> bytes:
    source = read_native("types.h", "cpu/abi.h", "cpu/threads.h", "cpu/matmul.h", "cpu/runner.c")
    return _compile("#define _GNU_SOURCE\n" + source, machine, ["-pthread"])


def _variable(machine: str) -> str:
    return "CC" if machine == platform.machine() else f"CC_{machine.upper()}"


def _compile(source: str, machine: str, flags: list[str]) -> bytes:
    command = [*find_compiler(machine), *_FLAGS.split()]
    return run_compiler(command, source, "c", _NEEDED.format(_variable(machine)), flags)
