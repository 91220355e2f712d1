// The part of cases.hpp that runs on a team. A PE that is not in it is given ROCSHMEM_TEAM_INVALID.

// Calls one of the three spellings, of which the second is for one wave and always gives a status.
#define IN_WAVE(call) (threadIdx.x < warpSize && (call) != ROCSHMEM_SUCCESS ? void(a.failure[0] = __LINE__) : void())
#define SPELLED(prefix, name, ...)                                                                         \
    (spelling == 0   ? (void)rocshmem_ctx_##prefix##_##name##_wg(ROCSHMEM_CTX_DEFAULT, a.team, __VA_ARGS__) \
     : spelling == 2 ? (void)rocshmem_ctx_##prefix##_wg_##name(ROCSHMEM_CTX_DEFAULT, a.team, __VA_ARGS__)   \
                     : IN_WAVE(rocshmem_ctx_##prefix##_##name##_wave(ROCSHMEM_CTX_DEFAULT, a.team, __VA_ARGS__)))

static __device__ int in_world(const Arena& a, int index) { return rocshmem_team_translate_pe(a.team, index, ROCSHMEM_TEAM_WORLD); }

// Each form of barrier must keep a PE behind what the others did before it. A sync completes nothing itself.
extern "C" __global__ void barriers(Arena a) {
    if (a.team == ROCSHMEM_TEAM_INVALID) return;
    __shared__ rocshmem_ctx_t ctx;
    EXPECT(rocshmem_wg_team_create_ctx(a.team, 0, &ctx) == 0, 0);
    const int me = rocshmem_ctx_my_pe(ctx), size = rocshmem_ctx_n_pes(ctx);
    EXPECT(me == rocshmem_team_my_pe(a.team) && size == rocshmem_team_n_pes(a.team) && in_world(a, me) == rocshmem_my_pe(), me);
    const bool in_wave = threadIdx.x < warpSize, leads = threadIdx.x == 0;
    for (int form = 0; form < (a.team == ROCSHMEM_TEAM_WORLD ? 16 : 8); form++) {
        int* const arrived = (int*)a.memory + form;
        for (int pe = 0; leads && pe < size; pe++) rocshmem_ctx_int_atomic_inc(ctx, arrived, pe);
        if (leads && form % 2) rocshmem_ctx_quiet(ctx);
        __syncthreads();
#define MEET(number, who, barrier, sync)    \
    if (form == number && who) barrier;     \
    if (form == number + 1 && who) sync;
        MEET(0, leads, rocshmem_ctx_barrier(ctx, a.team), rocshmem_ctx_sync(ctx, a.team))
        MEET(2, in_wave, rocshmem_ctx_barrier_wave(ctx, a.team), rocshmem_ctx_sync_wave(ctx, a.team))
        MEET(4, true, rocshmem_ctx_barrier_wg(ctx, a.team), rocshmem_ctx_sync_wg(ctx, a.team))
        MEET(6, true, rocshmem_barrier_wg(a.team), rocshmem_ctx_wg_team_sync(ctx, a.team))
        MEET(8, leads, rocshmem_barrier_all(), rocshmem_sync_all())
        MEET(10, in_wave, rocshmem_barrier_all_wave(), rocshmem_sync_all_wave())
        MEET(12, true, rocshmem_barrier_all_wg(), rocshmem_sync_all_wg())
        MEET(14, true, rocshmem_ctx_wg_barrier_all(ctx), rocshmem_wg_sync_all())
        __syncthreads();
        EXPECT(*arrived == size, form);
    }
    // ROCSHMEM_MAX_NUM_CONTEXTS is 2.
    rocshmem_ctx_t second, third;
    EXPECT(rocshmem_wg_ctx_create(0, &second) == 0 && rocshmem_wg_ctx_create(0, &third) != 0 && third == ROCSHMEM_CTX_INVALID, 0);
    rocshmem_wg_ctx_destroy(&second), rocshmem_wg_ctx_destroy(&ctx);
}

#define SPREADER(name, T)                                                                                      \
    APART void spread_##name(const Arena& a, int form, char* to, const char* from, int count, int root) {      \
        const int spelling = form % 3;                                                                         \
        if (form / 3 == 0) SPELLED(name, broadcast, (T*)to, (const T*)from, count, root);                      \
        if (form / 3 == 1) SPELLED(name, fcollect, (T*)to, (const T*)from, count);                             \
        if (form / 3 == 2) SPELLED(name, alltoall, (T*)to, (const T*)from, count);                             \
        if (form / 3 == 3) rocshmem_##name##_alltoall_wg(a.team, (T*)to, (const T*)from, count);               \
    }
RMA_TYPES(SPREADER)

#define ON_BYTES(name, ...)                                                                        \
    (form % 3 == 1 ? IN_WAVE(rocshmem_ctx_##name##mem_wave(ROCSHMEM_CTX_DEFAULT, a.team, __VA_ARGS__)) \
                   : rocshmem_ctx_##name##mem_wg(ROCSHMEM_CTX_DEFAULT, a.team, __VA_ARGS__))

// The type after the last is bytes.
APART void spread(const Arena& a, int type, int form, char* to, const char* from, int count, int root) {
#define SPREAD(name, T) if (type-- == 0) return spread_##name(a, form, to, from, count, root);
    RMA_TYPES(SPREAD)
    if (form < 3) ON_BYTES(broadcast, to, from, count, root);
    else if (form < 6) ON_BYTES(fcollect, to, from, count);
    else ON_BYTES(alltoall, to, from, count);
}

APART void try_spreads(const Arena& a, char* memory, int type) {
    const int me = rocshmem_team_my_pe(a.team), size = rocshmem_team_n_pes(a.team);
    for (int form = 0; form < 10; form++, memory += 16 << 10) {
        const int count = 97 + form, root = form % size, blocks = form < 3 ? 1 : size;
        const size_t bytes = count * size_of(type);
        spread(a, type, form, memory, a.memory, count, root);
        __syncthreads();
        for (int i = 0; i < blocks; i++)
            EXPECT(holds(memory + i * bytes, bytes, bytes + (i + 1 < blocks ? 0 : 64), in_world(a, form < 3 ? root : i), form < 6 ? 0 : me * bytes),
                   100 * type + form);
    }
}

extern "C" __global__ void spreads(Arena a) {
    if (a.team == ROCSHMEM_TEAM_INVALID) return;
    char* memory = a.memory;
    fill(memory, 16 << 10);
    for (int type = 0; type <= TYPES; type++) try_spreads(a, memory += 160 << 10, type);

    // Member i has 10 i + j elements for member j.
    const int me = rocshmem_team_my_pe(a.team), size = rocshmem_team_n_pes(a.team);
    size_t sent[MOST_PES], received[MOST_PES], starts[MOST_PES];
    for (int i = 0; i < size; i++) sent[i] = 10 * me + i, received[i] = 10 * i + me, starts[i] = 200 * i + me;
    rocshmem_int_alltoallv_wg(a.team, (int*)(memory += 160 << 10), received, starts, (int*)a.memory, sent, starts);
    for (int i = 0; i < size; i++) EXPECT(holds(memory + 4 * starts[i], 4 * received[i], 800, in_world(a, i), 4 * (200 * me + i)), i);
}

template <class T> static __device__ T operand(int pe, int index) {
    const int small = (pe * 5 + index * 3 + index / 7) % 7 - 2;
    return T(0.5f) == 0 ? T(small ? small : 1) : T((10 * small + 3 * pe + 1) / 7.0f);
}

// In the fixed tree.
template <class T> APART T expected(const Arena& a, int op, int index) {
    const int size = rocshmem_team_n_pes(a.team);
    T node[MOST_PES];
    for (int i = 0; i < size; i++) node[i] = operand<T>(in_world(a, i), index);
    for (int gap = 1; gap < size; gap *= 2)
        for (int i = 0; i + gap < size; i += 2 * gap) {
            const T x = node[i], y = node[i + gap];
            const T results[] = {T(x + y), x > y ? x : y, x < y ? x : y, T(x * y), T(long(x) & long(y)), T(long(x) | long(y)), T(long(x) ^ long(y))};
            node[i] = results[op];
        }
    return node[0];
}

#define REDUCE_WITH(prefix, operator) \
    if (op == operator) form < 3 ? SPELLED(prefix, reduce, to, from, count) : SPELLED(prefix, reduce_scatter, to, from, count);
#define REDUCER(name, T, ...)                                                                            \
    APART void reduce(const Arena& a, int op, int form, T* to, const T* from, int count) {               \
        const int spelling = form % 3;                                                                   \
        REDUCE_WITH(name##_sum, ROCSHMEM_SUM) REDUCE_WITH(name##_max, ROCSHMEM_MAX)                      \
        REDUCE_WITH(name##_min, ROCSHMEM_MIN) REDUCE_WITH(name##_prod, ROCSHMEM_PROD) __VA_ARGS__        \
    }
#define FLOAT_REDUCER(name, T) REDUCER(name, T, )
#define INTEGER_REDUCER(name, T) \
    REDUCER(name, T, REDUCE_WITH(name##_and, ROCSHMEM_AND) REDUCE_WITH(name##_or, ROCSHMEM_OR) REDUCE_WITH(name##_xor, ROCSHMEM_XOR))
#define REDUCED_INTEGERS(X) SIGNED(X) X(int8, int8_t) X(uint8, uint8_t) X(uint, unsigned)
FLOATS(FLOAT_REDUCER) HALVES(FLOAT_REDUCER) REDUCED_INTEGERS(INTEGER_REDUCER)

template <class T> APART void try_reductions(const Arena& a, int op) {
    const int me = rocshmem_team_my_pe(a.team), size = rocshmem_team_n_pes(a.team);
    for (int form = 0; form < 6; form++) {
        const bool scatters = form >= 3;
        const int count = form == 0 && op == ROCSHMEM_SUM ? 5003 : 1 + 29 * form;
        T *const from = (T*)a.memory + form % 2, *const to = form == 2 ? from : from + 8192;
        for (int i = threadIdx.x; i < count * (scatters ? size : 1); i += blockDim.x) from[i] = operand<T>(rocshmem_my_pe(), i);
        if (threadIdx.x == 0) to[count] = 99;
        __syncthreads();
        reduce(a, op, form, to, from, count);
        __syncthreads();
        for (int i = threadIdx.x; i <= count; i += blockDim.x)
            EXPECT(to[i] == (i < count ? expected<T>(a, op, scatters * me * count + i) : 99), 1000 * sizeof(T) + 10 * op + form);
        __syncthreads();
    }
}

// The bits of 2^exponent in a 16-bit float whose 1 is `one`, and whose fraction has `digits` bits.
static __device__ unsigned short power_of_two(int exponent, unsigned short one, int digits) { return one + exponent * (1 << digits); }

// Member 0 has 1 or -1, and each other member half a unit in its last place. A sum that was rounded at
// every step would lose those.
template <class T> APART void try_halves(const Arena& a, int op, unsigned short one, int digits) {
    const int me = rocshmem_team_my_pe(a.team), size = rocshmem_team_n_pes(a.team), others = size - 1;
    const unsigned short small = power_of_two(op == ROCSHMEM_PROD ? 1 : -1 - digits, one, digits);
    for (int form = 0; form < 6; form++) {
        const int count = 1 + 29 * form;
        unsigned short *const from = (unsigned short*)a.memory + form % 2, *const to = from + 8192;
        for (int i = threadIdx.x; i < count * (form >= 3 ? size : 1); i += blockDim.x) from[i] = (me ? small : one) | i % count % 2 << 15;
        __syncthreads();
        reduce(a, op, form, (T*)to, (const T*)from, count);
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const bool is_negative = i % 2, takes_small = others && (op == ROCSHMEM_MIN) != is_negative;
            unsigned short result = (takes_small ? small : one) | is_negative << 15;
            // A tie goes to the even neighbour.
            if (op == ROCSHMEM_SUM) result = (one + others / 2 + (others % 4 == 3)) | is_negative << 15;
            if (op == ROCSHMEM_PROD) result = power_of_two(others, one, digits) | (is_negative && size % 2) << 15;
            EXPECT(to[i] == result, 100 * digits + 10 * op + form);
        }
        __syncthreads();
    }
}

extern "C" __global__ void reductions(Arena a) {
    if (a.team == ROCSHMEM_TEAM_INVALID) return;
#define TRY_REDUCTIONS(name, T) try_reductions<T>(a, op);
#pragma unroll 1
    for (int op = ROCSHMEM_SUM; op <= ROCSHMEM_XOR; op++) {
        REDUCED_INTEGERS(TRY_REDUCTIONS)
        if (op < ROCSHMEM_AND) { FLOATS(TRY_REDUCTIONS) }
        if (op < ROCSHMEM_AND) try_halves<__half>(a, op, 0x3c00, 10), try_halves<__hip_bfloat16>(a, op, 0x3f80, 7);
    }
}
