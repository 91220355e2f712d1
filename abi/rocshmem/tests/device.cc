// Runs the kernels of cases.hpp, on at most MOST_PES ranks that a launcher has started.
//
//   device CASE [ROUNDS [IMAGE]]
//
// nvcc and clang compile the kernels in. Built by any other compiler, it loads them from IMAGE through
// the CUDA driver or the HIP runtime. CASE is `all`, `contends`, `fills`, or one of the ways in `main` to fail the job.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "PE %d, line %d: %s\n", rocshmem_my_pe(), __LINE__, #condition), rocshmem_global_exit(2)

#if defined(__CUDACC__) || defined(__HIP__)

#include <hip/hip_runtime.h>

#include "cases.hpp"

constexpr unsigned THREADS = 112, BLOCKS = 8;
#define LAUNCH(name, blocks, arena) name<<<blocks, THREADS>>>(arena)

void count_in_second_unit(int* total);
#ifdef RELOCATABLE
__device__ int pes_in_second_unit();
#else
static __device__ int pes_in_second_unit() { return rocshmem_n_pes(); }
#endif
static __global__ void subtract(int* total) { rocshmem_int_atomic_add(total, -pes_in_second_unit(), 0); }

static void synchronize() { REQUIRE(hipDeviceSynchronize() == hipSuccess && hipGetLastError() == hipSuccess); }

static void start(const char*) {
    int gpus;
    REQUIRE(hipGetDeviceCount(&gpus) == hipSuccess && hipSetDevice(rocshmem_my_pe() % gpus) == hipSuccess);
    rocshmem_init();
    int* const total = (int*)rocshmem_calloc(1, sizeof(int));
    count_in_second_unit(total), count_in_second_unit(total);
    if (rocshmem_my_pe() == 0) subtract<<<1, 1>>>(total);
    synchronize();
    rocshmem_barrier_all();
    REQUIRE(rocshmem_int_g(total, 0) == rocshmem_n_pes());
}

#else

#include <rocshmem/rocshmem.hpp>

#include "arena.hpp"

using namespace rocshmem;

constexpr unsigned BLOCKS = 2;
#define LAUNCH(name, blocks, arena) launch(#name, blocks, arena)

static void *runtime, *module;
static bool is_hip;

// Calls the function that has one of the two names.
template <class... A> static int try_to_drive(const char* in_cuda, const char* in_hip, A... arguments) {
    return runtime ? ((int (*)(A...))dlsym(runtime, is_hip ? in_hip : in_cuda))(arguments...) : -1;
}
template <class... A> static void drive(A... arguments) { REQUIRE(try_to_drive(arguments...) == 0); }

// On the simulator a block's last wave is short, whether waves have 16 lanes or 64.
static void launch(const char* name, unsigned blocks, Arena arena) {
    void *kernel, *arguments[] = {&arena};
    drive("cuModuleGetFunction", "hipModuleGetFunction", &kernel, module, name);
    drive("cuLaunchKernel", "hipModuleLaunchKernel", kernel, blocks, 1, 1, is_hip ? 112 : 40, 1, 1, 0, (void*)0, arguments, (void*)0);
}

static void synchronize() { drive("cuCtxSynchronize", "hipDeviceSynchronize"); }

static void start(const char* path) {
    std::ifstream file(path);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    runtime = dlopen("libcuda.so.1", RTLD_NOW);
    is_hip = try_to_drive("cuInit", "", 0) != 0;
    if (is_hip && !(runtime = dlopen("libamdhip64.so.7", RTLD_NOW))) runtime = dlopen("libamdhip64.so", RTLD_NOW);
    int gpus;
    drive("cuDeviceGetCount", "hipGetDeviceCount", &gpus);
    if (is_hip) {
        drive("", "hipSetDevice", rocshmem_my_pe() % gpus);
    } else {
        void* context;
        drive("cuDevicePrimaryCtxRetain", "", &context, rocshmem_my_pe() % gpus), drive("cuCtxSetCurrent", "", context);
    }
    drive("cuModuleLoadData", "hipModuleLoadData", &module, image.data());
    rocshmem_init();
    REQUIRE(rocshmem_hipmodule_init(module) == ROCSHMEM_SUCCESS);
}

#endif

static unsigned rounds;

static Arena fresh(rocshmem_team_t team = ROCSHMEM_TEAM_WORLD) {
    char* const memory = (char*)rocshmem_calloc(1, ARENA_BYTES + 8);
    REQUIRE(memory);
    return {memory, (unsigned*)(memory + ARENA_BYTES), team, rocshmem_get_device_ctx(), rounds, rocshmem_query_backend_type() != BackendType::IPC_BACKEND};
}

// `arena`, with its `failure` in the file that MARKER names. Only a simulated GPU can write there.
static Arena with_marker(Arena arena) {
    void* const marker = mmap(nullptr, sizeof(unsigned), PROT_WRITE, MAP_SHARED, open(getenv("MARKER"), O_RDWR), 0);
    REQUIRE(marker != MAP_FAILED);
    arena.failure = (unsigned*)marker;
    return arena;
}

