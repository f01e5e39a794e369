"""A session's program on a GPU, which is sized anew for each length but never bound again."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cinn_ray.backends.gpu.launches import Launch, SizedKernel
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.binding import BoundPlan, Place
from cinn_ray.runtime.gpu.programs import GpuKernel, GpuProgram, Sized, SizedStep, Workspace
from cinn_ray.runtime.sessions.programs import Motion


class SessionAddresses(NamedTuple):
    """Where a session's memory lies. A new object stands for each change, so holders compare them by identity."""

    arrays: list[int]  # These are the addresses of the plan's inputs, and then of its outputs.
    workspace: Workspace


class MovingProgram(GpuProgram):
    """Sizes each motion once for all of its steps, and keeps the launches of the steps that do not move."""

    def __init__(
        self,
        bound: BoundPlan,
        motions: Sequence[Motion],
        load: Callable[[StoredKernel], GpuKernel],
        may_move_libraries: bool = True,
    ) -> None:
        """Unless `may_move_libraries` is set, a motion runs the kernel that stands behind its call of a library."""
        super().__init__(bound, load)
        self.motions, self._may_move_libraries = motions, may_move_libraries
        self.motion_of = {step: number for number, motion in enumerate(motions) for step in motion.steps}
        fixed = [step.sized for step in self.whole.steps if step.number not in self.motion_of]
        self._arena_bytes = bound.arena_bytes
        self._fixed_scratch_bytes = max((each.scratch_bytes for each in fixed), default=0)
        self._fixed_counter_bytes = max((each.counter_bytes for each in fixed), default=0)
        self._sizes: Sequence[int] = ()
        self._sized: list[tuple[list[int] | None, Sized]] = [(None, self._leader(each).sized) for each in motions]
        self._addresses: SessionAddresses | None = None
        self._fixed_launches: dict[int, list[Launch]] = {}

    def move(self, sizes: Sequence[int]) -> None:
        for number, motion in enumerate(self.motions):
            dims = [sizes[row] for row in motion.dims]
            if dims != self._sized[number][0]:  # The stores of new rows change only their offsets.
                kernel = self._leader(motion).kernel
                sized = kernel.at(dims) if self._may_move_libraries else SizedKernel(kernel.manifest, dims)
                self._sized[number] = dims, sized
        self._sizes, self.dims = sizes, tuple(sizes[: len(self.dims)])
        scratch_bytes = max([self._fixed_scratch_bytes, *(each.scratch_bytes for _, each in self._sized)])
        self.workspace_bytes = self._arena_bytes + scratch_bytes
        self.counter_bytes = max([self._fixed_counter_bytes, *(each.counter_bytes for _, each in self._sized)])

    def moved_launches(self, number: int, addresses: SessionAddresses) -> list[Launch]:
        """Return the launches of a step of a motion, at the sizes of the last `move`."""
        step, motion = self.whole.steps[number], self.motion_of[number]
        buffers = list(step.buffers)
        for slot, row in self.motions[motion].offsets:
            buffers[slot] = Place(buffers[slot].base, self._sizes[row])
        return SizedStep(number, buffers, step.scratch_offset, step.kernel, self._sized[motion][1]).launches(*addresses)

    def launches(self, addresses: SessionAddresses) -> Iterator[tuple[SizedStep, list[Launch]]]:
        """Yield each step in order, with its launches."""
        if addresses is not self._addresses:
            fixed = (step for step in self.whole.steps if step.number not in self.motion_of)
            self._fixed_launches = {step.number: step.launches(*addresses) for step in fixed}
            self._addresses = addresses
        for step in self.whole.steps:
            is_moving = step.number in self.motion_of
            yield step, self.moved_launches(step.number, addresses) if is_moving else self._fixed_launches[step.number]

    def _leader(self, motion: Motion) -> SizedStep:
        return self.whole.steps[motion.steps[0]]
