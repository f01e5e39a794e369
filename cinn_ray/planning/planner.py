"""Planning a model: reading its graph, and noting in its plan which models and calls that plan is for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.formats.plan import SESSION, Plan
from cinn_ray.formats.versions import REVISION
from cinn_ray.frontends.source import Source
from cinn_ray.graph.decoding import SessionGraph, find_decoder, keep_cache_in_place
from cinn_ray.graph.node import Graph
from cinn_ray.planning.plan_builder import PlanBuilder, PlannedGroup
from cinn_ray.planning.verification import verify_plan
from cinn_ray.symbolic.constraints import Constraints


@dataclass(frozen=True)
class PlannedModel:
    """A model's plan, with all that warming and `explain` need to know of it."""

    label: str
    key: str
    constants: dict[str, str]  # This holds the digest of each weight that planning read.
    plan: Plan
    groups: list[PlannedGroup]
    constraints: Constraints
    library_ops: Counter[str]  # This counts the ops in fallback partitions.
    revision: int = REVISION
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # The model declares these.
    corrected_ops: list[str] = field(default_factory=list)  # `Source.corrected_ops` gave these.
    dim_aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    computed_tensors: frozenset[str] = frozenset()
    own_ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # A job file gave these for it alone.

    @property
    def records(self) -> dict[str, str]:
        """The summary of each group and leaf, by its record."""
        parts = (each for group in self.groups for each in group.forms)
        return {info.text: info.summary for info in dict.fromkeys(each.info for each in parts)}


def plan_model(source: Source) -> PlannedModel:
    """Plan a model, or raise `NeedsSpecialization` if its graph depends on what only a call can tell."""
    try:
        return _plan_model(source)
    except RecursionError:  # Nothing recurses over the graph, but sympy does over a formula.
        raise ModelError(
            f"In {source.label}, a size follows from the dims through too many nested divisions, minima and maxima. "
            "The limit is about 80. Fix that dim's size when you export the model, or export it in several parts."
        ) from None


def _plan_model(source: Source) -> PlannedModel:
    constants = {}

    def read_weight(name: str) -> Array:
        constants[name] = source.digest(name)
        return source.value(name)

    graph = source.graph(read_weight)
    is_decoder = not source.is_inside_pytorch and find_decoder(graph) is not None  # There, PyTorch owns the cache.
    if source.is_for_session:
        constants[SESSION] = source.constant(SESSION)
    if source.is_for_session or (is_decoder and source.hides_cache):
        session = _session_graph(graph, source.label)
        graph = session.graph
        builder = PlanBuilder(graph, source.precision)
        plan = builder.run_for_session(session)
    else:
        builder = PlanBuilder(graph, source.precision)
        plan = builder.run_partitioned() if graph.partitions else builder.run()
        if is_decoder:
            plan["is_decoder"] = True
    verify_plan(plan, {each.info.hash: len(each.inputs) for group in builder.groups for each in group.forms})
    if source.precision:
        plan["precision"] = source.precision
    if source.questions:
        plan["questions"] = [
            {"need": dict(vars(need)), "is_optional": need.name in source.fixed_inputs and not need.rank_of}
            for need in source.questions
        ]
    if source.optional_inputs:
        plan["optional_inputs"] = dict(source.optional_inputs)
    return PlannedModel(
        label=source.label,
        key=source.key,
        constants=constants,
        plan=plan,
        groups=builder.groups,
        constraints=graph.constraints,
        library_ops=builder.library_ops,
        ranges=source.ranges,
        corrected_ops=source.corrected_ops(),
        dim_aliases=source.dim_aliases,
        computed_tensors=source.computed_tensors,
    )


def _session_graph(graph: Graph, label: str) -> SessionGraph:
    try:
        return keep_cache_in_place(graph)
    except ModelError as error:
        raise ModelError(f"A session cannot keep the cache of {label}: {error}.") from None
