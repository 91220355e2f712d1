// The Direct protocol, between registered buffers. Step 0 tells the peers where our buffers are, step 1 does
// all the work, and step 2 waits until the peers have finished with our buffers. No such call has a root.

// Returns false if step 1 stopped early because a peer has withdrawn its buffers.
template <u32 PROTOCOL> INLINE bool Call<PROTOCOL>::direct_step(u32 step) const {
    if (step == 0 && threadIdx.x < size)
        *(Flag128*)slot(threadIdx.x, 0, me) = {u64(c.send_at[threadIdx.x]), u64(c.recv_at[threadIdx.x])};
    if (step != 1) return true;
    bool goes_on = !peer_has_withdrawn();
    __shared__ Flag128 buffers[MAX_RANKS];
    if (threadIdx.x < size) buffers[threadIdx.x] = *(const Flag128*)slot(me, 0, threadIdx.x);
    const u64 addresses = threadIdx.x < size ? buffers[threadIdx.x].low | buffers[threadIdx.x].high : 0;
    const bool aligned = __syncthreads_and((addresses | c.send_stride | c.recv_stride) % sizeof(Vector) == 0);
    for (u32 round = 0; round < c.rounds; round++) {
        if (!__syncthreads_and(goes_on)) return false;
        auto from = [&](u32 rank) { return (const u8*)buffers[rank].low + me * c.send_stride + offset(round); };
        auto to = [&](u32 i) { return (u8*)buffers[after_me(i)].high + me * c.recv_stride + offset(round); };
        const u32 length = bytes(me, round);
        if (c.reduces) reduce<COMMON>(c, length, aligned && length % sizeof(Vector) == 0, from, c.split ? size : 1, to);
        else copy<IS_EITHER>(size, length, [&](u32 i) { return Span{output(after_me(i), round), from(after_me(i)), length}; });
        goes_on = !peer_has_withdrawn();
    }
    return __syncthreads_and(goes_on);
}

// Withdraws this rank's buffers from a failed Direct call. Peers in step 1 would otherwise read the poison as
// data, or overwrite it. So tell them to stop, and wait until each has stopped or finished. A peer that has
// not begun the call yet will see the withdrawal when it does. One that has begun, and takes many rounds'
// time, is dead.
template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::withdraw() const {
    constexpr u32 MOST_POLLS = 1 << 16;
    if (has_peer() && !channel(me).withdrawn) {
        fence(true);  // For a peer that waits below: our accesses to its buffers come first.
        store_relaxed(&channel(threadIdx.x).withdrawals[me], withdrawal());
        fence(true);
        auto has_done = [&](u32 step) { return is_step(load_relaxed(&channel(me).flags[(base + step) % 2][threadIdx.x]), base + step); };
#pragma unroll 1
        for (u32 polls = 0; polls < (has_done(0) ? MOST_POLLS : POLLS_PER_CHECK) && !has_done(1) && !peer_has_withdrawn(); polls++)
            relax();
        fence(true);
    }
    barrier_after_acquire(true);
    if (threadIdx.x == 0) channel(me).withdrawn = 1;
}
