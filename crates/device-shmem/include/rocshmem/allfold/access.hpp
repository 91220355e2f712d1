// Put, get, atomics and ordering in kernels.
//
// A heap of this node is plain memory. For any other, a thread takes a ticket and leaves a request in
// host memory. The library's proxy thread carries it over, and a short kernel there applies it.
//
// A kernel needs the registers of the deepest call that it might make, so what is ALLFOLD_RARE here
// calls nothing else that is.
#pragma once

#include <rocshmem/allfold/platform.hpp>

namespace rocshmem::detail::device {

// Lets one of all the threads that ask during a tick go to host memory.
ALLFOLD_DEVICE bool is_first_in_tick(u32* last, u32 now) { return load(last) != now && update(SWAP, last, now, 0u) != now; }

ALLFOLD_DEVICE bool has_failed() {
    Local& local = *state().local;
    if (load(&local.failed)) return true;
    if (!is_first_in_tick(&local.looked, tick()) || !load(&state().status->failed)) return false;
    return store(&local.failed, 1u), true;
}

// Fails the job. The host puts the first fault into words.
ALLFOLD_DEVICE void report(Fault fault, u64 first, u64 second = 0, u64 third = 0) {
    Status& status = *state().status;
    store(&state().local->failed, 1u);
    if (update(SWAP, &state().local->faulted, 1u, 0u)) return;
    store(&status.details[0], first), store(&status.details[1], second), store(&status.details[2], third);
    memory_fence(true);  // Acquired by Board::fault.
    store(&status.fault, u32(fault));
}

// One for each wait, which it ends when the job has failed.
class Patience {
    static constexpr u32 EAGER = 16, LONG = 100;  // Polls, and ticks.
    u32 polls = 0, since = 0;
    bool is_long = false;

public:
    // Called after each poll that found nothing.
    ALLFOLD_DEVICE bool gives_up(int awaited = -1) {
        if (++polls % EAGER) return polls < 4 * EAGER ? relax() : nap(), false;
        const u32 now = tick();
        if (polls == EAGER) since = now;
        is_long |= now - since > LONG;
        if (is_long && is_first_in_tick(&state().local->complained, now)) store(&state().status->awaited, u32(awaited + 2));
        return has_failed();
    }

    ALLFOLD_DEVICE ~Patience() {
        if (is_long) store(&state().status->advanced, 1u);
    }
};

// Says whether `ready` came true before the job failed.
template <class Ready> ALLFOLD_DEVICE bool wait_for(Ready ready, int awaited = -1) {
    for (Patience patience; !ready();)
        if (patience.gives_up(awaited)) return false;
    return true;
}

// Copying. FRESH says that the source may have changed under this GPU's caches.

// Units `lane`, `lane + lanes` and so on, with DEPTH loads in flight.
template <bool FRESH, u32 DEPTH, class Unit> ALLFOLD_DEVICE void copy_units(Unit* to, const Unit* from, u32 count, u32 lane, u32 lanes) {
    u32 at = lane;
#pragma unroll 1
    for (; DEPTH > 1 && at + (DEPTH - 1) * lanes < count; at += DEPTH * lanes) {
        Unit held[DEPTH];
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++) held[i] = FRESH ? load(from + at + i * lanes) : from[at + i * lanes];
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++) to[at + i * lanes] = held[i];
    }
#pragma unroll 1
    for (; at < count; at += lanes) to[at] = FRESH ? load(from + at) : from[at];
}

