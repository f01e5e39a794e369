"""The locks on a machine's cores and GPUs, which keep the workers of all jobs out of each other's timings.

They are files in the temporary folder, so they also hold between jobs that each start their own Ray. Linux releases a
file's lock when its process ends, so a killed job leaves none behind.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock, Timer

_RESERVED_SECONDS = 5.0


class _FileLock:
    """A readers-writer lock between processes.

    All pass through a turnstile, which a waiting writer holds. Otherwise readers that overlap would keep it out.
    """

    def __init__(self, name: str) -> None:
        stem = Path(tempfile.gettempdir(), f"cinn-ray-{os.getuid()}-{name}")
        self._turnstile, self._file = (
            os.open(f"{stem}.{suffix}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            for suffix in ("turnstile", "lock")
        )

    def acquire(self, exclusive: bool, wait: bool) -> bool:
        mode = 0 if wait else fcntl.LOCK_NB
        try:
            # A try shares the turnstile, or two readers that come at one moment would turn each other away.
            fcntl.flock(self._turnstile, (fcntl.LOCK_EX if wait else fcntl.LOCK_SH) | mode)
            fcntl.flock(self._file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | mode)
        except BlockingIOError:
            return False
        finally:
            fcntl.flock(self._turnstile, fcntl.LOCK_UN)
        return True

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


class WorkerLock:
    """What a worker holds while it works: the cores, shared unless it times a CPU kernel, and any GPU of its own."""

    def __init__(self, gpu: str = "") -> None:
        self._cores, self._gpu = _FileLock("cores"), _FileLock(gpu) if gpu else None
        self._guard = Lock()
        self._reservation: object = None

    @contextmanager
    def holding(self, exclusive: bool, wait: bool = False) -> Iterator[bool]:
        """Yield whether the lock was reserved or could be taken. If so, it is held until the block ends."""
        with self._guard:
            is_reserved, self._reservation = self._reservation is not None, None
        try:
            yield is_reserved or self._acquire(exclusive, wait)
        finally:
            self._release()

    def reserve(self, exclusive: bool) -> None:
        """Wait for the lock, and keep it for `holding`, but so briefly that a job out of reach holds up no other."""
        self.cancel()
        self._acquire(exclusive, wait=True)
        self._reservation = reservation = object()
        timer = Timer(_RESERVED_SECONDS, self.cancel, [reservation])
        timer.daemon = True
        timer.start()

    def cancel(self, only: object = None) -> None:
        """Give up the reservation, if there still is one, and if it is the one that `only` stands for."""
        with self._guard:
            if self._reservation is not None and only in (None, self._reservation):
                self._reservation = None
                self._release()

    def _acquire(self, exclusive: bool, wait: bool) -> bool:
        # The GPU comes first, so that waiting for it keeps nobody from the cores.
        return (not self._gpu or self._gpu.acquire(True, wait)) and self._cores.acquire(exclusive, wait)

    def _release(self) -> None:
        self._cores.release()
        if self._gpu:
            self._gpu.release()
