"""Turning the words in which people name models, targets and kernels into what the database knows them by."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, get_args

from cinn_ray.backends.target import TargetName
from cinn_ray.backends.targets import parse_target, stored_name
from cinn_ray.errors import UsageError, suggest
from cinn_ray.formats.records import OPTION_DIGITS, Status
from cinn_ray.frontends.hub.names import is_hub_name
from cinn_ray.storage.connection import Database
from cinn_ray.storage.modules import as_listed
from cinn_ray.storage.plans import StoredModel, groups_of, list_models
from cinn_ray.storage.queries import find_group
from cinn_ray.storage.selection import Selection, is_in_any_group
from cinn_ray.storage.serving import plans_of
from cinn_ray.util.files import is_file
from cinn_ray.util.units import parse_age, parse_count

if TYPE_CHECKING:
    from cinn_ray.frontends.source import ModelSource


def as_list(given: Any) -> list[Any]:
    """Return as a list an argument that takes nothing, one thing or several."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]


def is_stored_name(model: "ModelSource") -> bool:
    """Return whether this is a text that names no file, and so can only be a stored model's name or id."""
    if is_hub_name(model):
        return False
    ends = "", ".json", "/config.json"
    return isinstance(model, str | os.PathLike) and not any(is_file(f"{model}{end}") for end in ends)


def find_models(database: Database, specs: Sequence["ModelSource"]) -> list[StoredModel]:
    """Return the stored models that these stand for. Each is a model, its file, or a name or id from `db models`."""
    database.require()
    stored = list_models(database)
    found: dict[object, StoredModel] = {}
    for spec in specs:
        # A name on the hub that was warmed needs no download, and any other may share a stored model's plan.
        if is_stored_name(spec) or (is_hub_name(spec) and any(spec in model.names for model in stored)):
            listed = as_listed(stored)
            named = [model for model in listed if str(spec) in (model.id, *model.names)]
            # A part of a compiled module has an id of its own, which `db misses` gives.
            matches = [it for model in named for it in model.members] or [it for it in stored if it.id == str(spec)]
            names = (name for model in listed for name in model.names)
            problem = f"{spec} is no file, and no model in {database} has that name or id.{suggest(str(spec), names)}"
        else:
            from cinn_ray.frontends.opening import open_model  # Listing is quicker without numpy.

            source = open_model(spec)
            # This also finds its plans for any precision, denied ops, values of inputs and branches.
            matches = [
                model
                for model in stored
                if model.key.graph_hash[OPTION_DIGITS:] == source.key[OPTION_DIGITS:]
                and any(
                    all(source.constant(name) in (digest, "") for name, digest in entry.constants.items())
                    for entry in plans_of(database, model.key)
                )
            ]
            problem = f"{database} has no plan for {source.label} as it now is. Warm it first."
        if not matches:
            raise UsageError(f"{problem} {database.hint('db models')} lists the models.")
        for model in matches:  # A part that two modules share comes under the name of each that is asked for.
            found[model.key] = replace(model, names=sorted({*model.names, *found.get(model.key, model).names}))
    return list(found.values())


def target_names(specs: Sequence[str]) -> list[str]:
    """Return targets as they are stored. Here "cpu" or "cuda" stands for all of its kind, whatever this machine is."""
    names = (TargetName.parse(str(spec).strip().lower()) for spec in specs)
    return [it.target if it.target == "cpu" else stored_name(parse_target(it.target), it.disabled) for it in names]


def select(
    database: Database,
    group: str | None = None,
    model: Any = None,
    op: str | None = None,
    target: Any = None,
    status: str | None = None,
    older_than: object = None,
    newer_than: object = None,
    **exact: Any,
) -> Selection:
    """Check a command's filters and return them as a `Selection`. `exact` holds those that need no translating."""
    models = as_list(model)
    hashes = groups_of(database, [each.key for each in find_models(database, models)]) if models else None
    if group is not None:
        one = {find_group(database, group)["fusion_hash"]}
        hashes = one if hashes is None else hashes & one
    if status is not None and status not in get_args(Status):
        raise UsageError(f"The status of a kernel is one of {', '.join(get_args(Status))}, not {status!r}.")
    if exact.get("revision") is not None:
        parse_count("revision", exact["revision"], most=2**31 - 1)
    gains = [exact[name] for name in ("min_gain", "max_gain") if exact.get(name) is not None]
    if not all(isinstance(gain, Real) and not math.isnan(gain) for gain in gains) or gains != sorted(gains):
        raise UsageError(
            f"The least and the most gain are numbers, in that order, not {' and '.join(map(repr, gains))}."
        )
    return Selection(
        hashes=hashes,
        op=None if op is None else _known_op(database, op),
        targets=target_names(as_list(target)),
        status=status,
        older_than=None if older_than is None else parse_age("older_than", older_than),
        newer_than=None if newer_than is None else parse_age("newer_than", newer_than),
        **exact,
    )


def _known_op(database: Database, op: str) -> str:
    """Return an op's name as summaries spell it. Raise for one that is in no stored group and not in the op table."""
    name = str(op).strip().lower()
    if not is_in_any_group(database, name):
        from cinn_ray.graph.ops import OPS, Kind  # It is slow to import.

        names = [each for each, spec in OPS.items() if spec.kind is not Kind.SOURCE]
        if name not in names:
            raise UsageError(
                f"Groups list no op {op!r}.{suggest(name, names)} A model's ops are made of these: {', '.join(names)}."
            )
    return name
