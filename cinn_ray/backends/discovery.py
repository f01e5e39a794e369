"""Finding this machine's devices from a child process.

A driver that has been started does not survive `fork`. Were `warm` to start it, no worker that its caller forks later
could use a GPU.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec

from cinn_ray.backends.cuda.driver import require_visible_gpus
from cinn_ray.backends.gpu.families import family_of
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.backends.targets import CPU, CUDA
from cinn_ray.errors import BuildError, CinnRayError, DeviceError

_TIMEOUT_SECONDS = 120


def tunable_gpus(family: str) -> list[Gpu]:
    """List this machine's devices of a family. Raise, with the reason, if kernels can be checked on none."""
    if family == CUDA:
        require_visible_gpus()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    found: list[Gpu] | CinnRayError = pickle.loads(_ask_child(family, frozenset(environment.items())))
    if isinstance(found, CinnRayError):
        raise found
    return found


def default_targets() -> list[str]:
    """Return the targets of a job that names none: the CPU, and CUDA if kernels can be tuned for it here.

    The CPU stays among them beside a GPU, so that the database serves wherever it did without one.
    """
    from cinn_ray.backends.cuda.compiler import find_nvrtc

    try:
        can_tune = find_spec("pycuda") and any(gpu.targets for gpu in tunable_gpus(CUDA)) and find_nvrtc()
    except (BuildError, DeviceError):
        return [CPU]
    return [CPU, CUDA] if can_tune else [CPU]


@lru_cache(maxsize=8)  # A job asks several times.
def _ask_child(family: str, environment: frozenset[tuple[str, str]]) -> bytes:
    """Run this module as a child process, and return the devices or the error that it pickles."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, family],
            env=dict(environment),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"The driver for {family} did not answer in {_TIMEOUT_SECONDS} s.") from None
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"The search for {family} devices ended with status {child.returncode}. {last_line}".strip())
    return child.stdout


def _find_here(family: str) -> list[Gpu]:
    """List the devices from this process, which starts their driver."""
    gpus = family_of(family).find_devices()
    if family != CUDA:
        return list(gpus)
    if not find_spec("pycuda"):
        raise DeviceError("Timing needs PyCUDA, from the cuda extra: pip install '.[cuda]'.")
    from cinn_ray.backends.cuda.cublaslt_api import installed_version

    return [replace(gpu, library_version=installed_version()) for gpu in gpus]


def _main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # A driver may print.
        try:
            pickle.dump(_find_here(sys.argv[1]), answer)
        except CinnRayError as error:
            pickle.dump(error, answer)


if __name__ == "__main__":
    _main()
