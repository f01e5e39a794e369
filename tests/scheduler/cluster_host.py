"""Run by cluster.py: holds a cluster, and answers one request a line until its input ends."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists(), "Ray would call out to the network"

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What Ray prints goes to the log.

from ray.cluster_utils import Cluster  # noqa: E402

import psutil  # noqa: E402  # isort: skip  # Importing Ray puts its own copy on the path.

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "dashboard_agent_listen_port": 0}


def answer(value):
    print(json.dumps(value), file=answers, flush=True)


def add(options):
    nodes.append(cluster.add_node(**NODE | options))
    return len(nodes) - 1


def kill(number):
    """Workers lead process groups of their own, so they are found by descent."""
    daemons = [each.process for kind in nodes[number].all_processes.values() for each in kind]
    victims = []
    for daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            if daemon.poll() is None:
                victims += [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children(recursive=True)]
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    for daemon in daemons:
        daemon.wait()


count, port, head = map(json.loads, sys.argv[1:])
cluster, nodes = Cluster(shutdown_at_exit=False), []
try:
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    add(dashboard | {"temp_dir": str(Path.cwd())} | head)
    # As `ray start` does. Without it, Ray gives a job the address of any cluster that runs on this machine.
    Path("ray_current_cluster").write_text(cluster.address)
    for _ in range(count - 1):
        add({})
    answer([cluster.address, f"http://127.0.0.1:{port}"])
    for line in sys.stdin:
        action, argument = json.loads(line)
        answer({"add": add, "kill": kill}[action](argument))
finally:
    for number in reversed(range(len(nodes))):
        kill(number)
