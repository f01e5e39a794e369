"""Starts one Ray node with the parameters that it is given as JSON, says so, and keeps it until its input ends.

`ray start` would find the node's address by asking for a route to a public name server.
"""

import json
import os
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists(), "Ray would call out to the network"

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What Ray prints goes to the log.

from ray._private.node import Node  # noqa: E402
from ray._private.parameter import RayParams  # noqa: E402


class PatientNode(Node):
    """A raylet dies unless it knows its agents' ports within 15 s, and on a busy machine they take longer to start."""

    def start_raylet(self, *arguments, **options):
        # The other ports are on its command line. It reads this one from the file that the agent will write.
        file = Path(self.get_session_dir_path(), f"dashboard_agent_listen_port_{self.node_id}")
        file.write_text(str(self.dashboard_agent_listen_port))
        super().start_raylet(*arguments, **options)


with ExitStack() as listeners:
    ports = {
        f"{name}_port": listeners.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        for name in ("dashboard_agent_listen", "metrics_agent", "metrics_export", "runtime_env_agent")
    }
parameters = RayParams(object_store_memory=80 << 20, include_log_monitor=False, **ports, **json.loads(sys.argv[1]))
node = PatientNode(parameters, head=parameters.gcs_address is None)
for _ in range(300 if node.head else 0):  # The job server takes no job before this agent listens.
    with socket.socket() as probe:
        if not probe.connect_ex((node.node_ip_address, ports["dashboard_agent_listen_port"])):
            break
    time.sleep(1)
print(node.node_id, file=answers, flush=True)
sys.stdin.read()
