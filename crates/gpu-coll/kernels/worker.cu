// The worker kernel, for hierarchical collectives between nodes. It announces the call to the proxy thread,
// which runs the schedule, and then copies and reduces as that thread commands. See src/hierarchical/mod.rs.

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
            u8* target = command.addresses[sources];
            if (is_partial(command, sources)) ((Wide*)target)[element] = node[0];
            else narrow(((T*)target)[element], op == OP_AVG ? average(node[0], ranks) : node[0]);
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

template <class T> INLINE void store_quad(const Command& command, u32 index, Quad<float> sums, float divisor) {
    u8* target = command.addresses[command.sources];
    if (is_partial(command, command.sources)) {
        ((Quad<float>*)target)[index] = sums;
        return;
    }
    Quad<T> results;
#pragma unroll
    for (u32 e = 0; e < 4; e++) narrow(results.at[e], divisor == 1 ? sums.at[e] : sums.at[e] / divisor);
    ((Quad<T>*)target)[index] = results;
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

INLINE void run_reduction(const Worker& c, const Command& command) {
    u64 address_bits = 0;
    for (u32 i = 0; i <= command.sources; i++) address_bits |= u64(command.addresses[i]);
    u32 done = 0;
    if (address_bits % sizeof(Vector) == 0 && (c.op == OP_SUM || c.op == OP_AVG)) {
        const float divisor = c.op == OP_AVG ? c.ranks : 1;
        if (c.data_type == TYPE_F32) done = sum_quads<float>(command, divisor);
        else if (c.data_type == TYPE_BF16) done = sum_quads<BF16>(command, divisor);
        else if (c.data_type == TYPE_F16) done = sum_quads<F16>(command, divisor);
    }
    if (done < command.count) reduce_each(command, done, c.ranks, c.data_type, c.op);
}

// Runs this block's commands. Returns false if the communicator fails before the call has finished.
INLINE bool run_commands(const Worker& c) {
    __shared__ Command command;
    ChannelState& own = own_channel(c.dev_comm);
    CommandQueue& queue = c.work->queues[blockIdx.x];
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        store_relaxed(&c.work->send, u64(c.send));
        store_relaxed(&c.work->recv, u64(c.recv));
        release(&c.work->announced, flag(c.signature, ++own.announcements), true, nullptr);
    }
    u32 next = own.commands, posted = next;
    auto has_command = [&] { return (posted = u32(load_acquire(&queue.posted.flag).low)) != next; };
#pragma unroll 1
    while (barrier_after_acquire(threadIdx.x != 0 || posted != next || spin(c.dev_comm, PROXY, has_command))) {
        if (threadIdx.x < sizeof(Command) / sizeof(u64)) {
            const u64 word = load_relaxed((const u64*)&queue.commands[next % QUEUE_DEPTH] + threadIdx.x);
            COPY_BITS((u64*)&command + threadIdx.x, &word, sizeof word);
        }
        __syncthreads();
        next++;
        const u32 opcode = command.opcode;
        if (opcode == OPCODE_REDUCE) {
            run_reduction(c, command);
        } else if (opcode == OPCODE_COPY) {
            auto span = [&](u32 i) { return Span{command.addresses[1 + i], command.addresses[0], command.count}; };
            copy<IS_EITHER>(command.targets, command.count, span);
        }
        barrier_before_release();
        if (threadIdx.x == 0) release(&queue.completed.flag, Flag128{next, 0}, true, nullptr);
        if (opcode == OPCODE_FINISH) {
            if (threadIdx.x == 0) own.commands = next;
            return true;
        }
    }
    return false;
}

// Any block may work on any part of the buffers, so only the last to give up writes the poison. No block can
// then read it as data. If another block was told to finish instead, the output is complete, and stays.
INLINE void poison_if_last(const Worker& c) {
    bool is_last = true;
    barrier_before_release();
    if (threadIdx.x == 0) {
        fence(false);
        is_last = (atomicAdd(&c.dev_comm.channels[c.dev_comm.rank]->failures, 1u) + 1) % gridDim.x == 0;
        fence(false);
    }
    if (!barrier_after_acquire(is_last)) return;
#pragma unroll 1
    for (u32 i = 0; i < c.recv_pieces; i++) {
        u8* piece = c.recv + i * c.piece;
        if (piece != c.poison.preserved) fill_range(c.poison.value, piece, c.piece);
    }
}

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) worker(PARAMETER Worker c) {
    await_previous_kernel();
    if ((leaves_broken(c.dev_comm) || !run_commands(c)) && call_fails(c.dev_comm)) poison_if_last(c);
}
