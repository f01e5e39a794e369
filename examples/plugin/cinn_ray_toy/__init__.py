"""A made-up device with eight threads in a block, no warps, and the host's memory. It runs on one core."""

import ctypes
from importlib.resources import files
from tempfile import NamedTemporaryFile

import numpy as np
from numpy.typing import NDArray

from cinn_ray.plugins import Device, Family, Launcher, Target, find_program, run_compiler

_ADVICE = "The toy device needs g++, which $CXX can name."
_FLAGS = "-std=c++17 -O2 -shared -fPIC -s -w -ffp-contract=off -fno-strict-aliasing"


def compile_kernel(source: str, target: Target, may_spill: bool) -> bytes:
    return run_compiler([*find_program("CXX", ["g++"], _ADVICE), *_FLAGS.split()], source, "cpp", _ADVICE)


class ToyLauncher(Launcher):
    def __init__(self, ordinal: int) -> None:
        self._blocks: dict[int, NDArray[np.uint8]] = {}

    def allocate(self, size: int) -> int:
        block = np.empty(size, np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self._blocks[address]

    def upload(self, address: int, data: NDArray[np.uint8]) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def download(self, address: int, into: NDArray[np.uint8]) -> None:
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def load(self, code: bytes) -> ctypes.CDLL:
        with NamedTemporaryFile(buffering=0) as file:
            file.write(code)
            return ctypes.CDLL(file.name)

    def launch(self, module: ctypes.CDLL, name: str, grid: tuple[int, int], threads: int, parameters: bytes) -> None:
        getattr(module, name)(*map(ctypes.c_int64, grid), parameters)

    def wait(self) -> None:
        pass  # A launch is over when it returns.


FAMILY = Family(
    name="toy",
    targets=[Target(name="toy:v1", warp=1, multiprocessors=1, most_threads=8, shared_bytes=16 << 10)],
    dialect=files(__name__).joinpath("dialect.h").read_text("utf-8"),
    compile=compile_kernel,
    find_devices=lambda: [Device(family="toy", model="Toy One", targets=("toy:v1",), uses_cores=True)],
    open=ToyLauncher,
    ray_resource="toy",
    suffixes=("cpp", "so"),
)
