// The part of CUDA C++ that our kernels use, for g++. System headers would double the time of each build.
#pragma once
#include "kernel.h"

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)  // g++ ignores the keyword after `static`.

// Blocks run one at a time, so they can use one copy. Its section tells the engine what to poison.
#define __shared__ static __attribute__((section("simt_shared")))
extern "C" __attribute__((weak, visibility("hidden"))) char __start_simt_shared[], __stop_simt_shared[];

#define threadIdx simt::thread_index
#define blockIdx simt::block_index
#define blockDim simt::block_size
#define gridDim simt::grid_size

extern "C" void* memcpy(void*, const void*, unsigned long);

// As in CUDA, the plain name is overloaded for float.
#define SIMT_MATH(name, parameters, arguments)      \
    extern "C" double name(parameters(double));     \
    extern "C" float name##f(parameters(float));    \
    inline float name(parameters(float)) { return name##f arguments; }
#define SIMT_X(T) T x
#define SIMT_XY(T) T x, T y
#define SIMT_XYZ(T) T x, T y, T z
#define SIMT_UNARY(name) SIMT_MATH(name, SIMT_X, (x))
SIMT_UNARY(fabs) SIMT_UNARY(floor) SIMT_UNARY(ceil) SIMT_UNARY(rint) SIMT_UNARY(trunc) SIMT_UNARY(sqrt)
SIMT_UNARY(exp) SIMT_UNARY(expm1) SIMT_UNARY(log) SIMT_UNARY(log1p) SIMT_UNARY(erf)
SIMT_UNARY(sin) SIMT_UNARY(cos) SIMT_UNARY(tan) SIMT_UNARY(asin) SIMT_UNARY(acos) SIMT_UNARY(atan)
SIMT_UNARY(sinh) SIMT_UNARY(cosh) SIMT_UNARY(tanh) SIMT_UNARY(asinh) SIMT_UNARY(acosh) SIMT_UNARY(atanh)
SIMT_MATH(pow, SIMT_XY, (x, y)) SIMT_MATH(fmod, SIMT_XY, (x, y)) SIMT_MATH(fma, SIMT_XYZ, (x, y, z))

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline void __syncthreads() { simt::wait_at_barrier(); }
inline void __threadfence() {}

inline unsigned atomicInc(unsigned* counter, unsigned limit) {
    unsigned old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int distance) {
    if (mask != 0xffffffffu) __builtin_trap();
    union {
        unsigned long bits;
        decltype(+value) promoted;
    } word = {0};
    word.promoted = value;
    word.bits = simt::shuffle_xor(word.bits, distance);
    return word.promoted;
}

// Inline PTX is rewritten into calls of these.
namespace simt {

constexpr unsigned short NARROW_NAN = 0x7fff;

inline float max_NaN_f32(float a, float b) {
    if (a != a || b != b) return __builtin_nanf("");
    return a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

inline float cvt_f32_f16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }

inline unsigned short cvt_rn_f16_f32(float x) {
    return x != x ? NARROW_NAN : __builtin_bit_cast(unsigned short, (_Float16)x);
}

inline unsigned short cvt_rn_bf16_f32(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? NARROW_NAN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace simt
