"""Builders and runners as Ray actors.

Ray pins nothing to cores, so a runner that is timing pauses the builders on its node.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cinn_ray.errors import BuildError, CinnRayError
from cinn_ray.tuning.builder import Builder, Rejected
from cinn_ray.tuning.runner import Runner
from cinn_ray.tuning.workers import WorkerLostError

T = TypeVar("T")

_CALL_SECONDS = 300.0
_START_SECONDS = 120


class _Actor:
    """Replaced when it dies or overruns: `ray.cancel` cannot stop native code."""

    def __init__(self, kind: type, arguments: tuple[object, ...], node_id: str, cpus: int, seconds: float) -> None:
        self._seconds = seconds
        placement = NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._start: Callable[[], Any] = partial(
            ray.remote(kind).options(num_cpus=cpus, scheduling_strategy=placement).remote, *arguments
        )
        self._handle: Any = self._start()

    def wait_until_ready(self) -> None:
        try:
            ray.get(self._handle.__ray_ready__.remote(), timeout=_START_SECONDS)
        except GetTimeoutError as error:
            raise BuildError(
                f"Ray found no free CPU for a worker in {_START_SECONDS} s. Try fewer --workers."
            ) from error
        except RayError as error:
            raise BuildError(
                f"A worker could not start. Is this release of cinn-ray installed on every node?\n{error}"
            ) from error

    def call(self, method: str, *arguments: object) -> Any:
        try:
            return ray.get(getattr(self._handle, method).remote(*arguments), timeout=self._seconds)
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, CinnRayError) else error from None
        except GetTimeoutError:
            rejection = Rejected("timeout", f"Its worker gave no answer in {self._seconds:g} s.")
        except (RayActorError, ray.exceptions.OutOfMemoryError):
            rejection = Rejected("crash", "Its worker's process died.")
        ray.kill(self._handle)
        self._handle = self._start()
        self.wait_until_ready()
        raise WorkerLostError(rejection)


class _RunnerProxy:
    def __init__(self, actor: _Actor) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._actor.call, method)


@dataclass
class _Node:
    runner: _Actor
    targets: list[str] = field(default_factory=list)
    idle_builders: list[_Actor] = field(default_factory=list)
    busy_builders: int = 0
    is_leased: bool = False
    is_paused: bool = False


class RayWorkers:
    """Safe to share between the threads of several searches."""

    def __init__(self, runner_code: bytes, most_builders: int | None, call_seconds: float = _CALL_SECONDS) -> None:
        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
        in_turns = chain.from_iterable(zip_longest(*([node_id] * count for node_id, count in cpus.items())))
        seats = [node_id for node_id in in_turns if node_id][:most_builders]
        if not seats:
            raise BuildError("The Ray cluster has no node with a CPU to build on.")
        self.builder_count = len(seats)
        # A runner asks for no CPU because it borrows the builders' while they are paused.
        nodes = {
            node_id: _Node(_Actor(Runner, (runner_code,), node_id, 0, call_seconds)) for node_id in dict.fromkeys(seats)
        }
        for node_id in seats:
            nodes[node_id].idle_builders.append(_Actor(Builder, (), node_id, 1, call_seconds))
        self._nodes = list(nodes.values())
        for node in self._nodes:
            for actor in (node.runner, *node.idle_builders):
                actor.wait_until_ready()
            node.targets = node.runner.call("targets")
        self._changed = threading.Condition()
        self._calls = ThreadPoolExecutor(len(seats))

    def build(self, method: Callable[..., T], calls: Sequence[tuple[object, ...]]) -> list[T | Rejected]:
        return list(self._calls.map(partial(self._build_one, method.__name__), calls))

    def can_run(self, target: str) -> bool:
        return any(target in node.targets for node in self._nodes)

    @contextmanager
    def runner(self, target: str, alone: bool) -> Iterator[Runner]:
        with self._changed:
            node = self._await_node(lambda node: target in node.targets and not node.is_leased)
            node.is_leased, node.is_paused = True, alone
            self._changed.wait_for(lambda: not (alone and node.busy_builders))
        try:
            yield cast(Runner, _RunnerProxy(node.runner))
        finally:
            with self._changed:
                node.is_leased = node.is_paused = False
                self._changed.notify_all()

    def _build_one(self, method: str, arguments: tuple[object, ...]) -> Any:
        with self._changed:
            node = self._await_node(lambda node: bool(node.idle_builders) and not node.is_paused)
            builder = node.idle_builders.pop()
            node.busy_builders += 1
        try:
            return builder.call(method, *arguments)
        except WorkerLostError as error:
            return error.rejection
        finally:
            with self._changed:
                node.idle_builders.append(builder)
                node.busy_builders -= 1
                self._changed.notify_all()

    def _await_node(self, is_free: Callable[[_Node], bool]) -> _Node:
        node = self._changed.wait_for(lambda: next(filter(is_free, self._nodes), None))
        assert node
        return node
