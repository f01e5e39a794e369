/* float32 math on vectors. Scalars go through the same code, so a schedule never changes a result's bits.
   Coefficients are minimax fits of the relative error. */

#define S splat_f32

INLINE vf32 vfma(vf32 a, vf32 b, vf32 c) {
#if __has_builtin(__builtin_elementwise_fma) && defined(__FMA__)
    return __builtin_elementwise_fma(a, b, c);
#elif defined(ZMM)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(YMM)
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(XMM) && defined(__FMA__)
    return __builtin_ia32_vfmaddps(a, b, c);
#else
    return a * b + c;
#endif
}

/* Both give b when either operand is NaN, as x86's instructions do. */
#if defined(ZMM) && !defined(__clang__)
INLINE vf32 larger(vf32 a, vf32 b) { return __builtin_ia32_maxps512_mask(a, b, a, -1, 4); }
INLINE vf32 smaller(vf32 a, vf32 b) { return __builtin_ia32_minps512_mask(a, b, a, -1, 4); }
#elif defined(YMM)
INLINE vf32 larger(vf32 a, vf32 b) { return __builtin_ia32_maxps256(a, b); }
INLINE vf32 smaller(vf32 a, vf32 b) { return __builtin_ia32_minps256(a, b); }
#else
INLINE vf32 larger(vf32 a, vf32 b) { return blend_32(a > b, a, b); }
INLINE vf32 smaller(vf32 a, vf32 b) { return blend_32(a < b, a, b); }
#endif

INLINE vf32 vmaximum(vf32 a, vf32 b) { return (vf32)((vi32)larger(b, a) | (b != b)); }
INLINE vf32 vminimum(vf32 a, vf32 b) { return (vf32)((vi32)smaller(b, a) | (b != b)); }
INLINE vf32 vabs(vf32 x) { return (vf32)((vi32)x & 0x7fffffff); }
INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vu32)size | ((vu32)x & 0x80000000)); }

#define LANEWISE(function, x) ({ vf32 result; for_lanes result[lane] = function((x)[lane]); result; })

#if defined(ZMM) && !defined(__clang__)
INLINE vf32 vsqrt(vf32 x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); }
#elif defined(YMM) && !defined(__clang__)
INLINE vf32 vsqrt(vf32 x) { return __builtin_ia32_sqrtps256(x); }
#else
INLINE vf32 vsqrt(vf32 x) { return LANEWISE(sqrtf, x); }
#endif

INLINE vf32 vrint(vf32 x) {
    vf32 size = vabs(x);
    return blend_32(size < 0x1p23f, with_sign_of(size + 0x1p23f - 0x1p23f, x), x);
}
INLINE vf32 vfloor(vf32 x) {
    vf32 nearest = vrint(x);
    return nearest - (vf32)((nearest > x) & (vi32)S(1));
}
INLINE vf32 vceil(vf32 x) { return -vfloor(-x); }

/* Adding this leaves an integer in the low bits of a float. */
#define ROUNDER 0x1.8p23f
/* ln 2 in two parts, the first short enough that its multiples are exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

/* exp(x - n ln 2) - 1, for the integer n nearest x / ln 2. */
INLINE vf32 reduced_expm1(vf32 x, vf32 n) {
    vf32 r = vfma(n, S(-LN2_LOW), vfma(n, S(-LN2_HIGH), x));
    vf32 p = vfma(r, S(0.00138825213f), S(0.00836651865f));
    p = vfma(p, r, S(0.0416672006f));
    p = vfma(p, r, S(0.166665435f));
    p = vfma(p, r, S(0.49999997f));
    return vfma(p, r * r, r);
}

/* 2^n as two factors, so that results may be denormal or overflow. `biased` holds n + 254 in its low bits. */
INLINE vf32 first_half(vf32 biased) { return (vf32)((vu32)biased >> 1 << 23); }
INLINE vf32 second_half(vf32 biased) { return (vf32)(((vu32)biased << 23) - (vu32)first_half(biased)); }

INLINE vf32 vexp(vf32 x) {
    vf32 inside = smaller(S(89), larger(S(-104), x));
    vf32 biased = vfma(inside, S(1.44269504f), S(ROUNDER + 254));
    vf32 scale = first_half(biased);
    /* A product that underflows is very slow on some CPUs, and masked softmax rows are full of them. */
    vf32 last = (vf32)((vi32)second_half(biased) & (x > -104));
    return vfma(reduced_expm1(inside, biased - (ROUNDER + 254)), scale, scale) * last;
}

/* For -18 <= x <= 88. */
INLINE vf32 moderate_expm1(vf32 x) {
    vf32 biased = vfma(x, S(1.44269504f), S(ROUNDER + 127));
    vf32 scale = (vf32)((vu32)biased << 23);
    return vfma(reduced_expm1(x, biased - (ROUNDER + 127)), scale, scale - 1);
}

