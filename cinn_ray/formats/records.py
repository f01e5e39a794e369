"""The records that tuning produces and the database keeps. They are plain data, so neither side needs the other."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any, Final, Literal, NamedTuple, Self, TypeAlias

DEFAULT_TRIALS = 24
REPORT_SECONDS = 3600.0  # A server that records says this often that it has its model loaded.
# Denied ops and a precision change only these first digits of a model's key, so that its file finds all its plans.
OPTION_DIGITS = 16
UNNAMED = "the ModelProto"  # A model without a file goes by this name.
MODULE_PREFIX = "torch.compile:"  # This comes before the stored name of a compiled module, which has many plans.
CALL_SEED = "(seed of the call)"  # This is the hidden input of a model whose random numbers are new on each call.
LIBRARY: Final = "library"  # A step that calls a library has this status and bucket. No stored row does.

Status: TypeAlias = Literal["tuned", "inherited", "untuned"]
Point: TypeAlias = tuple[int, ...]  # A point gives each dim of a group a size.


class System(NamedTuple):
    """The `system` column of a kernel row, such as "linux", or "linux/8 threads" for a row that was tuned."""

    os: str
    hardware: str = ""  # This is a `Hardware` as text.

    @classmethod
    def parse(cls, text: str) -> Self:
        os, _, hardware = text.partition("/")
        return cls(os, hardware)

    @staticmethod
    def like_pattern(os: str) -> str:
        """Return the pattern for SQL's LIKE that matches this OS with any hardware, or with none."""
        return f"{os}%"

    def __str__(self) -> str:
        return f"{self.os}/{self.hardware}" if self.hardware else self.os


class Hardware(NamedTuple):
    """What a row was made on, as in "AMD EPYC (AuthenticAMD 25 17), +avx512_bf16+avx512_vnni, 8 threads"."""

    model: str = ""  # This is a model of GPU or of processor. Release 0.1.0 recorded none for a processor.
    features: frozenset[str] = frozenset()  # Its job could choose among these optional instructions.
    threads: int = 0  # It is 0 unless the job named a number.

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = re.fullmatch(r"(.*?)(?:(?:^|, )\+([\w+]+))?(?:(?:^|, )(\d+) threads)?", text, re.DOTALL)
        assert parts
        return cls(parts[1], frozenset(parts[2].split("+") if parts[2] else ()), int(parts[3] or 0))

    @property
    def is_any_model(self) -> bool:
        """Whether it names at most features, as a placeholder's does."""
        return not (self.model or self.threads)

    def is_within(self, other: Self) -> bool:
        """Return whether all that it names is as in the other."""
        return all(own == its for own, its in zip(self, other, strict=True) if own)

    def kinship(self, model: str) -> int:
        """Score how near its processor is to a model: by the leading numbers that agree, and then by the name."""
        own, other = (name.rpartition("(")[2].rstrip(")").split() for name in (self.model, model))
        agreeing = len(list(takewhile(bool, map(eq, own, other))))
        return agreeing + 1 if self.model == model else agreeing

    def __str__(self) -> str:
        features = "".join(f"+{name}" for name in sorted(self.features))
        return ", ".join(filter(None, [self.model, features, f"{self.threads} threads" if self.threads else ""]))


@dataclass(frozen=True)
class Binary:
    """A kernel's or a launcher's machine code, with the source that it was compiled from."""

    code: bytes
    source: str = ""
    # A builder names itself and its compiler in these two. They are empty in a binary that was read back.
    host: str = field(default="", compare=False)
    compiler: str = field(default="", compare=False)

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.code).hexdigest()


@dataclass(frozen=True)
class Check:
    """What comparing a binary with the reference has shown.

    One that is "unchecked" has not run anywhere. One is "uncheckable" if no shape is small enough for the reference.
    """

    outcome: Literal["passed", "failed", "unchecked", "uncheckable"]
    detail: str = ""


@dataclass(frozen=True)
class Timing:
    """A kernel's time beside the default schedule's, as geometric means over points that were measured in turns."""

    time_us: float
    default_time_us: float
    points: tuple[Point, ...]
    threads: int
    device: str

    @property
    def gain(self) -> float:
        return self.default_time_us / self.time_us


@dataclass(frozen=True)
class KernelRecord:
    """The kernel that a job chose for one bucket of a group."""

    bucket: str
    status: Status | Literal["library"]
    schedule: dict[str, Any]
    binary: Binary
    timing: Timing | None = None
    trial_budget: int = 0  # Its group was given this many trials. Only a job with more searches it again.

    @property
    def is_placeholder(self) -> bool:
        """Whether no search chose its schedule for this revision and hardware."""
        return self.status == "untuned" or (self.status == "inherited" and not self.trial_budget)


@dataclass(frozen=True, kw_only=True)
class StoredKernel(KernelRecord):
    """A kernel as it is read from the database, with the key and the state of its row."""

    fusion_hash: str
    target: str
    revision: int
    hardware: str = ""  # This is the text of `made_on`.
    is_pinned: bool = False
    is_intact: bool = True  # The binary of a row that is not intact is empty.
    is_dropped: bool = False  # A repair found its binary damaged, or a check found it wrong.
    is_untrusted: bool = False  # No trusted key signed it, so it counts as dropped.
    is_unchecked: bool = False  # It has never run, or release 0.1.0 stored it and left no sign that it has.
    probe: bytes = b""  # An unchecked kernel must pass this before it is served. One of release 0.1.0 has none.
    ops: str = ""  # This is its group's summary, if that is stored.

    @property
    def place(self) -> str:
        return f"{self.target} on {self.hardware}" if self.hardware else self.target

    @property
    def made_on(self) -> Hardware:
        """What it was tuned on. A placeholder names only its job's features, and only if its binary needs any."""
        return Hardware.parse(self.hardware)

    @property
    def tuned_on(self) -> Hardware:
        """The model and the threads that it was tuned on, or neither if it is untuned.

        A row that took all of a node's cores names no threads, so its timing tells.
        """
        if self.status == "untuned":
            return Hardware()
        model, _, threads = self.made_on
        if not self.timing:
            return Hardware(model, threads=threads)
        if self.target.startswith("cpu:"):
            return Hardware(model, threads=threads or self.timing.threads)
        return Hardware(model or self.timing.device)


@dataclass(frozen=True)
class Trial:
    """The outcome of one candidate in one bucket. The bucket is empty if it failed before it reached any."""

    bucket: str
    schedule: dict[str, Any]
    outcome: Literal["timed", "compile_error", "over_limit", "mismatch", "crash", "timeout"]
    time_us: float | None = None
    detail: str = ""


def is_module_name(name: str) -> bool:
    """Return whether a stored name is a compiled module's. Release 0.1.0 called them all "torch.compile"."""
    return f"{name}:".startswith(MODULE_PREFIX)


def shown_name(name: str) -> str:
    """Return a stored name as listings give it, without a compiled module's prefix."""
    return name.removeprefix(MODULE_PREFIX)
