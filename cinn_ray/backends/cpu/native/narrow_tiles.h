/* Covers a block with the micro-kernels in `narrow_tiles`. A few panels stay in cache while the rows pass by. */

static void cover_with_tiles(narrow_tile t, i64 rows, i64 panels) {
    /* Even tiles, since a short one at the end would not keep the multipliers busy. */
    u32 count = ((u32)rows + NARROW_ROWS - 1) / NARROW_ROWS, low = (u32)rows / count, taller = (u32)rows % count;
    i64 width = narrow_widest[low + (taller > 0) - 1];
    char *sums = t.sums;
    const char *left = t.left;
    const i64 *row_offsets = t.rows;
    t.pace = (LINE + count - 1) / count;
    for (t.panel = 0; t.panel < panels; t.panel += width) {
        i64 rest = panels - t.panel;
        if (rest <= width + 1) width = rest <= width ? rest : (rest + 1) / 2;
        t.sums = sums + t.panel * LINE, t.left = left, t.rows = row_offsets;
        t.next = t.right + (t.panel + width) * t.panel_stride;
        for (u32 number = 0; number < count; number++) {
            i64 height = low + (number < taller);
            narrow_tiles[height - 1][width - 1](&t);
            t.sums += height * t.sums_stride, t.left += height * t.left_stride, t.next += t.pace * (t.depth / LINE_TERMS);
            if (row_offsets) t.rows += height;
        }
    }
}
