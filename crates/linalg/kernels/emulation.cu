// The kernels of the Ozaki II scheme: see src/gpu/emulation. Each struct mirrors one in its kernels.rs.
// `PARTS`, the reals in an element, is defined before this file.

#ifdef __CUDACC_RTC__
INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
#else
INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
#endif

// Adding one of these rounds a small number to an integer, which is then in the low bits of the sum.
constexpr float ROUND_FLOAT = 0x1.8p23f;
constexpr double ROUND_DOUBLE = 0x1.8p52;

constexpr u32 MAX_MODULI = 16, LIMBS = 5;
// The guard's verdict has this bit if no number of moduli will do.
constexpr u32 NEEDS_NATIVE = 1u << 31;

// op(A), or the transpose of op(B), as a real matrix whose rows are the vectors of the dot products.
//
// A complex element takes two places in a row. Each row of A also becomes two rows, (re, -im) and (im, re), which
// give the two parts of C.
struct Operand {
    const double* data;
    // In elements.
    u64 row_step, inner_step;
    // In reals.
    u32 rows, depth;
    u32 is_a, conjugates;
};

INLINE double load(const Operand& x, u32 row, u32 inner) {
    if (PARTS == 1) return x.data[row * x.row_step + inner * x.inner_step];
    const bool is_second = x.is_a && row % 2, is_imaginary = (inner % 2) != is_second;
    const double value = x.data[2 * ((x.is_a ? row / 2 : row) * x.row_step + inner / 2 * x.inner_step) + is_imaginary];
    return is_imaginary && bool(x.conjugates) != (x.is_a && !is_second) ? -value : value;
}

// The largest power of two whose square is at most `square`, which is a normal number.
INLINE double root_rounded_down(double square) { return bit_cast<double>(((bit_cast<u64>(square) >> 52) + 1023) / 2 << 52); }

constexpr u32 SPLITS = 32;

struct Scales {
    // The row's squared norm.
    double squared;
    // What the row is multiplied by, before it is rounded to integers; and the reciprocal.
    double scale, unscale;
    // The same for its 7-bit magnitudes, and the reciprocal of its squared norm in that scale.
    double coarse_scale, weight;
};

struct Norms {
    Operand x;
    double* partial_sums;
    Scales* scales;
    u32* verdict;
    // The greatest squared norm that the moduli allow a scaled row.
    double limit;
    u32 threads;
};

// A thread adds up every SPLITS-th square of a row.
extern "C" __global__ void sum_squares(PARAMETER Norms p) {
    const u32 thread = blockIdx.x * p.threads + threadIdx.x;
    if (thread >= p.x.rows * SPLITS) return;
    const bool is_along_rows = p.x.inner_step == 1;
    const u32 row = is_along_rows ? thread / SPLITS : thread % p.x.rows, split = is_along_rows ? thread % SPLITS : thread / p.x.rows;
    double sum = 0;
#pragma unroll 8
    for (u32 inner = split; inner < p.x.depth; inner += SPLITS) {
        const double value = load(p.x, row, inner);
        // Only a row of zeros may have a sum of zero.
        sum += fused(value, value, value != 0 ? 1e-300 : 0.0);
    }
    p.partial_sums[split * p.x.rows + row] = sum;
}

// A thread has a row.
extern "C" __global__ void choose_scales(PARAMETER Norms p) {
    const u32 row = blockIdx.x * p.threads + threadIdx.x;
    if (row >= p.x.rows) return;
    double squared = 0;
    for (u32 split = 0; split < SPLITS; split++) squared += p.partial_sums[split * p.x.rows + row];
    // It has a NaN or an infinity, or the scales could overflow.
    if (squared != 0 && !(squared > 1e-200 && squared < 1e200)) atomicOr(p.verdict, NEEDS_NATIVE);
    const double safe = squared > 1e-200 && squared < 1e200 ? squared : 1;
    // The root mean square of the magnitudes is from 32 to 64.
    const double scale = root_rounded_down(p.limit / safe), coarse = root_rounded_down(4096.0 * p.x.depth / safe);
    p.scales[row] = {squared, scale, 1 / scale, coarse, 1 / (coarse * coarse * safe)};
}

