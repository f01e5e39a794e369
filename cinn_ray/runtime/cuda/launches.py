"""Launching a program's steps on a stream, with no allocation, no capture and no wait."""

from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import NamedTuple

from cinn_ray.formats.gpu_manifest import MAX_ACCESS_BYTES
from cinn_ray.runtime.binding import Place
from cinn_ray.runtime.gpu.programs import Segment, SizedStep, Workspace

MAX_SEGMENTS = 2048


class _PreparedLaunch(NamedTuple):
    """One stage in the form that the driver takes."""

    enqueue: Callable[[int], None]  # It takes a stream.
    words: MutableSequence[int]  # `enqueue` reads its parameters from these.
    moving: list[tuple[int, Place]]  # Each pair is a word, and the place in a call's array whose address it holds.


class LaunchCache:
    """Keeps each segment's prepared launches, so that a call only patches addresses. One thread uses it at a time."""

    def __init__(self) -> None:
        self._prepared: dict[object, list[_PreparedLaunch]] = {}

    def launch(self, segment: Segment, addresses: Sequence[int], workspace: Workspace, stream: int) -> None:
        """Enqueue a segment on the addresses of the call's inputs and then outputs."""
        # A variant is chosen by its buffers' alignment, so other arrays that are aligned alike can take their place.
        key = segment, workspace, *[address % MAX_ACCESS_BYTES for address in addresses]
        launches = self._prepared.get(key)
        if launches is None:
            if len(self._prepared) >= MAX_SEGMENTS:
                self._prepared.clear()
            launches = [each for step in segment.steps for each in _prepare(step, addresses, workspace)]
            self._prepared[key] = launches
        for enqueue, words, moving in launches:
            for word, (position, offset) in moving:
                words[word] = addresses[position] + offset
            enqueue(stream)

    def clear(self) -> None:
        self._prepared.clear()


def _prepare(step: SizedStep, addresses: Sequence[int], workspace: Workspace) -> Iterator[_PreparedLaunch]:
    for launch in step.launches(addresses, workspace):
        bound = step.kernel.module.bind(launch)
        moving = [(word, step.buffers[slot]) for word, slot in launch.buffers if step.buffers[slot].base >= 0]
        yield _PreparedLaunch(bound, bound.words, moving)
