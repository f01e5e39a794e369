"""The IR as text, for people."""

from collections.abc import Iterator, Sequence

from cinn_ray.ir.expr import TRUE, Buffer, Expr, walk
from cinn_ray.ir.stmt import (
    Accumulate,
    Assign,
    Block,
    For,
    If,
    Kernel,
    Let,
    Mma,
    Prefetch,
    Reduce,
    Stmt,
    Store,
    body_of,
)


def format_kernel(kernel: Kernel) -> str:
    """Return the kernel's buffers, sizes, guards and stages as indented text."""
    lines = [f"kernel({', '.join(dim.attr for dim in kernel.dims)}):"]
    lines += map(_declaration, kernel.buffers)
    lines += _block(kernel.setup, 1)
    lines += (f"  guard {format_expr(each.value)} {each.relation} {each.number}" for each in kernel.guards)
    for stage in kernel.stages:
        if launch := stage.launch:
            lines.append(
                f"  launch {format_expr(launch.parts)} parts of {launch.threads[0]} x {launch.threads[1]} threads"
            )
        lines += [*map(_declaration, stage.buffers), *_block((stage.tasks,), 1)]
    return "\n".join(lines) + "\n"


def format_polynomial(expr: Expr, args: Sequence[str]) -> str:
    """Spell a `poly` whose operands are already text. The result is valid C too."""
    terms = []
    for coefficient, slots in expr.attr:
        factors = [args[slot] for slot in slots]
        if coefficient != 1 or not factors:
            factors.insert(0, str(coefficient))
        terms.append(" * ".join(factors))
    return f"({' + '.join(terms)})"


def format_expr(root: Expr) -> str:
    """Spell an expression as nested calls, with loads as subscripts and polynomials in infix."""
    texts: dict[Expr, str] = {}
    for expr in walk([root]):
        args = [texts[arg] for arg in expr.args]
        if expr.op in ("var", "const"):
            texts[expr] = str(expr.attr)
        elif expr.op == "poly":
            texts[expr] = format_polynomial(expr, args)
        elif expr.op == "load":
            texts[expr] = f"{expr.attr.name}[{args[0] if expr.args[1] is TRUE else ' if '.join(args)}]"
        else:
            name = expr.dtype if expr.op == "cast" else expr.op
            if expr.attr is not None:
                args.append(str(expr.attr))
            texts[expr] = f"{name}({', '.join(args)})"
    return texts[root]


def _declaration(buffer: Buffer) -> str:
    return f"  {buffer.scope} {buffer.name}: {buffer.dtype}[{format_expr(buffer.size)}]"


def _block(block: Block, depth: int) -> Iterator[str]:
    for stmt in block:
        yield "  " * depth + _heading(stmt)
        yield from _block(body_of(stmt), depth + 1)


def _heading(stmt: Stmt) -> str:
    """Return a statement's own line, without its body."""

    def listed(values: Sequence[Expr]) -> str:
        return ", ".join(map(format_expr, values))

    match stmt:
        case Let(variable, value, mutable):
            lanes = f"x{variable.lanes}" if variable.lanes > 1 else ""
            return f"{'var' if mutable else 'let'} {variable.attr}: {variable.dtype}{lanes} = {format_expr(value)}"
        case Assign(variable, value):
            return f"{variable.attr} = {format_expr(value)}"
        case Store(buffer, offset, value, count, streaming):
            notes = (f" first {format_expr(count)}" if count else "") + (" streaming" if streaming else "")
            return f"{buffer.name}[{format_expr(offset)}] = {format_expr(value)}{notes}"
        case Prefetch(buffer, offset):
            return f"prefetch {buffer.name}[{format_expr(offset)}]"
        case Mma():
            accumulator, *operands = (
                f"{it.buffer.name}[{format_expr(it.offset)} by "
                f"{' and '.join(table.name for table in it.tables) or format_expr(it.stride)}]"
                for it in stmt.tiles
            )
            name = "mma" if stmt.b_layout == "panels" else f"mma_by_{stmt.b_layout}"
            return f"{accumulator} = {name}({', '.join(operands)}, {listed(stmt.sizes)})"
        case For(variable, start, stop, _, kind, step, unroll, axis):
            options = ("step", step, 1), ("unroll", unroll, 1), ("axis", axis, 0)
            notes = "".join(f" {name} {value}" for name, value, default in options if value > default)
            return f"{kind} {variable.attr} in {format_expr(start)}..{format_expr(stop)}{notes}:"
        case If(condition):
            return f"if {format_expr(condition)}:"
        case Reduce(accumulators):
            return "reduce " + ", ".join(f"{each.kind}({listed(each.variables)})" for each in accumulators) + ":"
        case Accumulate(accumulator, values):
            return f"{listed(accumulator.variables)} <- {listed(values)}"
    return "barrier"
