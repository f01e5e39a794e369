"""Calls to builders and runners, on actors that come and go with the cluster's nodes and with the work.

One thread owns all slots and queues. Others, and Ray's callbacks, only post events to it.
"""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import ray
from ray.exceptions import RayTaskError

from cinn_ray.backends.gpu.family import RAY_GPU
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.errors import BuildError, CinnRayError, DeviceError
from cinn_ray.scheduler.client import Setup
from cinn_ray.scheduler.placement import Resources
from cinn_ray.scheduler.slots import ActorSpec, AssignedGpuRunner, Call, State, WorkerSlot
from cinn_ray.tuning.builder import Rejected, UnfitWorkerError
from cinn_ray.tuning.gpu_runner import GpuRunner
from cinn_ray.tuning.runner import CpuRunner
from cinn_ray.tuning.task import CpuCapabilities, DeviceSpec

T = TypeVar("T")

_TICK_SECONDS = 0.5
_START_SECONDS = 120  # After this, a slot that is still starting is given up, and another one is tried.
_IDLE_SECONDS = 30  # An idle actor would keep the autoscaler from taking its node away.
_LIFE_SECONDS = 300  # Actors leave after this, so that other jobs on the cluster get their turn.
_NO_NODE_SECONDS = 30  # Calls fail after this if no node could serve them.
_NO_WORKER_SECONDS = 900  # They fail after this if such a node exists, but is busy with other jobs.
_MAX_CRASHES = 2  # The first may be no fault of the candidate, as when the kernel ends a process for its memory.
_MAX_LOST_NODES = 5
_MAX_FAILED_STARTS = 3
_EAGER_BUILDERS = 4  # So many start before there is any call for them.


