"""`KernelDatabase`, the Python form of the `db` commands."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

from cinn_ray.errors import UsageError
from cinn_ray.formats.precision import parse_precision, precision_of
from cinn_ray.formats.records import shown_name
from cinn_ray.query.filters import as_list, find_models, select, target_names
from cinn_ray.storage import queries
from cinn_ray.storage.bundles import export_bundle, import_bundle
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.coverage import common_coverage, read_coverage
from cinn_ray.storage.jobs import find_job, list_jobs
from cinn_ray.storage.kernel_diff import Side, differences
from cinn_ray.storage.misses import list_misses
from cinn_ray.storage.modules import as_listed
from cinn_ray.storage.pins import set_pins
from cinn_ray.storage.plans import list_models, model_id
from cinn_ray.storage.pruning import prune
from cinn_ray.storage.rows import Row, timestamp
from cinn_ray.storage.selection import Selection
from cinn_ray.storage.stats import count_contents, stored_revisions
from cinn_ray.storage.verifying import verify
from cinn_ray.util.keys import read_signing_key
from cinn_ray.util.units import parse_age, parse_size

if TYPE_CHECKING:
    from cinn_ray.frontends.source import ModelSource

Models: TypeAlias = "ModelSource | Sequence[ModelSource] | None"
Targets: TypeAlias = str | Sequence[str] | None
Age: TypeAlias = float | str | timedelta | None


class KernelDatabase:
    """A kernel database. Each method returns what the `db` command of its name prints with --json."""

    def __init__(self, db: Location = None) -> None:
        self._database = Database(db)

    def __str__(self) -> str:
        return str(self._database)

    def ls(
        self,
        *,
        model: Models = None,
        group: str | None = None,
        op: str | None = None,
        target: Targets = None,
        status: str | None = None,
        pinned: bool | None = None,
        min_gain: float | None = None,
        max_gain: float | None = None,
        older_than: Age = None,
        newer_than: Age = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Row]:
        """List the kernels that pass all the given filters."""
        gains = {"min_gain": min_gain, "max_gain": max_gain}
        selection = select(
            self._database, group, model, op, target, status, older_than, newer_than, is_pinned=pinned, **gains
        )
        return queries.list_kernels(self._database, selection, limit, offset)

    def show(self, group: str, *, target: Targets = None, bucket: str | None = None, source: bool = False) -> Row:
        """Return the record, kernels and trials of the group whose hash starts with `group`."""
        found = queries.describe_group(self._database, group, select(self._database, target=target, bucket=bucket))
        if source:
            for row in found["kernels"]:
                row["source"] = queries.read_binary(self._database, row["binary_hash"]).source
        return found

    def lookup(
        self,
        model: "ModelSource",
        dims: Mapping[str, int] | None = None,
        *,
        target: str = "cpu",
        threads: int | None = None,
        precision: object = None,
    ) -> list[Row]:
        """List the kernels that one call of the model would run at these dims."""
        from cinn_ray.query.kernels_at_shape import kernels_at_shape  # The other commands are quicker without numpy.
        from cinn_ray.runtime.host import imagine_host

        return kernels_at_shape(
            self._database, model, dims or {}, imagine_host(target, threads), parse_precision(precision)
        )

    def stats(self) -> Row:
        """Return the database's size and counts, in all and for each target."""
        return count_contents(self._database)

    def models(self) -> list[Row]:
        """List the stored models, with the targets that serve each."""
        self._database.require()
        coverage = self._database.read(read_coverage)
        rows = []
        for model in as_listed(each for each in list_models(self._database) if each.key in coverage):
            covered = common_coverage([coverage[member.key] for member in model.members])
            rows.append(
                {
                    "id": model.id,
                    "names": model.names,
                    "precision": model.precision or None,
                    "warmed_at": timestamp(model.warmed_at) if covered.is_servable else None,
                    "targets": sorted(covered.targets),
                }
            )
        return rows

    def misses(self) -> list[Row]:
        """List the shapes at which models ran untuned kernels."""
        self._database.require()
        names = {model.id: shown_name(model.names[0]) for model in list_models(self._database)}
        return [
            {"model": names.get(model_id(miss.model)), "model_id": model_id(miss.model)}
            | {"precision": precision_of(miss.model.graph_hash) or None}
            | {name: getattr(miss, name) for name in ("target", "dims", "calls", "seen_at")}
            for miss in list_misses(self._database)
        ]

    def jobs(self) -> list[Row]:
        """List the jobs, as `cinn-ray jobs ls` does."""
        return list_jobs(self._database)

    def job(self, job_id: str) -> Row:
        """Return one job with its summary, as `cinn-ray jobs show` does."""
        return find_job(self._database, job_id)

    def diff(
        self,
        other: Location = None,
        *,
        revisions: tuple[int, int] | None = None,
        model: Models = None,
        group: str | None = None,
        target: Targets = None,
        source: bool = False,
    ) -> list[Row]:
        """List the kernels that differ from another database's, or between two revisions."""
        return list(
            stream_differences(self._database, other, revisions, source, group=group, model=model, target=target)
        )

    def pin(
        self,
        group: str | None = None,
        *,
        model: Models = None,
        target: Targets = None,
        bucket: str | None = None,
        revision: int | None = None,
        remove: bool = False,
    ) -> Row:
        """Pin the kernels of a group or a model, or with `remove`, unpin them."""
        if not (group or as_list(model) or remove):
            raise UsageError("Name the group or the model whose kernels are to be pinned.")
        selection = select(
            self._database, group, model, target=target, bucket=bucket, revision=revision, with_dropped=remove
        )
        if not queries.list_kernels(self._database, selection, limit=1):
            raise UsageError(f"{self} has no such kernel. {self._database.hint('db show HASH')} lists buckets.")
        return {"kernels": set_pins(self._database, selection, not remove)}

    def export(
        self,
        file: str | os.PathLike[str],
        *,
        model: Models = None,
        target: Targets = None,
        sign: str | os.PathLike[str] | None = None,
    ) -> Row:
        """Write a bundle, which is one file that serves these models on these targets. `sign` is a key's file."""
        key = None if sign is None else read_signing_key(sign)
        models = find_models(self._database, as_list(model)) if as_list(model) else None
        merged = export_bundle(self._database, file, models, target_names(as_list(target)), key)
        return {"kernels": merged.added, "models": merged.models, "damaged": merged.damaged}

    def import_(self, source: str | os.PathLike[str]) -> Row:
        """Merge a bundle or another database into this one."""
        if not source:
            raise UsageError("Name the bundle or the database to import.")
        return asdict(import_bundle(Database(source), self._database))

    def verify(self, *, repair: bool = False) -> list[Row]:
        """List what is damaged, and with `repair`, drop it."""
        return [asdict(problem) for problem in verify(self._database, repair)]

    def gc(
        self,
        *,
        older_than: Age = None,
        max_size: int | str | None = None,
        target: Targets = None,
        dry_run: bool = False,
    ) -> Row:
        """Remove what is superseded, older than `older_than`, or the oldest beyond `max_size`."""
        age = None if older_than is None else parse_age("older_than", older_than, removes=True)
        size = None if max_size is None else parse_size("max_size", max_size)
        return asdict(prune(self._database, age, size, target_names(as_list(target)), dry_run))


