// Kernels that check themselves. Each PE works on its right neighbour, and every case has fresh zeros.

#include <rocshmem/rocshmem.hpp>

#include "arena.hpp"

// A run-time compiler may have no headers for these, and the tests need only their bits.
#if defined(__CUDACC__) && !defined(__CUDACC_RTC__) && !defined(__HIP__)
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#else
#if defined(__CUDACC_RTC__)
#define __hip_bfloat16 __nv_bfloat16
#endif
#if !defined(HIP_INCLUDE_HIP_AMD_DETAIL_HIP_FP16_H)
struct __half {
    unsigned short bits;
};
#endif
#if !defined(_HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_)
struct __hip_bfloat16 {
    unsigned short bits;
};
#endif
#endif

using namespace rocshmem;

#define EXPECT(condition, detail) \
    if (!(condition)) a.failure[0] = __LINE__, a.failure[1] = (detail)
#define APART static __device__ __attribute__((noinline))

// The types of rocSHMEM's tables.
#define FLOATS(X) X(float, float) X(double, double)
#define SIGNED(X) X(short, short) X(int, int) X(long, long) X(longlong, long long)
#define UNSIGNED(X) X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long)
#define WAIT_TYPES(X) FLOATS(X) SIGNED(X) UNSIGNED(X) X(char, char) X(schar, signed char) X(uchar, unsigned char) X(ushort, unsigned short)
// Of the types that newer releases add, one of each kind.
#define RMA_TYPES(X) WAIT_TYPES(X) X(ptrdiff, ptrdiff_t) HALVES(X)
#define HALVES(X) X(half, __half) X(bfloat16, __hip_bfloat16)
#define BITWISE_TYPES(X) UNSIGNED(X) X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define AMO_TYPES(X) BITWISE_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)

static __device__ int right() { return (rocshmem_my_pe() + 1) % rocshmem_n_pes(); }
static __device__ int left() { return (rocshmem_my_pe() + rocshmem_n_pes() - 1) % rocshmem_n_pes(); }
// Never 0.
static __device__ char pattern(int pe, size_t index) { return 1 + (index * 7 + index / 251 + pe * 31) % 101; }

APART void fill(char* at, size_t bytes) {
    for (size_t i = threadIdx.x; i < bytes; i += blockDim.x) at[i] = pattern(rocshmem_my_pe(), i);
    __syncthreads();
}

// Whether `room` bytes hold the pattern of `pe` from `first` on, and zeros after `bytes`.
APART bool holds(const char* at, size_t bytes, size_t room, int pe, size_t first = 0) {
    bool same = true;
    for (size_t i = threadIdx.x; i < room; i += blockDim.x) same &= at[i] == (i < bytes ? pattern(pe, first + i) : 0);
    return __syncthreads_and(same);
}

// Put, put with a signal and get: with and without _nbi, in three scopes, with and without a context.

#define TWINS(name, ...)                                            \
    if (form-- == 0) return rocshmem_##name(__VA_ARGS__, pe);       \
    if (form-- == 0) return rocshmem_ctx_##name(ctx, __VA_ARGS__, pe);
#define SCOPES(name, ...) TWINS(name, __VA_ARGS__) TWINS(name##_wave, __VA_ARGS__) TWINS(name##_wg, __VA_ARGS__)
#define FORMS(name, ...) SCOPES(name, (T*)to, (const T*)from, __VA_ARGS__) SCOPES(name##_nbi, (T*)to, (const T*)from, __VA_ARGS__)
#define MOVER(put, get, Type)                                                                                          \
    APART void move_##put(int form, rocshmem_ctx_t ctx, char* to, const char* from, size_t count, uint64_t* signal, int pe) { \
        using T = Type;                                                                                                \
        FORMS(put, count) FORMS(put##_signal, count, signal, 3, ROCSHMEM_SIGNAL_ADD) FORMS(get, count)                 \
    }
#define TYPED_MOVER(name, T) MOVER(name##_put, name##_get, T)
RMA_TYPES(TYPED_MOVER)
MOVER(putmem, getmem, void)

// Types are counted in the order of their table.
#define SIZE_OF(name, T) if (type-- == 0) return sizeof(T);
static __device__ size_t size_of(int type) { RMA_TYPES(SIZE_OF) return 1; }
constexpr int TYPES = 16;

