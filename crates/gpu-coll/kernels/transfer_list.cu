// A long group of sends and receives, in which none waits for one with another peer.
//
// Launches of `store_list` first copy the list into memory, so that a graph holds all of it. Thread f of each
// block then serves FIFO f. A FIFO in device memory belongs to one peer, and takes its transfers in order. A
// proxy FIFO is shared, and the proxy thread assigns it whichever is ready: see src/proxy/group.rs.

extern "C" __global__ void BOUNDS(THREADS, 1) store_list(PARAMETER ListPart c) {
    await_previous_kernel();
    // After a failure, the network may still be reading an earlier call's input from that host memory.
    const bool tells_proxy = c.on_host && !load_relaxed(&c.channel->broken);
    for (u32 i = threadIdx.x; i < c.count; i += THREADS) {
        c.on_device[i] = c.list[i];
        if (tells_proxy) c.on_host[i] = c.list[i];
    }
    if (tells_proxy) fence(true);
}

struct OneFifo {
    const TransferList& c;
    u32 index;  // Of the current transfer, or END_OF_LIST or UNASSIGNED.
    Polled polled;

    INLINE bool has_transfer() const { return index < UNASSIGNED; }

    INLINE void go_to(u32 next, u32 moved) {
        index = next;
        if (has_transfer()) polled = begin_polling(c.setup, c.list[index], moved);
    }

    INLINE bool take_assignment() {
        const DevComm& dev_comm = c.setup.dev_comm;
        u32& taken = own_channel(dev_comm).assignments[threadIdx.x];
        const Flag128 seen = load_acquire(&dev_comm.staging->fifos[threadIdx.x - 2 * MAX_RANKS].assigned);
        if (!is_step(seen, taken + 1)) return false;
        taken++;
        go_to(u32(seen.low >> 16), 0);
        return true;
    }

    INLINE bool is_finished() {
        while (index != END_OF_LIST) {
            if (has_transfer() && polled.is_finished()) go_to(polled.transfer.next, 0);
            else if (has_transfer() || !take_assignment()) return false;
        }
        return true;
    }
    INLINE bool may_move() const { return has_transfer(); }
    INLINE bool waits(bool) const { return index != END_OF_LIST; }
};

INLINE bool run_list(const TransferList& c) {
    const DevComm& dev_comm = c.setup.dev_comm;
    ChannelState& own = own_channel(dev_comm);
    const u32 t = threadIdx.x, first = t < FIFOS ? c.first[t] : END_OF_LIST;
    if (c.uses_proxy && !dev_comm.resumes && blockIdx.x == 0 && t == 0)
        release(&dev_comm.staging->listed, flag({u64(c.setup.count) << 16, 0}, ++own.lists), true, nullptr);

    OneFifo work{c, first, begin_polling(c.setup, c.list[first == END_OF_LIST ? 0 : first], 0)};
    if (first != END_OF_LIST && dev_comm.resumes) {
        work.go_to(own.cursors[t], own.chunks_moved[t]);
    } else if (first != END_OF_LIST && work.polled.fifo.other == PROXY) {
        // Only one block serves a proxy FIFO.
        work.index = work.polled.chunks ? UNASSIGNED : END_OF_LIST;
    }
    const bool finished = run_transfers(c.setup, work);
    if (t < FIFOS && dev_comm.yields) own.cursors[t] = work.index;
    return finished;
}

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) transfer_list(PARAMETER TransferList c) {
    await_previous_kernel();
    const DevComm& dev_comm = c.setup.dev_comm;
    if ((leaves_broken(dev_comm) || !run_list(c)) && call_fails(dev_comm)) poison_receives(c.setup, c.list);
}
