// The LL (low latency) protocol, as in NCCL. Each 8-byte half of a line is 4 bytes of data and a 4-byte flag,
// so no fence is needed:
//
//     | data 0..3 | flag | data 4..7 | flag |
//
// There is one step, in which each rank writes twice the size of its pieces. The step flags only compare
// signatures, and keep a rank that receives nothing from running ahead.

// Up to 8 bytes, from any address.
INLINE u64 load_bytes(const u8* at, u32 count) {
    if (count == 8 && u64(at) % 8 == 0) return *(const u64*)at;
    u64 value = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++)
        if (i < count) value |= u64(at[i]) << 8 * i;
    return value;
}

template <u32 PROTOCOL> INLINE bool Call<PROTOCOL>::ll_step() const {
    __shared__ Vector received[LL_BYTES / sizeof(Vector)];
    const u32 length = bytes(0, 0), lines = (length + 7) / 8, stride = c.chunk / 8;
    const u64 mark = u64(base | 1u << 31) << 32;
    for (u32 i = threadIdx.x; i < size * lines && sends(me); i += THREADS) {
        const u32 peer = after_me(size - 1 - i / lines), line = i % lines;
        if (!receives(peer)) continue;
        const u64 data = load_bytes(input(peer, 0) + 8 * line, least(length - 8 * line, 8));
        if (peer == me) ((u64*)received)[me * stride + line] = data;
        else store_relaxed(&channel(peer).lines[base % 2][me * stride + line], Flag128{mark | u32(data), mark | data >> 32});
    }
    raise_flags(0, false);
    // The threads that poll step flags take lines last, so that both waits overlap when there are few lines.
    bool arrived = peers_finished(0);
    for (u32 i = THREADS - 1 - threadIdx.x; i < (size - 1) * lines && receives(me) && arrived; i += THREADS) {
        const u32 peer = after_me(1 + i / lines), line = peer * stride + i % lines;
        if (!sends(peer)) continue;
        Flag128 seen;
        arrived = spin(c.dev_comm, peer, [&] {
            seen = load_relaxed(&channel(me).lines[base % 2][line]);
            return (seen.low ^ mark) >> 32 == 0 && (seen.high ^ mark) >> 32 == 0;
        });
        ((u64*)received)[line] = u32(seen.low) | seen.high << 32;
    }
    if (!barrier_after_acquire(arrived)) return false;
    if (!receives(me)) return true;
    auto from = [&](u32 rank) { return (u8*)received + rank * c.chunk; };
    if (c.reduces) reduce_into_output(0, from(0), from);
    else copy<IS_EITHER>(size, length, [&](u32 rank) { return Span{output(rank, 0), from(rank), bytes(rank, me, 0)}; });
    return true;
}
