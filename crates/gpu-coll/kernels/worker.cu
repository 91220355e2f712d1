// The worker kernel, for hierarchical collectives between nodes. It announces the call to the proxy thread,
// which runs the schedule, and then copies and reduces as that thread commands. See src/hierarchical/mod.rs.

INLINE u32 operands(const Command& command) { return command.sources + command.targets; }
INLINE bool is_partial(const Command& command, u32 index) { return command.partials >> index & 1; }

// Reduces elements `first` and later, one at a time. It serves every type and operator, at any alignment.
OUTLINE void reduce_each(const Command& command, u32 first, u32 ranks, u32 type, u32 op) {
    with_type(type, [&](auto result) {
        using T = decltype(result);
        using Wide = decltype(widen(result));
        const u32 sources = command.sources;
        for (u32 element = first + threadIdx.x; element < command.count; element += THREADS) {
            Wide node[MAX_RANKS];
#pragma unroll 1
            for (u32 i = 0; i < sources; i++) {
                const u8* source = command.addresses[i];
                node[i] = is_partial(command, i) ? ((const Wide*)source)[element] : widen(((const T*)source)[element]);
            }
            reduce_nodes(node, sources, op);
            narrow(result, op == OP_AVG ? average(node[0], ranks) : node[0]);
#pragma unroll 1
            for (u32 i = sources; i < operands(command); i++) {
                if (is_partial(command, i)) ((Wide*)command.addresses[i])[element] = node[0];
                else ((T*)command.addresses[i])[element] = result;
            }
        }
    });
}

// Four elements, which one instruction loads or stores.
template <class T> struct alignas(4 * sizeof(T)) Quad {
    T at[4];
};

template <class T> INLINE Quad<float> load_quad(const Command& command, u32 source, u32 index) {
    if (is_partial(command, source)) return ((const Quad<float>*)command.addresses[source])[index];
    const Quad<T> quad = ((const Quad<T>*)command.addresses[source])[index];
    return {{widen(quad.at[0]), widen(quad.at[1]), widen(quad.at[2]), widen(quad.at[3])}};
}

template <class T> INLINE void store_in_targets(const Command& command, u32 index, Quad<T> quad) {
#pragma unroll 1
    for (u32 i = command.sources; i < operands(command); i++) ((Quad<T>*)command.addresses[i])[index] = quad;
}

// Either all targets are partial results, or none is.
template <class T> INLINE void store_quad(const Command& command, u32 index, Quad<float> sums, float divisor) {
    if (is_partial(command, command.sources)) return store_in_targets(command, index, sums);
    Quad<T> results;
#pragma unroll
    for (u32 e = 0; e < 4; e++) narrow(results.at[e], divisor == 1 ? sums.at[e] : sums.at[e] / divisor);
    store_in_targets(command, index, results);
}

// The fast path, for sums of floats. It takes WIDTH sources at a time, and there are at most two such
// subtrees. A missing source counts as -0, which changes no sum.
template <class T, u32 WIDTH> INLINE void sum_quads(const Command& command, float divisor) {
    constexpr u32 COLUMNS = DEPTH / WIDTH;
    const Quad<float> nothing = {{-0.0f, -0.0f, -0.0f, -0.0f}};
    const u32 quads = command.count / 4;
#pragma unroll 1
    for (u32 start = threadIdx.x; start < quads; start += COLUMNS * THREADS) {
        Quad<float> sums[COLUMNS];
#pragma unroll
        for (u32 column = 0; column < COLUMNS; column++) sums[column] = nothing;
#pragma unroll 1
        for (u32 first = 0; first < command.sources; first += WIDTH) {
            Quad<float> node[COLUMNS][WIDTH];
#pragma unroll
            for (u32 column = 0; column < COLUMNS; column++)
#pragma unroll
                for (u32 i = 0; i < WIDTH; i++) {
                    const u32 index = start + column * THREADS;
                    const bool exists = first + i < command.sources && index < quads;
                    node[column][i] = exists ? load_quad<T>(command, first + i, index) : nothing;
                }
#pragma unroll
            for (u32 column = 0; column < COLUMNS; column++)
#pragma unroll
                for (u32 e = 0; e < 4; e++) {
#pragma unroll
                    for (u32 gap = 1; gap < WIDTH; gap *= 2)
#pragma unroll
                        for (u32 i = 0; i < WIDTH; i += 2 * gap) node[column][i].at[e] += node[column][i + gap].at[e];
                    sums[column].at[e] += node[column][0].at[e];
                }
        }
#pragma unroll
        for (u32 column = 0; column < COLUMNS; column++)
            if (start + column * THREADS < quads) store_quad<T>(command, start + column * THREADS, sums[column], divisor);
    }
}

// Returns how many elements it has done.
template <class T> INLINE u32 sum_quads(const Command& command, float divisor) {
    if (command.sources <= 2) sum_quads<T, 2>(command, divisor);
    else sum_quads<T, 8>(command, divisor);
    return command.count / 4 * 4;
}

INLINE bool is_aligned(const Command& command) {
    u64 address_bits = 0;
    for (u32 i = 0; i < operands(command); i++) address_bits |= u64(command.addresses[i]);
    return address_bits % sizeof(Vector) == 0;
}

