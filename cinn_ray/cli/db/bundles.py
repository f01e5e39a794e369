"""This is `cinn-ray db export` and `import`, which move kernels between databases."""

from typing import Annotated

import typer

from cinn_ray.cli.db.common import ModelsOption, TargetsOption
from cinn_ray.cli.terminal import DbOption, JsonOption, console, print_json
from cinn_ray.query.database import KernelDatabase
from cinn_ray.storage.connection import Database
from cinn_ray.storage.rows import Row
from cinn_ray.util.units import counted, some_of


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The bundle to write.")],
    db: DbOption = None,
    model: ModelsOption = None,
    target: TargetsOption = None,
    sign: Annotated[str | None, typer.Option(metavar="KEY_FILE", help="Sign it with this private Ed25519 key.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write kernels and plans to one file, which serves as it is."""
    done = KernelDatabase(db).export(file, model=model, target=target, sign=sign)
    _finish(
        done,
        f"Exported {counted(done['kernels'], 'kernel')} and {counted(done['models'], 'model')} to {file}",
        db,
        as_json,
    )


def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A bundle, or any other kernel database.")],
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Merge a bundle into the database. Under $CINN_RAY_TRUSTED_KEYS, one of those keys must have signed its code."""
    database = KernelDatabase(db)
    done = database.import_(file)
    kernels = f"{counted(done['added'], 'kernel')} added, {done['replaced']} replaced, {done['kept']} kept"
    _finish(done, f"Imported {counted(done['models'], 'model')} into {database}: {kernels}.", file, as_json)


def _finish(done: Row, summary: str, source: str | None, as_json: bool) -> None:
    """Print what an export or an import did, and exit with 1 if it left out damaged rows."""
    if as_json:
        print_json(done)
    else:
        console().print(summary)
    if damaged := done["damaged"]:
        database = Database(source)
        console(stderr=True).print(
            f"error: {database} is damaged, so these were left out: {some_of(damaged)}. "
            f"Run {database.hint('db verify --repair')}, and warm their models again."
        )
        raise typer.Exit(1)
