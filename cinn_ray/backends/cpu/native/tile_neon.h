/* Micro-kernels for NEON. Its tiles are few and small, so they can be C. */

typedef real quad __attribute__((vector_size(16), aligned(sizeof(real))));
enum { QUADS = PANEL * sizeof(real) / 16 };
#define UNROLLED(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < count; name++)
#if GATHERED
#define LEFT(row, term) ((const real *)t->left)[t->rows[row] + t->terms[(u64)term / GATHERED] + (u64)term % GATHERED]
#else
#define LEFT(row, term) ((const real *)(t->left + row * t->left_stride))[term]
#endif

INLINE void any_tile(const tile *t, const int rows, const int quads) {
    quad sums[TILE_ROWS][3 * QUADS], right[3 * QUADS];
    UNROLLED(row, rows) UNROLLED(at, quads) sums[row][at] = (quad){0};
    for (i64 term = 0; term < t->depth; term++) {
        UNROLLED(at, quads) right[at] = ((const quad *)(t->right + at / QUADS * t->panel_stride))[term * QUADS + at % QUADS];
        UNROLLED(row, rows) {
            const real left = LEFT(row, term);
            UNROLLED(at, quads) __asm__(MULTIPLY_ADD : "+w"(sums[row][at]) : "w"(right[at]), "w"(left));
        }
    }
    UNROLLED(row, rows) UNROLLED(at, quads) {
        quad *sum = (quad *)(t->sums + row * t->sums_stride) + at;
        *sum = t->adds ? *sum + sums[row][at] : sums[row][at];
    }
}

#define TILE(rows, panels) static void tile_##rows##x##panels(const tile *t) { any_tile(t, rows, panels * QUADS); }
