/* HIP, by the compiler's builtins and ROCm's math library. Parsing hip_runtime.h would take longer than the rest. */

#define INLINE static inline __attribute__((device, always_inline))
#define KERNEL(name, threads, ...) \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void name(__VA_ARGS__)
#define EXPORT(name, threads)
#define SHARED(T, name, size) __attribute__((shared)) T name[size]
#define BLOCK_X __builtin_amdgcn_workgroup_id_x()
#define BLOCK_Y __builtin_amdgcn_workgroup_id_y()
#define THREAD_X __builtin_amdgcn_workitem_id_x()
#define memcpy __builtin_memcpy

INLINE void BARRIER() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/* The instruction moves 32 bits, and names a lane by four times its number. */
template <class T> INLINE T exchange(T value, int distance) {
    i32 words[(sizeof value + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    for (i32 &word : words) word = __builtin_amdgcn_ds_bpermute((THREAD_X ^ distance) % WARP * 4, word);
    memcpy(&value, words, sizeof value);
    return value;
}

INLINE b8 arrive(u32 *counter, u32 count) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    const b8 is_last = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED) == count - 1;
    if (is_last) __atomic_store_n(counter, 0, __ATOMIC_RELAXED);
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    return is_last;
}

#define OWN_F16
INLINE f32 from_f16(f16 x) { return __builtin_bit_cast(_Float16, x); }
INLINE f16 to_f16(f32 x) { return __builtin_bit_cast(f16, (_Float16)x); }

#define OCML(T, name, own, parameters, arguments)                   \
    extern "C" __attribute__((device)) T __ocml_##name##_##T parameters; \
    INLINE T own parameters { return __ocml_##name##_##T arguments; }
#define UNARY(name) OCML(f32, name, name##f, (f32 x), (x)) OCML(f64, name, name, (f64 x), (x))
#define BINARY(name) OCML(f32, name, name##f, (f32 x, f32 y), (x, y)) OCML(f64, name, name, (f64 x, f64 y), (x, y))
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(erf) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh)
UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) BINARY(pow) BINARY(fmod)
OCML(f32, fma, fmaf, (f32 x, f32 y, f32 z), (x, y, z))
