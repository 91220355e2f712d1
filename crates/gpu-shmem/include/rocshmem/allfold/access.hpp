// Put, get, atomics and ordering in kernels.
//
// A heap of this node is plain memory. For any other, a thread takes a ticket and writes a request into a
// queue in host memory. The library's proxy thread sends it, and a kernel at the target applies it. If
// the GPU has no room for that kernel, a thread that is waiting there applies it instead.
//
// A kernel needs the registers of the deepest call that it might make, so an ALLFOLD_RARE function here calls
// no other, except `apply_overdue`.
#pragma once

#include <rocshmem/allfold/apply.hpp>

namespace rocshmem::detail::device {

// A rate limit: true for only one of the threads that call it during a clock tick. That thread goes to host
// memory.
ALLFOLD_DEVICE bool is_first_in_tick(u32* last, u32 now) { return load(last) != now && update(SWAP, last, now, 0u) != now; }

// The periodic check of every wait. It applies an overdue delivery, and returns whether the host has ended
// the waits.
ALLFOLD_DEVICE bool has_failed() {
    Local& local = *state().local;
    if (load(&local.failed)) return true;
    if (!is_first_in_tick(&local.status_read_at, tick())) return false;
    if (state().slots) {
        // Acquires Inbox::dispatch.
        const u64 offered = acquire(&state().status->offered, true);
        if (offered == next_delivery()) apply_overdue(offered);
    }
    if (!load(&state().status->failed)) return false;
    return store(&local.failed, 1u), true;
}

// Fails the job. The host reports the first fault, and decides whether the kernel goes on.
ALLFOLD_DEVICE void report(Fault fault, u64 first, u64 second = 0, u64 third = 0) {
    Status& status = *state().status;
    // The report is inside the loop, since a lane of an AMD wave cannot wait for one that has yet to make it.
    do {
        if (!load(&state().local->faulted) && !update(SWAP, &state().local->faulted, 1u, 0u)) {
            store(&status.details[0], first), store(&status.details[1], second), store(&status.details[2], third);
            memory_fence(true);  // Acquired by KernelMonitor::fault.
            store(&status.fault, u32(fault));
        }
        sleep_briefly();
    } while (!load(&status.failed));
    store(&state().local->failed, 1u);
}

// The state of one spin wait. It ends the wait when the job has failed.
class SpinWait {
    static constexpr u32 EAGER = 16, LONG = 100;  // Polls, and ticks.
    u32 polls = 0, since = 0;
    bool is_long = false;

public:
    // Called after each poll that found nothing.
    ALLFOLD_DEVICE bool gives_up(int awaited = -1) {
        if (++polls % EAGER) return polls < 4 * EAGER ? relax() : sleep_briefly(), false;
        const u32 now = tick();
        if (polls == EAGER) since = now;
        is_long |= now - since > LONG;
        if (is_long && is_first_in_tick(&state().local->status_written_at, now)) store(&state().status->awaited, u32(awaited + 2));
        return has_failed();
    }

