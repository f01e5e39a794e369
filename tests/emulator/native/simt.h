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
SIMT_FUNCTIONS(SIMT_MATH)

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
    unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? NARROW_NAN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace simt
