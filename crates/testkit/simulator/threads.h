// Lets a CPU run kernels. Each block is a thread, and each of its threads a fiber that runs until it waits.
// Fibers switch by _longjmp, since swapcontext makes a system call.

#include <sched.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <memory>

#define __device__
#define __global__
#define __shared__ static thread_local

struct Index {
    unsigned x, y, z;
};
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

struct Fibers {
    static constexpr unsigned MOST = 128, STACK = 64 << 10;
    ucontext_t start;
    jmp_buf scheduler, fibers[MOST];
    bool begun[MOST] = {}, ended[MOST] = {};
    unsigned live, arrived = 0, barriers = 0, awaits = 0;
    bool vote = true, verdict = true, spins = false;
    void (*kernel)(const void*);
    const void* arguments;
    char stacks[MOST][STACK];

    void pass() {
        if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
    }
};
static thread_local Fibers* running;

// Runs the fiber of threadIdx until it passes or ends.
static void resume(Fibers& all) {
    if (_setjmp(all.scheduler)) return;
    if (all.begun[threadIdx.x]) _longjmp(all.fibers[threadIdx.x], 1);
    all.begun[threadIdx.x] = true, all.start.uc_stack = {all.stacks[threadIdx.x], 0, Fibers::STACK};
    makecontext(&all.start, [] {
        running->kernel(running->arguments);
        running->ended[threadIdx.x] = true, running->live--, running->pass();
    }, 0);
    setcontext(&all.start);
}

// Returns whether every thread has called await_previous_kernel before the first barrier.
static bool run_block(void (*kernel)(const void*), const void* arguments, unsigned block, unsigned blocks, unsigned threads) {
    const std::unique_ptr<Fibers> all(running = new Fibers);
    all->kernel = kernel, all->arguments = arguments, all->live = threads;
    blockIdx.x = block, blockDim = {threads, 1, 1}, gridDim = {blocks, 1, 1};
    getcontext(&all->start), all->start.uc_link = nullptr;
    // The order of the fibers alternates, which exposes a missing barrier from either side.
    for (unsigned turn = block; all->live; turn++) {
        for (unsigned t = 0; t < threads; t++) {
            threadIdx.x = turn % 2 ? threads - 1 - t : t;
            if (!all->ended[threadIdx.x]) resume(*all);
        }
        if (all->spins) sched_yield(), all->spins = false;
    }
    return all->awaits == threads;
}

inline bool __syncthreads_and(bool vote) {
    Fibers& all = *running;
    const unsigned barrier = all.barriers;
    all.vote &= vote, all.arrived++;
    while (all.barriers == barrier && all.arrived < all.live) all.pass();
    if (all.barriers == barrier) all.verdict = all.vote, all.vote = true, all.arrived = 0, all.barriers++;
    return all.verdict;
}
inline void __syncthreads() { __syncthreads_and(true); }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST); }
inline unsigned atomicOr(unsigned* at, unsigned value) { return __atomic_fetch_or(at, value, __ATOMIC_SEQ_CST); }

// The last section of portable.h. With waves.h, that file's own section for AMD runs instead.
#ifndef __HIPCC_RTC__

#define PORTABLE_SIMULATED
#define PARAMETER const
#define BOUNDS(threads, blocks)

template <class T> T load_relaxed(const T* at) {
    if constexpr (sizeof(T) == 16) return {load_relaxed(&at->low), load_relaxed(&at->high)};
    else return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}
template <class T> void store_relaxed(T* at, T value) {
    if constexpr (sizeof(T) == 16) store_relaxed(&at->high, value.high), store_relaxed(&at->low, value.low);
    else __atomic_store_n(at, value, __ATOMIC_RELEASE);
}
template <class T> T load_acquire(const T* at) { return load_relaxed(at); }
template <class T> T load_once(const T* at) { return *at; }
template <class T> void store_once(T* at, T value) { *at = value; }
inline void fence(bool) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void barrier_before_release() { __syncthreads(); }
inline bool barrier_after_acquire(bool vote) { return __syncthreads_and(vote); }
inline void await_previous_kernel() { running->awaits += running->barriers == 0; }
inline void relax() { running->spins = true, running->pass(); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

#endif

// What the driver finds under a kernel's name, with `_entry` appended.
struct Entry {
    size_t argument_bytes;
    bool (*run)(const void* arguments, unsigned block, unsigned blocks, unsigned threads);
};

template <auto KERNEL, class Arguments> constexpr Entry entry_of(void (*)(Arguments)) {
    return {sizeof(Arguments), [](const void* arguments, unsigned block, unsigned blocks, unsigned threads) {
        return run_block([](const void* bytes) {
            Arguments copy;
            memcpy(&copy, bytes, sizeof copy);
            KERNEL(copy);
        }, arguments, block, blocks, threads);
    }};
}
