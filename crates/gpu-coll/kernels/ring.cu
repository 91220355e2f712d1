// The Ring protocol, for GPUs of which only neighbours have peer access.
//
// Unlike NCCL's ring it forwards pieces unreduced, so that their destination reduces them in the same tree as
// the other protocols do. A round moves one chunk of every piece. It takes size - 1 hops, and in a split call
// as many again to pass the results round. With four ranks in the order A B C D, rank A does this:
//
//     step   hop   arrives from D       A keeps      A sends to B
//      0                                A->A         A->B, A->C, A->D                    start_round
//      1      0    D->A, D->B, D->C     D->A         D->B, D->C                          forward_pieces
//      2      1    C->A, C->B           C->A         C->B                                forward_pieces
//      3      2    B->A                 B->A                                             forward_pieces
//                                       its result                                       finish_own_piece
//                                                    A's result, if split                forward_result
//      4      3    D's result           D's result   D's result                          forward_result
//      5      4    C's result           C's result   C's result                          forward_result
//      6      5    B's result           B's result                                       forward_result
//
// X->Y is the piece that X has for Y. The last step of a round is also step 0 of the next.
//
// Slot r holds the piece that is on its way to rank r, slot `size + r` the piece that has arrived from rank r,
// and slot `2 * size` this rank's result. A forwarded result travels in slot 0.

INLINE u32 ring_hops(const Collective& c) { return (c.dev_comm.size - 1) * (c.split ? 2 : 1); }

// One step of one block.
template <u32 PROTOCOL> struct Ring {
    const Call<PROTOCOL>& call;
    const Collective& c;
    const u32 step;

    INLINE u32 right() const { return c.ring[1]; }
    // Where a rank has the same piece for all ranks, only one copy of it travels.
    INLINE bool has_one_piece() const { return c.send_stride == 0; }

    // The slot of `rank` through which the piece for `to` passes in step `when`.
    INLINE u8* transit_slot(u32 rank, u32 when, u32 to) const { return call.slot(rank, when, has_one_piece() ? 0 : to); }

    // The one copy travels whether or not `to`, the next rank, needs it.
    INLINE u32 transit_bytes(u32 from, u32 to, u32 round) const {
        return has_one_piece() && call.sends(from) ? call.bytes(to, round) : call.bytes(from, to, round);
    }

    // Where this rank keeps its piece from `from`: in the output, unless it has more to do with it.
    INLINE u8* destination(u32 from, u32 round) const {
        return c.reduces || c.split ? call.slot(call.me, round, call.size + from) : call.output(from, round);
    }

    // Keeps this rank's piece for itself, and sends its other pieces to the right.
    INLINE void start_round(u32 round) const {
        const u32 me = call.me;
        copy<IS_EITHER>(has_one_piece() ? 2 : call.size, c.chunk, [&](u32 distance) {
            if (distance == 0) return Span{destination(me, round), call.input(me, round), call.bytes(me, me, round)};
            const u32 to = c.ring[distance];
            return Span{transit_slot(right(), step, to), call.input(to, round), transit_bytes(me, to, round)};
        });
    }

    // Keeps the piece that `origin` has for this rank, and sends on those for the `remaining` ranks to the right.
    INLINE void forward_pieces(u32 round, u32 origin, u32 remaining) const {
        const u32 me = call.me, forwarded = has_one_piece() ? least(remaining, 1) : remaining;
        copy<IS_EITHER>(1 + forwarded, c.chunk, [&](u32 distance) {
            const u32 to = c.ring[distance];
            const u8* from = transit_slot(me, step - 1, to);
            if (distance == 0) return Span{destination(origin, round), from, call.bytes(origin, me, round)};
            return Span{transit_slot(right(), step, to), from, transit_bytes(origin, to, round)};
        });
    }

    // Once every rank's piece has arrived: reduces them if the call reduces, and returns where the result is.
    INLINE const u8* finish_own_piece(u32 round) const {
        u8* const reduced = call.slot(call.me, 0, 2 * call.size);
        if (c.reduces) call.reduce_into_output(round, reduced, [&](u32 rank) { return destination(rank, round); });
        __syncthreads();
        return c.reduces ? reduced : destination(c.from, round);
    }

    // Copies the result of `owner` to the output, and sends it to the right unless this is its last hop.
    INLINE void forward_result(u32 round, u32 owner, const u8* result, bool is_last_hop) const {
        const bool is_in_output = owner == call.me && c.reduces;
        const bool keeps = call.receives(call.me) && !is_in_output;
        copy<IS_EITHER>(2, c.chunk, [&](u32 i) {
            const u32 bytes = call.bytes(owner, round);
            if (i == 0) return Span{call.output(owner, round), result, keeps ? bytes : 0};
            return Span{call.slot(right(), step, 0), result, is_last_hop ? 0 : bytes};
        });
    }

    // Handles what the left neighbour sent in the previous step.
    INLINE void receive(u32 round, u32 hop) const {
        const u32 others = call.size - 1, last_piece_hop = others - 1;
        const u32 origin = c.ring[others - hop % others];
        if (hop <= last_piece_hop) forward_pieces(round, origin, last_piece_hop - hop);

        u32 owner = origin;
        const u8* result = call.slot(call.me, step - 1, 0);
        const bool has_own_result = c.split || (c.reduces && call.receives(call.me));
        if (hop == last_piece_hop && has_own_result) {
            owner = call.me;
            result = finish_own_piece(round);
        }
        if (hop >= last_piece_hop && c.split) forward_result(round, owner, result, hop + 1 == ring_hops(c));
    }

    INLINE void run() const {
        const u32 hops = ring_hops(c);
        if (step > 0) receive((step - 1) / hops, (step - 1) % hops);
        if (step % hops == 0 && step / hops < c.rounds && call.sends(call.me)) start_round(step / hops);
    }
};
