"""The executor for any GPU that has a family's launcher."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from cinn_ray.backends.gpu.device import Memory, OpenGpu
from cinn_ray.backends.gpu.launches import Launch
from cinn_ray.dtypes import Array
from cinn_ray.errors import UsageError
from cinn_ray.formats.plan import KernelStep, Plan
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.feeds import read_feeds
from cinn_ray.runtime.gpu.base import DeviceMemory, DeviceModel
from cinn_ray.runtime.gpu.programs import GpuKernel, GpuProgram, SizedStep, Workspace
from cinn_ray.runtime.gpu.stepper import GpuStepper
from cinn_ray.runtime.memory import BlockPool
from cinn_ray.runtime.model import Stats, index_error
from cinn_ray.runtime.outputs import check_host_outputs
from cinn_ray.runtime.packing import Weights
from cinn_ray.runtime.profile import Measurement, median_times
from cinn_ray.runtime.slow_path_reasons import Launched

_MAX_IDLE_BLOCKS = 256
_MAX_IDLE_BYTES = 2 << 30


class GpuModel(DeviceModel):
    """Takes and returns arrays on the host, which each call copies to the device and back."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        kernels: KernelTable,
        gpu: OpenGpu,
        load: Callable[[StoredKernel], GpuKernel],
        target: str,
        stats: Stats,
    ) -> None:
        super().__init__(plan, kernels, load, target, gpu.gpu.model, stats)
        self._gpu, self._pool = gpu, BlockPool(gpu.allocate, _MAX_IDLE_BLOCKS, _MAX_IDLE_BYTES)
        with gpu.active():
            self._prepare(weights, _Constants(gpu))
            self._pool.clear()

    def use_pool(self, make: Callable[[OpenGpu], BlockPool[Memory]]) -> None:
        """Take each call's device memory from another pool, such as one that finds writes out of bounds."""
        self._pool = make(self._gpu)

    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        self.refuse_stream(stream)
        inputs = read_feeds(self._plan, feeds)
        with self._gpu.active():
            self._trim_if_due()
            program = self.program_for(tuple(array.shape for array in inputs))
            given = {} if out is None else check_host_outputs(out, program.output_types, feeds)
            results = self._execute(self._plan["steps"], program, inputs, given)
        self.count_call(program, program.dims)
        return {**results, **out} if out else results

    def launch(self, program: GpuProgram, addresses: Sequence[int], workspace: Workspace) -> None:
        """Enqueue a program on the device addresses of its inputs and then outputs."""
        with self._gpu.active():
            for step in program.whole.steps:
                self._gpu.launch(step.kernel.module, step.launches(addresses, workspace))

    def stepper(self) -> GpuStepper:
        return GpuStepper(self, self._gpu)

    def refuse_stream(self, stream: Any) -> None:
        if stream is not None:
            raise UsageError(f"This model runs on {self.target}, where run takes no stream.")

    def _active(self) -> AbstractContextManager[None]:
        return self._gpu.active()

    def _trim(self) -> None:
        self._pool.trim()

    def _execute(
        self, steps: Sequence[KernelStep], program: GpuProgram, inputs: list[Array], out: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Upload, launch, and download each output into its array in `out` or else into a new one."""
        with self._call_memory(program, inputs) as (addresses, workspace):
            self.launch(program, addresses, workspace)
            statuses = self._gpu.download(workspace.statuses, np.empty(len(steps), np.int32))
            if statuses.any():
                raise index_error(steps[int(statuses.argmax())])
            results = {}
            for output, address in zip(program.outputs[: len(self._returned)], addresses[len(inputs) :], strict=False):
                array = out[output.name] if output.name in out else np.empty(output.shape, output.numpy_dtype)
                results[output.name] = self._gpu.download(address, array)
            return results

    @contextmanager
    def _call_memory(self, program: GpuProgram, inputs: list[Array]) -> Iterator[tuple[list[int], Workspace]]:
        """Lend the device memory of a call: the addresses of its uploaded inputs and its outputs, and a workspace."""
        sizes = [array.nbytes for array in inputs] + [output.bytes for output in program.outputs]
        sizes += [program.workspace_bytes, program.counter_bytes, program.status_bytes]
        blocks = list(map(self._pool.take, sizes))
        *addresses, arena, counters, statuses = (block.address for block in blocks)
        for address, array in zip(addresses, inputs, strict=False):
            self._gpu.upload(address, array)
        self._gpu.fill(counters, 0, program.counter_bytes)
        self._gpu.fill(statuses, 0, program.status_bytes)
        yield addresses, Workspace(arena, counters, statuses)
        for block in blocks:
            self._pool.take_back(block)

    def _measure(self, feeds: Mapping[str, Any]) -> Measurement:
        def time_us(step: SizedStep, launches: Sequence[Launch]) -> float:
            start = perf_counter()
            self._gpu.launch(step.kernel.module, launches)
            self._gpu.launcher.wait()
            return (perf_counter() - start) * 1e6

        inputs = read_feeds(self._plan, feeds)
        shapes = tuple(array.shape for array in inputs)
        program = self.program_for(shapes)
        steps = program.whole.steps
        with self._gpu.active(), self._call_memory(program, inputs) as (addresses, workspace):
            launches = [step.launches(addresses, workspace) for step in steps]
            times = median_times(lambda: list(map(time_us, steps, launches)))
        launched = {step.number: Launched(step.kernel.manifest, step.addresses(addresses, workspace)) for step in steps}
        return Measurement(shapes, times, launched)

    def _run_once(self, step: KernelStep, program: GpuProgram) -> None:
        self._execute([step], program, [], {})


class _Constants(DeviceMemory):
    """Keeps constants in a launcher's allocations."""

    def __init__(self, gpu: OpenGpu) -> None:
        self._gpu = gpu

    def allocate(self, size: int) -> Memory:
        return self._gpu.allocate(size)

    def upload(self, values: Array) -> Memory:
        memory = self.allocate(values.nbytes)
        self._gpu.upload(memory.address, values)
        return memory

    def download(self, held: Memory, size: int) -> Array:
        return self._gpu.download(held.address, np.empty(size, np.uint8))