// The kernels are all queued at once, and requests must get through while the host waits for the whole GPU.
static void all() {
    rocshmem_team_t odd;
    REQUIRE(rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, 1, 2, rocshmem_n_pes() / 2, nullptr, 0, &odd) == 0);
    std::vector<Arena> arenas;
    for (int i = 0; i < 6; i++) arenas.push_back(fresh());
    for (auto team : {ROCSHMEM_TEAM_WORLD, odd})
        for (int i = 0; i < 3; i++) arenas.push_back(fresh(team));
    arenas.push_back(fresh(ROCSHMEM_TEAM_SHARED));

    auto next = arenas.begin();
    LAUNCH(moves, 1, *next++), LAUNCH(large_moves, 1, *next++), LAUNCH(words, 1, *next++), LAUNCH(waits, 1, *next++);
    LAUNCH(contention, BLOCKS, *next++), LAUNCH(stress, BLOCKS, *next++);
    for (int i = 0; i < 2; i++) LAUNCH(barriers, 1, *next++), LAUNCH(spreads, 1, *next++), LAUNCH(reductions, 1, *next++);
    LAUNCH(barriers, 1, *next++);
    synchronize();
    rocshmem_barrier_all();

    bool passed = true;
    for (const Arena& arena : arenas) {
        unsigned failure[2];
        rocshmem_uint_get(failure, arena.failure, 2, rocshmem_my_pe());
        if (failure[0]) fprintf(stderr, "PE %d, launch %td: line %u (%u)\n", rocshmem_my_pe(), &arena - &arenas[0], failure[0], failure[1]);
        passed &= !failure[0];
    }
    REQUIRE(passed);
    rocshmem_team_destroy(odd);
}

// PE 0's grid has more blocks than a real GPU holds, and none ends before PE 1's requests have been applied.
static void fill_the_gpu(const Arena& arena) {
    if (rocshmem_my_pe() == 0) LAUNCH(fills, rounds > 1000 ? 20000 : BLOCKS, arena), synchronize();
    if (rocshmem_my_pe() == 1) {
        const std::vector<char> ones(1000, 1);
        std::vector<char> read_back(1000);
        usleep(300000);
        rocshmem_putmem(arena.memory + 64, ones.data(), 1000, 0);
        rocshmem_getmem(read_back.data(), arena.memory + 64, 1000, 0);
        REQUIRE(read_back == ones && rocshmem_ulong_atomic_fetch_inc((uint64_t*)arena.memory, 0) == 0);
    }
    rocshmem_barrier_all();
    REQUIRE(rocshmem_uint_g(arena.failure, 0) == 0);
}

int main(int argc, char** argv) {
    REQUIRE(argc > 1);
    const std::string name = argv[1];
    rounds = argc > 2 ? atoi(argv[2]) : 100;
    setenv("ROCSHMEM_MAX_NUM_CONTEXTS", "2", 1), setenv("ROCSHMEM_HEAP_SIZE", "80M", 1);
    start(argc > 3 ? argv[3] : "");
    REQUIRE(rocshmem_n_pes() >= 2 && rocshmem_n_pes() <= MOST_PES);
    const Arena arena = fresh();
    const bool is_absent = rocshmem_my_pe() == 1;
    if (name == "all") all();
    if (name == "fills") fill_the_gpu(arena);
    if (name == "contends") LAUNCH(contention, BLOCKS, arena), synchronize(), rocshmem_barrier_all();
    if (name == "contends") REQUIRE(rocshmem_uint_g(arena.failure, 0) == 0);
    if (name == "disagrees") LAUNCH(disagrees, 1, arena);
    if (name == "strays") LAUNCH(strays, 1, arena);
    if (name == "strays_below") LAUNCH(strays_below, 1, arena);
    if (name == "death" && !is_absent) LAUNCH(waits_for_ever, 1, arena);
    if (name == "death" && is_absent) usleep(200000), _exit(0);
    if (name == "slow_end" && !is_absent) LAUNCH(ends_slowly, 1, with_marker(arena));
    if (name == "slow_end" && is_absent) usleep(200000), _exit(atoi(getenv("STATUS")));
    if (name == "misaligned" && is_absent) LAUNCH(waits_for_ever, 1, arena);
    if (name == "misaligned" && !is_absent) usleep(200000), rocshmem_int_atomic_add((int*)(arena.memory + 1), 1, 1);
    if (name == "lateness" && !is_absent) LAUNCH(awaits_a_barrier, 1, arena);
    if (name == "lateness" && is_absent) sleep(20 * atoi(getenv("ALLFOLD_TIMEOUT")));  // The failure ends it.
    if ((name == "global_exit" || name == "exit") && !is_absent) LAUNCH(waits_for_ever, 1, arena);
    if (name == "global_exit" && is_absent) LAUNCH(waits_for_ever, 1, arena), rocshmem_global_exit(7);
    if (name == "exit" && is_absent) LAUNCH(waits_for_ever, 1, arena), exit(7);
    if (name == "death") printf("this line is still in stdout's buffer\n");
    synchronize();
    // The PE whose kernel waits says so.
    if (rocshmem_my_pe() == (name == "misaligned")) puts("the kernels have ended"), fflush(stdout);
    rocshmem_finalize();
}