class ActorPool:
    """The `Workers` of a job on Ray. The threads of several searches may share it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._slots: list[WorkerSlot] = []
        # Calls queue by their device, which is None for builders, and by whether they are exclusive.
        self._queues: dict[tuple[DeviceSpec | None, bool], deque[Call]] = defaultdict(deque)
        self._unserved_since: dict[DeviceSpec | None, float] = {}
        self.has_backlog = False  # It is true while builds wait although every slot is taken.
        self._sync_with_nodes()
        for slot in [slot for slot in self._slots if slot.is_builder][: min(_EAGER_BUILDERS, self.builder_count)]:
            slot.start()

    @property
    def builder_count(self) -> int:
        return min(sum(1 for slot in self._slots if slot.is_builder), self._setup.workers or 1 << 30)

    @property
    def capacity(self) -> int:
        """The number of searches that keeps all workers busy, though each often waits for the slowest of a batch."""
        return 2 * max(self.builder_count, 1) + sum(1 for slot in self._slots if slot.spec.resource)

    @property
    def waiting_calls(self) -> int:
        return sum(map(len, list(self._queues.values())))

    def resources(self) -> Resources:
        """Return the hardware that the runners have reported so far."""
        runners = [slot for slot in self._slots if not slot.is_builder]
        unknown = [slot for slot in runners if slot.capabilities is None and slot.state is State.STARTING]
        cores = list(
            dict.fromkeys(slot.capabilities for slot in runners if isinstance(slot.capabilities, CpuCapabilities))
        )
        return Resources(
            cores=cores if self._setup.launchers else None,
            gpus=list(dict.fromkeys(slot.capabilities for slot in runners if isinstance(slot.capabilities, Gpu))),
            last_error=next((slot.last_error for slot in runners if slot.last_error), ""),
            is_starting=bool(unknown),
            may_find_more=any(slot.is_starting_up for slot in unknown),
        )

    def build(
        self, method: Callable[..., T], calls: Sequence[tuple[object, ...]], deadline: float = math.inf
    ) -> list[T | Rejected | None]:
        return list(self._submit([Call(method, arguments, None, False, deadline) for arguments in calls]))

    def run(
        self,
        device: DeviceSpec,
        method: Callable[..., T],
        calls: Sequence[tuple[object, ...]],
        exclusive: bool,
        deadline: float = math.inf,
    ) -> list[T | Rejected | None]:
        # Ray pins nothing to cores, so builders must pause beside a CPU runner. A GPU keeps its own time.
        exclusive = exclusive and device.uses_cores
        return list(self._submit([Call(method, arguments, device, exclusive, deadline) for arguments in calls]))

    def time_each(
        self, device: DeviceSpec, method: Callable[..., T], calls: Sequence[tuple[object, ...]], deadline: float
    ) -> Iterator[T | Rejected | None]:
        return self._submit([Call(method, arguments, device, device.uses_cores, deadline) for arguments in calls])

    def serve(self) -> None:
        """Run the pool's event loop, which never returns."""
        last_tick = 0.0
        while True:
            with suppress(Empty):
                self._events.get(timeout=_TICK_SECONDS)()
                while True:
                    self._events.get_nowait()()
            if time.monotonic() - last_tick >= _TICK_SECONDS:
                last_tick = time.monotonic()
                self._sync_with_nodes()
                self._check_timeouts()
                self._fail_unservable_calls()
            self._assign_builders(self._assign_runners())

    def _submit(self, calls: Sequence[Call]) -> Iterator[Any]:
        """Queue a batch of calls from a search's thread. Iterating waits for each of their results in turn."""
        if calls:
            self._events.put(lambda: self._queue_of(calls[0]).extend(calls))
        return (call.result.result() for call in calls)

    def _queue_of(self, call: Call) -> deque[Call]:
        return self._queues[call.device, call.is_exclusive]

    def _sync_with_nodes(self) -> None:
        """Drop the slots of nodes that have died, and add slots for new nodes."""
        setup = self._setup
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        for slot in self._slots:
            if slot.node not in nodes:
                self._requeue_call(slot)
        slots = [slot for slot in self._slots if slot.node in nodes]
        for node in nodes.keys() - {slot.node for slot in slots}:
            cpus = int(nodes[node].get("CPU", 0))
            specs = [ActorSpec(setup.builder, cpus=1)] * cpus
            for resource, families in setup.requested.families.items():
                ordinals = range(int(nodes[node].get(resource, 0)))
                if resource == RAY_GPU:
                    specs += [ActorSpec(AssignedGpuRunner, (families,), resource=resource)] * len(ordinals)
                else:  # Ray only counts other devices, and does not say which one an actor has.
                    specs += (ActorSpec(GpuRunner, (families, ordinal), resource=resource) for ordinal in ordinals)
            # A CPU runner asks for no CPU, because it borrows the builders' while they pause.
            if cpus and setup.launchers:
                specs.append(ActorSpec(CpuRunner, (setup.launchers,)))
            slots += (
                WorkerSlot(node, spec, lambda *reply: self._events.put(partial(self._on_reply, *reply)))
                for spec in specs
            )
        for slot in slots:
            if not slot.is_builder and slot.capabilities is None and slot.state is State.EMPTY:
                slot.start()  # Only its actor can say what it can run.
        self._slots = slots

    def _assign_runners(self) -> set[str]:
        """Give waiting calls to idle runners, and return the nodes whose builders must pause."""
        building = Counter(slot.node for slot in self._slots if slot.is_builder and slot.uses_cpu)
        runners = sorted((slot for slot in self._slots if not slot.is_builder), key=lambda slot: building[slot.node])
        paused = {slot.node for slot in runners if slot.call and slot.call.is_exclusive}
        exclusive_first = sorted(self._queues, key=lambda key: key[1], reverse=True)
        for device, is_exclusive in exclusive_first:
            queue = self._queues[device, is_exclusive]
            capable = [slot for slot in runners if slot.serves(device)] if queue else []
            promised = 0  # So many calls wait for a node whose builders are finishing.
            for slot in capable:
                is_free = slot.state is State.IDLE and not (device and device.uses_cores and slot.node in paused)
                if is_free and self._drop_expired(queue) > promised:
                    if is_exclusive:
                        paused.add(slot.node)
                    if is_exclusive and building[slot.node]:
                        promised += 1
                    else:
                        slot.perform(queue.popleft())
            self._start_actors(capable, len(queue) - promised)
        return paused

    def _assign_builders(self, paused: set[str]) -> None:
        """Give waiting calls to idle builders on the nodes that are not paused."""
        queue = self._queues[None, False]
        builders = [slot for slot in self._slots if slot.is_builder]
        unpaused = [slot for slot in builders if slot.node not in paused]
        for slot in unpaused:
            if slot.state is State.IDLE and self._drop_expired(queue):
                slot.perform(queue.popleft())
        room = self.builder_count - sum(1 for slot in builders if slot.actor is not None)
        self._start_actors(unpaused, len(queue), room)
        self.has_backlog = bool(queue) and not room

    def _start_actors(self, slots: Sequence[WorkerSlot], waiting: int, room: int = 1 << 30) -> None:
        """Start actors for the calls that those already starting will not take."""
        if waiting > 0 and room > 0:
            starting = sum(1 for slot in slots if slot.is_starting_up)
            empty = sorted((slot for slot in slots if slot.state is State.EMPTY), key=lambda slot: slot.started_at)
            for slot in empty[: max(min(waiting - starting, room), 0)]:
                slot.start()

    def _drop_expired(self, queue: deque[Call]) -> int:
        """Answer with None the calls at the front whose deadline has passed, and return how many are left."""
        while queue and queue[0].deadline < time.monotonic():
            queue.popleft().result.set_result(None)
        return len(queue)

    def _on_reply(self, slot: WorkerSlot, actor: object, reply: Future[Any]) -> None:
        """Handle an actor's result, error or death, unless its slot has since dropped that actor."""
        if actor is not slot.actor:
            return
        error = reply.exception()
        if slot.state is State.STARTING:
            self._started(slot, error, None if error else reply.result())
            return
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, DeviceError):
            self._reject(slot, Rejected("crash", str(cause)))
        elif isinstance(cause, UnfitWorkerError):
            self._requeue_call(slot, is_counted=False)  # Each time there is one slot fewer, so this ends.
            slot.last_error = str(cause)
            slot.enter(State.BROKEN)
        elif error and not cause:
            slot.kill_actor()
            slot.start()  # Only if this works was it not the node that died. The call waits for the verdict.
        else:
            call, slot.call = slot.call, None
            assert call
            slot.enter(State.IDLE)
            if error:
                call.result.set_exception(cause if isinstance(cause, CinnRayError) else error)
            else:
                call.result.set_result(reply.result())
            if time.monotonic() - slot.started_at > _LIFE_SECONDS:
                slot.kill_actor()

    def _started(self, slot: WorkerSlot, error: BaseException | None, capabilities: object) -> None:
        """Handle the end of an actor's start. A call still in the slot killed the last actor, and is retried once."""
        if error:
            self._requeue_call(slot)
            slot.failed_starts += 1
            if slot.failed_starts >= _MAX_FAILED_STARTS:
                slot.last_error = (
                    f"A worker could not start. Does each node have cinn-ray and the extras it needs?\n{error}\n"
                )
                slot.enter(State.BROKEN)
            return
        call, slot.call, slot.capabilities, slot.failed_starts = slot.call, None, capabilities, 0
        slot.enter(State.IDLE)
        if call:
            call.crashes += 1
            if call.crashes < _MAX_CRASHES:
                self._queue_of(call).appendleft(call)
            else:
                call.result.set_result(Rejected("crash", "Its worker's process died."))

    def _reject(self, slot: WorkerSlot, rejection: Rejected) -> None:
        """Kill the slot's actor, and blame its call."""
        call, slot.call = slot.call, None
        assert call
        slot.kill_actor()
        call.result.set_result(rejection)

    def _requeue_call(self, slot: WorkerSlot, is_counted: bool = True) -> None:
        """Kill the slot's actor, and queue its call again, if it has one. The call is not to blame."""
        call, slot.call = slot.call, None
        slot.kill_actor()
        if call:
            if is_counted:
                call.lost_nodes += 1
            if call.lost_nodes < _MAX_LOST_NODES:
                self._queue_of(call).appendleft(call)
            else:
                call.result.set_exception(
                    BuildError(f"{call.lost_nodes} nodes in a row were lost while they worked on it.")
                )

    def _check_timeouts(self) -> None:
        """Kill the actors that hang, fail to start or lie idle, and give broken slots another chance."""
        limit = self._setup.call_seconds
        for slot in self._slots:
            if slot.state is State.BUSY and slot.seconds_in_state > limit:
                self._reject(slot, Rejected("timeout", f"Its worker gave no answer in {limit:g} s."))
            elif slot.state is State.STARTING and slot.seconds_in_state > _START_SECONDS:
                self._requeue_call(slot)
            elif slot.state is State.BROKEN and slot.seconds_in_state > _LIFE_SECONDS:
                slot.kill_actor()  # Its node may have been mended.
            elif slot.state is State.IDLE and slot.seconds_in_state > _IDLE_SECONDS and not self._is_wanted(slot):
                slot.kill_actor()

    def _is_wanted(self, slot: WorkerSlot) -> bool:
        return any(queue and slot.serves(device) for (device, _), queue in self._queues.items())

    def _fail_unservable_calls(self) -> None:
        """Fail the calls that no worker has served for too long. Later calls for that device then fail at once."""
        now = time.monotonic()
        for (device, _), queue in self._queues.items():
            capable = [slot for slot in self._slots if slot.serves(device)]
            if any(slot.state in (State.IDLE, State.BUSY) for slot in capable):
                self._unserved_since.pop(device, None)
            elif queue:
                is_hopeless = bool(capable) and all(slot.state is State.BROKEN for slot in capable)
                timeout = max(self._setup.requested.wait, _NO_WORKER_SECONDS if capable else _NO_NODE_SECONDS)
                if is_hopeless or now - self._unserved_since.setdefault(device, now) > timeout:
                    lack = f"For {timeout:g} s the Ray cluster had no free {device or 'CPU to build on'}."
                    while queue:
                        queue.popleft().result.set_exception(BuildError(capable[0].last_error if is_hopeless else lack))
