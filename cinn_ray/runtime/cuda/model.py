"""A model whose weights and intermediates stay on a GPU."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cinn_ray.backends.cuda.driver import LEGACY_STREAM, Allocation, OutOfMemoryError, call, find_gpus, primary_context
from cinn_ray.dtypes import Array, DType
from cinn_ray.runtime.cuda.arrays import DeviceArray, Stream, upload
from cinn_ray.runtime.cuda.dlpack import View
from cinn_ray.runtime.cuda.feeds import gather_on_host, is_dense, read_device_feeds, read_stream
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
        self._calls: dict[object, tuple[Program, _Outputs]] = {}
        self._queues: OrderedDict[int, Queue] = OrderedDict()
        self._queues_lock = threading.Lock()
        with self._context:
            self._constants = self._prepare(read_weight)
            self._queue(LEGACY_STREAM)  # A missing cuBLAS shows now, and not at the first request.
        self._places = _addresses(self._constants) | {number: (at, 0) for number, at in self._positions.items()}

    def run(self, feeds: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        stream = read_stream(stream)
        with self._context:
            inputs = read_device_feeds(self._plan, feeds, self._context.ordinal, stream.handle)
            program, shapes = self._bind(tuple(each.shape for each in inputs))
            queue, outputs = self._queue(stream.handle), None
            with queue.lock:
                with suppress(OutOfMemoryError):
                    outputs = self._execute(queue, program, inputs, shapes, stream)
                if outputs is None:  # Once more, without the memory that is only kept for reuse.
                    for each in list(self._queues.values()):
                        each.pool.clear()
                    outputs = self._execute(queue, program, inputs, shapes, stream)
        if not program.is_tuned:
            self._count_untuned_call(program.is_generic, program.dims)
        return dict(zip(self.output_names, outputs, strict=True))

    def _execute(
        self, queue: Queue, program: Program, inputs: Sequence[Array | View], shapes: _Outputs, stream: Stream
    ) -> Sequence[Array | DeviceArray]:
        def allocate(shape: tuple[int, ...], dtype: DType) -> DeviceArray:
            return DeviceArray(shape, dtype, self._context, queue.pool, stream)

        waits = stream.owner is None
        placed: list[View | DeviceArray] = []
        for spec, each in zip(self._plan["inputs"], inputs, strict=True):
            if isinstance(each, View) and is_dense(each):
                placed.append(each)
                continue
            array = gather_on_host(each, stream.handle) if isinstance(each, View) else each
            placed.append(allocate(array.shape, DType(spec["dtype"])))
            upload(array, placed[-1].address, stream.handle)
            waits = True  # The caller may change a pinned array as soon as we return.
        outputs = [allocate(*shape) for shape in shapes]
        queue.enqueue(program, [each.address for each in (*placed, *outputs)])
        results: Sequence[Array | DeviceArray] = outputs
        if not any(isinstance(each, View) for each in inputs):
            results, waits = [output.numpy() for output in outputs], True
        if (waits or program.can_fail) and (failed := queue.wait()) is not None:
            raise index_error(self._plan["steps"][failed])
        return results

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[Program, _Outputs]:
        if bound := self._calls.get(shapes):
            return bound
        sizes = compute_sizes(self._plan, shapes)
        specs = [self._plan["buffers"][number] for number in self._plan["outputs"]]
        program = self._dispatcher.program(self._plan["steps"], sizes, self._places)
        if len(self._calls) >= MOST_BOUND_SHAPES:
            self._calls.clear()
        bound = self._calls[shapes] = program, [(shape_of(spec, sizes), DType(spec["dtype"])) for spec in specs]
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
        queue = self._new_queue(LEGACY_STREAM, plan["preparation"])
        queue.enqueue(self._dispatcher.program(plan["preparation"], sizes, _addresses(constants)), [])
        if (failed := queue.wait()) is not None:
            raise index_error(plan["preparation"][failed])
        return {number: constants[number] for step in plan["steps"] for number in buffers_of(step) & constants.keys()}


def _addresses(constants: Mapping[int, Allocation]) -> dict[int, Place]:
    return {number: (FIXED, each.address) for number, each in constants.items()}
