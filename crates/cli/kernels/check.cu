// What `allfold check` times from inside kernels, between the first rank and the last.

#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

struct Rally {
    // In the heap, each in a cache line of its own.
    uint64_t *flag, *ball, *wrong;
    uint64_t first, count;
    bool is_fenced;  // For `bare_flag`.
};

struct Flood {
    char* to;
    const char* from;
    uint64_t bytes;
};

// Sends the numbers from `first` on to the other end, which sends each back. One rank plays alone.
template <class Send, class Receive> __device__ void play(const Rally& rally, Send send, Receive receive) {
    const int me = rocshmem_my_pe(), other = rocshmem_n_pes() - 1 - me;
    for (uint64_t number = rally.first; number < rally.first + rally.count; number++) {
        if (me == 0) send(number, other);
        if (!receive(number)) return;
        if (me != 0) send(number, other);
    }
}

extern "C" __global__ void with_signal(Rally rally) {
    auto send = [&](uint64_t number, int pe) { rocshmem_uint64_put_signal(rally.ball, &number, 1, rally.flag, number, ROCSHMEM_SIGNAL_SET, pe); };
    play(rally, send, [&](uint64_t number) {
        rocshmem_uint64_wait_until(rally.flag, ROCSHMEM_CMP_EQ, number);
        if (*rally.ball != number) ++*rally.wrong;
        return true;
    });
}

// The yardstick: a store that the other end polls, with no data. Unless it is fenced, it could guard none.
extern "C" __global__ void bare_flag(Rally rally) {
    volatile uint64_t* const theirs = (uint64_t*)rocshmem_ptr(rally.flag, rocshmem_n_pes() - 1 - rocshmem_my_pe());
    auto send = [&](uint64_t number, int) {
        if (rally.is_fenced) __threadfence_system();
        *theirs = number;
    };
    play(rally, send, [&](uint64_t number) {
        // After a failure, a test sooner or later succeeds.
        for (unsigned polls = 1; *(volatile uint64_t*)rally.flag != number; polls++)
            if (polls % 4096 == 0 && rocshmem_uint64_test(rally.flag, ROCSHMEM_CMP_GT, number)) return false;
        return true;
    });
}

// Each work-group puts pieces of 64 KiB in turn.
extern "C" __global__ void flood(Flood flood) {
    constexpr uint64_t PIECE = 64 << 10;
    for (uint64_t at = blockIdx.x * PIECE; at < flood.bytes; at += gridDim.x * PIECE)
        rocshmem_putmem_nbi_wg(flood.to + at, flood.from + at, PIECE, rocshmem_n_pes() - 1);
    if (threadIdx.x == 0) rocshmem_quiet();
}
