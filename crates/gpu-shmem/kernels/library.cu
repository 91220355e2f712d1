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

// Applies a batch of requests. It is one block, which waits for nothing. The requests of a run need no order
// among themselves.
extern "C" __global__ void __launch_bounds__(THREADS) deliver(Delivery d) {
    if (Group::lane() == 0) store(&state().status->started, d.number);
    if (!Group::all(Group::lane() != 0 || claim(d.number))) return;
    const u32 waves = Group::lanes() / wave_width();
    for (u32 first = 0, end; first < d.count; first = end) {
        end = d.requests[first].run_end;
        for (u32 i = first + Group::lane(); i < end; i += Group::lanes()) {
            const Request r = d.requests[i];
            if (!is_atomic(r.kind)) continue;
            with_word(r.bytes, [&](auto word) {
                using U = decltype(word);
                word = apply<U>(r.kind, (U*)(state().heap + r.offset), r.operand, r.expected, r.fetches);
                if (r.fetches) *(U*)(d.results + r.payload) = word;
            });
        }
        for (u32 i = first + Group::lane() / wave_width(); i < end; i += waves) {
            const Request r = d.requests[i];
            if (r.kind == PUT) copy<false>(state().heap + r.offset, d.data + r.payload, r.bytes, Wave::lane(), wave_width());
            if (r.kind == GET) copy<true>(d.results + r.payload, state().heap + r.offset, r.bytes, Wave::lane(), wave_width());
        }
        Group::sync_to_release();
        memory_fence(state().system);  // Acquired by whoever sees a word of the next run.
    }
    // Acquired by Inbox::reply.
    if (Group::lane() == 0) memory_fence(true), store(d.applied, 1u);
}
