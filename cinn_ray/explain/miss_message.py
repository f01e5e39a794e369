"""The messages for a model that the database cannot serve: why not, and the call that warms it."""

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from cinn_ray.errors import MissError
from cinn_ray.errors.quoting import command
from cinn_ray.formats.precision import PRECISIONS, describe_precision, key_with_precision
from cinn_ray.frontends.hub.names import whole_name
from cinn_ray.frontends.source import LENGTH, ModelSource, Source
from cinn_ray.runtime.host import Host
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import find_plans
from cinn_ray.util.installation import can_compile, only_serves
from cinn_ray.util.keys import TRUSTED_KEYS_VARIABLE

if TYPE_CHECKING:
    from cinn_ray.planning.planner import PlannedModel

_MAX_GROUPS_EXPLAINED = 3
_WARM_FIRST = "Warm it first"
_WARM_AGAIN = "Warm it again, with all its ranges"


def miss_error(
    database: Database,
    host: Host,
    model: ModelSource,
    source: Source,
    planned: "PlannedModel | None",
    missing: Collection[str] | None,
) -> MissError:
    """Return the error for a model that lacks the kernels of the `missing` groups, or with none, its launcher.

    `missing` is None if it lacks a plan, and this installation cannot make one.
    """
    lack = f"{database} has no {host.stored_names[0]} code for"
    if not database.exists():
        sentences = [f"There is no database at {database}."]
    elif missing is None:
        which = " at this call's values and shapes" if source.specialized_values else ""
        sentences = [f"{database} has no plan for {source.label}{which}."]
    elif not missing:
        sentences = [f"{lack} the launcher, or none that loads here."]
    elif planned is None:
        sentences = [f"{lack} {len(missing)} of the groups of {source.label}."]
    else:
        from cinn_ray.explain.nearest import (  # It needs sympy, which a warning must not import.
            describe_miss,
            find_nearest,
        )

        infos = dict.fromkeys(group.unsplit.info for group in planned.groups)
        first = [info for info in infos if info.hash in missing][:_MAX_GROUPS_EXPLAINED]
        nearest = find_nearest(database, planned, [info.hash for info in first], host)
        sentences = [f"{lack} {len(missing)} of the {len(infos)} groups of {planned.label}."]
        sentences += (
            f"For group {info.hash[:12]} ({info.summary}) {describe_miss(info.hash, nearest.get(info.hash))}."
            for info in first
        )
        if len(missing) > len(first):
            sentences.append(f"`cinn-ray explain` shows the other {len(missing) - len(first)}.")
    call = _warm_call(database, host, model, source, _given_values(source))
    return MissError(" ".join([*sentences, *_caveats(database, source)]), remedy=f"{_WARM_FIRST}: {call}")


def outdated_message(database: Database, host: Host, model: ModelSource, source: Source, fault: str) -> str:
    """Return the warning for a plan that a later release has corrected. `fault` says what is wrong with it."""
    advice = warming_advice(database, host, model, source, _given_values(source), _WARM_AGAIN)
    return f"{fault} That plan serves where nothing may be compiled. {advice}"


def _given_values(source: Source) -> dict[str, Any]:
    """Return the values of the inputs that the model was specialized for, without the outcomes of its branches."""
    values = source.specialized_values
    implied = {name + LENGTH for name in values}
    return {name: it.ravel().tolist() for name, it in values.items() if not (name.startswith("if ") or name in implied)}


def warming_advice(
    database: Database,
    host: Host,
    model: ModelSource,
    source: Source,
    values: Mapping[str, Any],
    opening: str = _WARM_FIRST,
) -> str:
    """Return the sentences that tell a user how to warm the model. The last is `opening` and the call."""
    return " ".join([*_caveats(database, source), f"{opening}: {_warm_call(database, host, model, source, values)}"])


def _warm_call(database: Database, host: Host, model: ModelSource, source: Source, values: Mapping[str, Any]) -> str:
    """Return the shell command that warms a model's file, or the Python call that warms a model in memory.

    It names the target and whole paths, so that it does the same in another folder or on another machine.
    """
    if isinstance(model, str | os.PathLike):
        words = ["cinn-ray", "warm", whole_name(model), "--db", str(database), "--target", host.targets[0]]
        if source.precision:
            words += "--precision", source.precision
        words += (word for name in source.denied for word in ("--deny-op", name))
        words += (word for name in values for word in ("--value", f"{name}={','.join(map(str, values[name]))}"))
        return command(*words, *(word for name in host.disabled for word in ("--disable-pass", name)))
    options = {
        "db": str(database),
        "targets": [host.targets[0]],
        "precision": source.precision,
        "disable_passes": list(host.disabled),
        "deny_ops": list(source.denied),
        "values": dict(values),
    }
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
    return f"cinn_ray.warm(model, {arguments})"


def _caveats(database: Database, source: Source) -> list[str]:
    """Return what a user should know before running the suggested call."""
    key, choices = source.graph_key, ("", *PRECISIONS)
    stored = [each for each in choices if find_plans(database, key_with_precision(key, each), source.constant)]
    caveats = []
    if stored and source.precision not in stored:
        caveats.append(
            f"The model was asked for {describe_precision(source.precision)}, "
            f"but is stored only {' and '.join(map(describe_precision, stored))}."
        )
    if not can_compile():
        caveats.append(f"Warming needs all of cinn-ray, and {only_serves()}.")
    if database.trusted_keys is not None:
        caveats.append(f"Under ${TRUSTED_KEYS_VARIABLE}, a job must also be given a key to sign with.")
    if database.has_password:
        caveats.append(f"Secrets are left out here, so supply {database.secrets_left_out}.")
    if database.is_bundle:
        caveats.append("That is a bundle, so you may prefer to warm its source and export again.")
    return caveats
