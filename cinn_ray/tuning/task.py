"""The records that go to a search and come back from it: a task, its device and buckets, and its result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from cinn_ray.backends.cpu.features import usable_features
from cinn_ray.backends.cpu.target import available_threads, device_model, is_emulated, runnable_targets
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.formats.records import Binary, Check, Hardware, KernelRecord, Point, Trial
from cinn_ray.fusion.info import FusionInfo

Winners: TypeAlias = Mapping[str, dict[str, Any]]  # It maps a bucket's label to its winning schedule, as stored.


@dataclass(frozen=True)
class CpuSpec:
    """What a task needs of a CPU runner."""

    target: str
    threads: int = 0  # 0 means all that the node has.
    is_emulated: bool = False  # Kernels are then checked there, and never timed.
    features: frozenset[str] = frozenset()  # Kernels may use these optional instructions.
    model: str = ""  # Times compare only on one model of processor. If none is named, any will do.
    # The task's model reads so many bytes of constant matrices in a call. Any runner can keep them as cold as that.
    weight_bytes: int = field(default=0, compare=False)
    uses_cores: ClassVar = True

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.model, self.features, self.threads)

    def __str__(self) -> str:
        return f"node for {self.target} with {self.hardware}" if any(self.hardware) else f"node for {self.target}"


DeviceSpec: TypeAlias = Gpu | CpuSpec  # It says what a runner must have. Any device that matches will do.


@dataclass(frozen=True)
class CpuCapabilities:
    """A node's processor: the targets that it can run, its threads, its usable features and its model."""

    targets: tuple[str, ...]
    threads: int
    is_emulated: bool = False
    features: frozenset[str] = frozenset()
    model: str = ""

    @classmethod
    def here(cls) -> "CpuCapabilities":
        targets = tuple(target.name for target in runnable_targets())
        return cls(targets, available_threads(), is_emulated(), usable_features(), device_model())

    def can_run(self, device: CpuSpec) -> bool:
        return (
            device.target in self.targets
            and device.threads <= self.threads
            and device.is_emulated == self.is_emulated
            and device.features <= self.features
            and device.model in ("", self.model)
        )


def can_serve(capabilities: object, device: DeviceSpec) -> bool:
    """Return whether a runner that reports these capabilities can take calls for a device."""
    if isinstance(device, CpuSpec):
        return isinstance(capabilities, CpuCapabilities) and capabilities.can_run(device)
    return capabilities == device


@dataclass(frozen=True)
class BucketRequest:
    """A bucket that needs a kernel, and the shapes (points) at which its candidates are timed."""

    label: str
    points: tuple[Point, ...]
    fits_memory: bool  # If not, the points say how large the bucket is and are never run.
    calls: float = 0.0  # It runs so often in one call of a model, on average over the shapes that the job names.
    smallest: Point | None = None  # This is the group's smallest shape in the job's ranges, in any bucket.


@dataclass(frozen=True)
class History:
    """What earlier jobs found in one bucket."""

    winner: KernelRecord  # Its binary is left out.
    is_current: bool  # The winner's status and times hold for this revision and hardware.
    rebuild_only: bool  # The winner is only to be built again: it is pinned, or had all the trials that are required.
    spent: int  # The bucket has had so many trials on this hardware.
    wants_trials: bool  # The job requires more than that.
    lacked_features: bool = False  # Its job lacked features that give this runner another default.
    trials: tuple[Trial, ...] = ()  # Only those of this revision and hardware are here.


@dataclass(frozen=True)
class Task:
    """One group to build and tune for one target, with all that the search needs from the database."""

    record: str  # This is the FusionInfo's text.
    target: str
    device: DeviceSpec | None  # It is None if no worker can run the target.
    needs_generic: bool
    check_points: tuple[Point, ...]  # Kernels are compared with the reference at these small shapes.
    buckets: tuple[BucketRequest, ...] = ()
    trials: int = 0
    seconds: float = math.inf  # Buckets that the search does not reach in this time get no kernel from it.
    generic: Binary | None = None  # If the generic kernel is stored, it comes with its source.
    stored_winners: Winners = field(default_factory=dict)
    history: Mapping[str, History] = field(default_factory=dict)  # The keys are buckets' labels.
    out_of_range: tuple[str, ...] = ()  # These damaged buckets are only built again, from their history.
    hints: Winners = field(default_factory=dict)  # These won in groups with the same ops.
    disabled: tuple[str, ...] = ()  # These optional passes are left out.
    unchecked: tuple[Binary, ...] = ()  # A task with these stored binaries only checks them.
    failures: Mapping[str, str] = field(default_factory=dict)  # Binaries that failed a check have their faults here.
    has_probe: bool = False  # The group's probe is already stored.

    @property
    def info(self) -> FusionInfo:
        return FusionInfo(self.record)

    @property
    def features(self) -> frozenset[str]:
        """The optional instructions that its kernels may use. Without a runner there are none."""
        return self.device.features if isinstance(self.device, CpuSpec) else frozenset()


@dataclass(frozen=True)
class TaskResult:
    """The rows that a task leaves to be stored, or in `failure` the reason why its group has none."""

    kernels: tuple[KernelRecord, ...] = ()
    trials: tuple[Trial, ...] = ()
    candidates_tried: int = 0
    failure: str = ""
    checks: Mapping[str, Check] = field(default_factory=dict)  # The keys are hashes of binaries.
    probe: bytes = b""
