"""The micro-kernels of a GEMM of floats: its innermost loops, which keep a tile of accumulators in registers.

For x86 they are assembly. As C, a kernel's two dozen tiles take longer to compile than all the rest of it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from cinn_ray.backends.cpu.target import CpuTarget
from cinn_ray.backends.headers import read_native
from cinn_ray.backends.target import MmaSpec
from cinn_ray.dtypes import CACHE_LINE, DType
from cinn_ray.lowering.contraction.cpu_gather import UNROLLED_TERMS

_REACH = 3  # One pointer and one stride can address this many rows or panels.
_MAX_ROWS = 8  # Each row of a gathered A takes one of the registers that x86 has to spare.
_LINE = CACHE_LINE  # The bytes of a panel at one k.
_ENTRY = DType.I64.size  # The bytes of an offset in a table.
_PREFETCH_LINES = 8  # How many lines early a panel's line is fetched from the L2 cache into the L1.


def fits_registers(rows: int, panels: int, target: CpuTarget) -> bool:
    """Return whether a tile of accumulators fits the vector registers.

    Beside it go one element of A, one constant, and a row of B or, without FMA, one temporary.
    """
    vectors = panels * _LINE // target.vector_bytes
    others = 2 + (vectors if target.has_fma else 1)
    return rows <= _MAX_ROWS and panels <= _REACH and rows * vectors + others <= target.vector_registers


def widens_in_registers(stored: DType, target: CpuTarget) -> bool:
    """Return whether these micro-kernels can take B in this type as it is stored."""
    return stored.is_half and "avx2" in target.features


def tile_widths(tile_rows: int, tile_panels: int, target: CpuTarget) -> dict[int, int]:
    """Return the most panels for each height up to the tile's. Fewer rows take more panels."""
    return {
        rows: max(
            panels
            for panels in range(1, _REACH + 1)
            if rows * panels <= tile_rows * tile_panels and fits_registers(rows, panels, target)
        )
        for rows in range(1, tile_rows + 1)
    }


def tile_table(stem: str, argument: str, widths: Mapping[int, int]) -> str:
    """Return the C tables of the micro-kernels that are named STEM2x3 and so on, and of the widest for each height."""
    rows = (", ".join(f"{stem}{rows}x{panels + 1}" for panels in range(most)) for rows, most in widths.items())
    return (
        f"static void (*const {argument}s[][{_REACH}])(const {argument} *) = {{{{{'}, {'.join(rows)}}}}};\n"
        f"static const u8 {stem}widest[] = {{{', '.join(map(str, widths.values()))}}};\n"
    )


@cache
def float_tiles(
    tile_rows: int, tile_panels: int, accumulator: DType, stored: DType, target: CpuTarget, gathered: int = 0
) -> str:
    """Return the C of `multiply_floats` for a B of the stored type, with a micro-kernel for each height and width.

    Its vectors are the target's, whatever the group's are. If A is read through tables of offsets, `gathered` is the
    number of terms that share an entry.
    """
    spec, widths = target.instruction(accumulator), tile_widths(tile_rows, tile_panels, target)
    assert spec
    shapes = [(rows, panels + 1) for rows, most in widths.items() for panels in range(most)]
    is_x86 = target.machine == "x86_64"
    lines = [
        f"typedef {accumulator.name.lower()} real;\ntypedef {stored.name.lower()} stored;",
        f"enum {{ PANEL = {_LINE // accumulator.size}, TILE_ROWS = {tile_rows} }};",
        f"#define GATHERED {gathered}",
        read_native("cpu/tile.h"),
        *(_in_x86_assembly(shapes, spec, stored, target, gathered) if is_x86 else _in_neon(shapes, spec)),
        tile_table("tile_", "tile", widths),
        read_native("cpu/multiply.h"),
    ]
    return "\n".join(lines)


