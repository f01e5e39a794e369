"""Counting the shapes that run untuned. A call only adds to a counter; a thread of its own does the writing.

Another thread reports each hour that the model is loaded, so that `db gc` keeps one that always runs tuned.
"""

import atexit
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress

from cinn_ray.errors import DatabaseError, ReadOnlyError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.records import REPORT_SECONDS
from cinn_ray.formats.versions import SCHEMA_VERSION
from cinn_ray.storage.connection import Database
from cinn_ray.storage.location import default_misses_file
from cinn_ray.storage.recording import Miss, add_misses
from cinn_ray.storage.serving import PlanEntry

FLUSH_SECONDS = 5.0
_REPORTER_SECONDS = 60.0
_BUSY_TIMEOUT_SECONDS = 5.0  # The wait for a locked file is short, since an exit or a fork may be waiting too.

_recorders: weakref.WeakValueDictionary[int, "Recorder"] = weakref.WeakValueDictionary()  # The keys are their `id`.


class Recorder:
    """Counts one plan's untuned calls by their dims, and adds the counts to a database every few seconds."""

    def __init__(
        self, database: Database, file: Database | None, entry: PlanEntry, records: Mapping[str, str], target: str
    ) -> None:
        """Without a file, counts go to the database if it takes them, and else to the default file."""
        self._database, self._file = database, file
        self._entry, self._records, self._target = entry, records, target
        self._report_at = 0.0  # The next report of use is due at this time.monotonic().
        self.reset()
        _recorders[id(self)] = self
        _reporter.start()

    def reset(self) -> None:
        self._counts: defaultdict[tuple[int, ...], int] = defaultdict(int)
        self._is_scheduled, self._flushing = False, threading.Lock()

    def count(self, dims: tuple[int, ...]) -> None:
        self._counts[dims] += 1
        if not self._is_scheduled:
            self._schedule()

    def flush(self) -> None:
        """Write the counts so far. What cannot be written is kept for the next time."""
        with self._flushing:
            # Counts are taken one at a time, so that one that is added meanwhile is neither lost nor written twice.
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
            self._report_use()

    def _report_use(self) -> None:
        """Store a shape without calls, if that is due. It says only that the model is in use."""
        if time.monotonic() >= self._report_at:
            with suppress(ReadOnlyError), _opened(self._file or self._database) as database:
                if database.version() in (None, SCHEMA_VERSION):  # A migration would lock out older servers.
                    self._add(database, [Miss(self._entry.key, self._target, {}, calls=0)])
            self._report_at = time.monotonic() + REPORT_SECONDS

    def _write(self, counted: list[Miss]) -> None:
        """Add counts to the file, or to the database until that turns out to be read-only."""
        if self._file is None:
            try:
                self._add(self._database, counted)
                return
            except ReadOnlyError as error:
                self._file = Database(default_misses_file())
                warn(f"{error} Shapes that run untuned are counted in {self._file} instead.", stacklevel=1)
        self._add(self._file, counted)

    def _add(self, place: Database, counted: list[Miss]) -> None:
        with _opened(place) as database:
            database.require_no_bundle()
            add_misses(database, self._entry, self._records, counted)

    def _schedule(self) -> None:
        """Start a thread that flushes after a few seconds, or when the main thread ends."""
        self._is_scheduled = True
        # Python waits for a thread that is no daemon, even in a worker of multiprocessing, which runs no exit hooks.
        # Once it has begun to wait, one such thread after another would keep it from ever ending.
        is_ending = not threading.main_thread().is_alive()
        with suppress(RuntimeError):  # Some versions start no thread by then.
            threading.Thread(target=self._flush_soon, name="cinn-ray misses", daemon=is_ending).start()

    def _flush_soon(self) -> None:
        main = threading.main_thread()
        if main.is_alive():
            main.join(FLUSH_SECONDS)
        else:
            time.sleep(FLUSH_SECONDS)
        self._is_scheduled = False
        if not self.try_flush() and main.is_alive():
            self._schedule()

    def try_flush(self) -> bool:
        """Flush, with a warning in place of an error, and return whether it worked."""
        try:
            self.flush()
        except DatabaseError as error:
            warn(f"{error} The model's use, and the shapes that ran untuned, are not yet recorded.", stacklevel=1)
            return False
        return True


def _opened(place: Database) -> closing[Database]:
    return closing(place.without_retries() if place.is_server else Database(str(place), _BUSY_TIMEOUT_SECONDS))


class _Reporter:
    """The thread that flushes every recorder now and then, for as long as there is any."""

    def __init__(self) -> None:
        self._is_running, self._lock = False, threading.Lock()

    def start(self) -> None:
        with self._lock, suppress(RuntimeError):  # Some versions start no thread while Python exits.
            if not self._is_running:
                threading.Thread(target=self._run, name="cinn-ray uses", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(_REPORTER_SECONDS)
            with self._lock:
                if not _recorders:
                    self._is_running = False
                    return
            flush_all()


_reporter = _Reporter()


@atexit.register
def flush_all() -> None:
    for reference in _recorders.valuerefs():  # Unlike iterating, this is safe while another thread loads a model.
        if recorder := reference():
            recorder.try_flush()


def _start_afresh() -> None:
    global _reporter
    _reporter = _Reporter()
    for recorder in _recorders.values():
        recorder.reset()  # The parent writes what it had counted.
        _reporter.start()  # The parent may exit, as a daemon's does.


os.register_at_fork(after_in_child=_start_afresh)
