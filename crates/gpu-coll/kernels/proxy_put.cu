// One-sided calls between ranks that do not map each other's windows. Each kernel is one block, and has a
// ProxyFifo to the proxy thread. See src/proxy/puts.rs.

// Step s hands chunk s - 1 to the proxy thread.
extern "C" __global__ void BOUNDS(THREADS, 1) proxy_put(PARAMETER ProxyPut c) {
    await_previous_kernel();
    const DevComm& dev_comm = c.dev_comm;
    ProxyFifo& fifo = dev_comm.staging->outgoing_puts;
    ChannelState& own = own_channel(dev_comm);
    const u32 base = own.puts_sent;
    auto ready = [&](u32 step) {
        return threadIdx.x || spin(dev_comm, PROXY, [&] { return base + step - u32(load_acquire(&fifo.drained).low) <= 2; });
    };
    auto work = [&](u32 step) {
        if (step == 0) return true;
        const u64 offset = u64(step - 1) * PUT_CHUNK_BYTES;
        const u32 bytes = within(c.bytes, offset, PUT_CHUNK_BYTES), parity = (base + step - 1) % 2;
        PutHeader* header = (PutHeader*)fifo.slots[parity];
        if (threadIdx.x == 0) *header = {c.target + offset, c.window, c.peer, bytes, step == c.chunks};
        copy<IS_EITHER>(1, bytes, [&](u32) { return Span{(u8*)(header + 1), c.source + offset, bytes}; });
        barrier_before_release();
        if (threadIdx.x == 0) release(&fifo.filled[parity], flag({0, 0}, base + step), true, nullptr);
        return true;
    };
    const Progress progress = leaves_broken(dev_comm) ? UNFINISHED : run_steps(dev_comm, c.chunks, ready, work);
    if (progress == FINISHED_NOW && threadIdx.x == 0) own.puts_sent = base + c.chunks;
    if (progress == UNFINISHED) call_fails(dev_comm);
}

// Copies chunks into the windows until the proxy thread marks one as the last. Returns whether it has come to that.
INLINE bool apply_puts(const DevComm& dev_comm, ProxyFifo& fifo) {
    ChannelState& own = own_channel(dev_comm);
#pragma unroll 1
    for (u32 step = own.puts_applied;; step++) {
        auto is_filled = [&] { return is_step(load_acquire(&fifo.filled[step % 2]), step + 1); };
        if (!barrier_after_acquire(threadIdx.x || spin(dev_comm, PROXY, is_filled))) return false;
        const PutHeader* header = (const PutHeader*)fifo.slots[step % 2];
        const Span chunk = {header->target, (const u8*)(header + 1), header->bytes};
        const bool is_last = header->is_last;
        copy<IS_EITHER>(1, chunk.bytes, [&](u32) { return chunk; });
        barrier_before_release();
        if (threadIdx.x == 0) {
            own.puts_applied = step + 1;
            release(&fifo.drained, Flag128{step + 1, 0}, true, nullptr);
        }
        if (is_last) return true;
    }
}

extern "C" __global__ void BOUNDS(THREADS, 1) proxy_wait(PARAMETER ProxyWait c) {
    await_previous_kernel();
    const DevComm& dev_comm = c.dev_comm;
    ProxyFifo& fifo = dev_comm.staging->incoming_puts;
    auto ready = [&](u32) { return apply_puts(dev_comm, fifo); };
    auto work = [&](u32 step) {
        if (step == 0 && threadIdx.x == 0) store_relaxed(&fifo.wanted, flag(c.request, ++own_channel(dev_comm).signal_waits));
        return true;
    };
    if (leaves_broken(dev_comm) || run_steps(dev_comm, 1, ready, work) == UNFINISHED) call_fails(dev_comm);
}
