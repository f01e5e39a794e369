"""Counting the shapes that run untuned. A call only adds to a counter; a thread of its own does the writing."""

import os
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from cinn_ray.errors import DatabaseError, ReadOnlyError
from cinn_ray.storage.connection import Database
from cinn_ray.storage.location import default_misses_file
from cinn_ray.storage.misses import Miss, add_misses
from cinn_ray.storage.plans import PlanEntry

FLUSH_SECONDS = 5.0

_recorders: weakref.WeakSet["Recorder"] = weakref.WeakSet()
_writing = threading.Lock()


class Recorder:
    def __init__(
        self, database: Database, file: Database | None, entry: PlanEntry, records: Mapping[str, str], target: str
    ) -> None:
        """Without a file, counts go to the database if it takes them, and else to the default file."""
        self._database, self._file = database, file
        self._entry, self._records, self._target = entry, records, target
        self.reset()
        _recorders.add(self)

    def reset(self) -> None:
        self._counts: defaultdict[tuple[int, ...], int] = defaultdict(int)
        self._is_scheduled = False

    def count(self, dims: tuple[int, ...]) -> None:
        self._counts[dims] += 1
        if not self._is_scheduled:
            self._schedule()

    def flush(self) -> None:
        """What cannot be written is kept for the next time."""
        with _writing:
            # One at a time, so that a count that is added meanwhile is neither lost nor written twice.
            taken = [self._counts.popitem() for _ in range(len(self._counts))]
            names = self._entry.plan["dims"]
            counted = [Miss(self._entry.key, self._target, dict(zip(names, dims, strict=True)), n) for dims, n in taken]
            try:
                if counted:
                    self._write(counted)
            except DatabaseError:
                for dims, calls in taken:
                    self._counts[dims] += calls
                raise

    def _write(self, counted: list[Miss]) -> None:
        if self._file is None:
            try:
                self._database.require_current("counting shapes in it", ReadOnlyError)
                self._database.require_no_bundle()
                add_misses(self._database, self._entry, self._records, counted)
                return
            except ReadOnlyError as error:
                self._file = Database(default_misses_file())
                warnings.warn(f"{error} Shapes that run untuned are counted in {self._file} instead.", stacklevel=1)
            finally:
                self._database.close()
        self._file.require_current("counting shapes in it")
        add_misses(self._file, self._entry, self._records, counted)
        self._file.close()

    def _schedule(self) -> None:
        self._is_scheduled = True
        # Python waits for a thread that is no daemon, even in a worker of multiprocessing, which runs no exit hooks.
        with suppress(RuntimeError):  # It starts none once it is ending.
            threading.Thread(target=self._flush_soon, name="cinn-ray misses", daemon=False).start()

    def _flush_soon(self) -> None:
        main = threading.main_thread()
        (main.join if main.is_alive() else time.sleep)(FLUSH_SECONDS)
        self._is_scheduled = False
        try:
            self.flush()
        except DatabaseError as error:
            warnings.warn(f"{error} The shapes that ran untuned are not yet recorded.", stacklevel=1)
            if main.is_alive():
                self._schedule()


def flush_all() -> None:
    for recorder in list(_recorders):
        recorder.flush()


def _start_afresh() -> None:
    _writing.release()
    for recorder in _recorders:
        recorder.reset()  # The parent writes what it had counted.


# A child that was forked in the middle of a write would take SQLite's file for locked, for ever.
os.register_at_fork(before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_start_afresh)
