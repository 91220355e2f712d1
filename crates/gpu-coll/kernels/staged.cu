// Collectives through host memory: for ranks that share no device memory, and for short calls between nodes.
//
// Step s copies out the result of chunk s - 2 and copies in chunk s, while the proxy thread runs the
// host's collective on chunk s - 1. The proxy learns what to run from the signature in the flags.

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) staged(PARAMETER Staged c) {
    await_previous_kernel();
    Staging& staging = *c.dev_comm.staging;
    ChannelState& own = own_channel(c.dev_comm);
    const u32 base = own.staged_steps;
    auto bytes = [&](u32 round) { return within(c.piece, u64(round) * c.chunk, c.chunk); };
    auto ready = [&](u32 step) {
        auto done = [&] { return i32(u32(load_acquire(&staging.done[blockIdx.x].flag).low) - (base + step - 1)) >= 0; };
        // Step 1 needs only the earlier calls, for which their kernels have waited.
        return threadIdx.x || step == 1 || spin(c.dev_comm, PROXY, done);
    };
    auto work = [&](u32 step) {
        const u32 parity = (base + step) % 2;
        if (step >= 2) {
            const u32 length = bytes(step - 2);
            u8* to = c.recv + u64(step - 2) * c.chunk;
            auto row = [&](u32 i) { return Span{to + i * c.piece, staging.outputs[parity] + i * length, length}; };
            copy<IS_EITHER>(c.recv_pieces, length, row, blockIdx.x, gridDim.x);
        }
        if (step >= c.rounds) return true;
        const u32 length = bytes(step);
        const u8* from = c.send + u64(step) * c.chunk;
        auto row = [&](u32 i) { return Span{staging.inputs[parity] + i * length, from + i * c.piece, length}; };
        copy<IS_EITHER>(c.send_pieces, length, row, blockIdx.x, gridDim.x);
        barrier_before_release();
        Flag128* filled = &staging.filled[parity][blockIdx.x];
        // A fence at system scope takes microseconds, and a first step without input has nothing to publish.
        if (threadIdx.x == 0 && step == 0 && c.send_pieces == 0) store_relaxed(filled, flag(c.signature, base + 1));
        else if (threadIdx.x == 0) release(filled, flag(c.signature, base + step + 1), true, nullptr);
        return true;
    };
    const Progress progress = leaves_broken(c.dev_comm) ? UNFINISHED : run_steps(c.dev_comm, c.rounds + 1, ready, work);
    if (progress == FINISHED_NOW && threadIdx.x == 0) own.staged_steps = base + c.rounds;
    if (progress != UNFINISHED || !call_fails(c.dev_comm)) return;
    // In place, another block may still copy this poison in as input. By then the proxy accepts nothing more.
#pragma unroll 1
    for (u32 round = 0; round < c.rounds; round++) {
        auto row = [&](u32 i) {
            u8* piece = c.recv + i * c.piece;
            return Span{piece + u64(round) * c.chunk, nullptr, piece == c.poison.preserved ? 0 : bytes(round)};
        };
        fill(c.poison.value, c.recv_pieces, bytes(round), row, blockIdx.x, gridDim.x);
    }
}
