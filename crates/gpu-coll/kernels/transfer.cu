// Sends and receives. Each goes through a FIFO of two slots. The FIFO is in the receiver's device memory, or
// else is a ProxyFifo in host memory. With GPUDirect RDMA a ProxyFifo's slots are in device memory: see
// src/gdr.rs.
//
// Thread t polls transfer t. In each iteration the block moves one chunk of every transfer that is ready, so
// none waits for another unless they share a FIFO. The file is compiled twice, with HAS_GDR true and false.

struct Fifo {
    u8* slots;
    u32 slot;
    Flag128* filled;
    Flag128* drained;
    Flag128* wanted;  // Null unless the proxy must be told of a receive.
    bool receives;
    u32 other;     // Who is at the other end.
};

INLINE Fifo fifo_of(const Transfers& c, u32 index) {
    if (index >= 2 * MAX_RANKS) {
        ProxyFifo& lane = c.dev_comm.staging->lanes[index - 2 * MAX_RANKS];
        const bool receives = index >= 2 * MAX_RANKS + LANES;
        return {lane.slots[0], LANE_BYTES, lane.filled, &lane.drained, receives ? &lane.wanted : nullptr, receives, PROXY};
    }
    const bool receives = index >= MAX_RANKS;
    const u32 other = index % MAX_RANKS, from = receives ? other : c.dev_comm.rank, to = receives ? c.dev_comm.rank : other;
    ChannelState &source = c.dev_comm.blocks[from][blockIdx.x], &target = c.dev_comm.blocks[to][blockIdx.x];
    return {target.fifos + from * 2 * c.slot, c.slot, target.filled[from], &source.drained[to], nullptr, receives, other};
}

// This block's part of a transfer. It has one if `way` is less than the transfer's `ways`.
struct Share {
    u32 way;
    u64 start, end;
};

INLINE Share share_of(const Transfers& c, const Transfer& transfer) {
    const u32 way = (blockIdx.x + c.blocks - transfer.first) % c.blocks;
    const u64 bytes = ((transfer.bytes + transfer.ways - 1) / transfer.ways + ROW - 1) / ROW * ROW, start = way * bytes;
    return {way, start, start + bytes < transfer.bytes ? start + bytes : transfer.bytes};
}

// Poisons this block's share of every receive of the launch.
INLINE void poison_receives(const Transfers& c) {
    constexpr u32 MOST = 1 << 30;
#pragma unroll 1
    for (u32 i = 0; i < c.count; i++) {
        const Transfer transfer = c.list[i];
        const Share share = share_of(c, transfer);
        if (!fifo_of(c, transfer.fifo).receives || share.way >= transfer.ways) continue;
#pragma unroll 1
        for (u64 at = share.start; at < share.end; at += MOST) {
            const u32 bytes = within(share.end, at, MOST);
            fill(c.poisons[i], 1, bytes, [&](u32) { return Span{transfer.data + at, nullptr, bytes}; });
        }
    }
}

// Returns whether this block has finished its share of every transfer.
INLINE bool run_transfers(const Transfers& c) {
    __shared__ Span spans[MAX_TRANSFERS];
    __shared__ bool unfinished[MAX_TRANSFERS];
    __shared__ u32 ready_counts[2], steps[FIFOS];
    ChannelState& own = own_block(c.dev_comm);
    const u32 t = threadIdx.x;
    const bool watches = t < c.count;
    const Transfer mine = c.list[watches ? t : 0];
    const Fifo fifo = fifo_of(c, mine.fifo);
    const Flag128 signature = {fifo.other == PROXY ? u64(mine.peer) << 16 : 0, mine.bytes << 16};

    // Even an empty transfer has one chunk, in its first block.
    const auto [way, start, end] = share_of(c, mine);
    const u32 chunks = !watches || way >= mine.ways ? 0 : start < end ? (end - start + fifo.slot - 1) / fifo.slot : way == 0;
    u32 moved = watches && c.dev_comm.resumes ? own.chunks_moved[t] : 0;

    enter(c.dev_comm);
    if (t < FIFOS) steps[t] = own.fifo_steps[t];
    if (t < 2) ready_counts[t] = 0;
    bool asked = false, stops = false, finished;
    for (u32 turn = 0, polls = 1;; turn++) {
        if (watches) unfinished[t] = moved < chunks;
        if ((finished = __syncthreads_and(moved == chunks))) break;
        bool first_in_line = moved < chunks;
        for (u32 i = t; first_in_line && c.list[i].after != i;) first_in_line = !unfinished[i = c.list[i].after];

        const u32 step = steps[mine.fifo];
        bool ready = false;
        if (first_in_line && fifo.receives) {
            if (fifo.wanted && moved == 0 && !asked) asked = true, store_relaxed(fifo.wanted, flag(signature, step + 1));
            const Flag128 seen = load_acquire(&fifo.filled[step % 2]);
            ready = is_step(seen, step + 1);
            if (ready && !agrees(c.dev_comm, fifo.other, seen, flag(signature, step + 1))) ready = false, stops = true;
        } else if (first_in_line) {
            ready = step - u32(load_acquire(fifo.drained).low) < 2;
        }
        if (ready) {
            const u64 offset = start + u64(moved) * fifo.slot;
            u8 *slot = fifo.slots + step % 2 * fifo.slot, *data = mine.data + offset;
            if (HAS_DEPOT && c.in_depot >> t & 1 && end - offset >= LANE_BYTES)
                slot = c.gdr_buffer + ((mine.fifo - 2 * MAX_RANKS) * 2 + step % 2) * LANE_BYTES;
            spans[atomicAdd(&ready_counts[turn % 2], 1u)] =
                Span{fifo.receives ? data : slot, fifo.receives ? slot : data, within(end, offset, fifo.slot)};
        }
        if (t == 0) ready_counts[(turn + 1) % 2] = 0;
        if (!barrier_after_acquire(!stops)) break;

        const u32 copies = ready_counts[turn % 2];
        if (copies == 0) {
            if (!__syncthreads_and(!(first_in_line && gives_up(c.dev_comm, polls, fifo.other)))) break;
            polls++;
            continue;
        }
        if (t == 0) wait_ended(c.dev_comm, polls);
        polls = 1;
        u32 longest = 0;
        for (u32 i = 0; i < copies; i++) longest = spans[i].bytes > longest ? spans[i].bytes : longest;
        copy<IS_EITHER>(copies, longest, [&](u32 i) { return spans[i]; });
        barrier_before_release();
        if (!ready) continue;
        const bool staged = fifo.other == PROXY;
        release(fifo.receives ? fifo.drained : &fifo.filled[step % 2],
                fifo.receives ? Flag128{step + 1, 0} : flag(signature, step + 1), staged || c.dev_comm.system,
                staged || fifo.other == c.dev_comm.rank ? nullptr : c.dev_comm.doorbells[fifo.other]);
        own.fifo_steps[mine.fifo] = steps[mine.fifo] = step + 1;
        moved++;
    }
    if (watches && c.dev_comm.yields) own.chunks_moved[t] = moved;
    leave(c.dev_comm, finished);
    return finished;
}

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) transfer(PARAMETER Transfers c) {
    if ((leaves_broken(c.dev_comm) || !run_transfers(c)) && call_fails(c.dev_comm)) poison_receives(c);
}
