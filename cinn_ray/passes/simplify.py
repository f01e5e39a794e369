"""Folding what the ranges of loops decide. Index arithmetic needs no pass: it is built in normal form."""

from functools import partial

from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE
from cinn_ray.ir.index import Extents
from cinn_ray.ir.manager import function_pass, with_task_body
from cinn_ray.ir.stmt import Block, For, If, LoopKind, Stage, Stmt, body_of, map_block, map_expressions, with_body


@function_pass
def simplify(stage: Stage) -> Stage:
    """Fold the comparisons of indices that always or never hold, with the tests and selects on them.

    A serial loop of one iteration becomes its body, and an empty loop goes. Arithmetic on data is never touched.
    """
    return with_task_body(stage, _visit(stage.tasks.body, {stage.tasks.variable: stage.tasks.stop}))


def _visit(block: Block, extents: Extents) -> Block:
    """Simplify a block, given the extents of the loops around it."""
    result: list[Stmt] = []
    for stmt in block:
        stmt = map_expressions(stmt, partial(index.fold_comparisons, extents=extents))
        if isinstance(stmt, For):
            count = index.as_int(index.sub(stmt.stop, stmt.start))
            if count == 1 and stmt.kind is LoopKind.SERIAL:
                body = map_block(stmt.body, partial(index.substitute, replacements={stmt.variable: stmt.start}))
                result.append(If(TRUE, _visit(body, extents)))
            elif count is None or count > 0:
                result.append(with_body(stmt, _visit(stmt.body, {**extents, stmt.variable: stmt.stop})))
        elif not (isinstance(stmt, If) and stmt.condition is FALSE):
            result.append(with_body(stmt, _visit(body_of(stmt), extents)))
    return tuple(result)
