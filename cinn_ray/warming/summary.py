"""The summary that a warming job returns: its counts, its failures, and notes on what is slow or unchecked."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cinn_ray.backends.gpu.contraction_space import uses_triton
from cinn_ray.backends.gpu.families import gpu_target
from cinn_ray.backends.gpu.triton.compiler import has_triton
from cinn_ray.backends.targets import CUDA, family_name, is_gpu_target, stored_name
from cinn_ray.errors.quoting import with_margin
from cinn_ray.formats.buckets import lower_edges
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.planning.ranges import ranges_of
from cinn_ray.planning.sampling import DEFAULT_RANGE
from cinn_ray.runtime.partitioned.subplans import split_plan
from cinn_ray.util.units import counted
from cinn_ray.warming.job import Job
from cinn_ray.warming.worklist import WorkItem


@dataclass(frozen=True)
class GroupSummary:
    """What a job did for one group on one target and kind of hardware."""

    fusion_hash: str
    target: str
    ops: str
    uses: int
    kernels: int
    compiled: int
    gain: float | None  # It is default time over tuned time, as a geometric mean over the measured buckets.
    hardware: str  # Its tuned rows are stored under this.
    left: int
    left_buckets: list[str]


@dataclass(frozen=True)
class Summary:
    """What `warm` returns, and what `cinn-ray warm --json` prints."""

    groups: int
    unique_groups: int
    kernels: int
    compiled: int
    cached: int
    failed: int  # It counts the kernels that could not be made, and the models that could not be read.
    left: int  # A dry run would build or tune so many kernels, a check misses them, or the time budget left them.
    trials: int
    seconds: float
    library_ops: dict[str, int]
    dims: dict[str, tuple[int, int]]
    default_dims: list[str]  # These dims were given no range.
    details: list[GroupSummary]
    failures: list[str]
    notes: list[str]
    db: str
    job: str | None = None  # This is its id in `cinn-ray jobs`. A job that had nothing to build has none.


def summarize(
    job: Job,
    models: Sequence[PlannedModel],
    unread: Sequence[str],
    names: Sequence[str],
    worklist: Sequence[WorkItem],
    seconds: float,
    db: str,
    notes: Sequence[str] = (),
) -> Summary:
    """Sum up a job. `unread` has the errors of the models that could not be read, and `names` the dims' names."""
    hashes = [group.unsplit.info.hash for model in models for group in model.groups]
    kernels, compiled = sum(len(work.labels) for work in worklist), sum(len(work.compiled) for work in worklist)
    failed = sum(len(work.missing) for work in worklist if work.failure)
    details = [_summarize_group(work, job) for work in worklist]
    left, is_dry_run = sum(group.left for group in details), job.mode != "build"
    ranges: dict[str, list[tuple[int, int] | None]] = defaultdict(list)  # A model without a range adds None.
    for model in models:
        own = ranges_of(model, job.ranges)
        for name in model.plan["dims"]:
            ranges[name].append(own.get(name))
    notes = [*notes, *_notes(models, worklist, job)]
    if left and not is_dry_run:
        notes.append(
            f"The time budget left {counted(left, 'bucket')} unchanged, or with default schedules. "
            "Run the job again to go on."
        )
    return Summary(
        groups=len(hashes),
        unique_groups=len(set(hashes) if job.cache else hashes),
        kernels=kernels,
        compiled=compiled,
        cached=kernels - compiled - failed - (left if is_dry_run else 0),
        failed=failed + len(unread),
        left=left,
        trials=sum(work.trials for work in worklist),
        seconds=round(seconds, 3),
        library_ops=dict(sum((model.library_ops for model in models), Counter[str]())),
        dims={name: _hull(ends or DEFAULT_RANGE for ends in ranges[name]) for name in names},
        default_dims=[name for name in names if None in ranges[name]],
        details=details,
        failures=[*unread, *(describe_failure(work) for work in worklist if work.failure)],
        notes=notes,
        db=db,
    )


def _hull(ranges: Iterable[tuple[int, int]]) -> tuple[int, int]:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def describe_failure(work: WorkItem) -> str:
    return f"{_name(work)}: {with_margin(work.failure)}"


def _name(work: WorkItem) -> str:
    return f"Group {work.demand.info.hash[:12]} ({work.demand.info.summary}) for {work.placement}"


def _summarize_group(work: WorkItem, job: Job) -> GroupSummary:
    demand, placement = work.demand, work.placement
    gain = statistics.geometric_mean(work.gains.values()) if work.gains else None
    left = [] if work.failure else sorted(work.missing, key=lower_edges)
    return GroupSummary(
        fusion_hash=demand.info.hash,
        target=stored_name(placement.target, job.disabled_passes),
        ops=demand.info.summary,
        uses=demand.uses,
        kernels=len(work.labels),
        compiled=len(work.compiled),
        gain=gain,
        hardware=str(placement.hardware),
        left=len(left),
        left_buckets=left,
    )


