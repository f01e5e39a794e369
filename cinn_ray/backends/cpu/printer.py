"""C for CPUs: vectors through the compiler's extensions, and stages as functions for the launcher's threads."""

from collections.abc import Iterator, Sequence
from itertools import count

from cinn_ray.backends.c_printer import CPrinter, short_name
from cinn_ray.dtypes import DType
from cinn_ray.graph.ops import COSTLY, OPS
from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Buffer, Expr, Scope, var
from cinn_ray.ir.ops import IrOp
from cinn_ray.ir.stmt import Kernel, LoopKind, Mma, Prefetch, Stage, Stmt, Store, all_expressions, statements

_MAX_STACK_BUFFER_BYTES = 16384
# A core fetches ahead of its own rows, and without a gap would take the lines that its neighbour is writing.
_WORKER_GAP_BYTES = 4096
# This many lane-by-lane ops of a kernel get a copy for each lane. gcc takes over a minute for two hundred such.
_MAX_UNROLLED_OPS = 32
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}
# Our math.h has these float32 functions for vectors. Those in `_OWN_MATH` serve scalars too.
_OWN_MATH = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "fma", "reciprocal", "divide", "round_tf32")
_VECTOR_ONLY = ("sqrt", "abs", "floor", "ceil", "rint", "maximum", "minimum")


def print_kernel(kernel: Kernel) -> str:
    """Return the kernel's C, which is the source that follows the headers."""
    return "\n".join(_CpuPrinter(kernel).lines()) + "\n"


