// Puts and atomics before a barrier, a put with a signal, and a reduction. The host checks `results`.

#include <rocshmem/rocshmem.hpp>

using namespace rocshmem;

struct Arguments {
    uint64_t *inbox, *words, *results;
    uint64_t round;
};

extern "C" __global__ void exchange(Arguments a) {
    const int me = rocshmem_my_pe(), pes = rocshmem_n_pes();
    uint64_t *const counter = a.words, *const signal = a.words + 1, *const message = a.words + 2, *const own = a.words + 3;
    if (threadIdx.x == 0) *own = 100 * a.round + me;
    if (int(threadIdx.x) < pes) {
        rocshmem_ulong_p(a.inbox + me, 100 * a.round + me, threadIdx.x);
        rocshmem_uint64_atomic_inc(counter, threadIdx.x);
    }
    rocshmem_barrier_all_wg();
    if (threadIdx.x == 0) {
        a.results[0] = 0;
        for (int pe = 0; pe < pes; pe++) a.results[0] += a.inbox[pe];
        a.results[1] = rocshmem_uint64_atomic_fetch(counter, me);

        a.results[2] = 1000 * a.round + me;
        rocshmem_putmem_signal(message, a.results + 2, 8, signal, a.round, ROCSHMEM_SIGNAL_SET, (me + 1) % pes);
        rocshmem_uint64_wait_until(signal, ROCSHMEM_CMP_EQ, a.round);
        a.results[2] = *message;
    }
    __syncthreads();
    rocshmem_ctx_long_sum_reduce_wg(ROCSHMEM_CTX_DEFAULT, ROCSHMEM_TEAM_WORLD, (long*)a.results + 3, (long*)own, 1);
    rocshmem_barrier_all_wg();
}
