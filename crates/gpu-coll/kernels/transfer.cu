// Sends and receives. Each goes through a FIFO of two slots. The FIFO is in the receiver's device memory, or
// else is a ProxyFifo in host memory. With GPUDirect RDMA a ProxyFifo's slots are in device memory: see
// src/gdr.rs.
//
// Each thread polls one transfer. In each iteration the block moves one chunk of every transfer that is ready,
// so none waits for another unless they share a FIFO. The file is compiled twice, with HAS_GDR true and false.

struct Fifo {
    u8* slots;
    u32 slot;
    Flag128* filled;
    Flag128* drained;
    Flag128* wanted;  // Null unless the proxy must be told of a receive.
    bool receives;
    u32 other;     // Who is at the other end.
};

INLINE Fifo fifo_of(const TransferSetup& c, u32 index) {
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

INLINE Stripe stripe_of(const TransferSetup& c, const Transfer& transfer) {
    const u32 index = (blockIdx.x + c.blocks - transfer.first) % c.blocks;
    const u64 bytes = ((transfer.bytes + transfer.stripes - 1) / transfer.stripes + ROW - 1) / ROW * ROW, start = index * bytes;
    return {index, start, start + bytes < transfer.bytes ? start + bytes : transfer.bytes};
}

// Poisons this block's stripe of every receive of the launch.
INLINE void poison_receives(const TransferSetup& c, const Transfer* list) {
#pragma unroll 1
    for (u32 i = 0; i < c.count; i++) {
        const Transfer transfer = list[i];
        const Stripe stripe = stripe_of(c, transfer);
        if (!fifo_of(c, transfer.fifo).receives || stripe.index >= transfer.stripes) continue;
        if (stripe.start < stripe.end) fill_range(transfer.poison, transfer.data + stripe.start, stripe.end - stripe.start);
    }
}

// The transfer that a thread polls, and how far this block has got with it.
struct Polled {
    Transfer transfer;
    Fifo fifo;
    Stripe stripe;
    u32 chunks, moved;
    bool asked;  // Whether the proxy has been told of this receive.

    INLINE bool is_finished() const { return moved == chunks; }
};

INLINE Polled begin_polling(const TransferSetup& c, const Transfer& transfer, u32 moved) {
    const Fifo fifo = fifo_of(c, transfer.fifo);
    const Stripe stripe = stripe_of(c, transfer);
    u32 chunks = 0;
    // Even an empty transfer has one chunk, in its first block.
    if (stripe.index < transfer.stripes)
        chunks = stripe.start < stripe.end ? (stripe.end - stripe.start + fifo.slot - 1) / fifo.slot : stripe.index == 0;
    return {transfer, fifo, stripe, chunks, moved, false};
}

// Returns whether this block has finished its stripe of every transfer. `work` is this thread's, and has:
//
//     polled          its current transfer
//     is_finished()   whether it has no more to do
//     may_move()      whether that transfer is at the head of its FIFO. A barrier has followed is_finished()
//     waits(may_move) whether it now depends on the other end of its FIFO
template <class Work> INLINE bool run_transfers(const TransferSetup& c, Work& work) {
    __shared__ Span spans[FIFOS];
    __shared__ u32 ready_counts[2], steps[FIFOS];
    ChannelState& own = own_channel(c.dev_comm);
    const u32 t = threadIdx.x;
    Polled& polled = work.polled;
    const Transfer& mine = polled.transfer;
    const Fifo& fifo = polled.fifo;

    enter(c.dev_comm);
    if (t < FIFOS) steps[t] = own.fifo_steps[t];
    if (t < 2) ready_counts[t] = 0;
    bool stops = false, finished;
    for (u32 iteration = 0, polls = 1;; iteration++) {
        if ((finished = __syncthreads_and(work.is_finished()))) {
            if (t == 0) wait_ended(c.dev_comm, polls);
            break;
        }
        const bool may_move = work.may_move(), waits = work.waits(may_move);
        const Flag128 signature = {fifo.other == PROXY ? u64(mine.peer) << 16 : 0, mine.bytes << 16};
        const u32 step = steps[mine.fifo];
        bool ready = false;
        if (may_move && fifo.receives) {
            if (fifo.wanted && polled.moved == 0 && !polled.asked) {
                polled.asked = true;
                store_relaxed(fifo.wanted, flag(signature, step + 1));
            }
            const Flag128 seen = load_acquire(&fifo.filled[step % 2]);
            ready = is_step(seen, step + 1);
            if (ready && !agrees(c.dev_comm, fifo.other, seen, flag(signature, step + 1))) ready = false, stops = true;
        } else if (may_move) {
            ready = step - u32(load_acquire(fifo.drained).low) < 2;
        }
        if (ready) {
            const u64 offset = polled.stripe.start + u64(polled.moved) * fifo.slot, end = polled.stripe.end;
            u8 *slot = fifo.slots + step % 2 * fifo.slot, *data = mine.data + offset;
            if (HAS_GDR && mine.uses_gdr && end - offset >= PROXY_SLOT_BYTES)
                slot = c.gdr_buffer + ((mine.fifo - 2 * MAX_RANKS) * 2 + step % 2) * PROXY_SLOT_BYTES;
            spans[atomicAdd(&ready_counts[iteration % 2], 1u)] =
                Span{fifo.receives ? data : slot, fifo.receives ? slot : data, within(end, offset, fifo.slot)};
        }
        if (t == 0) ready_counts[(iteration + 1) % 2] = 0;
        if (!barrier_after_acquire(!stops)) break;

        const u32 copies = ready_counts[iteration % 2];
        if (copies == 0) {
            if (!__syncthreads_and(!(waits && gives_up(c.dev_comm, polls, fifo.other)))) break;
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
        polled.moved++;
    }
    if (t < FIFOS && c.dev_comm.yields) own.chunks_moved[t] = polled.moved;
    leave(c.dev_comm, finished);
    return finished;
}

// Thread t has transfer t of the kernel's arguments.
struct OneTransfer {
    const Transfers& c;
    bool* unfinished;  // By transfer, in shared memory.
    Polled polled;

    INLINE bool is_finished() const {
        if (threadIdx.x < c.setup.count) unfinished[threadIdx.x] = !polled.is_finished();
        return polled.is_finished();
    }
    INLINE bool may_move() const {
        bool is_next = !polled.is_finished();
        for (u32 i = threadIdx.x; is_next && c.list[i].after != i;) is_next = !unfinished[i = c.list[i].after];
        return is_next;
    }
    INLINE bool waits(bool may_move) const { return may_move; }
};

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) transfer(PARAMETER Transfers c) {
    __shared__ bool unfinished[MAX_TRANSFERS];
    await_previous_kernel();
    const DevComm& dev_comm = c.setup.dev_comm;
    const bool has_transfer = threadIdx.x < c.setup.count;
    const u32 moved = has_transfer && dev_comm.resumes ? own_channel(dev_comm).chunks_moved[threadIdx.x] : 0;
    OneTransfer work{c, unfinished, begin_polling(c.setup, c.list[has_transfer ? threadIdx.x : 0], moved)};
    if (!has_transfer) work.polled.chunks = 0;
    if ((leaves_broken(dev_comm) || !run_transfers(c.setup, work)) && call_fails(dev_comm)) poison_receives(c.setup, c.list);
}