class _CpuPrinter(CPrinter):
    """Prints one kernel. Its stages share a `frame`, which holds the sizes and the offsets of scratch buffers."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._sizes = kernel.sizes
        self._unrolled_ops = count()
        self._scratch = [buffer for buffer in kernel.buffers if buffer.scope is Scope.GLOBAL]
        self._scratch += [buffer for stage in kernel.stages for buffer in stage.buffers if not _fits_stack(buffer)]

    def lines(self) -> Iterator[str]:
        """Yield the frame, a function for each stage, and the two functions that abi.h asks of a kernel."""
        kernel = self._kernel
        tasks = tuple(stage.tasks for stage in kernel.stages)
        values = all_expressions(tasks)
        for dtype in sorted({value.dtype for value in values if value.lanes > 1} - {DType.BOOL}):
            yield f"VECTOR_HELPERS({short_name(dtype)}, i{8 * dtype.size})"
        yield "\ntypedef struct {\n    void *const *buffers;\n    char *scratch;\n    i32 status;"
        yield from (f"    i64 {size.attr};" for size in self._sizes)
        yield from (f"    i64 {buffer.name}_at;" for buffer in self._scratch)
        yield "} frame;\n"
        yield from self._layout()
        for number, stage in enumerate(kernel.stages):
            yield from self._stage(number, stage)
        yield "CINN_EXPORT i64 cinn_scratch(const i64 *dims, i64 threads) {"
        yield "    frame f;\n    return lay_out(&f, dims, threads);\n}\n"
        yield "CINN_EXPORT i32 cinn_kernel(const cinn_call *call) {"
        yield "    frame state = {call->buffers, call->scratch, CINN_OK}, *f = &state;"
        yield "    lay_out(f, call->dims, call->threads);"
        yield from self._unpack_sizes()
        for number, stage in enumerate(kernel.stages):
            task_count = self.expr(stage.tasks.stop)
            in_parallel = stage.tasks.kind is LoopKind.PARALLEL
            yield (
                f"    call->parallel_for(call, stage{number}, f, {task_count});"
                if in_parallel
                else f"    stage{number}(f, 0, {task_count}, 0);"
            )
        yield "    return f->status;\n}"

    def _layout(self) -> Iterator[str]:
        """Yield `lay_out`, which fills in the frame and returns the bytes of scratch that a call needs."""
        yield "INLINE i64 lay_out(frame *f, const i64 *dims, i64 threads) {"
        yield from (f"    const i64 {dim.attr} = dims[{slot}];" for slot, dim in enumerate(self._kernel.dims))
        yield from self.block(self._kernel.setup, 1)
        yield from (f"    f->{size.attr} = {size.attr};" for size in self._sizes)
        yield "    i64 bytes = 0;"
        tasks = {buffer: stage.tasks.stop for stage in self._kernel.stages for buffer in stage.buffers}
        for buffer in self._scratch:
            copies = f"{self.expr(index.minimum(var('threads'), tasks[buffer]))} * " if buffer in tasks else ""
            yield f"    f->{buffer.name}_at = bytes, bytes += {copies}{self._bytes(buffer)};"
        yield "    return bytes;\n}\n"

    def _unpack_sizes(self) -> Iterator[str]:
        return (f"    const i64 {size.attr} = f->{size.attr};" for size in self._sizes)

    def _bytes(self, buffer: Buffer) -> str:
        """Spell the bytes of scratch that one copy of a buffer takes."""
        size = index.mul(buffer.size, buffer.dtype.size)
        if buffer.scope is Scope.LOCAL:
            size = index.add(size, _WORKER_GAP_BYTES)
        return f"aligned_size({self.expr(size)})"

    def _stage(self, number: int, stage: Stage) -> Iterator[str]:
        """Yield the function that runs a range of a stage's tasks on one worker."""
        yield f"static __attribute__((noinline)) void stage{number}(void *state, i64 begin, i64 end, i64 worker) {{"
        yield "    frame *f = state;\n    i32 *status = &f->status;"
        yield from self._unpack_sizes()
        for slot, buffer in enumerate((*self._kernel.buffers, *stage.buffers)):
            element = short_name(buffer.dtype)
            if buffer in self._scratch:
                own = f" + worker * {self._bytes(buffer)}" if buffer.scope is Scope.LOCAL else ""
                yield f"    {element} *{buffer.name} = (void *)(f->scratch + f->{buffer.name}_at{own});"
            elif buffer.scope is Scope.LOCAL:
                # A masked load may read a whole vector, and gcc miscompiles one that it sees leave its array.
                yield f"    {element} {buffer.name}[{buffer.size.attr} + LANES] __attribute__((aligned(64)));"
            else:
                qualifier = "const " if buffer.scope is Scope.INPUT else ""
                yield f"    {qualifier}{element} *{buffer.name} = f->buffers[{slot}];"
        task = stage.tasks.variable.attr
        yield f"    for (i64 {task} = begin; {task} < end; {task}++) {{"
        yield from self.block(stage.tasks.body, 2)
        yield "    }"
        if any(isinstance(stmt, Store) and stmt.streaming for stmt in statements(stage.tasks.body)):
            yield "    stream_fence();"
        yield "}\n"

    def template(self, row: IrOp) -> str:
        return row.cpu

    def type_name(self, value: Expr) -> str:
        return f"v{short_name(value.dtype)}" if value.lanes > 1 else short_name(value.dtype)

    def statement(self, stmt: Stmt) -> str:
        if isinstance(stmt, Prefetch):
            return f"prefetch({stmt.buffer.name} + {self.expr(stmt.offset)})"
        if isinstance(stmt, Mma):
            tiles = [f"{it.buffer.name} + {self.expr(it.offset)}, {self.expr(it.stride)}" for it in stmt.tiles]
            tables = [table.name for table in stmt.a.tables]
            name = "multiply" if stmt.b_layout == "panels" else f"multiply_by_{stmt.b_layout}"
            return f"{name}({', '.join([*tiles[:3], *map(self.expr, stmt.sizes), *tables, *tiles[3:]])})"
        if not isinstance(stmt, Store) or stmt.value.lanes == 1:
            return super().statement(stmt)
        assert stmt.offset.op == "ramp", "stores are affine in their loops"
        (base, stride), name = stmt.offset.args, short_name(stmt.buffer.dtype)
        address, value = f"{stmt.buffer.name} + {self.expr(base)}", self.expr(stmt.value)
        if stmt.streaming and stride is index.ONE and stmt.count is None:
            return f"stream_{name}({address}, {value})"
        return (
            f"store_{name}({address}, {self.expr(stride)}, {value}, {self.expr(stmt.count) if stmt.count else 'LANES'})"
        )

    def operation(self, expr: Expr, args: Sequence[str]) -> str:
        if expr.op == "lane":
            return _lane(expr.args[0], args[0], str(expr.attr))
        if expr.op in ("var", "const"):
            return super().operation(expr, args)
        if expr.lanes > 1:
            return self._vector(expr, args) or self._lane_by_lane(expr, args)
        converts_half = expr.op == "cast" and (expr.dtype.is_half or expr.args[0].dtype.is_half)
        if converts_half or (expr.op in _OWN_MATH and expr.dtype is DType.F32):
            return f"{self._vector(expr, [f'splat_{short_name(expr.args[0].dtype)}({arg})' for arg in args])}[0]"
        return super().operation(expr, args)

    def _lane_by_lane(self, expr: Expr, args: Sequence[str]) -> str:
        """Spell a vector op as a loop that applies the scalar op to each lane."""
        scalars = [
            self.expr(arg.args[0]) if arg.op == "splat" else _lane(arg, text, "lane") if arg.lanes > 1 else text
            for arg, text in zip(expr.args, args, strict=True)
        ]
        value = super().operation(expr, scalars)
        if expr.dtype is DType.BOOL:
            value = f"-{value}"  # A true lane has all its bits set.
        loop = "for_slow_lanes" if _is_slow(expr) or next(self._unrolled_ops) >= _MAX_UNROLLED_OPS else "for_lanes"
        return f"({{ {self.type_name(expr)} result = {{0}}; {loop} result[lane] = {value}; result; }})"

    def _vector(self, expr: Expr, args: Sequence[str]) -> str | None:
        """Spell an op on whole vectors, or return None if nothing is faster than going lane by lane."""
        op, name, operand = expr.op, short_name(expr.dtype), expr.args[-1].dtype
        if op == "select" and expr.args[0].op == "splat":  # A branch that all lanes take costs less than a blend.
            return f"({self.expr(expr.args[0].args[0])} ? {args[1]} : {args[2]})"
        if op in ("splat", "select"):
            if op == "select" and expr.dtype is DType.BOOL:
                return "(({0} & {1}) | (~{0} & {2}))".format(*args)
            return f"{op}_{name}({', '.join(args)})"
        if op in ("ramp", "lanes_below"):
            return super().operation(expr, args)
        if op == "shuffle":
            return f"__builtin_shufflevector({', '.join([*args, *map(str, expr.attr)])})"
        if op == "load" and expr.args[0].op == "ramp":
            base, stride = map(self.expr, expr.args[0].args)
            address = f"{expr.attr.name} + {base}, {stride}"
            if expr.args[1].op == "splat":
                return f"({self.expr(expr.args[1].args[0])} ? load_{name}({address}) : (v{name}){{0}})"
            return f"load_{name}({address})" if expr.args[1] is TRUE else f"load_masked_{name}({address}, {args[1]})"
        if op == "cast":
            return _vector_cast(operand, expr.dtype, args[0])
        if op in _OPERATORS or (op == "div" and operand.is_float):
            return f"({args[0]} {_OPERATORS.get(op, '/')} {args[1]})"
        if op == "floordiv" and (shift := _exponent_of_two(expr.args[1])) is not None:
            return f"({args[0]} >> {shift})"
        if op in ("neg", "not"):
            return f"({'-' if op == 'neg' else '~'}{args[0]})"
        if operand is DType.F32 and op in _OWN_MATH + _VECTOR_ONLY:
            return f"v{op}({', '.join(args)})"
        if operand is DType.BOOL:
            return f"({args[0]} {'|' if op == 'maximum' else '&'} {args[1]})" if op in ("maximum", "minimum") else None
        if op in _COMPARISONS:
            return f"convert({args[0]} {_COMPARISONS[op]} {args[1]}, vb8)"
        if op == "abs" and operand.is_integer:
            return f"select_{name}(convert({args[0]} < 0, vb8), -{args[0]}, {args[0]})"
        if op in ("maximum", "minimum"):
            wins = "({0} {sign} {1}) | ({0} != {0})".format(*args, sign=">" if op == "maximum" else "<")
            return f"select_{name}(convert({wins}, vb8), {args[0]}, {args[1]})"
        return None


