"""This is `cinn-ray run`, which runs a model once on the arrays of a file."""

from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Annotated, Literal

import typer

from cinn_ray.cli.profile import print_profile
from cinn_ray.cli.terminal import (
    DbOption,
    DenyOpOption,
    DisablePassOption,
    JsonOption,
    NoFallbackOption,
    PrecisionOption,
    console,
    print_json,
)
from cinn_ray.util.units import counted


def run(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's file or folder, or hf://ORG/NAME.")],
    inputs: Annotated[Path, typer.Option(metavar="IN.npz", help="An array for each input, by name.")],
    outputs: Annotated[Path, typer.Option(metavar="OUT.npz", help="Where to write the outputs.")],
    db: DbOption = None,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="Default: the CPU, unless only the GPU is warm.")
    ] = None,
    precision: PrecisionOption = None,
    on_miss: Annotated[
        Literal["compile", "error", "record"], typer.Option(help="What a group with no kernel gets.")
    ] = "compile",
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Default: one for each CPU, up to $OMP_NUM_THREADS.")
    ] = None,
    disable_pass: DisablePassOption = None,
    deny_op: DenyOpOption = None,
    no_fallback: NoFallbackOption = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each step, and say which kernel ran.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run a model once from the database's kernels."""
    from cinn_ray.cli.arrays import as_arrays, read_arrays, write_arrays
    from cinn_ray.cli.outputs import Output
    from cinn_ray.serving.loader import load
    from cinn_ray.storage.location import resolve

    feeds = read_arrays(inputs)
    used = {"model": model, "kernel database": str(resolve(db))}
    with Output("--outputs", ".npz", b"PK").replacing(outputs, used) as file:
        loaded = load(
            model,
            db,
            target,
            on_miss,
            threads,
            not no_fallback,
            precision=precision,
            disable_passes=disable_pass,
            deny_ops=deny_op,
            sample=feeds,
        )
        start = perf_counter()
        results = loaded.run(feeds)
        milliseconds = (perf_counter() - start) * 1e3
        results = as_arrays(results)
        write_arrays(file, results)
    loaded.flush()
    timed = loaded.profile(feeds) if profile else None
    if as_json:
        shapes = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()}
        document = {"outputs": shapes, "milliseconds": milliseconds, "target": loaded.target, **asdict(loaded.stats)}
        print_json(document | ({"call_us": timed["call_us"], "profile": timed["steps"]} if timed else {}))
        return
    out, stats = console(), loaded.stats
    for name, array in results.items():
        out.print(f"{name}: {array.dtype}{list(array.shape)}")
    kernels = "untuned" if stats.untuned_calls else "tuned"
    out.print(
        f"Ran in {milliseconds:.2f} ms on {kernels} kernels, on a {loaded.target} machine "
        f"({counted(stats.hits, 'group')} stored, {stats.compiles} compiled)."
    )
    if stats.tuned_on:
        out.print(f"Kernels were tuned on {' and '.join(stats.tuned_on)}, and ran on {loaded.hardware}.")
    if timed:
        print_profile(timed)