struct Modulus {
    float modulus, reciprocal;
    // The residues of 2^13, 2^26 and so on.
    float weights[LIMBS - 1];
};

constexpr u32 TILE_ROWS = 32, TILE_DEPTH = 128;

struct Split {
    Operand x;
    const Scales* scales;
    // Matrices with a column for each row of x, padded to whole tiles: the magnitudes, and then each residue.
    u32* planes;
    u32 count, threads;
    Modulus moduli[MAX_MODULI];
};

// A block converts a tile. Within it the order of the inner index changes, alike for A and B.
extern "C" __global__ void split(PARAMETER Split p) {
    __shared__ double tile[TILE_ROWS][TILE_DEPTH + 1];
    const u32 across = (p.x.depth + TILE_DEPTH - 1) / TILE_DEPTH, down = gridDim.x / across;
    const u32 top = blockIdx.x / across * TILE_ROWS, left = blockIdx.x % across * TILE_DEPTH;
    const bool is_along_rows = p.x.inner_step == 1;
#pragma unroll 8
    for (u32 at = threadIdx.x; at < TILE_ROWS * TILE_DEPTH; at += p.threads) {
        const u32 i = is_along_rows ? at / TILE_DEPTH : at % TILE_ROWS, l = is_along_rows ? at % TILE_DEPTH : at / TILE_ROWS;
        tile[i][l] = top + i < p.x.rows && left + l < p.x.depth ? load(p.x, top + i, left + l) : 0;
    }
    __syncthreads();
    const u64 row_words = across * TILE_DEPTH / 4, plane_words = row_words * down * TILE_ROWS;
    for (u32 at = threadIdx.x; at < TILE_ROWS * TILE_DEPTH / 4; at += p.threads) {
        const u32 i = at / 32, lane = at % 32;
        const Scales* const scales = p.scales + (top + i < p.x.rows ? top + i : 0);
        const double scale = scales->scale, coarse_scale = scales->coarse_scale;
        float limbs[4][LIMBS];
        u32 magnitudes = 0;
#pragma unroll
        for (u32 byte = 0; byte < 4; byte++) {
            const double value = tile[i][lane + 32 * byte], coarse = (value < 0 ? -value : value) * coarse_scale;
            magnitudes |= u32(coarse < 127 ? coarse : 127) << 8 * byte;
            // Digits of base 2^13 from -2^12 to 2^12, the highest first. The last rounds the number to an integer.
            double rest = value * scale, unit = 0x1p52;
#pragma unroll
            for (int limb = LIMBS - 1; limb >= 0; limb--, unit *= 0x1p-13) {
                const double rounded = fused(rest, 1 / unit, ROUND_DOUBLE);
                limbs[byte][limb] = bit_cast<float>(bit_cast<u32>(ROUND_FLOAT) + u32(bit_cast<u64>(rounded))) - ROUND_FLOAT;
                rest = fused(rounded - ROUND_DOUBLE, -unit, rest);
            }
        }
        u32* to = p.planes + (top + i) * row_words + left / 4 + lane;
        *to = magnitudes;
        for (u32 index = 0; index < p.count; index++) {
            const Modulus m = p.moduli[index];
            u32 residues = 0;
#pragma unroll
            for (u32 byte = 0; byte < 4; byte++) {
                // It stays below 2^22, so all of this is exact, and the quotient is the nearest.
                float sum = limbs[byte][0];
#pragma unroll
                for (u32 limb = 1; limb < LIMBS; limb++) sum = fused(limbs[byte][limb], m.weights[limb - 1], sum);
                const float quotient = fused(sum, m.reciprocal, ROUND_FLOAT) - ROUND_FLOAT;
                residues |= (bit_cast<u32>(fused(quotient, -m.modulus, sum) + ROUND_FLOAT) & 255) << 8 * byte;
            }
            *(to += plane_words) = residues;
        }
    }
}

// The integer products of a tile of C, and the scales of its rows and columns.
struct Products {
    const i32* planes;
    u64 stride, plane_len;
    const Scales* scales[2];
    // In reals.
    u32 rows, cols;
    u32 threads;
};

