"""A GEMM on a CPU. A task multiplies a block into memory of its own, and takes that through the epilogue in cache."""

from functools import partial

from cinn_ray.ir import index
from cinn_ray.ir.expr import FALSE, TRUE, Expr, cast, load
from cinn_ray.ir.index import ONE, ZERO
from cinn_ray.ir.stmt import Block, Let, Stage, Tile
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.contraction.cpu_gather import find_gather
from cinn_ray.lowering.contraction.cpu_methods import Method
from cinn_ray.lowering.contraction.cpu_tiles import (
    GRAIN,
    MIN_ROWS,
    CpuTiles,
    Element,
    Operand,
    offset_in,
    only_if,
    unless,
    whole,
)
from cinn_ray.lowering.contraction.description import Contraction
from cinn_ray.lowering.contraction.quantization import Matrix
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from cinn_ray.lowering.cpu.loops import Range
from cinn_ray.lowering.values import reshaped


def gemm_stages(gemm: Contraction, schedule: CpuContractionSchedule, context: LoweringContext) -> list[Stage]:
    """Return the GEMM's one stage. A unit of work is a block of the output, sized at run time to give enough tasks."""
    tiles, precompute, unit = CpuTiles(gemm, schedule, context), context.precompute, context.fresh("unit")
    height, m_blocks = tiles.cut(gemm.m, index.ceildiv(gemm.m, schedule.block_m), schedule.tile_m)
    work = precompute("work", index.mul(index.maximum(height, MIN_ROWS), index.maximum(gemm.k, tiles.panel)))
    wanted_n_blocks = precompute(
        "wanted", index.ceildiv(schedule.tasks, index.maximum(index.mul(gemm.matrices, m_blocks), 1))
    )
    wanted_n_blocks = precompute(
        "wanted", index.minimum(wanted_n_blocks, index.floordiv(index.mul(work, gemm.n), GRAIN))
    )
    parts = index.maximum(wanted_n_blocks, index.ceildiv(gemm.n, schedule.block_n))
    panels, n_blocks = tiles.cut(index.ceildiv(gemm.n, tiles.panel), parts, schedule.tile_panels)
    _, m_block, n_block = reshaped((unit,), [ZERO], [gemm.matrices, m_blocks, n_blocks], {})
    panel = context.fresh("panel")
    name_rows, rows = tiles.chunk(m_block, height, gemm.m)
    name_columns, columns = tiles.chunk(n_block, index.mul(panels, tiles.panel), gemm.n)
    accumulator = tiles.accumulators(rows.max_length, columns.max_length)
    packed = None if gemm.quantization and tiles.method is Method.FLOATS else gemm.packed

    def b_operand(k_range: Range) -> tuple[Block, Tile]:
        """Return the statements that bring a range of K of the operand B into panels, and those panels."""
        if not packed:
            return tiles.pack(gemm.b, k_range, columns)
        terms_per_row = 8 // gemm.quantization.bits if gemm.quantization else 1
        return (), tiles.prepacked(packed, panel, index.floordiv(k_range.start, terms_per_row))

    a: Element = gemm.a
    copy_scales, scales = _scales(gemm, tiles, panel, rows, columns)
    if gemm.quantization and gemm.quantization.a_codes and tiles.method is Method.BLOCKS:
        a = gemm.quantization.a_codes
    extras = *tiles.workspace(rows), *scales
    if gather := find_gather(gemm, schedule):
        locate_rows, row_table = gather.row_table(rows, context)
        a_operand: Operand = partial(gather.tile, row_table, context=context)
    else:
        locate_rows, a_operand = (), tiles.a_operand(a, rows)
    multiply = locate_rows + tiles.multiply(accumulator, a_operand, b_operand, rows, columns, gemm.k, extras)
    is_gemv = FALSE
    gemv: Block = ()
    if not packed:
        is_gemv = TRUE if gemm.n is ONE else index.less(gemm.m, 2)
        gemv = tiles.gemv(accumulator, gemm.a, gemm.b, rows, columns, whole(gemm.k), is_column=gemm.n is ONE)
    body = (
        Let(panel, index.mul(n_block, panels)),
        *name_rows,
        *name_columns,
        *only_if(is_gemv, gemv),
        *unless(is_gemv, copy_scales + multiply),
        *tiles.epilogue(
            lambda *place: load(accumulator.buffer, offset_in(accumulator, rows, columns, *place)), rows, columns
        ),
    )
    return [
        tiles.stage(unit, precompute("parts", index.mul(m_blocks, n_blocks)), index.mul(work, columns.max_length), body)
    ]


def _scales(gemm: Contraction, tiles: CpuTiles, panel: Expr, rows: Range, columns: Range) -> tuple[Block, list[Tile]]:
    """Return the statements that prepare a block's scales and zero points, and where those then lie."""
    quantization = gemm.quantization
    if not quantization or tiles.method is Method.FLOATS:
        return (), []
    blocks, found = whole(index.floordiv(gemm.k, quantization.block)), []

    def in_panels(matrix: Matrix) -> tuple[Block, Tile]:
        if matrix.packed:
            return (), tiles.prepacked(matrix.packed, panel)
        return tiles.pack(lambda *place: cast(matrix(*place), gemm.operands.accumulator), blocks, columns)

    if quantization.a_scales and tiles.method is Method.BLOCKS:
        found.append(tiles.a_operand(quantization.a_scales, rows)(blocks))
    found.append(in_panels(quantization.scales))
    if quantization.shared_zero_point is None:
        found.append(in_panels(quantization.zero_points))
    return tuple(stmt for block, _ in found for stmt in block), [tile for _, tile in found]
