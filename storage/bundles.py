"""Exporting and importing bundles. A bundle is a SQLite file that is written once, and that `load` never changes."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

from cinn_ray.errors import DatabaseError, UsageError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.records import UNNAMED, is_module_name
from cinn_ray.storage.access import require_rights_to_store
from cinn_ray.storage.connection import Database
from cinn_ray.storage.coverage import Coverage, read_coverage
from cinn_ray.storage.journals import remove_journals
from cinn_ray.storage.leases import IMPORTING, Leases
from cinn_ray.storage.merging import Merged, merge
from cinn_ray.storage.modules import as_listed
from cinn_ray.storage.plans import StoredModel, delete_model, list_models
from cinn_ray.storage.plans_with_weights import withheld_models
from cinn_ray.storage.seals import seal
from cinn_ray.storage.selection import target_matches
from cinn_ray.storage.signing import require_signed, sign_bundle
from cinn_ray.storage.sqlite import mark_as_bundle, mark_as_sealed
from cinn_ray.util.drafts import replacing
from cinn_ray.util.keys import SigningKey, TrustedKeys
from cinn_ray.util.units import some_of

_Contents: TypeAlias = list[tuple[StoredModel, Coverage]]  # Each model of a database, with the targets that serve it.


def export_bundle(
    source: Database,
    file: str | os.PathLike[str],
    models: Sequence[StoredModel] | None,
    targets: Collection[str],
    key: SigningKey | None = None,
) -> Merged:
    """Write these models, or all, to a bundle, with their kernels for these targets, or for all.

    The file appears at the end, and only if it serves, so servers that read an earlier one there go on working.
    With a key, each row and the whole file are signed.
    """
    source.check_seal(None)  # An export must not pass off a changed bundle as a sound one.
    source.require()
    keys = source.trusted_keys
    path = _bundle_path(source, file)
    wanted, earlier = _contents(source, models), _earlier_contents(path)
    withheld = withheld_models(source, [model for model, _ in wanted])
    try:
        with replacing(path) as draft:
            bundle = Database(draft, shown_as=path)
            merged = merge(source, bundle, models, targets, withheld=withheld)
            if targets and not merged.added:
                raise UsageError(
                    f"{source} has no such kernels for {', '.join(targets)}. {source.hint('db stats')} lists them."
                )
            written = _contents(bundle)
            replaced = withheld - {model.key for model, _ in written}
            wanted = [(model, coverage) for model, coverage in wanted if model.key not in replaced]
            # What is left of a damaged database is worth saving, but not over a bundle that serves.
            if earlier or not merged.damaged:
                _require_complete(source, path, wanted, written, targets, are_named=models is not None)
                _require_no_loss(source, path, earlier, written, targets)
                unserved = [model.key for model, coverage in written if not coverage.is_servable]
                for model_key in unserved:
                    bundle.write(partial(delete_model, key=model_key))
                merged.models = len(as_listed(model for model, coverage in written if coverage.is_servable))
            if key:
                _sign(bundle, draft, key, keys and keys | {key.public})
            else:
                bundle.write(mark_as_bundle)
            remove_journals(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    return merged


def _sign(bundle: Database, draft: Path, key: SigningKey, keys: TrustedKeys | None) -> None:
    """Sign a finished draft. Under trusted keys, one of them or this key must have signed each row already."""
    if keys is not None:
        require_signed(bundle, keys, f"{bundle} was not written")
    sign_bundle(bundle, key, keys)
    bundle.write(mark_as_sealed)
    seal(draft, key)


def import_bundle(source: Database, destination: Database) -> Merged:
    """Merge a bundle or another database into this one, and warn of its models that cannot be served afterwards."""
    keys = source.trusted_keys
    source.check_seal(keys)
    source.require()
    destination.exists()  # This raises for a destination that cannot be used.
    if faults := source.structural_faults():
        raise DatabaseError(f"{source} is corrupt ({faults[0]}), so nothing was imported. Copy or export it again.")
    if keys is not None:
        require_signed(source, keys, f"Nothing was imported from {source}")
    require_rights_to_store(destination)
    destination.stop_being_a_bundle()
    with Leases(destination) as leases:
        leases.claim([(IMPORTING, "", leases.owner)])
        merged = merge(source, destination, between_steps=leases.renew, keys=keys)
    imported = _contents(destination, list_models(source))
    if unserved := [model.label for model, coverage in imported if not coverage.is_servable]:
        warn(f"{destination} lacks kernels to serve {some_of(unserved)}. Warm again.", stacklevel=3)
    return merged


def _contents(database: Database, models: Sequence[StoredModel] | None = None) -> _Contents:
    """Pair these models, or all that the database holds, with their coverage there."""
    coverage = database.read(read_coverage)
    return [
        (it, coverage[it.key]) for it in (list_models(database) if models is None else models) if it.key in coverage
    ]


def _earlier_contents(path: Path) -> _Contents:
    """Return the models that the bundle at this path serves. A corrupt one serves none, and may be replaced."""
    with suppress(DatabaseError):
        earlier = Database(path)
        if earlier.exists():
            return [(model, coverage) for model, coverage in _contents(earlier) if coverage.is_servable]
    return []


def _require_complete(
    source: Database, path: Path, wanted: _Contents, written: _Contents, targets: Collection[str], are_named: bool
) -> None:
    """Raise if the new bundle would not serve a wanted model or target.

    `are_named` says that the user chose the models.
    """
    served = {model.key for model, coverage in written if coverage.is_servable}

    def gaps() -> Iterator[str]:
        for model, coverage in wanted:
            if unfinished := _matching_targets(coverage.unfinished, targets):
                yield f"{model.label} on {', '.join(unfinished)}"
            elif model.key not in served:
                # A name also stands for the model's other precisions, which may be meant for other targets.
                is_asked_for = are_named and not any(it.is_servable for it in _coverage_by_name(model, written))
                if is_asked_for or not coverage.is_servable or _matching_targets(coverage.targets, targets):
                    yield model.label
        if any(coverage.needs_kernels for _, coverage in wanted):
            for target in targets:
                if not any(_matching_targets(coverage.targets, [target]) for _, coverage in written):
                    yield f"any model on {target}"

    if found := list(gaps()):
        raise DatabaseError(
            f"{path} was not written, since it would not serve {some_of(found)}. {source} lacks sound kernels for "
            "that, as after a job that was cancelled or has not ended. Warm again, or choose with --model and --target "
            f"among what {source.hint('db models')} lists."
        )


def _require_no_loss(
    source: Database, path: Path, earlier: _Contents, written: _Contents, targets: Collection[str]
) -> None:
    """Raise if the earlier bundle serves a model on a target where the new one would not.

    A job may have been cancelled before it stored anything for a target, which only the earlier bundle shows.
    """
    lost = [] if written else [model.label for model, _ in earlier]
    for model, coverage in earlier:
        if successors := _coverage_by_name(model, written):
            kept = _matching_targets(coverage.targets, targets)
            lost += (f"{model.label} on {it}" for it in kept if not any(each.serves(it) for each in successors))
    if lost:
        raise DatabaseError(
            f"{path} was not replaced, since it serves {some_of(lost)} and a bundle from {source} would not. Warm "
            "that too, or if it is no longer needed, give --target for those that are, or remove the file first."
        )


def _coverage_by_name(model: StoredModel, contents: _Contents) -> list[Coverage]:
    """Return the coverage of each model in `contents` that has this model's key or one of its names."""
    names = set(model.names) - {UNNAMED}
    found = [coverage for other, coverage in contents if other.key == model.key or names.intersection(other.names)]
    # A module's traces need no kernels, so they would seem to serve every target.
    return [each for each in found if each.needs_kernels] if any(map(is_module_name, names)) else found


def _matching_targets(stored: Collection[str], targets: Collection[str]) -> list[str]:
    """Return the stored targets that the user's `targets` stand for, which is all if there are none."""
    return sorted(name for name in stored if not targets or target_matches(name, targets))


def _bundle_path(source: Database, file: str | os.PathLike[str]) -> Path:
    """Return the path to export to. Refuse the source itself, a server, and any file that is not a bundle."""
    old = Database(file)
    if old.is_server or not os.fspath(file):
        raise UsageError("A bundle is a file. To copy into a server, use: cinn-ray db import SOURCE --db SERVER.")
    path = Path(str(old))
    if str(old) == str(source):
        raise UsageError(f"{path} is the database itself. Export to another file.")
    if os.path.lexists(path) and not (path.is_file() and (not path.stat().st_size or _is_bundle(old))):
        raise UsageError(f"{path} exists and is not a bundle. Remove it first, or export to another file.")
    return path


def _is_bundle(database: Database) -> bool:
    try:
        return database.is_bundle
    except DatabaseError:
        return False