    ALLFOLD_DEVICE ~SpinWait() {
        if (is_long) store(&state().status->advanced, 1u);
    }
};

// Says whether `ready` came true before the job failed.
template <class Ready> ALLFOLD_DEVICE bool wait_for(Ready ready, int awaited = -1) {
    for (SpinWait spin; !ready();)
        if (spin.gives_up(awaited)) return false;
    return true;
}

// Addresses.

ALLFOLD_DEVICE bool is_in_heap(const void* at, size_t bytes) {
    const u64 offset = u64(at) - u64(state().heap), size = state().heap_bytes;
    // With `&&`, nvcc would not move the test out of the caller's loop.
    return (offset <= size) & (bytes <= size - offset);
}

// The common case, which reads only constant memory and takes one branch: the bytes are in a heap of State::cached.
ALLFOLD_DEVICE bool is_cached(const void* at, size_t bytes, int pe) {
    const bool has_entry = state().cached[u32(pe) % CACHED_HEAPS].pe == pe;
    return has_entry & is_in_heap(at, bytes);
}

template <class T> ALLFOLD_DEVICE T* in_heap_at(char* heap, T* at) { return (T*)(heap + ((const char*)at - state().heap)); }
template <class T> ALLFOLD_DEVICE T* cached_address(T* at, int pe) { return in_heap_at(state().cached[u32(pe) % CACHED_HEAPS].heap, at); }

// Where this GPU finds the bytes of `pe` that are at `at` here. Null if it cannot, or if there are none.
template <class T> ALLFOLD_DEVICE T* locate(T* at, size_t bytes, int pe) {
    if (__builtin_expect(is_cached(at, bytes, pe), 1)) return cached_address(at, pe);
    if (!is_in_heap(at, bytes)) return pe == state().pe ? at : nullptr;
    char* const heap = u32(pe) < u32(state().pes) ? state().heaps[pe] : nullptr;
    return heap ? in_heap_at(heap, at) : nullptr;
}

// Requests.

// Whether the slot of `ticket` is free. It seldom needs to read host memory.
ALLFOLD_DEVICE bool is_writable(u64 ticket) {
    u64* const known = &state().local->writable;
    if (ticket < acquire(known, false)) return true;
    // Acquires Outbox::publish.
    const u64 writable = acquire(&state().status->writable, true);
    return store(known, writable), ticket < writable;
}

// Takes `count` tickets. `post(i, slot)` fills the slot of each, and `take(i, slot)` reads its result if it
// has one. The loop never blocks on one condition, since lanes of an AMD wave cannot wait for each other.
// Returns whether it finished before the job failed.
template <class Scope, class Post, class Take> ALLFOLD_DEVICE bool submit(u32 count, int pe, bool fetches, Post post, Take take) {
    const bool leads = Scope::lane() == 0;
    const u64 first = Scope::broadcast(leads ? update(ADD, &state().local->tickets, u64(count), 0ull) : 0);
    auto slot_of = [&](u32 i) -> Slot& { return state().slots[(u32(first) + i) % SLOTS]; };
    auto has_result = [&](u32 i) { return Scope::all(!leads || acquire(&slot_of(i).sequence, true) == 4 * (first + i) + 2); };
    SpinWait spin;
    for (u32 posted = 0, finished = 0; finished < count;) {
        const bool posts = posted < count && Scope::all(!leads || is_writable(first + posted));
        if (!posts && !(finished < posted && has_result(finished))) {
            if (!Scope::all(!leads || !spin.gives_up(pe))) return false;
            continue;
        }
        const u32 i = posts ? posted++ : finished;
        posts ? post(i, slot_of(i)) : take(i, slot_of(i));
        finished += !posts || !fetches;
        Scope::sync_to_release();
        // Acquired by Outbox::collect or Outbox::publish.
        if (leads) memory_fence(true), store(&slot_of(i).sequence, posts ? 4 * (first + i) + 1 : 4 * (first + i + SLOTS));
    }
    return true;
}

ALLFOLD_DEVICE bool check_target(const void* there, size_t bytes, int pe) {
    const bool is_pe = u32(pe) < u32(state().pes);
    if (is_pe && is_in_heap(there, bytes)) return true;
    return report(is_pe ? OUTSIDE_HEAP : NO_SUCH_PE, is_pe ? u64(there) : pe, bytes), false;
}

ALLFOLD_DEVICE Request request(u32 kind, int pe, const void* there, u32 bytes, u32 fetches, u64 operand = 0, u64 expected = 0) {
    return {kind, bytes, pe, load(&state().local->fences), u64(there) - u64(state().heap), operand, expected, fetches, 0, 0, 0};
}

// The update that follows a put. A `kind` of 0 means none.
struct Signal {
    u32 kind = 0;
    u64 value = 0, offset = 0;
};

// Waits until every request so far has taken effect.
ALLFOLD_DEVICE void await_completion() {
    const u64 issued = load(&state().local->tickets);
    // Other threads write `wanted` too, so each poll repeats it.
    wait_for([&] { return store(&state().status->wanted, issued), acquire(&state().status->completed, true) >= issued; });
}

// How many of the first `bytes` the network can move between `here` and another node's heap.
ALLFOLD_DEVICE size_t direct_bytes(const char* here, size_t bytes) {
    return state().has_rdma && is_in_heap(here, bytes) ? bytes / DIRECT_BYTES * DIRECT_BYTES : 0;
}

// Posts requests that only name two ranges, of which the one `here` is in this PE's heap.
ALLFOLD_DEVICE void post_ranges(Kind kind, Fetch how, const char* there, const char* here, size_t bytes, int pe) {
    const u64 part = how == DIRECT ? 32 * DIRECT_BYTES : BATCH_BYTES / 4 - 1024;
    auto post = [&](u32 i, Slot& slot) {
        const u64 at = i * part;
        slot.request = request(kind, pe, there + at, bytes - at < part ? bytes - at : part, how, here + at - state().heap);
    };
    if (bytes) submit<Thread>((bytes + part - 1) / part, pe, false, post, [](u32, Slot&) {});
}

// Has the proxy PUT the `bytes` that are `here` to `there`, or GET them. Unless it `blocks`, the network may still
// be reading `here` afterwards.
template <class Scope, Kind KIND>
ALLFOLD_RARE void proxy_transfer(const char* there, char* here, size_t bytes, int pe, bool blocks, Signal signal = {}) {
    if (!check_target(there, bytes, pe)) return;
    const size_t direct = direct_bytes(here, bytes);
    if (direct) {
        Scope::sync_to_release();
        if (Scope::lane() == 0) post_ranges(KIND, DIRECT, there, here, direct, pe);
        there += direct, here += direct, bytes -= direct;
    }
    // A scope that awaits results holds this many bytes of slots at most.
    constexpr u32 BURST = 8 * SLOT_BYTES;
    for (bool goes = bytes || signal.kind; goes; there += BURST, here += BURST, bytes -= BURST) {
        const u32 length = bytes < BURST ? bytes : BURST;
        auto part = [&](u32 i) { return length - i * SLOT_BYTES < SLOT_BYTES ? length - i * SLOT_BYTES : SLOT_BYTES; };
        auto post = [&](u32 i, Slot& slot) {
            if (Scope::lane() == 0) {
                Request made = request(KIND, pe, there + i * SLOT_BYTES, part(i), KIND == GET ? TO_SLOT : NO_RESULT, signal.value, signal.offset);
                if (KIND == PUT && bytes <= (i + 1) * SLOT_BYTES) made.signal_kind = signal.kind;
                slot.request = made;
            }
            if (KIND == PUT) copy_payload<false, Scope>((char*)slot.payload, here + i * SLOT_BYTES, part(i));
        };
        auto take = [&](u32 i, Slot& slot) {
            if (KIND == GET) copy_payload<true, Scope>(here + i * SLOT_BYTES, (char*)slot.payload, part(i));
        };
        goes = submit<Scope>(length ? (length + SLOT_BYTES - 1) / SLOT_BYTES : 1, pe, KIND == GET, post, take) && bytes > BURST;
    }
    if (!direct || !blocks) return;
    if (Scope::lane() == 0) await_completion();
    Scope::all(true);
}

// Has the proxy get `bytes` into this PE's heap. The kernel `deliver` writes those that the network does not.
ALLFOLD_RARE void proxy_get_nbi(const char* dest, const char* there, size_t bytes, int pe) {
    if (!check_target(there, bytes, pe)) return;
    const size_t direct = direct_bytes(dest, bytes);
    post_ranges(GET, DIRECT, there, dest, direct, pe);
    post_ranges(GET, TO_HEAP, there + direct, dest + direct, bytes - direct, pe);
}

// Only the first `bytes` of the result mean something.
ALLFOLD_RARE u64 proxy_atomic(u32 kind, const void* at, u32 bytes, u64 operand, u64 expected, int pe, bool fetches) {
    u64 old = 0;
    auto post = [&](u32, Slot& slot) { slot.request = request(kind, pe, at, bytes, fetches ? TO_SLOT : NO_RESULT, operand, expected); };
    if (check_target(at, bytes, pe)) submit<Thread>(1, pe, fetches, post, [&](u32, Slot& slot) { old = load((u64*)slot.payload); });
    return old;
}

// The calls.

// Whether the GPU of `pe` must apply an update, although this one can address the word. PCIe carries too
// few kinds of atomics. The thread then waits for the result, which keeps the update in order with its stores.
ALLFOLD_DEVICE bool must_delegate(u32 kind, int pe) {
    return kind != LOAD && kind != STORE && state().lacks_atomics && state().lacks_atomics[pe];
}

// The result means something only if `fetches`.
template <class T> ALLFOLD_DEVICE T atomic(u32 kind, const T* at, T operand, T expected, int pe, bool fetches) {
    using U = Unsigned<T>;
    U* word = cached_address((U*)at, pe);
    if (__builtin_expect(!is_cached(at, sizeof(T), pe), 0)) {
        word = locate((U*)at, sizeof(T), pe);
        if (!word || must_delegate(kind, pe))
            return from_bits<T>(proxy_atomic(kind, at, sizeof(T), to_bits(operand), to_bits(expected), pe, fetches || word));
    }
    return from_bits<T>(apply<U>(kind, word, to_bits(operand), to_bits(expected), fetches));
}

template <class Scope, Kind KIND> ALLFOLD_DEVICE void transfer(const void* there, const void* here, size_t bytes, int pe, bool blocks) {
    char* const mapped = locate((char*)there, bytes, pe);
    if (mapped) copy_by<KIND == GET, Scope>(KIND == GET ? (char*)here : mapped, KIND == GET ? mapped : (char*)here, bytes);
    else if (bytes) proxy_transfer<Scope, KIND>((const char*)there, (char*)here, bytes, pe, blocks);
}

template <class Scope = Thread> ALLFOLD_DEVICE void put(void* dest, const void* source, size_t bytes, int pe, bool blocks = true) {
    Scope::sync();
    transfer<Scope, PUT>(dest, source, bytes, pe, blocks);
    Scope::sync_to_release();
}

template <class Scope = Thread> ALLFOLD_DEVICE void get(void* dest, const void* source, size_t bytes, int pe) {
    Scope::sync();
    transfer<Scope, GET>(source, dest, bytes, pe, true);
    Scope::sync_to_release();
}

// A get from another node returns before its data has come, if `dest` is in the heap, where other kernels can write.
template <class Scope = Thread> ALLFOLD_DEVICE void get_nbi(void* dest, const void* source, size_t bytes, int pe) {
    if (!state().slots || !bytes || !is_in_heap(dest, bytes) || locate((char*)source, bytes, pe)) return get<Scope>(dest, source, bytes, pe);
    Scope::sync_to_release();
    if (Scope::lane() == 0) proxy_get_nbi((const char*)dest, (const char*)source, bytes, pe);
    Scope::sync();
}

// A thread's single element stays in a register, where the caller's variable would otherwise need memory.
// The last parameter keeps `void` out.
template <class Scope = Thread, class T, class = Unsigned<T>>
ALLFOLD_DEVICE void put(T* dest, const T* source, size_t bytes, int pe, bool blocks = true) {
    if (Scope::IS_THREAD && bytes == sizeof(T)) atomic<T>(STORE, dest, *source, T(), pe, false);
    else put<Scope>((void*)dest, (const void*)source, bytes, pe, blocks);
}

template <class Scope = Thread, class T> ALLFOLD_DEVICE void put_nbi(T* dest, const T* source, size_t bytes, int pe) {
    put<Scope>(dest, source, bytes, pe, false);
}

// Reads a word of this PE's, and acquires what was written before it.
template <class T> ALLFOLD_DEVICE T peek(const T* at) { return from_bits<T>(acquire((const Unsigned<T>*)at, state().system)); }

// Programs poll a signal in loops of their own, which must let deliveries through as a wait does.
ALLFOLD_DEVICE uint64_t fetch_signal(const uint64_t* at) {
    if (state().slots) has_failed();
    return peek(at);
}

// Acquired by `peek`, and by every atomic operation that fetches.
ALLFOLD_DEVICE void fence() {
    if (state().slots) add(&state().local->fences, 1u);
    memory_fence(state().system);
}

ALLFOLD_RARE void await_requests() { await_completion(); }

ALLFOLD_DEVICE void quiet() {
    memory_fence(state().system);
    if (state().slots) await_requests();
}

template <class T> ALLFOLD_DEVICE bool is_one_element(const T*, size_t bytes) { return bytes == sizeof(T); }
ALLFOLD_DEVICE bool is_one_element(const void*, size_t) { return false; }

// All that can be is worked out before the fence, which the signal follows at once.
template <class Scope = Thread, class T>
ALLFOLD_DEVICE void put_signal(T* dest, const T* source, size_t bytes, uint64_t* at, uint64_t value, int op, int pe, bool blocks = true) {
    const Kind kind = op == ROCSHMEM_SIGNAL_ADD ? ADD : STORE;
    const bool may_share_request = state().slots && bytes && !(Scope::IS_THREAD && is_one_element(source, bytes));
    if (may_share_request && is_in_heap(at, sizeof(u64)) && !locate(at, sizeof(u64), pe)) {
        Scope::sync();
        proxy_transfer<Scope, PUT>((const char*)dest, (char*)source, bytes, pe, blocks, {kind, value, u64(at) - u64(state().heap)});
        return Scope::sync_to_release();
    }
    put<Scope>(dest, source, bytes, pe, blocks);
    if (Scope::lane() != 0) return;
    u64* const word = locate((u64*)at, sizeof(u64), pe);
    if (word && !must_delegate(kind, pe)) memory_fence(state().system), apply<u64>(kind, word, value, 0, false);
    else fence(), proxy_atomic(kind, at, sizeof(u64), value, 0, pe, word != nullptr);
}

template <class Scope = Thread, class T>
ALLFOLD_DEVICE void put_signal_nbi(T* dest, const T* source, size_t bytes, uint64_t* at, uint64_t value, int op, int pe) {
    put_signal<Scope>(dest, source, bytes, at, value, op, pe, false);
}

ALLFOLD_DEVICE void* pointer(const void* at, int pe) { return is_in_heap(at, 0) ? locate((void*)at, 0, pe) : nullptr; }

// Contexts have no state. They are only counted, and only if ROCSHMEM_MAX_NUM_CONTEXTS is set.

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
    Group::sync_to_release();
    if (flat_thread() == 0) {
        quiet();
        if (state().most_contexts && size_t(ctx.ctx_opaque) == 2) add(&state().local->contexts, ~0u);
    }
    __syncthreads();
}

}  // namespace rocshmem::detail::device
