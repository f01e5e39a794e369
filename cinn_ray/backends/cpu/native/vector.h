/* Vectors of LANES elements of every type. A vector of bools is a mask of 32-bit lanes, each 0 or all ones.
   Builtins and instructions are named directly because parsing immintrin.h or arm_neon.h takes longer than compiling a kernel. */

#if LANES == 4
#define EACH_LANE(F, ...) F(0, __VA_ARGS__), F(1, __VA_ARGS__), F(2, __VA_ARGS__), F(3, __VA_ARGS__)
#else
#define EIGHT_LANES(F, n, ...) F(n, __VA_ARGS__), F(n + 1, __VA_ARGS__), F(n + 2, __VA_ARGS__), F(n + 3, __VA_ARGS__), \
    F(n + 4, __VA_ARGS__), F(n + 5, __VA_ARGS__), F(n + 6, __VA_ARGS__), F(n + 7, __VA_ARGS__)
#if LANES == 8
#define EACH_LANE(F, ...) EIGHT_LANES(F, 0, __VA_ARGS__)
#else
#define EACH_LANE(F, ...) EIGHT_LANES(F, 0, __VA_ARGS__), EIGHT_LANES(F, 8, __VA_ARGS__)
#endif
#endif
#define LANE_SAME(lane, x) x
#define LANE_NUMBER(lane, _) lane
#define LANE_STRIDED(lane, p, stride) p[(lane) * stride]
#define LANE_STORE(lane, p, stride, v) p[(lane) * stride] = v[lane]

#if LANES == 16 && defined(__AVX512DQ__)
#define ZMM
#elif LANES == 8 && defined(__AVX2__)
#define YMM
#elif LANES == 4 && defined(__SSE4_1__)
#define XMM
#elif LANES == 4 && defined(__aarch64__)
#define NEON(result, instruction, x) ({ result y; __asm__(instruction : "=w"(y) : "w"(x)); y; })
#endif

#define VECTOR_TYPE(T)                                                                    \
    typedef T v##T __attribute__((vector_size(LANES * sizeof(T))));                       \
    typedef T unaligned_##T __attribute__((vector_size(LANES * sizeof(T)), aligned(1)));  \
    INLINE v##T splat_##T(T x) { return (v##T){EACH_LANE(LANE_SAME, x)}; }
VECTOR_TYPE(i8) VECTOR_TYPE(i16) VECTOR_TYPE(i32) VECTOR_TYPE(i64) VECTOR_TYPE(f32) VECTOR_TYPE(f64)
VECTOR_TYPE(u8) VECTOR_TYPE(u16) VECTOR_TYPE(u32) VECTOR_TYPE(u64) VECTOR_TYPE(f16) VECTOR_TYPE(bf16)
typedef vi32 vb8;

#define convert __builtin_convertvector
#define for_lanes _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++)
/* For calls and divisions: a copy for each lane is hardly faster, and takes many times as long to compile. */
#define for_slow_lanes _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)

INLINE vb8 splat_b8(b8 x) { return splat_i32(-(i32)x); }
INLINE vi64 ramp(i64 base, i64 stride) { return base + (vi64){EACH_LANE(LANE_NUMBER, 0)} * stride; }
INLINE vb8 lanes_below(i64 count) {
    return (vi32){EACH_LANE(LANE_NUMBER, 0)} < (i32)(count < 0 ? 0 : count > LANES ? LANES : count);
}

INLINE b8 any_sign(vf32 x) {
#if defined(ZMM)
    return __builtin_ia32_cvtd2mask512((vi32)x) != 0;
#elif defined(YMM)
    return __builtin_ia32_movmskps256(x) != 0;
#elif defined(XMM)
    return __builtin_ia32_movmskps(x) != 0;
#elif defined(NEON)
    return NEON(vi32, "sminv %s0, %1.4s", x)[0] < 0;
#else
    i32 found = 0;
    for_lanes found |= ((vi32)x)[lane];
    return found < 0;
#endif
}
INLINE b8 any_lane(vb8 mask) { return any_sign((vf32)mask); }

/* Masked-off lanes read as 0 and touch no memory. */
INLINE vf32 load_masked_32(const f32 *p, vb8 mask) {
#if defined(ZMM)
    return __builtin_ia32_loadups512_mask(p, (vf32){0}, __builtin_ia32_cvtd2mask512(mask));
#elif defined(YMM)
    return __builtin_ia32_maskloadps256((const vf32 *)p, mask);
#else
    vf32 result = {0};
    for_lanes if (mask[lane]) result[lane] = p[lane];
    return result;
#endif
}

