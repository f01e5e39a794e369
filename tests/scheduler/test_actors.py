"""Real Ray: candidates that crash and hang."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cinn_ray.scheduler.environment import ray_environment
from tests.helpers import EXHAUSTIVE


def run_sealed(script, *arguments):
    with tempfile.TemporaryDirectory(prefix="cinn-", dir="/tmp") as folder:
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        environment = ray_environment(Path(folder), embedded=True)
        subprocess.run(command, env=environment, cwd=folder, timeout=300, check=True)
        return json.loads(Path(folder, "result.json").read_text())


@pytest.mark.parametrize("device", ["cpu", "cuda"] if EXHAUSTIVE else ["cpu"])
def test_a_crash_or_a_hang_costs_only_its_candidate(device, request):
    for fixture in ("emulator", "pycuda") if device == "cuda" else ():
        request.getfixturevalue(fixture)
    result = run_sealed("faulty_job.py", device)
    assert result["statuses"] == ["tuned", "untuned"]
    assert result["outcomes"] == [
        ["", "crash"],
        ["", "timeout"],
        ["S=257..1024,R=40", "crash"],
        ["S=257..1024,R=40", "timed"],
    ]


def test_the_embedded_ray_is_sealed_and_the_callers_environment_is_not_touched(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "secret")
    before = dict(os.environ)
    environment = ray_environment(tmp_path, embedded=True)
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["RAY_USAGE_STATS_REPORT_URL"] == "disabled:"
    assert environment.keys().isdisjoint({"PGPASSWORD", "CINN_RAY_DB"})
    assert dict(os.environ) == before
