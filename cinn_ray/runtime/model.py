"""The interface of a loaded model, whatever it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

from cinn_ray.errors import CheckError, OutOfBoundsError, UsageError
from cinn_ray.formats.plan import KernelStep, Plan
from cinn_ray.runtime.binding import BoundPlan
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.host import describe_tuning
from cinn_ray.runtime.profile import Measurement, Profile, describe_steps, time_call
from cinn_ray.runtime.signature import TensorInfo, describe_outputs, describe_specs

if TYPE_CHECKING:
    from cinn_ray.runtime.sessions.session import Session

MAX_BOUND_SHAPES = 1024

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # There is one shape for each input, in the plan's order.


@dataclass
class Stats:
    """The counters that a model offers as `stats`."""

    hits: int = 0  # This many groups had their kernels in the database.
    compiles: int = 0  # This many groups were compiled by `load`.
    untuned_calls: int = 0  # This many calls of `run` used a kernel that was not tuned for their shape.
    generic_calls: int = 0  # This many of those calls fell outside the stored buckets.
    tuned_on: tuple[str, ...] = ()  # Some kernels were tuned on this hardware, which is not the model's own.
    refreshed_kernels: int = 0  # This many kernels were taken by `refresh`.


class ShapeCounter(Protocol):
    """Records the dims at which a model ran untuned."""

    def count(self, dims: tuple[int, ...]) -> None: ...

    def flush(self) -> None: ...


class Model(ABC):
    """A model that is ready to run, as `cinn_ray.load` returns it."""

    origin: Callable[[], tuple[Any, ...]]  # This returns the function and the arguments that load the model again.
    onnx_interface = b""  # `InferenceSession` describes the model by this, which `load` takes from its source.
    refresher: Callable[[], int]  # This refreshes every plan that was loaded for the model.

    def __init__(
        self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], target: str, hardware: str, stats: Stats
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.input_names = tuple(each.name for each in inputs)
        self.output_names = tuple(each.name for each in outputs)
        self.target, self.hardware, self.stats = target, hardware, stats
        self.counter: ShapeCounter | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return self.origin()

    def __copy__(self) -> Self:
        """Return a shallow copy, which unlike a deep one loads nothing again."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @abstractmethod
    def run(self, feeds: Mapping[str, Any], stream: Any = None, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the model's outputs by name, in arrays that belong to the caller.

        Each output that `out` names is written into the array given there, and that array is returned for it.
        """

    @abstractmethod
    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """Return how long a call and each of its steps take for these inputs, and which kernels run and why."""

    def session(self) -> "Session":
        """Return a new session, which keeps a decoder's key-value cache between calls."""
        raise UsageError(
            "This model has no key-value cache that a session could keep. That takes one graph, with an input of "
            "tokens, and outputs that are each an input with rows added along a dynamic axis. "
            "A decoder that release 0.1.0 stored must be warmed again."
        )

    def refresh(self) -> int:
        """Take the kernels that were stored since `load` or the last refresh, and return how many those are.

        Other threads may go on calling `run`. If this raises, the model serves on.
        """
        return self.refresher()

    def flush(self) -> None:
        """With on_miss="record", write the counted shapes now, and not within a few seconds."""
        if self.counter:
            self.counter.flush()

    def _count_untuned_call(self, is_generic: bool, dims: tuple[int, ...]) -> None:
        self.stats.untuned_calls += 1
        if is_generic:
            self.stats.generic_calls += 1
        if self.counter:
            self.counter.count(dims)


class Program:
    """A bound plan in the form that one target launches. This base holds what a caller of `launch` needs to know."""

    first_step = 0  # A session leaves out the steps of its context once they have run.

    def __init__(self, bound: BoundPlan, workspace_bytes: int) -> None:
        self.outputs, self.dims = bound.outputs, bound.dims
        self.binder = bound.binder  # It keeps the constants alive, in case a refresh replaces them during a call.
        self.is_tuned, self.is_generic = bound.is_tuned, bound.is_generic
        self.workspace_bytes = workspace_bytes  # The workspace holds the arena, and then the kernels' scratch memory.

    @property
    def output_types(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and the numpy dtype of each output, by name."""
        return {output.name: (output.shape, output.numpy_dtype) for output in self.outputs}


class NativeModel(Model):
    """A model with one plan, all of whose steps run in our kernels."""

    def __init__(self, plan: Plan, kernels: KernelTable, target: str, hardware: str, stats: Stats) -> None:
        super().__init__(describe_specs(plan["inputs"]), describe_outputs(plan), target, hardware, stats)
        stats.tuned_on = tuned_elsewhere(kernels, hardware, stats)
        self._plan, self._kernels = plan, kernels

    @abstractmethod
    def program_for(self, shapes: Shapes) -> Program:
        """Return the program for inputs of these shapes, binding the plan if they are new."""

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        uncounted = copy(self)  # It shares all else, so `run` needs no test for whether it is being profiled.
        uncounted._count_untuned_call = lambda *_: None  # type: ignore[method-assign]
        call_us = time_call(lambda: uncounted.run(feeds))  # This comes first, since `run` is what reports bad inputs.
        return Profile(call_us=call_us, steps=describe_steps(self._plan, self._kernels, self._measure(feeds)))

    @abstractmethod
    def _measure(self, feeds: Mapping[str, Any]) -> Measurement:
        """Time each step on these inputs."""

    def leave_cores(self, seconds: float) -> None:
        """Keep idle threads off the cores, which another library's threads will need for about so long."""

    def share_memory(self, other: Self) -> None:
        """Use the other's working memory, where that is possible. The two are subplans of one model, and take turns."""


def tuned_elsewhere(kernels: KernelTable, hardware: str, stats: Stats) -> tuple[str, ...]:
    """Return `stats.tuned_on` together with any hardware but `hardware` that these kernels were tuned on."""
    return tuple(sorted({*stats.tuned_on, *map(describe_tuning, kernels.values())} - {"", hardware}))


def index_error(step: KernelStep) -> CheckError:
    """Return the error for a step whose kernel reported an index out of bounds."""
    if "failure" in step:
        return CheckError(step["failure"])
    return OutOfBoundsError(
        f"An index is out of bounds in {' or '.join(step['gathers'])}. An axis of size n takes 0 to n - 1, "
        "and -n to -1 too where the op counts from the end."
    )
