"""Reading one group for the report: its buckets on each target and hardware."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from statistics import geometric_mean

from cinn_ray.formats.buckets import GENERIC, lower_edges
from cinn_ray.formats.fusion_record import FusionRecord
from cinn_ray.reporting.bytes_moved import bytes_moved
from cinn_ray.reporting.sources import Source, SourceReader
from cinn_ray.reporting.tallies import hardware_of, precedence
from cinn_ray.storage.connection import Database
from cinn_ray.storage.queries import list_kernels
from cinn_ray.storage.report_queries import read_trial_times
from cinn_ray.storage.rows import Row
from cinn_ray.storage.selection import Selection
from cinn_ray.storage.serving import read_records


@dataclass(frozen=True)
class Bucket:
    """One bucket of a panel: its kernel, and the trials that led to it."""

    row: Row  # This is the row that serves.
    trials: list[float | None]  # Each is a time, or None for a trial that failed or was dropped.
    bytes: float | None  # One call moves this many, at the shapes that were timed.

    def bandwidth(self, column: str = "time_us") -> float:
        """Return the GB/s that go with the time in this column of the row."""
        return float(self.bytes / self.row[column] / 1e3)


@dataclass(frozen=True)
class Panel:
    """A group's kernels for one target and hardware."""

    target: str
    hardware: str
    buckets: list[Bucket]  # The smallest comes first.
    generic: Row | None

    @property
    def devices(self) -> list[tuple[str, int]]:
        """The devices that the buckets were timed on, each with its number of threads."""
        return sorted({(each.row["device"], each.row["threads"]) for each in self.buckets if each.row["time_us"]})

    @property
    def rows(self) -> list[Row]:
        return [bucket.row for bucket in self.buckets] + ([self.generic] if self.generic else [])


@dataclass(frozen=True)
class Group:
    """One group's section of the report."""

    fusion_hash: str
    ops: str
    is_intact: bool  # It is false if the group's record has been altered.
    panels: list[Panel]
    superseded: int  # A pin or a later revision hides this many rows.
    sources: list[Source]
    sources_left_out: int


def read_group(
    database: Database, fusion_hash: str, targets: Collection[str], source_reader: SourceReader
) -> Group | None:
    """Read a group's section, or return None if its kernels have been deleted since they were counted."""
    rows = list_kernels(database, Selection(hashes=[fusion_hash], targets=targets))
    if not rows:
        return None
    stored = read_records(database, {fusion_hash})
    record = FusionRecord.parse(stored[fusion_hash][0]) if stored else None
    trials: dict[tuple[str, int, str, str], list[float | None]] = defaultdict(list)
    for trial in read_trial_times(database, fusion_hash):
        trials[trial["target"], trial["revision"], trial["bucket"], trial["hardware"]].append(trial["time_us"])

    def bucket(row: Row) -> Bucket:
        key = row["target"], row["revision"], row["bucket"], row["hardware"]
        return Bucket(row, trials[key], _mean_bytes(record, row))

    panels = []
    for target, hardware, serving in _serving_rows(rows):
        generic = serving.pop(GENERIC, None)
        labels = sorted(serving, key=lambda label: (_elements(label), lower_edges(label)))
        panels.append(Panel(target, hardware, [bucket(serving[label]) for label in labels], generic))
    shown = list({id(row): row for panel in panels for row in panel.rows}.values())
    sources, sources_left_out = source_reader.read(shown)
    return Group(
        fusion_hash=fusion_hash,
        ops=rows[0]["ops"],
        is_intact=bool(stored),
        panels=panels,
        superseded=len(rows) - len(shown),
        sources=sources,
        sources_left_out=sources_left_out,
    )


def _serving_rows(rows: Sequence[Row]) -> Iterator[tuple[str, str, dict[str, Row]]]:
    """Yield each target and hardware, with the row that serves each bucket there."""
    ranked = sorted(rows, key=lambda row: precedence(row["pinned"], row["revision"], row["status"]))
    for target in sorted({row["target"] for row in rows}):
        found = [(hardware_of(row["system"], row["time_us"]), row) for row in ranked if row["target"] == target]
        for hardware in sorted({owner for owner, _ in found if owner is not None}) or [""]:
            yield target, hardware, {row["bucket"]: row for owner, row in found if owner in (hardware, None)}


def _elements(label: str) -> int:
    """Return the number of elements of a bucket's smallest shape."""
    return prod(max(edge, 1) for edge in lower_edges(label))


def _mean_bytes(record: FusionRecord | None, row: Row) -> float | None:
    """Return the geometric mean of the bytes that a call moves at the row's timed shapes, if that is known."""
    sizes = [bytes_moved(record, point) for point in row["points"]] if record and row["time_us"] else []
    return geometric_mean(sizes) if sizes and all(sizes) else None