APART void move(int type, int form, rocshmem_ctx_t ctx, char* to, const char* from, size_t count, uint64_t* signal) {
#define MOVE(name, T) if (type-- == 0) return move_##name##_put(form, ctx, to, from, count, signal, right());
    RMA_TYPES(MOVE) move_putmem(form, ctx, to, from, count, signal, right());
}

APART void try_forms(const Arena& a, int type, rocshmem_ctx_t ctx) {
    char* const memory = a.memory + (type + 1) * (160 << 10);
    const size_t size = size_of(type);
    constexpr int FORM_COUNT = 36, ROOM = 4096;
    uint64_t* const signals = (uint64_t*)memory;
    for (int verifies = 0; verifies < 2; verifies++) {
        for (int form = 0; form < FORM_COUNT; form++) {
            const int scope = form / 2 % 3, width = scope == 0 ? 1 : scope == 1 ? warpSize : blockDim.x;
            const size_t count = scope == 0 ? 1 + form / 6 % 3 : 50 * scope + form, start = threadIdx.x / width * count * size;
            const size_t callers = (blockDim.x + width - 1) / width;
            char* const to = memory + ROOM * (1 + form) + form % 5 * size;
            if (!verifies) move(type, form, ctx, to + start, a.memory + start, count, signals + form);
            else EXPECT(holds(to, callers * count * size, ROOM - 64, form < 24 ? left() : right()), 100 * type + form);
            if (verifies) EXPECT(rocshmem_signal_fetch(signals + form) == (form / 12 == 1 ? 3 * callers : 0), form);
        }
        rocshmem_ctx_quiet(ctx);
        rocshmem_barrier_all_wg();
    }
}

extern "C" __global__ void moves(Arena a) {
    __shared__ rocshmem_ctx_t ctx;
    rocshmem_wg_init();
    EXPECT(rocshmem_wg_ctx_create(ROCSHMEM_CTX_WG_PRIVATE, &ctx) == 0 && ctx != ROCSHMEM_CTX_INVALID, 0);
    fill(a.memory, 4096);
    rocshmem_sync_all_wg();
    for (int type = 0; type <= TYPES; type++) try_forms(a, type, ctx);
    rocshmem_wg_ctx_destroy(&ctx);
    rocshmem_wg_finalize();
}

// More than one request holds, at every kind of alignment.
extern "C" __global__ void large_moves(Arena a) {
    constexpr size_t ROOM = 600 << 10;
    fill(a.memory, ROOM);
    rocshmem_sync_all_wg();
    for (int skew = 0; skew < 3; skew++) {
        const size_t bytes = ROOM - 1000 - 4 * skew / 3, first = skew == 2 ? 5 : 0;
        char *put = a.memory + (1 + 2 * skew) * ROOM + (skew ? 5 : 0), *got = put + ROOM;
        rocshmem_putmem_wg(put, a.memory + first, bytes, right());
        if (skew == 1) rocshmem_getmem_wg(got, a.memory + first, bytes, right());
        else rocshmem_getmem_nbi_wg(got, a.memory + first, bytes, right()), rocshmem_quiet();
        EXPECT(holds(got, bytes, bytes + 64, right(), first), skew);
        rocshmem_barrier_all_wg();
        EXPECT(holds(put, bytes, bytes + 64, left(), first), skew);
    }
    // As a program makes a context of what rocshmem_get_device_ctx gives.
    const rocshmem_ctx_t made{a.device_ctx, nullptr};
    EXPECT(rocshmem_ctx_my_pe(made) == rocshmem_my_pe() && rocshmem_ctx_char_g(made, a.memory, right()) == pattern(right(), 0), 0);
    const char* const theirs = (char*)rocshmem_ptr(a.memory, right());
    EXPECT(theirs ? holds(theirs, 100, 100, right()) : a.is_remote, 0);
}

// Words: one thread for each type, and another with a context.

