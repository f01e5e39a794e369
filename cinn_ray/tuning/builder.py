"""The builder, which turns a group and a schedule into a binary. It needs only a CPU and a compiler."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from cinn_ray.backends.registry import AnySchedule, Workload, backend_for, compiler_versions
from cinn_ray.errors import BuildError, OverLimitError
from cinn_ray.formats.records import Binary, Point
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.tuning.inputs import make_probe


@dataclass(frozen=True)
class Rejected:
    """A candidate's own failure. The batch that it is in goes on."""

    reason: Literal["compile_error", "over_limit", "mismatch", "crash", "timeout"]
    detail: str


class UnfitWorkerError(BuildError):
    """This machine can compile nothing, as when its disk is full. That is no candidate's fault."""


parse_record = lru_cache(maxsize=16)(FusionInfo)  # One object for each record keeps its rebuilt graph.


class Builder:
    """The worker that lowers and compiles. These are two calls, since many schedules give the same source."""

    def measure(
        self, record: str, target: str, features: frozenset[str], points: Iterable[Point]
    ) -> dict[Point, Workload]:
        """Describe a group at each of some shapes, for the search to propose schedules by."""
        info = parse_record(record)
        backend = backend_for(target, info, features)
        return {point: backend.measure(info, point) for point in points}

    def lower(self, record: str, target: str, schedule: AnySchedule, disabled: tuple[str, ...]) -> str | Rejected:
        """Return the source of a group's kernel under a schedule."""
        info = parse_record(record)
        try:
            return backend_for(target, info).generate(info, schedule, disabled)
        except OverLimitError as error:
            return Rejected("over_limit", str(error))

    def compile(self, target: str, source: str, may_spill: bool) -> Binary | Rejected:
        """Compile a source. If that fails, raise unless the compiler works on an empty kernel."""
        backend = backend_for(target)
        try:
            return Binary(
                backend.compile(source, may_spill), source, platform.node(), compiler_versions(target, source)
            )
        except OverLimitError as error:
            return Rejected("over_limit", str(error))
        except (BuildError, OSError) as error:
            rejection = Rejected("compile_error", str(error))
        check_compiler(target)
        return rejection

    def make_probe(self, record: str, points: Sequence[Point]) -> bytes:
        return make_probe(parse_record(record).body, points)


def check_compiler(target: str) -> None:
    """Raise `UnfitWorkerError` if this machine cannot compile an empty kernel for the target."""
    backend = backend_for(target)
    try:
        backend.compile(backend.trivial_source, may_spill=True)
    except (BuildError, OSError) as error:
        raise UnfitWorkerError(
            f"The machine {platform.node()!r} cannot compile even an empty kernel. {error}"
        ) from None
