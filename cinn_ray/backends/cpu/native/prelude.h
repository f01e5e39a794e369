/* What scalar.h and generated code need of the C compiler and library. */

/* Interleaves the unrolled copies of a loop's body, whose chains are longer than a core can look ahead. */
#if !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
/* In gcc 12 these can move a splat above the value that it repeats. Our own passes have already shared and hoisted. */
#pragma GCC optimize("no-tree-pre", "no-code-hoisting")
#endif

#define INLINE static inline __attribute__((always_inline, unused))
#define INF_VALUE __builtin_inf()
#define NAN_VALUE __builtin_nan("")

/* Declared here because parsing math.h would take longer than compiling most kernels. */
#define LIBM1(name) f32 name##f(f32); f64 name(f64);
LIBM1(fabs) LIBM1(floor) LIBM1(ceil) LIBM1(rint) LIBM1(sqrt) LIBM1(exp) LIBM1(expm1) LIBM1(log) LIBM1(log1p)
LIBM1(tanh) LIBM1(erf) LIBM1(sin) LIBM1(cos) LIBM1(tan) LIBM1(sinh) LIBM1(cosh) LIBM1(asin) LIBM1(acos)
LIBM1(atan) LIBM1(asinh) LIBM1(acosh) LIBM1(atanh)
f32 powf(f32, f32), fmodf(f32, f32);
f64 pow(f64, f64), fmod(f64, f64);

INLINE i64 floordiv(i64 a, i64 b) {
    b = b < 1 ? 1 : b;
    return a / b - (a % b < 0);
}

INLINE i64 checked_index(i64 index, i64 extent, b8 active, i32 *status) {
    index += index < 0 ? extent : 0;
    if (__builtin_expect((u64)index < (u64)extent, 1)) return index;
    if (active) __atomic_store_n(status, CINN_INDEX_OUT_OF_BOUNDS, __ATOMIC_RELAXED);
    return 0;
}

INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 3); }

INLINE i64 aligned_size(i64 bytes) { return (bytes + 63) & -64; }
