"""Telling an autoscaler what a job lacks.

A task that waits for resources is the one request that Ray withdraws by itself when its job dies.
"""

from collections.abc import Sequence
from typing import Any

import ray

from cinn_ray.scheduler.nodes import NodeSpec
from cinn_ray.scheduler.placement import HardwareRequest, Resources
from cinn_ray.scheduler.slots import device_options

_MAX_CPU_REQUESTS = 256


@ray.remote(max_retries=0)
def _placeholder() -> None:
    pass


class ResourceRequests:
    """Placeholder tasks, which do nothing but wait for resources where the autoscaler sees them."""

    def __init__(self) -> None:
        self._pending: dict[object, Any] = {}

    def keep(self, wanted: dict[object, dict[str, Any]]) -> None:
        """Have one task wait for each of these sets of options, and none for anything else."""
        for key in self._pending.keys() - wanted.keys():
            ray.cancel(self._pending.pop(key))
        done = set(ray.wait(list(self._pending.values()), num_returns=len(self._pending), timeout=0)[0])
        for key, options in wanted.items():
            if key not in self._pending or self._pending[key] in done:
                self._pending[key] = _placeholder.options(**options).remote()


def for_missing_hardware(requested: HardwareRequest, found: Resources) -> dict[object, dict[str, Any]]:
    """Return a placeholder's options for each GPU and thread count that the job asks for and the cluster lacks."""
    gpu = {"num_cpus": 0, "num_gpus": 1}
    wanted: dict[object, dict[str, Any]] = {
        name: gpu | {"accelerator_type": name}
        for name in requested.gpus
        if not any(each.is_a(name) for each in found.gpus)
    }
    if not requested.gpus:
        for resource, families in requested.families.items():
            if not any(each.family in families for each in found.gpus):
                wanted[resource] = {"num_cpus": 0} | device_options({resource: 1})
    if requested.measuring_nodes:
        # An autoscaler can bring a node with a label, but none with a given name or address.
        labels = (name.partition("=") for name in found.absent_names if "=" in name)
        wanted |= {(key, value): {"num_cpus": 1, "label_selector": {key: value}} for key, _, value in labels}
    elif requested.threads or requested.uses_cpus:
        max_threads = max((cores.threads for cores in found.cores or ()), default=0)
        wanted |= {count: {"num_cpus": count} for count in requested.threads or [1] if count > max_threads}
    return wanted


def for_more_builders(count: int, nodes: Sequence[NodeSpec]) -> dict[object, dict[str, Any]]:
    """Return the options of a placeholder for each of so many more CPUs."""
    options: dict[str, Any] = {"num_cpus": 1}
    if measuring := [node.id for node in nodes if node.measuring_names]:  # Their CPUs look free to Ray.
        options["label_selector"] = {"ray.io/node-id": f"!in({','.join(measuring)})"}
    return dict.fromkeys(range(min(count, _MAX_CPU_REQUESTS)), options)
