"""This is `cinn-ray db ls`, `lookup`, `stats`, `models` and `misses`, which print tables."""

import sys
from typing import Annotated

import typer

from cinn_ray.cli.db.common import (
    GROUP,
    KERNEL,
    KERNEL_FIELDS,
    GroupOption,
    ModelsOption,
    TargetsOption,
    columns_of,
    print_rows,
)
from cinn_ray.cli.terminal import (
    CsvOption,
    DbOption,
    JsonOption,
    PrecisionOption,
    console,
    print_json,
    print_lines,
    ratio,
)
from cinn_ray.query.database import KernelDatabase
from cinn_ray.query.filters import select
from cinn_ray.storage.connection import Database
from cinn_ray.storage.location import default_misses_file
from cinn_ray.storage.misses import list_misses
from cinn_ray.storage.queries import list_kernels as read_kernels
from cinn_ray.storage.queries import stream_kernels
from cinn_ray.storage.stats import TARGET_FIELDS
from cinn_ray.util.units import format_size
from cinn_ray.warming.options import parse_dim_flags

_PAGE = 100
_LOOKUP_FIELDS = (
    *("fusion_hash", "ops", "uses", "shape_bucket", "bucket", "status", "pinned", "target", "hardware", "revision"),
    *("time_us", "default_time_us", "gain", "threads", "device", "schedule"),
)


def list_kernels(
    db: DbOption = None,
    model: ModelsOption = None,
    group: GroupOption = None,
    op: Annotated[str | None, typer.Option(metavar="NAME", help="Only groups with this op, such as erf.")] = None,
    target: TargetsOption = None,
    status: Annotated[str | None, typer.Option(metavar="S", help="Only tuned, inherited or untuned ones.")] = None,
    pinned: Annotated[bool, typer.Option("--pinned", help="Only pinned ones.")] = False,
    min_gain: Annotated[float | None, typer.Option(metavar="X", help="Only those that gain at least this.")] = None,
    max_gain: Annotated[float | None, typer.Option(metavar="X", help="Only those that gain at most this.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Only those stored before, as in 30d.")] = None,
    newer_than: Annotated[str | None, typer.Option(metavar="AGE", help="Only those stored since, as in 8h.")] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help=f"The most rows. Default: {_PAGE} in a terminal's table, else all.")
    ] = None,
    offset: Annotated[int, typer.Option(metavar="N", help="The rows to skip.")] = 0,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
) -> None:
    """List the stored kernels."""
    database, columns = Database(db), {**GROUP, **KERNEL, **columns_of("ops")}
    exact = {"is_pinned": pinned or None, "min_gain": min_gain, "max_gain": max_gain}
    selection = select(database, group, model, op, target, status, older_than, newer_than, **exact)
    if limit is not None or as_json or as_csv or not sys.stdout.isatty():
        print_rows(stream_kernels(database, selection, limit, offset), columns, KERNEL_FIELDS, as_json, as_csv)
        return
    rows = read_kernels(database, selection, _PAGE + 1, offset)
    print_rows(rows[:_PAGE], columns, KERNEL_FIELDS)
    if len(rows) > _PAGE:
        console().print(
            f"There are more. --offset {offset + _PAGE} shows the next {_PAGE}, and --limit N more at once."
        )


def lookup(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A file, or a name or id from `db models`.")],
    dim: Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="The size of a dynamic dim.")] = None,
    db: DbOption = None,
    target: Annotated[str, typer.Option(metavar="T", help="cpu (this machine), cuda:sm_90, ...")] = "cpu",
    precision: PrecisionOption = None,
    threads: Annotated[int | None, typer.Option(metavar="N", help="The server's. Default: this machine's.")] = None,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
) -> None:
    """Show which kernels serve a model at one shape, and how fast they were."""
    flags = parse_dim_flags(dim or [])
    dims = {name: int(size) if size.removeprefix("-").isdecimal() else size for name, size in flags.items()}
    rows = KernelDatabase(db).lookup(model, dims, target=target, threads=threads, precision=precision)  # type: ignore[arg-type]
    print_rows(rows, {**GROUP, **columns_of("uses"), **KERNEL, **columns_of("ops")}, _LOOKUP_FIELDS, as_json, as_csv)
    if as_json or as_csv:
        return
    causes = dict.fromkeys(row["shape_bucket"] for row in rows if row["bucket"] == "generic")
    notes = [
        f"A generic kernel serves where {f'{bucket} is not stored' if bucket else 'no broadcast leaf fits'}."
        for bucket in causes
    ]
    if any(row["status"] == "missing" for row in rows):
        notes.append("Some groups have no kernel. `cinn-ray explain` says why.")
    if any(row["time_us"] for row in rows):
        notes.append("Times are those at which each bucket was tuned. `cinn-ray run --profile` times this very shape.")
    print_lines("", *notes)


def stats(db: DbOption = None, as_json: JsonOption = False, as_csv: CsvOption = False) -> None:
    """Count what is stored, by target and by what it was tuned on."""
    found, columns = KernelDatabase(db).stats(), {**columns_of(*TARGET_FIELDS), "gain": lambda row: ratio(row["gain"])}
    if as_json and not as_csv:
        print_json(found)
        return
    if not as_csv:
        names = "models", "groups", "kernels", "binaries", "trials", "misses"
        counts = ", ".join(f"{name}: {found[name]}" for name in names)
        print_lines(f"{found['database']}: schema {found['schema']}, {format_size(found['bytes'])}", counts, "")
    print_rows(found["targets"], columns, TARGET_FIELDS, as_json, as_csv)


def models(db: DbOption = None, as_json: JsonOption = False, as_csv: CsvOption = False) -> None:
    """List the models that have a plan, and the targets that can serve each."""
    columns = {
        **columns_of("id", "precision"),
        "warmed": lambda row: row["warmed_at"] or "incomplete",
        "targets": lambda row: ",".join(row["targets"]) or None,
        "names": lambda row: ", ".join(row["names"]),
    }
    print_rows(
        KernelDatabase(db).models(), columns, ("id", "names", "warmed_at", "precision", "targets"), as_json, as_csv
    )


def misses(db: DbOption = None, as_json: JsonOption = False, as_csv: CsvOption = False) -> None:
    """List the shapes that servers ran untuned, the most used first."""
    columns = {
        **columns_of("calls", "model", "precision", "target"),
        "last seen": lambda row: row["seen_at"],
        "dims": lambda row: " ".join(f"{name}={size}" for name, size in row["dims"].items()),
    }
    fields = "calls", "model", "model_id", "target", "dims", "seen_at", "precision"
    rows, file = KernelDatabase(db).misses(), Database(default_misses_file())
    print_rows(rows, columns, fields, as_json, as_csv)
    if not rows and file.exists() and list_misses(file):
        console(stderr=True).print(f"Servers that cannot write to their database have counted shapes in {file}.")
