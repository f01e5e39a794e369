"""The names of targets, and which of them this machine can run. Serving imports this, so it stays light."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from cinn_ray.backends.cpu import target as cpu
from cinn_ray.backends.cuda import target as cuda
from cinn_ray.backends.cuda.compiler import find_nvrtc
from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.errors import BuildError, DeviceError, UsageError, suggest

KERNEL_ABI = 1  # Of cpu/native/abi.h and cuda/manifest.py. A row with another number cannot run.
RUNNER_ABI = 1  # Of the programs that cpu/launcher.py writes for runner.c.
REVISION = 3  # Of the code that makes kernels. It ranks rows and never rules one out.


def parse_target(text: str) -> str:
    """A target's own name. "cpu" becomes this machine's; "cuda" stays, since only the workers know their GPUs."""
    name = str(text).strip().lower()
    if name == "cpu":
        if not cpu.runnable_targets():
            raise UsageError(f"cinn-ray runs on x86-64 Linux, and this is {platform.machine()} {platform.system()}.")
        return cpu.runnable_targets()[0].name
    known = ["cpu", *cpu.TARGETS, cuda.ANY_GPU, *cuda.TARGETS]
    if name not in known:
        raise UsageError(
            f"Unknown target {text!r}.{suggest(name.replace('gpu', 'cuda'), known)} The targets are {', '.join(known)}."
        )
    return name


def is_cuda(target: str) -> bool:
    return target.startswith(cuda.ANY_GPU)


def stored_name(target: str, disabled: Sequence[str]) -> str:
    """Kernels made without some passes are stored as another target's, so only those who ask for them get them."""
    return "~".join([target, *disabled])


def tunable_gpus() -> list[cuda.Gpu]:
    """This machine's GPUs, if it has what timing kernels on them needs."""
    with suppress(DeviceError):
        return find_gpus() if find_spec("pycuda") else []
    return []


def default_targets() -> list[str]:
    """The CPU stays among them beside a GPU, so that the database serves wherever it did without one."""
    with suppress(BuildError):
        if any(gpu.targets for gpu in tunable_gpus()) and find_nvrtc():
            return ["cpu", cuda.ANY_GPU]
    return ["cpu"]
