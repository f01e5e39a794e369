"""Pass managers: a pass sees a whole kernel, one block or one statement, and a manager takes it over the IR."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import TypeAlias

from cinn_ray.ir.stmt import Block, Kernel, Stmt, body_of, with_body

Pass: TypeAlias = Callable[[Kernel], Kernel]
Observer: TypeAlias = Callable[[str, Kernel], None]


def run_passes(kernel: Kernel, passes: Sequence[Pass], observers: Sequence[Observer] = ()) -> Kernel:
    for step in passes:
        kernel = step(kernel)
        for observe in observers:
            observe(step.__name__, kernel)
    return kernel


def map_stages(kernel: Kernel, change: Callable[[Block], Block]) -> Kernel:
    """Change the body of each stage's task. An untouched kernel comes back as the same object."""
    stages = tuple(replace(stage, tasks=replace(stage.tasks, body=change(stage.tasks.body))) for stage in kernel.stages)
    return kernel if stages == kernel.stages else replace(kernel, stages=stages)


def block_pass(change: Callable[[Block], Block]) -> Pass:
    """A pass that rewrites every block, innermost first."""

    def visit(block: Block) -> Block:
        return change(tuple(with_body(stmt, visit(body_of(stmt))) if body_of(stmt) else stmt for stmt in block))

    @wraps(change)
    def run(kernel: Kernel) -> Kernel:
        return map_stages(kernel, visit)

    return run


def statement_pass(change: Callable[[Stmt], Block]) -> Pass:
    """A pass that replaces each statement with any number of others, innermost first."""

    @wraps(change)
    def each(block: Block) -> Block:
        return tuple(new for stmt in block for new in change(stmt))

    return block_pass(each)
