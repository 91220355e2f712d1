// The Simple protocol, through slots in the receivers' memory. Step s pushes chunk s, and reduces or copies
// chunk s - 1. In a split call it also pulls the other ranks' results for chunk s - 2, which makes a
// pipelined reduce-scatter and all-gather. Slot r holds what rank r pushed, and slot `size` this rank's
// result.

template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::simple_step(u32 step) const {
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
