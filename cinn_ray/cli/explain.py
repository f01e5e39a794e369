"""This is `cinn-ray explain`, which prints a model's fusion groups and what the database holds for each."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from cinn_ray.cli.terminal import (
    DbOption,
    DenyOpOption,
    DisablePassOption,
    JsonOption,
    PrecisionOption,
    ValueOption,
    console,
    print_json,
    print_lines,
    print_source,
    print_table,
)
from cinn_ray.util.units import counted
from cinn_ray.warming.options import parse_value_flags

if TYPE_CHECKING:
    from cinn_ray.explain.model import GroupReport
    from cinn_ray.fusion.borders import BorderReport

_PREPOSITIONS = {"reads": "from", "writes": "for", "shares": "with"}


def explain(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's file or folder, or hf://ORG/NAME.")],
    target: Annotated[
        str | None, typer.Option(metavar="T", help="cpu (this machine), cuda:sm_90, ... Default: what load chooses.")
    ] = None,
    precision: PrecisionOption = None,
    db: DbOption = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The threads that will serve. Default: this machine's.")
    ] = None,
    passes: Annotated[bool, typer.Option("--passes", help="Show the IR after each pass that changed it.")] = False,
    group: Annotated[str, typer.Option(metavar="HASH", help="Only the group whose hash starts with this.")] = "",
    bucket: Annotated[
        str | None, typer.Option(metavar="LABEL", help="With --passes: follow this bucket's stored schedule.")
    ] = None,
    disable_pass: DisablePassOption = None,
    deny_op: DenyOpOption = None,
    value: ValueOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's fusion groups, why each ends where it does, and whether the database can serve it."""
    from cinn_ray.explain.model import explain_model

    found = explain_model(
        model,
        target,
        db,
        disable_pass or (),
        passes or bucket is not None,
        group,
        bucket,
        threads,
        deny_op or (),
        parse_value_flags(value),
        precision,
    )
    out = console(stderr=as_json)
    if as_json:
        print_json([asdict(each) | {"target": found.target, "model_loads": found.loads} for each in found.groups])
    else:
        shown_as_leaves = {leaf.fusion_hash for each in found.groups for leaf in each.leaves}
        groups = [each for each in found.groups if each.kind == "group" or each.fusion_hash not in shown_as_leaves]
        rows = [(each.fusion_hash[:12], each.uses, each.stored, len(each.buckets), each.ops) for each in groups]
        print_table(("group", "uses", "stored", "kernels", "ops"), rows, ("uses", "kernels"))
        for each in groups:
            print_lines("", f"{each.fusion_hash[:12]}  {each.ops}", *(f"  {line}" for line in _details(each)))
        for each in found.groups:
            for step in each.passes:
                print_source(f"{each.fusion_hash[:12]} after {step.name}", step.ir.removesuffix("\n"))
        out.print()
    for line in found.conclusion:
        out.print(line)


def _details(group: "GroupReport") -> Iterator[str]:
    """Yield the lines under a group's heading: what is stored, its leaves, and why its fusion stops."""
    from cinn_ray.explain.nearest import describe_miss

    if group.stored == "miss" and group.kind == "group":
        yield f"miss: {describe_miss(group.fusion_hash, group.nearest)}"
    else:
        yield _cache_status(group.stored, group.buckets)
    yield from (f"  {note}" for note in group.notes)
    for leaf in group.leaves:
        yield f"leaf {leaf.fusion_hash[:12]} where {leaf.condition}: {_cache_status(leaf.stored, leaf.buckets)}"
        yield from (f"  {note}" for note in leaf.notes)
    for why in dict.fromkeys(border.why for border in group.borders):
        yield f"fusion stops because {why}"
        yield from (f"  {_border(each, group.fusion_hash)}" for each in group.borders if each.why == why)
    if group.kind == "group" and not group.borders:
        yield "no border: it reads only inputs and weights, and writes only outputs"


def _border(border: "BorderReport", own_hash: str) -> str:
    first, *others = border.tensors
    line = f"{border.side} {border.type} of {first}"
    if others:
        line += f" and {len(others)} more"
    if border.group is None:
        return line
    other = "another use of this group" if border.group == own_hash else f"group {border.group[:12]}"
    return f"{line}, {_PREPOSITIONS[border.side]} {other}"


def _cache_status(verdict: str, buckets: list[str]) -> str:
    if verdict == "miss":
        return "miss, which stops no load: the group's generic kernel serves these shapes"
    return f"{verdict}, {counted(len(buckets), 'kernel')}" if verdict == "hit" else verdict
