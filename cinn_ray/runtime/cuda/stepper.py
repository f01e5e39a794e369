"""A session on an NVIDIA GPU, where a token is one graph launch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cinn_ray.backends.cuda.driver import Allocation, Context, call
from cinn_ray.dtypes import Array
from cinn_ray.errors import InputError, OutOfDeviceMemoryError
from cinn_ray.runtime.binding import Binder, BoundPlan, OutputType
from cinn_ray.runtime.cuda.arrays import DeviceArray, Stream, copy_on_device, download, refuse_capture, upload
from cinn_ray.runtime.cuda.dlpack import View
from cinn_ray.runtime.cuda.feeds import gather_on_host, is_contiguous, read_device_feeds, read_stream
from cinn_ray.runtime.cuda.moving import GraphProgram
from cinn_ray.runtime.cuda.statuses import Statuses
from cinn_ray.runtime.feeds import dense_array
from cinn_ray.runtime.gpu.session_memory import SessionMemory
from cinn_ray.runtime.model import Shapes, index_error
from cinn_ray.runtime.sessions.programs import Motion, SessionPrograms

if TYPE_CHECKING:
    from cinn_ray.runtime.cuda.model import CudaModel

_MAX_REPLAYED_TOKENS = 64  # A longer prompt seldom comes twice, and gains more from cuBLASLt than from a graph.


class _Key(NamedTuple):
    """All that decides a call's program and sizes."""

    binder: Binder
    shapes: Shapes
    first_step: int


class _Call(NamedTuple):
    key: _Key
    program: GraphProgram  # It has been moved to the call's sizes.
    dims: tuple[int, ...]
    needs: list[int]
    results: list[OutputType]


class CudaStepper:
    """Keeps everything that a graph touches at fixed addresses, and copies each call's inputs in and its results out.

    Every call waits for its work, since a bad index must leave the session as it was. It uses that time to prepare
    the call that is likely to follow.
    """

    def __init__(self, model: "CudaModel", context: Context) -> None:
        self._model, self._context, plan = model, context, model.plan
        with context:
            self._statuses = Statuses(context, len(plan["steps"]))
        self._memory = SessionMemory(plan, self._statuses.address)
        self._programs = SessionPrograms(plan, partial(_make_program, model, context))
        self._results = [plan["buffers"][number] for number in plan["outputs"][: plan["session"]["results"]]]
        growing = {plan["dims"][at] for at in plan["session"]["growing"]}
        self._growing_axes = [[dim in growing for dim in spec["shape"]] for spec in plan["inputs"]]
        self._tokens = model.input_names.index(plan["session"]["tokens"])
        self._expected: _Key | None = None
        self._prepared: _Call | None = None
        self._may_be_busy = False

    def run(self, feeds: Mapping[str, Any], first_step: int, stream: Any) -> dict[str, Any]:
        model, stream = self._model, read_stream(stream)
        with self._context:
            refuse_capture(stream.handle)
            inputs = read_device_feeds(model.plan, feeds, self._context.ordinal, stream.handle)
            if is_from_gpu := any(isinstance(each, View) for each in inputs):
                refuse_capture(stream.handle)  # An input's library may have drawn it into one.
            if self._may_be_busy:  # The last call ended before its work, which may be on another stream.
                call("cuCtxSynchronize")
                self._statuses.take_failure()
            key = _Key(model.binder, tuple([each.shape for each in inputs]), first_step)
            prepared, self._prepared = self._prepared, None
            this = prepared if prepared and prepared.key == key else self._prepare(key)
            self._may_be_busy = True
            try:
                results = self._execute(this, inputs, is_from_gpu, stream)
            except OutOfDeviceMemoryError:  # Try once more, without the memory that is only kept for reuse.
                model.clear_pools()
                self._prepared = None
                results = self._execute(self._prepare(key), inputs, is_from_gpu, stream)
            call("cuStreamSynchronize", stream.handle)
            failed_step = self._statuses.take_failure()
            self._may_be_busy = False
        if failed_step is not None:
            raise index_error(model.plan["steps"][first_step + failed_step])
        model.count_call(this.program, this.dims)
        return results

    def _prepare(self, key: _Key) -> _Call:
        program, sizes = self._programs.find(*key)
        results = [OutputType(spec, sizes) for spec in self._results]
        return _Call(key, program, program.dims, self._memory.needs(key.shapes, sizes, program), results)

    def _execute(
        self, this: _Call, inputs: Sequence[Array | View], is_from_gpu: bool, stream: Stream
    ) -> dict[str, Any]:
        """Enqueue a call, and return its results, which are complete once the stream has been synchronized."""
        handle = stream.handle
        self._memory.reserve(this.needs, _Allocator(self._context, handle))
        addresses = self._memory.addresses
        for position, each in enumerate(inputs):
            address, size = addresses.arrays[position], this.needs[position]
            if not size or not self._memory.is_fed(position, this.key.first_step):
                continue
            if isinstance(each, View) and is_contiguous(each):
                copy_on_device(each.address, address, size, handle)
            else:
                upload(gather_on_host(each, handle) if isinstance(each, View) else dense_array(each), address, handle)
        this.program.enqueue(addresses, handle)
        results: dict[str, Any] = {}
        outputs = list(zip(this.results, addresses.arrays[len(inputs) :], strict=False))
        if is_from_gpu:
            pool = self._model.pool_for(handle)
            for output, address in outputs:
                results[output.name] = array = DeviceArray(output.shape, output.dtype, self._context, pool, stream)
                if output.bytes:
                    copy_on_device(address, array.address, output.bytes, handle)
        self._look_ahead(this.key)
        if not is_from_gpu:  # A copy to pageable memory waits, so it comes last.
            for output, address in outputs:
                results[output.name] = np.empty(output.shape, output.numpy_dtype)
                download(address, results[output.name], handle)
        return results

    def _look_ahead(self, key: _Key) -> None:
        """Prepare the next call for the same number of tokens, if this call had as many as the last."""
        count = key.shapes[self._tokens][1]
        shapes = [
            tuple([size + count if grows else size for size, grows in zip(shape, axes, strict=True)])
            for shape, axes in zip(key.shapes, self._growing_axes, strict=True)
        ]
        was_expected = key == self._expected
        self._expected = _Key(key.binder, tuple(shapes), self._model.plan["session"]["context_steps"])
        if was_expected:
            with suppress(InputError):  # The model takes no longer sequence, as that call will say if it comes.
                following = self._prepare(self._expected)
                if self._memory.holds(following.needs):
                    following.program.update(self._memory.addresses)
                self._prepared = following


def _make_program(model: "CudaModel", context: Context, bound: BoundPlan, motions: Sequence[Motion]) -> GraphProgram:
    plan = model.plan
    dim = plan["inputs"][model.input_names.index(plan["session"]["tokens"])]["shape"][1]
    count = dim if isinstance(dim, int) else bound.dims[plan["dims"].index(dim)]
    return GraphProgram(bound, motions, model.load_kernel, context, is_replayed=count <= _MAX_REPLAYED_TOKENS)


class _Allocator(NamedTuple):
    context: Context
    stream: int

    def allocate(self, size: int) -> Allocation:
        return Allocation(self.context, size)

    def copy(self, source: int, destination: int, size: int) -> None:
        copy_on_device(source, destination, size, self.stream)

    def clear(self, address: int, size: int) -> None:
        call("cuMemsetD8Async", address, 0, size, self.stream)
