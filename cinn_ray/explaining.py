"""A model's groups, what the database holds for them, and their way through the passes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.backends.cuda.target import ANY_GPU
from cinn_ray.backends.registry import backend_for
from cinn_ray.backends.targets import parse_target, stored_name
from cinn_ray.errors import DeviceError, UsageError
from cinn_ray.frontends.onnx.outline import ModelSource, Outline
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.printer import format_kernel
from cinn_ray.ir.stmt import Kernel
from cinn_ray.passes.pipeline import check_optional
from cinn_ray.planning.planner import plan_model
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database, Location
from cinn_ray.symbolic.buckets import GENERIC, lower_edges


@dataclass(frozen=True)
class PassResult:
    name: str
    ir: str


@dataclass(frozen=True)
class GroupReport:
    fusion_hash: str
    ops: str
    uses: int
    buckets: list[str]  # Those that are stored.
    passes: list[PassResult]


def explain_model(
    model: ModelSource,
    target: str,
    db: Location,
    disabled: Sequence[str],
    shows_passes: bool,
    prefix: str = "",
    bucket: str | None = None,
) -> list[GroupReport]:
    """Each distinct group, and each leaf of a broadcast tree."""
    target, disabled = _one_target(target), check_optional(disabled)
    groups = plan_model(Outline(model)).groups
    uses = Counter(
        info
        for group in groups
        for info in dict.fromkeys([group.unsplit.info, *(leaf.described.info for leaf in group.leaves)])
    )
    infos = [info for info in uses if info.hash.startswith(prefix.lower())]
    if prefix and not infos:
        raise UsageError(f"No group of the model has a hash that starts with {prefix}. Leave out --group to list them.")
    database, hashes = Database(db), [info.hash for info in infos]
    rows = store.find_kernels(database, hashes, [stored_name(target, disabled)])
    rows = [row for row in rows if row.is_intact]
    # A pass is best seen missing from the very schedule that is served.
    rows_to_follow = store.find_kernels(database, hashes, [target]) + rows if disabled else rows
    followed = sorted((row for row in rows_to_follow if row.bucket == bucket), key=lambda row: row.revision)
    schedules = {row.fusion_hash: row.schedule for row in followed}
    if bucket not in (None, GENERIC):
        infos = [info for info in infos if info.hash in schedules]
        if not infos:
            raise UsageError(f"{database} has no {target} kernel for bucket {bucket!r}. `cinn-ray db ls` lists them.")
    return [
        GroupReport(
            info.hash,
            info.summary,
            uses[info],
            sorted({row.bucket for row in rows if row.fusion_hash == info.hash}, key=lower_edges),
            _trace(info, target, schedules.get(info.hash), disabled) if shows_passes else [],
        )
        for info in infos
    ]


def _one_target(text: str) -> str:
    if (target := parse_target(text)) != ANY_GPU:
        return target
    with suppress(DeviceError, IndexError):
        return find_gpus()[0].targets[0]
    raise DeviceError("This machine has no GPU that the target cuda could stand for. Name one, as in cuda:sm_90.")


def _trace(info: FusionInfo, target: str, stored: dict[str, Any] | None, disabled: Sequence[str]) -> list[PassResult]:
    steps = []

    def note(name: str, kernel: Kernel) -> None:
        steps.append(PassResult(name, format_kernel(kernel)))

    backend = backend_for(target)
    backend.generate(info, backend.schedule(stored) if stored else backend.generic, disabled, [note])
    return steps
