// The builtins and the math library that our HIP dialect uses, for g++.
#pragma once
#include "kernel.h"

inline unsigned __builtin_amdgcn_workitem_id_x() { return simt::thread_index.x; }
inline unsigned __builtin_amdgcn_workgroup_id_x() { return simt::block_index.x; }
inline unsigned __builtin_amdgcn_workgroup_id_y() { return simt::block_index.y; }
inline void __builtin_amdgcn_s_barrier() { simt::wait_at_barrier(); }
inline void __builtin_amdgcn_fence(int, const char*) {}

inline int __builtin_amdgcn_ds_bpermute(int address, int word) {
    return simt::shuffle_xor((unsigned)word, (address / 4 ^ simt::thread_index.x) % 64);
}

#define SIMT_OCML(name, parameters, arguments)                                                       \
    extern "C" inline float __ocml_##name##_f32(parameters(float)) { return __builtin_##name##f arguments; } \
    extern "C" inline double __ocml_##name##_f64(parameters(double)) { return __builtin_##name arguments; }
SIMT_FUNCTIONS(SIMT_OCML)
