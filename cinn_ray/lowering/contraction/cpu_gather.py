"""Reading a convolution's windows where they lie in the image, through tables of offsets.

An element of A lies at the sum of two offsets, of which one depends on its row alone and the other on its term of K.
"""

from dataclasses import replace
from typing import NamedTuple

from cinn_ray.dtypes import DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Buffer, Expr, var, walk
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Block, For, LoopKind, Store, Tile
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.contraction.cpu_methods import READ_IN_PLACE, Method, method_of, packing_of
from cinn_ray.lowering.contraction.description import Contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from cinn_ray.lowering.cpu.loops import Range

UNROLLED_TERMS = 4  # A micro-kernel's loop takes so many terms at once.
_MIN_UNROLLED_RUN = 64
_ROW, _K = var("gathered_row"), var("gathered_term")


class Gather(NamedTuple):
    """The image that A is a view of, and the two parts of an element's offset in it."""

    image: Buffer
    of_row: Expr
    of_term: Expr
    terms_per_entry: int  # So many terms lie side by side, and share an entry of their table.

    def row_table(self, rows: Range, context: LoweringContext) -> tuple[Block, Buffer]:
        """Return the statements that fill the table for some rows, and that table."""
        table, row = context.local(DType.I64, rows.max_length), context.fresh("line")
        store = Store(table, index.sub(row, rows.start), index.substitute(self.of_row, {_ROW: row}))
        return (in_runs(store, row, rows, LoopKind.SERIAL, context),), table

    def tile(self, row_table: Buffer, k_range: Range, context: LoweringContext) -> tuple[Block, Tile]:
        """Return the statements that fill the table for a range of K, and the block of A that both tables describe."""
        step, entry = self.terms_per_entry, context.fresh("entry")
        table = context.local(DType.I64, index.floordiv(k_range.max_length, step))
        offset = index.substitute(self.of_term, {_K: index.add(k_range.start, index.mul(entry, step))})
        count = index.floordiv(index.sub(k_range.stop, k_range.start), step)
        fill = For(entry, ZERO, count, (Store(table, entry, offset),))
        return (fill,), Tile(self.image, ZERO, ZERO, (row_table, table))


def find_gather(gemm: Contraction, schedule: CpuContractionSchedule) -> Gather | None:
    """Return how micro-kernels gather A, or None where one stride reaches all its rows, or it has to be copied."""
    method = method_of(gemm, schedule)
    in_words = method is Method.WORDS and schedule.instruction in READ_IN_PLACE and gemm.packed is not None
    if not gemm.has_window or schedule.copy_a or not (method is Method.FLOATS or in_words):
        return None
    value, run = gemm.a(_ROW, _K), UNROLLED_TERMS
    if in_words:
        if value.op != "cast" or value.args[0].dtype.size != gemm.operands.dtype.size:
            return None
        (value,), run = value.args, packing_of(gemm.operands.dtype).interleave
    if value.op != "load" or value.args[1] is not TRUE:
        return None
    offset = value.args[0]
    terms = [index.mul(number, *atoms) for atoms, number in index.terms(offset).items()]
    of_term = index.add(*(term for term in terms if _K in term.variables))
    of_row = index.sub(offset, of_term)
    if _ROW in of_term.variables or (of_term is _K and index.stride(of_row, _ROW) is not None):
        return None
    # The quotients by a multiple of the run are the same for all of its terms.
    aligned = [it for it in _quotients(of_term, _K) if index.modulo_terms(it.args[1], run) is ZERO]
    shared = {it: var(f"gathered_run{number}") for number, it in enumerate(aligned)}
    is_contiguous = index.stride(index.rewrite(of_term, shared.get, lambda it: _K in it.variables), _K) is ONE
    if is_contiguous and index.modulo_terms(gemm.k, run) is ZERO:
        return Gather(value.attr, of_row, of_term, run)
    return None if in_words else Gather(value.attr, of_row, of_term, 1)


def in_runs(store: Store, variable: Expr, span: Range, kind: LoopKind, context: LoweringContext) -> For:
    """Return the loop of a store. Where its value divides the variable, it goes run by run and divides once in each."""
    quotients = _quotients(store.value, variable)
    size = min((it.args[1] for it in quotients), key=index.typical, default=ONE)
    factors = {it: index.floordiv(it.args[1], size) for it in quotients}
    if size is ONE or any(index.mul(factor, size) is not it.args[1] for it, factor in factors.items()):
        return For(variable, span.start, span.stop, (store,), kind)
    run = context.fresh("run")
    of_run = {it: index.floordiv(run, factor) for it, factor in factors.items()}
    store = replace(store, value=index.rewrite(store.value, of_run.get, lambda it: variable in it.variables))
    start, stop, known = index.mul(run, size), index.mul(index.add(run, 1), size), index.as_int(size)
    if not known or any(index.modulo_terms(end, known) is not ZERO for end in (span.start, span.stop)):
        start, stop = index.maximum(start, span.start), index.minimum(stop, span.stop)
    is_long = kind is LoopKind.VECTOR and (known or 0) >= _MIN_UNROLLED_RUN
    inner = For(variable, start, stop, (store,), kind, unroll=4 if is_long else 1)
    return For(run, index.floordiv(span.start, size), index.ceildiv(span.stop, size), (inner,))


def _quotients(value: Expr, variable: Expr) -> list[Expr]:
    return [it for it in walk([value]) if it.op == "floordiv" and it.args[0] is variable]
