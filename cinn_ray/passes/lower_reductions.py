"""Reductions within one thread as plain variables."""

from cinn_ray.ir.combiners import combine, identity
from cinn_ray.ir.expr import TRUE, splat, var
from cinn_ray.ir.manager import statement_pass
from cinn_ray.ir.stmt import Accumulate, Assign, Block, If, Let, Reduce, Stmt


@statement_pass
def lower_reductions(stmt: Stmt) -> Block:
    """Declare each accumulator at its identity, and make each step an assignment."""
    if isinstance(stmt, Reduce):
        declarations = (
            Let(variable, splat(start, variable.lanes), mutable=True)
            for each in stmt.accumulators
            for variable, start in zip(each.variables, identity(each.kind, each.variables[0].dtype), strict=True)
        )
        return *declarations, *stmt.body
    if not isinstance(stmt, Accumulate):
        return (stmt,)
    variables = stmt.accumulator.variables
    values = combine(stmt.accumulator.kind, variables, stmt.values)
    if len(variables) == 1:
        return (Assign(variables[0], values[0]),)
    # Every part of a tuple is computed from the old parts before any is replaced.
    updated = [var(f"{variable.attr}_next", variable.dtype, variable.lanes) for variable in variables]
    return (If(TRUE, (*map(Let, updated, values), *map(Assign, variables, updated))),)
