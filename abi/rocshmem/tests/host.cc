// The host's calls, on ranks that a launcher has started. It never touches the heap itself, so that
// may be on a GPU.
//
//   host CASE

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <numeric>
#include <rocshmem/rocshmem.hpp>
#include <string>
#include <thread>
#include <vector>

using namespace rocshmem;

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "PE %d, line %d: %s\n", rocshmem_my_pe(), __LINE__, #condition), rocshmem_global_exit(2)

static int me, pes, left, right;
static const rocshmem_ctx_t CTX = ROCSHMEM_CTX_DEFAULT;

static void learn_place() { me = rocshmem_my_pe(), pes = rocshmem_n_pes(), left = (me + pes - 1) % pes, right = (me + 1) % pes; }

// `count` numbers from `first` on.
static std::vector<long> counting(long first, size_t count) {
    std::vector<long> values(count);
    return std::iota(values.begin(), values.end(), first), values;
}

static long* symmetric(const std::vector<long>& values) {
    long* const at = (long*)rocshmem_malloc(8 * values.size());
    rocshmem_long_put(at, values.data(), values.size(), me);
    return rocshmem_barrier_all(), at;
}

static std::vector<long> read(const long* at, size_t count, int pe = me) {
    std::vector<long> values(count);
    return rocshmem_long_get(values.data(), at, count, pe), values;
}

static void memory() {
    REQUIRE(!rocshmem_malloc(0) && !rocshmem_malloc(size_t(1) << 50) && !rocshmem_align(24, 8) && !rocshmem_calloc(SIZE_MAX / 2, 4));
    long* const used = symmetric(counting(1, 1000));
    void* const aligned = rocshmem_align(1 << 16, 1);
    REQUIRE(size_t(used) % 128 == 0 && size_t(aligned) % (1 << 16) == 0 && rocshmem_ptr(used, me) == used && !rocshmem_ptr(&me, right));
    rocshmem_free(used), rocshmem_free(aligned), rocshmem_free(nullptr);
    long* const zeros = (long*)rocshmem_calloc(1000, 8);
    REQUIRE(zeros == used && read(zeros, 1000, right) == std::vector<long>(1000));
    REQUIRE(!rocshmem_buffer_register_symmetric(&me, 4) && rocshmem_buffer_unregister_symmetric(&me) == ROCSHMEM_ERROR);
    rocshmem_free(zeros);
}

static void accesses() {
    constexpr size_t COUNT = 300001;
    long *const data = symmetric(counting(me, COUNT)), *const words = (long*)rocshmem_calloc(8, 8);
    REQUIRE(read(data, COUNT, right) == counting(right, COUNT));
    rocshmem_sync_all();
    rocshmem_ctx_t ctx;
    REQUIRE(rocshmem_ctx_create(0, &ctx) == 0 && rocshmem_ctx_my_pe(ctx) == me);
    rocshmem_ctx_long_put_signal(ctx, data, counting(-me, COUNT).data(), COUNT, (uint64_t*)words, 5, ROCSHMEM_SIGNAL_ADD, right);
    rocshmem_long_wait_until(words, ROCSHMEM_CMP_EQ, 5);
    REQUIRE(read(data, COUNT) == counting(-left, COUNT) && rocshmem_long_test(words, ROCSHMEM_CMP_GE, 5) && !rocshmem_long_test(words, ROCSHMEM_CMP_LT, 5));
    rocshmem_ctx_destroy(ctx);

    rocshmem_short_p((short*)(words + 1) + 1, -2, right);
    rocshmem_fence();
    REQUIRE(rocshmem_long_g(words + 1, right) == 0xfffe0000);
    REQUIRE(rocshmem_double_atomic_swap((double*)words + 2, 1.5, right) == 0 && rocshmem_double_atomic_fetch((double*)words + 2, right) == 1.5);
    uint32_t* const bits = (uint32_t*)(words + 3);
    REQUIRE(rocshmem_uint32_atomic_fetch_or(bits, 12, right) == 0 && rocshmem_uint32_atomic_fetch_xor(bits, 5, right) == 12);
    REQUIRE(rocshmem_uint32_atomic_fetch_and(bits, 3, right) == 9 && rocshmem_uint32_atomic_compare_swap(bits, 1, 7, right) == 1);
    for (int i = 0; i < 20; i++) rocshmem_long_atomic_add(words + 4, me + 1, 0);
    rocshmem_barrier_all();
    REQUIRE(rocshmem_uint32_g(bits, me) == 7 && rocshmem_long_atomic_fetch(words + 4, 0) == 10 * pes * (pes + 1));
    rocshmem_free(data), rocshmem_free(words);
}

