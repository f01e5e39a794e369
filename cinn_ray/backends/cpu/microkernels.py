"""The innermost loops of a matrix product, which keep a tile of its sums in registers."""

from collections.abc import Iterator

from cinn_ray.backends.cpu.target import CpuTarget
from cinn_ray.backends.headers import read_native
from cinn_ray.dtypes import PANEL

_WIDTHS = (1, 2, 4)  # In panels.
_UNROLLED = 4
_PARAMETERS = (
    "f32 *sums, i64 sums_stride, const f32 *left, i64 left_stride, const f32 *right, i64 panel_stride, i64 depth, "
    "i64 adds, const char *next, i64 pace"
)


def fits_registers(rows: int, panels: int, target: CpuTarget) -> bool:
    """Beside the sums: the shorter side of the tile, one vector of the longer, and without FMA their product."""
    vectors = panels * PANEL * 4 // target.vector_bytes
    return rows * vectors + min(rows, vectors) + 1 + ("fma" not in target.features) <= target.registers


def multiply_source(tile_rows: int, tile_panels: int, target: CpuTarget) -> str:
    """`multiply` with a micro-kernel for each height. Its vectors are the target's, whatever the group's other ops."""
    lanes = target.vector_bytes // 4
    widths = {
        rows: [
            panels
            for panels in _WIDTHS
            if panels == 1 or (rows * panels <= tile_rows * tile_panels and fits_registers(rows, panels, target))
        ]
        for rows in range(1, tile_rows + 1)
    }
    lines = [
        f"#define TILE_LANES {lanes}",
        f"enum {{ PANEL = {PANEL}, TILE_ROWS = {tile_rows} }};",
        read_native("cpu/tile.h"),
    ]
    for rows, some in widths.items():
        for panels in some:
            # Only the tiles that large blocks are made of are worth the time that unrolling takes to compile.
            is_common = rows >= tile_rows - 1 and panels == some[-1]
            lines += _tile(rows, panels, lanes, _UNROLLED if is_common else 1)
    table = ("{" + ", ".join(f"tile_{rows}x{panels}" for panels in some) + "}" for rows, some in widths.items())
    lines += [
        f"static void (*const tiles[][{len(_WIDTHS)}])({_PARAMETERS}) = {{{{0}}, {', '.join(table)}}};",
        f"static const u8 widest[] = {{0, {', '.join(str(len(some) - 1) for some in widths.values())}}};\n",
        read_native("cpu/multiply.h"),
    ]
    return "\n".join(lines)


def _tile(rows: int, panels: int, lanes: int, unroll: int) -> Iterator[str]:
    columns = range(0, panels * PANEL, lanes)
    cells = [(row, column) for row in range(rows) for column in columns]

    def step(ahead: int) -> Iterator[str]:
        lefts = [f"tile_vector a{row} = tile_splat(left{row}[k + {ahead}]);" for row in range(rows)]
        rights = [
            f"tile_vector b{it} = tile_load(right{it // PANEL} + {ahead * PANEL + it % PANEL});" for it in columns
        ]
        yield "        {"
        yield from (
            f"            __builtin_prefetch(next + {it} * panel_stride * sizeof(f32), 0, 2);" for it in range(panels)
        )
        yield "            next += pace;"
        by_rows = len(columns) <= rows
        yield from (f"            {line}" for line in (rights if by_rows else lefts))
        for number, line in enumerate(lefts if by_rows else rights):
            own = (
                [(number, column) for column in columns] if by_rows else [(row, columns[number]) for row in range(rows)]
            )
            yield f"            {line} " + " ".join(f"TILE_ADD(c{row}_{it}, a{row}, b{it});" for row, it in own)
        yield "        }"

    yield f"static void tile_{rows}x{panels}({_PARAMETERS}) {{"
    yield "    tile_vector " + ", ".join(f"c{row}_{column} = {{0}}" for row, column in cells) + ";"
    yield "    const f32 " + ", ".join(f"*left{row} = left + {row} * left_stride" for row in range(rows)) + ";"
    yield "    const f32 " + ", ".join(f"*right{it} = right + {it} * panel_stride" for it in range(panels)) + ";"
    yield "    i64 k = 0;"
    for count in dict.fromkeys((unroll, 1)):
        advance = "".join(f", right{panel} += {count * PANEL}" for panel in range(panels))
        yield f"    for (; k < depth - {count - 1}; k += {count}{advance}) {{"
        for ahead in range(count):
            yield from step(ahead)
        yield "    }"
    yield "    if (adds) {"
    yield from (f"        c{row}_{it} += tile_load(sums + {row} * sums_stride + {it});" for row, it in cells)
    yield "    }"
    yield from (f"    tile_store(sums + {row} * sums_stride + {it}, c{row}_{it});" for row, it in cells)
    yield "}\n"
