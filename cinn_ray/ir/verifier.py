"""What makes a kernel well formed. Run after each pass, it blames broken IR on the pass that made it."""

from dataclasses import dataclass, replace

from cinn_ray.dtypes import DType
from cinn_ray.ir.expr import TYPE_NAMES, Buffer, Expr, Scope, var, walk
from cinn_ray.ir.ops import IR_OPS, IrOp, Lanes, Site, Type
from cinn_ray.ir.stmt import (
    PART,
    THREAD,
    Accumulate,
    Accumulator,
    Assign,
    Barrier,
    Block,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Mma,
    Reduce,
    Stmt,
    Store,
    expressions,
)

_SITE_NAMES = {Site.SETUP: "a kernel's setup", Site.CPU: "a stage on a CPU", Site.GPU: "a stage on a GPU"}


class InvalidIRError(Exception):
    """A bug in lowering or in a pass, never a fault of the model."""


@dataclass(frozen=True)
class _Context:
    """What is in scope at a statement, and what the loops and tests around it allow."""

    buffers: frozenset[Buffer]
    variables: frozenset[Expr]
    mutable: frozenset[Expr] = frozenset()
    open_accumulators: frozenset[Accumulator] = frozenset()
    loops: tuple[LoopKind, ...] = ()
    vector_loop: Expr | None = None
    site: Site = Site.SETUP
    index_type: DType = DType.I64
    per_thread: frozenset[Expr] = frozenset([THREAD])  # Variables that differ between the threads of a block.
    is_uniform: bool = True  # Whether all threads of a block get here, or none.

    def varies(self, *values: Expr) -> bool:
        """Return whether any of the values may differ between the threads of a block."""
        return any(
            not self.per_thread.isdisjoint(value.variables) or any(each.scope is Scope.LOCAL for each in value.buffers)
            for value in values
        )


def verify(step: str, kernel: Kernel) -> None:
    """Raise InvalidIRError, which names `step` as the culprit, unless the kernel is well formed."""
    try:
        context = _check_block(kernel.setup, _Context(frozenset(kernel.buffers), frozenset(kernel.dims)))
        for stage in kernel.stages:
            given = (*kernel.sizes, *((THREAD, PART) if stage.launch else ()))
            variables = context.variables.union(var(each.attr, kernel.index_type) for each in given)
            inside = replace(
                context,
                buffers=context.buffers.union(stage.buffers),
                variables=variables,
                site=Site.GPU if stage.tasks.kind is LoopKind.BLOCK else Site.CPU,
                index_type=kernel.index_type,
                per_thread=frozenset([THREAD, var(THREAD.attr, kernel.index_type)]),
            )
            _check_block((stage.tasks,), inside)
    except InvalidIRError as error:
        raise InvalidIRError(f"After {step}: {error}") from None


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InvalidIRError(fault)


def _check_block(block: Block, context: _Context) -> _Context:
    """Check the statements in order, and return the context that follows the last."""
    checked: set[Expr] = set()  # What is well formed stays so, since a scope only grows.
    for stmt in block:
        for expr in walk(expressions(stmt), lambda part: part not in checked):
            if expr not in checked:
                _check_expr(expr, context)
                checked.add(expr)
        context = _check_stmt(stmt, context)
    return context


def _bind(context: _Context, *variables: Expr, per_thread: bool) -> _Context:
    """Return the context with these variables in scope. Their names must be new."""
    names = {variable.attr for variable in variables}
    _require(names.isdisjoint(TYPE_NAMES), f"{', '.join(names & TYPE_NAMES)} is the name of a type")
    clashes = names & {variable.attr for variable in context.variables}
    _require(not clashes, f"{', '.join(clashes)} is bound twice")
    varying = context.per_thread.union(variables) if per_thread else context.per_thread
    return replace(context, variables=context.variables.union(variables), per_thread=varying)


def _same_type(left: Expr, right: Expr) -> bool:
    return (left.dtype, left.lanes) == (right.dtype, right.lanes)


