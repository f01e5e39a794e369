"""Statements and kernels. All are immutable; a pass builds new ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, TypeAlias

from cinn_ray.dtypes import DType
from cinn_ray.ir.expr import Buffer, Expr, var, walk

# In a GPU stage: the thread's number in its block, and the block's along the grid's second axis.
THREAD, PART = var("thread"), var("part")


class LoopKind(StrEnum):
    """What runs a loop's iterations."""

    SERIAL = "serial"
    PARALLEL = "parallel"  # Iterations go to CPU threads.
    VECTOR = "vector"  # Iterations go to the lanes of vectors.
    BLOCK = "block"  # Iterations go to GPU blocks.
    THREAD = "thread"  # Iterations go to the threads of a GPU block.


@dataclass(frozen=True)
class Let:
    """Names a value until the end of the enclosing block."""

    variable: Expr
    value: Expr
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    """Gives a new value to a variable that a mutable `Let` declared."""

    variable: Expr
    value: Expr


@dataclass(frozen=True)
class Store:
    """Writes a scalar, or the lanes of a vector, to buffer[offset]."""

    buffer: Buffer
    offset: Expr
    value: Expr
    count: Expr | None = None  # Only this many lanes are written.
    streaming: bool = False  # Nothing reads it soon, so it may bypass the cache.


@dataclass(frozen=True)
class Prefetch:
    """Asks a CPU for a cache line. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Expr


@dataclass(frozen=True)
class Tile:
    """A block of a matrix in a buffer, whose rows (or panels of columns) lie `stride` apart."""

    buffer: Buffer
    offset: Expr
    stride: Expr
    tables: tuple[Buffer, ...] = ()  # A gathered A has no stride, but the offsets of its rows and of its terms of K.


@dataclass(frozen=True)
class Mma:
    """Computes accumulator = a @ b in a CPU's micro-kernels. Whole panels of it may be written."""

    accumulator: Tile
    a: Tile
    b: Tile
    m: Expr
    n: Expr
    k: Expr
    k_offset: Expr  # Where this block starts along K. If that is past 0, a @ b is added to the accumulator.
    extras: tuple[Tile, ...] = ()  # Narrow operands need a workspace, which any scales and zero points follow.
    b_layout: Literal["panels", "columns", "rows"] = "panels"  # Each of these is a stride from the next.

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return self.accumulator, self.a, self.b, *self.extras

    @property
    def sizes(self) -> tuple[Expr, Expr, Expr, Expr]:
        return self.m, self.n, self.k, self.k_offset


@dataclass(frozen=True)
class For:
    """Runs its body with the variable from `start` up to `stop`. `unroll` is a request to later passes."""

    variable: Expr
    start: Expr
    stop: Expr
    body: "Block"
    kind: LoopKind = LoopKind.SERIAL
    step: int = 1
    unroll: int = 1
    axis: int = 0  # The axis of a GPU's grid or block that it is bound to. Neighbouring threads differ along 0.


@dataclass(frozen=True)
class If:
    """Runs its body where a scalar condition holds. With the condition TRUE, it is only a scope for names."""

    condition: Expr
    body: "Block"


@dataclass(frozen=True)
class Accumulator:
    """The running result of a reduction. `kind` is one of those in `combiners.py`."""

    kind: str
    variables: tuple[Expr, ...]


@dataclass(frozen=True)
class Reduce:
    """The accumulators start at their identities, take what the body accumulates, and can be read after it."""

    accumulators: tuple[Accumulator, ...]
    body: "Block"


@dataclass(frozen=True)
class Accumulate:
    """Combines the values into an accumulator of an enclosing `Reduce`."""

    accumulator: Accumulator
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Barrier:
    """Waits for every thread of a GPU block."""


Stmt: TypeAlias = Let | Assign | Store | Prefetch | Mma | For | If | Reduce | Accumulate | Barrier
Block: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True)
class LaunchSize:
    """The grid's second axis, and a block's threads along both axes. The stage's tasks are the grid's first."""

    parts: Expr
    threads: tuple[int, int]

    @property
    def block(self) -> int:
        """The number of threads in a block."""
        return self.threads[0] * self.threads[1]


@dataclass(frozen=True)
class Guard:
    """What a kernel assumes of its dims. Whoever launches it checks that first."""

    value: Expr
    relation: Literal["at_most", "multiple_of"]
    number: int


@dataclass(frozen=True)
class Stage:
    """One loop over tasks. A stage starts when all tasks of the one before have ended."""

    tasks: For
    buffers: tuple[Buffer, ...] = ()
    launch: LaunchSize | None = None


