"""A job's metrics, scraped from a real node on loopback."""

import os
import subprocess
import sys
import time
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cinn_ray import KernelDatabase
from tests.helpers import EXHAUSTIVE, LAYER_NORM, free_port, save
from tests.scheduler.cluster import running_cluster


def scrape(port, token):
    request = Request(f"http://127.0.0.1:{port}/metrics", headers={"Authorization": f"Bearer {token}"})
    with urlopen(request, timeout=60) as answer:
        families = text_string_to_metric_families(answer.read().decode())
        return {sample.name: sample for family in families for sample in family.samples}


@pytest.mark.skipif(not EXHAUSTIVE, reason="It starts a cluster of its own, and waits for Ray's export.")
def test_a_node_exports_the_progress_of_a_job_under_its_id(tmp_path, db):
    port, deadline = free_port(), time.monotonic() + 400
    with running_cluster(has_cinn_ray=True, head={"metrics_export_port": port}) as cluster:
        arguments = [
            save(tmp_path, LAYER_NORM),
            "--dim",
            "n=1..100000",
            "--trials",
            "1000",
            "--db",
            db,
            "--address",
            cluster.address,
        ]
        command = [sys.executable, "-m", "cinn_ray", "warm", *arguments]
        with subprocess.Popen(command, env=os.environ | cluster.client_environment) as job:
            try:
                samples = {}
                while "ray_cinn_job_seconds_left" not in samples:
                    assert job.poll() is None and time.monotonic() < deadline
                    time.sleep(2)
                    samples = scrape(port, cluster.token) if db.exists() else {}
                (listed,) = KernelDatabase(db).jobs()
            finally:
                job.terminate()
    total, done = samples["ray_cinn_job_kernels"], samples["ray_cinn_job_kernels_done"]
    assert (total.labels["job_id"], total.value, listed["status"]) == (listed["id"], listed["total"], "running")
    assert 0 < done.value < total.value and samples["ray_cinn_job_builders"].value == 1
    assert KernelDatabase(db).jobs()[0]["status"] == "stopped"
