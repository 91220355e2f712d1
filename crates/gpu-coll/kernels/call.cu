// What the protocols share: how a call is cut into chunks, and the step flags that synchronise the ranks.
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
    INLINE ChannelState& channel(u32 rank) const { return c.dev_comm.channels[rank][blockIdx.x]; }
    INLINE bool sends(u32 rank) const { return c.from == EVERYONE || c.from == rank; }
    INLINE bool receives(u32 rank) const { return c.to == EVERYONE || c.to == rank; }
    INLINE u32 after_me(u32 distance) const { return me + distance < size ? me + distance : me + distance - size; }
    INLINE u8* slot(u32 rank, u32 step, u32 index) const { return channel(rank).slots[(base + step) % 2] + index * c.slot; }

    // The position of a rank's piece in the buffers. LL and Direct never move the first piece away from rank 0.
    INLINE u32 piece_of(u32 rank) const {
        if (PROTOCOL == PROTOCOL_LL || PROTOCOL == PROTOCOL_DIRECT) return rank;
        return rank >= c.first_owner ? rank - c.first_owner : rank + size - c.first_owner;
    }
    // Where in each piece this block's chunk of `round` lies, and how long it is in the piece of `owner`.
    INLINE u64 offset(u32 round) const { return (u64(round) * gridDim.x + blockIdx.x) * c.chunk; }
    INLINE u32 bytes(u32 owner, u32 round) const {
        return within(c.total, piece_of(owner) * c.piece + offset(round), within(c.piece, offset(round), c.chunk));
    }
    INLINE const u8* input(u32 to, u32 round) const { return c.send + piece_of(to) * c.send_stride + offset(round); }
    INLINE u8* output(u32 from, u32 round) const { return c.recv + piece_of(from) * c.recv_stride + offset(round); }
    // The bytes that `from` sends to `to` in `round`, before any result is forwarded.
    INLINE u32 bytes(u32 from, u32 to, u32 round) const {
        return sends(from) && (c.split || receives(to)) ? bytes(to, round) : 0;
    }

    INLINE bool is_connected_to(u32 peer) const {
        return protocol() == PROTOCOL_RING ? peer == c.ring[1] || peer == c.ring[size - 1] : peer < size && peer != me;
    }
    // Thread t polls the flags of rank t.
    INLINE bool has_peer() const { return is_connected_to(threadIdx.x); }

    INLINE bool peers_finished(u32 step) const {
        if (!has_peer()) return true;
        const Flag128* at = &channel(me).flags[(base + step) % 2][threadIdx.x];
        Flag128 seen;
        return spin(c.dev_comm, threadIdx.x, [&] { return is_step(seen = load_acquire(at), base + step); }) &&
               agrees(c.dev_comm, threadIdx.x, seen, flag(c.signature, base + step));
    }

    INLINE void raise_flags(u32 step, bool publishes) const {
        // An LL flag repeats after 2^31 steps. Twice in that time, clear the lines that peers write next.
        const bool wipes = (base + step) % (1 << 30) < 2;
        if (wipes) {
            for (u32 i = threadIdx.x; i < LL_BYTES / 8; i += THREADS) channel(me).lines[(base + step + 1) % 2][i] = {};
        }
        if (publishes || wipes) barrier_before_release();
        // Other threads than those that poll wait for the fence, so that the two overlap.
        const u32 peer = threadIdx.x - (publishes ? THREADS / 2 : 0);
        if (!is_connected_to(peer)) return;
        Flag128* at = &channel(peer).flags[(base + step) % 2][me];
        if (publishes || wipes) release(at, flag(c.signature, base + step), c.dev_comm.system, c.dev_comm.doorbells[peer]);
        else store_relaxed(at, flag(c.signature, base + step));
    }

    // The value that a rank writes into its peers' `withdrawals` when it abandons this call. It is never 0.
    INLINE u64 withdrawal() const { return u64(1) << 32 | base; }
    INLINE bool peer_has_withdrawn() const {
        return has_peer() && load_relaxed(&channel(me).withdrawals[threadIdx.x]) == withdrawal();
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
        for (u32 at = threadIdx.x / GROUP * SPAN; at < length; at += GROUPS * SPAN)
            copy_unaligned(to + at, spare + at, least(length - at, SPAN));
    }

    INLINE bool ll_step() const;
    INLINE void simple_step(u32 step) const;
    INLINE bool direct_step(u32 step) const;
    INLINE void withdraw() const;
    INLINE void poison_output() const;
};
