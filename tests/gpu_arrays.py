"""Arrays on the GPU as other libraries offer them."""

import numpy as np

from cinn_ray.backends.cuda.driver import LEGACY_STREAM, Allocation, bindings, call, primary_context
from cinn_ray.runtime.cuda.arrays import upload
from cinn_ray.runtime.cuda.dlpack import View, make_capsule


def new_stream(is_blocking=False):
    with primary_context(0):
        flags = bindings().CUstream_flags
        return int(call("cuStreamCreate", flags.CU_STREAM_DEFAULT if is_blocking else flags.CU_STREAM_NON_BLOCKING))


class OnGpu:
    """A view of an array, with the same offset and strides, through __cuda_array_interface__."""

    def __init__(self, array, view=None, stream=LEGACY_STREAM, spare_bytes=0):
        self.view, self.stream = array if view is None else view(array), stream
        self.shape = self.view.shape
        with primary_context(0):
            self.memory = Allocation(primary_context(0), array.nbytes + spare_bytes)
            upload(array, self.memory.address, stream)
        self.address = self.memory.address + self.view.ctypes.data - array.ctypes.data

    @property
    def __cuda_array_interface__(self):
        return self.view.__array_interface__ | {"data": (self.address, True), "stream": self.stream}


class ByDlpack:
    def __init__(self, array, view=None, ordinal=0):
        self.source, self.ordinal, self.streams = OnGpu(array, view), ordinal, []
        self.shape = self.source.shape

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, stream):
        self.streams.append(stream)
        with primary_context(0):
            call("cuStreamSynchronize", LEGACY_STREAM)
        view = self.source.view
        return make_capsule(View(self.source.address, view.shape, view.strides, view.dtype.name, self), self.ordinal)


def to_host(outputs):
    return {name: np.asarray(array) for name, array in outputs.items()}
