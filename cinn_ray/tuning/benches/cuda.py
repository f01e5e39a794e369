"""Running one group at one shape on a GPU."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import prod

import numpy as np

from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.backends.cuda.launcher import GpuKernel, Launcher, launcher_for
from cinn_ray.backends.cuda.manifest import Launch, SizedKernel, WorkingMemory
from cinn_ray.dtypes import Array
from cinn_ray.records import Point
from cinn_ray.tuning.benches.base import BAD_INDEX, FENCE, POISON, STRAY_WRITE, Outputs
from cinn_ray.tuning.comparison import agree, tolerances

_SAMPLE_US = 100  # Short kernels repeat until a sample takes this long, since events resolve about half a microsecond.
_MOST_REPEATS = 16
FETCHED_BYTES = 1 << 18  # Larger outputs are compared on the GPU.


class GpuDevice:
    threads = 0

    def __init__(self, ordinal: int = 0) -> None:
        self.gpu = find_gpus()[ordinal]
        self._launcher = launcher_for(ordinal, threading.get_ident())
        self.model = self.gpu.model

    def active(self) -> AbstractContextManager[None]:
        return self._launcher.active()

    def load(self, code: bytes) -> GpuKernel:
        return self._launcher.load(code)

    def bench(self, point: Point, inputs: list[Array], outputs: Outputs) -> "GpuBench":
        sources = [_Fenced(self._launcher, array.nbytes) for array in inputs]
        for source, array in zip(sources, inputs, strict=True):
            if array.nbytes:
                self._launcher.pycuda.memcpy_htod(source.address, array.reshape(-1).view(np.uint8))
        return GpuBench(self._launcher, point, inputs, sources, outputs)


class _Fenced:
    def __init__(self, launcher: Launcher, size: int) -> None:
        self._launcher, self.size = launcher, size
        self._whole = -(-(size + 2 * FENCE) // 16) * 16
        self._memory = launcher.pycuda.mem_alloc(self._whole)
        self.address = int(self._memory) + FENCE

    def poison(self) -> None:
        self._launcher.fill(int(self._memory), POISON, self._whole)

    def read(self, start: int, size: int) -> Array:
        found = np.empty(size, np.uint8)
        if size:
            self._launcher.pycuda.memcpy_dtoh(found, self.address + start)
        return found

    def is_intact(self) -> bool:
        return all((self.read(start, FENCE) == POISON).all() for start in (-FENCE, self.size))


class GpuBench:
    def __init__(
        self, launcher: Launcher, point: Point, inputs: list[Array], sources: list[_Fenced], outputs: Outputs
    ) -> None:
        self._launcher, self._point, self._shapes = launcher, point, outputs
        self.inputs, self._sources = inputs, sources
        self._results = [_Fenced(launcher, prod(shape) * dtype.size) for shape, dtype in outputs]
        self._status = _Fenced(launcher, 4)
        self._working: dict[tuple[int, int], tuple[_Fenced, _Fenced]] = {}  # Scratch and counters, by their sizes.
        self._tolerances: list[tuple[float, float]] = []  # For agreeing with each output, once they are known.

    @property
    def outputs(self) -> list[Array]:
        return [
            result.read(0, result.size).view(dtype.numpy).reshape(shape)
            for result, (shape, dtype) in zip(self._results, self._shapes, strict=True)
        ]

    def run_fenced(self, kernel: GpuKernel, may_fail: bool) -> str:
        launches, scratch, counters = self._prepare(kernel)
        kernel.launch(launches, self._launcher.stream)
        self._launcher.stream.synchronize()
        self._tolerances.clear()
        if self._status.read(0, 4).any() and not may_fail:
            return BAD_INDEX
        if not all(each.is_intact() for each in (*self._results, scratch, counters)):
            return STRAY_WRITE
        return "left a counter set for its next launch" if counters.read(0, counters.size).any() else ""

    def twin(self) -> "GpuBench":
        return GpuBench(self._launcher, self._point, self.inputs, self._sources, self._shapes)

    def agrees_with(self, trusted: "GpuBench") -> bool:
        if sum(each.size for each in self._results) <= FETCHED_BYTES:
            return all(map(agree, self.outputs, trusted.outputs))
        trusted._tolerances = trusted._tolerances or list(map(tolerances, trusted.outputs))
        self._launcher.fill(self._status.address, 0, self._status.size)
        pairs = zip(self._results, trusted._results, self._shapes, trusted._tolerances, strict=True)
        for got, want, (_, dtype), allowed in pairs:
            self._launcher.compare(got.address, want.address, got.size, dtype, allowed, self._status.address)
        self._launcher.stream.synchronize()
        return not self._status.read(0, 4).any()

    def timer(self, kernel: GpuKernel) -> Callable[[], float]:
        launches, *_ = self._prepare(kernel)
        # In use, the producer of a small tensor leaves it in the L2 cache. A large one has pushed itself out.
        if 2 * sum(each.size for each in (*self._sources, *self._results)) > self._launcher.cache_bytes:
            return self._launcher.timer(kernel, launches, 1, is_cold=True)
        once = self._launcher.timer(kernel, launches, 1, is_cold=False)
        repeats = min(int(_SAMPLE_US / once()), _MOST_REPEATS)
        return self._launcher.timer(kernel, launches, repeats, is_cold=False) if repeats > 1 else once

    def _prepare(self, kernel: GpuKernel) -> tuple[list[Launch], _Fenced, _Fenced]:
        sized = SizedKernel(kernel.manifest, self._point)
        sizes = sized.scratch_bytes, sized.counter_bytes
        if sizes not in self._working:
            self._working[sizes] = _Fenced(self._launcher, sizes[0]), _Fenced(self._launcher, sizes[1])
        scratch, counters = self._working[sizes]
        for each in (*self._results, scratch, counters):
            each.poison()
        for each in (counters, self._status):
            self._launcher.fill(each.address, 0, each.size)
        memory = WorkingMemory(scratch.address, counters.address, self._status.address)
        return sized.launches([each.address for each in (*self._sources, *self._results)], memory), scratch, counters
