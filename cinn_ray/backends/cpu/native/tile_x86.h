/* The function around a micro-kernel's instructions. */

#if GATHERED
#define ROW(number) [row##number] "r"((const real *)t->left + t->rows[number])
#define TILE(name, instructions, ...)                                                                                \
    static void name(const tile *t) {                                                                                \
        const char *right = t->right, *next = t->next;                                                               \
        const i64 *terms = t->terms;                                                                                 \
        i64 count = t->depth, term;                                                                                  \
        __asm__ volatile(instructions                                                                                \
            : [terms] "+&r"(terms), [term] "=&r"(term), [right] "+&r"(right), [next] "+&r"(next),                    \
              [count] "+&rm"(count)                                                                                  \
            : __VA_ARGS__, [panel_stride] "r"(t->panel_stride), [pace] "rm"(t->pace), [sums] "m"(t->sums),           \
              [sums_stride] "m"(t->sums_stride), [adds] "m"(t->adds)                                                 \
            : TILE_CLOBBERS);                                                                                        \
    }
#else
#define TILE(name, instructions)                                                                                     \
    static void name(const tile *t) {                                                                                \
        const char *left0 = t->left, *left1 = left0 + 3 * t->left_stride, *left2 = left1 + 3 * t->left_stride;       \
        const char *right = t->right, *next = t->next;                                                               \
        i64 count = t->depth;                                                                                        \
        __asm__ volatile(instructions                                                                                \
            : [left0] "+&r"(left0), [left1] "+&r"(left1), [left2] "+&r"(left2), [right] "+&r"(right),                \
              [next] "+&r"(next), [count] "+&r"(count)                                                               \
            : [left_stride] "r"(t->left_stride), [panel_stride] "r"(t->panel_stride), [pace] "r"(t->pace),           \
              [sums] "m"(t->sums), [sums_stride] "m"(t->sums_stride), [adds] "m"(t->adds)                            \
            : TILE_CLOBBERS);                                                                                        \
    }
#endif
