"""Checking the processor, the C compiler and BLAS."""

import ctypes
import errno
import os
import platform
import re
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cinn_ray.backends.cpu.compiler import find_compiler
from cinn_ray.backends.cpu.features import listed_features, usable_features
from cinn_ray.backends.cpu.launcher import dgemm_address
from cinn_ray.backends.cpu.target import default_threads, device_model, runnable_targets
from cinn_ray.diagnosis.finding import Finding
from cinn_ray.errors import BuildError
from cinn_ray.serving.loader import load
from cinn_ray.util.keys import TRUSTED_KEYS_VARIABLE

# Each compiler has the macro of its major version and the oldest that works. clang is first, since it defines both.
_MIN_VERSIONS = {"clang": ("__clang_major__", 14), "gcc": ("__GNUC__", 12)}
_TIMEOUT_SECONDS = 60
_MAX_LOG_LINES = 4
_SOFTMAX = '<ir_version: 10, opset_import: ["": 21]> probe (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }'
_ROW_MAJOR, _NO_TRANSPOSE = 101, 111  # These are CBLAS's constants.
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


def check_processor() -> Finding:
    targets = [target.name for target in runnable_targets()]
    if not targets:
        found = f"No CPU target runs on this {platform.machine()} {platform.system()} machine."
        return Finding("failed", found, "Use Linux, on aarch64 or on x86-64 with SSE4.2.")
    found = f"{device_model()}, with {default_threads()} threads, runs {', '.join(targets)}."
    found += f" Optional instructions: {', '.join(sorted(usable_features())) or 'none'}."
    if listed_features() != usable_features():
        fix = "Use Linux 5.16 or later, outside any sandbox that refuses arch_prctl, and with no small signal stack."
        return Finding("warning", f"{found} It has AMX too, which Linux refuses.", fix)
    return Finding("ok", found)


def check_compiler() -> Finding:
    """Take a small model down the path of a miss in `load`: compile, load, compare with the reference, and run."""
    import onnx.parser

    name, is_new_enough = _identify(find_compiler())
    newer = "Install gcc 12 or clang 14 or later, and name it in $CC."
    folder_fix = "Make room in the temporary folder, or name a writable one in $TMPDIR."
    try:
        # `load` only warns when it cannot store what it compiled.
        with (
            tempfile.TemporaryDirectory(prefix="cinn-ray-") as folder,
            warnings.catch_warnings(action="error", category=UserWarning),
            _without_trusted_keys(),
        ):
            model = load(onnx.parser.parse_model(_SOFTMAX), Path(folder, "probe.db"), "cpu")
    except (OSError, UserWarning) as error:
        cause = str(error).partition(". ")[0]  # The advice that follows is for a database worth keeping.
        return Finding("failed", f"The temporary folder cannot be used. {cause}.", folder_fix)
    except BuildError as error:
        if isinstance(error.__cause__, OSError):
            fix = "Let this process run code from a memfd: mount /proc, and check vm.memfd_noexec and SELinux."
            return Finding("failed", f"What {name} compiled does not load: {error.__cause__}", fix)
        is_full = any(words in str(error) for words in _NO_ROOM)
        fix_build = (
            "Install the C library's headers (libc6-dev), and check the options in $CC." if is_new_enough else newer
        )
        opening = "\n".join(str(error).splitlines()[:_MAX_LOG_LINES])
        return Finding("failed", f"{name} did not build a kernel. {opening}", folder_fix if is_full else fix_build)
    if not np.allclose(model.run({"x": np.ones((3, 20), np.float32)})["y"], 1 / 20):
        return Finding("failed", f"{name} built a kernel that gives wrong results.", newer)
    if not is_new_enough:
        return Finding("warning", f"{name} built a kernel that ran, but may fail on others.", newer)
    return Finding("ok", f"{name} built a kernel for {model.target}, which loaded and ran.")


@contextmanager
def _without_trusted_keys() -> Iterator[None]:
    """Hide the trusted keys for the block, since under them `load` stores nothing, and warns of that."""
    keys = os.environ.pop(TRUSTED_KEYS_VARIABLE, None)
    try:
        yield
    finally:
        if keys is not None:
            os.environ[TRUSTED_KEYS_VARIABLE] = keys


def _identify(command: list[str]) -> tuple[str, bool]:
    """Return the compiler's name and version, and whether that is one we support."""
    macros = subprocess.run(
        [*command, "-dM", "-E", "-x", "c", "-"], input="", capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
    ).stdout
    for family, (macro, oldest) in _MIN_VERSIONS.items():
        if major := re.search(rf"#define {macro} (\d+)", macros):
            return f"{shlex.join(command)} ({family} {major[1]})", int(major[1]) >= oldest
    return f"{shlex.join(command)} (neither gcc nor clang)", False


def check_blas() -> Finding:
    """Multiply two small float64 matrices with the dgemm that the launcher would be given."""
    name = f"scipy-openblas32 {version('scipy-openblas32')}"
    matrix, scalar = [ctypes.c_void_p, ctypes.c_int], ctypes.c_double
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 6, scalar, *matrix, *matrix, scalar, *matrix)
    gemm = signature(dgemm_address())
    a, c = np.array([[1, 2], [3, 4]], np.float64), np.zeros((2, 2))
    gemm(_ROW_MAJOR, _NO_TRANSPOSE, _NO_TRANSPOSE, 2, 2, 2, 1, a.ctypes.data, 2, a.ctypes.data, 2, 0, c.ctypes.data, 2)
    if c.tolist() != [[7, 10], [15, 22]]:
        return Finding("failed", f"{name} gave a wrong product.", "Unset $OPENBLAS_CORETYPE, or install it again.")
    return Finding("ok", f"{name} multiplied two matrices.")
