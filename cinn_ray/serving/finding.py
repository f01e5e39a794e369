"""Finding the plan and the kernels that `load` serves, and deciding what happens when some are missing or outdated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from cinn_ray.errors import BuildError, MissError, TrustError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.plan import Plan, Question, with_dim_names
from cinn_ray.formats.records import CALL_SEED
from cinn_ray.frontends.hub.names import stored_name
from cinn_ray.frontends.source import ModelSource, NeedsSpecialization, Source
from cinn_ray.kernel_lookup.lookup import LookupResult, look_up, look_up_stored, split_outdated
from cinn_ray.kernel_lookup.probing import Prober
from cinn_ray.runtime.feeds import check_feeds, compute_sizes
from cinn_ray.runtime.host import Host
from cinn_ray.runtime.optional_inputs import complete_feeds
from cinn_ray.runtime.scalars import carriers_for, with_carriers
from cinn_ray.runtime.sessions.feeds import NO_HISTORY, SessionInputs
from cinn_ray.storage.connection import Database
from cinn_ray.storage.serving import PlanEntry, find_plans, plans_of_graph
from cinn_ray.storage.signatures import NO_TRUSTED_KEY, SIGN_IT
from cinn_ray.util.installation import can_compile

if TYPE_CHECKING:
    from cinn_ray.planning.planner import PlannedModel


class FoundPlan(NamedTuple):
    """A plan with all its kernels."""

    found: LookupResult
    entry: PlanEntry
    planned: "PlannedModel | None"  # It is None if the plan came from the database.


@dataclass
class PlanFinder:
    """Finds each plan of one loaded model. The first may choose a GPU, and the others then stay on its device."""

    model: ModelSource
    database: Database
    host: Host
    may_use_gpu: bool
    may_compile: bool  # The user allows it, and this installation can.
    allows_fallback: bool
    sample: Mapping[str, object] | None
    prober: Prober
    has_warned: bool = False  # One warning of an outdated plan is enough, though each specialization may have one.

    def find(self, source: Source) -> FoundPlan:
        """Return the source's stored plan, or else plan it now. Kernels that it lacks are compiled, or an error."""
        database = self.database
        entries = find_plans(database, source.key, source.constant)
        entries = [entry for entry in entries if self.allows_fallback or "pieces" not in entry.plan]
        entries = [entry for entry in entries if entry.constants.keys() >= set(source.fixed_inputs)]
        # A plan that was made for an input's value comes before the one for all its values.
        entries.sort(key=lambda entry: len(source.specialized_values.keys() - entry.constants.keys()))
        entries = [entry for entry in entries if "session" in entry.plan or not source.is_for_session]
        if not entries and (need := self._stored_question(source)):
            raise need
        right, outdated, fault = split_outdated(entries, source.label, source.corrected_ops)
        found = look_up_stored(database, right, self.host, self.may_use_gpu, self.prober)
        old = None if found else look_up_stored(database, outdated, self.host, self.may_use_gpu, self.prober)
        if old and old.is_complete:
            result = self._replace_outdated(source, entries, old, fault)
        else:
            result = self._ensure_kernels(source, entries, found, self.host)
        # The model's later plans share packed weights with this one, so they must run on the same device.
        self.host, self.may_use_gpu = replace(result.found.host, threads=self.host.threads), False
        return result

    def _stored_question(self, source: Source) -> NeedsSpecialization | None:
        """Return the next question on the way to a stored plan that fits all the values that the source has so far."""
        found: list[Question] = []
        for entry in plans_of_graph(self.database, source.key):
            asked = {each["need"]["name"]: each for each in entry.plan.get("questions", ())}
            unanswered = {name: each for name, each in asked.items() if name not in source.specialized_values}
            if not unanswered or ("pieces" in entry.plan and not self.allows_fallback):
                continue
            # A value that no stored plan was made for should get the one plan for all values, where that can be made.
            is_overspecialized = any(
                each["is_optional"] and name not in source.fixed_inputs for name, each in unanswered.items()
            )
            if is_overspecialized and can_compile():
                continue
            if any(source.constant(name) != value for name, value in entry.constants.items() if name not in unanswered):
                continue
            question = next(iter(unanswered.values()))
            if is_overspecialized:
                found.append(question)
            else:
                found.insert(0, question)
        return NeedsSpecialization(**found[0]["need"]) if found else None

    def fixed_values(self, source: Source) -> list[dict[str, str]]:
        """Return the digests of the integer inputs' values, for each stored plan that was made for some."""
        if not source.integer_inputs:
            return []
        found = (
            {name: entry.constants[name] for name in source.integer_inputs if name in entry.constants}
            for entry in plans_of_graph(self.database, source.key)
        )
        return list(filter(None, found))

    def _ensure_kernels(
        self, source: Source, entries: Sequence[PlanEntry], found: LookupResult | None, host: Host
    ) -> FoundPlan:
        """Plan the model for the host unless a stored plan was found, and see to it that it has all its kernels."""
        database, planned = self.database, None
        if found is None:
            self._report_untrusted_plan(source, entries)
            if not can_compile():
                raise self._miss_without_planning(source, entries, host)
            from cinn_ray.planning.planner import plan_model

            planned = plan_model(source)
            found = look_up(database, planned.plan, host, self.prober)
            if found.missing and not found.skipped:
                self._warn_of_skipped(entries, host)
            entries = [PlanEntry(stored_name(source.label), planned.key, planned.constants, planned.plan)]
        self.prober.save(database)
        found.report_faults(database)
        if self.sample is not None:
            _check_sample(found.plan, self.sample)
        if not (self.may_compile or found.is_complete):
            from cinn_ray.explain.miss_message import miss_error

            raise miss_error(database, found.host, self.model, source, planned, found.missing)
        entry = next(each for each in entries if each.plan is found.stored)
        if planned and source.dim_names:
            entry = replace(entry, plan=with_dim_names(entry.plan, source.dim_names))
        if self.may_compile and (planned or not found.is_complete):
            from cinn_ray.serving.compile_on_miss import compile_missing

            compile_missing(database, found, entry, planned)
        return FoundPlan(found, entry, planned)

    def _miss_without_planning(self, source: Source, entries: Sequence[PlanEntry], host: Host) -> MissError:
        """Return the error for a model whose stored plans, if it has any, all lack some kernels."""
        from cinn_ray.explain.miss_message import miss_error

        found = look_up(self.database, entries[0].plan, host, self.prober) if entries else None
        if found:
            found.report_faults(self.database)
        return miss_error(self.database, host, self.model, source, None, found.missing if found else None)

    def _report_untrusted_plan(self, source: Source, entries: Sequence[PlanEntry]) -> None:
        """Raise if the model's only plans are untrusted. Where this process may compile, it makes its own and warns.

        Servers that record shapes store unsigned plans, and must not be locked out by those.
        """
        if not entries and find_plans(self.database, source.key, source.constant, untrusted=True):
            problem = f"{NO_TRUSTED_KEY} signed the plan of {source.label}"
            if not self.may_compile:
                raise TrustError(f"{self.database} is refused, since {problem}. {SIGN_IT}")
            warn(f"In {self.database}, {problem}, so it is planned here. {SIGN_IT}", stacklevel=7)

    def _warn_of_skipped(self, entries: Sequence[PlanEntry], host: Host) -> None:
        """Say why the host cannot run a stored plan's kernels. A new plan has other groups, so its lookup cannot."""
        for entry in entries:
            stored = look_up(self.database, entry.plan, host)
            if stored.missing and stored.skipped:
                for sentence in stored.describe_skipped(self.database):
                    warn(sentence, stacklevel=6)
                return

    def _replace_outdated(
        self, source: Source, entries: Sequence[PlanEntry], old: LookupResult, fault: str
    ) -> FoundPlan:
        """Replace an outdated plan on the device that it served. It serves on only where nothing may be compiled."""
        if self.may_compile:
            try:
                return self._ensure_kernels(source, entries, None, old.host)
            except BuildError as error:
                fault += f" Its corrected plan cannot be compiled here. {error}"
        if not self.has_warned:
            from cinn_ray.explain.miss_message import outdated_message

            self.has_warned = True
            warn(outdated_message(self.database, old.host, self.model, source, fault), stacklevel=5)
        return self._ensure_kernels(source, entries, old, old.host)


def _check_sample(plan: Plan, sample: Mapping[str, object]) -> None:
    """Raise if the sample inputs do not fit the plan."""
    sample = complete_feeds(plan, sample)
    if "session" in plan:
        sample, _ = SessionInputs(plan).complete(sample, NO_HISTORY)
    own = [spec for spec in plan["inputs"] if spec["name"] != CALL_SEED]
    shapes = check_feeds(own, sample)
    if "pieces" not in plan:  # With partitions, some sizes are known only once those have run.
        shapes += (each.shape for each in carriers_for(own, sample).values())
        compute_sizes(plan | {"inputs": with_carriers(own)}, shapes)
