"""Calls to builders and runners, on actors that come and go with the cluster's nodes and with the work.

One thread owns all slots and queues. Others, and Ray's callbacks, only post events to it.
"""

import math
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

import ray

from cinn_ray.backends.gpu.family import RAY_GPU
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.errors import BuildError, DeviceError
from cinn_ray.formats.records import Binary
from cinn_ray.scheduler.calls import Batch, Call, CallQueue
from cinn_ray.scheduler.messages import Setup, Share, Status
from cinn_ray.scheduler.nodes import NodeSpec
from cinn_ray.scheduler.placement import Resources
from cinn_ray.scheduler.slots import ActorSpec, AssignedGpuRunner, Node, SlotIndex, State, WorkerSlot
from cinn_ray.scheduler.worker import Failure
from cinn_ray.tuning.builder import Rejected, UnfitWorkerError
from cinn_ray.tuning.gpu_runner import GpuRunner
from cinn_ray.tuning.task import CpuCapabilities, DeviceSpec

T = TypeVar("T")

MAX_SEARCHES = 512  # Each is a thread. Their batches are enough for several times as many workers.
_TICK_SECONDS = 0.5
_USUAL_START_SECONDS = 15
_START_SECONDS = 120  # After this, a slot that is still starting is given up, and another one is tried.
_IDLE_SECONDS = 30  # An idle actor would keep the autoscaler from taking its node away.
_LIFE_SECONDS = 300  # Actors leave after this, so that other jobs on the cluster get their turn.
_NO_NODE_SECONDS = 30  # Calls fail after this if no node could serve them.
_NO_WORKER_SECONDS = 900  # They fail after this if such a node exists, but is busy with other jobs.
_STARVED_SECONDS = 60  # After so long without a worker, searches move to another process, if that has one.
_MAX_CRASHES = 2  # The first may be no fault of the candidate, as when the kernel ends a process for its memory.
_MAX_LOST_NODES = 5
_MAX_FAILED_STARTS = 3
_EAGER_BUILDERS = 4  # So many start before there is any call for them.
# A chunk lasts so long for each slot beyond the first few, which holds a pool of any size to about 100 chunks a second.
# A small pool thus sends each call alone, and no call waits behind another while a worker is idle.
_CHUNK_SECONDS_PER_SLOT = 0.01
_UNCHUNKED_SLOTS = 4
_MAX_CHUNK_SECONDS = 3.0
_MIN_CHUNK_SHARE = 0.25  # Calls are spread over idle workers, but no thinner than this share of a chunk.
_RUNNERS_COMPARED = 16


class NoWorkerError(BuildError):
    """No node of this search process could serve a call. Another process may have one that can."""


