// Reduces one chunk from every rank, in the fixed tree: neighbours in pairs, then pairs of pairs, and
// so on, where a node with no right neighbour passes up unchanged.
//
// The type and the operator are run-time values, so that a few kernels, loaded at start-up, serve all calls.

struct Reduction {
    const u8* sources[MAX_RANKS];
    u8* targets[MAX_RANKS];
};

// `held` is DEPTH / width columns, each of `width` vectors of which the first `ranks` are real.
// Leaves each column's result in its first vector.
template <class T> INLINE void reduce_columns(Vector (&held)[DEPTH], u32 ranks, u32 width, u32 op) {
    using Wide = decltype(widen(T()));
    constexpr u32 WORDS = (sizeof(T) + 3) / 4, COUNT = WORDS * 4 / sizeof(T);
    // Each iteration takes the first words and shifts the rest down, so that the loop need not be unrolled.
#pragma unroll 1
    for (u32 pass = 0; pass < 4 / WORDS; pass++) {
        Wide node[DEPTH][COUNT];
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++) {
            T elements[COUNT];
            COPY_BITS(elements, held[i].word, sizeof elements);
#pragma unroll
            for (u32 e = 0; e < COUNT; e++) node[i][e] = widen(elements[e]);
#pragma unroll
            for (u32 w = WORDS; w < 4; w++) held[i].word[w - WORDS] = held[i].word[w];
        }
        with_op<Wide>(op, [&](auto constant) {
#pragma unroll
            for (u32 gap = 1; gap < DEPTH; gap *= 2)
#pragma unroll
                for (u32 i = 0; i < DEPTH; i += 2 * gap) {
                    if (gap >= width || ((i + gap) & (width - 1)) >= ranks) continue;
#pragma unroll
                    for (u32 e = 0; e < COUNT; e++)
                        node[i][e] = combine<decltype(constant)::value>(node[i][e], node[i + gap][e]);
                }
        });
#pragma unroll
        for (u32 i = 0; i < DEPTH; i += 2) {
            if (i & (width - 1)) continue;
            T elements[COUNT];
#pragma unroll
            for (u32 e = 0; e < COUNT; e++) narrow(elements[e], op == OP_AVG ? average(node[i][e], ranks) : node[i][e]);
            COPY_BITS(held[i].word + 4 - WORDS, elements, sizeof elements);
        }
    }
}

// Reduces the first `count` nodes into node 0.
template <class Wide> INLINE void reduce_nodes(Wide (&node)[MAX_RANKS], u32 count, u32 op) {
#pragma unroll 1
    for (u32 gap = 1; gap < count; gap *= 2)
#pragma unroll 1
        for (u32 i = 0; i + gap < count; i += 2 * gap)
            with_op<Wide>(op, [&](auto constant) { node[i] = combine<decltype(constant)::value>(node[i], node[i + gap]); });
}

// The slow path, one element at a time: for more ranks than a thread holds vectors, or for unaligned
// addresses.
OUTLINE void reduce_elements(const Reduction& f, u32 bytes, u32 ranks, u32 targets, u32 type, u32 op) {
    with_type(type, [&](auto result) {
        using T = decltype(result);
        using Wide = decltype(widen(result));
        for (u32 at = threadIdx.x * sizeof(T); at < bytes; at += THREADS * sizeof(T)) {
            Wide node[MAX_RANKS];
#pragma unroll 1
            for (u32 i = 0; i < ranks; i++) node[i] = widen(*(const T*)(f.sources[i] + at));
            reduce_nodes(node, ranks, op);
            narrow(result, op == OP_AVG ? average(node[0], ranks) : node[0]);
#pragma unroll 1
            for (u32 t = 0; t < targets; t++) *(T*)(f.targets[t] + at) = result;
        }
    });
}

// The generic vector path. Source `own` and every target but the first are the caller's buffers.
OUTLINE void reduce_vectors(const Reduction& f, u32 bytes, u32 ranks, u32 own, u32 targets, u32 type, u32 op) {
    const u32 shift = ranks <= 2 ? 1 : ranks <= 4 ? 2 : 3, width = 1 << shift, span = SPAN >> shift;
    for (u32 at = threadIdx.x / GROUP * span + threadIdx.x % GROUP * sizeof(Vector); at < bytes; at += GROUPS * span) {
        Vector held[DEPTH] = {};
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++) {
            const u32 rank = i & (width - 1), offset = at + (i >> shift) * ROW;
            if (rank >= ranks || offset >= bytes) continue;
            const Vector* source = (const Vector*)(f.sources[rank] + offset);
            if (rank == own) held[i] = load_once(source);
            else held[i] = *source;
        }
        with_type(type, [&](auto zero) { reduce_columns<decltype(zero)>(held, ranks, width, op); });
#pragma unroll
        for (u32 i = 0; i < DEPTH; i += 2) {
            const u32 offset = at + (i >> shift) * ROW;
            if (i & (width - 1) || offset >= bytes) continue;
            *(Vector*)(f.targets[0] + offset) = held[i];
#pragma unroll 1
            for (u32 t = 1; t < targets; t++) store_once((Vector*)(f.targets[t] + offset), held[i]);
        }
    }
}