def _fits_stack(buffer: Buffer) -> bool:
    return buffer.size.op == "const" and buffer.size.attr * buffer.dtype.size <= _MAX_STACK_BUFFER_BYTES


def _is_slow(expr: Expr) -> bool:
    """Return whether each lane takes a call or a division. The compiler rewrites an integer division by a constant."""
    last = expr.args[-1]
    if expr.dtype.is_integer and last.op == "splat" and last.args[0].op == "const":
        return False
    return expr.op in OPS and expr.op != "sqrt" and OPS[expr.op].cost >= COSTLY


def _exponent_of_two(vector: Expr) -> int | None:
    """Return n if every lane is the constant 2^n, and otherwise None."""
    value = index.as_int(vector.args[0]) if vector.op == "splat" else None
    return value.bit_length() - 1 if value and value > 0 and value.bit_count() == 1 else None


def _lane(vector: Expr, text: str, lane: str) -> str:
    return f"({text}[{lane}] != 0)" if vector.dtype is DType.BOOL else f"{text}[{lane}]"


def _vector_cast(source: DType, target: DType, value: str) -> str | None:
    """Spell the conversion of a vector, or return None if it must go lane by lane."""
    if source.is_half or target.is_half:
        return f"from_{short_name(source)}({value})" if source.is_half else f"to_{short_name(target)}({value})"
    if source is DType.BOOL:
        source, value = DType.I32, f"(-{value})"
    elif source.size < 4:
        source, value = DType.I32, f"widen_{short_name(source)}({value})"
    elif source.is_float and target.is_integer:
        if source is not DType.F32 or target.limits[1] > DType.I32.limits[1]:
            return None
        source, value = DType.I32, "truncate_32({}, {}, {})".format(value, *target.limits)
    if target is DType.BOOL:
        return f"convert({value} != 0, vb8)"
    if target.size < 4:
        return f"((v{short_name(target)})narrow_{8 * target.size}(convert({value}, vi32)))"
    return f"convert({value}, v{short_name(target)})"
