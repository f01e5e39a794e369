"""A session on this machine's cores."""

import mmap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn_ray.backends.cpu.launcher import CpuKernel, locate_steps
from cinn_ray.errors import OutOfMemoryError
from cinn_ray.runtime.binding import BoundPlan, OutputType
from cinn_ray.runtime.cpu.programs import CpuProgram
from cinn_ray.runtime.feeds import read_feeds
from cinn_ray.runtime.sessions.programs import Motion, SessionPrograms
from cinn_ray.util.units import format_size

if TYPE_CHECKING:
    from cinn_ray.runtime.cpu.model import CpuModel

_MIN_STATE_BYTES = 1 << 20  # Pages take memory only once they are written.


class CpuStepper:
    """Keeps each tensor of the state in pages of its own, which the system moves without a copy when it grows."""

    def __init__(self, model: "CpuModel") -> None:
        self._model, plan = model, model.plan
        specs, count = [plan["buffers"][number] for number in plan["outputs"]], plan["session"]["results"]
        self._results, self._state_rows = specs[:count], [spec["bytes"] for spec in specs[count:]]
        self._state = [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) for _ in self._state_rows]
        self._capacities = dict.fromkeys(self._state_rows, 0)
        self._programs = SessionPrograms(plan, lambda bound, motions: _MovingProgram(model, bound, motions))

    def run(self, feeds: Mapping[str, Any], first_step: int, stream: Any) -> dict[str, Any]:
        model = self._model
        if stream is not None:
            model.refuse_stream()
        inputs = read_feeds(model.plan, feeds)
        program, sizes = self._programs.find(model.binder, [array.shape for array in inputs], first_step)
        program.first_step = first_step
        for row, capacity in self._capacities.items():
            if sizes[row] > capacity:
                self._grow(row, max(2 * sizes[row] if capacity else sizes[row], _MIN_STATE_BYTES))
        results = {spec["key"]: model.allocate(OutputType(spec, sizes)) for spec in self._results}
        model.run_program(program, [*inputs, *results.values(), *self._state], feeds)
        return results

    def _grow(self, row: int, capacity: int) -> None:
        try:
            for own, memory in zip(self._state_rows, self._state, strict=True):
                if own == row and len(memory) < capacity:
                    memory.resize(capacity)
        except (OSError, OverflowError):
            total = format_size(capacity * self._state_rows.count(row))
            raise OutOfMemoryError(
                f"The session's cache cannot grow to {total}. Cut it back, or use a smaller batch."
            ) from None
        self._capacities[row] = capacity


class _MovingProgram(CpuProgram):
    """A program whose words are changed in place for each length."""

    def __init__(self, model: "CpuModel", bound: BoundPlan, motions: Sequence[Motion]) -> None:
        super().__init__(bound, model.load_kernel, model.threads)
        self._arena_bytes, self._fixed_bytes, self._threads = bound.arena_bytes, self.workspace_bytes, model.threads
        self._words = np.frombuffer(self.code, np.int64).copy()
        located = list(locate_steps(self._words.tolist()))
        self._scratch_users: list[tuple[CpuKernel, list[int]]] = []
        rows: dict[int, int] = {}
        for motion in motions:
            self._scratch_users.append((self._kernels[motion.steps[0]], motion.dims))
            for words in map(located.__getitem__, motion.steps):
                self._words[words.scratch] = bound.arena_bytes  # It may need none yet, and some at another length.
                rows.update(zip(words.dims, motion.dims, strict=True))
                rows.update((words.offsets[slot], row) for slot, row in motion.offsets)
        self._rows = sorted(set(rows.values()))
        self._positions, self._picks = np.array(list(rows), int), np.searchsorted(self._rows, list(rows.values()))

    def move(self, sizes: Sequence[int]) -> None:
        self._words[self._positions] = np.array([sizes[row] for row in self._rows], np.int64)[self._picks]
        self.code, self.dims = self._words.tobytes(), tuple(sizes[: len(self.dims)])
        scratch = (it.scratch_bytes([sizes[row] for row in rows], self._threads) for it, rows in self._scratch_users)
        self.workspace_bytes = max(self._fixed_bytes, self._arena_bytes + max(scratch, default=0))