def _check_stmt(stmt: Stmt, context: _Context) -> _Context:
    """Check a statement and its body, and return the context that follows it."""
    match stmt:
        case Let(variable, value, mutable):
            _require(_same_type(variable, value), f"{variable} is bound to a value of another type")
            context = _bind(context, variable, per_thread=mutable or context.varies(value))
            return replace(context, mutable=context.mutable | {variable}) if mutable else context
        case Assign(variable, value):
            _require(variable in context.mutable and _same_type(variable, value), f"{variable} cannot take this value")
        case Store(buffer, offset, value):
            _require(buffer in context.buffers and buffer.scope is not Scope.INPUT, f"{buffer} cannot be written")
            _require((value.dtype, value.lanes) == (buffer.dtype, offset.lanes), f"{buffer} is given another type")
        case Mma():
            accumulator = stmt.accumulator.buffer.dtype
            for buffer in (tile.buffer for tile in stmt.tiles):
                is_narrow = (bool(stmt.extras) or stmt.b_layout != "panels") and buffer.dtype.size < accumulator.size
                has_type = accumulator in (DType.F32, DType.F64, DType.I32) and (
                    buffer.dtype is accumulator or is_narrow
                )
                _require(buffer in context.buffers and has_type, f"{buffer} cannot be multiplied")
            _require(
                stmt.accumulator.buffer.scope is Scope.LOCAL, f"{stmt.accumulator.buffer} has no room for whole panels"
            )
            for table in stmt.a.tables:
                _require(table in context.buffers and table.dtype is DType.I64, f"{table} holds no offsets")
            _require(not context.vector_loop, "an mma is in a vector loop")
        case For(variable, start, stop, body, kind):
            _require(start.lanes == stop.lanes == 1, f"the bounds of {variable} are vectors")
            _require(kind is not LoopKind.PARALLEL or not context.loops, f"parallel loop {variable} is not outermost")
            _require(kind is not LoopKind.THREAD or LoopKind.BLOCK in context.loops, f"{variable} is in no GPU block")
            _require(kind is not LoopKind.VECTOR or not context.vector_loop, f"{variable} is in a vector loop")
            _require(
                context.vector_loop not in start.variables | stop.variables, f"the bounds of {variable} vary by lane"
            )
            vector_loop = variable if kind is LoopKind.VECTOR else context.vector_loop
            varies = context.varies(start, stop)
            inside = _bind(context, variable, per_thread=varies or kind is LoopKind.THREAD)
            is_uniform = context.is_uniform and not varies
            loops = (*context.loops, kind)
            _check_block(body, replace(inside, loops=loops, vector_loop=vector_loop, is_uniform=is_uniform))
        case If(condition, body):
            _require((condition.dtype, condition.lanes) == (DType.BOOL, 1), "a condition is no scalar bool")
            _require(context.vector_loop not in condition.variables, "a condition varies by lane")
            _check_block(body, replace(context, is_uniform=False) if context.varies(condition) else context)
        case Reduce(accumulators, body):
            _check_block(body, replace(context, open_accumulators=context.open_accumulators.union(accumulators)))
            return _bind(context, *(variable for each in accumulators for variable in each.variables), per_thread=True)
        case Accumulate(accumulator, values):
            _require(accumulator in context.open_accumulators, f"{accumulator.variables} is outside its reduction")
            matches = len(values) == len(accumulator.variables) and all(map(_same_type, accumulator.variables, values))
            _require(matches, f"{accumulator.variables} is given another type")
        case Barrier():
            _require(LoopKind.BLOCK in context.loops and context.is_uniform, "a barrier is not reached by all threads")
    return context


def _check_expr(expr: Expr, context: _Context) -> None:
    """Check one op against its row in the table and against what is in scope. Its operands are checked already."""
    _require(expr.op in IR_OPS, f"{expr.op} is no op of the loop IR")
    row = IR_OPS[expr.op]
    _require(context.site in row.sites, f"{expr.op} is not legal in {_SITE_NAMES[context.site]}")
    if expr.op == "var":
        _require(expr in context.variables, f"{expr} is read where it is not bound")
    elif expr.op in ("load", "arrive"):
        _require(expr.attr in context.buffers, f"{expr.attr} is read where it does not exist")
    elif expr.op == "shuffle_xor":
        _require(context.is_uniform, "a shuffle_xor is not reached by all threads")
    _check_types(expr, row, context.index_type)
    _check_lanes(expr, row)


def _check_types(expr: Expr, row: IrOp, index_type: DType) -> None:
    """Check the number and the types of an op's operands, and the type of its result."""
    operands = row.operand_types(len(expr.args))
    _require(len(operands) == len(expr.args), f"{expr.op} takes {len(operands)} operands, and has {len(expr.args)}")
    same: DType | None = None
    for wanted, value in zip((*operands, row.result), (*expr.args, expr), strict=True):
        if wanted is Type.SAME:
            same = same or value.dtype
            _require(value.dtype is same, f"{expr.op} mixes types")
        elif wanted is not Type.ANY:
            dtype = index_type if wanted is Type.INDEX else expr.attr.dtype if wanted is Type.ELEMENT else wanted
            if value.dtype is not dtype:
                verb = "gives" if value is expr else "takes"
                raise InvalidIRError(f"{expr.op} {verb} {dtype}, and not {value.dtype}")
    if same and not row.accepts(same):
        raise InvalidIRError(f"{expr.op} is not defined for {same}")


def _check_lanes(expr: Expr, row: IrOp) -> None:
    widths = {arg.lanes for arg in expr.args}
    if row.lanes is Lanes.SCALAR:
        _require(widths <= {1}, f"{expr.op} takes scalars")
    elif row.lanes is not Lanes.ANY:
        allowed = {expr.lanes} if row.lanes is Lanes.SAME else {expr.lanes, 1}
        _require(widths <= allowed, f"{expr.op} mixes widths")
