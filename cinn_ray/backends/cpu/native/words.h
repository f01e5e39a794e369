/* Operands as dot instructions take them: in words of four bytes, each with a few terms of one row or column. */

enum { WORD_TERMS = 4 / sizeof(narrow), CHUNK_WORDS = 256, MAX_NARROWED_PANELS = 4 };
/* A's rows are an odd number of cache lines apart, so that they spread over all sets of a cache. */
enum { LEFT_STRIDE = 4 * CHUNK_WORDS + LINE };

/* Multiplies `words` words of each row by as many lines of each panel, and with `adds` adds that to the sums.

   A's rows lie LEFT_STRIDE apart, with zeros up to a whole cache line, and memory for a multiple of 32 rows. B may end
   with its last line. Strides are in bytes. */
static void multiply_words(char *sums, i64 sums_stride, const char *left, const char *right, i64 panel_stride,
    i64 rows, i64 panels, i64 words, i64 adds);

/* A method may change A's copy before it is multiplied, and keep two rows of its own just ahead of it. */
static void prepare_rows(char *left, i64 rows, i64 words);
#if !defined(PREPARES_ROWS)
static void prepare_rows(char *left, i64 rows, i64 words) {}
#endif

/* With READS_IN_PLACE, whole words of A go to these micro-kernels from where they lie. */
static void cover_with_tiles(narrow_tile t, i64 rows, i64 panels);

/* A wide element has the accumulator's type, and a value that the narrow type holds exactly. */
enum { NARROW_BITS = 8 * sizeof(narrow), WIDE_SHIFT = WORD_TERMS == 2 ? 16 : 0 };

static void copy_row(char *into, const char *row, b8 is_wide, i64 terms) {
    typedef narrow narrow_lanes __attribute__((vector_size(VECTOR / WORD_TERMS), aligned(1)));
    narrow *own = (narrow *)into;
    i64 k = 0, end = (terms * sizeof(narrow) + LINE - 1) / LINE * LINE;
    if (end) EACH(part, PARTS) ((wi32 *)(into + end - LINE))[part] = (wi32){0};
    if (is_wide) {
        for (; k + VECTOR / 4 <= terms; k += VECTOR / 4)
            *(narrow_lanes *)(own + k) = convert(*(const wu32 *)(row + 4 * k) >> WIDE_SHIFT, narrow_lanes);
        for (; k < terms; k++) own[k] = ((const u32 *)row)[k] >> WIDE_SHIFT;
    } else {
        for (; k + VECTOR / sizeof(narrow) <= terms; k += VECTOR / sizeof(narrow)) {
            wi32 some = *(const wi32 *)((const narrow *)row + k);
            __asm__("" ::: "memory"); /* Or the loop becomes a call of memcpy, which is slower for so little. */
            *(wi32 *)(own + k) = some;
        }
        for (; k < terms; k++) own[k] = ((const narrow *)row)[k];
    }
    if (SIGNED_DOT) for (k = 0; k < end; k += VECTOR) *(wu8 *)(into + k) ^= 128;
}

static void narrow_panel(char *into, const char *panel, i64 terms) {
    for (i64 k = 0; k < terms; k += WORD_TERMS) EACH(part, PARTS) {
        wu32 word = {0};
        EACH(place, WORD_TERMS) if (k + place < terms)
            word |= (line_part(panel, k + place, part) >> WIDE_SHIFT & (1 << NARROW_BITS) - 1) << NARROW_BITS * place;
        ((wu32 *)into)[k / WORD_TERMS * PARTS + part] = word;
    }
}

#if GATHERED
#define AND_TABLES , const i64 *row_offsets, const i64 *term_offsets
#define LEFT_FROM(term) .left = left, .rows = row_offsets, .terms = term_offsets + term / WORD_TERMS
#define LAST_ARGUMENTS(row_offsets, term_offsets, workspace, _) (char *)(workspace), row_offsets, term_offsets
#else
#define AND_TABLES
#define LEFT_FROM(term) .left = left + term * sizeof(narrow)
#define LAST_ARGUMENTS(workspace, _) (char *)(workspace)
#endif

static __attribute__((noinline)) void multiply_in_words(char *sums, i64 sums_stride, const char *left, i64 left_stride,
        i64 left_size, const char *right, i64 panel_stride, i64 right_size, i64 rows, i64 columns, i64 depth, i64 done,
        char *workspace AND_TABLES) {
    enum { CHUNK = CHUNK_WORDS * WORD_TERMS, EDGE = LINE / sizeof(narrow), PANEL_BYTES = CHUNK_WORDS * LINE };
    if (rows < 1) return;
    i64 panels = (columns + COLUMNS - 1) / COLUMNS, chunks = depth > CHUNK ? (depth + CHUNK - 1) / CHUNK : 1;
    i64 chunk = chunks > 1 ? (depth + EDGE * chunks - 1) / (EDGE * chunks) * EDGE : CHUNK;
    char *copy = workspace + MAX_NARROWED_PANELS * PANEL_BYTES + 2 * LEFT_STRIDE;
    for (i64 first = 0; first == 0 || first < depth; first += chunk) {
        i64 terms = lesser(chunk, depth - first), words = (terms + WORD_TERMS - 1) / WORD_TERMS;
        const char *own = right + first * COLUMNS * right_size;
#if defined(READS_IN_PLACE)
        if (left_size < 4 && right_size < 4 && terms % WORD_TERMS == 0) {
            narrow_tile t = {LEFT_FROM(first), .sums = sums, .right = own, .sums_stride = sums_stride,
                .left_stride = left_stride, .panel_stride = panel_stride, .depth = words, .done = done + first};
            cover_with_tiles(t, rows, panels);
            continue;
        }
#endif
        for (i64 row = 0; row < rows; row++)
            copy_row(copy + row * LEFT_STRIDE, left + row * left_stride + first * left_size, left_size == 4, terms);
        prepare_rows(copy, rows, words);
        if (right_size < 4) multiply_words(sums, sums_stride, copy, own, panel_stride, rows, panels, words, done + first);
        else for (i64 panel = 0; panel < panels; panel += MAX_NARROWED_PANELS) {
            i64 count = lesser(MAX_NARROWED_PANELS, panels - panel);
            for (i64 at = 0; at < count; at++) narrow_panel(workspace + at * PANEL_BYTES, own + (panel + at) * panel_stride, terms);
            multiply_words(sums + panel * LINE, sums_stride, copy, workspace, PANEL_BYTES, rows, count, words, done + first);
        }
    }
}

#define multiply(sums, sums_stride, left, left_stride, right, panel_stride, rows, columns, depth, done, ...)     \
    multiply_in_words((char *)(sums), 4 * (sums_stride), (const char *)(left), sizeof *(left) * (left_stride),   \
        sizeof *(left), (const char *)(right), sizeof *(right) * (panel_stride), sizeof *(right), rows, columns, \
        depth, done, LAST_ARGUMENTS(__VA_ARGS__))
