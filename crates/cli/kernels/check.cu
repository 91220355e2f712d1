// What `allfold check` times from inside kernels, between the first rank and the last.

#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

struct PingPong {
    // In the heap, each in a cache line of its own.
    uint64_t *flag, *data, *wrong;
    uint64_t first, count;
    bool is_fenced;  // For `bare_flag`.
};

struct BulkPut {
    char* to;
    const char* from;
    uint64_t bytes;
};

// Sends the numbers from `first` on to the other end, which sends each back. A single rank sends to itself.
template <class Send, class Receive> __device__ void round_trips(const PingPong& ping_pong, Send send, Receive receive) {
    const int me = rocshmem_my_pe(), other = rocshmem_n_pes() - 1 - me;
    for (uint64_t number = ping_pong.first; number < ping_pong.first + ping_pong.count; number++) {
        if (me == 0) send(number, other);
        if (!receive(number)) return;
        if (me != 0) send(number, other);
    }
}

extern "C" __global__ void with_signal(PingPong ping_pong) {
    auto send = [&](uint64_t number, int pe) { rocshmem_uint64_put_signal(ping_pong.data, &number, 1, ping_pong.flag, number, ROCSHMEM_SIGNAL_SET, pe); };
    round_trips(ping_pong, send, [&](uint64_t number) {
        rocshmem_uint64_wait_until(ping_pong.flag, ROCSHMEM_CMP_EQ, number);
        if (*ping_pong.data != number) ++*ping_pong.wrong;
        return true;
    });
}

// The baseline: a store that the other end polls, with no data. Without the fence it could not order any data.
extern "C" __global__ void bare_flag(PingPong ping_pong) {
    volatile uint64_t* const theirs = (uint64_t*)rocshmem_ptr(ping_pong.flag, rocshmem_n_pes() - 1 - rocshmem_my_pe());
    auto send = [&](uint64_t number, int) {
        if (ping_pong.is_fenced) __threadfence_system();
        *theirs = number;
    };
    round_trips(ping_pong, send, [&](uint64_t number) {
        // After a failure, a test sooner or later succeeds.
        for (unsigned polls = 1; *(volatile uint64_t*)ping_pong.flag != number; polls++)
            if (polls % 4096 == 0 && rocshmem_uint64_test(ping_pong.flag, ROCSHMEM_CMP_GT, number)) return false;
        return true;
    });
}

// Each work-group puts pieces of 64 KiB in turn.
extern "C" __global__ void bulk_put(BulkPut put) {
    constexpr uint64_t PIECE = 64 << 10;
    for (uint64_t at = blockIdx.x * PIECE; at < put.bytes; at += gridDim.x * PIECE)
        rocshmem_putmem_nbi_wg(put.to + at, put.from + at, PIECE, rocshmem_n_pes() - 1);
    if (threadIdx.x == 0) rocshmem_quiet();
}
