/* The micro-kernel for an instruction that adds the dot product of two words to each lane. */

enum { LINE_TERMS = 1 }; /* Its depth is counted in words. */

INLINE void any_narrow_tile(const narrow_tile *t, const int rows, const int vectors) {
    wi32 sums[NARROW_ROWS][3 * PARTS];
    const char *next = t->next, *starts[NARROW_ROWS];
    EACH(row, rows) starts[row] = t->left + (GATHERED ? t->rows[row] * (i64)sizeof(narrow) : row * t->left_stride);
    EACH(row, rows) EACH(at, vectors) sums[row][at] = (wi32){0};
    ROLLED for (i64 line = 0; line < t->depth; line++, next += t->pace) {
        EACH(panel, vectors / PARTS) {
            __builtin_prefetch(PANEL_OF(t, right, panel_stride, panel * PARTS) + (line + 8) * LINE, 0, 3);
            __builtin_prefetch(next + panel * t->panel_stride, 0, 2);
        }
        i64 term = GATHERED ? t->terms[line] : WORD_TERMS * line;
        EACH_SUM(row, rows, at, vectors) {
            wi32 a = repeat_word((const narrow *)starts[row] + term);
            wi32 b = (wi32)line_part(PANEL_OF(t, right, panel_stride, at), line, at % PARTS);
            sums[row][at] = WORD_TERMS == 4 ? dot_bytes(sums[row][at], a, b) : (wi32)dot_halves((wf32)sums[row][at], a, b);
        }
    }
    EACH(row, rows) EACH(at, vectors) {
        wi32 sum = sums[row][at];
        if (SIGNED_DOT && t->offsets) sum += ((const wi32 *)(t->offsets + t->panel * COLUMNS))[at] << 7;
        if (t->done) sum = WORD_TERMS == 4 ? sum + SUM_OF(wi32, t, row, at) : (wi32)((wf32)sum + SUM_OF(wf32, t, row, at));
        SUM_OF(wi32, t, row, at) = sum;
    }
}

static void multiply_words(char *sums, i64 sums_stride, const char *left, const char *right, i64 panel_stride,
        i64 rows, i64 panels, i64 words, i64 adds) {
    narrow_tile t = {.sums = sums, .left = left, .right = right, .sums_stride = sums_stride,
        .left_stride = LEFT_STRIDE, .panel_stride = panel_stride, .depth = words, .done = adds};
    if (!SIGNED_DOT) return cover_with_tiles(t, rows, panels);
    /* A's bytes were lowered by 128 to make them signed, so each sum lacks 128 times its column's. */
    enum { PANELS = 3 };
    static const u8 ones[4 * CHUNK_WORDS] = {[0 ... 4 * CHUNK_WORDS - 1] = 1};
    i32 column_sums[PANELS * COLUMNS];
    for (t.offsets = column_sums; panels > 0; panels -= PANELS, t.sums += PANELS * LINE, t.right += PANELS * panel_stride) {
        narrow_tile own = {.sums = (char *)column_sums, .left = (const char *)ones, .right = t.right,
            .panel_stride = panel_stride, .depth = words};
        cover_with_tiles(own, 1, lesser(panels, PANELS));
        cover_with_tiles(t, rows, lesser(panels, PANELS));
    }
}