// The fast path for the commonest case: sums of floats, times `factor`. A missing rank counts as -0, which
// changes no sum.
template <class T, u32 WIDTH> INLINE void sum_vectors(const Reduction& f, u32 bytes, u32 ranks, u32 own, u32 targets, float factor) {
    constexpr u32 COLUMNS = DEPTH / WIDTH, COUNT = sizeof(Vector) / sizeof(T), NOTHING = sizeof(T) == 4 ? 0x80000000 : 0x80008000;
    struct Elements {
        T at[COUNT];
    };
#pragma unroll 1
    for (u32 at = threadIdx.x / GROUP * COLUMNS * ROW + threadIdx.x % GROUP * sizeof(Vector); at < bytes; at += GROUPS * COLUMNS * ROW) {
        Vector held[COLUMNS][WIDTH];
#pragma unroll
        for (u32 rank = 0; rank < WIDTH; rank++) {
            const Vector* source = (const Vector*)(f.sources[rank] + at);
#pragma unroll
            for (u32 i = 0; i < COLUMNS; i++) {
                held[i][rank] = {NOTHING, NOTHING, NOTHING, NOTHING};
                if (rank >= ranks || at + i * ROW >= bytes) continue;
                if (rank == own) held[i][rank] = load_once(source + i * GROUP);
                else held[i][rank] = source[i * GROUP];
            }
        }
#pragma unroll
        for (u32 i = 0; i < COLUMNS; i++) {
            if (WIDTH == 2 && factor == 1 && add_packed<T>(held[i][0], held[i][1])) continue;
            float sums[COUNT];
#pragma unroll
            for (u32 e = 0; e < COUNT; e++) {
                float node[WIDTH];
#pragma unroll
                for (u32 rank = 0; rank < WIDTH; rank++) node[rank] = widen(bit_cast<Elements>(held[i][rank]).at[e]);
#pragma unroll
                for (u32 gap = 1; gap < WIDTH; gap *= 2)
#pragma unroll
                    for (u32 rank = 0; rank < WIDTH; rank += 2 * gap) node[rank] += node[rank + gap];
                sums[e] = node[0] * factor;
            }
            Elements rounded;
#pragma unroll
            for (u32 e = 0; e < COUNT; e += 2) narrow_pair(rounded.at + e, sums[e], sums[e + 1]);
            held[i][0] = bit_cast<Vector>(rounded);
        }
#pragma unroll 1
        for (u32 t = 0; t < targets; t++) {
            Vector* target = (Vector*)(f.targets[t] + at);
#pragma unroll
            for (u32 i = 0; i < COLUMNS; i++) {
                if (at + i * ROW >= bytes) continue;
                if (t) store_once(target + i * GROUP, held[i][0]);
                else target[i * GROUP] = held[i][0];
            }
        }
    }
}

template <class T> INLINE void sum_vectors(const Reduction& f, u32 bytes, u32 ranks, u32 own, u32 targets, float factor) {
    if (ranks <= 2) sum_vectors<T, 2>(f, bytes, ranks, own, targets, factor);
    else if (ranks <= 4) sum_vectors<T, 4>(f, bytes, ranks, own, targets, factor);
    else sum_vectors<T, 8>(f, bytes, ranks, own, targets, factor);
}

INLINE Reduction& reduction() {
    __shared__ Reduction shared;
    return shared;
}

// Reduces `bytes` from `source(rank)` for every rank into `target(i)` for each i below `targets`. If
// `vectorised`, all are aligned and have room for whole vectors. It begins with a barrier, and another must
// precede the next call. COMMON asserts what `is_common` in src/kernels.rs checks.
template <bool COMMON, class Source, class Target>
INLINE void reduce(const Collective& c, u32 bytes, bool vectorised, Source source, u32 targets, Target target) {
    Reduction& f = reduction();
    if (threadIdx.x < c.dev_comm.size) f.sources[threadIdx.x] = source(threadIdx.x);
    if (threadIdx.x < targets) f.targets[threadIdx.x] = target(threadIdx.x);
    __syncthreads();
    const u32 ranks = c.dev_comm.size, own = c.dev_comm.rank;
    // Dividing by a power of two gives the same bits as multiplying by its inverse.
    const float factor = c.op == OP_SUM ? 1 : ranks == 2 ? 0.5f : ranks == 4 ? 0.25f : 0.125f;
    if (!vectorised || (!COMMON && ranks > DEPTH)) reduce_elements(f, bytes, ranks, targets, c.data_type, c.op);
    else if (!COMMON) reduce_vectors(f, bytes, ranks, own, targets, c.data_type, c.op);
    else if (c.data_type == TYPE_F32) sum_vectors<float>(f, bytes, ranks, own, targets, factor);
    else if (c.data_type == TYPE_BF16) sum_vectors<BF16>(f, bytes, ranks, own, targets, factor);
    else sum_vectors<F16>(f, bytes, ranks, own, targets, factor);
}
