/* Whole registers of VECTOR bytes, and the instructions that micro-kernels for narrow types are made of.

   Each instruction has a twin in plain C. With TWIN defined only those are used, so any machine can run the kernel. */

#define REGISTER(T) typedef T w##T __attribute__((vector_size(VECTOR), aligned(1)));
REGISTER(i8) REGISTER(u8) REGISTER(i16) REGISTER(u16) REGISTER(i32) REGISTER(u32) REGISTER(f32)

/* A line of a packed matrix has a word for each of a panel's columns. */
enum { LINE = 64, COLUMNS = 16, PARTS = LINE / VECTOR };
#define EACH(name, count) _Pragma("GCC unroll 32") for (int name = 0; name < (count); name++)
#define ROLLED _Pragma("GCC unroll 1")
INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }

/* They are volatile so that they keep their order, in which they need the fewest registers. */
#if defined(TWIN)
#elif defined(__aarch64__)
#define ACCUMULATE(text, sum, a, b) ({ __asm__ volatile(text : "+w"(sum) : "w"(a), "w"(b)); sum; })
#define MULTIPLY_ADD_FLOATS "fmla %0.4s, %1.4s, %2.4s"
#elif VECTOR > 16
#define ACCUMULATE(text, sum, a, b) ({ __asm__ volatile(text : "+v"(sum) : "v"(a), "vm"(b)); sum; })
#define X86(name, T, a, b) ({ T result; __asm__ volatile("v" name " %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b)); result; })
#define MULTIPLY_ADD_FLOATS "vfmadd231ps %2, %1, %0"
#else
#define X86(name, T, a, b) ({ T result = (T)a; __asm__ volatile(name " %1, %0" : "+x"(result) : "x"(b)); result; })
#endif

INLINE wi32 repeat_word(const void *word) { return *(const i32 *)word + (wi32){0}; }

INLINE wf32 multiply_add(wf32 sum, wf32 a, wf32 b) {
#if defined(MULTIPLY_ADD_FLOATS)
    return ACCUMULATE(MULTIPLY_ADD_FLOATS, sum, a, b);
#else
    return sum + a * b;
#endif
}

/* Multiplies unsigned bytes by signed ones, and adds neighbours. The caller makes sure that each sum fits 16 bits. */
INLINE wi16 multiply_pairs(wi32 unsigned_bytes, wi32 signed_bytes) {
#if defined(X86)
    return X86("pmaddubsw", wi16, unsigned_bytes, signed_bytes);
#else
    wu16 a = (wu16)unsigned_bytes;
    wi16 b = (wi16)signed_bytes;
    return (wi16)(a & 255) * (b << 8 >> 8) + (wi16)(a >> 8) * (b >> 8);
#endif
}

INLINE wi16 add_halves(wi16 a, wi16 b) {
#if defined(X86)
    return X86("paddw", wi16, a, b);
#else
    return a + b;
#endif
}

/* It takes one spare register, and leaves the sum in its own. */
INLINE wi16 add_products(wi16 sum, wi32 unsigned_bytes, wi32 signed_bytes) {
#if defined(X86) && VECTOR > 16
    wi16 pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
#else
    return sum + multiply_pairs(unsigned_bytes, signed_bytes);
#endif
}

/* Adds the two halves of each word. */
INLINE wi32 add_pairs(wi16 halves) {
#if defined(X86)
    wi16 ones = 1 + (wi16){0};
    return X86("pmaddwd", wi32, halves, ones);
#else
    return ((wi32)halves << 16 >> 16) + ((wi32)halves >> 16);
#endif
}

#if defined(TWIN)
#define DOT_FUNCTION static __attribute__((noinline)) /* A copy for each accumulator would take seconds to compile. */
#else
#define DOT_FUNCTION INLINE
#endif

/* Adds the four products of each word's bytes to its sum. Those of b are signed, and with SIGNED_DOT those of a too. */
DOT_FUNCTION wi32 dot_bytes(wi32 sum, wi32 a, wi32 b) {
#if defined(DOT) && !defined(TWIN)
    return ACCUMULATE(DOT, sum, a, b);
#else
    wi16 a_even = SIGNED_DOT ? (wi16)a << 8 >> 8 : (wi16)a & 255, a_odd = SIGNED_DOT ? (wi16)a >> 8 : (wi16)((wu16)a >> 8);
    return sum + add_pairs(a_even * ((wi16)b << 8 >> 8)) + add_pairs(a_odd * ((wi16)b >> 8));
#endif
}