@dataclass(frozen=True)
class Kernel:
    """A lowered group: its stages in running order, and all that they share."""

    dims: tuple[Expr, ...]
    buffers: tuple[Buffer, ...]  # Inputs, outputs, then global scratch.
    setup: tuple[Let, ...]  # Sizes that follow from the dims alone.
    stages: tuple[Stage, ...]
    lanes: int  # The width of a CPU's vectors, or of a GPU's warps.
    guards: tuple[Guard, ...] = ()
    shared_limit: int = 0  # Bytes of shared memory that a GPU block may have.
    index_type: DType = DType.I64  # The type of indices inside the stages. `setup` always computes in 64 bits.

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """The variables that are fixed for a whole call: the dims, and what `setup` computes from them."""
        return (*self.dims, *(let.variable for let in self.setup))


def body_of(stmt: Stmt) -> Block:
    return stmt.body if isinstance(stmt, For | If | Reduce) else ()


def with_body(stmt: Stmt, body: Block) -> Stmt:
    return replace(stmt, body=body) if isinstance(stmt, For | If | Reduce) and body != stmt.body else stmt


def statements(block: Block) -> Iterator[Stmt]:
    """Yield every statement at any depth, outermost first."""
    for stmt in block:
        yield stmt
        yield from statements(body_of(stmt))


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """Return what the statement itself evaluates, leaving out its body."""
    found: list[Expr] = []

    def note(expr: Expr) -> Expr:
        found.append(expr)
        return expr

    map_expressions(stmt, note)
    return tuple(found)


def map_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Change each expression that the statement itself evaluates, and leave its body alone."""
    match stmt:
        case Let() | Assign():
            return replace(stmt, value=change(stmt.value))
        case Store():
            return replace(
                stmt, offset=change(stmt.offset), value=change(stmt.value), count=stmt.count and change(stmt.count)
            )
        case Prefetch():
            return replace(stmt, offset=change(stmt.offset))
        case Mma():
            tiles = (replace(it, offset=change(it.offset), stride=change(it.stride)) for it in stmt.tiles)
            accumulator, a, b, *extras = tiles
            m, n, k, k_offset = map(change, stmt.sizes)
            return Mma(accumulator, a, b, m, n, k, k_offset, tuple(extras), stmt.b_layout)
        case For():
            return replace(stmt, start=change(stmt.start), stop=change(stmt.stop))
        case If():
            return replace(stmt, condition=change(stmt.condition))
        case Accumulate():
            return replace(stmt, values=tuple(map(change, stmt.values)))
    return stmt


def map_block(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """Change every expression at any depth."""
    return tuple(with_body(map_expressions(stmt, change), map_block(body_of(stmt), change)) for stmt in block)


def bound_variables(block: Block) -> set[Expr]:
    """Return the variables that take their values inside the block, at any depth."""
    found: set[Expr] = set()
    for stmt in statements(block):
        if isinstance(stmt, Let | Assign | For):
            found.add(stmt.variable)
        elif isinstance(stmt, Reduce):
            found.update(variable for accumulator in stmt.accumulators for variable in accumulator.variables)
    return found


def stored_buffers(block: Block) -> set[Buffer]:
    writers = (stmt for stmt in statements(block) if isinstance(stmt, Store | Mma))
    return {stmt.buffer if isinstance(stmt, Store) else stmt.accumulator.buffer for stmt in writers}


def all_expressions(block: Block) -> list[Expr]:
    """List every distinct expression at any depth, operands first."""
    return walk(expr for stmt in statements(block) for expr in expressions(stmt))


def loaded_buffers(block: Block) -> set[Buffer]:
    found = {buffer for stmt in statements(block) for expr in expressions(stmt) for buffer in expr.buffers}
    tiles = (tile for stmt in statements(block) if isinstance(stmt, Mma) for tile in stmt.tiles)
    return found | {buffer for tile in tiles for buffer in (tile.buffer, *tile.tables)}


def declared_variables(block: Block) -> set[Expr]:
    """Return the variables that the block declares and that are still in scope at its end."""
    found = {stmt.variable for stmt in block if isinstance(stmt, Let)}
    reductions = (stmt for stmt in block if isinstance(stmt, Reduce))
    return found.union(*(accumulator.variables for stmt in reductions for accumulator in stmt.accumulators))


def gpu_loops(block: Block, kind: LoopKind) -> list[For]:
    """List the loops of one kind at any depth, outermost first."""
    return [stmt for stmt in statements(block) if isinstance(stmt, For) and stmt.kind is kind]
