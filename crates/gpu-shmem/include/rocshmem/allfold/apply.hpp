// Copies and updates in memory that this GPU can address. Nothing here waits.
#pragma once

#include <rocshmem/allfold/platform.hpp>

namespace rocshmem::detail::device {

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

// The same for a scope. Where each thread has at most one vector to copy, it saves the call.
template <bool FRESH, class Scope> ALLFOLD_DEVICE void copy_by(char* to, const char* from, size_t bytes) {
    const u32 lane = Scope::lane(), lanes = Scope::lanes();
    if (Scope::IS_THREAD || (u64(to) | u64(from) | bytes) % sizeof(Vector) || bytes > lanes * sizeof(Vector))
        return copy<FRESH>(to, from, bytes, lane, lanes);
    asm volatile("" ::: "memory");
    if (lane * sizeof(Vector) < bytes) ((Vector*)to)[lane] = FRESH ? load((const Vector*)from + lane) : ((const Vector*)from)[lane];
    asm volatile("" ::: "memory");
}

// To or from a slot, with few registers.
template <bool FRESH, class Scope> ALLFOLD_DEVICE void copy_payload(char* to, const char* from, u32 bytes) {
    const u32 bits = u32(u64(to) | u64(from)), vectors = bits % 16 ? 0 : bytes / 16, words = bits % 4 ? 0 : bytes / 4;
    asm volatile("" ::: "memory");
    copy_units<FRESH, 1>((Vector*)to, (const Vector*)from, vectors, Scope::lane(), Scope::lanes());
    copy_units<FRESH, 1>((u32*)to, (const u32*)from, words, 4 * vectors + Scope::lane(), Scope::lanes());
    copy_units<FRESH, 1>((u8*)to, (const u8*)from, bytes, 4 * words + Scope::lane(), Scope::lanes());
    asm volatile("" ::: "memory");
}

// Words.

// On a word that this GPU can address. Only loads and stores may be narrower than 4 bytes.
template <class U> ALLFOLD_DEVICE U apply(u32 kind, U* at, U operand, U expected, bool fetches) {
    if (kind == LOAD) return acquire(at, state().system);
    if (kind == STORE) return store(at, operand), 0;
    if constexpr (sizeof(U) < 4) return 0;
    else return kind == ADD && !fetches ? (add(at, operand), U(0)) : update(kind, at, operand, expected);
}

// Calls `act` with a zero of the unsigned type that has `bytes`.
template <class Act> ALLFOLD_DEVICE void with_word(u32 bytes, Act act) {
    if (bytes == 8) act(u64());
    else if (bytes == 4) act(u32());
    else if (bytes == 2) act(u16());
    else act(u8());
}

// Other PEs' requests.

// A staging slot's `posted`, unpacked.
struct Delivery {
    u64 posted;

    ALLFOLD_DEVICE bool has_number(u64 number) const { return (posted ^ number) % (1 << 24) == 0; }
    ALLFOLD_DEVICE StagingSlot& slot() const { return state().staging[posted % STAGING_SLOTS]; }
    ALLFOLD_DEVICE u32 count() const { return u16(posted >> 24); }
    ALLFOLD_DEVICE const Request* requests() const { return (const Request*)(slot().batch + (posted >> 40)); }
};

// The number of the first delivery that has not been applied.
ALLFOLD_DEVICE u64 next_delivery() { return load(&state().local->progress) / 2 + 1; }

// Acquires Inbox::stage.
ALLFOLD_DEVICE Delivery read_delivery(u64 number) { return {acquire(&state().staging[number % STAGING_SLOTS].posted, true)}; }

// Says whether this thread is the one to apply delivery `number`. It never is before the previous one has been applied.
ALLFOLD_DEVICE bool claim(u64 number) {
    return update(COMPARE_SWAP, &state().local->progress, 2 * number - 1, 2 * number - 2) == 2 * number - 2;
}

// Publishes the delivery that this thread has claimed: to the next `claim`, and to Inbox::take_applied.
ALLFOLD_DEVICE void finish(Delivery delivery) {
    memory_fence(true);
    add(&state().local->progress, 1ull);
    store(&delivery.slot().applied, delivery.posted);
}

// Applies a delivery on this one thread, slowly, if the kernel `deliver` has not begun it.
ALLFOLD_RARE void apply_overdue(u64 number) {
    if (!claim(number)) return;
    const Delivery delivery = read_delivery(number);
#pragma unroll 1
    for (u32 i = 0; i < delivery.count(); i++) {
        const Request& request = delivery.requests()[i];
        const u32 kind = load(&request.kind), bytes = load(&request.bytes);
        char* const in_heap = state().heap + load(&request.offset);
        char* const payload = (kind == PUT ? delivery.slot().batch : delivery.slot().results) + load(&request.payload);
        if (!is_atomic(kind)) {
            copy_payload<true, Thread>(kind == PUT ? in_heap : payload, kind == PUT ? payload : in_heap, bytes);
        } else {
            with_word(bytes, [&](auto word) {
                using U = decltype(word);
                word = apply<U>(kind, (U*)in_heap, load(&request.operand), load(&request.expected), true);
                if (load(&request.fetches)) *(U*)payload = word;
            });
        }
        // Acquired by whoever sees a word of the next run.
        if (load(&request.run_end) == i + 1) memory_fence(true);
    }
    finish(delivery);
}

}  // namespace rocshmem::detail::device
