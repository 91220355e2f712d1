// Copying, scaling, transposing and swapping. Each struct mirrors one in src/gpu/kernels.rs.

struct IndexPair {
    u64 from, to;
};

constexpr u32 TILE = 32;
enum : u32 { TRANSPOSES = 1, CONJUGATES = 2, READS_NEW = 4, SCALES_NEW = 8, READS_OLD = 16 };

struct Copy {
    const T* from;
    T* to;
    u64 from_stride, to_stride;
    // For the rows and for the columns: how many, and their indices, or null if they are the first ones.
    u64 count[2];
    const IndexPair* indices[2];
    // For each column, the first row to write and the row after the last. Null for all rows.
    const IndexPair* bounds;
    u32 flags, threads;
    T alpha, beta;
};

// Tiles pass through shared memory, so that loads and stores both run along columns.
extern "C" __global__ void copy(PARAMETER Copy p) {
    __shared__ T tile[TILE][TILE + 1];
    const u64 down = (p.count[0] + TILE - 1) / TILE, across = (p.count[1] + TILE - 1) / TILE;
    const bool transposes = p.flags & TRANSPOSES;
    for (u64 number = blockIdx.x; number < down * across; number += gridDim.x) {
        const u64 top = number % down * TILE, left = number / down * TILE;
        for (u32 at = threadIdx.x; at < TILE * TILE && p.flags & READS_NEW; at += p.threads) {
            const u32 i = transposes ? at / TILE : at % TILE, j = transposes ? at % TILE : at / TILE;
            if (top + i >= p.count[0] || left + j >= p.count[1]) continue;
            const u64 row = p.indices[0] ? p.indices[0][top + i].from : top + i;
            const u64 col = p.indices[1] ? p.indices[1][left + j].from : left + j;
            tile[j][i] = p.from[transposes ? col + row * p.from_stride : row + col * p.from_stride];
        }
        __syncthreads();
        for (u32 at = threadIdx.x; at < TILE * TILE; at += p.threads) {
            const u32 i = at % TILE, j = at / TILE;
            if (top + i >= p.count[0] || left + j >= p.count[1]) continue;
            if (p.bounds && (top + i < p.bounds[left + j].from || top + i >= p.bounds[left + j].to)) continue;
            const u64 row = p.indices[0] ? p.indices[0][top + i].to : top + i;
            const u64 col = p.indices[1] ? p.indices[1][left + j].to : left + j;
            T value = p.flags & READS_NEW ? tile[j][i] : T{}, &old = p.to[row + col * p.to_stride];
            if (p.flags & CONJUGATES) value = conjugate(value);
            if (p.flags & SCALES_NEW) value = p.alpha * value;
            old = p.flags & READS_OLD ? value + p.beta * old : value;
        }
        __syncthreads();
    }
}

constexpr u32 BATCH = 4;

struct Swap {
    T* matrix;
    u64 stride, rows;
    // Columns to exchange, in batches within which no column comes twice. Pairs of equal columns pad a batch.
    const IndexPair* pairs;
    u32 batches, threads;
};

extern "C" __global__ void swap_columns(PARAMETER Swap p) {
    const u64 row = u64(blockIdx.x) * p.threads + threadIdx.x;
    for (u32 batch = 0; batch < p.batches && row < p.rows; batch++) {
        T *at[BATCH][2], value[BATCH][2];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            const IndexPair pair = p.pairs[batch * BATCH + i];
            at[i][0] = p.matrix + row + pair.from * p.stride, at[i][1] = p.matrix + row + pair.to * p.stride;
            value[i][0] = *at[i][0], value[i][1] = *at[i][1];
        }
#pragma unroll
        for (u32 i = 0; i < BATCH; i++)
            if (at[i][0] != at[i][1]) *at[i][0] = value[i][1], *at[i][1] = value[i][0];
    }
}
