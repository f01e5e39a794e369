"""`cinn_ray.load`, and the loading of the further plans that a model may need while it serves.

With a model's plan and kernels stored, this imports neither Ray, sympy nor onnx, and for a file no SQLAlchemy.
"""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

from cinn_ray.compat.plans import stored_hashes
from cinn_ray.errors import DatabaseError, UsageError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.plan import signed_dims
from cinn_ray.formats.precision import parse_precision
from cinn_ray.formats.records import CALL_SEED
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.source import ModelSource, NeedsSpecialization, Source, feeding
from cinn_ray.kernel_lookup.probing import Prober
from cinn_ray.runtime.executor import Executor
from cinn_ray.runtime.feeds import check_feeds
from cinn_ray.runtime.four_bit import FourBitModel, widen_feeds
from cinn_ray.runtime.host import count_threads, find_host
from cinn_ray.runtime.model import Model, ShapeCounter, Stats
from cinn_ray.runtime.optional_inputs import OptionalInputsModel
from cinn_ray.runtime.overridable import OverridableModel, fed_among
from cinn_ray.runtime.packing import PackedWeights
from cinn_ray.runtime.reseeded import ReseededModel
from cinn_ray.runtime.scalars import ScalarModel
from cinn_ray.runtime.sessions.models import DecoderModel, SessionModel
from cinn_ray.serving.assembling import assemble
from cinn_ray.serving.finding import FoundPlan, PlanFinder
from cinn_ray.serving.pickling import Origin, Serialized
from cinn_ray.serving.refreshing import Refresher
from cinn_ray.storage.connection import Database, Location
from cinn_ray.storage.location import MISSES_VARIABLE
from cinn_ray.storage.serving import read_records
from cinn_ray.util.forking import delaying_fork
from cinn_ray.util.installation import can_compile
from cinn_ray.util.units import listed_names, snake_names


def load(
    model: ModelSource,
    db: Location = None,
    target: str | None = None,
    on_miss: Literal["compile", "error", "record"] = "compile",
    threads: int | None = None,
    fallback: bool = True,
    *,
    precision: object = None,
    device: int = 0,
    disable_passes: Sequence[str] | None = None,
    misses_file: Location = None,
    deny_ops: Sequence[str] | None = None,
    sample: Mapping[str, object] | None = None,
) -> Model:
    """Return a model that is ready to run from the database's kernels.

    With `precision`, a name or a dtype, the float32 operands of matrix products are rounded to that type.
    `sample` holds inputs in host memory. If they do not fit the model, nothing is compiled or stored.
    """
    if on_miss not in ("compile", "error", "record"):
        raise UsageError(f"on_miss must be 'compile', 'error' or 'record', not {on_miss!r}.")
    if misses_file and on_miss != "record":
        raise UsageError("misses_file is only written with on_miss='record'.")
    disabled = snake_names(listed_names("disable_passes", disable_passes))
    if disabled and can_compile():  # Without the compiler, a wrong name shows as a miss.
        from cinn_ray.passes.pipeline import check_optional

        check_optional(disabled)
    if hasattr(model, "SerializeToString"):
        model = Serialized(model.SerializeToString())
    with delaying_fork():
        host = replace(find_host(target or "cpu", device, disabled), threads=count_threads(threads))
        source = open_model(model, fallback, listed_names("deny_ops", deny_ops), parse_precision(precision))
    if sample is not None:
        sample = widen_feeds(sample, source.four_bit_types)
    file = misses_file or os.environ.get(MISSES_VARIABLE)
    misses = Database(file) if file else None
    may_compile = on_miss != "error" and can_compile()
    finder = PlanFinder(
        model,
        Database(db),
        host,
        may_use_gpu=target is None,
        may_compile=may_compile,
        allows_fallback=fallback,
        sample=sample,
        prober=Prober(may_compile),
    )
    packed: PackedWeights = {}
    stats = Stats()
    refresher = Refresher(finder.database, may_compile, packed, stats)
    loader = _Loader(finder, on_miss == "record", misses, packed, stats, refresher)
    origin = Origin(
        load,
        model,
        source,
        {"db": db} | ({"misses_file": misses_file} if misses_file else {}),
        target=target,
        on_miss=on_miss,
        threads=threads,
        fallback=fallback,
        precision=parse_precision(precision),
        device=device,
        disable_passes=tuple(disabled),
        deny_ops=tuple(source.denied),
    )
    fed = fed_among(source.defaults, sample)
    if source.defaults:
        source.share_weights()
    loaded = loader.open(source, fed, loader.load)
    finder.sample = None  # Later calls bring their own.
    if source.defaults:
        source.detach()
        loaded = OverridableModel(loaded, fed, source.defaults, partial(loader.open, source, load=loader.load_later))
    if source.four_bit_types:
        loaded = FourBitModel(loaded, source.four_bit_types)
    source.check_files()
    loaded.origin, loaded.refresher = origin, loader.refresher
    loaded.onnx_interface = source.onnx_interface
    return loaded


