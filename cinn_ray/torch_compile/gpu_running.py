"""Calling a part's kernels on tensors that are on a GPU, without waiting for it.

Weights are inputs like any other. Nothing on the host could tell when a packed copy is stale, since a replayed CUDA
graph, such as an optimizer's, writes them without a call of PyTorch.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from cinn_ray.backends.cuda.driver import is_capturing, primary_context
from cinn_ray.errors import InputError, UsageError
from cinn_ray.frontends.torch.parts import Part
from cinn_ray.frontends.torch.placement import Role
from cinn_ray.frontends.torch.tensors import holds_its_values
from cinn_ray.runtime.cuda.model import CudaModel
from cinn_ray.runtime.gpu.programs import STATUS_BYTES, GpuProgram, Workspace
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, index_error
from cinn_ray.torch_compile import cuda_api
from cinn_ray.torch_compile.calls import Call, as_tensor, describe_call, input_positions, laid_out
from cinn_ray.torch_compile.gpu_speed import MISALIGNED, NOT_STORED, judge
from cinn_ray.torch_compile.running import PartLoader
from cinn_ray.torch_compile.stats import stats

_MAX_MESSAGE_BYTES = 250  # PyTorch's assertion on a GPU refuses one of 255.

# A captured graph uses these programs' kernels and constants, and nothing tells us when it is gone.
_captured: set[GpuProgram] = set()


class _Launch(NamedTuple):
    """A program, and how to give it the inputs of a call."""

    model: CudaModel
    program: GpuProgram
    call: Call
    positions: list[int]  # The plan's inputs are at these positions among the part's.
    scalars: list[int]  # These of the plan's inputs are on the host.
    alignments: list[tuple[int, int]]
    failure: str  # This is the message for an index out of bounds.


class _Choice(NamedTuple):
    """How the calls with one set of dims, types and layouts are run. With neither field, PyTorch runs them."""

    launch: _Launch | None
    slow_reason: str
    refreshes: int  # It was made after so many refreshes.


class GpuPartRunner:
    """The function that a split graph calls for a part on a GPU.

    A part with products runs whole only where those have tuned kernels. Otherwise it is split again around them.
    """

    def __init__(self, part: Part, loader: PartLoader) -> None:
        self.__name__ = "run_part"  # FX names what it calls.
        self._part, self._loader, self._device = part, loader, part.gpu
        self._context = primary_context(cuda_api.ordinal(part.gpu))
        self._choices: dict[Hashable, _Choice] = {}
        self._lock = threading.Lock()
        stats.parts += 1

    def __call__(self, values: Sequence[Any], dims: tuple[int, ...]) -> Sequence[Any]:
        part, reason = self._part, ""
        if part.takes(values, dims):
            stream = cuda_api.current_stream(self._device)
            with self._context:
                is_captured = is_capturing(stream)
            launch, reason, _ = self._choice_for(values, dims, is_captured)
            if launch:
                launch.model.count_call(launch.program, launch.program.dims)
                if not (reason := reason or _misalignment(launch, values)):
                    if is_captured:
                        _captured.add(launch.program)
                    return self._run(launch, values, stream)
        if reason:
            stats.too_slow[reason] += 1
            if part.split_around_products:
                return self._around_products(*dims, *values, *part.binding(dims).sizes)
        stats.eager_calls += 1
        return part.call_in_pytorch(values, dims)

    @cached_property
    def _around_products(self) -> Callable[..., Sequence[Any]]:
        """The part as a graph of smaller parts, between which PyTorch runs the products."""
        assert self._part.split_around_products
        splitter = self._part.split_around_products()

        def open_part(inner: Part) -> Any:
            inner.label = self._part.label
            names = (self._part.dim_names.get(dim.name, dim.name) for dim in self._part.traced.dims)
            inner.dim_names = dict(zip(splitter.symbols, names, strict=False))
            return GpuPartRunner(inner, self._loader)

        module = splitter.rewrite(open_part)
        stats.compiled -= splitter.count(Role.FALLBACK)
        stats.left += splitter.count(Role.FALLBACK)
        return module.forward  # type: ignore[no-any-return]

    def _choice_for(self, values: Sequence[Any], dims: tuple[int, ...], is_captured: bool) -> _Choice:
        is_tf32 = bool(self._part.split_around_products) and cuda_api.allows_tf32()
        key = is_tf32, dims, *map(_signature, values)
        choice = self._choices.get(key)
        if choice and (is_captured or choice.refreshes == PartLoader.refreshes):
            return choice
        if is_captured:
            raise UsageError(
                "cinn_ray cannot load kernels while a CUDA graph is being captured. Before the capture, call the "
                "compiled model once with inputs of the same shapes, strides and types, and run its backward pass "
                "too if that is captured."
            )
        with self._lock:
            if len(self._choices) >= MAX_BOUND_SHAPES:
                del self._choices[next(iter(self._choices))]  # The latest may be the warm-up of a capture.
            refreshes = PartLoader.refreshes
            self._choices[key] = choice = _Choice(*self._choose(values, dims, is_tf32), refreshes)
        return choice

    def _choose(self, values: Sequence[Any], dims: tuple[int, ...], is_tf32: bool) -> tuple[_Launch | None, str]:
        """Load what a call needs, and return it with the reason why it is too slow, if it is."""
        part = self._part
        if not (model := self._loader.gpu_model(part, self._context.ordinal, is_tf32)):
            return None, NOT_STORED if part.split_around_products else ""
        positions = input_positions(part, model.input_names)
        inputs = [as_tensor(values[at]) for at in positions]
        scalars = [at for at, position in enumerate(positions) if not self._is_on_device(values[position])]
        call = describe_call(part, positions, inputs, dims)
        if not call or any(inputs[at].dim() or not inputs[at].is_cpu for at in scalars):
            return None, ""  # A custom op gave something other than what it promised.
        try:
            program = model.program_for(call.shapes)
        except InputError:
            return None, ""  # A size is invalid, and PyTorch will say so.
        reason, alignments = judge(model.plan, program, call.shapes)
        call = call._replace(copied=[at for at in call.copied if at not in scalars])
        in_place = set(range(len(positions))).difference(scalars, call.copied)
        alignments = [(positions[at], size) for at, size in alignments if at in in_place]
        return _Launch(model, program, call, positions, scalars, alignments, _failure(model, program)), reason

    def _is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device == self._device

    def _run(self, launch: _Launch, values: Sequence[Any], stream: int) -> list[Any]:
        """Enqueue the program. Its memory may be dropped at once, since only later work on the stream can get it."""
        model, program, call, positions, scalars, _, failure = launch
        device, inputs = self._device, [values[at] for at in positions]
        if scalars:
            self._upload(inputs, scalars)
        for at in call.copied:
            inputs[at] = laid_out(inputs[at], self._part.layouts[positions[at]])
        outputs = [cuda_api.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype in call.outputs]
        arena = counters = statuses = None
        if program.workspace_bytes:
            arena = cuda_api.empty_strided((program.workspace_bytes,), (1,), dtype=torch.uint8, device=device)
        # Each call has its own, since a captured one may be replayed on any stream and beside any other.
        if program.counter_bytes:
            counters = cuda_api.full((program.counter_bytes,), 0, dtype=torch.uint8, device=device)
        if program.can_fail:
            statuses = cuda_api.full((program.status_bytes // STATUS_BYTES,), 0, dtype=torch.int32, device=device)
        workspace = Workspace(*(0 if each is None else each.data_ptr() for each in (arena, counters, statuses)))
        address, hidden = torch.Tensor.data_ptr, [0] * (len(call.shapes) - len(inputs))
        model.launch(program, [*map(address, inputs), *hidden, *map(address, outputs)], workspace, stream)
        if statuses is not None:
            # As in eager mode, the device asserts. So nobody waits, and no result can be read after a bad index.
            torch._assert_async(statuses.any().logical_not(), failure)
        return outputs

    def _upload(self, inputs: list[Any], scalars: Sequence[int]) -> None:
        """Put each scalar on the device, by a kernel that has it as an argument. A copy would wait for the stream."""
        filled: dict[Hashable, Any] = {}
        for at in scalars:
            scalar = as_tensor(inputs[at])
            number = scalar.item()
            if (key := (scalar.dtype, repr(number))) not in filled:  # Unlike `==`, this tells -0.0 from 0.0.
                filled[key] = cuda_api.full((), number, dtype=scalar.dtype, device=self._device)
            inputs[at] = filled[key]


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.get_device(), holds_its_values(value)
    return type(value).__name__


def _misalignment(launch: _Launch, values: Sequence[Any]) -> str:
    return MISALIGNED if any(values[at].data_ptr() % size for at, size in launch.alignments) else ""


def _failure(model: CudaModel, program: GpuProgram) -> str:
    """Return what the device's assertion says. It cannot tell which step failed, so it names all that can."""
    steps = zip(model.plan["steps"], program.whole.steps, strict=True)
    causes = dict.fromkeys(str(index_error(spec)).partition(". ")[0] for spec, step in steps if step.sized.can_fail)
    return f"cinn_ray: {'; or: '.join(causes)}".encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
