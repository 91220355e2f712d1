// Collectives among GPUs that map each other's memory. There are four protocols:
//
// - LL (low latency): one step, with the flag inside the data, as in NCCL. For small calls.
// - Simple: pipelined through slots in the receivers' memory. One-shot, or two-shot if the call is split.
// - Ring: forwarded from neighbour to neighbour, where not all pairs of GPUs have peer access.
// - Direct: straight between registered buffers, with no intermediate copy.
//
// Each thread block is one channel, and works only with the same channel of its peers. A call is a series of
// steps, numbered through the communicator's life. In step s a block writes buffers of parity s, reads what
// its peers wrote in step s - 1, and ends by raising its flag for s. It begins once its peers' flags for s -
// 1 are up, so nobody still reads what it overwrites. A call's first step only writes and its last only
// reads, so the last of one call is the first of the next, and a small call waits once.

// Step numbers begin just short of wrapping, so that every program crosses that point at once.
constexpr u32 FIRST_STEP = -100u;

// The generic kernel serves any call. Its register spills would slow the common calls, so those have a
// specialised kernel for each protocol. Ranks need not choose the same kernel.
constexpr u32 ANY_CALL = ~0u;

template <u32 PROTOCOL> struct Call {
    static constexpr bool COMMON = PROTOCOL != ANY_CALL;
    const Collective& c;
    const u32 me, size;
    const u32 base;  // The number of the call's first step.

    INLINE u32 protocol() const { return COMMON ? PROTOCOL : c.protocol; }
    INLINE ChannelState& block(u32 rank) const { return c.dev_comm.blocks[rank][blockIdx.x]; }
    INLINE bool sends(u32 rank) const { return c.from == EVERYONE || c.from == rank; }
    INLINE bool receives(u32 rank) const { return c.to == EVERYONE || c.to == rank; }
    INLINE u32 after_me(u32 distance) const { return me + distance < size ? me + distance : me + distance - size; }
    INLINE u8* slot(u32 rank, u32 step, u32 index) const { return block(rank).slots[(base + step) % 2] + index * c.slot; }

    // Where in each piece this block's chunk of `round` lies, and how long it is in the piece of `owner`.
    INLINE u64 offset(u32 round) const { return (u64(round) * gridDim.x + blockIdx.x) * c.chunk; }
    INLINE u32 bytes(u32 owner, u32 round) const {
        return within(c.total, owner * c.piece + offset(round), within(c.piece, offset(round), c.chunk));
    }
    INLINE const u8* input(u32 to, u32 round) const { return c.send + to * c.send_stride + offset(round); }
    INLINE u8* output(u32 from, u32 round) const { return c.recv + from * c.recv_stride + offset(round); }
    // The bytes that `from` sends to `to` in `round`, before any result is forwarded.
    INLINE u32 bytes(u32 from, u32 to, u32 round) const {
        return sends(from) && (c.split || receives(to)) ? bytes(to, round) : 0;
    }

    // Thread t raises and polls the flags of rank t, if the protocol connects the two ranks.
    INLINE bool tends_flag() const {
        const u32 peer = threadIdx.x;
        return protocol() == PROTOCOL_RING ? peer == c.ring[1] || peer == c.ring[size - 1] : peer < size && peer != me;
    }

    INLINE bool peers_finished(u32 step) const {
        if (!tends_flag()) return true;
        const Flag128* at = &block(me).flags[(base + step) % 2][threadIdx.x];
        Flag128 seen;
        return spin(c.dev_comm, threadIdx.x, [&] { return is_step(seen = load_acquire(at), base + step); }) &&
               agrees(c.dev_comm, threadIdx.x, seen, flag(c.signature, base + step));
    }

    INLINE void raise_flags(u32 step, bool publishes) const {
        // An LL flag repeats after 2^31 steps. Twice in that time, clear the lines that peers write next.
        const bool wipes = (base + step) % (1 << 30) < 2;
        if (wipes) {
            for (u32 i = threadIdx.x; i < INBOX_BYTES / 8; i += THREADS) block(me).lines[(base + step + 1) % 2][i] = {};
        }
        if (publishes || wipes) barrier_before_release();
        if (!tends_flag()) return;
        Flag128* at = &block(threadIdx.x).flags[(base + step) % 2][me];
        if (publishes || wipes) release(at, flag(c.signature, base + step), c.dev_comm.system, c.dev_comm.doorbells[threadIdx.x]);
        else store_relaxed(at, flag(c.signature, base + step));
    }

    // The value that a rank writes into its peers' `withdrawals` when it abandons this call. It is never 0.
    INLINE u64 withdrawal() const { return u64(1) << 32 | base; }
    INLINE bool peer_has_withdrawn() const {
        return tends_flag() && load_relaxed(&block(me).withdrawals[threadIdx.x]) == withdrawal();
    }

    // Reduces this rank's chunk of `round` into its output. If the output is not whole vectors, or if peers
    // need the result too, it goes through `spare`.
    template <class Source> INLINE void reduce_into_output(u32 round, u8* spare, Source source) const {
        const u32 length = bytes(me, round);
        u8* to = output(me, round);
        const bool straight = receives(me) && whole_vectors(to, length);
        reduce<COMMON>(c, length, true, source, straight && c.split ? 2 : 1, [&](u32 i) { return i || (straight && !c.split) ? to : spare; });
        if (straight || !receives(me)) return;
        __syncthreads();
        for (u32 at = threadIdx.x / TEAM * SPAN; at < length; at += TEAMS * SPAN)
            copy_unaligned(to + at, spare + at, least(length - at, SPAN));
    }

    INLINE bool by_lines() const;
    INLINE void slots_step(u32 step) const;
    INLINE void ring_step(u32 step) const;
    INLINE bool direct_step(u32 step) const;
    INLINE void withdraw() const;
    INLINE void poison_output() const;
};

