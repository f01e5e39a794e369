"""The CUDA driver through NVIDIA's bindings, which unlike PyCUDA take a caller's stream and know graphs."""

import os
import sys
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NoReturn

from cinn_ray.backends.cuda.target import cuda_gpu, has_bindings
from cinn_ray.backends.gpu.launches import Launch
from cinn_ray.backends.gpu.library import PreparedGemm
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.errors import DeviceError, OutOfDeviceMemoryError
from cinn_ray.formats.gpu_manifest import Manifest, split_binary
from cinn_ray.formats.manifest import read_manifest
from cinn_ray.util.installation import can_compile

LEGACY_STREAM = 1  # The default stream, as the driver, DLPack and __cuda_array_interface__ all spell it.
_OUT_OF_MEMORY = 2
_WAITS_FOR_A_CAPTURE = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_MIN_DRIVER = 12000
_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2  # The marks in a launch's list of extras.


@cache
def bindings() -> Any:
    """Return NVIDIA's module for the driver API, or raise a DeviceError that says how to install it."""
    if not has_bindings():
        extra = "nvrtc extra: pip install '.[nvrtc]'" if can_compile() else "serving wheel's cuda or cuda12 extra"
        raise DeviceError(f"Using a GPU needs cuda-bindings, from the {extra}.")
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: object) -> Any:
    """Call a driver function, raise if it fails, and return its result if it has one."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        fail(function, status)
    return results[0] if results else None


def fail(function: str, status: Any) -> NoReturn:
    if status == _OUT_OF_MEMORY:
        raise OutOfDeviceMemoryError("The GPU is out of memory. Use smaller batches, or free what else is on it.")
    raise DeviceError(f"The GPU failed in {function}: {status.name}.")


def is_capturing(stream: int) -> bool:
    """Return whether work on the stream would go into a graph, or spoil one. The question itself spoils none."""
    status, state = bindings().cuStreamIsCapturing(stream)
    if status and status != _WAITS_FOR_A_CAPTURE:
        fail("cuStreamIsCapturing", status)
    return bool(status or state)


def _is_caller_capturing() -> bool:
    """Return whether the default stream or PyTorch's current one is being captured.

    No more can be seen: the driver does not tell of a capture on an unknown non-blocking stream.
    """
    pytorch: Any = sys.modules.get("torch.cuda")  # The collector may call this while that is half imported.
    return is_capturing(LEGACY_STREAM) or bool(
        hasattr(pytorch, "is_initialized") and pytorch.is_initialized() and pytorch.is_current_stream_capturing()
    )


def require_visible_gpus() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise DeviceError("CUDA_VISIBLE_DEVICES is empty.")


def find_gpus() -> list[Gpu]:
    """List the GPUs in the order of their ordinals. Raise, with the reason, if this process can use none."""
    require_visible_gpus()
    try:
        (status,) = bindings().cuInit(0)
    except RuntimeError as error:
        raise DeviceError("There is no NVIDIA driver.") from error
    if status:
        raise DeviceError(f"The NVIDIA driver says {status.name}.")
    if (newest := call("cuDriverGetVersion")) < _MIN_DRIVER:
        raise DeviceError(f"The NVIDIA driver is for CUDA {newest // 1000}, and 12 is the oldest that works.")
    attributes = bindings().CUdevice_attribute
    asked = (
        attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    )
    devices = [call("cuDeviceGet", ordinal) for ordinal in range(call("cuDeviceGetCount"))]
    gpus = []
    for device in devices:
        major, minor, shared_bytes = (call("cuDeviceGetAttribute", attribute, device) for attribute in asked)
        model = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        gpus.append(cuda_gpu(model, major, minor, shared_bytes, newest))
    return gpus


class Context:
    """A device's primary context, which PyTorch and cuBLAS use too. `with` makes it current in this thread."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._process = os.getpid()
        self._handle = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        self._garbage: deque[Callable[[], object]] = deque()
        self._capturing = threading.Lock()
        with self:
            self.capture_stream = int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive fork. Load the model in the child, or for the target cpu.")
        call("cuCtxPushCurrent", self._handle)

    def __exit__(self, *_: object) -> None:
        bindings().cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Have `release` called in this context, once the owner is gone and all queued work is done."""
        weakref.finalize(owner, self._discard, release).atexit = False

    def capture(self, stream: int, enqueue: Callable[[], object], keeps_nodes: bool = False) -> "Graph":
        """Record as a graph the work that `enqueue` puts on a stream, which must not be the default one.

        The handles of its nodes, which an update needs, stay valid only with `keeps_nodes`.
        """
        mode = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        try:
            with self._capturing:
                call("cuStreamBeginCapture", stream, mode)
                try:
                    enqueue()
                finally:
                    captured = call("cuStreamEndCapture", stream)
        finally:
            self._sweep()
        with ExitStack() as cleanup:
            cleanup.callback(call, "cuGraphDestroy", captured)
            graph = Graph(self, call("cuGraphInstantiate", captured, 0))
            if keeps_nodes:
                self.release_with(graph, cleanup.pop_all().close)
        return graph

    def _discard(self, release: Callable[[], object]) -> None:
        self._garbage.append(release)
        self._sweep()

    def _sweep(self) -> None:
        """Wait for the device and release what has been discarded, unless a capture is under way.

        Waiting would spoil a capture, and the collector can strike in the middle of one. A later sweep follows.
        """
        while self._garbage and self._capturing.acquire(blocking=False):
            try:
                with self:
                    if _is_caller_capturing():
                        return
                    count = len(self._garbage)
                    call("cuCtxSynchronize")  # Any stream may still use them, and the driver need not wait by itself.
                    for _ in range(count):
                        self._garbage.popleft()()
            except DeviceError:
                return  # The GPU is lost, or another thread is capturing.
            finally:
                self._capturing.release()


@cache
def primary_context(ordinal: int) -> Context:
    return Context(ordinal)


class Graph:
    """An instantiated CUDA graph."""

    def __init__(self, context: Context, handle: object) -> None:
        self.handle = handle
        context.release_with(self, lambda: call("cuGraphExecDestroy", handle))

    def launch(self, stream: int) -> None:
        call("cuGraphLaunch", self.handle, stream)


class Allocation:
    """Device memory. Freeing it waits for the work that may still use it."""

    def __init__(self, context: Context, capacity: int) -> None:
        self.capacity = capacity
        self.address = address = int(call("cuMemAlloc", capacity)) if capacity else 0
        if capacity:
            context.release_with(self, lambda: call("cuMemFree", address))


def find_function(module: object, name: str, shared_bytes: int) -> object:
    """Return a module's kernel, allowed to take so much dynamic shared memory."""
    function = call("cuModuleGetFunction", module, name.encode())
    if shared_bytes:  # A launch with over 48 KiB fails without this.
        attribute = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function


