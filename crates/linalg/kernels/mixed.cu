// Kernels of the mixed-precision solver. Each struct mirrors one in src/gpu/mixed.rs or src/generated.rs.

struct Narrow {
    const float* from;
    u16* to;
    u64 from_stride, to_stride, rows, cols;
    u32 threads;
};

constexpr u32 PER_THREAD = 8;

// Copies a matrix of f32 to one of bf16.
extern "C" __global__ void narrow(PARAMETER Narrow p) {
    const u64 run = p.threads * PER_THREAD, down = (p.rows + run - 1) / run;
    for (u64 number = blockIdx.x; number < down * p.cols; number += gridDim.x) {
        const u64 first = number % down * run + threadIdx.x, col = number / down;
        float values[PER_THREAD];
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; i++) {
            const u64 row = first + i * p.threads;
            values[i] = row < p.rows ? p.from[row + col * p.from_stride] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; i++) {
            const u64 row = first + i * p.threads;
            if (row < p.rows) p.to[row + col * p.to_stride] = float_to_bfloat16(values[i]);
        }
    }
}

struct Row {
    u64 state, diagonal_col;
    double diagonal;
};

struct alignas(16) Jump {
    u64 multiplier, increment;
};

INLINE double element(const Row& row, u64 col, const Jump& jump) {
    const double random = double(i64(jump.multiplier * row.state + jump.increment)) * 0x1p-64;
    return col == row.diagonal_col ? row.diagonal : random;
}

struct Generated {
    const Row* rows;
    const Jump* cols;
    u64 height, width;
    // For `generate`: the transposed matrix.
    float* matrix;
    u64 stride;
    // For `multiply`: x, and for each row its product with x and the sum of its magnitudes.
    const double* x;
    double* sums;
    u32 threads;
};

// A thread has one column. The blocks that have the same columns divide the rows.
extern "C" __global__ void generate(PARAMETER Generated p) {
    const u64 across = (p.width + p.threads - 1) / p.threads, col = blockIdx.x % across * p.threads + threadIdx.x;
    if (col >= p.width) return;
    const Jump jump = p.cols[col];
    const u64 step = gridDim.x / across;
    for (u64 row = blockIdx.x / across; row < p.height; row += step) p.matrix[col + row * p.stride] = element(p.rows[row], col, jump);
}

// A thread has one row.
extern "C" __global__ void multiply(PARAMETER Generated p) {
    const u64 index = u64(blockIdx.x) * p.threads + threadIdx.x;
    if (index >= p.height) return;
    const Row row = p.rows[index];
    double product = 0, magnitudes = 0;
#pragma unroll 4
    for (u64 col = 0; col < p.width; col++) {
        const Jump jump = p.cols[col];
        const double value = element(row, col, jump);
        product += value * p.x[col], magnitudes += value < 0 ? -value : value;
    }
    p.sums[2 * index] = product, p.sums[2 * index + 1] = magnitudes;
}
