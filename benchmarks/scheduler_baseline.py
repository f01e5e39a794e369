"""The stand-in job of `benchmarks.scheduler calls`, for release 0.1.0, whose checkout must be on the path.

python scheduler_baseline.py GROUPS BUILDERS DB
"""

import json
import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import stand_ins

from benchmarks.scheduler import RANGES, TARGET, layer_norms
from cinn_ray.backends.registry import backend_for
from cinn_ray.coordinator import Coordinator
from cinn_ray.job import Job
from cinn_ray.scheduler.client import RayJob, Setup
from cinn_ray.scheduler.placement import Wants, place_targets
from cinn_ray.storage.connection import Database
from cinn_ray.storage.leases import Leases
from cinn_ray.work import find_work

# That release has no setting for the runner's class, but its search process imports the builder's module.
if pool := sys.modules.get("cinn_ray.scheduler.pool"):
    pool.CpuRunner = stand_ins.SleepingRunner


class SleepingBuilder(stand_ins.SleepingBuilder):
    pass


def main(groups: int, builders: int, db: str, folder: Path) -> None:
    from scheduler_baseline import SleepingBuilder  # Workers can import it by this name.

    warm_up, demands = layer_norms(builders, first=-builders), layer_norms(groups)
    info = demands[0].info
    os.environ |= stand_ins.prepare(folder, info.text, TARGET, backend_for(TARGET).generic)
    job, database = Job((), RANGES, (TARGET,)), Database(db)
    setup = Setup(Wants([TARGET]), {"stand-in": b""}, workers=builders, builder=SleepingBuilder)
    with RayJob(setup) as ray_job, Leases(database) as leases:
        placements = place_targets(setup.wants, ray_job.start())
        for some in (warm_up, demands):
            works = find_work(some, placements, job, database)
            coordinator = Coordinator(job, database, ray_job, math.inf, lambda *_: None)
            usage = stand_ins.measure(partial(coordinator.run, works, leases))
            assert all(work.made and not work.missing for work in works), {work.failure for work in works}
    print(json.dumps(usage))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Path(temporary))
