/* What scalar.h and generated code need on a GPU. It includes nothing, so that NVRTC needs no toolkit. */

#define INLINE static __device__ __forceinline__
#define INF_VALUE __int_as_float(0x7f800000)
#define NAN_VALUE __int_as_float(0x7fc00000)

template <class T> INLINE T floordiv(T a, T b) {
    b = b < 1 ? 1 : b;
    return a / b - (a % b < 0);
}

/* n times a factor of two words, over 2^62. */
INLINE i32 scaled(u32 n, u32 high, u32 low) { return ((u64)n * high + ((u64)n * low >> 32)) >> 30; }

template <class T> INLINE T checked_index(i64 index, T extent, b8 active, i32 *status) {
    index += index < 0 ? extent : 0;
    if ((u64)index < (u64)extent) return (T)index;
    if (active) *status = 1;
    return 0;
}

/* fmaxf and fminf would drop a NaN. */
INLINE f32 maximum(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
    f32 y;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
#else
    return a > b || a != a ? a : b;
#endif
}

INLINE f32 minimum(f32 a, f32 b) { return -maximum(-a, -b); }

/* 1 / b, or NaN where b is so far from 1 that `divide` could meet the ends of the range. */
INLINE f32 reciprocal(f32 b) { return fabsf(b) >= 0x1p-30f && fabsf(b) <= 0x1p30f ? 1 / b : NAN_VALUE; }

/* a / b, correctly rounded: the product with the reciprocal, corrected by its remainder. An overflow leaves NaN, so one
   test finds all that this cannot divide. */
INLINE f32 divide(f32 a, f32 b, f32 inverse) {
    const f32 rough = a * inverse, y = fmaf(fmaf(-rough, b, a), inverse, rough);
    return __builtin_expect(fabsf(y) >= 0x1p-63f, 1) ? y : a / b;
}

INLINE f32 from_bf16(bf16 x) { return __uint_as_float((u32)x << 16); }

INLINE f32 from_f16(f16 x) {
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}

INLINE f16 to_f16(f32 x) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}

INLINE bf16 to_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
#else
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

/* N elements that one instruction moves, or two where they exceed 128 bits. Narrow elements stay packed in words
   until they are used, since unpacking would have to wait for the load. */
template <int BYTES> struct word { typedef u32 type; };
template <> struct word<2> { typedef u16 type; };

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) pack {
    typedef typename word<N * sizeof(T)>::type unit;
    unit words[N * sizeof(T) / sizeof(unit)];
};

template <int I, class T, int N> INLINE T lane(const pack<T, N> &vector) {
    T value;
    if constexpr (sizeof(T) < 4) value = (T)(vector.words[I * sizeof(T) / 4] >> I * sizeof(T) % 4 * 8);
    else memcpy(&value, vector.words + I * sizeof(T) / 4, sizeof(T));
    return value;
}

template <class T, class... Rest> INLINE pack<T, 1 + sizeof...(Rest)> packed(T first, Rest... rest) {
    const T values[] = {first, rest...};
    pack<T, 1 + sizeof...(Rest)> vector;
    memcpy(vector.words, values, sizeof values);
    return vector;
}

template <class T> INLINE T exchange(T value, int distance) { return (T)__shfl_xor_sync(0xffffffffu, value, distance); }

/* Called by one thread between two barriers. The first fence publishes its block's stores, and the second lets the
   last block see everyone's. The counter wraps to 0 at the last arrival. */
INLINE b8 arrive(u32 *counter, u32 count) {
    __threadfence();
    const u32 before = atomicInc(counter, count - 1);
    __threadfence();
    return before == count - 1;
}
