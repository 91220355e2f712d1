// The library's own kernels: `operate` for the calls that the host makes, and `deliver` for other nodes'
// requests.

#include <rocshmem/rocshmem.hpp>

using namespace rocshmem::detail;
using namespace rocshmem::detail::device;

// A large collective is three launches, so that no block of the middle one waits for another.
struct Phases {
    u32 opening_barrier, moves_data, closing_barrier;
};

struct Launch {
    Operation operation;
    Phases phases;
};

template <class T> ALLFOLD_DEVICE void reduce_as(const Operation& o, Slice slice) {
    reduce<Group>(Kind(o.kind), rocshmem::allfold_team(o.team), (T*)o.dest, (const T*)o.source, o.bytes / sizeof(T), Type(o.type), o.op, slice);
}

extern "C" __global__ void __launch_bounds__(THREADS) operate(Launch launch) {
    const Operation o = launch.operation;
    const Phases phases = launch.phases;
    const Slice slice{phases.opening_barrier, phases.closing_barrier, phases.moves_data ? blockIdx.x : gridDim.x, gridDim.x};
    const auto team = rocshmem::allfold_team(o.team);
    char* const dest = (char*)o.dest + slice.start(o.bytes);
    const char* const source = (const char*)o.source + slice.start(o.bytes);
    const bool leads = Group::lane() == 0;
    // Requests take effect in the stream's order.
    if (leads && state().slots) fence();
    switch (o.kind) {
    case PUT: return put<Group>(dest, source, slice.length(o.bytes), o.pe);
    case GET: return get<Group>(dest, source, slice.length(o.bytes), o.pe);
    case PUT_SIGNAL: return put_signal<Group>(dest, source, o.bytes, (uint64_t*)o.signal, o.operand, o.op, o.pe);
    case WAIT: return leads ? wait_until<uint64_t>((uint64_t*)o.signal, o.op, o.operand) : void();
    case QUIET: return leads ? quiet() : void();
    case SYNC: return sync<Group>(team);
    case BARRIER: return barrier<Group>(team);
    case BROADCAST: return void(broadcast<Group>(team, o.dest, o.source, o.bytes, o.pe, slice));
    case ALL_TO_ALL:
    case COLLECT: return void(exchange<Group>(Kind(o.kind), team, o.dest, o.source, o.bytes, slice));
    case REDUCE:
    case REDUCE_SCATTER:
        switch (o.type) {
        case I8: case U8: return reduce_as<signed char>(o, slice);
        case I16: case U16: return reduce_as<short>(o, slice);
        case I32: case U32: return reduce_as<int>(o, slice);
        case I64: case U64: return reduce_as<long long>(o, slice);
        case F16: return reduce_as<Half>(o, slice);
        case BF16: return reduce_as<Bfloat16>(o, slice);
        case F32: return reduce_as<float>(o, slice);
        default: return reduce_as<double>(o, slice);
        }
    }
    if (!leads) return;
    with_word(o.bytes, [&](auto word) {
        using U = decltype(word);
        word = atomic<U>(o.kind, (U*)o.dest, o.operand, o.expected, o.pe, o.signal != nullptr);
        if (o.signal) *(U*)o.signal = word;
    });
}

// Applies `count` requests that need no order among themselves.
ALLFOLD_DEVICE void apply_run(StagingSlot& slot, const Request* requests, u32 count) {
    for (u32 i = Group::lane(); i < count; i += Group::lanes()) {
        const Request& r = requests[i];
        if (!is_atomic(r.kind)) continue;
        with_word(r.bytes, [&](auto word) {
            using U = decltype(word);
            word = apply<U>(r.kind, (U*)(state().heap + r.offset), r.operand, r.expected, r.fetches);
            if (r.fetches) *(U*)(slot.results + r.payload) = word;
        });
    }
    // The fewer the copies, the more threads each gets.
    const u32 waves = Group::lanes() / wave_width(), at_once = count < waves ? count : waves;
    const u32 width = waves / at_once * wave_width(), first = Group::lane() / width, lane = Group::lane() % width;
    for (u32 i = first; i < count && first < at_once; i += at_once) {
        const Request& r = requests[i];
        if (r.kind == PUT) copy<true>(state().heap + r.offset, slot.batch + r.payload, r.bytes, lane, width);
        if (r.kind == GET) copy<true>(slot.results + r.payload, state().heap + r.offset, r.bytes, lane, width);
    }
}

// Each read of host memory takes microseconds, so the block reads many requests at once.
ALLFOLD_DEVICE void apply_delivery(Delivery delivery) {
    constexpr u32 TILE = 64, WORDS = sizeof(Request) / sizeof(u64);
    __shared__ Request tile[TILE];
    for (u32 base = 0; base < delivery.count(); base += TILE) {
        const u32 count = delivery.count() - base < TILE ? delivery.count() - base : TILE;
        for (u32 i = Group::lane(); i < count * WORDS; i += Group::lanes()) {
            const u64 word = load((const u64*)(delivery.requests() + base) + i);
            for (u32 byte = 0; byte < sizeof word; byte++) ((u8*)tile)[i * sizeof word + byte] = word >> 8 * byte;
        }
        Group::sync();
        for (u32 first = 0, end; first < count; first = end) {
            const u32 run_end = tile[first].run_end - base;
            end = run_end < count ? run_end : count;
            apply_run(delivery.slot(), tile + first, end - first);
            Group::sync_to_release();
            // Acquired by whoever sees a word of the next run.
            if (end == run_end && base + end < delivery.count()) memory_fence(state().system);
        }
    }
}

// Claims the next delivery, if it comes soon. Returns 0 if not.
ALLFOLD_DEVICE u64 await_delivery(u32 began) {
    // About 100 microseconds, and 1 millisecond.
    constexpr u32 MOST_POLLS = 64, MOST_TICKS = 2;
    for (u32 polls = 0; polls < MOST_POLLS && tick() - began <= MOST_TICKS; polls++, relax()) {
        const u64 number = next_delivery();
        const Delivery delivery = read_delivery(number);
        if (delivery.has_number(number) && claim(number)) return delivery.posted;
    }
    return 0;
}

// Applies deliveries. It is one block, which stays while they follow each other closely, since a launch takes
// longer than most of them do. It never stays long, since the program may be waiting for the GPU to become idle.
extern "C" __global__ void __launch_bounds__(THREADS) deliver(u64 launch) {
    const bool leads = Group::lane() == 0;
    const u32 began = tick();
    if (leads) store(&state().status->started, launch);
    while (const u64 posted = Group::broadcast(leads ? await_delivery(began) : 0)) {
        apply_delivery({posted});
        if (leads) finish({posted});
    }
    if (leads) store(&state().status->ended, launch);
}
