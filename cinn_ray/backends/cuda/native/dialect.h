/* CUDA. It includes nothing, so that NVRTC needs no toolkit. */

#define INLINE static __device__ __forceinline__
/* Without the 1, the assembler spills a few registers whenever that fits another block on a multiprocessor. */
#define KERNEL(name, threads, ...) extern "C" __global__ void __launch_bounds__(threads, 1) name(__VA_ARGS__)
#define EXPORT(name, threads)
#define SHARED(T, name, size) __shared__ T name[size]
#define BLOCK_X blockIdx.x
#define BLOCK_Y blockIdx.y
#define THREAD_X threadIdx.x
#define BARRIER __syncthreads

template <class T> INLINE T exchange(T value, int distance) { return (T)__shfl_xor_sync(0xffffffffu, value, distance); }

INLINE b8 arrive(u32 *counter, u32 count) {
    __threadfence();
    const u32 before = atomicInc(counter, count - 1);
    __threadfence();
    return before == count - 1;
}

#define OWN_F16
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

#if __CUDA_ARCH__ >= 800
#define OWN_BF16
INLINE bf16 to_bf16(f32 x) {
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}

#define OWN_MAXIMUM
INLINE f32 maximum(f32 a, f32 b) {
    f32 y;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
}
#endif