class ActorPool:
    """The `Workers` of one search process. The threads of several searches may share it."""

    def __init__(self, setup: Setup, share: Share | None = None) -> None:
        """Own the nodes of a share, or else all."""
        self._setup, self._share = setup, share
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._index = SlotIndex()
        self._nodes: dict[str, Node] = {}
        self._slots: list[WorkerSlot] = []
        # Calls queue by their device, which is None for builders, and by whether they are exclusive.
        self._queues: dict[tuple[DeviceSpec | None, bool], CallQueue] = defaultdict(CallQueue)
        self._call_seconds: dict[object, float] = {}  # A call of each method has lately taken so long.
        self._unserved_since: dict[DeviceSpec | None, float] = {}
        self._builder_limit = 0
        self.cluster: tuple[NodeSpec, ...] = ()  # These are all live nodes, whoever owns them.
        self.has_backlog = False  # It is true while builds wait although every slot is taken.
        self._sync_with_nodes()
        self._start_actors(None, _EAGER_BUILDERS, self._builder_limit)

    def own(self, share: Share) -> None:
        """Take up these nodes and leave all others, whose calls are made again."""

        def switch() -> None:
            self._share = share
            self._sync_with_nodes()

        self._events.put(switch)

    def status(self) -> Status:
        runners = [slot for slot in self._slots if not slot.is_builder]
        # A search often waits for the slowest of a batch, so each builder needs two.
        capacity = 2 * max(self._builder_limit, 1) + sum(1 for slot in runners if slot.spec.resource)
        queues, long_ago = self._queues.copy(), time.monotonic() - _STARVED_SECONDS
        unserved = {device for device, since in self._unserved_since.copy().items() if since < long_ago}
        return Status(
            min(capacity, MAX_SEARCHES),
            self._builder_limit,
            frozenset(slot.capabilities for slot in runners if slot.capabilities),
            frozenset(device for (device, _), queue in queues.items() if queue and device in unserved),
            sum(map(len, queues.values())),
        )

    def lost_devices(self) -> set[DeviceSpec]:
        """Return the devices that calls wait for and that no node has."""
        wanted = {device for (device, _), queue in self._queues.copy().items() if device and queue}
        return {device for device in wanted if not any(slot.serves(device) for slot in self._slots)}

    def resources(self) -> Resources:
        """Return the hardware that the runners have reported so far."""
        runners = [slot for slot in self._slots if not slot.is_builder]
        unknown = [slot for slot in runners if slot.capabilities is None and slot.is_starting]
        found = dict.fromkeys(slot.capabilities for slot in runners)
        present = {name for node in self.cluster for name in node.measuring_names}
        return Resources(
            cores=[each for each in found if isinstance(each, CpuCapabilities)] if self._setup.launchers else None,
            gpus=[each for each in found if isinstance(each, Gpu)],
            last_error=next((slot.last_error for slot in runners if slot.last_error), ""),
            is_starting=bool(unknown),
            may_find_more=any(slot.state is State.STARTING for slot in unknown),
            absent_names=[name for name in self._setup.requested.measuring_nodes if name not in present],
        )

    def build(
        self, method: Callable[..., T], calls: Sequence[tuple[object, ...]], deadline: float = math.inf
    ) -> list[T | Rejected | None]:
        results = list(self._submit(Batch(method, calls, None, False, deadline), calls))
        for position, result in enumerate(results):
            if isinstance(result, Binary):  # It comes back without its source.
                _, source, _ = calls[position]
                results[position] = replace(result, source=cast(str, source))
        return results

    def run(
        self,
        device: DeviceSpec,
        method: Callable[..., T],
        calls: Sequence[tuple[object, ...]],
        exclusive: bool,
        deadline: float = math.inf,
    ) -> list[T | Rejected | None]:
        # Ray pins nothing to cores, so builders must pause beside a CPU runner. A GPU keeps its own time.
        return list(self._submit(Batch(method, calls, device, exclusive and device.uses_cores, deadline), calls))

    def time_each(
        self, device: DeviceSpec, method: Callable[..., T], calls: Sequence[tuple[object, ...]], deadline: float
    ) -> Iterator[T | Rejected | None]:
        return self._submit(Batch(method, calls, device, device.uses_cores, deadline, is_streamed=True), calls)

    def serve(self) -> None:
        """Run the pool's event loop, which never returns."""
        last_tick = 0.0
        while True:
            with suppress(Empty):
                self._events.get(timeout=_TICK_SECONDS)()
                while True:
                    self._events.get_nowait()()
            if time.monotonic() - last_tick >= _TICK_SECONDS:
                self._sync_with_nodes()
                self._check_timeouts()
                self._fail_unservable_calls()
                last_tick = time.monotonic()
            self._assign_runners()
            self._assign_builders()

    def _submit(self, batch: Batch, arguments: Sequence[tuple[object, ...]]) -> Iterator[Any]:
        """Queue a batch from a search's thread. Iterating waits for each of its results in turn."""
        if calls := [Call(batch, position, each) for position, each in enumerate(arguments)]:
            self._events.put(lambda: self._queues[batch.device, batch.is_exclusive].extend(calls))
        return batch.results()

    def _put_back(self, calls: Sequence[Call]) -> None:
        for call in reversed(calls):
            self._queues[call.batch.device, call.batch.is_exclusive].put_back(call)

    def _sync_with_nodes(self) -> None:
        """Drop the slots of nodes that have died or gone to another process, and add slots for new nodes."""
        setup, share = self._setup, self._share
        specs = (NodeSpec.of(node, setup.requested, bool(setup.launchers)) for node in ray.nodes() if node["Alive"])
        alive = {spec.id: spec for spec in specs}
        owned = alive.keys() & share.nodes if share else alive.keys()
        for name in self._nodes.keys() - owned:
            node = self._nodes.pop(name)
            for slot in node.slots:
                self._requeue(slot, is_counted=name not in alive)
                self._index.remove(slot)
            self._index.changed_nodes.discard(node)
        self._nodes |= {name: self._make_node(alive[name]) for name in owned - self._nodes.keys()}
        self._slots = [slot for node in self._nodes.values() for slot in node.slots]
        for slot in self._slots:
            if not slot.is_builder and slot.capabilities is None and slot.state is State.EMPTY:
                slot.start()  # Only its actor can say what it can run.
        builders = sum(node.spec.builders for node in self._nodes.values())
        self._builder_limit = min(builders, share.builders if share else setup.workers or builders)
        self.cluster = tuple(alive[name] for name in sorted(alive))

    def _make_node(self, spec: NodeSpec) -> Node:
        setup, node = self._setup, Node(spec)
        actors = [ActorSpec(setup.builder, cpus=1)] * spec.builders
        for resource, count in spec.devices:
            families = setup.requested.families[resource]
            if resource == RAY_GPU:
                actors += [ActorSpec(AssignedGpuRunner, (families,), resource=resource)] * count
            else:  # Ray only counts other devices, and does not say which one an actor has.
                actors += (ActorSpec(GpuRunner, (families, each), 0, resource, each) for each in range(count))
        if spec.times_cpus:  # A CPU runner asks for no CPU, because it borrows the builders' while they pause.
            actors.append(ActorSpec(setup.cpu_runner, (setup.launchers,)))
        node.slots = [WorkerSlot(node, actor, self._index, self._post_reply) for actor in actors]
        node.runners = [slot for slot in node.slots if not slot.is_builder]
        return node

    def _post_reply(self, slot: WorkerSlot, actor: object, reply: Future[Any]) -> None:
        self._events.put(partial(self._on_reply, slot, actor, reply))

    def _assign_runners(self) -> None:
        """Give waiting calls to idle runners, timings first, and pause or resume the builders beside them."""
        index = self._index
        queues = [(device, queue, is_timing) for (device, is_timing), queue in self._queues.items() if device and queue]
        queues.sort(key=lambda entry: not entry[2])
        # A node whose builders have stopped goes on timing while it can.
        quiet = [node for node in index.changed_nodes if node.is_paused and not node.building]
        for runner in chain.from_iterable(node.runners for node in quiet):
            if runner.state in (State.DRAINING, State.IDLE):
                runner.enter(State.IDLE)
                for device, queue, is_timing in queues:
                    if is_timing and runner.state is State.IDLE and runner.serves(device):
                        self._feed(runner, queue, index.count(device, State.IDLE, State.DRAINING))
        for device, queue, is_timing in queues:
            promised = index.count(device, State.DRAINING) if is_timing else 0
            while len(queue) > promised and (idle := index.count(device, State.IDLE)):
                some = islice(chain(*index.find(device, State.IDLE)), _RUNNERS_COMPARED)
                if is_timing:
                    runner = min(some, key=lambda slot: (len(slot.node.building), queue.first_group not in slot.groups))
                else:
                    runner = min(some, key=lambda slot: queue.first_group not in slot.groups)
                if is_timing and runner.node.building:
                    runner.enter(State.DRAINING)
                    promised += 1
                else:
                    self._feed(runner, queue, idle + promised)
            self._start_actors(device, len(queue) - promised)
        for node in index.changed_nodes:
            node.update_pause()
        index.changed_nodes.clear()

    def _assign_builders(self) -> None:
        """Give waiting calls to idle builders on the nodes that are not paused."""
        queue, (idle,) = self._queues[None, False], self._index.find(None, State.IDLE)
        while queue and idle:
            self._feed(next(reversed(idle)), queue, len(idle))  # Those that are not needed stay idle, and so leave.
        actors = self._index.count_builders(State.STARTING, State.DELAYED, State.IDLE, State.BLOCKED, State.BUSY)
        self._start_actors(None, len(queue), self._builder_limit - actors)
        self.has_backlog = bool(queue) and actors >= self._builder_limit

    @property
    def _chunk_seconds(self) -> float:
        slots = self._builder_limit + len(self._nodes)
        return min(max(slots - _UNCHUNKED_SLOTS, 0) * _CHUNK_SECONDS_PER_SLOT, _MAX_CHUNK_SECONDS)

    def _feed(self, slot: WorkerSlot, queue: CallQueue, takers: int) -> None:
        """Send a slot its part of a queue that so many slots are ready for."""
        seconds, known = self._chunk_seconds, self._call_seconds
        share, least = math.ceil(len(queue) / takers), _MIN_CHUNK_SHARE * seconds
        if calls := queue.take(
            share, least, seconds, lambda call: known.get(call.batch.method, seconds), reversed(slot.groups)
        ):
            slot.perform(calls, 2 * seconds)

    def _start_actors(self, device: DeviceSpec | None, waiting: int, room: int = 1 << 30) -> None:
        """Start actors for the calls that those already starting will not take. The longest empty slots go first."""
        wanted = min(waiting - self._index.count(device, State.STARTING), room)
        if wanted > 0:
            for slot in list(islice(chain(*self._index.find(device, State.EMPTY)), wanted)):
                slot.start()

    def _on_reply(self, slot: WorkerSlot, actor: object, reply: Future[Any]) -> None:
        """Handle an actor's answer or its death, unless its slot has since dropped that actor."""
        if actor is not slot.actor:
            return
        error = reply.exception()
        if slot.is_starting:
            self._started(slot, error, None if error else reply.result())
        elif error and slot.state is State.BLOCKED:  # None of its calls had begun.
            self._requeue(slot)
        elif error:
            slot.kill_actor()
            slot.start()  # Only if this works was it not the node that died. The calls wait for the verdict.
        elif slot.state is State.BLOCKED:
            self._unblocked(slot)
        elif (message := reply.result()) is None:
            slot.await_lock()
        else:
            self._answered(slot, pickle.loads(message))

    def _unblocked(self, slot: WorkerSlot) -> None:
        """Send the calls that still have time to an actor that now holds its node's lock."""
        now, calls = time.monotonic(), slot.take_calls()
        self._put_back([call for call in calls if call.batch.deadline < now])
        if calls := [call for call in calls if call.batch.deadline >= now]:
            slot.perform(calls, 2 * self._chunk_seconds)
        else:
            slot.release_lock()

    def _answered(self, slot: WorkerSlot, results: list[Any]) -> None:
        """Pass on the results of a chunk's first calls, and queue the others again."""
        calls, seconds = slot.take_calls(), slot.seconds_in_state / len(results)
        error = results[-1].error if type(results[-1]) is Failure else None
        slot.enter(State.IDLE)
        if isinstance(error, UnfitWorkerError):  # Each time there is one slot fewer, so this ends.
            results.pop()
            slot.kill_actor()
            slot.last_error = str(error)
            slot.enter(State.BROKEN)
        elif isinstance(error, DeviceError):
            results[-1] = Rejected("crash", str(error))
            slot.kill_actor()
        elif time.monotonic() - slot.started_at > _LIFE_SECONDS:
            slot.kill_actor()
        for call, result in zip(calls, results, strict=False):
            call.answer(result)
        for method in {call.batch.method for call in calls[: len(results)]}:
            self._call_seconds[method] = 0.8 * self._call_seconds.get(method, seconds) + 0.2 * seconds
        self._put_back(calls[len(results) :])

    def _started(self, slot: WorkerSlot, error: BaseException | None, capabilities: object) -> None:
        """Handle the end of an actor's start. Calls still in the slot killed the last actor, and are retried."""
        if error:
            self._requeue(slot)
            slot.failed_starts += 1
            if slot.failed_starts >= _MAX_FAILED_STARTS:
                slot.last_error = (
                    f"A worker could not start. Does each node have cinn-ray and the extras it needs?\n{error}\n"
                )
                slot.enter(State.BROKEN)
            return
        calls, slot.capabilities, slot.failed_starts = slot.take_calls(), capabilities, 0
        slot.enter(State.IDLE)
        if len(calls) == 1:
            calls[0].crashes += 1
        if len(calls) == 1 and calls[0].crashes >= _MAX_CRASHES:
            calls[0].answer(Rejected("crash", "Its worker's process died."))
        else:
            self._retry_alone(calls)

    def _retry_alone(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call.goes_alone = True
        self._put_back(calls)

    def _requeue(self, slot: WorkerSlot, is_counted: bool = True) -> None:
        """Kill the slot's actor, and queue its calls again. They are not to blame."""
        calls = slot.take_calls()
        slot.kill_actor()
        for call in calls:
            call.lost_nodes += is_counted
            if call.lost_nodes >= _MAX_LOST_NODES:
                lost = f"{call.lost_nodes} nodes in a row were lost or out of reach while they worked on it."
                call.answer(Failure(BuildError(lost)))
        self._put_back([call for call in calls if call.lost_nodes < _MAX_LOST_NODES])

    def _check_timeouts(self) -> None:
        """Kill the actors that hang, fail to start or lie idle, and give broken slots another chance."""
        limit = self._setup.call_seconds
        for slot in self._slots:
            state, seconds = slot.state, slot.seconds_in_state
            if state is State.BUSY and seconds > limit + 2 * self._chunk_seconds:
                calls = slot.take_calls()
                slot.kill_actor()
                if len(calls) == 1:
                    calls[0].answer(Rejected("timeout", f"Its worker gave no answer in {limit:g} s."))
                else:
                    self._retry_alone(calls)
            elif state is State.STARTING and seconds > _USUAL_START_SECONDS:
                slot.enter(State.DELAYED)
            elif seconds > {State.DELAYED: _START_SECONDS, State.BLOCKED: _NO_WORKER_SECONDS}.get(state, math.inf):
                self._requeue(slot)
            elif state is State.BROKEN and seconds > _LIFE_SECONDS:
                slot.kill_actor()  # Its node may have been mended.
            elif state is State.IDLE and seconds > _IDLE_SECONDS and not self._is_wanted(slot):
                slot.kill_actor()

    def _is_wanted(self, slot: WorkerSlot) -> bool:
        return any(queue and slot.serves(device) for (device, _), queue in self._queues.items())

    def _fail_unservable_calls(self) -> None:
        """Fail the calls that no worker has served for too long. Later calls for that device then fail at once."""
        now, working = time.monotonic(), (State.IDLE, State.DRAINING, State.BLOCKED, State.BUSY)
        for (device, _), queue in self._queues.items():
            if self._index.count(device, *working) if device else self._index.count_builders(*working):
                self._unserved_since.pop(device, None)
            elif queue:
                capable = [slot for slot in self._slots if slot.serves(device)]
                is_hopeless = bool(capable) and all(slot.state is State.BROKEN for slot in capable)
                timeout = max(self._setup.requested.wait, _NO_WORKER_SECONDS if capable else _NO_NODE_SECONDS)
                if is_hopeless or now - self._unserved_since.setdefault(device, now) > timeout:
                    lack = f"For {timeout:g} s the Ray cluster had no free {device or 'CPU to build on'}."
                    while queue:
                        for call in queue.take():
                            call.answer(Failure(NoWorkerError(capable[0].last_error if is_hopeless else lack)))
