"""Splitting loops where a condition on their variable changes."""

from dataclasses import replace
from functools import partial

from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Expr, walk
from cinn_ray.ir.manager import statement_pass
from cinn_ray.ir.stmt import Block, For, Stmt, bound_variables, expressions, map_block, statements

_MOST_STATEMENTS = 400  # Every part repeats the loop's body.
_MOST_PARTS = 32


@statement_pass
def partition_loops(stmt: Stmt) -> Block:
    """Give each piece of a concat, or each side of a triangular mask, a loop of its own that tests nothing."""
    if not isinstance(stmt, For) or stmt.step != 1:
        return (stmt,)
    return _partition(stmt, min(_MOST_PARTS, _MOST_STATEMENTS // len(list(statements((stmt,))))))


def _partition(loop: For, most_parts: int) -> Block:
    condition = _deciding_condition(loop) if most_parts > 1 else None
    if condition is None:
        return (loop,)
    # The condition is `rest + variable < 0` or `rest - variable < 0`, which changes once.
    rest = index.substitute(condition.args[0], {loop.variable: index.ZERO})
    rises = index.stride(condition.args[0], loop.variable) is index.ONE
    border = index.minimum(index.maximum(index.mul(rest, -1) if rises else index.add(rest, 1), loop.start), loop.stop)
    parts: Block = ()
    for start, stop, holds in ((loop.start, border, rises), (border, loop.stop, not rises)):
        if start is not stop:
            body = map_block(loop.body, partial(_assume, condition, TRUE if holds else FALSE))
            parts += _partition(replace(loop, start=start, stop=stop, body=body), most_parts // 2)
    return parts


def _assume(condition: Expr, truth: Expr, expr: Expr) -> Expr:
    return index.rewrite(expr, {condition: truth}.get, lambda part: condition.variables <= part.variables)


def _deciding_condition(loop: For) -> Expr | None:
    inner = bound_variables(loop.body)
    roots = [expr for stmt in statements(loop.body) for expr in expressions(stmt)]
    for expr in reversed(walk(roots, lambda part: loop.variable in part.variables)):  # Outermost first.
        test = expr.args[0] if expr.op == "select" else expr
        if test.op == "negative" and inner.isdisjoint(test.variables) and not test.buffers:
            slope = index.stride(test.args[0], loop.variable)
            if slope is not None and index.as_int(slope) in (1, -1):
                return test
    return None
