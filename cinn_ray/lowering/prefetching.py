"""Which nest asks for which memory before it is needed.

A CPU's own prefetchers follow a loop that reads memory, so they fall idle while a later nest computes on the row in
hand, and they cannot see where a tile goes next.
"""

from collections.abc import Sequence

from cinn_ray.graph.ops import OPS
from cinn_ray.ir import index
from cinn_ray.ir.expr import Buffer, Expr, Scope, walk
from cinn_ray.ir.stmt import Block, Prefetch
from cinn_ray.lowering.nests import Nest
from cinn_ray.lowering.schedule import Schedule

_AHEAD_BYTES = 2048  # What memory delivers to one core while a request is under way, with some to spare.
_BESIDE_BYTES = 128  # Two cache lines: the next may be partly in hand already.


def plan_prefetches(
    nests: Sequence[Nest], main: Nest, rows: Sequence[Expr], vector: Expr | None, schedule: Schedule
) -> list[Block]:
    """For each nest of a stage, what its vector loop asks for. `rows` are the loops that they share."""
    plan: list[Block] = [()] * len(nests)
    if schedule.prefetch == "none" or vector is None:
        return plan
    full = [number for number, nest in enumerate(nests) if set(nest.loops) == set(main.loops)]
    busiest = max(full, key=lambda number: _cost(nests[number]))
    for (buffer, offset), user in _streams(nests, main, schedule).items():
        if index.stride(offset, vector) is not index.ONE:
            if any(index.stride(offset, loop) is index.ONE for loop in rows) and not main.reduced:
                plan[user] += (Prefetch(buffer, index.add(offset, _BESIDE_BYTES // buffer.dtype.size)),)
        elif len(full) > 1 and schedule.split == 1 and rows and vector not in rows:
            plan[busiest] += (Prefetch(buffer, _moved(offset, rows[-1], schedule.rows)),)
        elif vector in rows and nests[user].reduced:
            plan[user] += (Prefetch(buffer, _moved(offset, nests[user].reduced[-1], schedule.block)),)
        else:
            plan[user] += (Prefetch(buffer, index.add(offset, _AHEAD_BYTES // buffer.dtype.size)),)
    return plan


def _streams(nests: Sequence[Nest], main: Nest, schedule: Schedule) -> dict[tuple[Buffer, Expr], int]:
    """The accesses that visit each element once, with the first nest that makes them.

    A broadcast operand is in cache already, and where a gather goes next is not known.
    """
    stored = {buffer for nest in nests for buffer in nest.stored}
    # The loop over a split reduction's parts only moves the range of another.
    walked = {loop for loop in main.loops if any(loop in each.variables for each in main.loads)}
    found: dict[tuple[Buffer, Expr], int] = {}
    for number, nest in enumerate(nests):
        accesses = [(each.attr, each.args[0]) for each in nest.loads if each.attr not in stored]
        if schedule.prefetch == "all" and not schedule.stream:
            accesses += [
                (each.buffers[0], each.offset) for each in nest.results if each.buffers[0].scope is Scope.OUTPUT
            ]
        for buffer, offset in accesses:
            is_affine = all(index.stride(offset, loop) is not None for loop in main.loops)
            if is_affine and not offset.buffers and offset.variables.issuperset(walked):
                found.setdefault((buffer, offset), number)
    return found


def _moved(offset: Expr, loop: Expr, steps: int) -> Expr:
    return index.substitute(offset, {loop: index.add(loop, steps)})


def _cost(nest: Nest) -> int:
    values = walk((value for result in nest.results for value in result.values), lambda expr: expr.op != "load")
    return sum(OPS[value.op].cost if value.op in OPS else value.op == "load" for value in values)