constexpr u32 LEVELS = 3, COLUMNS_PER_THREAD = 8;

struct Guard {
    Products products;
    u32* verdict;
    // For each number of moduli, the least square of (|A| |B|)ij / (‖ai‖ ‖bj‖) at which it is as accurate as FP64.
    double least[LEVELS];
};

// The product of the magnitudes bounds |A| |B| from below. Sets a bit of the verdict for each level that fails.
extern "C" __global__ void guard(PARAMETER Guard p) {
    const Products& c = p.products;
    const u32 down = (c.rows + c.threads - 1) / c.threads, row = blockIdx.x % down * c.threads + threadIdx.x;
    if (row >= c.rows || c.scales[0][row].squared == 0) return;
    const double weight = c.scales[0][row].weight;
    u32 failed = 0;
#pragma unroll
    for (u32 turn = 0; turn < COLUMNS_PER_THREAD; turn++) {
        const u32 col = blockIdx.x / down * COLUMNS_PER_THREAD + turn;
        if (col >= c.cols || c.scales[1][col].squared == 0) continue;
        const double bound = c.planes[row + col * c.stride], share = bound * bound * weight * c.scales[1][col].weight;
#pragma unroll
        for (u32 level = 0; level < LEVELS; level++) failed |= u32(share < p.least[level]) << level;
    }
    if (failed & ~load_relaxed(p.verdict)) atomicOr(p.verdict, failed);
}

struct Basis {
    double modulus, reciprocal;
    // The number that is 1 modulo this modulus and 0 modulo the others, as a sum. Sums of the high parts are exact.
    double high, low;
};

struct Combine {
    Products products;
    double* c;
    // In elements.
    u64 stride;
    double alpha[2], beta[2];
    // The product of the moduli as a sum, and its reciprocal.
    double high, low, reciprocal;
    u32 count;
    Basis bases[MAX_MODULI];
};

// The Chinese remainder theorem, for one real of the scaled product.
INLINE double rebuild(const Combine& p, const i32* first) {
    i32 sums[MAX_MODULI];
#pragma unroll
    for (u32 index = 0; index < MAX_MODULI; index++) sums[index] = index < p.count ? first[index * p.products.plane_len] : 0;
    double high = 0, low = 0;
#pragma unroll
    for (u32 index = 0; index < MAX_MODULI; index++) {
        if (index >= p.count) break;
        const double sum = sums[index], quotient = fused(sum, p.bases[index].reciprocal, ROUND_DOUBLE) - ROUND_DOUBLE;
        const double residue = fused(quotient, -p.bases[index].modulus, sum);
        high = fused(residue, p.bases[index].high, high), low = fused(residue, p.bases[index].low, low);
    }
    const double quotient = fused(high, p.reciprocal, ROUND_DOUBLE) - ROUND_DOUBLE;
    return fused(quotient, -p.low, fused(quotient, -p.high, high) + low);
}

// C = alpha (the product) + beta C. A thread has one element.
extern "C" __global__ void combine(PARAMETER Combine p) {
    const Products& from = p.products;
    const u32 down = (from.rows / PARTS + from.threads - 1) / from.threads;
    const u32 row = (blockIdx.x % down * from.threads + threadIdx.x) * PARTS, col = blockIdx.x / down;
    if (row >= from.rows) return;
    double* const to = p.c + row + col * p.stride * PARTS;
    double fresh[2] = {}, old[2] = {};
#pragma unroll
    for (u32 part = 0; part < PARTS; part++) {
        if (p.beta[0] != 0 || p.beta[1] != 0) old[part] = to[part];
        fresh[part] = rebuild(p, from.planes + row + part + col * from.stride) * from.scales[0][row + part].unscale * from.scales[1][col].unscale;
    }
    to[0] = p.alpha[0] * fresh[0] + p.beta[0] * old[0];
    if (PARTS == 2) {
        to[0] -= p.alpha[1] * fresh[1] + p.beta[1] * old[1];
        to[1] = p.alpha[0] * fresh[1] + p.alpha[1] * fresh[0] + p.beta[0] * old[1] + p.beta[1] * old[0];
    }
}
