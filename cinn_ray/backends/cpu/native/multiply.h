/* A block of a matrix product, from the micro-kernels in `tiles`.

   The right operand lies in panels of PANEL columns, each with its rows one after the other. One panel stays in the
   first cache while the left operand's rows pass by, and meanwhile the micro-kernels fetch the next between them. */

static __attribute__((noinline)) void multiply(f32 *sums, i64 sums_stride, const f32 *left, i64 left_stride,
        const f32 *right, i64 panel_stride, i64 rows, i64 columns, i64 depth, i64 done) {
    if (rows < 1) return;
    /* Even tiles, since a short one at the end would not keep the adders busy. */
    i64 count = (rows + TILE_ROWS - 1) / TILE_ROWS, low = rows / count, taller = rows % count;
    i64 panels = (columns + PANEL - 1) / PANEL, pace = (PANEL * sizeof(f32) + count - 1) / count;
    i64 level = widest[low + (taller > 0)];
    for (i64 panel = 0; panel < panels; panel += 1 << level) {
        while (panel + (1 << level) > panels) level--;
        const f32 *own = right + panel * panel_stride, *next = own + (panel_stride << level);
        /* After the last panel comes the first one's next stretch, or else the start of the next block. */
        if (panel + (1 << level) == panels)
            next = (done + depth) * PANEL < panel_stride ? right + depth * PANEL : next - done * PANEL;
        for (i64 tile = 0, row = 0; tile < count; tile++) {
            i64 height = low + (tile < taller);
            tiles[height][level](sums + row * sums_stride + panel * PANEL, sums_stride, left + row * left_stride,
                left_stride, own, panel_stride, depth, done, (const char *)next + tile * pace * depth, pace);
            row += height;
        }
    }
}
