"""The programs of one session. Each serves a whole bucket of lengths, by changing a few of its arguments."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.formulas import rows_over
from cinn_ray.formats.plan import KernelCall, KernelStep, Plan, kernel_calls
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.binding import Binder, BoundPlan
from cinn_ray.runtime.feeds import compute_sizes

_MAX_PROGRAMS = 16
_HEADROOM = 4  # A bucket's edges are so far apart.
_MIN_ROOM_BYTES = 1 << 16  # A mask then outgrows no program, which on a GPU would cost a graph.
_MAX_BYTES_WITH_HEADROOM = 1 << 24  # A tensor as large as a long prompt's is not worth the room.


class Motion(NamedTuple):
    """Steps that run one kernel with the same dims, which change with the length of the cache, as its layers do."""

    steps: list[int]  # These are positions in the bound plan.
    dims: list[int]  # These are rows of the plan's formulas.
    offsets: list[tuple[int, int]]  # Each pair is a slot among a step's buffers, and the row of its offset.


class MovingProgram(Protocol):
    def move(self, sizes: Sequence[int]) -> None:
        """Give each of the program's motions these sizes. The kernels and the arena's layout are right for them."""


ProgramT = TypeVar("ProgramT", bound=MovingProgram)


class SessionPrograms(Generic[ProgramT]):
    """Finds the program for each call, and binds the plan only for a new bucket or a new number of tokens."""

    def __init__(self, plan: Plan, make: Callable[[BoundPlan, Sequence[Motion]], ProgramT]) -> None:
        self._plan, self._make, growing = plan, make, plan["session"]["growing"]
        self._fixed_dims = [at for at in range(len(plan["dims"])) if at not in growing]
        rows, buffers = rows_over(plan["formulas"], growing), plan["buffers"]
        self._arena_rows = sorted(rows & {spec["bytes"] for spec in buffers if spec["kind"] == "arena"})
        offsets = {number: spec["within"][1] for number, spec in enumerate(buffers) if "within" in spec}
        self._offsets = {number: row for number, row in offsets.items() if row in rows}
        alike = defaultdict[Hashable, list[int]](list)
        for position, step in enumerate(plan["steps"]):
            if self._moves(step, rows):
                alike[self._form(step)].append(position)
        self._alike = list(alike.values())
        self._binder: Binder | None = None
        self._programs: dict[Hashable, tuple[ProgramT, list[int]]] = {}

    def find(self, binder: Binder, shapes: Sequence[tuple[int, ...]], first_step: int) -> tuple[ProgramT, list[int]]:
        """Return the program that runs the steps from `first_step` on for inputs of these shapes, and the sizes."""
        sizes, steps = compute_sizes(self._plan, shapes), self._plan["steps"]
        if binder is not self._binder:  # The model has taken new kernels.
            self._binder, self._programs = binder, {}
        chosen = [binder.choose(steps[positions[0]], sizes) for positions in self._alike]
        key = first_step, *[sizes[at] for at in self._fixed_dims], *[_identity(*each) for each in chosen]
        program, room = self._programs.pop(key, (None, []))
        if program is None or any(sizes[row] > room[row] for row in self._arena_rows):
            room = list(sizes)
            for row in self._arena_rows:
                roomy = min(max(_HEADROOM * sizes[row], _MIN_ROOM_BYTES), _MAX_BYTES_WITH_HEADROOM)
                room[row] = max(roomy, sizes[row] + sizes[row] // 8)
            motions = [
                Motion([at - first_step for at in positions], call["dims"], self._moving_slots(call["buffers"]))
                for positions, (call, _) in zip(self._alike, chosen, strict=True)
            ]
            bound = binder.bind(sizes, room)
            program = self._make(bound._replace(steps=bound.steps[first_step:], has_arena=True), motions)
        self._programs[key] = program, room
        if len(self._programs) > _MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        program.move(sizes)
        return program, sizes

    def _moves(self, step: KernelStep, rows: set[int]) -> bool:
        """Return whether a step's kernel, its dims or the place of one of its buffers depends on these rows."""
        return any(
            not rows.isdisjoint([*call["dims"], *(row for pair in call["conditions"] for row in pair)])
            or self._moving_slots(call["buffers"])
            for call in kernel_calls(step)
        )

    def _form(self, step: KernelStep) -> Hashable:
        """Return what two steps have in common if they choose their kernels and move alike."""
        return repr([{**call, "buffers": self._moving_slots(call["buffers"])} for call in kernel_calls(step)])

    def _moving_slots(self, buffers: Sequence[int]) -> list[tuple[int, int]]:
        return [(slot, self._offsets[number]) for slot, number in enumerate(buffers) if number in self._offsets]


def _identity(call: KernelCall, kernel: StoredKernel) -> Hashable:
    """Return all that a program takes from a choice, so that buckets with the same binary share a program."""
    return id(call), kernel.binary.hash, kernel.status == "untuned", kernel.bucket == GENERIC
