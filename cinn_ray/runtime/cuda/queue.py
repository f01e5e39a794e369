"""A model's working memory and graphs for one stream. The stream's order is what makes reusing them safe."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from cinn_ray.backends.cuda.driver import Allocation, Context, Graph, call
from cinn_ray.errors import DeviceError
from cinn_ray.runtime.cuda.launches import MAX_SEGMENTS, LaunchCache
from cinn_ray.runtime.cuda.statuses import Statuses
from cinn_ray.runtime.gpu.programs import GpuProgram, Segment, Workspace
from cinn_ray.runtime.memory import SPARE_BYTES, BlockPool, is_oversized, with_headroom

_MAX_IDLE_BLOCKS = 256
_MAX_IDLE_BYTES = 2 << 30
# A segment gets this many graphs. Capturing costs several calls, so a caller whose arrays keep moving gets no more.
_MAX_GRAPHS = 4


@dataclass
class _History:
    """The addresses of the caller's arrays at which a segment has lately run, and its graph for some of them."""

    seen: deque[tuple[int, ...]] = field(default_factory=lambda: deque(maxlen=16))
    graphs: dict[tuple[int, ...], Graph] = field(default_factory=dict)


class Queue:
    """Runs programs on one stream, providing their workspace and replaying them as graphs where they repeat.

    Hold `lock` from `enqueue` until the last use of its results on the host.
    """

    def __init__(self, context: Context, stream: int, step_count: int) -> None:
        self.lock = threading.Lock()
        self.pool = BlockPool(partial(Allocation, context), _MAX_IDLE_BLOCKS, _MAX_IDLE_BYTES)
        self._context, self._stream = context, stream
        self._arena = self._counters = Allocation(context, 0)
        self._peak = 0  # No call since the last trim has needed more of the arena than this.
        self._histories: OrderedDict[Segment, _History] = OrderedDict()
        self._launches = LaunchCache()
        self._statuses = Statuses(context, step_count)
        self._workspace = Workspace(arena=0, counters=0, statuses=self._statuses.address)

    def enqueue(self, program: GpuProgram, addresses: Sequence[int]) -> None:
        """Enqueue a program as one graph if it has run at these addresses before, and else segment by segment."""
        self._reserve(program)
        if program.whole.launch_count < 2:
            self._launches.launch(program.whole, addresses, self._workspace, self._stream)
        elif not self._replay(program.whole, addresses):
            for segment in program.segments:
                if len(program.segments) == 1 or not self._replay(segment, addresses):
                    self._launches.launch(segment, addresses, self._workspace, self._stream)

    def wait(self) -> int | None:
        """Finish what is enqueued, and return the number of the first step that met a bad index, if any."""
        call("cuStreamSynchronize", self._stream)
        return self._statuses.take_failure()

    def trim(self) -> None:
        """Give back what has not been needed since the last time. An arena in use is left for the next."""
        self.pool.trim()
        if self.lock.acquire(blocking=False):
            try:
                if self._arena.capacity > SPARE_BYTES and is_oversized(self._arena.capacity, self._peak):
                    self._drop_arena()
                self._peak = 0
            finally:
                self.lock.release()

    def _drop_arena(self) -> None:
        self.forget_launches()
        self._arena, self._peak = Allocation(self._context, 0), 0
        self._workspace = self._workspace._replace(arena=0)

    def _reserve(self, program: GpuProgram) -> None:
        """Grow the arena and the counters to what the program needs."""
        if program.workspace_bytes > self._peak:
            if program.workspace_bytes > self._arena.capacity:
                self._drop_arena()
                self._arena = Allocation(self._context, with_headroom(program.workspace_bytes))
                self._workspace = self._workspace._replace(arena=self._arena.address)
            self._peak = program.workspace_bytes
        if program.counter_bytes > self._counters.capacity:
            self.forget_launches()
            counters = Allocation(self._context, with_headroom(program.counter_bytes))
            call("cuMemsetD8Async", counters.address, 0, counters.capacity, self._stream)
            self._counters, self._workspace = counters, self._workspace._replace(counters=counters.address)

    def _replay(self, segment: Segment, addresses: Sequence[int]) -> bool:
        """Launch the segment as a graph if it has run at these addresses before, and return whether it was."""
        if segment.launch_count < 2:
            return False
        history = self._histories.get(segment) or self._histories.setdefault(segment, _History())
        self._histories.move_to_end(segment)
        if len(self._histories) > MAX_SEGMENTS:
            self._histories.popitem(last=False)
        key = tuple(addresses[position] for position in segment.arrays)
        if key not in history.graphs and key in history.seen and len(history.graphs) < _MAX_GRAPHS:
            stream = self._context.capture_stream
            # Another thread spoils a capture by waiting for the whole device. A true fault shows in the plain launch.
            with suppress(DeviceError):
                history.graphs[key] = self._context.capture(
                    stream, partial(self._launches.launch, segment, addresses, self._workspace, stream)
                )
        if key not in history.graphs:
            history.seen.append(key)
            return False
        history.graphs[key].launch(self._stream)
        return True

    def forget_launches(self) -> None:
        """Drop the graphs and launches, which hold the addresses of the workspace and of the kernels."""
        self._histories.clear()
        self._launches.clear()
