/* What a micro-kernel is given. Strides are in bytes. */

typedef struct {
    char *sums; /* Aligned to a panel. */
    const char *left, *right;
    const char *next; /* Panels to fetch meanwhile, moving on by `pace` after every other term. */
    i64 sums_stride, left_stride, panel_stride, depth, adds, pace;
    const i64 *rows, *terms; /* These offsets from `left` add up to that of an element of a gathered A. */
} tile;