// Vectors where it can, and otherwise the widest unit that divides everything, so that no element is torn.
template <bool FRESH> ALLFOLD_RARE void copy(char* to, const char* from, size_t bytes, u32 lane, u32 lanes) {
    // The caller's memory has other types than the units.
    asm volatile("" ::: "memory");
#pragma unroll 1
    while (bytes) {
        const u32 lead = -u32(u64(to)) % sizeof(Vector);
        const bool is_alike = (u64(to) ^ u64(from)) % sizeof(Vector) == 0 && bytes >= lead + sizeof(Vector);
        const u32 most = bytes < 1 << 30 ? bytes : 1 << 30, length = !is_alike ? most : lead ? lead : most / 16 * 16;
        const u32 bits = u32(u64(to) | u64(from)) | length;
        if (bits % 16 == 0) copy_units<FRESH, 4>((Vector*)to, (const Vector*)from, length / 16, lane, lanes);
        else if (bits % 8 == 0) copy_units<FRESH, 4>((u64*)to, (const u64*)from, length / 8, lane, lanes);
        else if (bits % 4 == 0) copy_units<FRESH, 4>((u32*)to, (const u32*)from, length / 4, lane, lanes);
        else if (bits % 2 == 0) copy_units<FRESH, 2>((u16*)to, (const u16*)from, length / 2, lane, lanes);
        else copy_units<FRESH, 2>((u8*)to, (const u8*)from, length, lane, lanes);
        to += length, from += length, bytes -= length;
    }
    asm volatile("" ::: "memory");
}

// Addresses.

ALLFOLD_DEVICE bool is_in_heap(const void* at, size_t bytes) {
    const u64 offset = u64(at) - u64(state().heap);
    return offset <= state().heap_bytes && bytes <= state().heap_bytes - offset;
}

// Where this GPU finds the bytes of `pe` that are at `at` here. Null if it cannot, or if there are none.
template <class T> ALLFOLD_DEVICE T* locate(T* at, size_t bytes, int pe) {
    const State& s = state();
    const auto& near = s.near[u32(pe) % NEAR_ENTRIES];
    const bool is_symmetric = is_in_heap(at, bytes);
    char* heap = near.heap;
    if (__builtin_expect(!is_symmetric || near.pe != pe, 0)) {
        if (!is_symmetric) return pe == s.pe ? at : nullptr;
        heap = u32(pe) < u32(s.pes) ? s.heaps[pe] : nullptr;
    }
    return heap ? (T*)(heap + ((const char*)at - s.heap)) : nullptr;
}

// Requests.

// Takes `count` tickets. `post(i, slot)` fills the slot of each, and `take(i, slot)` reads its answer if
// there is to be one. The loop never waits on one thing, since lanes of an AMD wave cannot wait for each
// other. Says whether it got to the end before the job failed.
template <class Scope, class Post, class Take> ALLFOLD_DEVICE bool converse(u32 count, int pe, bool answers, Post post, Take take) {
    const bool leads = Scope::lane() == 0;
    const u64 first = Scope::share(leads ? update(ADD, &state().local->tickets, u64(count), 0ull) : 0);
    auto slot_of = [&](u32 i) -> Slot& { return state().slots[(u32(first) + i) % SLOTS]; };
    auto has_turn = [&](u32 i, u32 turn) { return Scope::all(!leads || acquire(&slot_of(i).turn, true) == 4 * (first + i) + turn); };
    Patience patience;
    for (u32 posted = 0, finished = 0; finished < count;) {
        const bool posts = posted < count && has_turn(posted, 0);
        if (!posts && !(finished < posted && has_turn(finished, 2))) {
            if (!Scope::all(!leads || !patience.gives_up(pe))) return false;
            continue;
        }
        const u32 i = posts ? posted++ : finished;
        posts ? post(i, slot_of(i)) : take(i, slot_of(i));
        finished += !posts || !answers;
        Scope::meet_to_release();
        // Acquired by Outbox::collect, or by the holder of the slot's next ticket.
        if (leads) memory_fence(true), store(&slot_of(i).turn, posts ? 4 * (first + i) + 1 : 4 * (first + i + SLOTS));
    }
    return true;
}

ALLFOLD_DEVICE bool can_ask(const void* there, size_t bytes, int pe) {
    const bool is_pe = u32(pe) < u32(state().pes);
    if (is_pe && is_in_heap(there, bytes)) return true;
    return report(is_pe ? OUTSIDE_HEAP : NO_SUCH_PE, is_pe ? u64(there) : pe, bytes), false;
}

