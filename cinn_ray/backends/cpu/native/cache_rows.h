/* Attention's two products for a few queries, which read the keys and the values where they lie.

   A key or a value is a run of whole vectors. The runs of one head lie far apart, which a processor does not foresee,
   so each is fetched some keys ahead. */

enum { CACHE_TILE = 4, QUERY_ROWS = LANES == 8 ? 3 : 4, KEYS_AHEAD = 16, KEYS_IN_A_CHAIN = 64 };
#define UP_TO(name, count) _Pragma("GCC unroll 4") for (int name = 0; name < (count); name++)
typedef f32 four_f32 __attribute__((vector_size(16), aligned(4)));

INLINE vf32 cached_f32(const f32 *p) { return *(const unaligned_f32 *)p; }
INLINE vf32 cached_f16(const f16 *p) { return from_f16(*(const unaligned_f16 *)p); }
INLINE vf32 cached_bf16(const bf16 *p) { return from_bf16(*(const unaligned_bf16 *)p); }

#define LANE_ZIP(lane, half) ((lane) / 4 * 4 + half + (lane) % 4 / 2 + (lane) % 2 * LANES)
#define LANE_PAIR(lane, half) ((lane) / 4 * 4 + half + (lane) % 2 + (lane) % 4 / 2 * LANES)
#define FOLDED(F, a, b) (__builtin_shufflevector(a, b, EACH_LANE(F, 0)) + __builtin_shufflevector(a, b, EACH_LANE(F, 2)))

/* The sum of the lanes of each of four vectors. */
INLINE four_f32 sum_each(vf32 a, vf32 b, vf32 c, vf32 d) {
    vf32 ab = FOLDED(LANE_ZIP, a, b), cd = FOLDED(LANE_ZIP, c, d), all = FOLDED(LANE_PAIR, ab, cd);
    four_f32 sums = __builtin_shufflevector(all, all, 0, 1, 2, 3);
#if LANES > 4
    sums += __builtin_shufflevector(all, all, 4, 5, 6, 7);
#endif
#if LANES > 8
    sums += __builtin_shufflevector(all, all, 8, 9, 10, 11) + __builtin_shufflevector(all, all, 12, 13, 14, 15);
#endif
    return sums;
}

INLINE void score_rows(f32 *scores, i64 scores_stride, const f32 *queries, i64 queries_stride, const cached_key *keys,
        i64 stride, i64 count, i64 depth, const int rows) {
    for (i64 first = 0; first < count; first += CACHE_TILE) {
        const cached_key *key[CACHE_TILE];
        vf32 sums[QUERY_ROWS][CACHE_TILE];
        UP_TO(at, CACHE_TILE) {
            key[at] = keys + (first + at < count ? first + at : first) * stride;
            for (i64 k = 0; k < depth; k += 64 / sizeof *keys) prefetch(key[at] + KEYS_AHEAD * stride + k);
            UP_TO(row, rows) sums[row][at] = (vf32){0};
        }
        _Pragma("GCC unroll 1") for (i64 k = 0; k < depth; k += LANES) UP_TO(at, CACHE_TILE) {
            vf32 terms = CACHED_KEY(key[at] + k);
            UP_TO(row, rows) sums[row][at] = vfma(cached_f32(queries + row * queries_stride + k), terms, sums[row][at]);
        }
        UP_TO(row, rows)
            *(four_f32 *)(scores + row * scores_stride + first) = sum_each(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
    }
}

INLINE void weigh_rows(f32 *into, i64 into_stride, const f32 *weights, i64 weights_stride, const cached_value *values,
        i64 stride, i64 count, int adds, const int rows, const int vectors) {
    vf32 sums[QUERY_ROWS][CACHE_TILE];
    UP_TO(row, rows) UP_TO(at, vectors) sums[row][at] = (vf32){0};
    _Pragma("GCC unroll 1") for (i64 key = 0; key < count; key++, values += stride) {
        UP_TO(line, (vectors * LANES * sizeof *values + 63) / 64) prefetch((const char *)(values + KEYS_IN_A_CHAIN * stride) + 64 * line);
        UP_TO(at, vectors) {
            vf32 terms = CACHED_VALUE(values + at * LANES);
            UP_TO(row, rows) sums[row][at] = vfma(splat_f32(weights[row * weights_stride + key]), terms, sums[row][at]);
        }
    }
    UP_TO(row, rows) UP_TO(at, vectors) {
        unaligned_f32 *sum = (unaligned_f32 *)(into + row * into_stride + at * LANES);
        *sum = adds ? *sum + sums[row][at] : sums[row][at];
    }
}

/* Each count of rows is a loop of its own, with its sums in registers. Query rows come in groups of QUERY_GROUP. */
#define WITH_ROWS(rest, call) do { \
    if (QUERY_GROUP > 1 && rest >= QUERY_GROUP) { enum { ROWS = QUERY_GROUP }; call; row += ROWS; } \
    else { enum { ROWS = 1 }; call; row += ROWS; } } while (0)
enum { QUERY_GROUP = HEADS_IN_A_GROUP <= QUERY_ROWS ? HEADS_IN_A_GROUP : HEADS_IN_A_GROUP == 4 ? 2 : QUERY_ROWS };

/* scores = queries @ keys', for `columns` keys of `depth` terms. Scores are written in fours. */
static __attribute__((noinline)) void multiply_by_columns(f32 *scores, i64 scores_stride, const f32 *queries,
        i64 queries_stride, const cached_key *keys, i64 stride, i64 rows, i64 columns, i64 depth, i64 unused) {
    for (i64 first = 0; first < columns; first += KEYS_IN_A_CHAIN) {
        i64 count = columns - first < KEYS_IN_A_CHAIN ? columns - first : KEYS_IN_A_CHAIN;
        for (i64 row = 0; row < rows;)
            WITH_ROWS(rows - row, score_rows(scores + row * scores_stride + first, scores_stride, queries + row * queries_stride,
                queries_stride, keys + first * stride, stride, count, KEY_SIZE, ROWS));
    }
}

/* sums = weights @ values, for `depth` keys, or with `done` past 0 that is added to them. */
static __attribute__((noinline)) void multiply_by_rows(f32 *sums, i64 sums_stride, const f32 *weights, i64 weights_stride,
        const cached_value *values, i64 stride, i64 rows, i64 columns, i64 depth, i64 done) {
    enum { WIDTH = CACHE_TILE * LANES, WHOLE = VALUE_SIZE / WIDTH * WIDTH };
    for (i64 first = 0; first == 0 || first < depth; first += KEYS_IN_A_CHAIN) {
        i64 count = depth - first < KEYS_IN_A_CHAIN ? depth - first : KEYS_IN_A_CHAIN;
#define WEIGH(column, vectors) weigh_rows(sums + row * sums_stride + column, sums_stride, weights + row * weights_stride + first, \
    weights_stride, values + first * stride + column, stride, count, done + first > 0, ROWS, vectors)
        _Pragma("GCC unroll 1") for (i64 column = 0; column < WHOLE; column += WIDTH)
            for (i64 row = 0; row < rows;) WITH_ROWS(rows - row, WEIGH(column, CACHE_TILE));
        if (WHOLE < VALUE_SIZE)
            for (i64 row = 0; row < rows;) WITH_ROWS(rows - row, WEIGH(WHOLE, (VALUE_SIZE - WHOLE) / LANES));
    }
}
