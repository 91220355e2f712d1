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
        ProxyFifo& fifo = c.dev_comm.staging->fifos[index - 2 * MAX_RANKS];
        const bool receives = index >= 2 * MAX_RANKS + PROXY_FIFOS;
        return {fifo.slots[0], PROXY_SLOT_BYTES, fifo.filled, &fifo.drained, receives ? &fifo.wanted : nullptr, receives, PROXY};
    }
    const bool receives = index >= MAX_RANKS;
    const u32 other = index % MAX_RANKS, from = receives ? other : c.dev_comm.rank, to = receives ? c.dev_comm.rank : other;
    ChannelState &source = c.dev_comm.channels[from][blockIdx.x], &target = c.dev_comm.channels[to][blockIdx.x];
    return {target.fifos + from * 2 * c.slot, c.slot, target.filled[from], &source.drained[to], nullptr, receives, other};
}

// This block's part of a transfer. It has one if `index` is less than the transfer's `stripes`.
struct Stripe {
    u32 index;
    u64 start, end;
};

INLINE Stripe stripe_of(const Transfers& c, const Transfer& transfer) {
    const u32 index = (blockIdx.x + c.blocks - transfer.first) % c.blocks;
    const u64 bytes = ((transfer.bytes + transfer.stripes - 1) / transfer.stripes + ROW - 1) / ROW * ROW, start = index * bytes;
    return {index, start, start + bytes < transfer.bytes ? start + bytes : transfer.bytes};
}

// Poisons this block's stripe of every receive of the launch.
INLINE void poison_receives(const Transfers& c) {
#pragma unroll 1
    for (u32 i = 0; i < c.count; i++) {
        const Transfer transfer = c.list[i];
        const Stripe stripe = stripe_of(c, transfer);
        if (!fifo_of(c, transfer.fifo).receives || stripe.index >= transfer.stripes) continue;
        if (stripe.start < stripe.end) fill_range(c.poisons[i], transfer.data + stripe.start, stripe.end - stripe.start);
    }
}

// Returns whether this block has finished its stripe of every transfer.
INLINE bool run_transfers(const Transfers& c) {
    __shared__ Span spans[MAX_TRANSFERS];
    __shared__ bool unfinished[MAX_TRANSFERS];
    __shared__ u32 ready_counts[2], steps[FIFOS];
    ChannelState& own = own_channel(c.dev_comm);
    const u32 t = threadIdx.x;
    const bool has_transfer = t < c.count;
    const Transfer mine = c.list[has_transfer ? t : 0];
    const Fifo fifo = fifo_of(c, mine.fifo);
    const Flag128 signature = {fifo.other == PROXY ? u64(mine.peer) << 16 : 0, mine.bytes << 16};

    // Even an empty transfer has one chunk, in its first block.
    const auto [stripe, start, end] = stripe_of(c, mine);
    const u32 chunks = !has_transfer || stripe >= mine.stripes ? 0 : start < end ? (end - start + fifo.slot - 1) / fifo.slot : stripe == 0;
    u32 moved = has_transfer && c.dev_comm.resumes ? own.chunks_moved[t] : 0;

    enter(c.dev_comm);
    if (t < FIFOS) steps[t] = own.fifo_steps[t];
    if (t < 2) ready_counts[t] = 0;
    bool asked = false, stops = false, finished;
    for (u32 iteration = 0, polls = 1;; iteration++) {
        if (has_transfer) unfinished[t] = moved < chunks;
        if ((finished = __syncthreads_and(moved == chunks))) break;
        bool is_next = moved < chunks;
        for (u32 i = t; is_next && c.list[i].after != i;) is_next = !unfinished[i = c.list[i].after];

        const u32 step = steps[mine.fifo];
        bool ready = false;
        if (is_next && fifo.receives) {
            if (fifo.wanted && moved == 0 && !asked) asked = true, store_relaxed(fifo.wanted, flag(signature, step + 1));
            const Flag128 seen = load_acquire(&fifo.filled[step % 2]);
            ready = is_step(seen, step + 1);
            if (ready && !agrees(c.dev_comm, fifo.other, seen, flag(signature, step + 1))) ready = false, stops = true;
        } else if (is_next) {
            ready = step - u32(load_acquire(fifo.drained).low) < 2;
        }
        if (ready) {
            const u64 offset = start + u64(moved) * fifo.slot;
            u8 *slot = fifo.slots + step % 2 * fifo.slot, *data = mine.data + offset;
            if (HAS_GDR && c.gdr_mask >> t & 1 && end - offset >= PROXY_SLOT_BYTES)
                slot = c.gdr_buffer + ((mine.fifo - 2 * MAX_RANKS) * 2 + step % 2) * PROXY_SLOT_BYTES;
            spans[atomicAdd(&ready_counts[iteration % 2], 1u)] =
                Span{fifo.receives ? data : slot, fifo.receives ? slot : data, within(end, offset, fifo.slot)};
        }
        if (t == 0) ready_counts[(iteration + 1) % 2] = 0;
        if (!barrier_after_acquire(!stops)) break;

        const u32 copies = ready_counts[iteration % 2];
        if (copies == 0) {
            if (!__syncthreads_and(!(is_next && gives_up(c.dev_comm, polls, fifo.other)))) break;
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
    if (has_transfer && c.dev_comm.yields) own.chunks_moved[t] = moved;
    leave(c.dev_comm, finished);
    return finished;
}

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) transfer(PARAMETER Transfers c) {
    if ((leaves_broken(c.dev_comm) || !run_transfers(c)) && call_fails(c.dev_comm)) poison_receives(c);
}
