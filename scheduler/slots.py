"""Worker slots. A node has a builder's slot for each CPU, a runner's for its cores, and a runner's for each GPU."""

import pickle
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cache, partial
from typing import Any

import ray
from ray._private.worker import global_worker
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cinn_ray.backends.gpu.family import RAY_GPU
from cinn_ray.scheduler.calls import Call
from cinn_ray.scheduler.nodes import NodeSpec
from cinn_ray.scheduler.worker import Chunk, KeptArguments, SentCall, Worker
from cinn_ray.tuning.gpu_runner import GpuRunner
from cinn_ray.tuning.runner import MAX_KEPT_GROUPS
from cinn_ray.tuning.task import DeviceSpec, can_serve


class AssignedGpuRunner(GpuRunner):
    """A runner on the GPU that Ray assigned to its actor, also where RAY_EXPERIMENTAL_NOSET_* leaves all visible."""

    def __init__(self, families: Sequence[str]) -> None:
        # This counts the GPUs that the node can see, as ordinals do. `ray.get_gpu_ids` may give names or other numbers.
        ((ordinal, _),) = global_worker.core_worker.resource_ids()[RAY_GPU]  # type: ignore[attr-defined]
        super().__init__(families, ordinal)


@dataclass(frozen=True)
class ActorSpec:
    """The class and the arguments of a slot's worker, and the resources that its actor asks Ray for."""

    worker: type
    arguments: tuple[object, ...] = ()
    cpus: int = 0
    resource: str = ""  # The actor takes one unit of this Ray resource.
    ordinal: int = 0  # It uses this one of the node's devices, unless Ray chooses.


class State(IntEnum):
    EMPTY = auto()
    STARTING = auto()
    DELAYED = auto()  # It has been starting for so long that another job must have its CPU or GPU.
    IDLE = auto()
    DRAINING = auto()  # It is to time on its node's cores, and waits for the builders there to finish.
    BLOCKED = auto()  # It waits for its machine's lock, which another job holds.
    BUSY = auto()
    BROKEN = auto()  # Its actors cannot start or cannot compile, and `last_error` says why.


class Builders(Enum):
    """The two kinds of builders' slots. A runner's kind is what it can run."""

    FREE = auto()
    PAUSED = auto()


class Node:
    """A node's slots. Its builders are paused while a runner times on its cores, or is about to."""

    def __init__(self, spec: NodeSpec) -> None:
        self.spec, self.is_paused = spec, False
        self.slots: list[WorkerSlot] = []
        self.runners: list[WorkerSlot] = []
        self.building: set[WorkerSlot] = set()  # These builders use a CPU, or are about to.

    def update_pause(self) -> None:
        is_paused = any(runner.state is State.DRAINING or runner.is_timing for runner in self.runners)
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            for slot in self.slots:
                if slot.is_builder:
                    slot.refile()


class SlotIndex:
    """All slots by kind and state, so that no event has to look through them."""

    def __init__(self) -> None:
        self._slots: dict[tuple[object, State], dict[WorkerSlot, None]] = defaultdict(dict)
        self._places: dict[WorkerSlot, dict[WorkerSlot, None]] = {}
        self._kinds: dict[object, None] = {}
        self._kinds_serving: dict[DeviceSpec | None, list[object]] = {}
        self.changed_nodes: set[Node] = set()

    def file(self, slot: "WorkerSlot", kind: object) -> None:
        self.remove(slot)
        self._places[slot] = place = self._slots[kind, slot.state]
        place[slot] = None
        if kind not in self._kinds:
            self._kinds[kind], self._kinds_serving = None, {}

    def remove(self, slot: "WorkerSlot") -> None:
        self._places.pop(slot, {}).pop(slot, None)

    def find(self, device: DeviceSpec | None, *states: State) -> list[dict["WorkerSlot", None]]:
        """Return the live sets of the slots in these states that serve a device. None means unpaused builders."""
        if (kinds := self._kinds_serving.get(device)) is None:
            kinds = [kind for kind in self._kinds if can_serve(kind, device)] if device else [Builders.FREE]
            self._kinds_serving[device] = kinds
        return [self._slots[kind, state] for kind in kinds for state in states]

    def count(self, device: DeviceSpec | None, *states: State) -> int:
        return sum(map(len, self.find(device, *states)))

    def count_builders(self, *states: State) -> int:
        return sum(len(self._slots[kind, state]) for kind in Builders for state in states)


