"""Listing as one model all that `torch.compile` stored for one module: a plan for each part, and its traces."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from cinn_ray.formats.precision import name_with_precision, precision_of
from cinn_ray.formats.records import is_module_name, shown_name
from cinn_ray.storage.plans import StoredModel
from cinn_ray.storage.raw_sql import digest


@dataclass(frozen=True)
class ListedModel:
    """A model as users know it. That is a stored one with its sessions' plan, or a compiled module at one precision."""

    id: str
    names: list[str]
    members: list[StoredModel]
    is_module: bool = False

    @property
    def precision(self) -> str:
        return precision_of(self.members[0].key.graph_hash)

    @property
    def labels(self) -> list[str]:
        return [name_with_precision(name, self.members[0].key.graph_hash) for name in self.names]

    @property
    def warmed_at(self) -> datetime:
        return max(member.warmed_at for member in self.members)


def as_listed(models: Iterable[StoredModel]) -> list[ListedModel]:
    """Return the models that these make up, sorted by name. A part that two modules share is in each, by its name."""
    listed, stored = [], {model.key: model for model in models}
    sessions = {model.sessions_of: model for model in stored.values() if model.sessions_of in stored}
    modules: dict[tuple[str, str], list[StoredModel]] = defaultdict(list)
    for model in stored.values():
        for name in filter(is_module_name, model.names):
            modules[name, precision_of(model.key.graph_hash)].append(replace(model, names=[name]))
        files = [name for name in model.names if not is_module_name(name)]
        if files and model.sessions_of not in sessions:
            listed.append(ListedModel(model.id, files, [model, *filter(None, [sessions.get(model.key)])]))
    for (name, precision), members in modules.items():
        listed.append(ListedModel(digest(f"{name} {precision}")[:12], [shown_name(name)], members, is_module=True))
    return sorted(listed, key=lambda it: (it.names, it.members[0].key))
