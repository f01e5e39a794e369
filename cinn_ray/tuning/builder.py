"""Making binaries. Needs only a CPU and a compiler."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from cinn_ray.backends.cpu.codegen import generate_source
from cinn_ray.backends.cpu.compiler import CompileError, compile_kernel
from cinn_ray.backends.cpu.target import TARGETS
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.lowering.schedule import Schedule
from cinn_ray.records import Binary


@dataclass(frozen=True)
class Rejected:
    """A candidate's own failure. The batch that it is in goes on."""

    reason: Literal["compile_error", "mismatch", "crash", "timeout"]
    detail: str


parse_record = lru_cache(maxsize=16)(FusionInfo)  # One object for each record keeps its rebuilt graph.


class Builder:
    """Lowering is apart from compiling, since many schedules give a source that is already compiled."""

    def lower(self, record: str, target: str, schedule: Schedule) -> str:
        return generate_source(parse_record(record), schedule, TARGETS[target])

    def compile(self, target: str, source: str) -> Binary | Rejected:
        try:
            return Binary(compile_kernel(source, TARGETS[target].march), source)
        except CompileError as error:
            return Rejected("compile_error", str(error))
