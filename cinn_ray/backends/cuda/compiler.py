"""Compiling CUDA source to cubins, with NVRTC. It needs neither a GPU nor a toolkit."""

import re
from typing import Any

from cinn_ray.backends.cuda.target import has_bindings
from cinn_ray.errors import BuildError, CompileError, OverLimitError

# Contraction stays off for the reason that contract_sums gives.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v", "--disable-warnings")
_NEEDED = "Compiling for CUDA needs NVRTC. Install cinn-ray with its nvrtc extra: pip install '.[nvrtc]'."
_FIRST_WITH_CACHE = (12, 9)


def find_nvrtc() -> Any:
    """Return NVRTC's bindings, or raise a BuildError that says how to install them."""
    if not has_bindings():
        raise BuildError(_NEEDED)
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BuildError(_NEEDED) from error
    return nvrtc


def version() -> str:
    return "NVRTC {}.{}".format(*find_nvrtc().nvrtcVersion()[1:])


def oldest_driver() -> int:
    """Return the oldest driver that loads this NVRTC's cubins, which is the first of its major version."""
    return 1000 * int(find_nvrtc().nvrtcVersion()[1])


def compile_kernel(source: str, architecture: str, may_spill: bool = False) -> bytes:
    """Compile to a cubin and not to PTX, which an older driver could not read.

    A kernel that spills registers raises OverLimitError unless `may_spill`.
    """
    nvrtc = find_nvrtc()
    version = tuple(nvrtc.nvrtcVersion()[1:])
    known = [f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    if architecture not in known:
        raise BuildError(
            f"NVRTC {version[0]}.{version[1]} cannot compile for {architecture}, only for "
            f"{', '.join(known)}. Install a later NVRTC, or name another target."
        )
    flags = [f"--gpu-architecture={architecture}", *_OPTIONS]
    if version >= _FIRST_WITH_CACHE:
        flags.append("--no-cache")  # A result from the cache would come without the assembler's report.
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [flag.encode() for flag in flags]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).rstrip(b"\0").decode()
        if status:
            raise CompileError(f"NVRTC ended with {status.name}.\n{log[:2000]}".strip())
        spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
        if not spills:
            raise CompileError(f"NVRTC did not say whether the kernel spills.\n{log[:2000]}".strip())
        if max(spills) and not may_spill:
            raise OverLimitError(f"It spills {max(spills)} bytes of registers to memory.")
        return _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    """Read one of a program's outputs through NVRTC's pair of functions for its size and its bytes."""
    text = bytearray(get_size(program)[1])
    get(program, text)
    return bytes(text)
