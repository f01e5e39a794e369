"""Finding the targets on which each stored model can be served.

A job stores its plans before its kernels, so a stored plan alone proves nothing.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache

import sqlalchemy as sa

from cinn_ray.backends.cpu.target import TARGETS as CPU_TARGETS
from cinn_ray.backends.cuda.target import TARGETS as CUDA_TARGETS
from cinn_ray.backends.cuda.target import cuda_gpu
from cinn_ray.backends.target import TargetName
from cinn_ray.backends.targets import is_gpu_target, launcher_name
from cinn_ray.compat.plans import MATMUL, upgrade_plan
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.plan import kernel_steps
from cinn_ray.formats.versions import DROPPED_ABI, KERNEL_ABIS, LAUNCHER_ABIS
from cinn_ray.storage.checks import unprobed_binaries
from cinn_ray.storage.plans import is_intact, model_columns
from cinn_ray.storage.rows import as_dicts, rows_with
from cinn_ray.storage.schema import kernels, plans, runners
from cinn_ray.storage.serving import ModelKey


@dataclass
class Coverage:
    """The targets that serve one model.

    A target does when each group of one of the model's plans has a generic kernel, and a CPU has its launcher.
    """

    targets: set[str] = field(default_factory=set)
    # Targets that do not serve the model, though they have kernels that were built for it and for no other model.
    unfinished: set[str] = field(default_factory=set)
    needs_kernels: bool = True  # It is false for a model whose plan has no kernel steps.

    @property
    def is_servable(self) -> bool:
        return bool(self.targets) or not self.needs_kernels

    def serves(self, target: str) -> bool:
        return not self.needs_kernels or not self.targets.isdisjoint(_runnable_on(target))


def common_coverage(parts: Collection[Coverage]) -> Coverage:
    """Return the coverage of a model that needs all of these."""
    needing = [part for part in parts if part.needs_kernels]
    targets = {target for part in needing for target in part.targets}
    return Coverage({it for it in targets if all(part.serves(it) for part in needing)}, needs_kernels=bool(needing))


def read_coverage(connection: sa.Connection, counts_repairs: bool = False) -> dict[ModelKey, Coverage]:
    """Return the coverage of every stored model.

    With `counts_repairs`, what a repair has dropped counts as stored, since it has been reported once.
    """
    keys = connection.execute(sa.select(plans.c.graph_hash, plans.c.constants_hash).distinct())
    needed = {key: list(_groups_needed(connection, key)) for key in map(ModelKey._make, keys.all())}
    groups = {key: {name for _, some in own for name in some} for key, own in needed.items()}
    users = Counter(name for some in groups.values() for name in some)
    stored = _targets_with_generic_kernel(connection, users.keys(), counts_repairs)
    machines = set(connection.scalars(sa.select(runners.c.machine).where(runners.c.abi.in_(LAUNCHER_ABIS))))

    def is_served(target: str, key: ModelKey) -> bool:
        machine = launcher_name(TargetName.parse(target).target)
        return (counts_repairs or not machine or machine in machines) and any(
            is_gpu == is_gpu_target(target) and all(stored[name] & _runnable_on(target) for name in some)
            for is_gpu, some in needed[key]
        )

    found = {}
    for key, own in groups.items():
        served = {target for target in set[str]().union(*(stored[name] for name in own)) if is_served(target, key)}
        begun = {target for name in own if users[name] == 1 for target in stored[name]}
        found[key] = Coverage(served, begun - served, needs_kernels=all(some for _, some in needed[key]))
    return found


def _groups_needed(connection: sa.Connection, key: ModelKey) -> Iterator[tuple[bool, set[str]]]:
    """Yield, for each intact plan, the groups that it runs on a CPU and those on a GPU, each after `is_gpu`.

    The two differ only in a plan of 0.1.0, so no other has to be parsed.
    """
    query = sa.select(plans.c.plan, plans.c.checksum).filter_by(**model_columns(key))
    for text in (row["plan"] for row in as_dicts(connection.execute(query)) if is_intact(row)):
        names = set(re.findall(r'"generic":\{[^{}]*?"fusion_hash":"([0-9a-f]+)"', text))
        plan = json.loads(text) if '"for_gpus":' in text else None
        for is_gpu in (False, True):
            if plan:
                names = {step["generic"]["fusion_hash"] for step in kernel_steps(upgrade_plan(plan, is_gpu))}
            yield is_gpu, names - {MATMUL}


def _targets_with_generic_kernel(
    connection: sa.Connection, hashes: Collection[str], counts_repairs: bool
) -> dict[str, set[str]]:
    """Return, for each of these groups, the targets on which it has a usable generic kernel."""
    abis = (*KERNEL_ABIS, DROPPED_ABI) if counts_repairs else KERNEL_ABIS
    unusable = set() if counts_repairs else unprobed_binaries(connection)
    query = sa.select(kernels.c.fusion_hash, kernels.c.target, kernels.c.binary_hash).filter_by(bucket=GENERIC)
    found = defaultdict(set)
    for row in rows_with(connection, query.where(kernels.c.abi.in_(abis)), kernels.c.fusion_hash, hashes):
        if (row["fusion_hash"], row["binary_hash"]) not in unusable:
            found[row["fusion_hash"]].add(row["target"])
    return found


@cache
def _runnable_on(stored_name: str) -> frozenset[str]:
    """Return this target, and the narrower ones whose kernels `load` takes where it has none."""
    name, disabled = TargetName.parse(stored_name)
    others: Collection[str] = ()
    if cpu := CPU_TARGETS.get(name):
        others = [it.name for it in CPU_TARGETS.values() if it.machine == cpu.machine and it.features <= cpu.features]
    elif name in CUDA_TARGETS:
        major, minor = divmod(int(name.rpartition("_")[2]), 10)
        others = cuda_gpu("", major, minor).targets
    return frozenset(str(TargetName(each, disabled)) for each in (name, *others))