def _describe_partitions(model: PlannedModel, job: Job) -> str:
    """Say which of a model's ops run in the fallback library, and what that costs on a GPU."""
    partitions = model.plan["pieces"]
    ops = sum((Counter(partition["ops"]) for partition in partitions), Counter[str]())
    listing = ", ".join(f"{name} x{count}" for name, count in sorted(ops.items()))
    library = partitions[0]["library"]
    text = f"{model.label} has {counted(len(partitions), 'partition')} for {library}, on the CPU: {listing}."
    if any(map(is_gpu_target, job.targets)):
        subplans = [subplan for subplan in split_plan(model.plan) if subplan]
        up = sum(len(subplan.reads) for subplan in subplans)
        down = sum(len(subplan.plan["outputs"]) for subplan in subplans)
        text += f" Each call copies {counted(up, 'tensor')} to a GPU and {down} back."
    return text


def _without_tensor_cores(worklist: Sequence[WorkItem]) -> Iterator[str]:
    """Say for each GPU how many kernels of contractions are plain loops, and why."""
    counts = Counter[tuple[str, str]]()
    for work in (work for work in worklist if work.plain_loops):
        target = work.placement.target
        if not uses_triton(work.demand.info, gpu_target(target)):
            why = "Nothing faster exists for float64, nor for a device whose matrix units we do not use."
            if family_name(target) == CUDA:
                why = (
                    "For float64 and sm_75, only cuBLASLt can be faster, in a GEMM that is tuned on a GPU that has it."
                )
        elif not has_triton():
            why = "Install cinn-ray with its triton extra on the builders, pip install '.[triton]', and warm again."
        else:
            why = "Their Triton kernels were rejected."
        counts[target, why] += len(work.plain_loops)
    for (target, why), count in counts.items():
        yield f"On {target}, matmul or attention is slow in {counted(count, 'bucket')}, as plain loops. {why}"


def _without_valid_shapes(models: Sequence[PlannedModel], worklist: Sequence[WorkItem]) -> Iterator[str]:
    """Name each model that has a group for which the job's ranges reach no bucket."""
    bucketed = {work.demand.info.hash for work in worklist if work.demand.buckets}
    for model in models:
        leaves_by_group = ([leaf.described.info.hash for leaf in group.leaves] for group in model.groups)
        if any(leaves and bucketed.isdisjoint(leaves) for leaves in leaves_by_group):
            yield f"No shape in these ranges is valid for some groups of {model.label}; they got generic kernels only."


def _notes(models: Sequence[PlannedModel], worklist: Sequence[WorkItem], job: Job) -> list[str]:
    """Return a sentence for each thing that the user should know of and that is no failure."""
    placements = dict.fromkeys(work.placement.without_features() for work in worklist if work.made)
    notes = [
        f"{it.why_no_device}, so its kernels were compiled but neither checked nor tuned. "
        "A job or a load on such hardware checks them before they serve."
        for it in placements
        if it.why_no_device
    ]
    emulated = (each for each in placements if each.device and not each.can_time)
    notes += (
        f"Only an emulator runs {each.target} here, so its kernels were checked but not tuned." for each in emulated
    )
    obstacles = sorted({(work.placement.target, reason) for work in worklist for reason in work.obstacles})
    notes += (
        f"A stored {target} kernel counts as missing, since it cannot run here. {why}" for target, why in obstacles
    )
    notes += _without_tensor_cores(worklist)
    notes += (_describe_partitions(model, job) for model in models if "pieces" in model.plan)
    if not job.misses:
        notes += _without_valid_shapes(models, worklist)
    for work in worklist:
        if work.made and not work.demand.check_points:
            notes.append(
                f"{_name(work)} has no shape small enough for the reference, so it was neither checked nor tuned."
            )
        if work.failed_checks:
            notes.append(
                f"{_name(work)} had {counted(work.failed_checks, 'stored kernel')} that failed the first check, and "
                "will never be served. Look at the compiler of the job that built them."
            )
        if work.rejections:
            reasons = ", ".join(f"{count} for {reason}" for reason, count in work.rejections.items())
            notes.append(f"{_name(work)} had candidates rejected: {reasons}. `cinn-ray db show` has the details.")
    if inherited := sum(work.inherited for work in worklist):
        notes.append(f"{inherited} buckets are too large to time, and took the schedules of their nearest neighbours.")
    return notes