/* The twins compare nothing, since gcc compares lane by lane in a register that is wider than the machine's. */
INLINE wf32 flushed(wf32 x) { return (wf32)((wi32)x & (-((wi32)x & 0x7f800000) >> 31 | (i32)0x80000000)); }
INLINE wf32 earlier_product(wi32 a, wi32 b) { return flushed((wf32)(a << 16)) * flushed((wf32)(b << 16)); }
INLINE wf32 later_product(wi32 a, wi32 b) { return flushed((wf32)(a & -65536)) * flushed((wf32)(b & -65536)); }

/* Of the two floats around an inexact sum, returns the one whose last bit is set. */
INLINE wf32 add_to_odd(wf32 a, wf32 b) {
    wf32 sum = a + b, own = sum - a;
    wi32 error = (wi32)((a - (sum - own)) + (b - own)), size = error & 0x7fffffff;
    wi32 is_inexact = (-size & size - 0x7f800000) >> 31;
    return flushed((wf32)((wi32)sum + (is_inexact & (error ^ (wi32)sum) >> 31) | is_inexact & 1));
}

/* Adds the two products of each word's bfloat16 values to its sum: the later first, or with ROUNDS_TO_ODD their own
   sum. Denormals are flushed. */
DOT_FUNCTION wf32 dot_halves(wf32 sum, wi32 a, wi32 b) {
#if defined(DOT) && !defined(TWIN)
    return ACCUMULATE(DOT, sum, a, b);
#else
    if (ROUNDS_TO_ODD) return add_to_odd(flushed(sum), add_to_odd(flushed(earlier_product(a, b)), flushed(later_product(a, b))));
    return flushed(flushed(flushed(sum) + later_product(a, b)) + earlier_product(a, b));
#endif
}

/* Part of row k of a panel, as floats. Each type lies as `packing_of` says. */
INLINE wu32 line_part(const void *panel, u64 line, int part) { return ((const wu32 *)panel)[line * PARTS + part]; }
INLINE wi32 row_of_bytes(const void *panel, u64 k, int part) { return (wi32)(line_part(panel, k / 4, part) >> (int)(k % 4 * 8) & 255); }
INLINE wf32 row_of_f32(const void *panel, u64 k, int part) { return (wf32)line_part(panel, k, part); }
INLINE wf32 row_of_bf16(const void *panel, u64 k, int part) { return (wf32)(line_part(panel, k / 2, part) >> (int)(k % 2 * 16) << 16); }
INLINE wf32 row_of_u8(const void *panel, u64 k, int part) { return convert(row_of_bytes(panel, k, part), wf32); }
INLINE wf32 row_of_u4(const void *panel, u64 k, int part) {
    return convert((wi32)(line_part(panel, k / 8, part) >> (int)(k % 8 * 4) & 15), wf32);
}
INLINE wf32 row_of_f16(const void *panel, u64 k, int part) {
    union { wf32 whole; vf32 pieces[VECTOR / sizeof(vf32)]; } row;
    const unaligned_f16 *halves = (const unaligned_f16 *)((const f16 *)panel + k * COLUMNS + part * (VECTOR / 4));
    EACH(piece, VECTOR / sizeof(vf32)) row.pieces[piece] = from_f16(halves[piece]);
    return row.whole;
}

/* What a micro-kernel for narrow types is given. Strides are in bytes, and B's operands start at panel 0. */
typedef struct {
    char *sums;
    const char *left, *right, *scales, *zero_points;
    const char *next; /* Panels to fetch meanwhile, moving on by `pace` for each line. */
    const i32 *offsets;
    const i64 *rows, *terms; /* These offsets from `left` add up to that of a word of a gathered A. */
    i64 sums_stride, left_stride, panel_stride, scales_stride, zero_points_stride;
    i64 panel, depth, done, pace;
} narrow_tile;

/* Visits a tile's accumulators along its shorter side first, so that the fewest operands wait in registers. */
#define EACH_SUM(row, rows, at, vectors) EACH(turn, (rows) * (vectors)) for (int once = 1, \
    row = rows < vectors ? turn % (rows) : turn / (vectors), at = rows < vectors ? turn / (rows) : turn % (vectors); once; once = 0)
#define PANEL_OF(t, operand, stride, at) (t->operand + (t->panel + (at) / PARTS) * t->stride)
#define SUM_OF(T, t, row, at) ((T *)(t->sums + (row) * t->sums_stride))[at]

#if defined(__clang__)
#define IN_ORDER static __attribute__((noinline))
#else
#define IN_ORDER static __attribute__((noinline, optimize("no-schedule-insns")))
#endif
#define NARROW_TILE(rows, panels) IN_ORDER void narrow_##rows##x##panels(const narrow_tile *given) { \
    const narrow_tile t = *given;                                                                   \
    any_narrow_tile(&t, rows, panels * PARTS);                                                      \
}
