"""Compiling HIP source to code objects. It needs no GPU."""

import re

from cinn_ray.backends.toolchain import find_program, run_compiler, version_of
from cinn_ray.errors import OverLimitError

_NEEDED = "Compiling for HIP needs hipcc 5.2 or later, which $HIPCC can name."
_FLAGS = (
    "-x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -c -O3 -std=c++17 -w -ffp-contract=off "
    "-fno-strict-aliasing -fno-gpu-flush-denormals-to-zero -fhip-fp32-correctly-rounded-divide-sqrt"
)
_SPILLS = re.compile(rb"\.vgpr_spill_count[^\0]")  # In the code object's notes, whose MessagePack writes 0 as itself.


def _find_hipcc() -> list[str]:
    return find_program("HIPCC", ["hipcc"], _NEEDED)


def version() -> str:
    return version_of(*_find_hipcc())


def compile_kernel(source: str, architecture: str, may_spill: bool = False) -> bytes:
    """Compile with hipcc. A kernel that spills registers raises OverLimitError unless `may_spill`."""
    command = [*_find_hipcc(), f"--offload-arch={architecture}", *_FLAGS.split()]
    code = run_compiler(command, source, "hip", _NEEDED, HIP_PLATFORM="amd")  # Or it may hand over to nvcc.
    if _SPILLS.search(code) and not may_spill:
        raise OverLimitError("It spills registers to memory.")
    return code
