"""Memory for running one group at one shape."""

from collections.abc import Callable, Sequence
from math import prod
from time import perf_counter

import numpy as np

from cinn_ray.backends.cpu.launcher import Launch, NativeKernel, NativeRunner, encode_program
from cinn_ray.dtypes import Array, DType
from cinn_ray.records import Point
from cinn_ray.runtime.memory import OutputPool

_FENCE = 4096  # Bytes around each output that must stay untouched. A page, so outputs align as they do in use.
_POISON = 0x7B  # A huge number in every type, so an element that is never written cannot pass for a result.
_SAMPLE_SECONDS = 200e-6  # Short kernels repeat in native code until a sample takes this long.
_MOST_REPEATS = 500
_COMPARED_AT_ONCE = 1 << 15


class Bench:
    def __init__(
        self,
        runner: NativeRunner,
        threads: int,
        point: Point,
        inputs: list[Array],
        outputs: Sequence[tuple[tuple[int, ...], DType]],
        pool: OutputPool,
    ) -> None:
        self._runner, self._threads, self._point, self._pool = runner, threads, point, pool
        self.inputs = inputs
        self._fenced = [self._allocate(prod(shape) * dtype.size) for shape, dtype in outputs]
        self.outputs = [
            block[_FENCE:-_FENCE].view(dtype.numpy).reshape(shape)
            for block, (shape, dtype) in zip(self._fenced, outputs, strict=True)
        ]
        self._scratch = self._allocate(0)

    def run_fenced(self, kernel: NativeKernel, may_fail: bool) -> str:
        """Run on poisoned outputs, and say what went wrong, if anything."""
        size = self._reserve_scratch(kernel)
        blocks = [*self._fenced, self._scratch[: size + 2 * _FENCE]]
        for block in blocks:
            block.fill(_POISON)
        if self._run(self._program(kernel, 1)) and not may_fail:
            return "reported an index out of bounds"
        intact = all((edge == _POISON).all() for block in blocks for edge in (block[:_FENCE], block[-_FENCE:]))
        return "" if intact else "wrote outside its buffers"

    def timer(self, kernel: NativeKernel) -> Callable[[], float]:
        """A function that gives microseconds for one call."""
        self._reserve_scratch(kernel)

        def seconds(program: bytes) -> float:
            start = perf_counter()
            self._run(program)
            return perf_counter() - start

        once = self._program(kernel, 1)
        first = seconds(once)
        repeats = max(1, min(_MOST_REPEATS, int(_SAMPLE_SECONDS / first) * 4))
        repeated = self._program(kernel, repeats)

        def sample() -> float:
            if first < 10 * _SAMPLE_SECONDS:
                self._run(once)  # Its own code and data in cache, and the threads awake, as in steady use.
            return seconds(repeated) / repeats * 1e6

        return sample

    def _allocate(self, size: int) -> Array:
        return self._pool.empty((size + 2 * _FENCE,), np.dtype(np.uint8), size + 2 * _FENCE)

    def _reserve_scratch(self, kernel: NativeKernel) -> int:
        size = kernel.scratch_bytes(self._point, self._threads)
        if self._scratch.size < size + 2 * _FENCE:
            self._scratch = self._allocate(size)
        return size

    def _program(self, kernel: NativeKernel, repeats: int) -> bytes:
        count = len(self.inputs) + len(self.outputs)
        launch = Launch(kernel.entry, [(slot, 0) for slot in range(count)], self._point, scratch=_FENCE)
        return encode_program([launch] * repeats, count + 1, self._threads)

    def _run(self, program: bytes) -> int:
        return self._runner.run(program, [*self.inputs, *self.outputs, self._scratch])


def agree(got: Array, trusted: Array) -> bool:
    """Schedules differ only in the order of their sums, so their results differ by a few roundings at most."""
    dtype = DType(got.dtype.name)
    tolerance = max(2 * dtype.epsilon, 128 * dtype.compute.epsilon)
    got, trusted = got.ravel(), trusted.ravel()
    with np.errstate(all="ignore"):
        sample = np.abs(trusted[:: max(1, trusted.size // 1021)].astype(np.float64))
        scale = sample[np.isfinite(sample)].max(initial=0)
        for start in range(0, got.size, _COMPARED_AT_ONCE):  # In pieces that stay in cache.
            left, right = (values[start : start + _COMPARED_AT_ONCE] for values in (got, trusted))
            if (left == right).all():
                continue
            if not dtype.is_float:
                return False
            left, right = (values.astype(dtype.compute.numpy, copy=False) for values in (left, right))
            is_close = np.abs(left - right).max() <= tolerance * scale
            if not is_close and not np.allclose(left, right, tolerance, tolerance * scale, equal_nan=True):
                return False
    return True
