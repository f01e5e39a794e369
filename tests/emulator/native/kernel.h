// What the host build of a kernel and the engine know of each other.
#pragma once

namespace simt {

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    unsigned max_threads;
    const char* parameters;  // A letter for each: 'p' is a pointer, 'i' an integer.
    void (*enter)(const long* arguments);
};

struct Program {
    const Kernel* kernels;  // Ends with a null name.
    char *shared_begin, *shared_end;
    unsigned warp;
};

extern Index thread_index, block_index, block_size, grid_size;
void wait_at_barrier();
unsigned long shuffle_xor(unsigned long bits, int distance);

}  // namespace simt

// Blocks run one at a time, so they can use one copy. Its section tells the engine what to poison.
#define __shared__ static __attribute__((section("simt_shared")))
extern "C" __attribute__((weak, visibility("hidden"))) char __start_simt_shared[], __stop_simt_shared[];

// F gets each math function's name, a macro for its parameters, and its arguments.
#define SIMT_X(T) T x
#define SIMT_XY(T) T x, T y
#define SIMT_XYZ(T) T x, T y, T z
#define SIMT_4(F, a, b, c, d) F(a, SIMT_X, (x)) F(b, SIMT_X, (x)) F(c, SIMT_X, (x)) F(d, SIMT_X, (x))
#define SIMT_FUNCTIONS(F)                                                                                   \
    SIMT_4(F, fabs, floor, ceil, rint) SIMT_4(F, exp, expm1, log, log1p) SIMT_4(F, sqrt, erf, sin, cos)     \
    SIMT_4(F, tan, asin, acos, atan) SIMT_4(F, sinh, cosh, tanh, trunc) F(asinh, SIMT_X, (x))               \
    F(acosh, SIMT_X, (x)) F(atanh, SIMT_X, (x)) F(pow, SIMT_XY, (x, y)) F(fmod, SIMT_XY, (x, y)) F(fma, SIMT_XYZ, (x, y, z))
