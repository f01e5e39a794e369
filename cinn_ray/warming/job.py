"""What a warming job is asked to do.

Each option is declared once, as a field of `Job`. The keys of job files, the flags of `cinn-ray warm` and the archive
that `submit` sends all follow from the fields. `cinn_ray.warm` repeats their names for `help()` and type checkers.
"""

# ruff: noqa: RUF009  # `_option` returns a dataclass field.

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from cinn_ray.backends.targets import is_gpu_target
from cinn_ray.errors import UsageError
from cinn_ray.formats.precision import parse_precision
from cinn_ray.formats.records import DEFAULT_TRIALS
from cinn_ray.util.files import with_home
from cinn_ray.util.keys import parse_key_path
from cinn_ray.util.units import listed_names, parse_count, parse_time
from cinn_ray.warming.job_file import read_job_file
from cinn_ray.warming.options import (
    FileForm,
    Flag,
    Option,
    RangeLike,
    Ranges,
    WeightedShape,
    parse_address,
    parse_dim_flags,
    parse_disabled_passes,
    parse_input_values,
    parse_ranges,
    parse_requirement,
    parse_shapes,
    parse_targets,
    parse_thread_counts,
    parse_value_flags,
)

if TYPE_CHECKING:
    from cinn_ray.frontends.source import ModelSource
    from cinn_ray.planning.planner import PlannedModel

Mode: TypeAlias = Literal["build", "dry run", "check", "check tuned"]
T = TypeVar("T")


def _option(default: T, key: str, **declaration: Any) -> T:
    """Return a dataclass field that carries an `Option`, whose other attributes are the keyword arguments.

    `key` is the option's name in a job file and in `make_job`, which may differ from the field's.
    """
    return field(default_factory=lambda: default, metadata={"option": Option(key, **declaration)})


