"""The cloud of Ray's autoscaler in check_autoscaler.py. Each instance is a process group on this machine.

An instance has a folder, named after its number and its type, which holds the file `running` until it is terminated.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE


class LocalProvider(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._folder, self._lock = Path(provider_config["folder"]), threading.Lock()
        self._tags = {"head": {TAG_RAY_NODE_KIND: NODE_KIND_HEAD, TAG_RAY_USER_NODE_TYPE: "head"}}
        self._processes = {}

    def non_terminated_nodes(self, tag_filters):
        with self._lock:
            ended = {name for name, process in self._processes.items() if process.poll() is not None}
            for name in ended:
                (self._folder / name / "running").unlink(missing_ok=True)
            return [
                name for name, tags in self._tags.items() if name not in ended and tag_filters.items() <= tags.items()
            ]

    def is_running(self, node_id):
        return node_id in self.non_terminated_nodes({})

    def node_tags(self, node_id):
        return self._tags[node_id]

    def internal_ip(self, node_id):
        return "127.0.0.1"

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        others = dict(resources)
        parameters = {"num_cpus": int(others.pop("CPU")), "num_gpus": int(others.pop("GPU", 0)), "resources": others}
        parameters |= {"gcs_address": self.provider_config["gcs_address"], "node_ip_address": "127.0.0.1"}
        for _ in range(count):
            with self._lock:
                self._launch(tags, parameters, node_config)

    def terminate_node(self, node_id):
        with suppress(ProcessLookupError):
            os.killpg(self._processes[node_id].pid, signal.SIGKILL)

    def _launch(self, tags, parameters, environment):
        kind = tags[TAG_RAY_USER_NODE_TYPE]
        name = f"{len(self._tags):02}-{kind}"
        (folder := self._folder / name).mkdir()
        parameters = parameters | {"temp_dir": str(folder)}  # A node clears out the uploaded jobs that it finds there.
        own = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": kind, "TMPDIR": str(folder)}
        with (folder / "node.log").open("w") as log:
            self._processes[name] = process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("ray_node.py"), json.dumps(parameters)],
                env=os.environ | own | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._tags[name] = dict(tags)
        (folder / "running").write_text(str(process.pid))
