"""What a model on any device does at load, and once for each shape."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from cinn_ray.dtypes import Array, DType
from cinn_ray.runtime.dispatch import KernelTable
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.runtime.gpu.programs import FIXED, Dispatcher, Place, Program
from cinn_ray.runtime.model import MOST_BOUND_SHAPES, NativeModel, Stats, buffers_of, read_constants, shape_of
from cinn_ray.runtime.plan import Plan, Step
from cinn_ray.symbolic.formulas import evaluate

Outputs = list[tuple[tuple[int, ...], DType]]
Bound = tuple[Program, Outputs]


class Addressed(Protocol):
    address: int


class DeviceModel(NativeModel):
    def __init__(
        self, plan: Plan, kernels: KernelTable, load: Callable[[bytes], Any], target: str, hardware: str, stats: Stats
    ) -> None:
        super().__init__(plan, kernels, target, hardware, stats)
        self._dispatcher = Dispatcher(plan, kernels, load)
        self._calls: dict[Hashable, Bound] = {}

    @abstractmethod
    def _constant(self, size: int, values: Array | None = None) -> Addressed: ...

    @abstractmethod
    def _run_once(self, steps: Sequence[Step], program: Program) -> None: ...

    def _prepare(self, read_weight: Callable[[str], Array]) -> None:
        """Upload the constants, run the steps that depend on nothing else, and keep what `run` reads."""
        plan = self._plan
        sizes = evaluate(plan["formulas"], [0] * len(plan["dims"]))
        constants = {number: self._constant(array.nbytes, array) for number, array in read_constants(plan, read_weight)}
        for number, spec in enumerate(plan["buffers"]):
            if spec["kind"] == "prepared":
                constants[number] = self._constant(sizes[spec["bytes"]])
        steps = [step for step in plan["preparation"] if step["kind"] != "pack"]  # Only a CPU's plan has those.
        self._run_once(steps, self._dispatcher.program(steps, sizes, _addresses(constants)))
        read = {number for step in plan["steps"] for number in buffers_of(step)}
        self._constants = {number: each for number, each in constants.items() if number in read}
        self._places = _addresses(self._constants) | {number: (at, 0) for number, at in self._positions.items()}

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> Bound:
        if bound := self._calls.get(shapes):
            return bound
        sizes = compute_sizes(self._plan, shapes)
        specs = [self._plan["buffers"][number] for number in self._plan["outputs"]]
        program = self._dispatcher.program(self._plan["steps"], sizes, self._places)
        return self._remember(shapes, (program, [(shape_of(spec, sizes), DType(spec["dtype"])) for spec in specs]))

    def _remember(self, key: Hashable, bound: Bound) -> Bound:
        if len(self._calls) >= MOST_BOUND_SHAPES:
            self._calls.clear()
        self._calls[key] = bound
        return bound


def _addresses(constants: Mapping[int, Addressed]) -> dict[int, Place]:
    return {number: (FIXED, each.address) for number, each in constants.items()}