@dataclass(frozen=True)
class Job:
    """The parsed options of a job. Times are in seconds."""

    models: "tuple[ModelSource | PlannedModel, ...]" = _option(
        (),
        "models",
        parse=tuple,
        file=FileForm(list, "a list of paths, or of tables with a path", item_kind=str | dict),
    )
    ranges: Ranges = _option(
        {},
        "dims",
        parse=parse_ranges,
        file=FileForm(dict, "a table of ranges"),
        flag=Flag(
            "--dim",
            "The sizes to tune a dim for; NAME=N pins it.",
            position=1,
            metavar="NAME=LO..HI",
            kind=list[str],
            convert=parse_dim_flags,
        ),
    )
    targets: tuple[str, ...] = _option(
        (),
        "targets",
        parse=parse_targets,
        file=FileForm(list, "a list of targets"),
        flag=Flag(
            "--target",
            "cpu (this machine), cuda (the workers' GPUs), cuda:sm_90, cpu:aarch64, hip:gfx90a, sycl, ...",
            position=2,
            metavar="T",
            kind=list[str],
        ),
    )
    precision: str = _option(
        "",
        "precision",
        parse=parse_precision,
        file=FileForm(str, '"bfloat16", "float16" or "tf32"'),
        flag=Flag(
            "--precision",
            "Round the float32 operands of matrix products to bfloat16, float16 or tf32. Default: no rounding.",
            position=3,
            metavar="TYPE",
        ),
    )
    db: str | os.PathLike[str] | None = _option(
        None,
        "db",
        file=FileForm(str, "a path or a URL"),
        flag=Flag(
            "--db",
            "A SQLite file, or a URL. Default: $CINN_RAY_DB, else one in the cache folder.",
            position=4,
            metavar="DB",
        ),
    )
    address: str | None = _option(
        None,
        "address",
        parse=parse_address,
        file=FileForm(str, "the address of a Ray cluster"),
        flag=Flag("--address", "A Ray cluster. Default: an embedded one.", position=5, metavar="RAY"),
    )
    trials: int = _option(
        DEFAULT_TRIALS,
        "trials",
        parse=partial(parse_count, "trials", least=0),
        file=FileForm(int, "a number"),
        flag=Flag(
            "--trials",
            f"Candidates per group; 0 builds defaults only. Default: {DEFAULT_TRIALS}.",
            position=6,
            metavar="N",
            kind=int,
        ),
    )
    workers: int | None = _option(
        None,
        "workers",
        parse=partial(parse_count, "workers", least=1),
        file=FileForm(int, "a number"),
        flag=Flag("--workers", "Builders. Default: one for each CPU.", position=8, metavar="N", kind=int),
    )
    cache: bool = _option(
        True,
        "cache",
        flag=Flag(
            "--no-cache", "Build every group afresh, even repeated ones.", position=9, kind=bool, convert=operator.not_
        ),
    )
    disabled_passes: tuple[str, ...] = _option(
        (),
        "disable_passes",
        parse=parse_disabled_passes,
        file=FileForm(list, "a list of passes"),
        flag=Flag(
            "--disable-pass",
            "Leave out an optional pass. Such kernels are stored apart.",
            position=10,
            metavar="NAME",
            kind=list[str],
        ),
    )
    # Tuning favours these shapes, in proportion to their weights.
    shapes: tuple[WeightedShape, ...] = _option(
        (),
        "shapes",
        parse=parse_shapes,
        file=FileForm(list, "[[shapes]] tables, each with dims and a weight", item_kind=dict),
    )
    time_budget: float | None = _option(
        None,
        "time_budget",
        parse=partial(parse_time, "time_budget"),
        file=FileForm(int | float | str, 'seconds, or a time such as "8h"'),
        flag=Flag("--time-budget", "When tuning ends, such as 30m or 8h. Default: never.", position=7, metavar="TIME"),
    )
    # Kernels are tuned once for each of these models of GPU, and once for each of these thread counts.
    gpus: tuple[str, ...] = _option((), "gpus", parse=tuple, file=FileForm(list, "a list of names of GPU models"))
    threads: tuple[int, ...] = _option(
        (), "threads", parse=parse_thread_counts, file=FileForm(list, "a list of thread counts", item_kind=int)
    )
    fallback: bool = _option(
        True,
        "fallback",
        file=FileForm(bool, "true or false"),
        flag=Flag(
            "--no-fallback",
            "Refuse a model with ops that we do not compile.",
            position=12,
            kind=bool,
            convert=operator.not_,
        ),
    )
    denied_ops: tuple[str, ...] = _option(
        (),
        "deny_ops",
        parse=partial(listed_names, "deny_ops"),
        file=FileForm(list, "a list of ONNX ops"),
        flag=Flag("--deny-op", "Send this ONNX op to onnxruntime.", position=11, metavar="NAME", kind=list[str]),
    )
    values: Mapping[str, Any] = _option(
        {},
        "values",
        parse=parse_input_values,
        file=FileForm(dict, "a table with a number or a list for each input"),
        flag=Flag(
            "--value",
            "The value of an input that decides a shape.",
            position=13,
            metavar="INPUT=N,N",
            kind=list[str],
            convert=parse_value_flags,
        ),
    )
    dry_run: bool = _option(
        False, "dry_run", flag=Flag("--dry-run", "Say what is stored and what is left to do.", position=14, kind=bool)
    )
    check: bool = _option(
        False,
        "check",
        flag=Flag("--check", "Build nothing, and exit with 1 if any kernel is missing.", position=15, kind=bool),
    )
    require: str | None = _option(
        None,
        "require",
        parse=parse_requirement,
        flag=Flag("--require", "With --check: an untuned kernel is missing too.", position=16, metavar="tuned"),
    )
    misses: bool = _option(
        False,
        "misses",
        file=FileForm(bool, "true or false"),
        flag=Flag("--misses", "Tune the shapes that servers recorded.", position=17, kind=bool),
    )
    misses_file: str | os.PathLike[str] | None = _option(
        None,
        "misses_file",
        flag=Flag(
            "--misses-file",
            "Also those that a server with a read-only database recorded here.",
            position=18,
            metavar="FILE",
        ),
    )
    # This is only a path, so that no key is in a job's archive, logs or stored settings.
    sign: str | None = _option(
        None,
        "sign",
        parse=parse_key_path,
        flag=Flag("--sign", "Sign what the job builds with this private Ed25519 key.", position=19, metavar="KEY_FILE"),
    )
    watch: bool = _option(
        False,
        "watch",
        file=FileForm(bool, "true or false"),
        flag=Flag("--watch", "With --misses: go on tuning what they record, until stopped.", position=18, kind=bool),
    )
    # The job waits this long for an autoscaler to bring the hardware that it names.
    wait: float = _option(
        0.0,
        "wait",
        parse=partial(parse_time, "wait"),
        file=FileForm(int | float | str, 'seconds, or a time such as "10m"'),
    )
    # These nodes build nothing for the job, and no others time its CPU kernels.
    measuring_nodes: tuple[str, ...] = _option(
        (),
        "measuring_nodes",
        parse=partial(listed_names, "measuring_nodes"),
        file=FileForm(list, "a list of host names, addresses or labels"),
        flag=Flag(
            "--measuring-node",
            "A node of the cluster that only measures: its host name, its address, or a label as KEY=VALUE.",
            position=8,
            metavar="NODE",
            kind=list[str],
        ),
    )
    search_processes: int | None = _option(
        None,
        "search_processes",
        parse=partial(parse_count, "search_processes", least=1),
        file=FileForm(int, "a number"),
        flag=Flag(
            "--search-processes",
            "The most processes that feed a cluster's workers. Default: one for each 128 builders.",
            position=8,
            metavar="N",
            kind=int,
        ),
    )
    # The user gave `trials` or `time_budget`. Only then is a row that was tuned with fewer trials searched again.
    has_explicit_budget: bool = False
    # A job file may give each model its own "dims" and "precision". This has them in the order of the models.
    model_settings: tuple[Mapping[str, Any], ...] = ()
    submission_id: str = ""  # `submit` sets this and the next.
    submitted_by: str = ""

    @property
    def models_with_settings(self) -> "list[tuple[ModelSource | PlannedModel, dict[str, Any]]]":
        """Each model, with the "dims" that are its own and the "precision" that applies to it."""
        settings: Sequence[Mapping[str, Any]] = self.model_settings or [{}] * len(self.models)
        defaults = {"dims": {}, "precision": self.precision}
        return [(model, {**defaults, **own}) for model, own in zip(self.models, settings, strict=True)]

    @property
    def required_trials(self) -> int:
        """The trials that a stored row must have had for this job to count it as tuned."""
        return self.trials if self.has_explicit_budget else min(self.trials, 1)

    @property
    def mode(self) -> Mode:
        if self.check:
            return "check tuned" if self.require == "tuned" else "check"
        return "dry run" if self.dry_run else "build"


