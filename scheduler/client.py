"""Running tasks on Ray from a process that never imports it.

Ray lives in a child process, since it replaces signal handlers, ties its daemons to the thread that started it,
and needs an environment of its own. Results come back one by one, so the caller can commit each as it ends.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from cinn_ray.errors import BuildError, CinnRayError
from cinn_ray.formats.jobs import Progress
from cinn_ray.scheduler.environment import ray_environment
from cinn_ray.scheduler.placement import HardwareRequest, Resources
from cinn_ray.tuning.builder import Builder
from cinn_ray.tuning.task import Task, TaskResult

_SHUTDOWN_SECONDS = 15
_MIN_FREE_BYTES = 4 << 20
_MAX_FOLDER_LENGTH = 24  # Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes.


@dataclass(frozen=True)
class Setup:
    """All that the child process needs to start or join Ray, and to make its workers."""

    requested: HardwareRequest
    launchers: Mapping[str, bytes]  # Each machine among the CPU targets has its native launcher here.
    address: str | None = None
    workers: int | None = None
    builder: type = Builder
    call_seconds: float = 300  # A call that takes longer is rejected, and its actor is killed.


class RayJob:
    """The parent's handle on the child process. Ray starts when first needed, and stops at the end of the `with`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._cleanup = ExitStack()
        self._resources: Resources | None = None
        self._has_begun = self._is_awaited = False
        self.capacity = 1  # So many tasks are worth having in flight. It follows the cluster's size.

    def __enter__(self) -> "RayJob":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def begin(self) -> None:
        """Spawn the child without waiting for it, so that Ray starts while the caller does other work."""
        if not self._has_begun:
            self._has_begun = True
            try:
                self._spawn()
            except OSError as error:
                raise BuildError(
                    f"Cannot start Ray: {error}. The temporary folder, which $TMPDIR can name, must have room."
                ) from error
            with self._reporting_exit():
                self._connection.send(self.setup)

    def start(self) -> Resources:
        """Return the runners' hardware, once it is all that the job asks for or the time to wait is over."""
        if self._resources is None:
            self.begin()
            with self._reporting_exit():
                self._is_awaited = True
                self._resources, self.capacity = self._read()
        assert self._resources
        return self._resources

    def send(self, number: int, task: Task) -> None:
        with self._reporting_exit():
            self._connection.send((number, task))

    def publish(self, progress: Progress) -> None:
        """Set the job's metrics, which a cluster's node exports."""
        with self._reporting_exit():
            self._connection.send(progress)

    def receive(self, seconds: float) -> list[tuple[int, float | TaskResult]]:
        """Return tasks' numbers, each with the share that is done or with its result. Wait so long for the first."""
        found = []
        with self._reporting_exit():
            while self._connection.poll(seconds):
                message, seconds = self._read(), 0
                if isinstance(message, int):
                    self.capacity = message
                else:
                    found.append(message)
        return found

    def _read(self) -> Any:
        message = self._connection.recv()
        if isinstance(message, CinnRayError):
            raise message
        return message

    @contextmanager
    def _reporting_exit(self) -> Iterator[None]:
        """Turn a broken pipe into an error that ends with the child's log."""
        try:
            yield
        except (EOFError, ConnectionError):
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-15:])
            raise BuildError(
                f"Ray stopped before the job was done. What is stored is kept. Its last words:\n{ending}"
            ) from None

    def _spawn(self) -> None:
        parent = None if len(tempfile.gettempdir()) <= _MAX_FOLDER_LENGTH else "/tmp"
        folder = self._cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="cinn-", dir=parent, ignore_cleanup_errors=True)
        )
        if (
            shutil.disk_usage(folder).free < _MIN_FREE_BYTES
        ):  # Ray would wait most of a minute, and blame something else.
            raise OSError(f"{Path(folder).parent} is full")
        self._connection, theirs = Pipe()
        self._log = Path(folder, "driver.log")
        with theirs, self._log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", "cinn_ray.scheduler.driver", str(theirs.fileno())],
                env=ray_environment(Path(folder), embedded=self.setup.address is None),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the caller alone, which then stops Ray in good order.
            )
            self._cleanup.callback(self._stop, child)

    def _stop(self, child: subprocess.Popen[bytes]) -> None:
        self._connection.close()  # The child takes this as the order to stop.
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SHUTDOWN_SECONDS if self._is_awaited else 0)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
