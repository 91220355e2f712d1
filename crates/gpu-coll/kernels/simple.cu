// The Simple protocol, through slots in the receivers' memory. Step s pushes chunk s, and reduces or copies
// chunk s - 1. In a split call it also pulls the other ranks' results for chunk s - 2, which makes a
// pipelined reduce-scatter and all-gather. Slot r holds what rank r pushed, and slot `size` this rank's
// result. The root of a split call has an empty piece, so it sends and receives the buffer at most once.

template <u32 PROTOCOL> INLINE void Call<PROTOCOL>::simple_step(u32 step) const {
    auto straight = [&](u32 round) { return !c.reduces || whole_vectors(input(me, round), bytes(me, round)); };
    // Whether this rank's chunk goes to every output, its own included, so that one pass can write them all.
    auto fans_out = [&](u32 round) {
        return !c.reduces && !c.send_stride && c.to == EVERYONE && sends(me) &&
               whole_vectors(input(me, round), bytes(me, round)) && whole_vectors(output(me, round), 0);
    };
    // The root of a split broadcast writes its own output as it pushes, and pulls nothing.
    const bool is_split_broadcast_root = c.split && c.from == me;
    if (step >= 1 && step <= c.rounds) {
        const u32 round = step - 1;
        auto from = [&](u32 rank) { return rank == me && straight(round) ? input(me, round) : slot(me, round, rank); };
        if (c.reduces && (c.split || receives(me))) reduce_into_output(round, slot(me, step, size), from);
        if (!c.reduces) {
            copy<IS_EITHER>(c.split ? 2 : size - fans_out(round), c.chunk, [&](u32 i) {
                if (!c.split) return Span{output(after_me(i + 1), round), from(after_me(i + 1)), bytes(after_me(i + 1), me, round)};
                return Span{i ? output(me, round) : slot(me, step, size), from(c.from), bytes(me, round)};
            });
        }
    }
    if (step < c.rounds && fans_out(step)) {
        const bool is_in_place = output(me, step) == input(me, step);
        auto target = [&](u32 i) { return i + 1 < size ? slot(after_me(i + 1), step, me) : output(me, step); };
        copy_to_all(input(me, step), bytes(me, step), size - is_in_place, target);
    } else if (step < c.rounds && sends(me)) {
        auto push = [&](u32 i) {
            const u32 peer = after_me(i + 1);
            return Span{slot(peer, step, me), input(peer, step), bytes(me, peer, step)};
        };
        if (is_split_broadcast_root && c.recv != c.send) copy_also_to_output(size - 1, c.chunk, push, c.send, c.recv);
        else copy<IS_SOURCE>(straight(step) ? size - 1 : size, c.chunk, push);
    }
    if (step >= 2 && c.split && receives(me) && !is_split_broadcast_root) {
        copy<IS_TARGET>(size - 1, c.chunk, [&](u32 i) {
            const u32 peer = after_me(i + 1);
            return Span{output(peer, step - 2), slot(peer, step - 1, size), bytes(peer, step - 2)};
        });
    }
}