static void collectives(rocshmem_team_t team, size_t count, long* from, long* to) {
    if (team == ROCSHMEM_TEAM_INVALID) return;
    const int size = rocshmem_team_n_pes(team), last = rocshmem_team_translate_pe(team, size - 1, ROCSHMEM_TEAM_WORLD);
    rocshmem_ctx_long_broadcast(CTX, team, to, from, count, size - 1);
    REQUIRE(read(to, count) == counting(last, count));
    REQUIRE(rocshmem_ctx_long_max_reduce(CTX, team, to, from + 1, count) == 0 && read(to, count) == counting(last + 1, count));
    REQUIRE(rocshmem_ctx_long_max_reduce_scatter(CTX, team, to, from, count) == 0);
    REQUIRE(read(to, count) == counting(last + rocshmem_team_my_pe(team) * count, count));
}

static void teams() {
    constexpr size_t COUNT = 20000;
    long *const from = symmetric(counting(me, pes * COUNT + 1)), *const to = symmetric(counting(0, COUNT));
    rocshmem_team_t even, inner, row, column, bad;
    for (int reuse = 0; reuse < 2; reuse++) {
        REQUIRE(rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, 0, 2, (pes + 1) / 2, nullptr, 0, &even) == 0);
        REQUIRE(rocshmem_team_my_pe(even) == (me % 2 ? -1 : me / 2));
        REQUIRE(rocshmem_team_split_strided(even, (pes - 1) / 2, 1, 1, nullptr, 0, &inner) == me % 2);
        REQUIRE(rocshmem_team_n_pes(inner) == (me == (pes - 1) / 2 * 2 ? 1 : -1));
        REQUIRE(rocshmem_team_split_2d(ROCSHMEM_TEAM_WORLD, 2, nullptr, 0, &row, nullptr, 0, &column) == 0);
        REQUIRE(rocshmem_team_my_pe(row) == me % 2 && rocshmem_team_my_pe(column) == me / 2);
        for (auto team : {ROCSHMEM_TEAM_WORLD, ROCSHMEM_TEAM_SHARED, even, inner, row, column}) {
            collectives(team, reuse ? COUNT : 3, from, to);
            rocshmem_team_destroy(team);
        }
    }
    REQUIRE(rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, 1, 1, pes, nullptr, 0, &bad) != 0 && bad == ROCSHMEM_TEAM_INVALID);
    if (me % 2 == 0) rocshmem_ctx_long_broadcast(CTX, to, from, 5, 0, 0, 1, (pes + 1) / 2, nullptr);
    REQUIRE(me % 2 || me == 0 || read(to, 5) == counting(0, 5));
    rocshmem_free(from), rocshmem_free(to);
}

