"""The shapes that servers recorded, as work for a job."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

from cinn_ray.backends.target import TargetName
from cinn_ray.backends.targets import stored_name
from cinn_ray.compat.plans import needs_upgrade, stored_hashes
from cinn_ray.errors import ReadOnlyError, UsageError
from cinn_ray.formats.plan import fusion_hashes
from cinn_ray.formats.precision import describe_precision, precision_of
from cinn_ray.formats.records import OPTION_DIGITS
from cinn_ray.planning.demand import Demand, add_traffic, collect_demands
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.planning.ranges import tunable
from cinn_ray.planning.restoring import restore_model
from cinn_ray.serving.shape_recorder import flush_all
from cinn_ray.storage.connection import Database
from cinn_ray.storage.location import MISSES_VARIABLE, default_misses_file
from cinn_ray.storage.misses import copy_uses, forget_misses, list_misses
from cinn_ray.storage.plans import model_id
from cinn_ray.storage.recording import Miss
from cinn_ray.storage.serving import ModelKey, key_of, plans_of, read_records
from cinn_ray.util.units import counted
from cinn_ray.warming.job import Job
from cinn_ray.warming.worklist import WorkItem


class ModelOnTarget(NamedTuple):
    """What a recorded shape belongs to. The target names no disabled passes."""

    model: ModelKey
    target: str

    @classmethod
    def of(cls, miss: Miss) -> Self:
        return cls(miss.model, _without_disabled_passes(miss.target))


class RecordedShapes:
    """The shapes that ran untuned, from the database and the misses file, and the models that they belong to."""

    def __init__(self, job: Job, database: Database, given: Sequence[PlannedModel]) -> None:
        """Read the shapes of the given models. With none given, read those of all stored models."""
        flush_all()
        file = Database(job.misses_file or os.environ.get(MISSES_VARIABLE) or default_misses_file())
        file.signer = database.signer  # A job that signs takes only signed plans, from here too.
        if job.misses_file and not job.watch and not file.exists():
            raise UsageError(f"No shapes were recorded in {file}. Copy the file here from the server.")
        self._sources = list({str(each): each for each in (database, file)}.values())
        self._models = {key_of(model.key, model.constants): model for model in given}
        is_own = job.misses_file or os.environ.get(MISSES_VARIABLE) or str(file) == str(database)

        @cache
        def is_wanted(source: Database, model: ModelKey) -> bool:
            # All of a user's servers share the default file, whichever databases they read.
            return model in self._models if given else bool(source is database or is_own or plans_of(database, model))

        def has_precision(miss: Miss) -> bool:
            return bool(given) or job.precision in ("", precision_of(miss.model.graph_hash))

        def has_passes(miss: Miss) -> bool:
            return miss.target == stored_name(_without_disabled_passes(miss.target), job.disabled_passes)

        recorded = {source: list_misses(source) for source in self._sources}
        found = {source: list(filter(has_precision, misses)) for source, misses in recorded.items()}
        self._misses = {
            source: [miss for miss in misses if has_passes(miss) and is_wanted(source, miss.model)]
            for source, misses in found.items()
        }
        has_others = not given and not all(is_wanted(file, miss.model) for miss in found.get(file, ()))
        self._hint = ""
        if has_others:
            self._hint = f" {file} also has some of models that are not stored here; --misses-file takes those too."
        self._hint += _other_precisions(given, [miss for misses in recorded.values() for miss in misses])
        self.failures: list[str] = []
        self.settled: set[ModelOnTarget] = set()  # `forget` has deleted the shapes of these.

    @property
    def calls(self) -> Counter[ModelOnTarget]:
        calls = Counter[ModelOnTarget]()
        for miss in (miss for misses in self._misses.values() for miss in misses):
            calls[ModelOnTarget.of(miss)] += miss.calls
        return calls

    def only(self, wanted: Collection[ModelOnTarget]) -> Self:
        """Return the shapes of just these models and targets."""
        part, keys = copy(self), {each.model for each in wanted}
        part._models = {key: model for key, model in self._models.items() if key in keys}
        part._misses = {
            source: [miss for miss in misses if ModelOnTarget.of(miss) in wanted]
            for source, misses in self._misses.items()
        }
        return part

    def pass_on_uses(self) -> None:
        """Tell the database which of its models are used by the servers that record in the file."""
        database, *files = self._sources
        if database.is_bundle:
            return
        for file in files:
            with suppress(ReadOnlyError):  # Nothing is pruned from a read-only database.
                copy_uses(file, database)

    def restore_models(self) -> None:
        """Rebuild the models that were not given from their stored plans."""
        for key in dict.fromkeys(miss.model for misses in self._misses.values() for miss in misses):
            if key not in self._models:
                self._restore(key)

    @property
    def misses(self) -> list[Miss]:
        return [miss for misses in self._misses.values() for miss in misses if miss.model in self._models]

    @property
    def models(self) -> list[PlannedModel]:
        return list(self._models.values())

    @property
    def note(self) -> str:
        """The sentence in the job's summary that says what was recorded, and where."""
        counts = [
            f"{counted(len(misses), 'shape')} with {counted(sum(miss.calls for miss in misses), 'call')} in {source}"
            for source, misses in self._misses.items()
            if misses
        ]
        nothing = "no shapes in " + " or ".join(map(str, self._sources))
        return f"Servers recorded {' and '.join(counts) or nothing}.{self._hint}"

    def complete_job(self, job: Job) -> tuple[Job, list[Demand]]:
        """Return the job with the recorded targets and ranges where it names none, and what it has to build."""
        has_ranges = bool(job.ranges or job.shapes or any(model.own_ranges for model in self.models))
        total, sizes = sum(miss.calls for miss in self.misses), defaultdict(list)
        demands = collect_demands(self.models, job.ranges if has_ranges else None, job.cache, job.shapes)
        for key, model in self._models.items():
            add_traffic(
                demands, model, [(self._dims_of(miss), miss.calls / total) for miss in self.misses if miss.model == key]
            )
        for miss in self.misses:
            for name, size in self._dims_of(miss).items():
                sizes[name].append(tunable(size))
        ranges = job.ranges if has_ranges else {name: (min(seen), max(seen)) for name, seen in sizes.items()}
        targets = job.targets or tuple(dict.fromkeys(_without_disabled_passes(miss.target) for miss in self.misses))
        return replace(job, ranges=ranges, targets=targets), demands

    def forget(self, worklist: Sequence[WorkItem]) -> None:
        """Delete the recorded shapes of each model and target that the job tuned to the end."""
        targets = {work.placement.target for work in worklist if work.placement.can_time}
        unfinished = {(work.demand.info.hash, work.placement.target) for work in worklist if work.missing}
        done = {
            ModelOnTarget(key, target)
            for key, model in self._models.items()
            for target in targets
            if unfinished.isdisjoint((name, target) for name in fusion_hashes(model.plan))
        }
        kept = set[ModelOnTarget]()
        for source, misses in self._misses.items():
            tuned = [miss for miss in misses if ModelOnTarget.of(miss) in done]
            try:
                forget_misses(source, tuned)
            except ReadOnlyError:  # A later job finds those shapes tuned, and does nothing.
                kept.update(map(ModelOnTarget.of, tuned))
        self.settled = done - kept

    def _dims_of(self, miss: Miss) -> Mapping[str, int]:
        """Return a shape by its plan's dims. Modules that share a part may each have their own names for them."""
        names = self._models[miss.model].plan["dims"]
        is_renamed = len(names) == len(miss.dims) and miss.dims.keys() != set(names)
        return dict(zip(names, miss.dims.values(), strict=True)) if is_renamed else miss.dims

    def _restore(self, key: ModelKey) -> None:
        """Rebuild a model from its stored plan and records, or add a failure that asks for its file."""
        problem = "is not stored in full" + (" under a trusted key" if self._sources[0].trusted_keys else "")
        for entry in (entry for source in self._sources for entry in plans_of(source, key)):
            if needs_upgrade(entry.plan):
                problem = f"({entry.model}) has matrix products that release 0.1.0 planned"
                continue
            hashes = stored_hashes(entry.plan)
            found = (read_records(source, hashes) for source in self._sources)
            records = {name: text for some in found for name, (text, _) in some.items()}
            if records.keys() == hashes:
                self._models[key] = restore_model(
                    entry.model, entry.graph_hash, entry.constants, entry.plan, entry.revision, records
                )
                return
        words = "warm MODEL --misses"
        if precision := precision_of(key.graph_hash):
            words += f" --precision {precision}"
        command = self._sources[0].hint(words)
        self.failures.append(f"Model {model_id(key)} {problem}, so its shapes need its file: {command}")


def _other_precisions(given: Sequence[PlannedModel], recorded: Sequence[Miss]) -> str:
    """Return a sentence if these models' shapes were recorded under another precision than the job's."""
    graphs = {model.key[OPTION_DIGITS:] for model in given}
    keys = {miss.model.graph_hash for miss in recorded}
    others = {precision_of(key) for key in keys if key[OPTION_DIGITS:] in graphs}
    others -= {precision_of(model.key) for model in given}
    if not others:
        return ""
    listing = " and ".join(map(describe_precision, sorted(others)))
    return f" Those that ran {listing} are left for a job with the same --precision."


def _without_disabled_passes(target: str) -> str:
    return TargetName.parse(target).target
