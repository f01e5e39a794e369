"""This is `cinn-ray db diff`, which compares two databases or two revisions."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer

from cinn_ray.cli.db.common import (
    GROUP,
    GroupOption,
    ModelsOption,
    TargetsOption,
    columns_of,
    print_rows,
    target_and_hardware,
)
from cinn_ray.cli.terminal import (
    CsvOption,
    DbOption,
    JsonOption,
    console,
    microseconds,
    print_lines,
    print_source,
    ratio,
)
from cinn_ray.query.database import stream_differences
from cinn_ray.storage.connection import Database
from cinn_ray.storage.kernel_diff import DIFFERENCE_FIELDS
from cinn_ray.storage.rows import Row


def diff(
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="The newer database or bundle.")] = None,
    db: DbOption = None,
    revisions: Annotated[
        tuple[int, int] | None, typer.Option(metavar="OLD NEW", help="Default without OTHER: the two newest.")
    ] = None,
    model: ModelsOption = None,
    group: GroupOption = None,
    target: TargetsOption = None,
    source: Annotated[bool, typer.Option("--source", help="Also show how the sources differ.")] = False,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
) -> None:
    """Compare the schedules, sources and times of two databases or two revisions."""
    rows = stream_differences(Database(db), other, revisions, source, group=group, model=model, target=target)
    sources: list[tuple[str, str]] = []
    has_rows = has_incomparable_times = False

    def noted(rows: Iterable[Row]) -> Iterator[Row]:
        """Pass the rows on to the table, and keep what is printed under it."""
        nonlocal has_rows, has_incomparable_times
        for row in rows:
            has_rows = True
            if _times_are_incomparable(row):
                has_incomparable_times = True
            if row["source_diff"]:
                sources.append(
                    (f"{row['fusion_hash'][:12]} {target_and_hardware(row)} {row['bucket']}", row["source_diff"])
                )
            yield row

    columns = {
        **GROUP,
        "target": target_and_hardware,
        **columns_of("bucket", "change"),
        "revision": _pair("revision"),
        "status": lambda row: _arrow(*(_status(row, side) for side in ("old", "new"))),
        "time (us)": _times,
        "gains": _pair("gain", ratio),
        "source": lambda row: "differs" if row["source_differs"] else None,
        "schedule": lambda row: (
            ", ".join(f"{name} {old} > {new}" for name, (old, new) in row["schedule"].items()) or None
        ),
    }
    print_rows(rows if as_json or as_csv else noted(rows), columns, DIFFERENCE_FIELDS, as_json, as_csv)
    if not (as_json or as_csv or has_rows):
        console().print("Nothing differs.")
    if has_incomparable_times:
        print_lines("", "* Measured on other hardware or at other shapes, so compare the gains and not the times.")
    for heading, text in sources:
        print_source(heading, text)


def _times_are_incomparable(row: Row) -> bool:
    return bool(row["old_time_us"] and row["new_time_us"] and not row["times_compare"])


def _status(row: Row, side: str) -> object:
    status = row[f"{side}_status"]
    return f"{status},pinned" if status and row[f"{side}_pinned"] else status


def _times(row: Row) -> str:
    times = _pair("time_us", microseconds)(row)
    return f"{times} *" if _times_are_incomparable(row) else times


def _pair(name: str, spell: Callable[[Any], object] = lambda value: value) -> Callable[[Row], str]:
    """Return the column that shows a field's old and new values."""
    return lambda row: _arrow(spell(row[f"old_{name}"]), spell(row[f"new_{name}"]))


def _arrow(old: object, new: object) -> str:
    """Return "old > new", or one value if they are the same."""
    return " > ".join(dict.fromkeys("-" if value is None else str(value) for value in (old, new)))
