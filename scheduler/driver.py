"""The child process that owns Ray for the length of one job. `client.py` starts it."""

import logging
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue

import ray
from ray._private.node import Node
from ray.exceptions import RayError

from cinn_ray.backends.cpu.target import available_threads
from cinn_ray.backends.gpu.families import family_of
from cinn_ray.errors import BuildError, CinnRayError
from cinn_ray.formats.jobs import Progress
from cinn_ray.scheduler.autoscaling import ResourceRequests, for_missing_hardware, for_more_builders
from cinn_ray.scheduler.client import Setup
from cinn_ray.scheduler.metrics import JobMetrics
from cinn_ray.scheduler.placement import HardwareRequest, Resources, local_resources, place_targets
from cinn_ray.scheduler.pool import ActorPool
from cinn_ray.scheduler.slots import device_options
from cinn_ray.tuning.search import tune
from cinn_ray.tuning.task import Task, TaskResult

_CONNECT_SECONDS = 10
_RUNNER_START_SECONDS = 120
_MAX_SEARCHES = 512  # Each is a thread. Their batches are enough for several times as many workers.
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
    started = time.monotonic()
    while True:
        found, waited = pool.resources(), time.monotonic() - started
        try:
            is_enough = all(placement.device for placement in place_targets(requested, found))
        except CinnRayError:
            is_enough = False
        timeout = max(requested.wait, _RUNNER_START_SECONDS) if found.is_starting else requested.wait
        if waited > timeout or (is_enough and not found.may_find_more):
            requests.keep({})
            return found
        if requested.wait:
            requests.keep(for_missing_hardware(requested, found))
        time.sleep(0.05)


def _run_task(task: Task, pool: ActorPool, report: Callable[[float], None]) -> TaskResult:
    try:
        return tune(task, pool, report)
    except CinnRayError as error:
        return TaskResult(failure=str(error))
    except Exception:  # One group's failure must not cost the others their kernels.
        return TaskResult(failure=f"this is a bug in cinn-ray.\n{traceback.format_exc()}")


def _schedule(connection: Connection, setup: Setup, pool: ActorPool, tasks: SimpleQueue[tuple[int, Task]]) -> None:
    """Run each task's search in a thread, report to the parent, and ask the autoscaler for builders. Never return."""
    sending, requests = threading.Lock(), ResourceRequests()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    def work(number: int, task: Task) -> None:
        send((number, _run_task(task, pool, lambda share: send((number, share)))))

    resources = _await_resources(pool, setup.requested, requests)
    capacity = pool.capacity
    send((resources, capacity))
    searches, next_poll = ThreadPoolExecutor(_MAX_SEARCHES), 0.0
    while True:
        with suppress(Empty):
            searches.submit(work, *tasks.get(timeout=1))
        if time.monotonic() > next_poll:
            next_poll = time.monotonic() + 1
            requests.keep(for_more_builders((setup.workers or 0) - pool.builder_count if pool.has_backlog else 0))
            if capacity != min(pool.capacity, _MAX_SEARCHES):
                capacity = min(pool.capacity, _MAX_SEARCHES)
                send(capacity)


def _serve(connection: Connection) -> None:
    """Take tasks from the parent until it closes its end or dies, or one of our threads fails."""
    setup: Setup = connection.recv()
    try:
        start_ray(setup)
    except CinnRayError as error:
        connection.send(error)
        return
    pool, tasks = ActorPool(setup), SimpleQueue[tuple[int, Task]]()
    threads, metrics = ThreadPoolExecutor(), JobMetrics(pool)
    running = [threads.submit(pool.serve), threads.submit(_schedule, connection, setup, pool, tasks)]
    while not any(thread.done() for thread in running):
        if connection.poll(0.5):
            message = connection.recv()
            if isinstance(message, Progress):
                metrics.publish(message)
            else:
                tasks.put(message)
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
