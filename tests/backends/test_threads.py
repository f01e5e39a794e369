import threading
import time
from pathlib import Path

import numpy as np
import pytest

from cinn_ray.backends.cpu import target
from tests.helpers import build, random

V1 = "4:memory:/job\n3:cpu,cpuacct:/job"


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/slice/job", {"slice/cpu.max": "200000 100000", "slice/job/cpu.max": "400000 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, 1),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        (V1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_stay_within_the_affinity_and_every_quota(own, files, threads, tmp_path, monkeypatch):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(target, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(target, "_CGROUPS", tmp_path)
    assert target.available_threads() == threads


def test_idle_workers_go_to_sleep_and_wake_for_the_next_call():
    def running():
        others = (task for task in Path("/proc/self/task").iterdir() if int(task.name) != threading.get_native_id())
        return [task for task in others if (task / "stat").read_text().rpartition(") ")[2].startswith("R")]

    model, x = build("(float[n] x) => (float[n] y) { y = Neg(x) }", threads=3), random(1 << 18)
    for _ in range(2):
        np.testing.assert_array_equal(model.run({"x": x})["y"], -x)
        give_up = time.monotonic() + 30
        while running():
            assert time.monotonic() < give_up
            time.sleep(0.01)