INLINE vf32 vexpm1(vf32 x) {
    vf32 result = blend_32(x == 0, x, moderate_expm1(smaller(S(88), larger(S(-18), x))));
    return __builtin_expect(any_lane(x > 88), 0) ? blend_32(x > 88, vexp(x), result) : result;
}

INLINE vf32 vtanh(vf32 x) {
    vf32 size = smaller(S(10), vabs(x));
    vf32 grown = moderate_expm1(size + size);
    return with_sign_of(grown / (grown + 2), x);
}

INLINE vf32 verf(vf32 x) {
    vf32 size = smaller(S(3.92f), vabs(x)), s = size * size;
    vf32 p = vfma(s, S(2.05008678e-06f), S(0.000284883572f)), q = vfma(s, S(3.80917554e-05f), S(0.00116254203f));
    p = vfma(p, s, S(0.00376564148f)), q = vfma(q, s, S(0.0149692651f));
    p = vfma(p, s, S(0.0527487993f)), q = vfma(q, s, S(0.114109337f));
    p = vfma(p, s, S(0.190407008f)), q = vfma(q, s, S(0.502076566f));
    p = vfma(p, s, S(1.12837911f)), q = vfma(q, s, S(1));
    /* Exactly 1 in the tails, or GELU would not be 0 far below zero. */
    return with_sign_of(blend_32(size >= 3.92f, S(1), smaller(S(1), size * p / q)), x);
}

INLINE vf32 vlog(vf32 x) {
    vb8 is_denormal = x < 0x1p-126f;
    vi32 shifted = (vi32)blend_32(is_denormal, x * 0x1p23f, x) - 0x3f3504f3; /* Mantissas start at sqrt(1/2). */
    vf32 exponent = convert((shifted >> 23) - (is_denormal & 23), vf32);
    vf32 f = (vf32)((shifted & 0x7fffff) + 0x3f3504f3) - 1;
    vf32 p = vfma(f, S(-0.0762185603f), S(0.129044935f));
    p = vfma(p, f, S(-0.132429853f));
    p = vfma(p, f, S(0.141818136f));
    p = vfma(p, f, S(-0.166090816f));
    p = vfma(p, f, S(0.200019747f));
    p = vfma(p, f, S(-0.250015825f));
    p = vfma(p, f, S(0.333333254f));
    p = vfma(p, f, S(-0.499999881f));
    vf32 result = vfma(exponent, S(LN2_HIGH), vfma(p, f * f, exponent * LN2_LOW) + f);
    result = blend_32(x == 0, S(-__builtin_inff()), blend_32(x < __builtin_inff(), result, x));
    return (vf32)((vi32)result | (x < 0));
}

INLINE vf32 vlog1p(vf32 x) {
    vf32 sum = x + 1;
    vf32 lost = (vf32)((vi32)((x - (sum - 1)) / sum) & (sum > 0) & (sum < 0x1p24f));
    return blend_32(x == 0, x, vlog(sum) + lost);
}

/* sin(x + quarter_turns * pi / 2), for |x| < 2^20. Reducing in float64 keeps the digits near multiples of pi / 2. */
INLINE vf32 moderate_sin(vf32 x, i32 quarter_turns) {
    vf64 wide = convert(x, vf64);
    vf64 n = wide * 0.63661977236758134 + 0x1.8p52 - 0x1.8p52;
    vf32 r = convert(wide - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34, vf32), s = r * r;
    vi32 quadrant = convert(n, vi32) + quarter_turns;
    vf32 sine = vfma(vfma(vfma(s, S(-0.00019515281f), S(0.0083321603f)), s, S(-0.166666552f)), r * s, r);
    vf32 cosine = vfma(vfma(s, S(2.4433155e-05f), S(-0.00138873165f)), s, S(0.0416666456f));
    cosine = vfma(vfma(cosine, s, S(-0.5f)), s, S(1));
    return (vf32)((vi32)blend_32((quadrant & 1) != 0, cosine, sine) ^ (quadrant & 2) << 30);
}

#define WITH_LIBM_WHEN_HUGE(function, x, moderate) \
    (__builtin_expect(any_lane(vabs(x) >= 0x1p20f), 0) ? blend_32(vabs(x) >= 0x1p20f, LANEWISE(function, x), moderate) : moderate)
INLINE vf32 vsin(vf32 x) {
    vf32 moderate = blend_32(x == 0, x, moderate_sin(x, 0));
    return WITH_LIBM_WHEN_HUGE(sinf, x, moderate);
}
INLINE vf32 vcos(vf32 x) {
    vf32 moderate = moderate_sin(x, 1);
    return WITH_LIBM_WHEN_HUGE(cosf, x, moderate);
}

#undef S
