"""This is `cinn-ray db pin`, `verify`, `gc` and `upgrade`, which maintain a database."""

from typing import Annotated

import typer

from cinn_ray.cli.db.common import BucketOption, ModelsOption, TargetsOption, columns_of, print_rows
from cinn_ray.cli.terminal import DbOption, JsonOption, console, print_json
from cinn_ray.errors import PruningError
from cinn_ray.query.database import KernelDatabase
from cinn_ray.storage.connection import Database, upgrade_schema
from cinn_ray.storage.rows import Row
from cinn_ray.util.units import counted, format_size, some_of


def pin(
    group: Annotated[str | None, typer.Argument(metavar="[HASH]", help="A group's hash, or the start of it.")] = None,
    db: DbOption = None,
    model: ModelsOption = None,
    target: TargetsOption = None,
    bucket: BucketOption = None,
    revision: Annotated[int | None, typer.Option(metavar="N", help="Default: the one that is served.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Unpin them.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Freeze kernels, so that they are served whatever is tuned, imported or pruned later."""
    done = KernelDatabase(db).pin(group, model=model, target=target, bucket=bucket, revision=revision, remove=remove)
    if as_json:
        print_json(done)
    else:
        console().print(f"{'Unpinned' if remove else 'Pinned'} {counted(done['kernels'], 'kernel')}.")


def verify(
    db: DbOption = None,
    repair: Annotated[bool, typer.Option("--repair", help="Drop what is found.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Find altered binaries, dangling rows and models that lack kernels."""
    database = KernelDatabase(db)
    problems = database.verify(repair=repair)
    if problems or as_json:
        print_rows(problems, columns_of("table", "row", "problem"), (), as_json)
    if not problems and (waiting := [row["names"][0] for row in database.models() if not row["warmed_at"]]):
        verdict = f"{database} has no damaged rows, but cannot serve {some_of(waiting)} until a warm has ended."
    elif not problems:
        verdict = f"{database} is sound."
    elif repair:
        verdict = f"Dropped {counted(len(problems), 'row')}. `cinn-ray warm` rebuilds kernels from their schedules."
    else:
        verdict = f"Found {counted(len(problems), 'problem')}. {Database(db).hint('db verify --repair')} drops them."
    console(stderr=as_json).print(verdict)
    raise typer.Exit(1 if problems and not repair else 0)


def gc(
    db: DbOption = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove models not warmed or served for this long, as in 30d.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the oldest models until it fits, as in 2GB.")
    ] = None,
    target: TargetsOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove superseded kernels, and those of old models or of a target."""
    try:
        done = KernelDatabase(db).gc(older_than=older_than, max_size=max_size, target=target, dry_run=dry_run)
    except PruningError as error:
        _print_removed(error.removed, dry_run, as_json)
        raise
    _print_removed(done, dry_run, as_json)
    if done["met_an_import"]:
        console(stderr=True).print(
            "warning: An import is running, so models and groups were kept. Run this again after it."
        )
    elif done["is_over_size"]:
        console(stderr=True).print(
            f"warning: What is left exceeds {max_size}. It is pinned, in a job's or server's use, or for other targets."
        )


def _print_removed(done: Row, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(done)
        return
    console().print(
        f"{'Would remove' if dry_run else 'Removed'} {counted(len(done['models']), 'model')}, "
        f"{counted(done['kernels'], 'kernel')}, {counted(done['trials'], 'trial')} and "
        f"{format_size(done['bytes'])} of binaries."
    )
    for name in done["models"]:
        console().print(f"  {name}")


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
