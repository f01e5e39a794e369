"""A real embedded Ray, with candidates that crash and hang."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cinn_ray.scheduler.environment import ray_environment


def test_a_crash_or_a_hang_costs_only_its_candidate():
    with tempfile.TemporaryDirectory(prefix="cinn-", dir="/tmp") as folder:
        command = [sys.executable, str(Path(__file__).with_name("faulty_job.py"))]
        printed = subprocess.check_output(
            command, env=ray_environment(Path(folder), embedded=True), cwd=folder, timeout=240
        )
    result = json.loads(printed.splitlines()[-1])
    assert result["statuses"] == ["tuned", "untuned"]
    assert result["outcomes"] == [
        ["", "crash"],
        ["", "timeout"],
        ["S=257..1024,R=24", "crash"],
        ["S=257..1024,R=24", "timed"],
    ]


def test_the_embedded_ray_is_sealed_and_the_callers_environment_is_not_touched(tmp_path):
    before = dict(os.environ)
    environment = ray_environment(tmp_path, embedded=True)
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["RAY_USAGE_STATS_REPORT_URL"] == "disabled:"
    assert dict(os.environ) == before
