"""CPU targets, and which of them this machine can run."""

import math
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SYSTEM = platform.system().lower()


@dataclass(frozen=True)
class CpuTarget:
    name: str
    machine: str
    march: str
    vector_bytes: int
    features: frozenset[str]  # As /proc/cpuinfo spells them.

    @property
    def registers(self) -> int:
        """Of vectors."""
        return 32 if "avx512f" in self.features else 16


_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_FASTEST_FIRST = (
    CpuTarget("cpu:x86-64-v4", "x86_64", "x86-64-v4", 64, _V4),
    CpuTarget("cpu:x86-64-v3", "x86_64", "x86-64-v3", 32, _V3),
    CpuTarget("cpu:x86-64-v2", "x86_64", "x86-64-v2", 16, _V2),
)
TARGETS = {target.name: target for target in _FASTEST_FIRST}


@cache
def runnable_targets() -> tuple[CpuTarget, ...]:
    """Fastest first."""
    if SYSTEM != "linux":
        return ()
    with Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    return tuple(
        target for target in _FASTEST_FIRST if target.machine == platform.machine() and target.features <= flags
    )


def available_threads() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # No such file, or "max": no quota.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def device_model() -> str:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
