// Waiting for peers. Every wait ends when the host sets Status::abort.
//
// Where processes are time-sliced on a GPU, a spinning kernel would waste its whole slice. There a call is
// several launches. Each but the last *yields*: it returns instead of spinning, and the stream then waits for
// the doorbell, which frees the GPU. Peers ring the doorbell with each flag, and a launch with nothing left
// to wait for rings its own. The flags alone order the data, so a needless ring costs only time.
//
// A call has failed in a block that its last launch leaves unfinished. The stream goes on regardless, so the
// block poisons all of the output that it was to write. It leaves other blocks' parts alone: they may still
// be reading an input in place there, and would pass the poison on as data.

constexpr u32 POLLS_PER_CHECK = 1024;  // Polls between looks at host memory.
constexpr u32 FINISHED = ~0u;

INLINE ChannelState& own_channel(const DevComm& dev_comm) { return dev_comm.channels[dev_comm.rank][blockIdx.x]; }

// Called after the `polls`-th poll has failed. Returns whether to stop waiting.
INLINE bool gives_up(const DevComm& dev_comm, u32 polls, u32 awaited) {
    if (!dev_comm.yields && polls % POLLS_PER_CHECK) return relax(), false;
    store_relaxed(&dev_comm.status->awaited, awaited + 1);
    return dev_comm.yields || load_relaxed(&dev_comm.status->abort);
}

INLINE void report_progress(const DevComm& dev_comm) {
    store_relaxed(&dev_comm.status->awaited, 0u);
    store_relaxed(&dev_comm.status->advanced, 1u);
}

INLINE void wait_ended(const DevComm& dev_comm, u32 polls) {
    if (polls > POLLS_PER_CHECK) report_progress(dev_comm);
}

template <class Ready> INLINE bool spin(const DevComm& dev_comm, u32 awaited, Ready ready) {
    u32 polls = 1;
    for (; !ready(); polls++)
        if (gives_up(dev_comm, polls, awaited)) return false;
    wait_ended(dev_comm, polls);
    return true;
}

// Whether a flag from `peer` carries our signature. If not, it tells the host and stops all our kernels.
INLINE bool agrees(const DevComm& dev_comm, u32 peer, Flag128 seen, Flag128 expected) {
    if (seen.low == expected.low && seen.high == expected.high) return true;
    Status& status = *dev_comm.status;
    // One thread reports. The counter has no other use once the communicator has failed.
    if (!load_relaxed(&status.abort) && atomicOr(&dev_comm.channels[dev_comm.rank]->yield_counts, 1u << 31) >> 31 == 0) {
        status.ours = expected, status.theirs = seen, status.call = dev_comm.channels[dev_comm.rank]->calls;
        fence(true);  // Acquired by Status::disagreement.
        store_relaxed(&status.disagrees, peer + 1);
        store_relaxed(&status.abort, 1u);
    }
    return false;
}

// Publishes the block's writes, after barrier_before_release. Acquired by load_acquire, or by the proxy.
INLINE void release(Flag128* at, Flag128 value, bool system, Status* doorbell) {
    fence(system);
    store_relaxed(at, value);
    if (doorbell) fence(true), store_relaxed(&doorbell->doorbell, 1u);
}

INLINE void enter(const DevComm& dev_comm) {
    if (!dev_comm.resumes || blockIdx.x + threadIdx.x) return;
    if (dev_comm.yields) store_relaxed(&dev_comm.status->advanced, 1u);
    else report_progress(dev_comm);
}

// The last block to leave a yielding launch rings the doorbell, unless some block still has to wait.
INLINE void leave(const DevComm& dev_comm, bool finished) {
    if (threadIdx.x || !dev_comm.yields) return;
    u32& counts = dev_comm.channels[dev_comm.rank]->yield_counts;
    const u32 mine = finished ? 1 : 0x101, all = atomicAdd(&counts, mine) + mine;
    if (u8(all) != gridDim.x) return;
    atomicAdd(&counts, -(all & 0xffff));
    if (all >> 8 && !(all >> 31) && !load_relaxed(&dev_comm.status->abort)) return;
    report_progress(dev_comm);
    store_relaxed(&dev_comm.status->doorbell, 1u);
}

// Whether an earlier call has failed, so that step numbers are meaningless and inputs may be poison. If so,
// the block leaves the launch. Another block may fail during the check, so the threads vote.
INLINE bool leaves_broken(const DevComm& dev_comm) {
    if (__syncthreads_and(!load_relaxed(&dev_comm.channels[dev_comm.rank]->broken))) return false;
    leave(dev_comm, true);
    return true;
}

// For a block that ends its launch with the call unfinished. Returns true if no launch follows, so that the
// call has failed. It then records that for later launches and for the host.
INLINE bool call_fails(const DevComm& dev_comm) {
    if (dev_comm.yields) return false;
    if (threadIdx.x == 0) {
        store_relaxed(&dev_comm.channels[dev_comm.rank]->broken, 1u);
        store_relaxed(&dev_comm.status->failed_call, 1u);
    }
    return true;
}

enum Progress { UNFINISHED, FINISHED_NOW, FINISHED_EARLIER };

// Runs steps 0 to `last`, or as many as it can, resuming where an earlier launch stopped. Before each step
// but the first, every thread calls `ready(step)`. `work(step)` returns whether it was done, the same in all
// threads.
template <class Ready, class Work> INLINE Progress run_steps(const DevComm& dev_comm, u32 last, Ready ready, Work work) {
    u32& position = own_channel(dev_comm).position;
    const u32 first = dev_comm.resumes ? position : 0;
    u32 step = first;
    enter(dev_comm);
#pragma unroll 1
    while (step <= last && (step == 0 || barrier_after_acquire(ready(step))) && work(step)) step++;
    if (dev_comm.yields && threadIdx.x == 0) position = step > last ? FINISHED : step;
    leave(dev_comm, step > last);
    return first > last ? FINISHED_EARLIER : step > last ? FINISHED_NOW : UNFINISHED;
}
