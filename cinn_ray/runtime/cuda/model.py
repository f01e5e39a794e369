"""A model whose weights and intermediates stay on a GPU."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cinn_ray.backends.cuda.driver import LEGACY_STREAM, Allocation, OutOfMemoryError, call, find_gpus, primary_context
from cinn_ray.dtypes import Array, DType
from cinn_ray.runtime.cuda.arrays import DeviceArray, Stream, upload
from cinn_ray.runtime.cuda.dlpack import View
from cinn_ray.runtime.cuda.feeds import (
    follow_pytorch,
    gather_on_host,
    glance_at_tensors,
    is_dense,
    read_device_feeds,
    read_stream,
)
from cinn_ray.runtime.cuda.profile import TimingQueue
from cinn_ray.runtime.cuda.programs import FIXED, Dispatcher, Place, Program
from cinn_ray.runtime.cuda.queue import Queue
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.runtime.model import (
    MOST_BOUND_SHAPES,
    NativeModel,
    Stats,
    buffers_of,
    index_error,
    read_constants,
    shape_of,
)
from cinn_ray.runtime.plan import Plan, Step
from cinn_ray.runtime.profile import Measurement
from cinn_ray.symbolic.formulas import evaluate

_MOST_STREAMS = 32
_Outputs = list[tuple[tuple[int, ...], DType]]
_Bound = tuple[Program, _Outputs]
_Inputs = Sequence[Array | View | int]  # A number is the address of a dense array.


class CudaModel(NativeModel):
    def __init__(
        self,
        plan: Plan,
        read_weight: Callable[[str], Array],
        kernels: KernelTable,
        ordinal: int,
        target: str,
        stats: Stats,
    ) -> None:
        super().__init__(plan, kernels, target, find_gpus()[ordinal].model, stats)
        self._context = primary_context(ordinal)
        self._dispatcher = Dispatcher(plan, kernels, self._context)
        self._calls: dict[Hashable, _Bound] = {}  # By shapes, and by the traits of PyTorch's tensors.
        self._queues: OrderedDict[int, Queue] = OrderedDict()
        self._queues_lock = threading.Lock()
        with self._context:
            self._constants = self._prepare(read_weight)
            self._queue(LEGACY_STREAM)  # A missing cuBLAS shows now, and not at the first request.
        self._places = _addresses(self._constants) | {number: (at, 0) for number, at in self._positions.items()}

    def run(self, feeds: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        stream = read_stream(stream)
        with self._context:
            inputs: _Inputs
            traits, inputs = glance_at_tensors(self.input_names, feeds)
            if bound := self._calls.get(traits):
                follow_pytorch(self._context.ordinal, stream.handle)
            else:
                inputs = read_device_feeds(self._plan, feeds, self._context.ordinal, stream.handle)
                bound = self._bind(tuple(each.shape for each in inputs))
                if traits and all(isinstance(each, View) and is_dense(each) for each in inputs):
                    self._remember(traits, bound)
            (program, shapes), queue, outputs = bound, self._queue(stream.handle), None
            with queue.lock:
                try:  # noqa: SIM105 (`suppress` costs a tenth of a small call)
                    outputs = self._execute(queue, program, inputs, shapes, stream)
                except OutOfMemoryError:
                    pass
                if outputs is None:  # Once more, without the memory that is only kept for reuse.
                    for each in list(self._queues.values()):
                        each.pool.clear()
                    outputs = self._execute(queue, program, inputs, shapes, stream)
        if not program.is_tuned:
            self._count_untuned_call(program.is_generic, program.dims)
        return dict(zip(self.output_names, outputs))  # noqa: B905 (the keyword costs as much)

    def _execute(
        self, queue: Queue, program: Program, inputs: _Inputs, shapes: _Outputs, stream: Stream
    ) -> Sequence[Array | DeviceArray]:
        addresses, uploads, is_from_gpu = [], [], False
        for each in inputs:
            if isinstance(each, int):
                addresses.append(each)
            elif isinstance(each, View) and is_dense(each):
                addresses.append(each.address)
            else:
                array = gather_on_host(each, stream.handle) if isinstance(each, View) else each
                uploads.append(DeviceArray(array.shape, DType(array.dtype.name), self._context, queue.pool, stream))
                upload(array, uploads[-1].address, stream.handle)
                addresses.append(uploads[-1].address)
            is_from_gpu = is_from_gpu or not isinstance(each, np.ndarray)
        outputs = [DeviceArray(shape, dtype, self._context, queue.pool, stream) for shape, dtype in shapes]
        queue.enqueue(program, addresses + [each.address for each in outputs])
        results = outputs if is_from_gpu else [output.numpy() for output in outputs]
        # The caller may change a pinned array that we upload as soon as we return.
        waits = stream.owner is None or uploads or not is_from_gpu or program.can_fail
        if waits and (failed := queue.wait()) is not None:
            raise index_error(self._plan["steps"][failed])
        return results

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> _Bound:
        if bound := self._calls.get(shapes):
            return bound
        sizes = compute_sizes(self._plan, shapes)
        specs = [self._plan["buffers"][number] for number in self._plan["outputs"]]
        program = self._dispatcher.program(self._plan["steps"], sizes, self._places)
        return self._remember(shapes, (program, [(shape_of(spec, sizes), DType(spec["dtype"])) for spec in specs]))

    def _remember(self, key: Hashable, bound: _Bound) -> _Bound:
        if len(self._calls) >= MOST_BOUND_SHAPES:
            self._calls.clear()
        self._calls[key] = bound
        return bound

    def _queue(self, stream: int) -> Queue:
        identity = int(call("cuStreamGetId", stream))  # A handle may be that of an earlier stream, still at work.
        with self._queues_lock:
            queue = self._queues.pop(identity, None) or self._new_queue(stream, self._plan["steps"])
            self._queues[identity] = queue
            if len(self._queues) > _MOST_STREAMS:
                self._queues.popitem(last=False)
        return queue

    def _new_queue(self, stream: int, steps: Sequence[Step]) -> Queue:
        return Queue(self._context, stream, len(steps), any(step["kind"] == "matmul" for step in steps))

    def _measure(self, feeds: Mapping[str, Any]) -> Measurement:
        with self._context:
            inputs = read_device_feeds(self._plan, feeds, self._context.ordinal, LEGACY_STREAM)
            shapes = tuple(each.shape for each in inputs)
            program, outputs = self._bind(shapes)
            queue = TimingQueue(self._context, self._plan["steps"])
            self._execute(queue, program, inputs, outputs, read_stream(None))
        return Measurement(shapes, "cuBLAS", queue.times_us, queue.launched)

    def _prepare(self, read_weight: Callable[[str], Array]) -> dict[int, Allocation]:
        """The constants that `run` reads, after running the steps that depend on nothing else."""
        plan = self._plan
        sizes = evaluate(plan["formulas"], [0] * len(plan["dims"]))
        constants = {}
        for number, array in read_constants(plan, read_weight):
            constants[number] = Allocation(self._context, array.nbytes)
            upload(array, constants[number].address, LEGACY_STREAM)
        for number, spec in enumerate(plan["buffers"]):
            if spec["kind"] == "prepared":
                constants[number] = Allocation(self._context, sizes[spec["bytes"]])
        steps = [step for step in plan["preparation"] if step["kind"] != "pack"]  # Only a CPU's plan has those.
        queue = self._new_queue(LEGACY_STREAM, steps)
        queue.enqueue(self._dispatcher.program(steps, sizes, _addresses(constants)), [])
        if (failed := queue.wait()) is not None:
            raise index_error(steps[failed])
        return {number: constants[number] for step in plan["steps"] for number in buffers_of(step) & constants.keys()}


def _addresses(constants: Mapping[int, Allocation]) -> dict[int, Place]:
    return {number: (FIXED, each.address) for number, each in constants.items()}
