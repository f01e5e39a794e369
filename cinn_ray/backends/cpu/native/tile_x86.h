/* The function around a micro-kernel's instructions. */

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