OPTIONS: dict[str, Option] = {
    each.metadata["option"].key: each.metadata["option"] for each in fields(Job) if each.metadata
}
FLAGS: dict[str, Flag] = {key: option.flag for key, option in OPTIONS.items() if option.flag}
FIELD_NAMES = {each.metadata["option"].key: each.name for each in fields(Job) if each.metadata}


def make_job(
    models: object, dims: Mapping[str, RangeLike] | None = None, targets: object = None, **arguments: Any
) -> Job:
    """Return the job for some models, or for one job file. The other arguments are options, by their keys.

    An argument that is not None overrides the file's setting, and each model's own. `dims` does so dim by dim.
    """
    sources = list(models) if isinstance(models, list | tuple) else [models]
    file = _find_job_file(sources)
    settings: dict[str, Any] = read_job_file(file, OPTIONS) if file else {"models": sources}
    own_settings = settings.pop("model_settings", ())
    for own in own_settings:
        own["dims"] = {name: ends for name, ends in own["dims"].items() if name not in parse_ranges(dims or {})}
        if arguments.get("precision") is not None:
            own.pop("precision", None)
    if dims is not None:
        settings["dims"] = parse_ranges(settings.get("dims", {})) | parse_ranges(dims)
    arguments["targets"] = listed_names("targets", targets) or None
    settings |= {key: value for key, value in arguments.items() if value is not None}

    job = Job(
        **{FIELD_NAMES[key]: OPTIONS[key].parse(value) for key, value in settings.items()},
        has_explicit_budget="trials" in settings or "time_budget" in settings,
        model_settings=tuple(own_settings),
    )
    job = replace(job, misses=bool(job.misses or job.misses_file))
    if job.watch and not job.misses:
        raise UsageError("watch tunes the shapes that servers record, so give it together with misses.")
    if not job.models and not job.misses:
        raise UsageError("There is no model to warm. Give the path of one, or ask for the recorded misses.")
    takes_recorded_targets = job.misses and not (file and (job.models or job.gpus or job.threads))
    if not job.targets and not takes_recorded_targets:
        job = replace(job, targets=parse_targets(_default_targets(job)))
    if not job.cache and job.workers is None:
        job = replace(job, workers=1)
    _check_combinations(job)
    return job


def _find_job_file(sources: list[Any]) -> Path | None:
    for source in sources:
        if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".toml":
            if len(sources) > 1:
                raise UsageError(f"{source} is a job file, so give it alone, and list the models in it.")
            return with_home(os.fspath(source))
    return None


def _default_targets(job: Job) -> list[str]:
    from cinn_ray.backends.discovery import default_targets

    if job.gpus:
        return ["cuda"]
    return ["cpu"] if job.address else list(default_targets())


def _check_combinations(job: Job) -> None:
    """Refuse an option that would have no effect beside the job's others."""
    unusable = "The job names {0}, but none of its targets has any. Add such a target, or drop {0}."
    if job.gpus and not any(map(is_gpu_target, job.targets)):
        raise UsageError(unusable.format("gpus"))
    if job.threads and all(map(is_gpu_target, job.targets)):
        raise UsageError(unusable.format("threads"))
    if job.watch and (job.mode != "build" or not job.trials or not job.cache):
        raise UsageError("watch tunes and stores, so it goes with none of check, dry_run, no cache and 0 trials.")
    if job.require and not job.check:
        raise UsageError("require says what a check demands, so give it together with check.")
