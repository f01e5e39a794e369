/* A block of a matrix product, from the micro-kernels in `tiles`.

   The right operand lies in panels of PANEL columns, and may be of a half type. A few panels stay in cache
   while the left operand's rows pass by, and meanwhile the micro-kernels fetch the next few between them. */

/* Terms that are added in a row. With twice as many, a model errs twice as much as it does in onnxruntime. */
enum { MAX_CHAIN = 256 };

#if GATHERED
#define AND_TABLES , const i64 *row_offsets, const i64 *term_offsets
#define POINT_AT_LEFT(row, term) t.rows = row_offsets + row, t.terms = term_offsets + (u64)term / GATHERED
#else
#define AND_TABLES
#define POINT_AT_LEFT(row, term) t.left = (const char *)(left + row * left_stride + term)
#endif

static __attribute__((noinline)) void multiply_floats(real *sums, i64 sums_stride, const real *left, i64 left_stride,
        const stored *right, i64 panel_stride, i64 rows, i64 columns, i64 depth, i64 done AND_TABLES) {
    enum { SIZE = sizeof(real), LINE = PANEL * sizeof(stored) };
    if (rows < 1) return;
    /* Even tiles, since a short one at the end would not keep the adders busy. */
    u32 count = ((u32)rows + TILE_ROWS - 1) / TILE_ROWS, low = (u32)rows / count, taller = (u32)rows % count;
    i64 panels = (columns + PANEL - 1) / PANEL, width = tile_widest[low + (taller > 0) - 1];
    tile t = {.sums_stride = sums_stride * SIZE, .left_stride = left_stride * SIZE, .panel_stride = panel_stride * sizeof(stored),
        .left = (const char *)left, .pace = (2 * LINE + count - 1) / count};
    u32 chains = ((u32)depth + MAX_CHAIN - 1) / MAX_CHAIN;
    u32 chain = chains > 1 ? ((u32)depth + 4 * chains - 1) / (4 * chains) * 4 : MAX_CHAIN;
    for (i64 panel = 0; panel < panels; panel += width) {
        i64 rest = panels - panel;
        if (rest <= width + 1) width = rest <= width ? rest : (rest + 1) / 2;
        t.right = (const char *)(right + panel * panel_stride), t.next = t.right + width * t.panel_stride;
        /* After the last panel comes the first one's next stretch, or else the start of the next block. */
        if (rest == width)
            t.next = (done + depth) * PANEL < panel_stride ? (const char *)right + depth * LINE : t.next - done * LINE;
        t.sums = (char *)(sums + panel * PANEL);
        for (u32 number = 0, row = 0; number < count; number++) {
            i64 height = low + (number < taller);
            const char *b = t.right;
            for (i64 term = 0; term == 0 || term < depth; term += chain) {
                t.depth = depth - term < chain ? depth - term : chain, t.adds = done + term;
                POINT_AT_LEFT(row, term), t.right = b + term * LINE;
                tiles[height - 1][width - 1](&t);
                t.next += t.pace * t.depth >> 1;
            }
            t.sums += height * t.sums_stride, row += height, t.right = b;
        }
    }
}
