/* Whether two results agree, found where they lie: fetching each candidate's would take longer than timing it. */

INLINE f64 element(const u8 *data, i64 at, i64 kind) {
    if (kind == 0) return from_f16(((const f16 *)data)[at]);
    if (kind == 1) return from_bf16(((const bf16 *)data)[at]);
    if (kind == 2) return ((const f32 *)data)[at];
    return kind == 3 ? ((const f64 *)data)[at] : data[at];
}

KERNEL(compare, 256, const u8 *got, const u8 *trusted, i64 count, i64 kind, i64 relative_bits, i64 absolute_bits, i32 *differs) {
    const f64 relative = bits_as<f64>(relative_bits), absolute = bits_as<f64>(absolute_bits);
    for (i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x; at < count; at += (i64)gridDim.x * blockDim.x) {
        const f64 a = element(got, at, kind), b = element(trusted, at, kind);
        const b8 is_close = fabs(b) < INF_VALUE && fabs(a - b) <= absolute + relative * fabs(b);
        if (!(is_close || a == b || (a != a && b != b))) *differs = 1;
    }
}