@dataclass
class _Loader:
    """Loads each plan of one model. They share their constants and their stats."""

    finder: PlanFinder
    records_shapes: bool
    misses_file: Database | None
    packed: PackedWeights
    stats: Stats
    refresher: Refresher
    lost_database: Database | None = None  # This is the user's database, while a temporary one stands in for it.
    shared: PackedWeights = field(default_factory=WeakValueDictionary)

    def load(self, source: Source) -> Model:
        """Return the model for the source's one plan. It raises NeedsSpecialization if that depends on an input."""
        with delaying_fork(), self.refresher.lock, closing(self.finder.database):
            plan = self.finder.find(source)
            found = plan.found
            self.stats.hits += len(found.groups) - len(found.missing)
            self.stats.compiles += len(found.missing)
            threads, executors = self.finder.host.threads, self.refresher.track(found)
            loaded = assemble(found, source, self.packed, self.shared, threads, self.stats, executors)
            if self.records_shapes:
                loaded.counter = self._recorder(plan, loaded.target)
        if signed_dims(found.plan["inputs"]):
            loaded = ScalarModel(loaded, found.plan["inputs"])
        if "session" in found.plan:
            assert isinstance(loaded, Executor)
            loaded = SessionModel(loaded)
        if "optional_inputs" in found.plan:
            loaded = OptionalInputsModel(loaded, found.plan)
        if CALL_SEED in loaded.input_names:
            loaded = ReseededModel(loaded)
        if "is_decoder" in found.plan:
            loaded = DecoderModel(loaded, partial(self.load_later, source.for_session()))
        return loaded

    def load_later(self, source: Source) -> Model:
        """Load a plan for a model that is serving already, and that goes on doing so if its database is lost."""
        try:
            return self.load(source)
        except DatabaseError as error:
            if not self.finder.may_compile:
                raise
            warn(f"{error} The model compiles what it needs, and cannot store it.", stacklevel=6)
        with tempfile.TemporaryDirectory(prefix="cinn-") as folder:
            finder = replace(self.finder, database=Database(Path(folder, "k.db")))
            return replace(self, finder=finder, lost_database=self.finder.database).load(source)

    def open(self, source: Source, fed: frozenset[str], load: Callable[[Source], Model]) -> Model:
        """Return the model in which the weights named in `fed` are inputs, with one plan or with many."""
        own = source.specialized(feeding(fed)) if fed else source
        fixed: list[dict[str, str]] = []
        # Loading the plan reports a database that cannot be read, or does without it.
        with suppress(DatabaseError), delaying_fork(), self.refresher.lock, closing(self.finder.database):
            fixed = self.finder.fixed_values(own)
        try:  # Where plans are stored for some values of an input, each call must choose.
            return load(own.fixing({name for each in fixed for name in each}) if fixed else own)
        except NeedsSpecialization as need:
            if self.finder.sample is not None:
                check_feeds(need.inputs, self.finder.sample)
            source.detach()
            return self._specialize(source, fed, need, fixed)

    def _specialize(
        self, source: Source, fed: frozenset[str], need: NeedsSpecialization, fixed: Sequence[Mapping[str, str]]
    ) -> Model:
        """Return a model that loads a plan for each value of the inputs that its graph depends on."""
        from cinn_ray.runtime.specialized import SpecializedModel

        self.finder.may_use_gpu = False
        return SpecializedModel(
            need.with_traceback(None),
            lambda asked, values: self.load_later(source.answering(asked, {**feeding(fed), **values})),
            self.finder.host.stored_names[0],
            self.finder.host.hardware,
            self.stats,
            fixed,
        )

    def _recorder(self, plan: FoundPlan, target: str) -> ShapeCounter:
        """Return the counter that records the shapes at which a plan runs untuned."""
        from cinn_ray.serving.shape_recorder import Recorder

        database = self.finder.database
        if plan.planned:
            records = plan.planned.records
        else:
            records = dict(read_records(database, stored_hashes(plan.found.stored)).values())
        return Recorder(self.lost_database or database, self.misses_file, plan.entry, records, target)
