"""Matching a job's targets with the devices that can check and time their kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cinn_ray.backends.discovery import tunable_gpus
from cinn_ray.backends.gpu.families import family_of
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.backends.targets import family_name, is_any_gpu, is_gpu_target
from cinn_ray.errors import BuildError, DeviceError
from cinn_ray.formats.records import Hardware
from cinn_ray.tuning.task import CpuCapabilities, CpuSpec, DeviceSpec


@dataclass(frozen=True)
class HardwareRequest:
    """The targets, models of GPU and thread counts that a job asks for."""

    targets: Sequence[str]
    gpus: Sequence[str] = ()  # Each is part of a model's name. If there are none, all models are used.
    threads: Sequence[int] = ()  # If there are none, all the cores of any one node are used.
    wait: float = 0  # Nodes that have this hardware get so many seconds to appear.
    measuring_nodes: Sequence[str] = ()  # These build nothing, and no others time CPU kernels.

    @property
    def uses_gpus(self) -> bool:
        return any(map(is_gpu_target, self.targets))

    @property
    def uses_cpus(self) -> bool:
        return not all(map(is_gpu_target, self.targets))

    @property
    def families(self) -> dict[str, list[str]]:
        """The families of its GPU targets, by the Ray resource that stands for their devices."""
        found = defaultdict(list)
        for name in dict.fromkeys(map(family_name, filter(is_gpu_target, self.targets))):
            found[family_of(name).ray_resource].append(name)
        return found


@dataclass(frozen=True)
class Resources:
    """The hardware that a machine or a cluster's runners have."""

    cores: Sequence[CpuCapabilities] | None  # If no CPU runner was asked, it is None and all targets may run.
    gpus: Sequence[Gpu]
    why_no_gpu: Mapping[str, str] = field(default_factory=dict)  # Families that have no device may say why.
    last_error: str = ""  # It says why a runner could not start.
    is_starting: bool = False  # Some runners have yet to say what they can run.
    may_find_more: bool = False  # Some of those should answer soon, and may have other hardware.
    absent_names: Sequence[str] = ()  # No node has these names, which the job gives to measuring nodes.


@dataclass(frozen=True)
class Placement:
    """A target, and the device on which its kernels are checked and timed, if there is one."""

    target: str
    device: DeviceSpec | None
    why_no_device: str = ""

    @property
    def can_time(self) -> bool:
        return self.device is not None and not self.device.is_emulated

    @property
    def hardware(self) -> Hardware:
        """What its tuned rows are stored under, beside the target."""
        if isinstance(self.device, CpuSpec):
            return self.device.hardware
        return Hardware(self.device.model if self.device else "")

    def without_features(self) -> "Placement":
        if isinstance(self.device, CpuSpec):
            return replace(self, device=replace(self.device, features=frozenset()))
        return self

    def __str__(self) -> str:
        return f"{self.target} on {self.hardware}" if any(self.hardware) else self.target


def local_resources(requested: HardwareRequest) -> Resources:
    """Return this machine's cores, and its GPUs of the requested families."""
    gpus: list[Gpu] = []
    why_no_gpu = {}
    for families in requested.families.values():
        for family in families:
            try:
                gpus += tunable_gpus(family)
            except DeviceError as error:
                why_no_gpu[family] = str(error)
            else:  # Ray cannot tell its GPUs from those of another family.
                why_no_gpu |= dict.fromkeys(
                    families[families.index(family) + 1 :], f"This job uses the GPUs of {family}."
                )
                break
    return Resources([CpuCapabilities.here()], gpus, why_no_gpu)


def place_targets(requested: HardwareRequest, found: Resources) -> list[Placement]:
    """Return a placement for each target, thread count and kind of device. Raise if named hardware is absent."""
    if found.absent_names:
        raise BuildError(
            f"The job names the measuring node {found.absent_names[0]!r}, and no node of the Ray cluster has that host "
            f"name, address or label. `ray list nodes --detail` shows them.{_waited(requested)}"
        )
    if requested.uses_gpus:
        for name in requested.gpus:
            if not any(gpu.is_a(name) for gpu in found.gpus):
                raise DeviceError(
                    f"The job names the GPU {name}. {_gpus_found(found, requested.targets)}{_waited(requested)}"
                )
    placements: list[Placement] = []
    for target in requested.targets:
        if is_gpu_target(target):
            placements += _on_gpus(target, requested, found)
        else:
            placements += _on_cpus(target, requested, found)
    return list(dict.fromkeys(placements))


def _on_cpus(target: str, requested: HardwareRequest, found: Resources) -> Iterator[Placement]:
    nodes = found.cores
    if nodes is not None and not nodes:
        raise BuildError(
            found.last_error or f"The Ray cluster has no node whose CPUs can time kernels.{_waited(requested)}"
        )
    capable = [cores for cores in nodes or () if target in cores.targets]
    if capable and all(cores.is_emulated for cores in capable):
        yield Placement(target, CpuSpec(target, is_emulated=True))
        return
    if nodes and not capable and not requested.threads:
        yield Placement(target, None, f"No worker can run {target}")
        return
    for threads in requested.threads or [0]:
        any_kind = CpuSpec(target, threads)
        kinds = [replace(any_kind, features=it.features, model=it.model) for it in capable if it.can_run(any_kind)]
        if nodes and not kinds:
            most = max((cores.threads for cores in capable), default=0)
            raise BuildError(
                f"The job names {threads} threads, and no node for {target} has over {most}.{_waited(requested)}"
            )
        yield from (Placement(target, device) for device in kinds or [any_kind])


def _on_gpus(target: str, requested: HardwareRequest, found: Resources) -> list[Placement]:
    gpus = [gpu for gpu in found.gpus if gpu.targets and (not requested.gpus or any(map(gpu.is_a, requested.gpus)))]
    if placed := [Placement(gpu.targets[0], gpu) for gpu in gpus if target in (gpu.family, gpu.targets[0])]:
        return placed
    if not is_any_gpu(target):
        return [Placement(target, None, f"{_gpus_found(found, [target])} No worker can run {target}")]
    raise DeviceError(
        f"The target {target} needs a GPU that runs one of its architectures. {_gpus_found(found, [target])} "
        f"To compile without one, name an architecture, as in --target {family_of(target).example}."
    )


def _gpus_found(found: Resources, targets: Sequence[str]) -> str:
    """Return a sentence that lists the GPUs of these targets' families, or says why there are none."""
    families = dict.fromkeys(map(family_name, filter(is_gpu_target, targets)))
    if gpus := [gpu for gpu in dict.fromkeys(found.gpus) if gpu.family in families]:
        return f"The GPUs are {', '.join(map(str, gpus))}."
    reasons = (
        found.why_no_gpu.get(name, f"The Ray cluster has no free {family_of(name).ray_resource}.") for name in families
    )
    return found.last_error or " ".join(dict.fromkeys(reasons))


def _waited(requested: HardwareRequest) -> str:
    """Return the end of an error about absent hardware: how long the job waited, or how to make it wait."""
    return (
        f" None came in {requested.wait:g} s."
        if requested.wait
        else " To wait for an autoscaler, set wait in the job file."
    )
