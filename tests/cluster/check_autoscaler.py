"""`make autoscaler-check`: jobs under Ray's own autoscaler, whose nodes are processes here, with emulated GPUs.

Ray's `AutoscalingCluster` would do the same, but it runs `ray stop --force` and needs a file that the wheel lacks.
"""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import tests.emulator
from tests.cluster.jobs import PATIENCE_SECONDS, RAY_PORT, Cluster, say
from tests.scheduler.test_faults import assert_every_kernel_serves, rows_of, write_job

# Each has its resources, and the variables of its processes. Ray prefers the l4 to the h100 where either would do.
NODE_TYPES = {
    "small": ({"CPU": 1}, {}),
    "large": ({"CPU": 2}, {}),
    "l4": ({"CPU": 1, "GPU": 1, "accelerator_type:L4": 1}, {"EMULATED_GPUS": "Emulated L4:8.9"}),
    "h100": (
        {"CPU": 2, "GPU": 2, "accelerator_type:H100": 1},
        {"EMULATED_GPUS": "Emulated H100:9.0,Emulated H100:9.0"},
    ),
}
IDLE_SECONDS = 30
WIDTHS = (8, 12)


def autoscaling_config(folder):
    """Every type may have several nodes, so that a job that asks for too many gets them."""
    types = {
        name: {"resources": resources, "node_config": variables, "max_workers": 3}
        for name, (resources, variables) in NODE_TYPES.items()
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "check",
        "provider": {
            "type": "external",
            "module": "local_provider.LocalProvider",
            "folder": str(folder),
            "gcs_address": f"127.0.0.1:{RAY_PORT}",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": types | {"head": {"resources": {}, "node_config": {}, "max_workers": 0}},
        "head_node_type": "head",
        "max_workers": 8,
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "file_mounts": {},
        "cluster_synced_files": [],
    } | {f"{name}_commands": [] for name in commands}


class Cloud:
    """The instances that the autoscaler launches from now on, as local_provider.py records them."""

    def __init__(self, folder):
        self._folder, self._earlier = folder, set(folder.iterdir())
        assert not self.running

    @property
    def launched(self):
        """Their types, the oldest first."""
        return [path.name.partition("-")[2] for path in sorted(set(self._folder.iterdir()) - self._earlier)]

    @property
    def running(self):
        return list(self._folder.glob("*/running"))

    def preempt_all(self):
        for path in self.running:
            os.killpg(int(path.read_text()), signal.SIGKILL)

    def await_no_workers(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.running:
            assert time.monotonic() < deadline, f"These nodes stay: {self.running}"
            time.sleep(1)
        time.sleep(5)  # A request that had outlived its job would bring another node.
        assert not self.running
        say(f"the cluster has shrunk to its head, after these nodes: {self.launched}")


@pytest.fixture(scope="module")
def cluster(folder, cleanup, postgres_server, stand_in_driver):
    """A head without CPUs."""
    (folder / "cloud").mkdir()
    (config := folder / "autoscaling.json").write_text(json.dumps(autoscaling_config(folder / "cloud")))
    paths = Path(tests.emulator.__file__).with_name("startup"), Path(__file__).parent
    environment = {
        "PGPASSWORD": postgres_server.password,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "RAY_enable_autoscaler_v2": "1",  # As `ray start` has it.
        "RAY_CLOUD_INSTANCE_ID": "head",
        "RAY_NODE_TYPE_NAME": "head",
        "AUTOSCALER_UPDATE_INTERVAL_S": "2",
    }
    cluster = Cluster(folder, "127.0.0.1", cleanup)
    cluster.start_node(
        "127.0.0.1", folder, environment=environment, num_cpus=0, num_gpus=0, autoscaling_config=str(config)
    )
    return cluster


@pytest.fixture
def cloud(cluster, folder):
    return Cloud(folder / "cloud")


@pytest.fixture
def submit(cluster, tmp_path, postgres_url):
    def submit(settings, widths=WIDTHS):
        file = write_job(tmp_path, widths, extra=f"trials = 1\nwait = {PATIENCE_SECONDS}\n{settings}")
        return cluster.submit(file, postgres_url)

    return submit


def assert_tuned_on_the_h100(db):
    tuned = [(row["target"], row["device"]) for row in rows_of(db) if row["status"] == "tuned"]
    assert tuned == [("cuda:sm_90", "Emulated H100")] * 2 * len(WIDTHS)


def test_a_job_gets_a_node_for_its_threads_and_another_for_its_builders(cloud, submit, postgres_url):
    widths = range(8, 32, 4)
    submit("threads = [2]\nworkers = 3", widths).finish()
    cloud.await_no_workers()
    assert cloud.launched == ["large", "small"]
    assert {row["threads"] for row in rows_of(postgres_url) if row["status"] == "tuned"} == {2}
    assert_every_kernel_serves(postgres_url, widths)


def test_a_job_gets_a_gpu_of_its_targets_architecture(cloud, submit, postgres_url):
    submit('targets = ["cuda:sm_90"]').finish()
    cloud.await_no_workers()
    assert cloud.launched == ["h100"]
    assert_tuned_on_the_h100(postgres_url)


def test_a_job_gets_the_gpu_that_it_names_and_another_when_that_is_preempted(cloud, submit, postgres_url):
    job = submit('gpus = ["H100"]')
    job.wait_for("the job has its GPU", lambda: "Building kernels" in job.log, every=0.1)
    assert cloud.launched == ["h100"]
    cloud.preempt_all()
    job.finish()
    cloud.await_no_workers()
    assert [kind for kind in cloud.launched if kind != "small"] == ["h100"] * 2  # Builders may ask first.
    assert_tuned_on_the_h100(postgres_url)
