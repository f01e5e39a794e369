"""Transposing square tiles in registers, in place of loading one lane at a time."""

from dataclasses import replace
from functools import partial

from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Expr, load, splat
from cinn_ray.ir.manager import statement_pass
from cinn_ray.ir.stmt import Block, For, Prefetch, Stmt, Store, all_expressions, map_expressions, stored_buffers

_MOST_EXPRESSIONS = 2000  # The body is repeated once for each lane.


@statement_pass
def transpose_in_registers(stmt: Stmt) -> Block:
    """Where a loop walks the contiguous axis of a load that its vector loops stride through, take as many of its
    iterations at once as there are lanes, load whole vectors and shuffle them.

    Iterations are reordered, so the body may hold only stores and prefetches, and may read nothing that it writes.
    """
    if not isinstance(stmt, For) or stmt.step != 1:
        return (stmt,)
    inner = [
        loop
        for loop in stmt.body
        if isinstance(loop, For) and all(isinstance(each, Store | Prefetch) for each in loop.body)
    ]
    if len(inner) < len(stmt.body) or any(
        stmt.variable in loop.start.variables | loop.stop.variables for loop in inner
    ):
        return (stmt,)
    values = all_expressions(stmt.body)
    strided = [expr for expr in values if _is_transposed(expr, stmt.variable)]
    lanes = strided[0].lanes if strided else 0
    reads_own_writes = any(expr.buffers & stored_buffers(stmt.body) for expr in values)
    if not strided or reads_own_writes or lanes * len(values) > _MOST_EXPRESSIONS:
        return (stmt,)

    tiles = {expr: _transposed(expr) for expr in strided}

    def iteration(row: int, value: Expr) -> Expr:
        known = {expr: tile[row] for expr, tile in tiles.items()} | {stmt.variable: index.add(stmt.variable, row)}
        return index.rewrite(value, known.get, lambda part: stmt.variable in part.variables)

    def copy(each: Stmt, row: int, loop: For) -> Stmt:
        if isinstance(each, Prefetch) and index.stride(each.offset, stmt.variable) is index.ONE:
            # The rows of a transposed tile are the vector's lanes, so each copy asks for one of those.
            return replace(each, offset=index.substitute(each.offset, {loop.variable: index.add(loop.variable, row)}))
        return map_expressions(each, partial(iteration, row))

    tiled = tuple(
        replace(loop, body=tuple(copy(each, row, loop) for row in range(lanes) for each in loop.body)) for loop in inner
    )
    whole = index.floordiv(index.maximum(index.sub(stmt.stop, stmt.start), 0), lanes)
    border = index.add(stmt.start, index.mul(whole, lanes))
    return replace(stmt, stop=border, body=tiled, step=lanes), replace(stmt, start=border)


def _is_transposed(expr: Expr, outer: Expr) -> bool:
    if expr.op != "load" or expr.args[0].op != "ramp":
        return False
    (base, stride), mask = expr.args[0].args, expr.args[1]
    return (
        index.stride(base, outer) is index.ONE
        and stride not in (index.ZERO, index.ONE)
        and (mask is TRUE or mask.op == "lanes_below")
        and outer not in stride.variables | mask.variables
    )


def _transposed(strided: Expr) -> list[Expr]:
    """What the load gives in each of the outer loop's next iterations."""
    (base, stride), mask, lanes = strided.args[0].args, strided.args[1], strided.lanes
    rows = []
    for lane in range(lanes):
        address = Expr("ramp", base.dtype, (index.add(base, index.mul(lane, stride)), index.ONE), lanes=lanes)
        exists = TRUE if mask is TRUE else index.less(lane, mask.args[0])
        rows.append(load(strided.attr, address, exists if exists is TRUE else splat(exists, lanes)))
    # Each round swaps the off-diagonal blocks of one size.
    for size in (lanes >> shift for shift in range(1, lanes.bit_length())):
        upper = tuple(lanes + lane - size if lane & size else lane for lane in range(lanes))
        lower = tuple(lanes + lane if lane & size else lane + size for lane in range(lanes))
        rows = [
            Expr("shuffle", strided.dtype, (rows[row & ~size], rows[row | size]), lower if row & size else upper, lanes)
            for row in range(lanes)
        ]
    return rows