class Module:
    """The loaded cubins of one binary."""

    def __init__(self, context: Context, binary: bytes) -> None:
        self.manifest: Manifest = read_manifest(binary)
        handles = {}
        for file, cubin in split_binary(binary).items():
            handles[file] = call("cuModuleLoadData", cubin)
            context.release_with(self, partial(call, "cuModuleUnload", handles[file]))
        self.functions = {
            stage["name"]: find_function(handles[stage.get("file", "")], stage["name"], stage.get("shared_bytes", 0))
            for variant in self.manifest["variants"]
            for stage in variant["stages"]
            if "gemm" not in stage
        }

    def bind(self, launch: Launch) -> "BoundLaunch | BoundGemm":
        """Turn a launch into an object that enqueues it when it is called with a stream."""
        return BoundGemm(launch.gemm, launch) if launch.gemm else BoundLaunch(self.functions[launch.name], launch)


class BoundGemm:
    """A call of a library, whose `words` may be changed as a launch's may."""

    def __init__(self, gemm: PreparedGemm, launch: Launch) -> None:
        self._gemm, self.words = gemm, array("q", launch.parameters)

    def __call__(self, stream: int) -> None:
        self._gemm.enqueue(self.words, stream)


def as_extra(words: int, size: int) -> "array[int]":
    """Return a launch's list of extras, given the addresses of its parameters and of their size in bytes.

    The driver can check one buffer with its size. It would read past a list of parameters that is too short.
    """
    return array("q", [_BUFFER, words, _BUFFER_SIZE, size, _END])


class BoundLaunch:
    """A launch as the driver takes it. Its `words`, one for each parameter, may be changed between calls."""

    def __init__(self, function: object, launch: Launch) -> None:
        self.words = array("q", launch.parameters)
        self._size = array("q", [len(launch.parameters)])
        self._extra = as_extra(self.words.buffer_info()[0], self._size.buffer_info()[0])
        shape = *launch.grid, 1, launch.threads, 1, 1
        self._launch = partial(bindings().cuLaunchKernel, function, *shape, launch.shared_bytes)
        self._address = self._extra.buffer_info()[0]

    def __call__(self, stream: object) -> None:
        if status := self._launch(stream, 0, self._address)[0]:
            fail("cuLaunchKernel", status)
