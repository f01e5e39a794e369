"""A session's program as one CUDA graph, whose moving nodes are updated for each length."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from cinn_ray.backends.cuda.driver import Context
from cinn_ray.backends.cuda.nodes import NodeArguments, last_captured_node
from cinn_ray.backends.gpu.launches import Launch
from cinn_ray.errors import DeviceError
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.binding import BoundPlan
from cinn_ray.runtime.gpu.moving import MovingProgram, SessionAddresses
from cinn_ray.runtime.gpu.programs import GpuKernel
from cinn_ray.runtime.sessions.programs import Motion


class GraphProgram(MovingProgram):
    """Launches its kernels one by one the first time, which loads a library's, and later replays them as a graph."""

    def __init__(
        self,
        bound: BoundPlan,
        motions: Sequence[Motion],
        load: Callable[[StoredKernel], GpuKernel],
        context: Context,
        is_replayed: bool,
    ) -> None:
        # The nodes that a library adds to a graph are its own, and cannot be updated.
        super().__init__(bound, motions, load, may_move_libraries=not is_replayed)
        self._context, self._is_replayed, self._has_run = context, is_replayed, False
        self._graphs: dict[tuple[int, ...], _MovingGraph] = {}  # The key has each motion's number of stages.
        self._captured_at: SessionAddresses | None = None
        self._current: _MovingGraph | None = None  # This one is right for the last `move`.

    def move(self, sizes: Sequence[int]) -> None:
        self._current = None
        super().move(sizes)

    def update(self, addresses: SessionAddresses) -> None:
        """Bring a graph to the sizes of the last `move`, if there is one with the right stages."""
        if addresses is not self._captured_at:
            self._current, self._graphs = None, {}
            self._captured_at = addresses
        if self._graphs and not self._current:
            leading = self._leading_launches(addresses)
            if graph := self._graphs.get(tuple(map(len, leading))):
                graph.update(self, leading, addresses)
                self._current = graph

    def enqueue(self, addresses: SessionAddresses, stream: int) -> None:
        self.update(addresses)
        if not self._current and self._has_run and self._is_replayed:
            # Another thread spoils a capture by waiting for the whole device. A true fault shows in the plain launch.
            with suppress(DeviceError):
                graph = _MovingGraph(self._context, self, addresses)
                self._current = self._graphs[tuple(map(len, self._leading_launches(addresses)))] = graph
        if self._current:
            self._current.graph.launch(stream)
            return
        for step, launches in self.launches(addresses):
            for launch in launches:
                step.kernel.module.bind(launch)(stream)
        self._has_run = True

    def _leading_launches(self, addresses: SessionAddresses) -> list[list[Launch]]:
        """Return the launches of each motion's first step.

        The others take the same variant, since their buffers lie at the same offsets from aligned addresses.
        """
        return [self.moved_launches(motion.steps[0], addresses) for motion in self.motions]


@dataclass
class _Stage:
    """The nodes of one stage of a motion, with one node for each of its steps."""

    nodes: list[object] = field(default_factory=list)
    leading: Launch | None = None  # The first node runs this.
    arguments: dict[str, NodeArguments] = field(default_factory=dict)  # Each variant has its own function.


class _MovingGraph:
    """A program that is captured as a CUDA graph, with the nodes that must be updated for each length."""

    def __init__(self, context: Context, program: MovingProgram, addresses: SessionAddresses) -> None:
        self._stages = defaultdict[tuple[int, int], _Stage](_Stage)  # The key is a motion and a position in its steps.
        stream = context.capture_stream

        def record() -> None:
            for step, launches in program.launches(addresses):
                for position, launch in enumerate(launches):
                    step.kernel.module.bind(launch)(stream)
                    if step.number in program.motion_of:
                        stage = self._stages[program.motion_of[step.number], position]
                        stage.nodes.append(last_captured_node(stream))
                        stage.leading = stage.leading or launch

        self.graph = context.capture(stream, record, keeps_nodes=True)

    def update(self, program: MovingProgram, leading: Sequence[Sequence[Launch]], addresses: SessionAddresses) -> None:
        for (motion, position), stage in self._stages.items():
            launch = leading[motion][position]
            if launch == stage.leading:
                continue
            if launch.name not in stage.arguments:
                steps = program.motions[motion].steps
                function = program.whole.steps[steps[0]].kernel.module.functions[launch.name]
                launches = [program.moved_launches(step, addresses)[position] for step in steps]
                stage.arguments[launch.name] = NodeArguments(function, launches)
            stage.leading = None  # An interrupt may leave only some of the nodes changed.
            stage.arguments[launch.name].update(self.graph, stage.nodes, launch)
            stage.leading = launch
