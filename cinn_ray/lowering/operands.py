"""A block of a product's operand as the micro-kernels take it: in place where it lies right, and else copied."""

from cinn_ray.dtypes import PANEL, DType
from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Buffer, Expr, const, walk
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Block, For, If, LoopKind, Matrix, Store
from cinn_ray.lowering.layout import step_size
from cinn_ray.lowering.loops import Range
from cinn_ray.lowering.workspace import Workspace


def length(span: Range) -> Expr:
    return index.sub(span.stop, span.start)


def round_up(size: Expr, multiple: int) -> Expr:
    return index.mul(index.ceildiv(size, multiple), multiple)


def local_matrix(rows: Expr, columns: Expr, workspace: Workspace) -> Matrix:
    """Rows are an odd number of cache lines apart, so that they spread over all sets of a cache."""
    stride = workspace.once("stride", index.add(round_up(index.sub(columns, PANEL), 2 * PANEL), PANEL))
    return Matrix(workspace.local(DType.F32, index.mul(rows, stride)), ZERO, stride)


def left_block(
    value: Expr, row: Expr, term: Expr, rows: Range, terms: Range, must_copy: bool, workspace: Workspace
) -> tuple[Block, Matrix]:
    """`value` is the element at the variables `row` and `term`."""
    if not must_copy and value.op == "load" and value.args[1] is TRUE:
        offset = value.args[0]
        if index.stride(offset, term) is ONE and (stride := index.stride(offset, row)):
            return (), Matrix(value.attr, index.substitute(offset, {row: rows.start, term: terms.start}), stride)
    copy = local_matrix(rows.most, terms.most, workspace)
    offset = index.add(index.mul(index.sub(row, rows.start), copy.stride), index.sub(term, terms.start))
    along = For(term, terms.start, terms.stop, (Store(copy.buffer, offset, value),), LoopKind.VECTOR)
    return (For(row, rows.start, rows.stop, (along,)),), copy


def pack_block(
    value: Expr, term: Expr, column: Expr, terms: Range, columns: Range, workspace: Workspace
) -> tuple[Block, Matrix]:
    """Copy a block of a right operand into panels. `value` is the element at the variables `term` and `column`."""
    stride = index.mul(terms.most, PANEL)
    buffer = workspace.local(DType.F32, index.mul(index.ceildiv(columns.most, PANEL), stride))
    panel, lane = workspace.fresh("panel"), workspace.fresh("lane")
    whole = index.floordiv(length(columns), PANEL)
    rest = index.sub(length(columns), index.mul(whole, PANEL))

    def copy(number: Expr, lanes: Expr, source: Expr, kind: LoopKind = LoopKind.VECTOR) -> For:
        offset = index.add(index.mul(number, stride), index.mul(index.sub(term, terms.start), PANEL), lane)
        element = index.substitute(source, {column: index.add(columns.start, index.mul(number, PANEL), lane)})
        return For(lane, ZERO, lanes, (Store(buffer, offset, element),), kind)

    def down(inner: For) -> For:
        return For(term, terms.start, terms.stop, (inner,))

    full = copy(panel, const(PANEL), value)
    if is_transposed := _runs_along(value, term):
        block: Block = (For(panel, ZERO, whole, (down(full),)),)
    else:
        block = (down(For(panel, ZERO, whole, (full,))),)
    if rest is not ZERO:
        # The lanes past the end are multiplied too, and whatever lay there could be slow denormals.
        clear = down(copy(whole, const(PANEL), const(0, DType.F32)))
        # A ragged transposition in registers would take as long to compile as all the rest.
        last = copy(whole, rest, value, LoopKind.SERIAL if is_transposed else LoopKind.VECTOR)
        block += (If(index.less(0, rest), (clear, down(last))),)
    return block, Matrix(buffer, ZERO, stride)


def packed_block(buffer: Buffer, depth: Expr, first_panel: Expr) -> Matrix:
    stride = index.mul(depth, PANEL)
    return Matrix(buffer, index.mul(first_panel, stride), stride)


def _runs_along(value: Expr, loop: Expr) -> bool:
    return any(part.op == "load" and step_size(part.args[0], loop) == 1 for part in walk([value]))