ALLFOLD_DEVICE Request request(u32 kind, int pe, const void* there, u32 bytes, bool answers, u64 operand = 0, u64 expected = 0) {
    return {kind, bytes, pe, load(&state().local->fences), u64(there) - u64(state().heap), operand, expected, answers, 0, 0, 0};
}

// To or from a slot, with few registers.
template <bool FRESH, class Scope> ALLFOLD_DEVICE void copy_lightly(char* to, const char* from, u32 bytes) {
    const u32 bits = u32(u64(to) | u64(from)), vectors = bits % 16 ? 0 : bytes / 16, words = bits % 4 ? 0 : bytes / 4;
    asm volatile("" ::: "memory");
    copy_units<FRESH, 1>((Vector*)to, (const Vector*)from, vectors, Scope::lane(), Scope::lanes());
    copy_units<FRESH, 1>((u32*)to, (const u32*)from, words, 4 * vectors + Scope::lane(), Scope::lanes());
    copy_units<FRESH, 1>((u8*)to, (const u8*)from, bytes, 4 * words + Scope::lane(), Scope::lanes());
    asm volatile("" ::: "memory");
}

// Has the proxy PUT the `bytes` that are `here` to `there`, or GET them.
template <class Scope, Kind KIND> ALLFOLD_RARE void ask(const char* there, char* here, size_t bytes, int pe) {
    // A scope that awaits answers holds this many bytes of slots at most.
    constexpr u32 BURST = 8 * SLOT_BYTES;
    for (bool goes = can_ask(there, bytes, pe); goes; there += BURST, here += BURST, bytes -= BURST) {
        const u32 length = bytes < BURST ? bytes : BURST;
        auto part = [&](u32 i) { return length - i * SLOT_BYTES < SLOT_BYTES ? length - i * SLOT_BYTES : SLOT_BYTES; };
        auto post = [&](u32 i, Slot& slot) {
            if (Scope::lane() == 0) slot.request = request(KIND, pe, there + i * SLOT_BYTES, part(i), KIND == GET);
            if (KIND == PUT) copy_lightly<false, Scope>((char*)slot.payload, here + i * SLOT_BYTES, part(i));
        };
        auto take = [&](u32 i, Slot& slot) {
            if (KIND == GET) copy_lightly<true, Scope>(here + i * SLOT_BYTES, (char*)slot.payload, part(i));
        };
        goes = converse<Scope>((length + SLOT_BYTES - 1) / SLOT_BYTES, pe, KIND == GET, post, take) && bytes > BURST;
    }
}

// Only the first `bytes` of the result mean something.
ALLFOLD_RARE u64 ask_for_word(u32 kind, const void* at, u32 bytes, u64 operand, u64 expected, int pe, bool answers) {
    u64 old = 0;
    auto post = [&](u32, Slot& slot) { slot.request = request(kind, pe, at, bytes, answers, operand, expected); };
    if (can_ask(at, bytes, pe)) converse<Thread>(1, pe, answers, post, [&](u32, Slot& slot) { old = load((u64*)slot.payload); });
    return old;
}

// The calls.

// On a word that this GPU can address. Only loads and stores may be narrower than 4 bytes.
template <class U> ALLFOLD_DEVICE U apply(u32 kind, U* at, U operand, U expected, bool answers) {
    if (kind == LOAD) return acquire(at, state().system);
    if (kind == STORE) return store(at, operand), 0;
    if constexpr (sizeof(U) < 4) return 0;
    else return kind == ADD && !answers ? (add(at, operand), U(0)) : update(kind, at, operand, expected);
}

// The result means something only if `answers`.
template <class T> ALLFOLD_DEVICE T atomic(u32 kind, const T* at, T operand, T expected, int pe, bool answers) {
    using U = Unsigned<T>;
    U* const word = locate((U*)at, sizeof(T), pe);
    return from_bits<T>(word ? apply<U>(kind, word, to_bits(operand), to_bits(expected), answers)
                             : ask_for_word(kind, at, sizeof(T), to_bits(operand), to_bits(expected), pe, answers));
}

