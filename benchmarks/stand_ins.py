"""STAND-IN WORK THAT ONLY SLEEPS, and what a job costs with it.

The baseline's script uses this file with an older cinn-ray, so it imports only names that both have.
"""

import hashlib
import os
import pickle
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from cinn_ray.tuning.builder import Binary, Builder
from cinn_ray.tuning.runner import CpuRunner, Timing

COUNTS_VARIABLE = "STAND_IN_COUNTS"  # Each worker adds a byte for each call to a file in this folder.
BUILD_SECONDS = 0.005
RUN_SECONDS = 0.0001


@cache
def _count_file() -> int:
    return os.open(Path(os.environ[COUNTS_VARIABLE], str(os.getpid())), os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def _work(seconds: float) -> None:
    os.write(_count_file(), b".")
    time.sleep(seconds)


class SleepingBuilder:
    """It marks copies of one real source and its binary, so that what travels has its real size."""

    def __init__(self) -> None:
        self._folder = folder = Path(os.environ[COUNTS_VARIABLE]).parent
        self._source, self._code = (folder / "source").read_text(), (folder / "code").read_bytes()
        self._origin = ("stand-in", "none") if hasattr(Binary, "compiler") else ()

    def measure(self, record: str, target: str, features: frozenset[str], points: object) -> object:
        _work(BUILD_SECONDS)
        return pickle.loads((self._folder / "workloads").read_bytes())

    def lower(self, record: str, target: str, schedule: object, disabled: tuple[str, ...]) -> str:
        _work(BUILD_SECONDS)
        return f"// {hashlib.sha256(f'{record}{schedule}'.encode()).hexdigest()}\n{self._source}"

    def compile(self, target: str, source: str, may_spill: bool) -> Binary:
        _work(BUILD_SECONDS)
        return Binary(self._code + source.partition("\n")[0].encode(), source, *self._origin)


class SleepingRunner(CpuRunner):
    """It passes every kernel, and makes up a time from each one's bytes."""

    def __init__(self, launchers: object) -> None:
        pass

    def perform(self, device: object, method: Callable[..., Any], arguments: Sequence[Any]) -> object:
        _work(RUN_SECONDS)
        if method.__name__ == "race":
            return {name: _made_up_time(code) for name, code in arguments[-1].items()}
        if method.__name__ == "confirm":
            *_, points, winner, default = arguments
            return Timing(_made_up_time(winner), _made_up_time(default), tuple(points), 1, "stand-in")
        return {"check": None, "choose_draw": 0}[method.__name__]


def _made_up_time(code: bytes) -> float:
    return 100.0 + zlib.crc32(code[-64:]) % 50


def prepare(folder: Path, record: str, target: str, schedule: object) -> dict[str, str]:
    """Build the kernel that stand-ins copy, and return the environment that they need."""
    source = Builder().lower(record, target, schedule, ())
    (folder / "source").write_text(source)
    (folder / "code").write_bytes(Builder().compile(target, source, True).code)
    (folder / "counts").mkdir()
    return {COUNTS_VARIABLE: str(folder / "counts")}


class Usage(NamedTuple):
    """What a job has done and used. Its writer is this process, and its search processes are the children."""

    calls: int
    seconds: float
    writer_seconds: float
    search_seconds: float
    writer_megabytes: float
    search_megabytes: float


def measure(work: Callable[[], object]) -> Usage:
    """Return the counts and CPU seconds that some work adds, and the memory at its end."""
    before = _usage()
    work()
    after = _usage()
    return Usage(*(end - start for start, end in zip(before[:4], after[:4], strict=True)), *after[4:])


@contextmanager
def searches_held_to(cores: float) -> Iterator[None]:
    """Stop each search process whenever it has had more than its share of a core."""

    def throttle() -> None:
        start, before = time.perf_counter(), {pid: _of(pid)[0] for pid in pids}
        while not has_ended.wait(0.01):
            for pid in pids:
                is_ahead = _of(pid)[0] - before[pid] > cores * (time.perf_counter() - start)
                os.kill(pid, signal.SIGSTOP if is_ahead else signal.SIGCONT)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    pids, has_ended = _search_processes(), Event()
    with ThreadPoolExecutor() as threads:
        throttling = threads.submit(throttle)
        try:
            yield
        finally:
            has_ended.set()
        throttling.result()


def _search_processes() -> list[int]:
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return [int(pid) for pid in children if b"scheduler.driver" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def _usage() -> Usage:
    searches = map(_of, _search_processes())
    calls = sum(file.stat().st_size for file in Path(os.environ[COUNTS_VARIABLE]).iterdir())
    (writer_seconds, writer_size), (search_seconds, search_size) = (
        _of(os.getpid()),
        map(sum, zip(*searches, strict=True)),
    )
    return Usage(calls, time.perf_counter(), writer_seconds, search_seconds, writer_size, search_size)


def _of(pid: int) -> tuple[float, float]:
    """Return a process's CPU seconds and resident megabytes."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * os.sysconf("SC_PAGESIZE") / 1e6