def stream_differences(
    database: Database, other: Location, revisions: Sequence[int] | None, with_sources: bool, **filters: Any
) -> Iterator[Row]:
    """Yield the rows of `db diff`. Without another database or revisions, compare the two newest revisions."""
    old_side, new_side = database, Database(other) if other else database
    old_side.require()
    new_side.require()
    if not other and not revisions:
        revisions = stored_revisions(database)[-2:]
        if len(revisions) < 2:
            raise UsageError(f"{database} holds no two revisions. Name another database to compare it with.")
    for side, revision in zip((old_side, new_side), revisions or (), strict=False):
        stored = stored_revisions(side)
        if revision not in stored:
            raise UsageError(f"{side} holds no revision {revision}, only {', '.join(map(str, stored)) or 'none'}.")
    selection = _select_in_either(old_side, new_side, filters) if other else select(database, **filters)
    old, new = (replace(selection, revision=revision) for revision in revisions or (None, None))
    return differences(Side(old_side, old), Side(new_side, new), with_sources)


def _select_in_either(old: Database, new: Database, filters: Mapping[str, Any]) -> Selection:
    """Select what the filters match in either database. A model may be in only one, or have other groups in each."""
    try:
        in_old = select(old, **filters)
    except UsageError:
        return select(new, **filters)
    try:
        in_new = select(new, **filters)
    except UsageError:
        return in_old
    if in_old.hashes is None or in_new.hashes is None:
        return in_old
    return replace(in_old, hashes={*in_old.hashes, *in_new.hashes})