// Up to 8 bytes, from any address.
INLINE u64 load_bytes(const u8* at, u32 count) {
    if (count == 8 && u64(at) % 8 == 0) return *(const u64*)at;
    u64 value = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        if (i < count) value |= u64(at[i]) << 8 * i;
    return value;
}

// The LL protocol. Each 8-byte half of a line is 4 bytes of data and a 4-byte flag, so no fence is needed:
//
// ```
//     | data 0..3 | flag | data 4..7 | flag |
// ```
//
// There is one step, in which each rank writes twice the size of its pieces. The step flags only compare
// signatures, and keep a rank that receives nothing from running ahead.
template <u32 PROTOCOL> INLINE bool Call<PROTOCOL>::by_lines() const {
    __shared__ Vector inbox[INBOX_BYTES / sizeof(Vector)];
    const u32 length = bytes(0, 0), lines = (length + 7) / 8, stride = c.chunk / 8;
    const u64 mark = u64(base | 1u << 31) << 32;
    for (u32 i = threadIdx.x; i < size * lines && sends(me); i += THREADS) {
        const u32 peer = after_me(size - 1 - i / lines), line = i % lines;
        if (!receives(peer)) continue;
        const u64 data = load_bytes(input(peer, 0) + 8 * line, least(length - 8 * line, 8));
        if (peer == me) ((u64*)inbox)[me * stride + line] = data;
        else store_relaxed(&block(peer).lines[base % 2][me * stride + line], Flag128{mark | u32(data), mark | data >> 32});
    }
    raise_flags(0, false);
    // The threads that poll step flags take lines last, so that both waits overlap when there are few lines.
    bool arrived = peers_finished(0);
    for (u32 i = THREADS - 1 - threadIdx.x; i < (size - 1) * lines && receives(me) && arrived; i += THREADS) {
        const u32 peer = after_me(1 + i / lines), line = peer * stride + i % lines;
        if (!sends(peer)) continue;
        Flag128 seen;
        arrived = spin(c.dev_comm, peer, [&] {
            seen = load_relaxed(&block(me).lines[base % 2][line]);
            return (seen.low ^ mark) >> 32 == 0 && (seen.high ^ mark) >> 32 == 0;
        });
        ((u64*)inbox)[line] = u32(seen.low) | seen.high << 32;
    }
    if (!barrier_after_acquire(arrived)) return false;
    if (!receives(me)) return true;
    auto from = [&](u32 rank) { return (u8*)inbox + rank * c.chunk; };
    if (c.reduces) reduce_into_output(0, from(0), from);
    else copy<IS_EITHER>(size, length, [&](u32 rank) { return Span{output(rank, 0), from(rank), bytes(rank, me, 0)}; });
    return true;
}

