"""The device memory that a session owns. It stays where it is from one token to the next."""

from collections.abc import Sequence
from math import prod
from operator import le
from typing import Protocol

from cinn_ray.dtypes import DType
from cinn_ray.formats.plan import Plan
from cinn_ray.limits import TRIM_CALLS
from cinn_ray.runtime.gpu.moving import SessionAddresses
from cinn_ray.runtime.gpu.programs import GpuProgram, Workspace
from cinn_ray.runtime.memory import SPARE_BYTES, is_oversized, with_headroom
from cinn_ray.runtime.model import Shapes

_MIN_BYTES = 1 << 18


class Block(Protocol):
    address: int
    capacity: int


class Allocator(Protocol):
    """What growing needs of a device. A block that is dropped is freed after the work that is queued."""

    def allocate(self, size: int) -> Block: ...

    def copy(self, source: int, destination: int, size: int) -> None: ...

    def clear(self, address: int, size: int) -> None: ...


class SessionMemory:
    """Holds a block for each of a plan's inputs and outputs, then one for the arena and one for the counters."""

    def __init__(self, plan: Plan, statuses: int) -> None:
        self._item_bytes = [DType(spec["dtype"]).size for spec in plan["inputs"]]
        self._output_rows = [plan["buffers"][number]["bytes"] for number in plan["outputs"]]
        first, arrays = len(plan["inputs"]) + plan["session"]["results"], len(plan["inputs"]) + len(plan["outputs"])
        context = {at for at, spec in enumerate(plan["inputs"]) if spec["name"] in plan["session"]["context"]}
        self._state, self._caches = {*context, *range(first, arrays)}, range(first, first + plan["session"]["caches"])
        self._counters, self._statuses = arrays + 1, statuses
        self._blocks: list[Block | None] = [None] * (arrays + 2)
        self._capacities = [0] * len(self._blocks)
        self._peaks = {at: 0 for at in range(arrays + 1) if at not in self._state}  # These hold nothing between calls.
        self._calls = 0
        self._addresses: SessionAddresses | None = None

    @property
    def addresses(self) -> SessionAddresses:
        if not self._addresses:
            *arrays, arena, counters = (block.address if block else 0 for block in self._blocks)
            self._addresses = SessionAddresses(arrays, Workspace(arena, counters, self._statuses))
        return self._addresses

    def needs(self, shapes: Shapes, sizes: Sequence[int], program: GpuProgram) -> list[int]:
        """Return the bytes that a call needs of each block."""
        inputs = [prod(shape) * size for shape, size in zip(shapes, self._item_bytes, strict=True)]
        return [*inputs, *[sizes[row] for row in self._output_rows], program.workspace_bytes, program.counter_bytes]

    def is_fed(self, position: int, first_step: int) -> bool:
        """Return whether a call must copy an input in. An encoder's stay from the call that ran its steps."""
        return not first_step or position not in self._state

    def holds(self, needs: Sequence[int]) -> bool:
        return all(map(le, needs, self._capacities))

    def reserve(self, needs: Sequence[int], allocator: Allocator) -> None:
        """Make room for a call. The state keeps what it holds, even if this raises."""
        self._trim_if_due()
        for number, peak in self._peaks.items():
            if needs[number] > peak:
                self._peaks[number] = needs[number]
        if not self.holds(needs):
            for number, need in enumerate(needs):
                if need > self._capacities[number]:
                    self._grow(number, need, allocator)

    def _grow(self, number: int, need: int, allocator: Allocator) -> None:
        """Double a cache or a small block, since each move costs a graph."""
        is_doubled = number in self._caches or need <= SPARE_BYTES
        if number not in self._state:
            self._replace(number, None)
        block = allocator.allocate(max(2 * need if is_doubled else with_headroom(need), _MIN_BYTES))
        if old := self._blocks[number]:
            allocator.copy(old.address, block.address, old.capacity)
        if number == self._counters:
            allocator.clear(block.address, block.capacity)
        self._replace(number, block)

    def _replace(self, number: int, block: Block | None) -> None:
        self._addresses, self._capacities[number] = None, 0  # An interrupt then leaves no room that is not there.
        self._blocks[number] = block
        self._capacities[number] = block.capacity if block else 0

    def _trim_if_due(self) -> None:
        """Give back what only a prompt needed. That is tried ever less often, so that a mix of calls settles."""
        calls, self._calls = self._calls, self._calls + 1
        if calls.bit_count() == 1 or calls % TRIM_CALLS == 0:
            for number, peak in self._peaks.items():
                if self._capacities[number] > SPARE_BYTES and is_oversized(self._capacities[number], peak):
                    self._replace(number, None)
            self._peaks = dict.fromkeys(self._peaks, 0)
