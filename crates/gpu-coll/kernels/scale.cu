// Multiplies the input by this rank's scalar, before a PreMulSum.

extern "C" __global__ void BOUNDS(THREADS, 1) scale(PARAMETER Scale s) {
    await_previous_kernel();
    const u32 grid = gridDim.x * THREADS;
    with_type(s.data_type, [&](auto zero) {
        using T = decltype(zero);
        const auto factor = widen(*(const T*)(s.factor_at ? s.factor_at : &s.factor));
        for (u32 row = 0; row < s.rows; row++) {
            const T* from = (const T*)(s.from + row * s.stride);
            T* to = (T*)s.to + row * s.count;
#pragma unroll 1
            for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < s.count; i += DEPTH * grid) {
                T held[DEPTH] = {};
#pragma unroll
                for (u32 d = 0; d < DEPTH; d++)
                    if (i + d * grid < s.count) held[d] = from[i + d * grid];
#pragma unroll
                for (u32 d = 0; d < DEPTH; d++)
                    if (i + d * grid < s.count) narrow(to[i + d * grid], combine<OP_PROD>(widen(held[d]), factor));
            }
        }
    });
}
