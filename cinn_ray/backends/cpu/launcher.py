"""Loading native code from memory, and writing the programs that the launcher executes."""

import ctypes
import os
import platform
import weakref
from _ctypes import dlclose
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from cinn_ray.backends.cpu.features import why_unsupported
from cinn_ray.dtypes import Array
from cinn_ray.errors import BuildError, MissError
from cinn_ray.formats.manifest import read_layouts

NEEDS_A_COPY = -1  # What the launcher returns, before running anything, for a strided or misaligned array.
STATUS_BITS = 8
ABSOLUTE = -1
SPIN_SECONDS = 200e-6  # Workers wait so long for the next job before they sleep, as threads.h says.
# An operand is (position in the call's list of arrays, byte offset), or (ABSOLUTE, address).
Operand: TypeAlias = tuple[int, int]
Execute: TypeAlias = Callable[[bytes, list[Array]], int]  # It runs a program on the call's arrays.

_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)
_serials = count(1)


def open_library(binary: bytes, loader: type[ctypes.CDLL]) -> ctypes.CDLL:
    """Load a shared library from memory. This works where every file system is read-only or noexec."""
    try:
        with os.fdopen(_create_memfd(), "wb") as file:
            file.write(binary)
            file.flush()
            # The loader knows libraries by their paths and descriptors get reused, so each path is spelled differently.
            detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_serials):b}")
            return loader(f"/proc/self/fd/{detour}{file.fileno()}")
    except OSError as error:
        raise BuildError(f"A stored binary does not load on this machine ({error}). Warm again from here.") from error


def _create_memfd() -> int:
    """Make the system call itself, since conda's Python is built against a glibc without it, so its `os` has none."""
    number = ctypes.c_long(_SYS_MEMFD_CREATE[platform.machine()])
    descriptor: int = _libc.syscall(number, b"cinn-ray", ctypes.c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class CpuKernel(Protocol):
    """What a program needs of a kernel: its entry's address, its scratch and its arguments."""

    entry: int

    def scratch_bytes(self, dims: Sequence[int], threads: int) -> int: ...

    def arguments(self, dims: Sequence[int]) -> Sequence[int]:
        """Return the words that `entry` finds as its call's dims."""


class NativeKernel:
    """A compiled kernel, which stays loaded for as long as this object lives."""

    def __init__(self, binary: bytes) -> None:
        if reason := why_unsupported(binary):
            raise BuildError(f"A kernel cannot run here. {reason}")
        library = open_library(binary, ctypes.CDLL)
        weakref.finalize(self, dlclose, library._handle).atexit = False
        self.entry = _address(library.cinn_kernel)
        self.layouts = read_layouts(binary)
        self._scratch = library.cinn_scratch
        self._scratch.argtypes, self._scratch.restype = [ctypes.c_char_p, ctypes.c_int64], ctypes.c_int64

    def scratch_bytes(self, dims: Sequence[int], threads: int) -> int:
        return int(self._scratch(array("q", dims).tobytes(), threads))

    def arguments(self, dims: Sequence[int]) -> Sequence[int]:
        return dims


class NativeLauncher:
    """The loaded launcher. `run` executes a program, and `matmul` serves the plans of release 0.1.0."""

    def __init__(self, binary: bytes) -> None:
        library = open_library(binary, ctypes.PyDLL)
        self.matmul = _address(library.cinn_matmul)
        entries = library.cinn_run, getattr(library, "cinn_run_with_openmp", library.cinn_run)  # ABI 1 has only one.
        for entry in entries:
            entry.argtypes, entry.restype = [ctypes.c_char_p, ctypes.py_object], ctypes.c_int64
        self.run: Execute = entries[0]
        self.run_with_openmp: Execute = entries[1]
        self.rest: Callable[[], object] = getattr(library, "cinn_rest", lambda: None)  # ABI 1 lacks it.


@cache
def load_launcher(binary: bytes) -> NativeLauncher:
    """Load the launcher once for each process, since it owns the thread pool."""
    return NativeLauncher(binary)


@cache
def dgemm_address() -> int:
    """Return the address of OpenBLAS's float64 GEMM, set to run on the calling thread."""
    # Importing the package would make its symbols global, where they could displace SciPy's own copy.
    package = find_spec("scipy_openblas32")
    if not (package and package.origin):
        problem = "Release 0.1.0 planned this model's float64 matmuls for OpenBLAS, which the serving wheel lacks."
        raise MissError(problem, "Warm the model again, or run `pip install scipy-openblas32`.")
    library = ctypes.CDLL(str(next(Path(package.origin).parent.glob("lib/libscipy_openblas*.so"))))
    library.scipy_openblas_set_num_threads(1)
    return _address(library.scipy_cblas_dgemm)


@dataclass(frozen=True)
class Launch:
    """One call of a kernel in a program."""

    entry: int
    buffers: Sequence[Operand]
    dims: Sequence[int]
    scratch: int = -1  # A byte offset into the arena, which is the call's last array.


class StepWords(NamedTuple):
    """The positions of a launch's parts among the words of a program."""

    scratch: int
    offsets: range  # Each buffer has one.
    dims: range


def locate_steps(words: Sequence[int]) -> Iterator[StepWords]:
    """Yield where each launch of an encoded program lies, for a caller that changes it in place."""
    start = 3
    for _ in range(words[2]):
        dims = start + 4 + 2 * words[start + 2]
        yield StepWords(start + 1, range(start + 5, dims, 2), range(dims, dims + words[start + 3]))
        start = dims + words[start + 3]


def encode_program(launches: Sequence[Launch], array_count: int, threads: int) -> bytes:
    """Encode launches as the 64-bit words that launcher.c reads."""
    words = array("q", [threads, array_count, len(launches)])
    for launch in launches:
        words.extend([launch.entry, launch.scratch, len(launch.buffers), len(launch.dims)])
        words.extend([word for operand in launch.buffers for word in operand])
        words.extend(launch.dims)
    return words.tobytes()