#define CALL(name, ...) (threadIdx.x % 2 ? rocshmem_ctx_##name(ROCSHMEM_CTX_DEFAULT, __VA_ARGS__, right()) : rocshmem_##name(__VA_ARGS__, right()))
#define SILENTLY(name, ...) (CALL(name, __VA_ARGS__), rocshmem_fence())
#define ON_WORD(family, name, Type, ...)                                   \
    APART void family##_##name(const Arena& a, char* memory) {             \
        using T = Type;                                                    \
        T* const word = (T*)memory + 1;                                    \
        EXPECT((__VA_ARGS__), sizeof(T));                                  \
        EXPECT(CALL(char_g, (char*)word - 1) == 0 && CALL(char_g, (char*)(word + 1)) == 0, sizeof(T)); \
    }
#define SINGLE(name, Type) ON_WORD(single, name, Type, SILENTLY(name##_p, word, T(-3)), CALL(name##_g, word) == T(-3))
#define EXTENDED(name, Type)                                                                                 \
    ON_WORD(extended, name, Type, SILENTLY(name##_atomic_set, word, T(2.5f)),                          \
            CALL(name##_atomic_swap, word, T(-9)) == T(2.5f) && CALL(name##_atomic_fetch, word) == T(-9))
#define STANDARD(name, Type)                                                                                 \
    ON_WORD(standard, name, Type, SILENTLY(name##_atomic_add, word, T(-2)), SILENTLY(name##_atomic_inc, word),  \
            CALL(name##_atomic_fetch_inc, word) == T(-1) && CALL(name##_atomic_fetch_add, word, 7) == 0 &&   \
            CALL(name##_atomic_compare_swap, word, 6, 1) == 7 && CALL(name##_atomic_compare_swap, word, 7, 2) == 7 && \
            CALL(name##_atomic_fetch, word) == 2)
#define BITWISE(name, Type)                                                                                  \
    ON_WORD(bitwise, name, Type, SILENTLY(name##_atomic_or, word, T(~3)), SILENTLY(name##_atomic_xor, word, 6), \
            SILENTLY(name##_atomic_and, word, T(~9)), CALL(name##_atomic_fetch_or, word, 3) == T(~13) &&     \
            CALL(name##_atomic_fetch_xor, word, 5) == T(~12) && CALL(name##_atomic_fetch_and, word, 15) == T(~9) && \
            CALL(name##_atomic_fetch, word) == 6)
#define SINGLE_HALF(name, Type)                                                                              \
    ON_WORD(single, name, Type, SILENTLY(name##_p, word, detail::same_bits<T>(short(0x3c01))),               \
            detail::same_bits<short>(CALL(name##_g, word)) == 0x3c01 && CALL(short_g, (short*)word) == 0x3c01)
HALVES(SINGLE_HALF) WAIT_TYPES(SINGLE) FLOATS(EXTENDED) AMO_TYPES(EXTENDED) AMO_TYPES(STANDARD) BITWISE_TYPES(BITWISE)

extern "C" __global__ void words(Arena a) {
    unsigned sequence = 0;
#define IN_TURN(function) \
    if (sequence++ % (blockDim.x / 2) == threadIdx.x / 2) function(a, a.memory + 64 * sequence + 32 * (threadIdx.x % 2));
#define TRY_SINGLE(name, T) IN_TURN(single_##name)
#define TRY_EXTENDED(name, T) IN_TURN(extended_##name)
#define TRY_STANDARD(name, T) IN_TURN(standard_##name)
#define TRY_BITWISE(name, T) IN_TURN(bitwise_##name)
    HALVES(TRY_SINGLE) WAIT_TYPES(TRY_SINGLE) FLOATS(TRY_EXTENDED) AMO_TYPES(TRY_EXTENDED) AMO_TYPES(TRY_STANDARD) BITWISE_TYPES(TRY_BITWISE)
}

// Every thread of every PE updates the words of PE 0, whose own kernel does so too and then waits.
extern "C" __global__ void contention(Arena a) {
    constexpr int REPEATS = 4;
    int *const tickets = (int*)a.memory, *const swapped = tickets + 1, *const finished = tickets + 2, *const seen = tickets + 3;
    const int blocks = rocshmem_n_pes() * gridDim.x, threads = blocks * blockDim.x;
    for (int repeat = 0; repeat < REPEATS; repeat++) rocshmem_int_atomic_inc(seen + rocshmem_int_atomic_fetch_inc(tickets, 0) % (REPEATS * threads), 0);
    for (int expected = -1, old = 0; threadIdx.x == 0 && old != expected && !rocshmem_int_test(swapped, ROCSHMEM_CMP_LT, 0);)
        expected = old, old = rocshmem_int_atomic_compare_swap(swapped, expected, expected + 1, 0);
    rocshmem_fence();
    rocshmem_int_atomic_inc(finished, 0);
    if (rocshmem_my_pe() != 0) return;
    rocshmem_int_wait_until(finished, ROCSHMEM_CMP_EQ, threads);
    EXPECT(*tickets == REPEATS * threads && *swapped == blocks, *swapped);
    for (int i = threadIdx.x; i < REPEATS * threads; i += blockDim.x) EXPECT(seen[i] == 1, i);
}

// Waits, on four words that become 1, 2, 0 and 4.

#define WAITS(name, Type)                                                                                               \
    APART void waits_##name(const Arena& a, char* memory) {                                                             \
        using T = Type;                                                                                                 \
        T *const at = (T*)memory, values[4] = {1, 2, 0, 4}, others[4] = {9, 9, 9, 4};                                   \
        const int third[4] = {0, 0, 1, 0}, all[4] = {1, 1, 1, 1};                                                       \
        size_t found[4];                                                                                                \
        rocshmem_##name##_put(at, values, 4, right());                                                                  \
        rocshmem_##name##_wait_until(at, ROCSHMEM_CMP_NE, 0);                                                           \
        rocshmem_##name##_wait_until_all(at, 4, third, ROCSHMEM_CMP_GT, 0);                                             \
        rocshmem_##name##_wait_until_all_vector(at, 4, nullptr, ROCSHMEM_CMP_EQ, values);                               \
        for (int i = 0; i < 18; i++) /* EQ, NE, GT, GE, LT and LE, of 2 with 1, 2 and 3. */                             \
            EXPECT(rocshmem_##name##_test(at + 1, i / 3, T(1 + i % 3)) == (0643152 >> i & 1), i);                       \
        EXPECT(rocshmem_##name##_wait_until_any(at, 4, third, ROCSHMEM_CMP_GE, 3) == 3, 0);                             \
        EXPECT(rocshmem_##name##_wait_until_any(at, 4, all, ROCSHMEM_CMP_EQ, 9) == ~size_t(0), 0);                      \
        EXPECT(rocshmem_##name##_wait_until_any_vector(at, 4, nullptr, ROCSHMEM_CMP_EQ, others) == 3, 0);               \
        EXPECT(rocshmem_##name##_wait_until_some(at, 4, found, third, ROCSHMEM_CMP_LE, 2) == 2 && found[1] == 1, 0);    \
        EXPECT(rocshmem_##name##_wait_until_some_vector(at, 4, found, third, ROCSHMEM_CMP_LT, others) == 2, 0);         \
    }
WAIT_TYPES(WAITS)

extern "C" __global__ void waits(Arena a) {
    char* memory = a.memory;
#define TRY_WAITS(name, T) waits_##name(a, memory += 64);
    if (threadIdx.x == 0) {
        WAIT_TYPES(TRY_WAITS)
        rocshmem_ulong_p((uint64_t*)a.memory, 5, right());
        rocshmem_ulong_wait_until((uint64_t*)a.memory, ROCSHMEM_CMP_EQ, 5);
    }
    EXPECT(rocshmem_signal_fetch_wg((uint64_t*)a.memory) == 5 && rocshmem_signal_fetch_wave((uint64_t*)a.memory) == 5, 0);
}

// Each block streams messages to its twin, which reads them with plain loads as soon as it sees the signal.
extern "C" __global__ void stress(Arena a) {
    constexpr unsigned MOST = 5000;
    uint64_t *const signal = (uint64_t*)a.memory + blockIdx.x * (2 * MOST + 64), *const receipt = signal + 32;
    uint64_t *const inbox = signal + 64, *const outbox = inbox + MOST;
    for (uint64_t round = 1; round <= a.rounds; round++) {
        const unsigned count = round % 32 == 2 ? MOST : 1 + round * 37 % 300;
        for (unsigned i = threadIdx.x; i < count; i += blockDim.x) outbox[i] = round << 32 | rocshmem_my_pe() << 16 | i;
        if (threadIdx.x == 0) rocshmem_ulong_wait_until(receipt, ROCSHMEM_CMP_EQ, round - 1);
        __syncthreads();
        if (round % 4 == 0 && threadIdx.x == 0) rocshmem_ulong_put_signal(inbox, outbox, count, signal, 1, ROCSHMEM_SIGNAL_ADD, right());
        if (round % 4 == 1 && threadIdx.x < warpSize) rocshmem_ulong_put_signal_wave(inbox, outbox, count, signal, round, ROCSHMEM_SIGNAL_SET, right());
        if (round % 4 == 2) rocshmem_ulong_put_signal_nbi_wg(inbox, outbox, count, signal, round, ROCSHMEM_SIGNAL_SET, right());
        if (round % 4 == 3) {
            for (unsigned i = threadIdx.x; i < count; i += blockDim.x) rocshmem_ulong_p(inbox + i, outbox[i], right());
            rocshmem_fence();
            __syncthreads();
            if (threadIdx.x == 0) rocshmem_ulong_atomic_inc(signal, right());
        }
        if (threadIdx.x == 0 && round % 5) rocshmem_ulong_wait_until(signal, ROCSHMEM_CMP_EQ, round);
        while (threadIdx.x == 0 && rocshmem_signal_fetch(signal) != round) detail::device::sleep_briefly();
        __syncthreads();
        for (unsigned i = threadIdx.x; i < count; i += blockDim.x) EXPECT(inbox[i] == (round << 32 | left() << 16 | i), round);
        __syncthreads();
        if (threadIdx.x == 0) rocshmem_ulong_atomic_set(receipt, round, left());
    }
}

// Every block waits for the host of PE 1, which puts 1000 bytes of ones and then adds 1 to the signal.
extern "C" __global__ void fills(Arena a) {
    if (threadIdx.x == 0) rocshmem_ulong_wait_until((uint64_t*)a.memory, ROCSHMEM_CMP_EQ, 1);
    __syncthreads();
    for (int i = threadIdx.x; i < 1064; i += blockDim.x) EXPECT(a.memory[64 + i] == (i < 1000), i);
}

#include "collective_cases.hpp"

// These never end, since the job fails.

extern "C" __global__ void waits_for_ever(Arena a) {
    size_t found;
    rocshmem_int_wait_until((int*)a.memory, ROCSHMEM_CMP_EQ, 1);
    rocshmem_int_wait_until_some((int*)a.memory, 1, &found, nullptr, ROCSHMEM_CMP_EQ, 1);
    while (!rocshmem_int_test((int*)a.memory, ROCSHMEM_CMP_EQ, 1)) {}
    for (int i = 0; i < 1000; i++) rocshmem_int_atomic_fetch_inc((int*)a.memory, right());
    rocshmem_barrier_all_wg();
}

// Once its wait has been ended, it runs for about half a second more, and then sets `failure`.
extern "C" __global__ void ends_slowly(Arena a) {
    using rocshmem::detail::device::tick;
    rocshmem_int_wait_until((int*)a.memory, ROCSHMEM_CMP_EQ, 1);
    for (const unsigned start = tick(); tick() - start < 1500;) {}
    *a.failure = 1;
}

extern "C" __global__ void awaits_a_barrier(Arena) { rocshmem_barrier_all_wg(); }

extern "C" __global__ void disagrees(Arena a) {
    rocshmem_ctx_int_sum_reduce_wg(ROCSHMEM_CTX_DEFAULT, a.team, (int*)a.memory, (int*)a.memory, 10 + rocshmem_my_pe());
}

extern "C" __global__ void strays(Arena a) {
    if (rocshmem_my_pe() == 1) rocshmem_int_p((int*)a.memory, 1, 7);
    rocshmem_barrier_all_wg();
}

// Translating a PE that is not in a team gives this number.
extern "C" __global__ void strays_below(Arena a) {
    if (rocshmem_my_pe() == 1) rocshmem_int_atomic_add((int*)a.memory, 1, -1);
    rocshmem_barrier_all_wg();
}
