"""cinn-ray db"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from cinn_ray.backends.targets import is_cuda
from cinn_ray.cli.terminal import DbOption, JsonOption, console, print_json, print_table, ratio
from cinn_ray.errors import UsageError
from cinn_ray.storage import queries
from cinn_ray.storage.connection import Database, upgrade_schema
from cinn_ray.storage.rows import Row

app = typer.Typer(help="Look into the kernel database, or upgrade it.", no_args_is_help=True)

_TIMES = ("time us", "default us", "gain")


@app.command("ls")
def list_kernels(db: DbOption = None, as_json: JsonOption = False) -> None:
    """List the stored kernels."""
    rows = queries.list_kernels(Database(db))
    if as_json:
        print_json(rows)
    else:
        cells = [(row["fusion_hash"][:12], *_kernel_cells(row), row["ops"]) for row in rows]
        print_table(("group", "target", "bucket", "status", *_TIMES, "ops"), cells, _TIMES)


@app.command()
def show(
    fusion_hash: Annotated[str, typer.Argument(metavar="HASH", help="A group's hash, or the start of it.")],
    db: DbOption = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Write its sources and binaries here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a group's ops, kernels and trials."""
    database = Database(db)
    group = queries.describe_group(database, fusion_hash)
    if save:
        _save(database, group["kernels"], save)
    if as_json:
        print_json(group)
        return
    out = console()
    out.print(f"Group {group['fusion_hash']}\n")
    out.print("\n".join(_record_lines(group["record"])) + "\n")
    cells = [(*_kernel_cells(row), _schedule(row["schedule"])) for row in group["kernels"]]
    print_table(("target", "bucket", "status", *_TIMES, "schedule"), cells, _TIMES)
    outcomes = Counter(trial["outcome"] for trial in group["trials"])
    out.print("\nTrials: " + (", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "none"))
    for trial in group["trials"]:
        if trial["outcome"] != "timed":
            out.print(f"  {trial['outcome']} with {_schedule(trial['schedule'])}: {trial['detail']}")
    if save:
        out.print(f"Sources and binaries are in {save}")


@app.command()
def upgrade(db: DbOption = None, as_json: JsonOption = False) -> None:
    """Bring the schema up to this release's. Every row is kept."""
    database = Database(db)
    database.require()
    before = database.version()
    upgrade_schema(database)
    after = database.version()
    if as_json:
        print_json({"database": str(database), "from": before, "to": after})
    elif before == after:
        console().print(f"{database} already has schema {after}.")
    else:
        console().print(f"Upgraded {database} from schema {before} to {after}.")


def _place(row: Row) -> str:
    return " ".join([row["target"], *row["system"].split("/", 1)[1:]])


def _kernel_cells(row: Row) -> tuple[object, ...]:
    time, default = row["time_us"], row["default_time_us"]
    times = (f"{time:.1f}", f"{default:.1f}", ratio(default / time)) if time else (None, None, None)
    return _place(row), row["bucket"], row["status"], *times


def _schedule(schedule: dict[str, Any]) -> str:
    return " ".join(name if value is True else f"{name}={value}" for name, value in schedule.items() if value)


def _record_lines(record: dict[str, Any]) -> list[str]:
    lines = []
    for number, entry in enumerate(record["inputs"] + record["ops"]):
        details = [f"%{operand}" for operand in entry.get("operands", ())]
        details += [
            f"{name}={value}" for name, value in entry.items() if name not in ("op", "operands", "dtype", "shape")
        ]
        kind = f"{entry['dtype']}[{', '.join(map(str, entry['shape']))}]"
        lines.append(f"  %{number}: {kind} = {entry.get('op', 'input')} {' '.join(details)}".rstrip())
    return [*lines, f"  outputs {' '.join(f'%{number}' for number in record['outputs'])}"]


def _save(database: Database, rows: list[Row], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for row in rows:
            stem = f"{row['fusion_hash'][:12]}_{_place(row)}_{row['bucket']}_r{row['revision']}"
            stem = "".join(letter if letter.isalnum() or letter in "_=" else "-" for letter in stem.replace("..", "-"))
            binary = queries.read_binary(database, row["binary_hash"])
            source, code = ("cu", "cubin") if is_cuda(row["target"]) else ("c", "so")
            (folder / f"{stem}.{source}").write_text(binary.source, "utf-8")
            (folder / f"{stem}.{code}").write_bytes(binary.code)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from error
