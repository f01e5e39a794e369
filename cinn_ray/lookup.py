"""Which stored rows a host serves a plan from."""

import platform
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from cinn_ray.backends.cuda import target as cuda
from cinn_ray.backends.targets import stored_name
from cinn_ray.errors import DatabaseError, DeviceError
from cinn_ray.records import StoredKernel
from cinn_ray.runtime.host import Host, find_host
from cinn_ray.runtime.plan import Plan, fusion_hashes, kernel_steps
from cinn_ray.storage import store
from cinn_ray.storage.connection import Database
from cinn_ray.symbolic.buckets import GENERIC


@dataclass
class Found:
    plan: Plan
    host: Host
    kernels: dict[tuple[str, str], StoredKernel]  # The best row for each hash and bucket.
    missing: set[str]  # Groups without a generic kernel.
    runner_code: bytes | None  # A GPU needs none, and has an empty one.

    @property
    def is_complete(self) -> bool:
        return not self.missing and self.runner_code is not None


def look_up(database: Database, plan: Plan, host: Host) -> Found:
    rows = ranked(store.find_kernels(database, fusion_hashes(plan), host.stored_names), host)
    kernels = {(row.fusion_hash, row.bucket): row for row in rows if row.is_intact}
    for row in rows:
        if not row.is_intact and not row.is_dropped:
            _complain(database, row, has_stand_in=bool(row.hardware) or (row.fusion_hash, row.bucket) in kernels)
    missing = {name for step in kernel_steps(plan) if (name := step["generic"]["fusion_hash"], GENERIC) not in kernels}
    return Found(plan, host, kernels, missing, b"" if host.is_gpu else store.find_runner(database, platform.machine()))


def ranked(rows: Sequence[StoredKernel], host: Host) -> list[StoredKernel]:
    """The best last."""
    names = host.stored_names

    def rank(row: StoredKernel) -> tuple[object, ...]:
        width, quality = -names.index(row.target), (row.revision, row.status != "untuned", not row.is_placeholder)
        # Wider vectors outweigh tuning on a CPU. A GPU's minor versions hardly differ.
        fit = (quality, width) if host.is_gpu else (width, quality)
        gain = row.timing.gain if row.timing else 0
        return row.is_pinned, fit, host.likeness(row.hardware, row.timing), gain, row.hardware

    return sorted(rows, key=rank)


def look_up_for_gpu(database: Database, plans: Sequence[Plan], ordinal: int, disabled: Sequence[str]) -> Found | None:
    """None unless this machine has a GPU and all that it needs is stored. The driver is started only if some is."""
    any_gpu = [stored_name(target, disabled) for target in cuda.TARGETS]
    with suppress(DeviceError):
        for plan in plans:
            if not (hashes := fusion_hashes(plan)) or store.has_kernels(database, hashes, any_gpu):
                found = look_up(database, plan, find_host(cuda.ANY_GPU, ordinal, disabled))
                if found.is_complete:
                    return found
    return None


def _complain(database: Database, row: StoredKernel, has_stand_in: bool) -> None:
    """A row of other hardware cannot be rebuilt from here, so it must not stop a load."""
    place = f"{row.target} on {row.hardware}" if row.hardware else row.target
    message = (
        f"The binary of group {row.fusion_hash[:12]}, bucket {row.bucket}, in {database} has been altered or "
        f"lost, so it was not loaded. Warm the model again for {place} to rebuild it."
    )
    if not has_stand_in:
        raise DatabaseError(message)
    warnings.warn(message, stacklevel=4)