INLINE void store_part_32(f32 *p, vf32 v, i64 count) {
#if defined(ZMM)
    __builtin_ia32_storeups512_mask(p, v, (1 << count) - 1);
#elif defined(YMM)
    /* In pieces, since a masked store is microcoded on AMD. */
    typedef f32 four __attribute__((vector_size(16), aligned(1)));
    four rest = __builtin_shufflevector(v, v, 0, 1, 2, 3);
    if (count & 4) *(four *)p = rest, p += 4, rest = __builtin_shufflevector(v, v, 4, 5, 6, 7);
    if (count & 2) p[0] = rest[0], p[1] = rest[1], p += 2, rest = __builtin_shufflevector(rest, rest, 2, 3, 2, 3);
    if (count & 1) p[0] = rest[0];
#else
    for_lanes if (lane < count) p[lane] = v[lane];
#endif
}

INLINE void stream_32(f32 *p, vf32 v) {
#if defined(__clang__)
    __builtin_nontemporal_store(v, (vf32 *)p);
#elif defined(ZMM)
    __builtin_ia32_movntps512(p, v);
#elif defined(YMM)
    __builtin_ia32_movntps256(p, v);
#else
    *(vf32 *)p = v;
#endif
}

INLINE void stream_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

INLINE vf32 blend_32(vb8 mask, vf32 a, vf32 b) {
#if defined(YMM)
    return __builtin_ia32_blendvps256(b, a, (vf32)mask);
#else
    return (vf32)((mask & (vi32)a) | (~mask & (vi32)b));
#endif
}