// The Simple protocol, through slots in the receivers' memory. Step s pushes chunk s, and reduces or copies
// chunk s - 1. In a split call it also pulls the other ranks' results for chunk s - 2, which makes a
// pipelined reduce-scatter and all-gather. Slot r holds what rank r pushed, and slot `size` this rank's
// result.
template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::slots_step(u32 step) const {
    auto straight = [&](u32 round) { return !c.reduces || whole_vectors(input(me, round), bytes(me, round)); };
    if (step >= 1 && step <= c.rounds) {
        const u32 round = step - 1;
        auto from = [&](u32 rank) { return rank == me && straight(round) ? input(me, round) : slot(me, round, rank); };
        if (c.reduces && (c.split || receives(me))) reduce_into_output(round, slot(me, step, size), from);
        if (!c.reduces) {
            copy<IS_EITHER>(c.split ? 2 : size, c.chunk, [&](u32 i) {
                if (!c.split) return Span{output(i, round), from(i), bytes(i, me, round)};
                return Span{i ? output(me, round) : slot(me, step, size), from(c.from), bytes(me, round)};
            });
        }
    }
    if (step < c.rounds && sends(me)) {
        copy<IS_SOURCE>(straight(step) ? size - 1 : size, c.chunk, [&](u32 i) {
            const u32 peer = after_me(i + 1);
            return Span{slot(peer, step, me), input(peer, step), bytes(me, peer, step)};
        });
    }
    if (step >= 2 && c.split && receives(me)) {
        copy<IS_TARGET>(size - 1, c.chunk, [&](u32 i) {
            const u32 peer = after_me(i + 1);
            return Span{output(peer, step - 2), slot(peer, step - 1, size), bytes(peer, step - 2)};
        });
    }
}

// Where only neighbours share memory. Pieces are forwarded unreduced, so the tree is the same: a round
// is size - 1 hops, and as many again to pass on the results of a split call. Slot r holds what is on
// its way to rank r, slot `size + r` what has arrived from rank r, and slot `2 * size` the result.
template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::ring_step(u32 step) const {
    const u32 hops = (size - 1) * (c.split ? 2 : 1), right = c.ring[1];
    // Where all ranks get the same piece, one copy of it travels.
    const bool same = c.send_stride == 0;
    auto in_transit = [&](u32 rank, u32 when, u32 to) { return slot(rank, when, same ? 0 : to); };
    auto travelling = [&](u32 from, u32 to, u32 round) { return same && sends(from) ? bytes(to, round) : bytes(from, to, round); };
    auto arrival = [&](u32 from, u32 round) { return c.reduces || c.split ? slot(me, round, size + from) : output(from, round); };
    if (step > 0) {
        const u32 round = (step - 1) / hops, hop = (step - 1) % hops;
        const u32 origin = c.ring[size - 1 - hop % (size - 1)];
        const u8* result = slot(me, step - 1, 0);
        if (hop < size - 1) {
            const u32 onward = size - 2 - hop;
            copy<IS_EITHER>(1 + (same ? least(onward, 1) : onward), c.chunk, [&](u32 i) {
                const u32 to = c.ring[i];
                const u8* from = in_transit(me, step - 1, to);
                if (i == 0) return Span{arrival(origin, round), from, bytes(origin, me, round)};
                return Span{in_transit(right, step, to), from, travelling(origin, to, round)};
            });
        }
        if (hop == size - 2 && (c.split || (c.reduces && receives(me)))) {
            result = c.reduces ? slot(me, 0, 2 * size) : arrival(c.from, round);
            if (c.reduces) reduce_into_output(round, slot(me, 0, 2 * size), [&](u32 rank) { return arrival(rank, round); });
            __syncthreads();
        }
        if (hop >= size - 2 && c.split) {
            const u32 owner = hop == size - 2 ? me : origin;
            const bool keeps = receives(me) && !(owner == me && c.reduces);
            copy<IS_EITHER>(2, c.chunk, [&](u32 i) {
                const u32 length = (i ? hop + 1 < hops : keeps) ? bytes(owner, round) : 0;
                return Span{i ? slot(right, step, 0) : output(owner, round), result, length};
            });
        }
    }
    if (step % hops == 0 && step / hops < c.rounds && sends(me)) {
        const u32 round = step / hops;
        copy<IS_EITHER>(same ? 2 : size, c.chunk, [&](u32 i) {
            const u32 to = c.ring[i];
            if (i == 0) return Span{arrival(me, round), input(me, round), bytes(me, me, round)};
            return Span{in_transit(right, step, to), input(to, round), travelling(me, to, round)};
        });
    }
}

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
    if (tends_flag() && !block(me).withdrawn) {
        fence(true);  // For a peer that waits below: our accesses to its buffers come first.
        store_relaxed(&block(threadIdx.x).withdrawals[me], withdrawal());
        fence(true);
        auto has_done = [&](u32 step) { return is_step(load_relaxed(&block(me).flags[(base + step) % 2][threadIdx.x]), base + step); };
#pragma unroll 1
        for (u32 polls = 0; polls < (has_done(0) ? MOST_POLLS : PATIENCE) && !has_done(1) && !peer_has_withdrawn(); polls++)
            relax();
        fence(true);
    }
    barrier_after_acquire(true);
    if (threadIdx.x == 0) block(me).withdrawn = 1;
}

