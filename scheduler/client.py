"""Running tasks on Ray from a process that never imports it.

Ray lives in a child process, since it replaces signal handlers, ties its daemons to the thread that started it,
and needs an environment of its own. Results come back one by one, so the caller can commit each as it ends.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

from cinn_ray.errors import BuildError, CinnRayError
from cinn_ray.scheduler.environment import ray_environment
from cinn_ray.tuning.task import Task, TaskResult

_SHUTDOWN_SECONDS = 15
_LONGEST_FOLDER = 24  # Ray's sockets lie deep in its folder, and a socket's path has at most 107 bytes.


@dataclass(frozen=True)
class Assignment:
    tasks: Sequence[Task]
    runner_code: bytes
    address: str | None
    workers: int | None


def run_on_ray(assignment: Assignment) -> Generator[tuple[int, float | TaskResult], None, None]:
    """A task's position, with the share of it that is done or at last its result. Closing the generator stops Ray."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="cinn-", dir=parent, ignore_cleanup_errors=True) as folder:
        ours, theirs = Pipe()
        log = Path(folder, "driver.log")
        with theirs, log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", "cinn_ray.scheduler.driver", str(theirs.fileno())],
                env=ray_environment(Path(folder), embedded=assignment.address is None),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the caller alone, which then stops Ray in good order.
            )
        try:
            ours.send(assignment)
            unfinished = len(assignment.tasks)
            while unfinished:
                message = ours.recv()
                if isinstance(message, CinnRayError):
                    raise message
                unfinished -= isinstance(message[1], TaskResult)
                yield message
        except (EOFError, ConnectionError):
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise BuildError(
                f"Ray stopped before the job was done. What is stored is kept. Its last words:\n{ending}"
            ) from None
        finally:
            ours.close()  # The child takes this as the order to stop.
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SHUTDOWN_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
