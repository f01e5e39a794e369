"""Telling an autoscaler what a job lacks.

A task that waits for resources is the one request that Ray withdraws by itself when its job dies.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from cinn_ray.backends.gpu.families import family_of
from cinn_ray.backends.gpu.family import RAY_GPU
from cinn_ray.backends.targets import family_name, is_gpu_target
from cinn_ray.scheduler.nodes import NodeSpec
from cinn_ray.scheduler.placement import HardwareRequest, Resources
from cinn_ray.scheduler.slots import device_options
from cinn_ray.tuning.task import CpuSpec, DeviceSpec

_MAX_CPU_REQUESTS = 256
_NEW_NODE_SECONDS = 120  # A node's runners get so long to say what they can run.
_SLIVER = 0.001  # Requests for so little of a GPU share one, so together they bring one node.
# These are Ray's names for the models of each architecture.
_ACCELERATOR_TYPES = {
    "cuda:sm_75": ("T4",),
    "cuda:sm_80": ("A100", "A100-40G", "A100-80G"),
    "cuda:sm_86": ("A10G",),
    "cuda:sm_89": ("L4", "L40S"),
    "cuda:sm_90": ("H100", "H200", "H20"),
    "cuda:sm_100": ("B200", "GB200"),
    "cuda:sm_103": ("B300", "GB300"),
    "cuda:sm_120": ("RTX-PRO-6000",),
    "hip:gfx908": ("AMD-Instinct-MI100",),
    "hip:gfx90a": tuple(f"AMD-Instinct-MI{model}" for model in ("210", "250X", "250X-MI250")),
    "hip:gfx942": tuple(f"AMD-Instinct-MI{model}" for model in ("300A", "300X-OAM", "300X-HF", "308X", "325X-OAM")),
}


class Request(NamedTuple):
    """What one placeholder asks for: amounts of Ray's resources, on a node with these labels."""

    resources: tuple[tuple[str, float], ...]
    labels: tuple[tuple[str, str], ...] = ()
    number: int = 0  # It tells equal requests apart.

    def fits(self, node: NodeSpec) -> bool:
        """Return whether the node is known to have all that this asks for."""
        return not self.labels and all(node.resources.get(name, 0) >= amount for name, amount in self.resources)


Need = Sequence[Request]  # A node that fits any one of these will do.


@ray.remote(max_retries=0)
def _placeholder() -> None:
    pass


class ResourceRequests:
    """Placeholder tasks, which do nothing but wait for resources where the autoscaler sees them."""

    def __init__(self) -> None:
        self._pending: dict[Request, Any] = {}

    def keep(self, wanted: Iterable[Request]) -> None:
        """Have one task wait for each of these, and none for anything else."""
        wanted = set(wanted)
        for request in self._pending.keys() - wanted:
            ray.cancel(self._pending.pop(request))
        done = set(ray.wait(list(self._pending.values()), num_returns=len(self._pending), timeout=0)[0])
        for request in wanted:
            if request not in self._pending or self._pending[request] in done:
                self._pending[request] = _placeholder.options(**_options(request)).remote()


class NewNodes:
    """The nodes that this job first saw a short while ago.

    Our own actors take such a node's resources before they report its hardware. A placeholder would wait behind them,
    and so bring another node.
    """

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}

    def unmet(self, needs: Iterable[Need], nodes: Sequence[NodeSpec]) -> list[Request]:
        """Take note of the live nodes, and return the requests of the needs that no new one fits."""
        now = time.monotonic()
        self._first_seen = {node.id: self._first_seen.get(node.id, now) for node in nodes}
        new = [node for node in nodes if now - self._first_seen[node.id] < _NEW_NODE_SECONDS]
        return [each for need in needs if not any(it.fits(node) for it in need for node in new) for each in need]


def for_missing_hardware(requested: HardwareRequest, found: Resources) -> Iterator[Need]:
    """Yield a need for each GPU, thread count and measuring node that the job asks for and the cluster lacks."""
    for name in requested.gpus:
        if not any(gpu.is_a(name) for gpu in found.gpus):
            yield _one_of([name])
    for target in () if requested.gpus else filter(is_gpu_target, requested.targets):
        if not any(target in gpu.targets[:1] for gpu in found.gpus):
            yield _one_of(_ACCELERATOR_TYPES.get(target, ()))
        # A cluster need not say which models its types of node have.
        if not any(gpu.family == family_name(target) for gpu in found.gpus):
            yield _any_gpu(family_name(target))
    if requested.measuring_nodes:
        yield from _labelled(found.absent_names)
    elif requested.threads or requested.uses_cpus:
        max_threads = max((cores.threads for cores in found.cores or ()), default=0)
        yield from (_cpus(count) for count in requested.threads or [1] if count > max_threads)


def for_lost_device(device: DeviceSpec, requested: HardwareRequest, found: Resources) -> Iterator[Need]:
    """Yield what would replace a device that calls wait for, after its nodes have died or been scaled away."""
    if isinstance(device, CpuSpec):
        yield from _labelled(found.absent_names) if requested.measuring_nodes else [_cpus(device.threads or 1)]
    else:
        yield _one_of(filter(device.is_a, requested.gpus or _ACCELERATOR_TYPES.get(device.targets[0], ())))
        if not requested.gpus:
            yield _any_gpu(device.family)


def for_more_builders(count: int, nodes: Sequence[NodeSpec]) -> list[Request]:
    """Return a request for each of so many more CPUs."""
    measuring = [node.id for node in nodes if node.measuring_names]  # Their CPUs look free to Ray.
    labels = (("ray.io/node-id", f"!in({','.join(measuring)})"),) if measuring else ()
    return [Request((("CPU", 1),), labels, number) for number in range(min(count, _MAX_CPU_REQUESTS))]


def _one_of(accelerator_types: Iterable[str]) -> Need:
    return [Request(((RAY_GPU, _SLIVER), (f"accelerator_type:{name}", _SLIVER))) for name in accelerator_types]


def _any_gpu(family: str) -> Need:
    return [Request(((family_of(family).ray_resource, _SLIVER),))]


def _cpus(count: int) -> Need:
    return [Request((("CPU", count),))]


def _labelled(names: Iterable[str]) -> list[Need]:
    """Return a need for each name that is a label. An autoscaler can bring no node with a given name or address."""
    labels = (name.partition("=") for name in names if "=" in name)
    return [[Request((("CPU", 1),), ((key, value),))] for key, _, value in labels]


def _options(request: Request) -> Mapping[str, Any]:
    amounts = dict(request.resources)
    return {"num_cpus": amounts.pop("CPU", 0), "label_selector": dict(request.labels)} | device_options(amounts)
