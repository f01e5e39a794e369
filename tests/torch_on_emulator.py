"""A stand-in for PyTorch's CUDA layer, under which tensors on the CPU count as the emulated GPU's.

The emulator's memory is the host's, so PyTorch's own ops run on it at once. Ours wait in their stream, and the
stand-in waits for them unless a test keeps the stream to itself.
"""

import ctypes
from contextlib import contextmanager

import torch

from cinn_ray.backends.cuda.driver import LEGACY_STREAM, Allocation, Graph, bindings, call, find_gpus, primary_context
from cinn_ray.runtime.cuda.model import CudaModel
from cinn_ray.torch_compile import cuda_api, gpu_running

_POOL_BYTES = 1 << 20
_ALIGNMENT = 512


class EmulatedCuda:
    def __init__(self, monkeypatch):
        find_gpus()
        self.context, self.stream, self.waits = primary_context(0), LEGACY_STREAM, True
        self._pool, self._used = None, 0
        run, launch, laid_out = gpu_running.GpuPartRunner._run, CudaModel.launch, gpu_running.laid_out

        def launch_and_wait(*arguments):
            launch(*arguments)
            if self.waits:
                self.synchronize()

        def run_on_device(runner, chosen, values, stream):
            return run(runner, chosen, list(map(self.to_device, values)), stream)

        monkeypatch.setattr(cuda_api, "is_usable_gpu", lambda device: device.type == "cpu")
        monkeypatch.setattr(cuda_api, "current_stream", lambda _: self.stream)
        monkeypatch.setattr(cuda_api, "empty_strided", self._empty_strided)
        monkeypatch.setattr(cuda_api, "full", self._full)
        monkeypatch.setattr(CudaModel, "launch", launch_and_wait)
        monkeypatch.setattr(gpu_running.GpuPartRunner, "_run", run_on_device)
        monkeypatch.setattr(gpu_running, "laid_out", lambda *arguments: self.to_device(laid_out(*arguments)))
        # No graph with tensors on a GPU is stored.
        monkeypatch.setattr("cinn_ray.torch_compile.trace_keys.TORCH_RELEASES", ())

    def synchronize(self):
        with self.context:
            call("cuStreamSynchronize", self.stream)

    def to_device(self, value):
        """A tensor with the same values, strides and offset in the emulator's memory."""
        if not isinstance(value, torch.Tensor) or hasattr(value.untyped_storage(), "allocation"):
            return value
        storage = self._storage(value.untyped_storage().nbytes()).copy_(value.untyped_storage())
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())

    @contextmanager
    def on_stream(self, stream):
        self.stream, self.waits = stream, False
        try:
            yield
        finally:
            self.stream, self.waits = LEGACY_STREAM, True

    @contextmanager
    def capturing(self, stream):
        """Capture as `torch.cuda.graph` does, with a pool of its own. It gives a function that replays and waits."""
        graphs = []

        def replay():
            with self.context:
                graphs[0].launch(stream)
                call("cuStreamSynchronize", stream)

        with self.context, self.on_stream(stream):
            replay.pool = self._pool = Allocation(self.context, _POOL_BYTES)
            call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            try:
                yield replay
            finally:
                self._pool, self._used = None, 0
                captured = call("cuStreamEndCapture", stream)
                graphs.append(Graph(self.context, call("cuGraphInstantiate", captured, 0)))
                call("cuGraphDestroy", captured)

    def _storage(self, size):
        if not size:
            return torch.UntypedStorage(0)
        with self.context:
            allocation = self._pool or Allocation(self.context, size)
        memory = (ctypes.c_char * size).from_address(allocation.address + self._used)
        if self._pool:
            self._used += size + -size % _ALIGNMENT
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        storage.allocation = memory.allocation = allocation
        return storage

    def _empty_strided(self, shape, strides, dtype, device):
        size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
        return torch.empty(0, dtype=dtype).set_(self._storage(size), 0, shape, strides)

    def _full(self, shape, value, dtype, device):
        return self._empty_strided(shape, [1] * len(shape), dtype, device).fill_(value)