class WorkerSlot:
    """Room on a node for one actor, which may be killed and started again.

    `on_reply` gets the slot, the actor and the future of each reply, in one of Ray's threads.
    """

    def __init__(
        self,
        node: Node,
        spec: ActorSpec,
        index: SlotIndex,
        on_reply: Callable[["WorkerSlot", object, Future[Any]], None],
    ) -> None:
        self.node, self.spec, self._index, self._on_reply = node, spec, index, on_reply
        self.is_builder = bool(spec.cpus)
        self.actor: Any = None
        self.capabilities: object = None  # Its last actor said that it can run this.
        self.calls: list[Call] = []
        self.groups: OrderedDict[object, None] = OrderedDict()  # Its runner has their cases. The newest is last.
        self.failed_starts, self.last_error = 0, ""
        self.started_at = 0.0
        self._kept = KeptArguments()
        self.enter(State.EMPTY)

    @property
    def seconds_in_state(self) -> float:
        return time.monotonic() - self._entered_at

    @property
    def is_starting(self) -> bool:
        return self.state in (State.STARTING, State.DELAYED)

    @property
    def is_timing(self) -> bool:
        return bool(self.calls) and self.calls[0].batch.is_exclusive

    def enter(self, state: State) -> None:
        self.state, self._entered_at = state, time.monotonic()
        if self.is_builder and state in (State.STARTING, State.BLOCKED, State.BUSY):
            self.node.building.add(self)
        else:
            self.node.building.discard(self)
        if self.node.is_paused or not self.is_builder:
            self._index.changed_nodes.add(self.node)
        self.refile()

    def refile(self) -> None:
        builders = Builders.PAUSED if self.node.is_paused else Builders.FREE
        self._index.file(self, builders if self.is_builder else self.capabilities)

    def serves(self, device: DeviceSpec | None) -> bool:
        """Return whether the slot can take calls for this device. None stands for a builder."""
        return self.is_builder if device is None else can_serve(self.capabilities, device)

    def start(self) -> None:
        spec, here = self.spec, NodeAffinitySchedulingStrategy(self.node.spec.id, soft=False)
        devices = device_options({spec.resource: 1} if spec.resource else {})
        actor = _actor_class().options(
            num_cpus=spec.cpus,
            memory=1,  # An autoscaler takes a node for idle while an actor that holds nothing is starting there.
            scheduling_strategy=here,
            enable_task_events=False,  # Or Ray would report each chunk to the cluster's head.
            **devices,
        )
        self.actor = actor.remote(pickle.dumps((spec.worker, spec.arguments)), spec.resource, spec.ordinal)
        self.started_at = time.monotonic()
        self._ask(State.STARTING, self.actor.__ray_ready__ if self.is_builder else self.actor.capabilities)

    def perform(self, calls: list[Call], seconds: float) -> None:
        """Send a chunk of calls, of which the actor begins none after so many seconds, or after its deadline."""
        self.calls, refer = calls, self._kept.refer
        sent: list[SentCall]
        if self.is_builder:  # Each source goes to a builder once, and pickle itself shares a chunk's records.
            sent = [(None, call.batch.method, list(call.arguments)) for call in calls]
        else:
            sent = [(call.batch.device, call.batch.method, list(map(refer, call.arguments))) for call in calls]
            for call in calls:
                self.groups[call.batch.group] = None
                self.groups.move_to_end(call.batch.group)
            while len(self.groups) > MAX_KEPT_GROUPS:
                self.groups.popitem(last=False)
        seconds = min(seconds, min(call.batch.deadline for call in calls) - time.monotonic())
        chunk = Chunk(sent, self.is_timing, seconds, *self._kept.take_changes())
        self._ask(State.BUSY, self.actor.perform, pickle.dumps(chunk))

    def await_lock(self) -> None:
        self._ask(State.BLOCKED, self.actor.await_lock, self.is_timing)

    def release_lock(self) -> None:
        self.actor.release_lock.remote()
        self.enter(State.IDLE)

    def take_calls(self) -> list[Call]:
        calls, self.calls = self.calls, []
        return calls

    def kill_actor(self) -> None:
        """Kill the actor, which is the only way to stop native code, or to get a GPU back after a fault."""
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor, self._kept = None, KeptArguments()
        self.groups.clear()
        self.enter(State.EMPTY)

    def _ask(self, state: State, method: Any, *arguments: object) -> None:
        self.enter(state)
        method.remote(*arguments).future().add_done_callback(partial(self._on_reply, self, self.actor))


def device_options(counts: Mapping[str, float]) -> dict[str, Any]:
    """Return Ray's options for these counts of resources. It takes GPUs apart from all others."""
    return {"num_gpus": counts.get(RAY_GPU, 0), "resources": {name: counts[name] for name in counts.keys() - {RAY_GPU}}}


@cache
def _actor_class() -> Any:
    return ray.remote(Worker)
