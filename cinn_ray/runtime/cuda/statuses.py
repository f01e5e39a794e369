"""The words that kernels set when they meet a bad index."""

import ctypes

import numpy as np

from cinn_ray.backends.cuda.driver import Context, bindings, call
from cinn_ray.runtime.gpu.programs import STATUS_BYTES


class Statuses:
    """A word for each step. Kernels write it straight to the host, so reading it needs no copy."""

    def __init__(self, context: Context, step_count: int) -> None:
        host = call("cuMemHostAlloc", STATUS_BYTES * (step_count + 1), bindings().CU_MEMHOSTALLOC_DEVICEMAP)
        context.release_with(self, lambda: call("cuMemFreeHost", host))
        self.address = int(call("cuMemHostGetDevicePointer", host, 0))
        self._words = np.ctypeslib.as_array((ctypes.c_int32 * (step_count + 1)).from_address(host))
        self._words.fill(0)

    def take_failure(self) -> int | None:
        """Return the number of the first step that failed, if any, and clear the words. The kernels must be done."""
        if not np.count_nonzero(self._words):
            return None
        failed = int(self._words.argmax())
        self._words.fill(0)
        return failed
