"""The parent's handle on one search process.

Ray lives in child processes, since it replaces signal handlers, ties its daemons to the thread that started it,
and needs an environment of its own.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from cinn_ray.errors import BuildError, CinnRayError
from cinn_ray.scheduler.environment import ray_environment
from cinn_ray.scheduler.messages import Setup, Share, Status

_SHUTDOWN_SECONDS = 15
_MIN_FREE_BYTES = 4 << 20
_MAX_FOLDER_LENGTH = 24  # Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes.


class SearchProcess:
    """A child that runs `driver.py`, until `cleanup` is closed."""

    def __init__(self, setup: Setup, is_first: bool, cleanup: ExitStack) -> None:
        self._setup, self._cleanup = setup, cleanup
        self.is_awaited = False  # Once anything has waited for it, it is given time to stop in good order.
        self.status: Status | None = None  # It is None until the process has joined Ray.
        self.share: Share | None = None
        self.tickets: set[int] = set()  # These stand for the tasks that it runs.
        try:
            self._spawn()
        except OSError as error:
            raise BuildError(
                f"Cannot start Ray: {error}. The temporary folder, which $TMPDIR can name, must have room."
            ) from error
        self.send((setup, is_first))

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: object) -> None:
        with self._reporting_exit():
            self.connection.send(message)

    def read(self) -> Any:
        self.is_awaited = True
        with self._reporting_exit():
            message = self.connection.recv()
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
        # Ray would wait most of a minute, and blame something else.
        if shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
            raise OSError(f"{Path(folder).parent} is full")
        self.connection, theirs = Pipe()
        self._log = Path(folder, "driver.log")
        with theirs, self._log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", "cinn_ray.scheduler.driver", str(theirs.fileno())],
                env=ray_environment(Path(folder), embedded=self._setup.address is None),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the caller alone, which then stops Ray in good order.
            )
            self._cleanup.callback(self._stop, child)

    def _stop(self, child: subprocess.Popen[bytes]) -> None:
        self.connection.close()  # The child takes this as the order to stop.
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SHUTDOWN_SECONDS if self.is_awaited else 0)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