// PE 0 has the first value, and every other PE the second.
template <class T, class Reduce> static bool reduces_to(T result, T first, T second, Reduce reduce) {
    const std::vector<T> values(37, me ? second : first);
    std::vector<T> results(37);
    T* const at = (T*)rocshmem_malloc(37 * sizeof(T));
    rocshmem_putmem(at, values.data(), 37 * sizeof(T), me);
    reduce(at);
    rocshmem_getmem(results.data(), at, 37 * sizeof(T), me);
    rocshmem_free(at);
    return results == std::vector<T>(37, result);
}
#define REDUCES_TO(name, Type, ...) \
    reduces_to(__VA_ARGS__, [](void* at) { rocshmem_ctx_##name##_reduce(CTX, ROCSHMEM_TEAM_WORLD, (Type*)at, (Type*)at, 37); })

// Each element type that the library tells apart. The 16-bit floats are incomplete here, so these are their bits.
static void types() {
    REQUIRE(REDUCES_TO(int8_min, int8_t, int8_t(-1), int8_t(1), int8_t(-1)) && REDUCES_TO(uint8_min, uint8_t, uint8_t(1), uint8_t(1), uint8_t(-1)));
    REQUIRE(REDUCES_TO(short_max, short, short(1), short(1), short(-1)) && REDUCES_TO(uint16_max, uint16_t, uint16_t(-1), uint16_t(1), uint16_t(-1)));
    REQUIRE(REDUCES_TO(int_min, int, -1, 1, -1) && REDUCES_TO(uint_min, unsigned, 1u, 1u, -1u));
    REQUIRE(REDUCES_TO(ptrdiff_max, ptrdiff_t, 1l, 1l, -1l) && REDUCES_TO(size_max, size_t, -1ul, 1ul, -1ul));
    REQUIRE(REDUCES_TO(float_max, float, -1.f, -1.f, -2.f) && REDUCES_TO(double_max, double, -1., -1., -2.));
    // 1, and half a unit in its last place from each other PE.
    const int units = (pes - 1) / 2 + ((pes - 1) % 4 == 3);
    REQUIRE(REDUCES_TO(half_sum, __half, uint16_t(0x3c00 + units), uint16_t(0x3c00), uint16_t(0x1000)));
    REQUIRE(REDUCES_TO(bfloat16_sum, __hip_bfloat16, uint16_t(0x3f80 + units), uint16_t(0x3f80), uint16_t(0x3b80)));
}

// A signal that follows on the stream tells the host that the work has run.
static void streams() {
    for (size_t count : {5, 40000}) {
        long *const from = symmetric(counting(me, pes * count)), *const to = (long*)rocshmem_calloc((pes + 5) * count, 8);
        uint64_t* const signals = (uint64_t*)rocshmem_calloc(2, 8);
        rocshmem_putmem_signal_on_stream(to, from, 8 * count, signals, 1, ROCSHMEM_SIGNAL_SET, right, nullptr);
        rocshmem_signal_wait_until_on_stream(signals, ROCSHMEM_CMP_EQ, 1, nullptr);
        rocshmem_putmem_on_stream(to + count, to, 8 * count, left, nullptr);
        rocshmem_getmem_on_stream(to + 2 * count, from, 8 * count, right, nullptr);
        rocshmem_quiet_on_stream(nullptr), rocshmem_sync_all_on_stream(nullptr);
        rocshmem_broadcastmem_on_stream(ROCSHMEM_TEAM_WORLD, to + 3 * count, from, 8 * count, pes - 1, nullptr);
        rocshmem_ctx_long_min_reduce_on_stream(CTX, ROCSHMEM_TEAM_WORLD, to + 4 * count, from, count, nullptr);
        rocshmem_alltoallmem_on_stream(ROCSHMEM_TEAM_WORLD, to + 5 * count, from, 8 * count, nullptr);
        rocshmem_barrier_all_on_stream(nullptr);
        rocshmem_signal_set_on_stream(signals + 1, 2, me, nullptr), rocshmem_signal_add_on_stream(signals + 1, 3, me, nullptr);
        rocshmem_uint64_wait_until(signals + 1, ROCSHMEM_CMP_EQ, 5);
        const long firsts[] = {left, me, right, pes - 1, 0};
        for (int i = 0; i < pes + 5; i++) REQUIRE(read(to + i * count, count) == counting(i < 5 ? firsts[i] : i - 5 + me * count, count));
        rocshmem_free(from), rocshmem_free(to), rocshmem_free(signals);
    }
}

// The job has the PEs that are `members`, in order.
static void has_members(const std::vector<long>& members, long own) {
    learn_place();
    REQUIRE(size_t(pes) == members.size() && members[me] == own);
    long* const name = symmetric({own});
    for (int pe = 0; pe < pes; pe++) REQUIRE(rocshmem_long_g(name, pe) == members[pe]);
}

static int join(rocshmem_uniqueid_t id, int rank, int size) {
    rocshmem_init_attr_t attr;
    return rocshmem_set_attr_uniqueid_args(rank, size, &id, &attr) || rocshmem_init_attr(ROCSHMEM_INIT_WITH_UNIQUEID, &attr);
}

// All PEs but the first start again, backwards. Then all do.
static void again() {
    const int rank = me, size = pes;
    rocshmem_uniqueid_t id;
    auto* const shared = (rocshmem_uniqueid_t*)rocshmem_malloc(sizeof id);
    REQUIRE(join(id, 0, 1) == ROCSHMEM_ERROR);
    if (rank == size - 1) {
        REQUIRE(rocshmem_get_uniqueid(&id) == 0);
        rocshmem_putmem(shared, &id, sizeof id, rank);
    }
    rocshmem_barrier_all();
    rocshmem_getmem(&id, shared, sizeof id, size - 1);
    rocshmem_finalize();
    if (rank > 0) {
        const std::vector<long> members = counting(1, size - 1);
        REQUIRE(join(id, size - 1 - rank, size - 1) == 0);
        has_members({members.rbegin(), members.rend()}, rank);
        rocshmem_finalize();
    }
    rocshmem_init();
    has_members(counting(0, size), rank);
}

#ifdef MPI_VERSION
// Odd and even ranks are two jobs: first by unique ids, and then by communicators.
static void halves() {
    int rank, size;
    MPI_Comm half;
    MPI_Init(nullptr, nullptr), MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    std::vector<long> members;
    for (int other = rank % 2; other < size; other += 2) members.push_back(other);
    rocshmem_uniqueid_t id;
    REQUIRE(rank > 1 || rocshmem_get_uniqueid(&id) == 0);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, half);
    REQUIRE(join(id, rank / 2, members.size()) == 0);
    has_members(members, rank), rocshmem_finalize();
    rocshmem_init_attr_t attr{0, 0, {}, &half};
    REQUIRE(rocshmem_init_attr(ROCSHMEM_INIT_WITH_MPI_COMM, &attr) == 0);
    has_members(members, rank), rocshmem_finalize();
    rocshmem_init();
    has_members(counting(0, size), rank), rocshmem_finalize();
    MPI_Finalize();
}
#endif

// PE 1 goes wrong, or only seems to, and the others do their part.
static void goes_wrong(const std::string& how) {
    long* const word = (long*)rocshmem_calloc(4, 8);
    const bool is_odd = me == 1;
    if (how == "malloc_or_barrier") is_odd ? (void)rocshmem_malloc(8) : rocshmem_barrier_all();
    if (how == "count") rocshmem_ctx_long_broadcast(CTX, ROCSHMEM_TEAM_WORLD, word, word + 2, 1 + is_odd, 0);
    if (how == "dies" && is_odd) usleep(200000), _exit(0);
    if (how == "fails" && is_odd) exit(5);
    if (how == "dies" || how == "fails") printf("this line is still in stdout's buffer\n"), sleep(600);
    if (how == "slow_pe" && is_odd) sleep(1), rocshmem_long_p(word, 1, 0);
    if (how == "own_thread" && me == 0) std::thread([=] { sleep(1), rocshmem_long_p(word, 1, 0); }).detach();
    if ((how == "wait" || how == "slow_pe" || how == "own_thread") && me == 0) rocshmem_long_wait_until(word, ROCSHMEM_CMP_NE, 0);
    if (how == "slow_unmap" && is_odd) setenv("SIMULATED_UNMAP_MS", "500", 1);
}

// The second start is by a unique id, and only then has PE 1 a bad setting.
static int refuses_an_id() {
    rocshmem_uniqueid_t id;
    auto* const shared = (rocshmem_uniqueid_t*)rocshmem_malloc(sizeof id);
    REQUIRE(me != 0 || rocshmem_get_uniqueid(&id) == 0);
    for (int pe = 0; me == 0 && pe < pes; pe++) rocshmem_putmem(shared, &id, sizeof id, pe);
    rocshmem_barrier_all();
    rocshmem_getmem(&id, shared, sizeof id, me);
    rocshmem_finalize();
    if (me == 1) setenv("ROCSHMEM_BOOTSTRAP_TIMEOUT", "soon", 1);
    const int status = join(id, me, pes);
    // Only the id's maker can tell a PE that comes late.
    if (me == 0) sleep(3);
    return status == ROCSHMEM_ERROR ? 0 : 2;
}

int main(int, char** argv) {
    const std::string name = argv[1];
    setenv("ROCSHMEM_HEAP_SIZE", "16M", 0);
#ifdef MPI_VERSION
    if (name == "halves") return halves(), 0;
#endif
    if (name == "alone") {
        rocshmem_uniqueid_t id;
        return rocshmem_get_uniqueid(&id) || join(id, 0, 2);
    }
    if (name == "early") rocshmem_barrier_all();
    learn_place();
    if (name == "beside_a_runtime") REQUIRE(dlopen("libamdhip64.so.7", RTLD_NOW));
    // What a file with kernels does when the program is loaded.
    if (name == "with_kernels") allfold_rocshmem_register_module(detail::LAYOUT, [](const detail::State*) {});
    if (name == "refuses") {
        rocshmem_init_attr_t attr{};
        if (me == 1) setenv("ROCSHMEM_BOOTSTRAP_TIMEOUT", "soon", 1);
        return rocshmem_init_attr(ROCSHMEM_INIT_WITH_MPI_COMM, &attr) == ROCSHMEM_ERROR ? 0 : 2;
    }
    rocshmem_init();
    REQUIRE(me == rocshmem_my_pe() && pes == rocshmem_n_pes());
    if (name == "all") memory(), accesses(), teams(), types(), streams(), again();
    if (name == "refuses_an_id") return refuses_an_id();
    if (name != "all") goes_wrong(name);
    if (name == "exit" && me == 1) rocshmem_global_exit(7);
    if (name == "stray") rocshmem_putmem(rocshmem_malloc(4), &me, 4, pes);
    if (name == "uneven") rocshmem_malloc(100 + me);
    rocshmem_finalize();
}
