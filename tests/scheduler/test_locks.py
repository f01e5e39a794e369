"""The locks that keep jobs out of each other's timings. Each object opens its own files, as a worker's process does."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cinn_ray.scheduler import locks
from cinn_ray.scheduler.locks import WorkerLock


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def can_take(exclusive, gpu=""):
    with WorkerLock(gpu).holding(exclusive) as is_held:
        return is_held


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False), (True, True)])
def test_only_work_that_times_nothing_shares_the_cores(first, second):
    with WorkerLock().holding(first) as is_held:
        assert is_held and can_take(second) == (not first and not second)
    assert can_take(second)


def test_a_gpu_has_one_runner_at_a_time():
    with WorkerLock("GPU-0").holding(exclusive=False):
        assert (can_take(False, "GPU-0"), can_take(False, "GPU-1"), can_take(False)) == (False, True, True)


def test_a_waiting_timing_keeps_new_builds_out_and_then_has_its_turn():
    runner = WorkerLock()
    with ThreadPoolExecutor() as threads, WorkerLock().holding(exclusive=False):
        waiting = threads.submit(runner.reserve, exclusive=True)
        deadline = time.monotonic() + 60
        while can_take(exclusive=False):
            assert time.monotonic() < deadline
        assert not waiting.done()
    with runner.holding(exclusive=True) as is_held:
        assert is_held and not can_take(exclusive=False)


def test_a_reservation_lapses_if_its_job_is_out_of_reach(monkeypatch):
    monkeypatch.setattr(locks, "_RESERVED_SECONDS", 0.05)
    runner = WorkerLock()
    runner.reserve(exclusive=True)
    with WorkerLock().holding(exclusive=False, wait=True), runner.holding(exclusive=True) as is_held:
        assert not is_held


def test_a_killed_worker_leaves_no_lock():
    code = "from cinn_ray.scheduler.locks import *\nwith WorkerLock().holding(True): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        assert not can_take(exclusive=False)
        worker.kill()
    assert can_take(exclusive=True)