template <class Scope, Kind KIND> ALLFOLD_DEVICE void transfer(const void* there, const void* here, size_t bytes, int pe) {
    char* const near = locate((char*)there, bytes, pe);
    if (near) copy<KIND == GET>(KIND == GET ? (char*)here : near, KIND == GET ? near : (char*)here, bytes, Scope::lane(), Scope::lanes());
    else if (bytes) ask<Scope, KIND>((const char*)there, (char*)here, bytes, pe);
}

template <class Scope = Thread> ALLFOLD_DEVICE void put(void* dest, const void* source, size_t bytes, int pe) {
    Scope::meet();
    transfer<Scope, PUT>(dest, source, bytes, pe);
    Scope::meet_to_release();
}

template <class Scope = Thread> ALLFOLD_DEVICE void get(void* dest, const void* source, size_t bytes, int pe) {
    Scope::meet();
    transfer<Scope, GET>(source, dest, bytes, pe);
    Scope::meet_to_release();
}

// A thread's single element stays in a register, where the caller's variable would otherwise need memory.
// The last parameter keeps `void` out.
template <class Scope = Thread, class T, class = Unsigned<T>> ALLFOLD_DEVICE void put(T* dest, const T* source, size_t bytes, int pe) {
    if (Scope::IS_THREAD && bytes == sizeof(T)) atomic<T>(STORE, dest, *source, 0, pe, false);
    else put<Scope>((void*)dest, (const void*)source, bytes, pe);
}

// Reads a word of this PE's, and acquires what was written before it.
template <class T> ALLFOLD_DEVICE T peek(const T* at) { return from_bits<T>(acquire((const Unsigned<T>*)at, state().system)); }

// Acquired by `peek`, and by every atomic operation that fetches.
ALLFOLD_DEVICE void fence() {
    if (state().slots) add(&state().local->fences, 1u);
    memory_fence(state().system);
}

ALLFOLD_RARE void await_requests() {
    const u64 issued = load(&state().local->tickets);
    wait_for([&] { return acquire(&state().status->completed, true) >= issued; });
}

ALLFOLD_DEVICE void quiet() {
    memory_fence(state().system);
    if (state().slots) await_requests();
}

// All that can be is worked out before the fence, which the signal follows at once.
template <class Scope = Thread, class T>
ALLFOLD_DEVICE void put_signal(T* dest, const T* source, size_t bytes, uint64_t* at, uint64_t value, int op, int pe) {
    const Kind kind = op == ROCSHMEM_SIGNAL_ADD ? ADD : STORE;
    put<Scope>(dest, source, bytes, pe);
    if (Scope::lane() != 0) return;
    if (u64* const word = locate((u64*)at, sizeof(u64), pe)) memory_fence(state().system), apply<u64>(kind, word, value, 0, false);
    else fence(), ask_for_word(kind, at, sizeof(u64), value, 0, pe, false);
}

ALLFOLD_DEVICE void* pointer(const void* at, int pe) { return is_in_heap(at, 0) ? locate((void*)at, 0, pe) : nullptr; }

// Contexts are only counted, and only if ROCSHMEM_MAX_NUM_CONTEXTS is set.

ALLFOLD_DEVICE int create_context(rocshmem_team_t team, rocshmem_ctx_t* ctx) {
    bool made = team != nullptr;
    if (made && state().most_contexts && flat_thread() == 0) {
        u32* const count = &state().local->contexts;
        made = update(ADD, count, 1u, 0u) < state().most_contexts;
        if (!made) add(count, ~0u);
    }
    made = __syncthreads_and(made);
    // Every thread writes it, since it need not be in shared memory.
    *ctx = made ? allfold_context(2, size_t(team)) : ROCSHMEM_CTX_INVALID;
    __syncthreads();
    return made ? ROCSHMEM_SUCCESS : ROCSHMEM_ERROR;
}

ALLFOLD_DEVICE void destroy_context(rocshmem_ctx_t ctx) {
    Group::meet_to_release();
    if (flat_thread() == 0) {
        quiet();
        if (state().most_contexts && size_t(ctx.ctx_opaque) == 2) add(&state().local->contexts, ~0u);
    }
    __syncthreads();
}

}  // namespace rocshmem::detail::device