/* A kernel asks for these for each type that it uses. BITS is the signed integer of the same size. */
#define APART static __attribute__((noinline, unused)) /* Slow anyway, and inlining it doubles the time to compile. */
#define IS_32(T) (sizeof(T) == 4)
#define AS(T, v) ({ union { __typeof__(v) from; T to; } both; both.from = v; both.to; })
#define PAGE 4096
#if defined(__SANITIZE_ADDRESS__) /* It would report every read past an array, harmless or not. */
#define IS_IN_ONE_PAGE(p, bytes) 0
#else
#define IS_IN_ONE_PAGE(p, bytes) ((u64)p % PAGE <= PAGE - bytes)
#endif
#define MASK_i8(mask) (vi8)narrow_8(mask)
#define MASK_i16(mask) (vi16)narrow_16(mask)
#define MASK_i32(mask) (mask)
#define MASK_i64(mask) convert(mask, vi64)
#define VECTOR_HELPERS(T, BITS)                                                           \
    INLINE v##T select_##T(vb8 mask, v##T a, v##T b) {                                    \
        vf32 blended = blend_32(mask, AS(vf32, a), AS(vf32, b));                          \
        if (IS_32(T)) return AS(v##T, blended);                                           \
        v##BITS wide = convert(mask, v##BITS);                                            \
        return (v##T)((wide & (v##BITS)a) | (~wide & (v##BITS)b));                        \
    }                                                                                     \
    INLINE v##T load_##T(const T *p, i64 stride) {                                        \
        if (stride == 1) return *(const unaligned_##T *)p;                                \
        if (stride == 0) return splat_##T(*p);                                            \
        return (v##T){EACH_LANE(LANE_STRIDED, p, stride)};                                \
    }                                                                                     \
    APART v##T load_lanes_##T(const T *p, i64 stride, vb8 mask) {                         \
        if (!any_lane(~mask)) return load_##T(p, stride);                                 \
        T lanes[LANES] = {0};                                                             \
        for_lanes if (mask[lane]) lanes[lane] = p[lane * stride];                         \
        return *(unaligned_##T *)lanes;                                                   \
    }                                                                                     \
    INLINE v##T load_masked_##T(const T *p, i64 stride, vb8 mask) {                       \
        if (IS_32(T) && stride == 1) return AS(v##T, load_masked_32((const f32 *)p, mask)); \
        /* If one lane may be read, so may the rest of its page. */                       \
        if (stride == 1 && any_lane(mask) && IS_IN_ONE_PAGE(p, sizeof(v##T)))             \
            return (v##T)((v##BITS)load_##T(p, 1) & MASK_##BITS(mask));                   \
        return load_lanes_##T(p, stride, mask);                                           \
    }                                                                                     \
    INLINE void store_part_##T(T *p, v##T v, i64 count) {                                 \
        const T *from = (const T *)&v;                                                    \
        _Pragma("GCC unroll 4") for (int piece = LANES / 2; piece; piece /= 2)            \
            if (count & piece) __builtin_memcpy(p, from, piece * sizeof(T)), p += piece, from += piece; \
    }                                                                                     \
    APART void store_lanes_##T(T *p, i64 stride, v##T v, i64 count) {                     \
        for (int lane = 0; lane < count && lane < LANES; lane++) p[lane * stride] = v[lane]; \
    }                                                                                     \
    INLINE void store_##T(T *p, i64 stride, v##T v, i64 count) {                          \
        if (count >= LANES && stride == 1) *(unaligned_##T *)p = v;                       \
        else if (IS_32(T) && stride == 1) store_part_32((f32 *)p, AS(vf32, v), count);    \
        else if (stride == 1) store_part_##T(p, v, count);                                \
        else if (__builtin_constant_p(count) && count >= LANES) EACH_LANE(LANE_STORE, p, stride, v); \
        else store_lanes_##T(p, stride, v, count);                                        \
    }                                                                                     \
    INLINE void stream_##T(T *p, v##T v) {                                                \
        if (IS_32(T) && (u64)p % sizeof(v) == 0) stream_32((f32 *)p, AS(vf32, v));        \
        else *(unaligned_##T *)p = v;                                                     \
    }

/* Between 32-bit lanes and narrower ones. gcc would convert these one lane at a time. */
#if defined(YMM) && !defined(__clang__)
typedef char sixteen_bytes __attribute__((vector_size(16)));
typedef i64 two_words __attribute__((vector_size(16)));
INLINE vi32 widen_i8(vi8 x) { return __builtin_ia32_pmovsxbd256((sixteen_bytes)(two_words){(i64)x}); }
INLINE vi32 widen_u8(vu8 x) { return __builtin_ia32_pmovzxbd256((sixteen_bytes)(two_words){(i64)x}); }
INLINE vi32 widen_i16(vi16 x) { return __builtin_ia32_pmovsxwd256(x); }
INLINE vi32 widen_u16(vu16 x) { return __builtin_ia32_pmovzxwd256((vi16)x); }
INLINE vu16 narrow_16(vi32 x) {
    x &= 0xffff;
    return (vu16)__builtin_ia32_packusdw128(__builtin_shufflevector(x, x, 0, 1, 2, 3), __builtin_shufflevector(x, x, 4, 5, 6, 7));
}
INLINE vu8 narrow_8(vi32 x) {
    vi16 halves = (vi16)narrow_16(x & 0xff);
    return (vu8)((two_words)__builtin_ia32_packuswb128(halves, halves))[0];
}
#else
INLINE vi32 widen_i8(vi8 x) { return convert(convert(x, vi16), vi32); }
INLINE vi32 widen_u8(vu8 x) { return convert(convert(x, vu16), vi32); }
INLINE vi32 widen_i16(vi16 x) { return convert(x, vi32); }
INLINE vi32 widen_u16(vu16 x) { return convert(x, vi32); }
INLINE vu16 narrow_16(vi32 x) { return convert(x, vu16); }
INLINE vu8 narrow_8(vi32 x) { return convert(narrow_16(x), vu8); }
#endif

/* Towards zero and within [low, high], with 0 for NaN. */
INLINE vi32 truncate_32(vf32 x, i32 low, i32 high) {
    vb8 is_low = x <= (f32)low, is_high = x >= (f32)high;
    return convert((vf32)((vi32)x & (x == x) & ~(is_low | is_high)), vi32) | (is_low & low) | (is_high & high);
}

INLINE vf32 from_bf16(vbf16 x) { return (vf32)(widen_u16(x) << 16); }

INLINE vbf16 to_bf16(vf32 x) {
    vu32 bits = (vu32)x;
    vu32 rounded = bits + 0x7fff + (bits >> 16 & 1);
    return narrow_16((vi32)((vu32)blend_32(x != x, (vf32)(bits | 0x400000), (vf32)rounded) >> 16));
}

INLINE vf32 from_f16(vf16 x) {
#if defined(ZMM)
    return __builtin_ia32_vcvtph2ps512_mask((vi16)x, (vf32){0}, -1, 4);
#elif defined(YMM)
    return __builtin_ia32_vcvtph2ps256((vi16)x);
#elif defined(NEON)
    return NEON(vf32, "fcvtl %0.4s, %1.4h", x);
#else
    vi32 bits = convert(x, vi32), rest = (bits & 0x7fff) << 13;
    vi32 finite = (vi32)((vf32)rest * 0x1p112f); /* The product moves the exponent, and normalizes denormals. */
    return (vf32)(finite | ((rest >= 0x0f800000) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

INLINE vf16 to_f16(vf32 x) {
#if defined(ZMM)
    return (vf16)__builtin_ia32_vcvtps2ph512_mask(x, 0, (vi16){0}, -1);
#elif defined(YMM)
    return (vf16)__builtin_ia32_vcvtps2ph256(x, 0);
#elif defined(NEON)
    return NEON(vf16, "fcvtn %0.4h, %1.4s", x);
#else
    vi32 size = (vi32)x & 0x7fffffff;
    vi32 denormal = (vi32)((vf32)size + 0.5f) - 0x3f000000; /* The addition rounds to a multiple of 2^-24. */
    vi32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    vf32 bits = blend_32(size < 0x38800000, (vf32)denormal, (vf32)normal);
    bits = blend_32(size >= 0x47800000, (vf32)(0x7c00 | ((size > 0x7f800000) & 0x200)), bits);
    return convert((vi32)bits | ((vi32)x >> 16 & 0x8000), vf16);
#endif
}
