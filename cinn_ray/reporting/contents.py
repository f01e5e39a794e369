"""Gathering what a report shows, and choosing what it leaves out."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cinn_ray.query.filters import find_models, target_names
from cinn_ray.reporting.coverage import Coverage, ModelNeeds, coverage_by_target, read_needs
from cinn_ray.reporting.groups import Group, read_group
from cinn_ray.reporting.sources import SourceReader
from cinn_ray.reporting.tallies import Tally, tally_groups, total
from cinn_ray.storage.connection import Database
from cinn_ray.storage.jobs import list_jobs
from cinn_ray.storage.modules import ListedModel, as_listed
from cinn_ray.storage.plans import groups_of, list_models
from cinn_ray.storage.rows import Row
from cinn_ray.storage.selection import Selection

_MAX_JOBS = 20


@dataclass(frozen=True)
class Model:
    """One model's entry in the table of coverage. `needs` is None if its plans cannot be read."""

    stored: ListedModel
    needs: ModelNeeds | None
    coverage: list[Coverage]

    @property
    def names(self) -> list[str]:
        return self.stored.labels


@dataclass(frozen=True)
class Contents:
    """All that the report's template is given."""

    database: str
    filters: list[str]
    models: list[Model]
    model_count: int  # Both counts include what is left out.
    group_count: int
    groups: list[Group]
    gains: dict[str, float | None]  # It has the mean gain of each of `groups`.
    overall: Tally
    preludes: dict[str, int]  # It numbers the distinct headers that sources start with.
    jobs: list[Row]  # These are the latest, whatever the filters.

    def users(self, group: Group) -> list[str]:
        """Return the names of the listed models that run this group."""
        return [each.names[0] for each in self.models if each.needs and each.needs.has(group.fusion_hash)]


def gather(
    database: Database, model_specs: Sequence[str], target_specs: Sequence[str], max_models: int, max_groups: int
) -> Contents:
    """Read a report's contents. Of too many, it keeps the models warmed last and the groups that gained most."""
    targets = target_names(target_specs)
    stored = find_models(database, model_specs) if model_specs else list_models(database)
    chosen = as_listed(stored)
    if model_specs:
        order = {model.key: at for at, model in enumerate(stored)}
        chosen.sort(key=lambda each: order[each.members[0].key])
    listed = sorted(heapq.nlargest(max_models, chosen, key=lambda each: each.warmed_at), key=lambda each: each.names)
    needs = {model.id: read_needs(database, model) for model in listed}
    hashes = groups_of(database, [model.key for model in stored]) if model_specs else None
    tallies = tally_groups(database, Selection(hashes=hashes, targets=targets))
    totals = {name: total(by_target.values()) for name, by_target in tallies.items()}
    best = heapq.nsmallest(max_groups, totals, key=lambda name: (-(totals[name].gain or 0), name))
    source_reader = SourceReader(database)
    groups = (read_group(database, name, targets, source_reader) for name in best)
    return Contents(
        # A page gets passed around, so it names no folder.
        database=str(database) if database.is_server else Path(str(database)).name,
        filters=[*dict.fromkeys(each.names[0] for each in chosen if model_specs), *targets],
        models=[Model(each, needs[each.id], coverage_by_target(needs[each.id], tallies)) for each in listed],
        model_count=len(chosen),
        group_count=len(totals),
        groups=[group for group in groups if group],
        gains={name: totals[name].gain for name in best},
        overall=total(totals.values()),
        preludes=source_reader.preludes,
        jobs=[_without_folders(job) for job in reversed(list_jobs(database, _MAX_JOBS))],
    )


def _without_folders(job: Row) -> Row:
    """Return a job with its models' names. Its failures may name folders, so the page only counts them."""
    return job | {"models": [name if "://" in name else Path(name).name for name in job["settings"]["models"]]}
