"""Starting Ray's nodes, and using their job server as an operator would."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

from cinn_ray.scheduler.environment import ray_environment
from tests.scheduler.cluster import python_without_cinn_ray

RAY_PORT, HTTP_PORT = 6379, 8265
PATIENCE_SECONDS = 900
# All nodes share this machine's cores, so their processes may start far more slowly than Ray expects.
_SLOW_STARTS = {
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
}


def say(text):
    print(time.strftime("%H:%M:%S"), text, flush=True)


class Cluster:
    """Nodes that lack cinn-ray, and the commands of a client that has only HTTP and a token."""

    def __init__(self, folder, head_address, cleanup):
        self._head, self._cleanup, self._folder = head_address, cleanup, folder
        self._python, _ = python_without_cinn_ray(folder / "python")
        self._token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._url = f"http://{head_address}:{HTTP_PORT}"

    def start_node(self, address, folder, prefix=(), seen_as=None, environment=None, **parameters):
        """Return the node's id. Its files are in `folder`, which its processes may know by another path."""
        home, is_head = str(seen_as or folder), address == self._head
        variables = ray_environment(folder, embedded=True) | self._token | _SLOW_STARTS
        del variables["PYTHONPATH"]
        variables |= {"HOME": home, "TMPDIR": home, "PATH": f"{self._python.parent}{os.pathsep}{os.environ['PATH']}"}
        parameters |= {"node_ip_address": address, "temp_dir": f"{home}/ray"}
        if is_head:
            parameters |= {"gcs_server_port": RAY_PORT, "dashboard_host": address, "dashboard_port": HTTP_PORT}
        else:
            parameters |= {"gcs_address": f"{self._head}:{RAY_PORT}"}
        with (folder / "node.log").open("w") as log:
            node = subprocess.Popen(
                [*prefix, self._python, "-P", Path(__file__).with_name("ray_node.py"), json.dumps(parameters)],
                env=variables | (environment or {}),
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._cleanup.enter_context(node)
        node_id = node.stdout.readline().strip()
        assert node_id, (folder / "node.log").read_text()
        return node_id

    def nodes(self):
        """Ray's record of each node that has ever joined, by its id."""
        headers = {"Authorization": f"Bearer {self._token['RAY_AUTH_TOKEN']}"}
        with urlopen(Request(f"{self._url}/api/v0/nodes?detail=1", headers=headers), timeout=120) as answer:
            return {node["node_id"]: node for node in json.load(answer)["data"]["result"]["result"]}

    def command(self, *arguments, **options):
        """Start a cinn-ray command on this machine."""
        environment = os.environ | self._token | {"RAY_API_SERVER_ADDRESS": self._url}
        return subprocess.Popen([sys.executable, "-m", "cinn_ray", *map(str, arguments)], env=environment, **options)

    def ask(self, *arguments):
        with self.command(*arguments, "--json", stdout=subprocess.PIPE) as process:
            answer = process.stdout.read()
        assert process.returncode == 0
        return json.loads(answer)

    def submit(self, job_file, db):
        log = self._folder / f"{secrets.token_hex(4)}.log"
        with log.open("w") as output:
            process = self.command("submit", job_file, "--db", db, "--wait", stdout=output, stderr=output)
        self._cleanup.callback(process.kill)
        return SubmittedJob(process, log)


class SubmittedJob:
    """A job, and the `submit --wait` that follows it."""

    def __init__(self, process, log):
        self._process, self._log = process, log
        self.id = self.wait_for("the job is accepted", self._find_id)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, what, look, every=0.5):
        """Return the first true result of `look`, which must come while the job runs."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := look()):
            assert self._process.poll() is None, f"The job ended before {what}:\n{self.log}"
            assert time.monotonic() < deadline, f"Waited in vain until {what}:\n{self.log}"
            time.sleep(every)
        say(what)
        return found

    def finish(self):
        assert self._process.wait(PATIENCE_SECONDS) == 0, self.log
        say(f"the job has ended:\n{self.log}")

    def _find_id(self):
        return next((line for line in self.log.splitlines() if line.startswith("cinn-ray-")), None)
