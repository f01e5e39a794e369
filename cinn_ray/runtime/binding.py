"""Binding a plan to sizes: which kernel each step runs, and where each buffer lies. Every executor starts from this."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from cinn_ray.dtypes import DType
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.plan import BufferSpec, KernelCall, KernelStep, Plan
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.dispatch import BufferKey, KernelTable, Layouts, choose_kernel

ABSOLUTE, IN_ARENA = -1, -2

T = TypeVar("T")


class Place(NamedTuple):
    """Where a buffer lies: `offset` bytes after a base address, which only a launch knows."""

    base: int  # This is ABSOLUTE, IN_ARENA, or a position among a call's arrays, which are its inputs and then outputs.
    offset: int


class OutputType:
    """The shape and type of one output. It has slots, not a tuple's fields, since every call reads it."""

    __slots__ = ("bytes", "dtype", "name", "numpy_dtype", "shape")

    def __init__(self, spec: BufferSpec, sizes: Sequence[int]) -> None:
        self.name, self.shape, self.bytes = spec["key"], shape_of(spec, sizes), sizes[spec["bytes"]]
        self.dtype = DType(spec["dtype"])
        self.numpy_dtype = self.dtype.numpy


class BoundStep(NamedTuple):
    """A step's chosen kernel, with the arguments of its call."""

    kernel: StoredKernel
    dims: list[int]
    buffers: list[Place]


class BoundPlan(NamedTuple):
    """All that follows from a plan's sizes, whatever the target."""

    steps: list[BoundStep]
    dims: tuple[int, ...]  # These are the model's dims, not a kernel's.
    input_count: int
    outputs: list[OutputType]
    arena_bytes: int
    has_arena: bool  # An arena of empty tensors takes no bytes, but still needs an address.
    binder: "Binder"

    @property
    def is_tuned(self) -> bool:
        return all(step.kernel.status != "untuned" for step in self.steps)

    @property
    def is_generic(self) -> bool:
        """Whether some step fell outside the stored buckets."""
        return any(step.kernel.bucket == GENERIC for step in self.steps)


class Binder:
    """Binds one plan, with its stored kernels, to the sizes of each new call."""

    def __init__(self, plan: Plan, kernels: KernelTable, alignment: int) -> None:
        """Each slot of the arena will start at a multiple of `alignment` bytes."""
        self._plan, self._kernels, self._alignment = plan, kernels, alignment
        self._layouts = Layouts(plan)
        self._in_arena = {number: spec for number, spec in enumerate(plan["buffers"]) if spec["kind"] == "arena"}
        self._fixed_places = _place_arrays(plan)
        self._aliases = {number: spec["within"] for number, spec in enumerate(plan["buffers"]) if "within" in spec}

    def place_constants(self, constants: Mapping[BufferKey, T], address: Callable[[T], int]) -> None:
        """Note where the constants lie, and keep them alive. This comes before the first `bind`."""
        self._constants: Mapping[BufferKey, object] = constants
        self._fixed_places |= _absolute({key: address(held) for key, held in constants.items()})

    def bind(self, sizes: Sequence[int], room: Sequence[int] = ()) -> BoundPlan:
        """Bind the steps of a call. `sizes` has the value of each of the plan's formulas.

        The arena is laid out for `room` instead if that is given, so that the program can serve larger sizes too.
        """
        plan, places = self._plan, self._fixed_places
        outputs = [OutputType(plan["buffers"][number], sizes) for number in plan["outputs"]]
        if self._aliases:
            places = places | {it: Place(places[home].base, sizes[row]) for it, (home, row) in self._aliases.items()}
        return self._bind(plan["steps"], sizes, places, len(plan["inputs"]), outputs, room)

    def choose(self, step: KernelStep, sizes: Sequence[int]) -> tuple[KernelCall, StoredKernel]:
        return choose_kernel(step, sizes, self._kernels)

    def bind_preparation(self, step: KernelStep, sizes: Sequence[int], addresses: Mapping[BufferKey, int]) -> BoundPlan:
        """Bind one step of the preparation, which touches only the constants at these addresses."""
        return self._bind([step], sizes, _absolute(addresses), input_count=0, outputs=[])

    def _bind(
        self,
        steps: Sequence[KernelStep],
        sizes: Sequence[int],
        fixed_places: dict[BufferKey, Place],
        input_count: int,
        outputs: list[OutputType],
        room: Sequence[int] = (),
    ) -> BoundPlan:
        arena_places, arena_bytes = self._lay_out_arena(room or sizes)
        places = fixed_places | arena_places
        bound = []
        for step in steps:
            call, kernel = choose_kernel(step, sizes, self._kernels)
            buffers = [places[key] for key in self._layouts.buffers(call, kernel)]
            bound.append(BoundStep(kernel, [sizes[row] for row in call["dims"]], buffers))
        dims = tuple(sizes[: len(self._plan["dims"])])
        return BoundPlan(bound, dims, input_count, outputs, arena_bytes, has_arena=bool(arena_places), binder=self)

    def _lay_out_arena(self, sizes: Sequence[int]) -> tuple[dict[BufferKey, Place], int]:
        """Return the place of each intermediate and the arena's size. A slot is as large as its largest buffer."""
        slot_bytes: dict[str, int] = {}
        for spec in self._in_arena.values():
            slot_bytes[spec["key"]] = max(slot_bytes.get(spec["key"], 0), sizes[spec["bytes"]])
        slots, end = {}, 0
        for slot, size in slot_bytes.items():
            slots[slot] = Place(IN_ARENA, end)
            end += size + -size % self._alignment
        return {number: slots[spec["key"]] for number, spec in self._in_arena.items()}, end


def shape_of(spec: BufferSpec, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple([sizes[row] for row in spec["shape"]])


def _place_arrays(plan: Plan) -> dict[BufferKey, Place]:
    """Return the places of the buffers that are a call's inputs and outputs."""
    positions = {spec["name"]: position for position, spec in enumerate(plan["inputs"])}
    places: dict[BufferKey, Place] = {
        number: Place(positions[spec["key"]], 0)
        for number, spec in enumerate(plan["buffers"])
        if spec["kind"] == "input"
    }
    for position, number in enumerate(plan["outputs"], start=len(plan["inputs"])):
        places[number] = Place(position, 0)
    return places


def _absolute(addresses: Mapping[BufferKey, int]) -> dict[BufferKey, Place]:
    return {key: Place(ABSOLUTE, address) for key, address in addresses.items()}
