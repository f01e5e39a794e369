/* A block makes one square tile of a product. It takes the operands through shared memory, DEPTH terms at a time. */

enum { TILE = SIDE * EACH, DEPTH = 8, TERMS_IN_A_PART = 1024 };

INLINE f32 add_product(f32 a, f32 b, f32 sum) { return fmaf(a, b, sum); }
INLINE f64 add_product(f64 a, f64 b, f64 sum) { return a * b + sum; }

template <class T> INLINE void multiply(T *tiles, const T *a, const T *b, T *c, i64 m, i64 n, i64 k,
        i64 a_row, i64 a_column, i64 b_row, i64 b_column, i64 a_step, i64 b_step, i64 c_step) {
    const i64 block = BLOCK_X, across = (n + TILE - 1) / TILE, down = (m + TILE - 1) / TILE;
    const i64 matrix = block / across / down, top = block / across % down * TILE, left = block % across * TILE;
    const i32 thread = THREAD_X, y = thread / SIDE, x = thread % SIDE;
    T *lefts = tiles, *rights = tiles + DEPTH * TILE, totals[EACH][EACH] = {};
    a += matrix * a_step, b += matrix * b_step, c += matrix * c_step;
    for (i64 part = 0; part < k; part += TERMS_IN_A_PART) {
        T sums[EACH][EACH] = {};
        for (i64 first = part; first < k && first < part + TERMS_IN_A_PART; first += DEPTH) {
            for (i32 at = thread; at < DEPTH * TILE; at += SIDE * SIDE) {
                const i64 row = top + at / DEPTH, a_term = first + at % DEPTH;
                const i64 column = left + at % TILE, b_term = first + at / TILE;
                lefts[at] = row < m && a_term < k ? a[row * a_row + a_term * a_column] : 0;
                rights[at] = column < n && b_term < k ? b[b_term * b_row + column * b_column] : 0;
            }
            BARRIER();
            for (i32 term = 0; term < DEPTH; term++)
                for (i32 i = 0; i < EACH; i++)
                    for (i32 j = 0; j < EACH; j++)
                        sums[i][j] = add_product(lefts[(y + i * SIDE) * DEPTH + term], rights[term * TILE + x + j * SIDE], sums[i][j]);
            BARRIER();
        }
        for (i32 i = 0; i < EACH; i++)
            for (i32 j = 0; j < EACH; j++) totals[i][j] += sums[i][j];
    }
    for (i32 i = 0; i < EACH; i++)
        for (i32 j = 0; j < EACH; j++) {
            const i64 row = top + y + i * SIDE, column = left + x + j * SIDE;
            if (row < m && column < n) c[row * n + column] = totals[i][j];
        }
}
