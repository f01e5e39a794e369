"""A search process: a child that starts or joins Ray, and runs searches on its share of the nodes."""

import gc
import logging
import os
import shutil
import socket
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock

import ray
from ray._private.node import Node
from ray.exceptions import RayError

from cinn_ray.backends.cpu.target import available_threads
from cinn_ray.backends.gpu.families import family_of
from cinn_ray.errors import BuildError, CinnRayError
from cinn_ray.scheduler.autoscaling import (
    NewNodes,
    ResourceRequests,
    for_lost_device,
    for_missing_hardware,
    for_more_builders,
)
from cinn_ray.scheduler.messages import Finished, JobState, Setup, Share, Survey
from cinn_ray.scheduler.metrics import JobMetrics
from cinn_ray.scheduler.placement import HardwareRequest, Resources, local_resources, place_targets
from cinn_ray.scheduler.pool import MAX_SEARCHES, ActorPool, NoWorkerError
from cinn_ray.scheduler.slots import device_options
from cinn_ray.scheduler.sources import abridge, unabridge
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import Task, TaskResult

_CONNECT_SECONDS = 10
_RUNNER_START_SECONDS = 120
_STATUS_SECONDS = 0.5
_COLLECTION_THRESHOLD = 20_000  # Hundreds of searches hold many objects, and make few cycles.
_OBJECT_STORE_BYTES = 80 << 20  # This is about the least that Ray accepts. Only sources and binaries travel.
# One node that lives for one job needs no autoscaler, dashboard or log forwarder. `ray.init` has no switch for them,
# and they take a third of its time.
_IDLE_DAEMONS = ("start_monitor", "start_api_server", "start_log_monitor")


def start_ray(setup: Setup) -> None:
    """Join the job's cluster, or start the embedded Ray with its files in the current folder."""
    if setup.address:
        host, _, port = setup.address.rpartition(":")
        try:
            if host:  # Ray itself retries for minutes, or blames its token, when nothing listens there.
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            ray.init(address=setup.address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
            raise BuildError(
                f"Cannot join the Ray cluster at {setup.address}: {error}. Give the HOST:PORT that `ray start --head` "
                "printed, or no address to start Ray here."
            ) from error
        return
    for name in _IDLE_DAEMONS:
        setattr(Node, name, lambda *_, **__: None)
    ray.init(
        address="local",
        num_cpus=setup.workers or available_threads(),
        **device_options(Counter(family_of(gpu.family).ray_resource for gpu in local_resources(setup.requested).gpus)),
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _temp_dir=str(Path.cwd()),
    )


def _await_resources(pool: ActorPool, requested: HardwareRequest, requests: ResourceRequests) -> Resources:
    """Return the runners' hardware, once every target has a device or the time to wait is over."""
    started, new_nodes = time.monotonic(), NewNodes()
    while True:
        found, waited = pool.resources(), time.monotonic() - started
        try:
            is_enough = all(placement.device for placement in place_targets(requested, found))
        except CinnRayError:
            is_enough = False
        timeout = max(requested.wait, _RUNNER_START_SECONDS) if found.is_starting else requested.wait
        if waited > timeout or (is_enough and not found.may_find_more):
            requests.keep([])
            return found
        if requested.wait:
            requests.keep(new_nodes.unmet(for_missing_hardware(requested, found), pool.cluster))
        time.sleep(0.05)


def _run_task(ticket: int, task: Task, pool: ActorPool, report: Callable[[float], None]) -> Finished:
    """Run a search, in which sources are abridged, and return its result with whole sources."""
    try:
        if task.generic:
            task = replace(task, generic=replace(task.generic, source=abridge(task.generic.source)))
        result = tune(task, pool, report)
        binaries = {id(kernel.binary): kernel.binary for kernel in result.kernels}
        whole = {key: replace(binary, source=unabridge(binary.source)) for key, binary in binaries.items()}
        kernels = tuple(replace(each, binary=whole[id(each.binary)]) for each in result.kernels)
        return Finished(ticket, replace(result, kernels=kernels))
    except CinnRayError as error:
        return Finished(ticket, TaskResult(failure=str(error)), isinstance(error, NoWorkerError))
    except Exception:  # One group's failure must not cost the others their kernels.
        return Finished(ticket, TaskResult(failure=f"this is a bug in cinn-ray.\n{traceback.format_exc()}"))


class _Searches:
    """The searches of this process, each in a thread, and what the parent is told of them."""

    def __init__(self, connection: Connection, setup: Setup, pool: ActorPool) -> None:
        self._connection, self._setup, self._pool = connection, setup, pool
        self._threads, self._sending, self._reporting = ThreadPoolExecutor(MAX_SEARCHES), Lock(), Lock()
        self._done: dict[int, float] = {}

    def start(self, ticket: int, task: Task) -> None:
        def report(share: float) -> None:
            with self._reporting:
                self._done[ticket] = share

        self._threads.submit(lambda: self._send(_run_task(ticket, task, self._pool, report)))

    def watch(self, is_first: bool) -> None:
        """Keep the parent informed, and never return. The first process also speaks for the cluster as a whole."""
        pool, setup, requests = self._pool, self._setup, ResourceRequests()
        resources = _await_resources(pool, setup.requested, requests) if is_first else None
        new_nodes, last_status, last_nodes = NewNodes(), None, None
        while True:
            with self._reporting:
                done, self._done = self._done, {}
            status, nodes = replace(pool.status(), done=done), pool.cluster
            if status != last_status:
                self._send(last_status := status)
            lost = pool.lost_devices()
            needs = [need for each in lost for need in for_lost_device(each, setup.requested, pool.resources())]
            wanted = new_nodes.unmet(needs, nodes)
            if resources:
                if nodes != last_nodes:
                    self._send(Survey(resources, last_nodes := nodes))
                lacking = (setup.workers or 1) - sum(node.builders for node in nodes)
                wanted += for_more_builders(lacking if pool.has_backlog else 0, nodes)
            requests.keep(wanted)
            time.sleep(_STATUS_SECONDS)

    def _send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)


def _serve(connection: Connection) -> None:
    """Take tasks from the parent until it closes its end or dies, or one of our threads fails."""
    setup, is_first = connection.recv()
    try:
        start_ray(setup)
    except CinnRayError as error:
        connection.send(error)
        return
    # What the imports made lives as long as the process, so the collector need not look at it again.
    gc.freeze()
    gc.set_threshold(_COLLECTION_THRESHOLD)
    pool = ActorPool(setup, None if is_first else Share(frozenset(), 0))
    threads, searches, metrics = ThreadPoolExecutor(), _Searches(connection, setup, pool), JobMetrics()
    running = [threads.submit(pool.serve), threads.submit(searches.watch, is_first)]
    while not any(thread.done() for thread in running):
        if connection.poll(0.5):
            message = connection.recv()
            if isinstance(message, JobState):
                metrics.publish(message)
            elif isinstance(message, Share):
                pool.own(message)
            else:
                searches.start(*message)
    next(thread for thread in running if thread.done()).result()


def main() -> None:
    parent = os.getppid()
    try:
        with suppress(EOFError, ConnectionError):
            _serve(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
    finally:
        ray.shutdown()
        if os.getppid() != parent:
            shutil.rmtree(Path.cwd(), ignore_errors=True)
        os._exit(0)  # Searches that were cut short still wait for actors that are gone.


if __name__ == "__main__":
    main()