// Poisons this block's chunks of every piece of the output, in every round.
template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::poison_output() const {
#pragma unroll 1
    for (u32 round = 0; round < c.rounds && receives(me); round++) {
        fill(c.poison.value, c.recv_stride ? size : 1, c.chunk, [&](u32 rank) {
            const u8* piece = c.split ? c.recv : c.recv + rank * c.recv_stride;
            return Span{output(rank, round), nullptr, piece == c.poison.spared ? 0 : bytes(rank, round)};
        });
    }
}

template <u32 PROTOCOL> COLD void end_failed_call(const Collective& c, u32 base) {
    const Call<PROTOCOL> call{c, c.dev_comm.rank, c.dev_comm.size, base};
    if (call.protocol() == PROTOCOL_DIRECT) barrier_before_release(), call.withdraw();
    call.poison_output();
}

// The body of every collective kernel. src/kernels.rs generates the entry points.
template <u32 PROTOCOL> INLINE void run_call(const Collective& c) {
    ChannelState& own = own_block(c.dev_comm);
    const u32 size = c.dev_comm.size, steps = own.steps;
    const Call<PROTOCOL> call{c, c.dev_comm.rank, size, steps + FIRST_STEP};
    const u32 protocol = call.protocol();
    const u32 last = protocol == PROTOCOL_RING     ? c.rounds * (size - 1) * (1 + c.split)
                     : protocol == PROTOCOL_DIRECT ? 2
                                                   : c.rounds + c.split;
    auto work = [&](u32 step) {
        if (protocol == PROTOCOL_SLOTS) call.slots_step(step);
        else if (protocol == PROTOCOL_RING) call.ring_step(step);
        else if (!call.direct_step(step)) return false;
        if (step < last) call.raise_flags(step, true);
        return true;
    };
    auto ready = [&](u32 step) { return call.peers_finished(step - 1); };
    Progress progress = UNFINISHED;
    if (!leaves_broken(c.dev_comm)) {
        if (protocol != PROTOCOL_LINES) progress = run_steps(c.dev_comm, last, ready, work);
        else if (call.by_lines()) progress = FINISHED_NOW;
    }
    if (progress == FINISHED_NOW && threadIdx.x == 0) own.steps = steps + last, atomicAdd(&own.calls, 1u);
    if (progress == UNFINISHED && call_fails(c.dev_comm)) end_failed_call<PROTOCOL>(c, call.base);
}