def _in_neon(shapes: Sequence[tuple[int, int]], spec: MmaSpec) -> list[str]:
    lanes, element = ("4s", "s") if spec.operands is DType.F32 else ("2d", "d")
    instruction = f'#define MULTIPLY_ADD "{spec.name} %0.{lanes}, %1.{lanes}, %2.{element}[0]"'
    return [instruction, read_native("cpu/tile_neon.h"), *(f"TILE({rows}, {panels})" for rows, panels in shapes)]


def _in_x86_assembly(
    shapes: Sequence[tuple[int, int]], spec: MmaSpec, stored: DType, target: CpuTarget, gathered: int
) -> list[str]:
    clobbered = ", ".join(f'"xmm{number}"' for number in range(target.vector_registers))
    header = f'#define TILE_CLOBBERS "memory", "cc", {clobbered}', read_native("cpu/tile_x86.h")
    return [*header, *(_Tile(rows, panels, spec, stored, target, gathered).source() for rows, panels in shapes)]


class _Tile:
    """Writes one x86 micro-kernel in AT&T syntax. tile_x86.h names its operands: `left` is A, and `right` is B."""

    def __init__(self, rows: int, panels: int, spec: MmaSpec, stored: DType, target: CpuTarget, gathered: int) -> None:
        self._gathered = gathered
        self._stored, self._term_bytes = stored, _LINE * stored.size // spec.operands.size  # These are of one panel.
        self._is_avx512 = target.vector_bytes == _LINE
        self._multiply, self._size = spec.name, spec.operands.size
        self._type = "s" if spec.operands is DType.F32 else "d"  # As the ends of instructions' names spell it.
        self._rows, self._panels, self._has_fma = rows, panels, target.has_fma
        self._columns = range(0, panels * _LINE, target.vector_bytes)  # In bytes.
        names = iter(f"%%{'xyz'[target.vector_bytes // 32]}mm{number}" for number in range(target.vector_registers))
        self._accumulators = [[next(names) for _ in self._columns] for _ in range(rows)]
        self._a_register, *self._spare, self._mask = names

    def source(self) -> str:
        body = "".join(f'\n    "{line}\\n"' for line in self._lines())
        rows = "".join(f", ROW({number})" for number in range(self._rows)) if self._gathered else ""
        return f"TILE(tile_{self._rows}x{self._panels},{body}{rows})\n"

    def _lines(self) -> Iterator[str]:
        """Clear the accumulators, loop over K unrolled and then singly, add what memory holds if asked, and store."""
        for row in self._accumulators:
            yield "; ".join(f"vxorps {it}, {it}, {it}" if self._has_fma else f"xorps {it}, {it}" for it in row)
        if self._stored is DType.BF16:
            mask, set_all_bits = self._mask, "vpternlogd $255," if self._is_avx512 else "vpcmpeqd"
            yield f"{set_all_bits} {mask}, {mask}, {mask}; vpslld $16, {mask}, {mask}"
        yield f"subq ${UNROLLED_TERMS}, %[count]; jl 2f; .p2align 5; 1:"
        yield from self._steps(UNROLLED_TERMS)
        yield f"subq ${UNROLLED_TERMS}, %[count]; jge 1b; 2:"
        if self._gathered < UNROLLED_TERMS:  # Otherwise no terms are left over.
            yield f"addq ${UNROLLED_TERMS}, %[count]; jz 4f; 3:"
            yield from self._steps(2 if self._stored is DType.BF16 else 1, after_each="decq %[count]; jz 4f")
            yield "jmp 3b"
        yield "4: cmpq $0, %[adds]; je 5f; mov %[sums], %[next]"
        yield from self._each_accumulator(
            f"vaddp{self._type} {{0}}, {{1}}, {{1}}" if self._has_fma else f"addp{self._type} {{0}}, {{1}}"
        )
        yield "5: mov %[sums], %[next]"
        yield from self._each_accumulator("vmovups {1}, {0}" if self._has_fma else "movups {1}, {0}")
        if self._has_fma:
            yield "vzeroupper"

    def _each_accumulator(self, instruction: str) -> Iterator[str]:
        """Apply an instruction to each accumulator. In it, {0} is the place in memory and {1} the register."""
        for row in self._accumulators:
            own = (instruction.format(f"{column}(%[next])", it) for column, it in zip(self._columns, row, strict=True))
            yield "; ".join([*own, "add %[sums_stride], %[next]"])

    def _steps(self, count: int, after_each: str = "") -> Iterator[str]:
        """Yield `count` steps along K. The assembler repeats the text, and counts the steps in a symbol."""
        panels = range(self._panels)
        yield f".set .Lterm, 0; .rept {count}"
        if self._has_fma:
            yield "; ".join(map(self._load_b, self._columns, self._spare))
        ahead = f"{self._term_bytes}*.Lterm+{_LINE * _PREFETCH_LINES}"
        fetches = "; ".join(f"prefetcht0 {_address('right', 'panel_stride', it, ahead)}" for it in panels)
        yield f".if .Lterm*{self._term_bytes} & {_LINE - 1}; .else; {fetches}; .endif"
        fetches = "; ".join(f"prefetcht1 {_address('next', 'panel_stride', it, '0')}" for it in panels)
        yield f".if .Lterm & 1; {fetches}; add %[pace], %[next]; .endif"
        if self._gathered:
            yield f".if .Lterm & {self._gathered - 1}; .else; mov {_ENTRY}*.Lterm(%[terms]), %[term]; .endif"
        for number, row in enumerate(self._accumulators):
            place, a_register = self._a_address(number), self._a_register
            if self._has_fma:
                steps = (
                    f"{self._multiply} {b_operand}, {a_register}, {it}"
                    for b_operand, it in zip(self._spare, row, strict=False)
                )
                yield "; ".join([f"vbroadcasts{self._type} {place}, {a_register}", *steps])
            else:
                temporary = self._spare[0]
                yield f"movs{self._type} {place}, {a_register}; shufp{self._type} $0, {a_register}, {a_register}"
                for column, it in zip(self._columns, row, strict=True):
                    yield f"movups {self._b_address(column)}, {temporary}; {self._multiply} {a_register}, {temporary}"
                    yield f"addp{self._type} {temporary}, {it}"
        yield f"{after_each}; .set .Lterm, .Lterm + 1; .endr"
        yield f"add ${self._term_bytes * count}, %[right]"
        if self._gathered:
            yield f"add ${_ENTRY * count // self._gathered}, %[terms]"
        else:
            yield "; ".join(f"add ${self._size * count}, %[left{at // _REACH}]" for at in range(0, self._rows, _REACH))

    def _a_address(self, row: int) -> str:
        """Spell where the current term of A lies in a row."""
        if self._gathered:
            return _address(f"row{row}", "term", self._size, f"{self._size}*(.Lterm&{self._gathered - 1})")
        return _address(f"left{row // _REACH}", "left_stride", row % _REACH, f"{self._size}*.Lterm")

    def _load_b(self, column: int, register: str) -> str:
        """Spell the load of a vector of B, widened. Two terms of bfloat16 share each word."""
        place = self._b_address(column)
        if self._stored is DType.BF16:
            earlier = f"vmovups {place}, {register}; vpslld $16, {register}, {register}"
            return f".if .Lterm & 1; vandps {place}, {self._mask}, {register}; .else; {earlier}; .endif"
        return f"{'vcvtph2ps' if self._stored is DType.F16 else 'vmovups'} {place}, {register}"

    def _b_address(self, column: int) -> str:
        """Spell where the current term of B lies for the accumulators that start at this byte of a row."""
        panel, within = divmod(column, _LINE)
        if self._stored is DType.BF16:
            return _address("right", "panel_stride", panel, f"{within}+{_LINE}*(.Lterm>>1)")
        return _address(
            "right", "panel_stride", panel, f"{within * self._term_bytes // _LINE}+{self._term_bytes}*.Lterm"
        )


def _address(base: str, stride: str, steps: int, offset: str) -> str:
    """Spell the address base + steps * stride + offset, where base and stride name operands."""
    return f"{offset}(%[{base}],%[{stride}],{steps})" if steps else f"{offset}(%[{base}])"
