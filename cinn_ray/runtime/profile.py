"""What a profile holds, and how its times are taken, whatever the model runs on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, TypedDict

import numpy as np

from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.plan import KernelStep, PartitionSpec, Plan
from cinn_ray.formats.records import Status
from cinn_ray.runtime.dispatch import KernelTable, bucket_of, choose_kernel, find_leaf
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.runtime.host import describe_tuning
from cinn_ray.runtime.slow_path_reasons import Launched, SlowPathReasons

_SECONDS = 0.5
_MIN_PASSES, _MAX_PASSES = 3, 51


class KernelProfile(TypedDict):
    """The stored kernel that a step ran."""

    fusion_hash: str  # This is the leaf's hash, or for the generic kernel the group's.
    bucket: str
    status: Status | Literal["library"]
    revision: int
    target: str
    tuned_on: str | None
    pinned: bool
    tuned_time_us: float | None


class StepProfile(TypedDict):
    """The time of one step, and what ran in it. A partition has `ops` but no group, bucket or kernel."""

    step: int
    time_us: float
    share: float
    ops: str
    group: str | None
    bucket: str | None
    kernel: KernelProfile | None
    library: str | None  # The kernel called this library.
    failed_guards: list[str]


class Profile(TypedDict):
    call_us: float
    steps: list[StepProfile]


@dataclass(frozen=True)
class Measurement:
    """What an executor found when it timed each step of a plan."""

    input_shapes: Sequence[tuple[int, ...]]
    times_us: Sequence[float]
    launched: Mapping[int, Launched]  # On a GPU, this has what was launched for each step's number.


def median_times(one_pass: Callable[[], Sequence[float]]) -> list[float]:
    """Repeat a pass that times each of some steps, and return each step's median.

    Whole passes are repeated, since a step that was repeated alone would find all its data in the cache.
    """
    one_pass()  # This faults in fresh memory, and wakes the threads.
    passes: list[Sequence[float]] = []
    deadline = perf_counter() + _SECONDS
    while len(passes) < _MIN_PASSES or (len(passes) < _MAX_PASSES and perf_counter() < deadline):
        passes.append(one_pass())
    return [_median(times) for times in zip(*passes, strict=True)]


def _median(values: Sequence[float]) -> float:
    """Return the median. Importing `statistics` for it would slow every `load`."""
    return float(np.median(values))


def time_call(call: Callable[[], object]) -> float:
    """Return the median time of a call in microseconds."""

    def one_pass() -> list[float]:
        start = perf_counter()
        call()
        return [(perf_counter() - start) * 1e6]

    return median_times(one_pass)[0]


def describe_steps(plan: Plan, kernels: KernelTable, measured: Measurement) -> list[StepProfile]:
    """Return each measured step's profile: its time, its kernel, and why it missed any faster code."""
    sizes = compute_sizes(plan, measured.input_shapes)
    reasons, total = SlowPathReasons(plan, measured.input_shapes, sizes, kernels), sum(measured.times_us)
    rows = []
    for number, (step, time_us) in enumerate(zip(plan["steps"], measured.times_us, strict=True)):
        group = step["generic"]["fusion_hash"]
        row = _without_kernel(number, time_us, time_us / total if total else 0.0, kernels[group, GENERIC].ops)
        row["group"], row["bucket"] = group, bucket_of(find_leaf(step, sizes) or step["generic"], sizes)
        row["kernel"] = _describe_kernel(step, sizes, kernels)
        row["failed_guards"] = reasons.failed(step, measured.launched.get(number))
        row["library"] = reasons.library(step, measured.launched.get(number))
        rows.append(row)
    return rows


def describe_partition(partition: PartitionSpec, time_us: float) -> StepProfile:
    return _without_kernel(0, time_us, 0, ", ".join(f"{name} x{count}" for name, count in partition["ops"].items()))


def _without_kernel(number: int, time_us: float, share: float, ops: str) -> StepProfile:
    return StepProfile(
        step=number,
        time_us=time_us,
        share=share,
        ops=ops,
        group=None,
        bucket=None,
        kernel=None,
        library=None,
        failed_guards=[],
    )


def _describe_kernel(step: KernelStep, sizes: Sequence[int], kernels: KernelTable) -> KernelProfile:
    _, row = choose_kernel(step, sizes, kernels)
    return KernelProfile(
        fusion_hash=row.fusion_hash,
        bucket=row.bucket,
        status=row.status,
        revision=row.revision,
        target=row.target,
        tuned_on=describe_tuning(row) or None,
        pinned=row.is_pinned,
        tuned_time_us=row.timing.time_us if row.timing else None,
    )
