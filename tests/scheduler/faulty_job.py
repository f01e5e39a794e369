"""Run by test_actors.py, in the environment that keeps Ray on loopback."""

import json
import math
import os
import platform
import sys
import threading
from pathlib import Path

assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists(), "Ray would call out to the network"

import ray  # noqa: E402

from cinn_ray.backends.cpu.compiler import compile_launcher  # noqa: E402
from cinn_ray.scheduler import driver  # noqa: E402
from cinn_ray.scheduler.messages import Setup  # noqa: E402
from cinn_ray.scheduler.placement import HardwareRequest  # noqa: E402
from cinn_ray.scheduler.pool import ActorPool  # noqa: E402
from cinn_ray.scheduler.sources import abridge, unabridge  # noqa: E402
from cinn_ray.tuning.builder import Builder  # noqa: E402
from cinn_ray.tuning.search import tune  # noqa: E402
from tests.tuning.test_gpu_search import GPU_ENTRY, make_gpu_task  # noqa: E402
from tests.tuning.test_search import ENTRY, make_task  # noqa: E402

HANG = "for (volatile int ever = 1; ever;);"
on_gpu = sys.argv[1] == "cuda"
if on_gpu:  # The generic kernel, the default and CINN's come first.
    faults = iter(["", "", "", "out0[1L << 44] = 0;", HANG, "if (d0_wide > 600) out0[1L << 44] = 0;"])
else:
    faults = iter(["", "__builtin_trap();", HANG, "if (d0 > 600) __builtin_trap();"])
entry = GPU_ENTRY if on_gpu else ENTRY


class FaultyPool(ActorPool):
    def build(self, method, calls, deadline=math.inf):
        if method is Builder.compile:
            sources = [(target, unabridge(source)) for target, source, _ in calls]
            calls = [(to, abridge(source.replace(entry, next(faults, "") + entry)), False) for to, source in sources]
        return super().build(method, calls, deadline)


setup = Setup(
    HardwareRequest([sys.argv[1]]),
    {} if on_gpu else {platform.machine(): compile_launcher()},
    workers=1,
    call_seconds=15,
)
driver.start_ray(setup)
pool = FaultyPool(setup)
threading.Thread(target=pool.serve, daemon=True).start()
result = tune((make_gpu_task if on_gpu else make_task)(trials=4), pool)
outcomes = sorted({(trial.bucket, trial.outcome) for trial in result.trials})
Path("result.json").write_text(
    json.dumps({"statuses": [kernel.status for kernel in result.kernels], "outcomes": outcomes})
)
ray.shutdown()
os._exit(0)
