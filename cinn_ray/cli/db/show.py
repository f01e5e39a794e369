"""This is `cinn-ray db show`, which prints one group and can save its sources and binaries."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from cinn_ray.backends.gpu.families import find_family
from cinn_ray.backends.gpu.family import Family
from cinn_ray.backends.gpu.sources import split_sources
from cinn_ray.backends.targets import family_name, is_gpu_target
from cinn_ray.cli.db.common import (
    KERNEL,
    KERNEL_FIELDS,
    BucketOption,
    TargetsOption,
    columns_of,
    print_rows,
    spell_schedule,
    target_and_hardware,
)
from cinn_ray.cli.terminal import (
    CsvOption,
    DbOption,
    JsonOption,
    console,
    microseconds,
    print_json,
    print_lines,
    print_source,
)
from cinn_ray.errors import UsageError
from cinn_ray.errors.quoting import with_margin
from cinn_ray.formats.fusion_record import FusionRecord
from cinn_ray.formats.gpu_manifest import split_binary
from cinn_ray.formats.manifest import read_manifest
from cinn_ray.formats.records import Binary
from cinn_ray.query.database import KernelDatabase
from cinn_ray.storage import queries
from cinn_ray.storage.connection import Database
from cinn_ray.storage.rows import Row
from cinn_ray.util.drafts import replacing
from cinn_ray.util.units import counted

_SCHEDULE = {"schedule": lambda row: spell_schedule(row["schedule"])}
_TRIAL = {
    "target": target_and_hardware,
    "bucket": lambda row: row["bucket"] or None,
    "rev": lambda row: row["revision"],
    **columns_of("outcome"),
    "time us": lambda row: microseconds(row["time_us"]),
    **_SCHEDULE,
}
_TRIAL_FIELDS = "target", "hardware", "bucket", "revision", "outcome", "time_us", "schedule", "detail"


def show(
    fusion_hash: Annotated[str, typer.Argument(metavar="HASH", help="A group's hash, or the start of it.")],
    db: DbOption = None,
    target: TargetsOption = None,
    bucket: BucketOption = None,
    trials: Annotated[
        bool, typer.Option("--trials", help="List every trial; with --csv, in place of the kernels.")
    ] = False,
    source: Annotated[bool, typer.Option("--source", help="Print the kernels' sources.")] = False,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Write its sources and binaries here.")] = None,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
) -> None:
    """Show a group's ops, kernels, trials and sources."""
    group = KernelDatabase(db).show(fusion_hash, target=target, bucket=bucket, source=source)
    if save:
        _save(Database(db), group["kernels"], save)
    if as_csv:
        kernel_fields = (*KERNEL_FIELDS, "source") if source else KERNEL_FIELDS
        rows, fields = (group["trials"], _TRIAL_FIELDS) if trials else (group["kernels"], kernel_fields)
        print_rows(rows, {}, fields, as_json, as_csv)
    elif as_json:
        print_json(group)
    else:
        _print_group(group, trials)
        if save:
            console().print(f"Sources and binaries are in {save}")


def _print_group(group: Row, lists_trials: bool) -> None:
    out = console()
    print_lines(f"Group {group['fusion_hash']}", "", *_record_lines(FusionRecord.from_json(group["record"])), "")
    print_rows(group["kernels"], {**KERNEL, **_SCHEDULE}, ())
    origins = Counter((row["job"], row["host"], row["compiler"]) for row in group["kernels"] if row["compiler"])
    for (job, host, compiler), count in origins.items():
        print_lines(
            f"{counted(count, 'kernel')} from {f'job {job}' if job else 'a load'}, built on {host} by {compiler}"
        )
    outcomes = Counter(trial["outcome"] for trial in group["trials"])
    print_lines("", "Trials: " + (", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "none"))
    if lists_trials and outcomes:
        print_rows(group["trials"], _TRIAL, ())
    for trial in group["trials"]:
        if trial["outcome"] != "timed":
            out.print(f"  {trial['outcome']} with {spell_schedule(trial['schedule'])}: {with_margin(trial['detail'])}")
    for row in group["kernels"]:
        if "source" in row:
            print_source(f"{target_and_hardware(row)} {row['bucket']} revision {row['revision']}", row["source"])


def _record_lines(record: FusionRecord) -> list[str]:
    """Spell a FusionInfo with one line for each input and each op."""
    lines = []
    for number, entry in enumerate(record.entries):
        attributes = {**entry.attributes, "dims": list(entry.dims)} if entry.dims else entry.attributes
        details = [f"%{operand}" for operand in entry.operands]
        details += [f"{name}={value}" for name, value in sorted(attributes.items())]
        kind = f"{entry.dtype}[{', '.join(map(str, entry.shape))}]"
        lines.append(f"  %{number}: {kind} = {entry.op} {' '.join(details)}".rstrip())
    return [*lines, f"  outputs {' '.join(f'%{number}' for number in record.outputs)}"]


def _suffixes(target: str) -> tuple[str, str]:
    """Return the suffixes of a target's source files and of its binaries."""
    if not is_gpu_target(target):
        return "c", "so"
    return (find_family(family_name(target)) or Family).suffixes


def _files(binary: Binary, target: str) -> dict[str, bytes]:
    """Return a binary's files by how their names end. Several in one are taken apart, for the usual tools to open."""
    source_suffix, code_suffix = _suffixes(target)
    codes = split_binary(binary.code)
    if "" in codes:  # The binary is a single file.
        return {source_suffix: binary.source.encode(), code_suffix: binary.code}
    sources = split_sources(binary.source) if binary.source else {}
    return {
        **{name: text.encode() for name, text in sources.items()},
        **{f"{Path(name).stem}.{code_suffix}": code for name, code in codes.items()},
        "json": json.dumps(read_manifest(binary.code), indent=1).encode(),
    }


def _save(database: Database, rows: list[Row], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for row in rows:
            stem = f"{row['fusion_hash'][:12]}_{target_and_hardware(row)}_{row['bucket']}_r{row['revision']}"
            stem = "".join(letter if letter.isalnum() or letter in "_=" else "-" for letter in stem.replace("..", "-"))
            for ending, contents in _files(queries.read_binary(database, row["binary_hash"]), row["target"]).items():
                with replacing(folder / f"{stem}.{ending}") as draft:
                    draft.write_bytes(contents)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}. Give --save a folder that you may write in."
        ) from error
