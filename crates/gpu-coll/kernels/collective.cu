// The kernel of a collective among GPUs that map each other's memory. It runs one of four protocols:
//
// - ll.cu: one step, with the flag inside the data, as in NCCL. For small calls.
// - simple.cu: pipelined through slots in the receivers' memory. One-shot, or two-shot if the call is split.
// - ring.cu: forwarded from neighbour to neighbour, where not all pairs of GPUs have peer access.
// - direct.cu: straight between registered buffers, with no intermediate copy.

// Poisons this block's chunks of every piece of the output, in every round.
template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::poison_output() const {
#pragma unroll 1
    for (u32 round = 0; round < c.rounds && receives(me); round++) {
        fill(c.poison.value, c.recv_stride ? size : 1, c.chunk, [&](u32 rank) {
            const u8* piece = c.split ? c.recv : c.recv + rank * c.recv_stride;
            return Span{output(rank, round), nullptr, piece == c.poison.preserved ? 0 : bytes(rank, round)};
        });
    }
}

template <u32 PROTOCOL> COLD void end_failed_call(const Collective& c, u32 base) {
    const Call<PROTOCOL> call{c, c.dev_comm.rank, c.dev_comm.size, base};
    if (call.protocol() == PROTOCOL_DIRECT) barrier_before_release(), call.withdraw();
    call.poison_output();
}

// `Plan::waits` in src/plan.rs gives the same number.
template <u32 PROTOCOL> INLINE u32 last_step(const Call<PROTOCOL>& call) {
    if (call.protocol() == PROTOCOL_RING) return call.c.rounds * ring_hops(call.c);
    if (call.protocol() == PROTOCOL_DIRECT) return 2;
    return call.c.rounds + call.c.split;
}

// The body of every collective kernel. src/kernels.rs generates the entry points.
template <u32 PROTOCOL> INLINE void run_call(const Collective& c) {
    ChannelState& own = own_channel(c.dev_comm);
    const u32 steps = own.steps;
    const Call<PROTOCOL> call{c, c.dev_comm.rank, c.dev_comm.size, steps + FIRST_STEP};
    const u32 protocol = call.protocol(), last = last_step(call);
    auto work = [&](u32 step) {
        if (protocol == PROTOCOL_SIMPLE) call.simple_step(step);
        else if (protocol == PROTOCOL_RING) Ring<PROTOCOL>{call, c, step}.run();
        else if (!call.direct_step(step)) return false;
        if (step < last) call.raise_flags(step, true);
        return true;
    };
    auto ready = [&](u32 step) { return call.peers_finished(step - 1); };
    Progress progress = UNFINISHED;
    if (!leaves_broken(c.dev_comm)) {
        if (protocol != PROTOCOL_LL) progress = run_steps(c.dev_comm, last, ready, work);
        else if (call.ll_step()) progress = FINISHED_NOW;
    }
    if (progress == FINISHED_NOW && threadIdx.x == 0) own.steps = steps + last, atomicAdd(&own.calls, 1u);
    if (progress == UNFINISHED && call_fails(c.dev_comm)) end_failed_call<PROTOCOL>(c, call.base);
}
