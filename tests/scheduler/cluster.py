"""A real Ray cluster on loopback, with a job server and token authentication, for tests to submit to and to break."""

import json
import os
import secrets
import select
import signal
import site
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

from cinn_ray.scheduler.environment import ray_environment
from tests.helpers import free_port

_ANSWER_SECONDS = 180


class LocalCluster:
    """Node 0 is the head. The others are numbered in the order in which they were added."""

    def __init__(self, child, folder, site_packages, environment):
        self._child = child
        self.folder = folder  # Ray's logs are under session_latest/logs.
        self.site_packages = site_packages  # Links to this Python's packages. Without its link, the nodes lack one.
        self.token = environment["RAY_AUTH_TOKEN"]
        # What a client adds to its own environment, to use the job server or to join the cluster on loopback.
        self.client_environment = {
            name: value for name, value in environment.items() if name.startswith("RAY_") or name == "HOME"
        }
        self.address, self.dashboard = self._answer()

    def add_node(self, **options):
        """Its number, once it has joined. `options` are those of Ray's `Cluster.add_node`."""
        return self._ask("add", options)

    def add_machine(self, **options):
        """Add a node with its own temporary folder, and so with its own locks, as if it were another machine."""
        return self.add_node(env_vars={"TMPDIR": tempfile.mkdtemp(dir=self.folder)}, **options)

    def kill_node(self, number):
        """SIGKILL its daemons and its workers, as if the machine had lost power."""
        self._ask("kill", number)

    def _ask(self, *request):
        print(json.dumps(request), file=self._child.stdin, flush=True)
        return self._answer()

    def _answer(self):
        is_ready = select.select([self._child.stdout], [], [], _ANSWER_SECONDS)[0]
        line = is_ready and self._child.stdout.readline()
        assert line, (self.folder / "cluster.log").read_text(errors="replace")[-3000:]
        return json.loads(line)


@contextmanager
def running_cluster(nodes=1, environment=None, has_cinn_ray=False, head=None):
    """Nodes of one CPU each. They can import cinn_ray only if a job ships it, or with `has_cinn_ray`.

    `head` has more options for the head node.
    """
    with tempfile.TemporaryDirectory(prefix="cinn-", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "ray").mkdir()
        python, site_packages = python_without_cinn_ray(folder / "python")
        variables = ray_environment(folder, embedded=True) | {
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_TMPDIR": name,  # Or Ray notes this cluster's address in the machine's own /tmp/ray.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        for unwanted in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", *([] if has_cinn_ray else ["PYTHONPATH"])):
            variables.pop(unwanted, None)
        with (folder / "cluster.log").open("w") as log:
            child = subprocess.Popen(
                [
                    python,
                    Path(__file__).with_name("cluster_host.py"),
                    str(nodes),
                    str(free_port()),
                    json.dumps(head or {}),
                ],
                env=variables | (environment or {}),
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        with child:
            try:
                yield LocalCluster(child, folder, site_packages, variables)
            finally:
                child.stdin.close()  # The order to stop.
                with suppress(subprocess.TimeoutExpired):
                    child.wait(30)
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def python_without_cinn_ray(folder):
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    for source in filter(Path.is_dir, map(Path, site.getsitepackages())):
        for entry in source.iterdir():
            if "cinn_ray" not in entry.name and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python", packages
