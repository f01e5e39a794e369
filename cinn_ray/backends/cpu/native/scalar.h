/* Scalar helpers. None can raise a signal, whatever its operands. */

#define INLINE static inline __attribute__((always_inline, unused))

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

INLINE i64 aligned_size(i64 bytes) { return (bytes + 63) & -64; }

#define FLOAT_HELPERS(T, f)                                                  \
    INLINE T mod_##T(T a, T b) {                                             \
        T r = fmod##f(a, b);                                                 \
        if (r == 0) return b < 0 ? (T)-0.0 : 0;                              \
        return (r < 0) != (b < 0) ? r + b : r;                               \
    }
FLOAT_HELPERS(f32, f)
FLOAT_HELPERS(f64, )

#define INTEGER_HELPERS(T, LOW, HIGH)                                        \
    INLINE T div_##T(T a, T b) { return b == 0 ? 0 : LOW < 0 && b == (T)-1 ? -a : a / b; } \
    INLINE T rem_##T(T a, T b) { return b == 0 || (LOW < 0 && b == (T)-1) ? 0 : a % b; }   \
    INLINE T mod_##T(T a, T b) {                                             \
        T r = rem_##T(a, b);                                                 \
        return r != 0 && (r < 0) != (b < 0) ? r + b : r;                     \
    }                                                                        \
    INLINE T pow_##T(T a, T b) {                                             \
        if (b < 0) return a == 1 || a == (T)-1 ? (b & 1 ? a : 1) : 0;        \
        u64 result = 1, base = a;                                            \
        for (; b; b >>= 1, base *= base) result *= b & 1 ? base : 1;         \
        return result;                                                       \
    }                                                                        \
    INLINE T shift_left_##T(T a, T b) { return (u64)b < 8 * sizeof(T) ? (u64)a << b : 0; }      \
    INLINE T shift_right_##T(T a, T b) { return (u64)b < 8 * sizeof(T) ? a >> b : -(T)(a < 0); } \
    INLINE T saturate_##T(f64 x) { return x != x ? 0 : x <= (f64)LOW ? LOW : x >= (f64)HIGH ? HIGH : (T)x; }
INTEGER_HELPERS(i8, -128, 127)
INTEGER_HELPERS(i16, -32768, 32767)
INTEGER_HELPERS(i32, (-__INT_MAX__ - 1), __INT_MAX__)
INTEGER_HELPERS(i64, (-__LONG_MAX__ - 1), __LONG_MAX__)
INTEGER_HELPERS(u8, 0, 255)
INTEGER_HELPERS(u16, 0, 65535)
INTEGER_HELPERS(u32, 0, ~0U)
INTEGER_HELPERS(u64, 0, ~0UL)
