// Waiting for peers. Every wait ends when the host sets Status::abort.
//
// Where processes take turns on a GPU, a spinning kernel would burn its whole turn. There a call is
// several launches: each but the last *gives way* instead of spinning, and the stream then waits for
// the doorbell, which frees the GPU. Peers ring it with each flag, and a launch with nothing left to
// wait for rings its own. The flags alone order the data, so a needless ring costs only time.
//
// A call has failed in a block that its last launch leaves unfinished. The stream goes on regardless, so
// the block poisons all of the output that it was to write. It leaves other blocks' parts alone: they
// may still be reading an input in place there, and would pass the poison on as data.

constexpr u32 PATIENCE = 1024;  // Polls between looks at host memory.
constexpr u32 FINISHED = ~0u;

INLINE Block& own_block(const Mesh& mesh) { return mesh.blocks[mesh.rank][blockIdx.x]; }

// Called after the `polls`-th poll has failed. Says whether to stop.
INLINE bool gives_up(const Mesh& mesh, u32 polls, u32 awaited) {
    if (!mesh.gives_way && polls % PATIENCE) return relax(), false;
    store_relaxed(&mesh.status->awaited, awaited + 1);
    return mesh.gives_way || load_relaxed(&mesh.status->abort);
}

INLINE void report_progress(const Mesh& mesh) {
    store_relaxed(&mesh.status->awaited, 0u);
    store_relaxed(&mesh.status->advanced, 1u);
}

INLINE void wait_ended(const Mesh& mesh, u32 polls) {
    if (polls > PATIENCE) report_progress(mesh);
}

template <class Ready> INLINE bool spin(const Mesh& mesh, u32 awaited, Ready ready) {
    u32 polls = 1;
    for (; !ready(); polls++)
        if (gives_up(mesh, polls, awaited)) return false;
    wait_ended(mesh, polls);
    return true;
}

// Whether a flag from `peer` bears our signature. If not, tells the host and stops all our kernels.
INLINE bool agrees(const Mesh& mesh, u32 peer, Pair seen, Pair expected) {
    if (seen.low == expected.low && seen.high == expected.high) return true;
    Status& status = *mesh.status;
    // One thread reports. The tally has no other use once the communicator has failed.
    if (!load_relaxed(&status.abort) && atomicOr(&mesh.blocks[mesh.rank]->tally, 1u << 31) >> 31 == 0) {
        status.ours = expected, status.theirs = seen, status.call = mesh.blocks[mesh.rank]->calls;
        fence(true);  // Acquired by Status::disagreement.
        store_relaxed(&status.disagrees, peer + 1);
        store_relaxed(&status.abort, 1u);
    }
    return false;
}

// Publishes the block's writes, after barrier_before_release. Acquired by load_acquire, or by the proxy.
INLINE void release(Pair* at, Pair value, bool system, Status* doorbell) {
    fence(system);
    store_relaxed(at, value);
    if (doorbell) fence(true), store_relaxed(&doorbell->doorbell, 1u);
}

INLINE void enter(const Mesh& mesh) {
    if (!mesh.resumes || blockIdx.x + threadIdx.x) return;
    if (mesh.gives_way) store_relaxed(&mesh.status->advanced, 1u);
    else report_progress(mesh);
}

// The last block to leave a launch that gives way lets the stream go on, unless some block must wait.
INLINE void leave(const Mesh& mesh, bool finished) {
    if (threadIdx.x || !mesh.gives_way) return;
    u32& tally = mesh.blocks[mesh.rank]->tally;
    const u32 mine = finished ? 1 : 0x101, all = atomicAdd(&tally, mine) + mine;
    if (u8(all) != gridDim.x) return;
    atomicAdd(&tally, -(all & 0xffff));
    if (all >> 8 && !(all >> 31) && !load_relaxed(&mesh.status->abort)) return;
    report_progress(mesh);
    store_relaxed(&mesh.status->doorbell, 1u);
}

// Whether a call has failed, so that step numbers mean nothing and inputs may be poison. If so, the block
// leaves the launch. Another block may fail while we look, so the threads vote.
INLINE bool leaves_broken(const Mesh& mesh) {
    if (__syncthreads_and(!load_relaxed(&mesh.blocks[mesh.rank]->broken))) return false;
    leave(mesh, true);
    return true;
}

// For a block that ends its launch with the call unfinished. Says whether no launch follows, so that
// the call has failed, and then tells later launches and the host.
INLINE bool call_fails(const Mesh& mesh) {
    if (mesh.gives_way) return false;
    if (threadIdx.x == 0) {
        store_relaxed(&mesh.blocks[mesh.rank]->broken, 1u);
        store_relaxed(&mesh.status->failed_call, 1u);
    }
    return true;
}

enum Progress { UNFINISHED, FINISHED_NOW, FINISHED_EARLIER };

// Runs steps 0 to `last`, or as many as it can, going on from where an earlier launch stopped. Before each
// step but the first, every thread asks `ready(step)`. `work(step)` says, in all alike, whether it was done.
template <class Ready, class Work> INLINE Progress run_steps(const Mesh& mesh, u32 last, Ready ready, Work work) {
    u32& position = own_block(mesh).position;
    const u32 first = mesh.resumes ? position : 0;
    u32 step = first;
    enter(mesh);
#pragma unroll 1
    while (step <= last && (step == 0 || barrier_after_acquire(ready(step))) && work(step)) step++;
    if (mesh.gives_way && threadIdx.x == 0) position = step > last ? FINISHED : step;
    leave(mesh, step > last);
    return first > last ? FINISHED_EARLIER : step > last ? FINISHED_NOW : UNFINISHED;
}
