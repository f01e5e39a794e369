"""The C of a contraction's `multiply`: the headers of its method, for its types and its tile."""

from collections.abc import Iterator

from cinn_ray.backends.c_printer import short_name
from cinn_ray.backends.cpu.instructions import Instruction
from cinn_ray.backends.cpu.microkernels import fits_registers, float_tiles, tile_table, tile_widths, widens_in_registers
from cinn_ray.backends.cpu.target import CpuTarget
from cinn_ray.backends.headers import read_native
from cinn_ray.dtypes import DType
from cinn_ray.lowering.contraction.cpu_cache import find_cache
from cinn_ray.lowering.contraction.cpu_gather import find_gather
from cinn_ray.lowering.contraction.cpu_methods import READ_IN_PLACE, Method, method_of
from cinn_ray.lowering.contraction.description import Attention, Contraction
from cinn_ray.lowering.contraction.quantization import Quantization
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule

_MAX_WIDENING_ROWS = 4  # With more rows, it pays to widen B into the cache first.
_MAX_FALLBACK_ROWS = 8  # These are of the FMA micro-kernels that take the values which cannot be split.


def multiply_source(
    contraction: Contraction, schedule: CpuContractionSchedule, instruction: Instruction | None, target: CpuTarget
) -> str:
    """Return the definition of what the kernel's `Mma` statements call."""
    return "\n".join([*_cache_pieces(contraction), *_pieces(contraction, schedule, instruction, target)])


def _cache_pieces(contraction: Contraction) -> Iterator[str]:
    if isinstance(contraction, Attention) and (cache := find_cache(contraction)):
        for name, rows, size in (("key", cache.keys, contraction.k), ("value", cache.values, contraction.n)):
            stored, macro = short_name(rows.buffer.dtype), name.upper()
            yield f"typedef {stored} cached_{name};\n#define CACHED_{macro} cached_{stored}"
            yield f"enum {{ {macro}_SIZE = {size.attr} }};"
        yield f"enum {{ HEADS_IN_A_GROUP = {contraction.group} }};"
        yield read_native("cpu/cache_rows.h")


def _pieces(
    contraction: Contraction, schedule: CpuContractionSchedule, instruction: Instruction | None, target: CpuTarget
) -> Iterator[str]:
    method, accumulator = method_of(contraction, schedule), contraction.operands.accumulator
    rows, panels, packed = schedule.tile_m, schedule.tile_panels, contraction.packed
    stored = packed.dtype if packed and method is Method.WIDENING else accumulator
    gather = find_gather(contraction, schedule)
    if gather and method is Method.FLOATS:
        yield float_tiles(rows, panels, accumulator, stored, target, gather.terms_per_entry)
        yield "#define multiply multiply_floats"
        return
    if method is Method.FLOATS or (method is Method.WIDENING and widens_in_registers(stored, target)):
        yield float_tiles(rows, panels, accumulator, stored, target)
        yield "#define multiply(a, b, c, d, e, f, g, h, i, j, ...) multiply_floats(a, b, c, d, e, f, g, h, i, j)"
        return
    if method is Method.WIDENING:
        yield float_tiles(rows, panels, accumulator, accumulator, target)
        yield f"enum {{ TILE_PANELS = {panels} }};"
        rows = min(rows, _MAX_WIDENING_ROWS)
    if method is Method.SPLIT:
        height = max(it for it in range(1, _MAX_FALLBACK_ROWS + 1) if fits_registers(it, 1, target))
        yield float_tiles(height, panels, accumulator, accumulator, target)
    yield f"#define VECTOR {target.vector_bytes}"
    yield f"enum {{ NARROW_ROWS = {rows}, SIGNED_DOT = {int(bool(instruction and instruction.is_signed))} }};"
    yield f"enum {{ ROUNDS_TO_ODD = {int(target.machine == 'aarch64')} }};"
    if instruction and instruction.dot:
        yield f'#define DOT "{instruction.dot}"'
    yield read_native("cpu/registers.h")
    if quantization := contraction.quantization:
        yield from _quantization_macros(quantization, contraction)
    if method is Method.SPLIT:
        assert instruction
        yield "typedef bf16 narrow;"
        yield _own_headers(instruction, contraction)
        return
    if method is Method.WORDS:
        yield f"typedef {short_name(contraction.operands.dtype)} narrow;\n#define GATHERED {int(bool(gather))}"
        if schedule.instruction in READ_IN_PLACE:
            yield "#define READS_IN_PLACE"
        if not instruction:
            yield "#define PREPARES_ROWS"
            yield read_native("cpu/words.h", "cpu/byte_pairs.h")
            return
        yield read_native("cpu/words.h")
        if instruction.headers:
            yield _own_headers(instruction, contraction)
            return
        yield read_native("cpu/dot_tile.h")
    elif method is Method.WIDENING:
        yield f"typedef {short_name(stored)} narrow;"
        yield f"#define ROW_OF_B row_of_{f'u{quantization.bits}' if quantization else short_name(stored)}"
        yield read_native("cpu/widening.h")
    else:
        yield read_native("cpu/scaled_blocks.h")
    widths = tile_widths(rows, panels, target)
    yield from (f"NARROW_TILE({height}, {width})" for height, most in widths.items() for width in range(1, most + 1))
    yield tile_table("narrow_", "narrow_tile", widths)
    yield read_native("cpu/narrow_tiles.h")


def _own_headers(instruction: Instruction, contraction: Contraction) -> str:
    """Return an instruction's micro-kernels. Only a packed B is worth fetching ahead, since any other is in cache."""
    macros = f'#define INSTRUCTION "{instruction.name}"\n#define IS_PACKED {int(bool(contraction.packed))}\n'
    return macros + read_native(*(f"cpu/{name}" for name in instruction.headers))


def _quantization_macros(quantization: Quantization, contraction: Contraction) -> Iterator[str]:
    """Yield the sizes of the codes, and the types in which their scales and zero points come."""
    yield f"#define BITS {quantization.bits}\n#define BLOCK {quantization.block}\n#define DEPTH {contraction.k.attr}"
    for name, matrix in (("scale", quantization.scales), ("zero_point", quantization.zero_points)):
        short = short_name(matrix.packed.dtype if matrix.packed else DType.F32)
        yield f"typedef {short} {name}_type;\n#define ROW_OF_{name.upper()}S row_of_{short}"
    if quantization.shared_zero_point is not None:
        yield f"#define ZERO_POINT {quantization.shared_zero_point}"
    yield read_native("cpu/scales.h")
