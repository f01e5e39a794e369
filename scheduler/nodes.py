"""A cluster's nodes, what each may do for a job, and which search process owns it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from cinn_ray.scheduler.placement import HardwareRequest

BUILDERS_PER_PROCESS = 128


@dataclass(frozen=True)
class NodeSpec:
    """The workers that a job may have on one node."""

    id: str
    builders: int
    times_cpus: bool  # It has a runner for its cores.
    devices: tuple[tuple[str, int], ...] = ()  # These are the counts of its GPUs, by their Ray resource.
    measuring_names: tuple[str, ...] = ()  # These of the job's names for measuring nodes mean it.
    resources: Mapping[str, float] = field(default_factory=dict, compare=False)  # These are all that Ray counts there.

    @classmethod
    def of(cls, node: Mapping[str, Any], requested: HardwareRequest, has_launchers: bool) -> "NodeSpec":
        """Read an entry of `ray.nodes()`."""
        names = {node["NodeManagerHostname"], node["NodeManagerAddress"]}
        names |= {f"{key}={value}" for key, value in node["Labels"].items()}
        measuring_names = tuple(name for name in requested.measuring_nodes if name in names)
        cpus = int(node["Resources"].get("CPU", 0))
        counts = ((resource, int(node["Resources"].get(resource, 0))) for resource in requested.families)
        return cls(
            node["NodeID"],
            builders=0 if measuring_names else cpus,
            times_cpus=has_launchers and bool(measuring_names if requested.measuring_nodes else cpus),
            devices=tuple((resource, count) for resource, count in counts if count),
            measuring_names=measuring_names,
            resources=node["Resources"],
        )

    @property
    def role(self) -> tuple[bool, bool, tuple[str, ...]]:
        return self.builders > 0, self.times_cpus, tuple(resource for resource, _ in self.devices)


def process_count(nodes: Sequence[NodeSpec], workers: int | None, asked: int | None, cores: int) -> int:
    """Return how many search processes these nodes call for, on a machine with so many cores.

    Each needs a node to build on, and one of each sort that times.
    """
    builders = min(sum(node.builders for node in nodes), workers or math.inf)
    sorts = Counter(sort for node in nodes for sort in ["CPU"] * node.times_cpus + [name for name, _ in node.devices])
    wanted = asked or min(math.ceil(builders / BUILDERS_PER_PROCESS), cores)
    return int(max(min(wanted, builders, sum(node.builders > 0 for node in nodes), *sorts.values()), 1))


def deal(nodes: Sequence[NodeSpec], count: int, owners: Mapping[str, int]) -> dict[str, int]:
    """Return the process of each node, with like nodes spread evenly. A node stays with its owner where it can."""
    # Builders' nodes are dealt first, so that each process has one.
    ordered = sorted(nodes, key=lambda node: node.role, reverse=True)
    room = Counter((node.role, process) for node, process in zip(ordered, cycle(range(count)), strict=False))
    dealt = {}
    for node in sorted(ordered, key=lambda node: -node.builders):
        if room[node.role, owner := owners.get(node.id, -1)] > 0:
            dealt[node.id] = owner
            room[node.role, owner] -= 1
    for node in sorted(ordered, key=lambda node: -node.builders):
        if node.id not in dealt:
            dealt[node.id] = process = max(range(count), key=lambda process: room[node.role, process])
            room[node.role, process] -= 1
    return dealt


def split_workers(workers: int | None, builders: Sequence[int]) -> list[int]:
    """Return each process's share of the job's builders, given how many its nodes have room for."""
    shares = [0] * len(builders)
    left = min(workers or sum(builders), sum(builders))
    for done, process in enumerate(sorted(range(len(builders)), key=lambda process: builders[process])):
        shares[process] = min(builders[process], math.ceil(left / (len(builders) - done)))
        left -= shares[process]
    return shares