INLINE void run_reduction(const Worker& c, const Command& command) {
    u32 done = 0;
    if (is_aligned(command) && (c.op == OP_SUM || c.op == OP_AVG)) {
        const float divisor = c.op == OP_AVG ? c.ranks : 1;
        if (c.data_type == TYPE_F32) done = sum_quads<float>(command, divisor);
        else if (c.data_type == TYPE_BF16) done = sum_quads<BF16>(command, divisor);
        else if (c.data_type == TYPE_F16) done = sum_quads<F16>(command, divisor);
    }
    if (done < command.count) reduce_each(command, done, c.ranks, c.data_type, c.op);
}

INLINE void run_copy(const Command& command) {
    const u8* source = command.addresses[0];
    auto target = [&](u32 i) { return command.addresses[1 + i]; };
    if (command.targets > 1 && is_aligned(command) && command.count % sizeof(Vector) == 0)
        copy_to_all(source, command.count, command.targets, target);
    else
        copy<IS_EITHER>(command.targets, command.count, [&](u32 i) { return Span{target(i), source, command.count}; });
}

// Waits for the command with this `number`, and copies it to `command`, which is in shared memory. Returns false if
// the communicator fails first. Each thread takes two words.
INLINE bool fetch_command(const Worker& c, const CommandQueue& queue, u32 number, Command& command) {
    const u32 t = threadIdx.x;
    const Flag128* posted = (const Flag128*)&queue.commands[number % QUEUE_DEPTH];
    auto keep = [&](Flag128 words) { COPY_BITS((Flag128*)&command + t, &words, sizeof words); };
    auto has_arrived = [&] {
        const u64 tag = u64(u8(number)) << TAG_SHIFT;
        const Flag128 seen = load_acquire(posted + t), words = {seen.low ^ tag, seen.high ^ tag};
        keep(words);
        return (words.low | words.high) >> TAG_SHIFT == 0;
    };
    if (!barrier_after_acquire(t >= POLLED_WORDS / 2 || spin(c.dev_comm, PROXY, has_arrived))) return false;
    if (OFFSET_OF(Command, addresses) / sizeof(u64) + operands(command) <= POLLED_WORDS) return true;
    if (t >= POLLED_WORDS / 2 && t < sizeof(Command) / sizeof(Flag128)) keep(load_relaxed(posted + t));
    __syncthreads();
    return true;
}

// Runs this block's commands. Returns false if the communicator fails before the block has been told to finish.
INLINE bool run_commands(const Worker& c) {
    __shared__ Command command;
    ChannelState& own = own_channel(c.dev_comm);
    CommandQueue& queue = c.work->queues[blockIdx.x];
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        store_relaxed(&c.work->send, u64(c.send));
        store_relaxed(&c.work->recv, u64(c.recv));
        release(&c.work->announced, flag(c.signature, ++own.announcements), true, nullptr);
    }
#pragma unroll 1
    for (u32 number = own.commands + 1; fetch_command(c, queue, number, command); number++) {
        if (command.opcode == OPCODE_FINISH) {
            // There are no writes to publish, so this needs no fence.
            if (threadIdx.x == 0) store_relaxed(&queue.completed.flag, Flag128{number, 0}), own.commands = number;
            return true;
        }
        if (command.opcode == OPCODE_REDUCE) run_reduction(c, command);
        else run_copy(command);
        barrier_before_release();
        if (threadIdx.x == 0) release(&queue.completed.flag, Flag128{number, 0}, true, nullptr);
    }
    return false;
}

// Counts the block as having left. Returns whether it is the last to leave, and any has given up. Its writes were
// released with its last command.
INLINE bool is_last_of_failed_call(const Worker& c, bool has_given_up) {
    bool is_last = true;
    if (threadIdx.x == 0) {
        u32& departures = c.dev_comm.channels[c.dev_comm.rank]->departures;
        // The low byte counts the blocks that have left, and the next those that have given up.
        static_assert(MOST_BLOCKS < 256, "a byte holds the count");
        const u32 mine = has_given_up ? 0x101 : 1, all = atomicAdd(&departures, mine) + mine;
        if (u8(all) == gridDim.x) store_relaxed(&departures, 0u);
        is_last = u8(all) == gridDim.x && all >> 8;
        if (is_last) fence(false);
    }
    return barrier_after_acquire(is_last);
}

// Any block may work on any part of the buffers, and one may finish while another gives up. So the last block to leave
// a failed call poisons the whole output. No block can then read the poison as data.
extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) worker(PARAMETER Worker c) {
    await_previous_kernel();
    const bool has_given_up = (leaves_broken(c.dev_comm) || !run_commands(c)) && call_fails(c.dev_comm);
    if (!is_last_of_failed_call(c, has_given_up)) return;
#pragma unroll 1
    for (u32 i = 0; i < c.recv_pieces; i++) {
        u8* piece = c.recv + i * c.piece;
        if (piece != c.poison.preserved) fill_range(c.poison.value, piece, c.piece);
    }
}
