"""The options and the forms of output that the `db` commands share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any

import typer

from cinn_ray.cli.terminal import brief_place, microseconds, print_csv, print_json, print_table, ratio
from cinn_ray.errors import UsageError
from cinn_ray.storage.rows import Row

ModelsOption = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="MODEL", help="Only this model: a file, or a name or id from `db models`."),
]
TargetsOption = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="T", help="Only this target; cpu, cuda and hip mean all of their kind."),
]
GroupOption = Annotated[
    str | None, typer.Option("--group", metavar="HASH", help="Only the group whose hash starts so.")
]
BucketOption = Annotated[str | None, typer.Option("--bucket", metavar="LABEL", help="Only this bucket.")]

Columns = Mapping[str, Callable[[Row], object]]  # It maps a table's headings to what makes each cell.

KERNEL_FIELDS = (
    *("fusion_hash", "ops", "target", "hardware", "bucket", "revision", "status", "pinned", "time_us"),
    *("default_time_us", "gain", "schedule", "threads", "device", "trial_budget", "binary_hash", "created_at"),
    *("checked", "job", "host", "compiler"),
)
GROUP: Columns = {"group": lambda row: row["fusion_hash"][:12]}
KERNEL: Columns = {
    "target": lambda row: row["target"] and brief_place(row["target"], row["hardware"]),
    "bucket": lambda row: row["bucket"],
    "rev": lambda row: row["revision"],
    "status": lambda row: _status(row),
    "time us": lambda row: microseconds(row["time_us"]),
    "default us": lambda row: microseconds(row["default_time_us"]),
    "gain": lambda row: ratio(row["gain"]),
}
_NUMERIC_COLUMNS = (
    "rev",
    "time us",
    "default us",
    "gain",
    "uses",
    "calls",
    "threads",
    "kernels",
    "tuned",
    "inherited",
    "untuned",
    "pinned",
)


def _status(row: Row) -> str:
    marks = {"pinned": row["pinned"], "unchecked": row.get("checked") is False}
    return ",".join([row["status"], *(mark for mark, applies in marks.items() if applies)])


def columns_of(*names: str) -> Columns:
    """Return columns that show these fields of a row as they are."""
    return {name: itemgetter(name) for name in names}


def target_and_hardware(row: Row) -> str | None:
    return row["target"] and f"{row['target']} {row['hardware']}".strip()


def spell_schedule(schedule: dict[str, Any]) -> str:
    return " ".join(name if value is True else f"{name}={value}" for name, value in schedule.items() if value)


def print_rows(
    rows: Iterable[Row], columns: Columns, fields: Sequence[str], as_json: bool = False, as_csv: bool = False
) -> None:
    """Print rows as JSON, as CSV with these `fields`, or as a table with these `columns`."""
    if as_json and as_csv:
        raise UsageError("Choose one of --json and --csv.")
    if as_json:
        print_json(iter(rows))
    elif as_csv:
        print_csv(fields, rows)
    else:
        print_table(list(columns), ([cell(row) for cell in columns.values()] for row in rows), _NUMERIC_COLUMNS)
