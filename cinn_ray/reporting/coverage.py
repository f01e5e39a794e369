"""Working out how much of each model has kernels on each target."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from cinn_ray.backends.targets import is_gpu_target
from cinn_ray.compat.plans import MATMUL, upgrade_plan
from cinn_ray.formats.plan import Plan, fusion_hashes, kernel_steps
from cinn_ray.reporting.tallies import Tallies, Tally, total
from cinn_ray.storage.connection import Database
from cinn_ray.storage.modules import ListedModel
from cinn_ray.storage.serving import plans_of


@dataclass(frozen=True)
class Needs:
    """The groups that a model's plan runs, and its inputs as the report shows them."""

    inputs: list[str]
    groups: set[str]  # The model loads if each of these has its generic kernel.
    hashes: set[str]  # These are the groups and their broadcast leaves.


@dataclass(frozen=True)
class ModelNeeds:
    """What a model runs on CPUs and on GPUs. The two differ only for a plan of release 0.1.0."""

    on_cpus: Needs
    on_gpus: Needs

    def on(self, target: str) -> Needs:
        return self.on_gpus if is_gpu_target(target) else self.on_cpus

    def has(self, fusion_hash: str) -> bool:
        return fusion_hash in self.on_cpus.hashes or fusion_hash in self.on_gpus.hashes


def read_needs(database: Database, model: ListedModel) -> ModelNeeds | None:
    """Return what a model's newest plans run, or None if each is damaged or in a later release's format."""
    plans = [entry.plan for member in model.members for entry in plans_of(database, member.key)[:1]]
    if not plans:
        return None
    upgraded = ([upgrade_plan(plan, is_gpu) for plan in plans] for is_gpu in (False, True))
    return ModelNeeds(*(_needs(each, model.is_module) for each in upgraded))


def _needs(plans: list[Plan], is_module: bool) -> Needs:
    if is_module:  # Its parts' inputs are tensors that the user never sees, so its dims stand for them.
        inputs = sorted({name for plan in plans for name in plan["dims"]})
    else:
        inputs = [f"{each['name']}[{', '.join(map(str, each['shape']))}]" for each in plans[0]["inputs"]]
    return Needs(
        inputs,
        {step["generic"]["fusion_hash"] for plan in plans for step in kernel_steps(plan)} - {MATMUL},
        set[str]().union(*map(fusion_hashes, plans)) - {MATMUL},
    )


@dataclass(frozen=True)
class Coverage:
    """How much of what a model needs is stored for one target."""

    target: str
    needs: Needs
    groups: int  # This many of the needed groups have a generic kernel.
    tally: Tally


def coverage_by_target(needs: ModelNeeds | None, tallies: Tallies) -> list[Coverage]:
    """Return a model's coverage on each target that has any of its kernels."""
    if not needs:
        return []
    by_target: dict[str, dict[str, Tally]] = defaultdict(dict)
    for fusion_hash in needs.on_cpus.hashes | needs.on_gpus.hashes:
        for target, tally in tallies.get(fusion_hash, {}).items():
            if fusion_hash in needs.on(target).hashes:
                by_target[target][fusion_hash] = tally

    def coverage(target: str, found: Mapping[str, Tally]) -> Coverage:
        needed = needs.on(target)
        with_generic = sum(found[each].generic for each in needed.groups & found.keys())
        return Coverage(target, needed, with_generic, total(found.values()))

    return [coverage(*each) for each in sorted(by_target.items())]
