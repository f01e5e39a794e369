"""Starts one Ray node with the parameters that it is given as JSON, says so, and keeps it until its input ends.

`ray start` would find the node's address by asking for a route to a public name server.
"""

import json
import os
import sys
from pathlib import Path

assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists(), "Ray would call out to the network"

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What Ray prints goes to the log.

from ray._private.node import Node  # noqa: E402
from ray._private.parameter import RayParams  # noqa: E402

parameters = RayParams(object_store_memory=80 << 20, include_log_monitor=False, **json.loads(sys.argv[1]))
node = Node(parameters, head=parameters.gcs_address is None)
print(node.node_id, file=answers, flush=True)
sys.stdin.read()
