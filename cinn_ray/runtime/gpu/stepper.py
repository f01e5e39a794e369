"""A session on any GPU that has a family's launcher."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn_ray.backends.gpu.device import Memory, OpenGpu
from cinn_ray.runtime.binding import OutputType
from cinn_ray.runtime.feeds import read_feeds
from cinn_ray.runtime.gpu.moving import MovingProgram
from cinn_ray.runtime.gpu.programs import STATUS_BYTES
from cinn_ray.runtime.gpu.session_memory import SessionMemory
from cinn_ray.runtime.model import index_error
from cinn_ray.runtime.sessions.programs import SessionPrograms

if TYPE_CHECKING:
    from cinn_ray.runtime.gpu.model import GpuModel


class GpuStepper:
    """Keeps the state on the device. Each call uploads its inputs, launches every kernel, and downloads its results."""

    def __init__(self, model: "GpuModel", gpu: OpenGpu) -> None:
        self._model, self._gpu, plan = model, gpu, model.plan
        with gpu.active():
            self._statuses = gpu.allocate(STATUS_BYTES * len(plan["steps"]))
        self._memory, self._allocator = SessionMemory(plan, self._statuses.address), _Allocator(gpu)
        self._programs = SessionPrograms(plan, partial(MovingProgram, load=model.load_kernel))
        self._results = [plan["buffers"][number] for number in plan["outputs"][: plan["session"]["results"]]]

    def run(self, feeds: Mapping[str, Any], first_step: int, stream: Any) -> dict[str, Any]:
        model, gpu, memory = self._model, self._gpu, self._memory
        model.refuse_stream(stream)
        inputs = read_feeds(model.plan, feeds)
        shapes = tuple([array.shape for array in inputs])
        with gpu.active():
            program, sizes = self._programs.find(model.binder, shapes, first_step)
            memory.reserve(memory.needs(shapes, sizes, program), self._allocator)
            addresses = memory.addresses
            for position, array in enumerate(inputs):
                if memory.is_fed(position, first_step):
                    gpu.upload(addresses.arrays[position], array)
            gpu.fill(self._statuses.address, 0, program.status_bytes)
            for step, launches in program.launches(addresses):
                gpu.launch(step.kernel.module, launches)
            statuses = gpu.download(self._statuses.address, np.empty(len(program.whole.steps), np.int32))
            if statuses.any():
                raise index_error(model.plan["steps"][first_step + int(statuses.argmax())])
            results = {}
            for spec, address in zip(self._results, addresses.arrays[len(inputs) :], strict=False):
                output = OutputType(spec, sizes)
                results[output.name] = gpu.download(address, np.empty(output.shape, output.numpy_dtype))
        model.count_call(program, program.dims)
        return results


class _Allocator:
    def __init__(self, gpu: OpenGpu) -> None:
        self._gpu = gpu

    def allocate(self, size: int) -> Memory:
        return self._gpu.allocate(size)

    def copy(self, source: int, destination: int, size: int) -> None:
        """Copy through the host, since a launcher cannot copy within its device. Doubling makes that rare."""
        self._gpu.upload(destination, self._gpu.download(source, np.empty(size, np.uint8)))

    def clear(self, address: int, size: int) -> None:
        self._gpu.fill(address, 0, size)
