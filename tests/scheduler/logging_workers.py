"""Stand-in workers that only sleep, and note when and where each call ran."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import ray

from benchmarks.stand_ins import COUNTS_VARIABLE, SleepingBuilder, SleepingRunner


@contextmanager
def logged(method):
    start = time.monotonic()
    yield
    job = ray.get_runtime_context().get_job_id()
    call = {"method": method, "job": job, "machine": os.environ["TMPDIR"], "start": start, "end": time.monotonic()}
    with Path(os.environ[COUNTS_VARIABLE]).with_name("calls").open("a") as log:
        log.write(json.dumps(call) + "\n")


class LoggingBuilder(SleepingBuilder):
    def lower(self, record, target, schedule, disabled):
        if repr(schedule) in disabled:  # A test names a deadly schedule in place of a pass.
            os._exit(1)
        with logged("lower"):
            return super().lower(record, target, schedule, disabled)


class LoggingRunner(SleepingRunner):
    def perform(self, device, method, arguments):
        with logged(method.__name__):
            time.sleep(0.002)
            return super().perform(device, method, arguments)
