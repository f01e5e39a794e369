"""The executor for NVIDIA's GPUs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from cinn_ray.backends.cuda.driver import LEGACY_STREAM, Allocation, Context, call, find_gpus
from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import OutOfDeviceMemoryError
from cinn_ray.formats.plan import KernelStep, Plan
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.cuda.arrays import DeviceArray, Stream, copy_on_device, download, refuse_capture, upload
from cinn_ray.runtime.cuda.dlpack import View
from cinn_ray.runtime.cuda.feeds import (
    address_range,
    check_dtype,
    follow_pytorch,
    gather_on_host,
    is_dense,
    peek_at_tensors,
    read_device_feeds,
    read_stream,
    share_arrays,
)
from cinn_ray.runtime.cuda.launches import LaunchCache
from cinn_ray.runtime.cuda.outputs import check_device_outputs
from cinn_ray.runtime.cuda.profile import TimingQueue
from cinn_ray.runtime.cuda.queue import Queue
from cinn_ray.runtime.cuda.stepper import CudaStepper
from cinn_ray.runtime.dispatch import BufferKey, KernelTable
from cinn_ray.runtime.feeds import dense_array
from cinn_ray.runtime.gpu.base import DeviceMemory, DeviceModel
from cinn_ray.runtime.gpu.programs import GpuKernel, GpuProgram, Workspace
from cinn_ray.runtime.memory import BlockPool
from cinn_ray.runtime.model import Stats, index_error
from cinn_ray.runtime.packing import Weights
from cinn_ray.runtime.profile import Measurement

_MAX_STREAMS = 32
_Inputs = Sequence[Array | View | int]  # A number is the address of a dense array.


class CudaModel(DeviceModel):
    """Keeps its weights and intermediates on the GPU, and takes arrays that are there or on the host."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        kernels: KernelTable,
        context: Context,
        load: Callable[[StoredKernel], GpuKernel],
        target: str,
        stats: Stats,
    ) -> None:
        self._context = context
        super().__init__(plan, kernels, load, target, find_gpus()[context.ordinal].model, stats)
        self._queues: OrderedDict[int, Queue] = OrderedDict()
        self._queues_lock = threading.Lock()
        self._launches, self._launches_lock = LaunchCache(), threading.Lock()
        with self._context:
            self._prepare(weights, _Constants(context))
            self._queue(LEGACY_STREAM)
            call("cuStreamSynchronize", LEGACY_STREAM)  # A call on another stream would not wait for the uploads.

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        stream = read_stream(stream)
        with self._context:
            refuse_capture(stream.handle)
            given: dict[str, Array | View] = {}
            if out is None:
                program, inputs = self._read_call(feeds, stream.handle)
            else:
                program, inputs, given = self._read_call_into(out, feeds, stream.handle)
            self._trim_if_due()
            queue, results = self._queue(stream.handle), None
            with queue.lock:
                try:  # noqa: SIM105 (`suppress` costs a tenth of a small call)
                    results = self._execute(queue, program, inputs, given, stream)
                except OutOfDeviceMemoryError:
                    pass
                if results is None:  # Try once more, without the memory that is only kept for reuse.
                    self.clear_pools()
                    results = self._execute(queue, program, inputs, given, stream)
            if out:
                results.update(out)
                for array in out.values():
                    if isinstance(array, DeviceArray):
                        array.follow(stream.handle)
        self.count_call(program, program.dims)
        return results

    def launch(self, program: GpuProgram, addresses: Sequence[int], workspace: Workspace, stream: int) -> None:
        """Enqueue a program on the addresses of its dense inputs and then outputs. The stream may be capturing."""
        with self._context, self._launches_lock:
            self._launches.launch(program.whole, addresses, workspace, stream)

    def stepper(self) -> CudaStepper:
        return CudaStepper(self, self._context)

    def to_host(self, name: str, value: object, stream: Any) -> object:
        if isinstance(value, np.ndarray):
            return value
        handle = read_stream(stream).handle
        with self._context:
            refuse_capture(handle)
            (shared,) = share_arrays([f"Input {name!r}"], [value], self._context.ordinal, handle)
            if not isinstance(shared, View):
                return shared
            check_dtype(self._plan["inputs"][self.input_names.index(name)], shared)
            return gather_on_host(shared, handle)

    def pool_for(self, stream: int) -> BlockPool[Allocation]:
        """Return the memory for the outputs of a session's call on a stream."""
        self._trim_if_due()
        return self._queue(stream).pool

    def clear_pools(self) -> None:
        """Free the dropped outputs that are kept for reuse."""
        for queue in list(self._queues.values()):
            queue.pool.clear()

    def _active(self) -> AbstractContextManager[None]:
        return self._context

    def _replace_kernels(self, kernels: KernelTable, constants: dict[BufferKey, Any]) -> None:
        """Also drop the launches and the graphs that keep the old kernels loaded."""
        call("cuStreamSynchronize", LEGACY_STREAM)  # A call on another stream would not wait for a repacked matrix.
        super()._replace_kernels(kernels, constants)
        with self._launches_lock:
            self._launches.clear()
        for queue in list(self._queues.values()):
            with queue.lock:
                queue.forget_launches()

    def _trim(self) -> None:
        with self._queues_lock:
            queues = list(self._queues.values())
        for queue in queues:
            queue.trim()

    def _read_call(self, feeds: Mapping[str, Any], stream: int) -> tuple[GpuProgram, _Inputs]:
        """Return a call's program and inputs. PyTorch's tensors need no check if some just like them have passed."""
        key, addresses = peek_at_tensors(self.input_names, feeds)
        if program := self._programs.get(key):
            follow_pytorch(self._context.ordinal, stream)
            return program, addresses
        program, inputs = self._check_call(feeds, stream)
        if key and all(isinstance(each, View) and is_dense(each) for each in inputs):
            self._remember(key, program)
        return program, inputs

    def _read_call_into(
        self, out: Mapping[str, Any], feeds: Mapping[str, Any], stream: int
    ) -> tuple[GpuProgram, _Inputs, dict[str, Array | View]]:
        """Return a call's program, its inputs, and the checked arrays of `out`."""
        program, inputs = self._check_call(feeds, stream)
        named = dict(zip(self.input_names, inputs, strict=True))
        given = check_device_outputs(out, program, named, self._context.ordinal, stream)
        refuse_capture(stream)  # An output's library may have drawn it into one.
        return program, inputs, given

    def _check_call(self, feeds: Mapping[str, Any], stream: int) -> tuple[GpuProgram, list[Array | View]]:
        inputs = read_device_feeds(self._plan, feeds, self._context.ordinal, stream)
        refuse_capture(stream)  # An input's library may have drawn it into one.
        return self.program_for(tuple(each.shape for each in inputs)), inputs

    def _execute(
        self, queue: Queue, program: GpuProgram, inputs: _Inputs, out: Mapping[str, Array | View], stream: Stream
    ) -> dict[str, Any]:
        """Upload what kernels cannot read in place, enqueue the program, and deliver its outputs.

        The result has each output's name, but for those in `out` its value is not the caller's own object.
        """
        addresses, uploads, is_from_gpu = [], [], False
        for each in inputs:
            if isinstance(each, int):
                addresses.append(each)
            elif isinstance(each, View) and is_dense(each):
                addresses.append(each.address)
            else:
                array = gather_on_host(each, stream.handle) if isinstance(each, View) else dense_array(each)
                uploads.append(DeviceArray(array.shape, DType(array.dtype.name), self._context, queue.pool, stream))
                upload(array, uploads[-1].address, stream.handle)
                addresses.append(uploads[-1].address)
            is_from_gpu = is_from_gpu or not isinstance(each, np.ndarray)
        results: dict[str, Any] = {}
        for output in program.outputs:
            given = out.get(output.name)
            if isinstance(given, View) and is_dense(given):
                results[output.name] = given
            else:
                results[output.name] = DeviceArray(output.shape, output.dtype, self._context, queue.pool, stream)
            addresses.append(results[output.name].address)
        queue.enqueue(program, addresses)
        # The caller may change a pinned array that we upload as soon as we return.
        waits = stream.owner is None or uploads or not is_from_gpu or program.can_fail
        for name, given in out.items():
            if isinstance(given, np.ndarray):
                download(results[name].address, given, stream.handle)
                waits = True
            elif results[name] is not given:  # Kernels cannot write a misaligned view.
                start, end = address_range(given)
                copy_on_device(results[name].address, start, end - start, stream.handle)
        if not is_from_gpu:
            results |= {name: results[name].numpy() for name in self._returned if name not in out}
        failed_step = queue.wait() if waits else None
        if failed_step is not None:
            raise index_error(self._plan["steps"][failed_step])
        return results

    def _queue(self, stream: int) -> Queue:
        """Return the stream's queue, making it if need be. The one that was used least recently may be dropped."""
        identity = int(call("cuStreamGetId", stream))  # A handle may be that of an earlier stream, still at work.
        with self._queues_lock:
            queue = self._queues.pop(identity, None) or Queue(self._context, stream, len(self._plan["steps"]))
            self._queues[identity] = queue
            if len(self._queues) > _MAX_STREAMS:
                self._queues.popitem(last=False)
        return queue

    def _measure(self, feeds: Mapping[str, Any]) -> Measurement:
        with self._context:
            refuse_capture(LEGACY_STREAM)
            inputs = read_device_feeds(self._plan, feeds, self._context.ordinal, LEGACY_STREAM)
            shapes = tuple(each.shape for each in inputs)
            queue = TimingQueue(self._context, len(self._plan["steps"]))
            self._execute(queue, self.program_for(shapes), inputs, {}, read_stream(None))
        return Measurement(shapes, queue.times_us, queue.launched)

    def _run_once(self, step: KernelStep, program: GpuProgram) -> None:
        queue = Queue(self._context, LEGACY_STREAM, 1)
        queue.enqueue(program, [])
        if queue.wait() is not None:
            raise index_error(step)


class _Constants(DeviceMemory):
    """Keeps constants in CUDA allocations, which it fills on the default stream."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def allocate(self, size: int) -> Allocation:
        return Allocation(self._context, size)

    def upload(self, values: Array) -> Allocation:
        memory = self.allocate(values.nbytes)
        upload(values, memory.address, LEGACY_STREAM)
        return memory

    def download(self, held: Allocation, size: int) -> Array:
        values = np.empty(size, np.uint8)
        download(held.address, values, LEGACY_STREAM)
        call("cuStreamSynchronize", LEGACY_STREAM)
        return values
