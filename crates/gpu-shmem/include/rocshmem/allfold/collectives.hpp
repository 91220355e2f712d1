// Barriers and collectives in kernels. On each PE, one scope at a time may use a team.
//
// A collective touches peers' buffers only after a synchronisation, in which the PEs also compare their
// arguments, and then ends with a barrier. So its buffers need no other protection.
#pragma once

#include <rocshmem/allfold/access.hpp>

namespace rocshmem::detail::device {

ALLFOLD_DEVICE TeamSync& sync_area_of(const Team& team) { return ((TeamSync*)state().heap)[team.sync_area]; }

// 56 bits that all PEs must agree on. `detail` is the root, or the type and the operator.
ALLFOLD_DEVICE u64 signature(Kind kind, u32 detail, u64 bytes) { return (bytes << 22 | (detail % (1 << 18)) << 4 | (kind - SYNC)) << 8; }

// A radix-8 dissemination barrier: in round r a PE signals the 7 PEs that are multiples of 8^r ahead, so up
// to 8 PEs need one round. Nobody gets two epochs ahead, so two sets of flags suffice. Returns whether all
// came and agreed.
template <class Scope> ALLFOLD_RARE bool synchronize(const Team team, u64 signature, bool completes) {
    const int me = team.index(state().pe);
    if (me < 0) return report(NOT_A_MEMBER, 0), false;
    TeamSync& sync_area = sync_area_of(team);
    Scope::sync_to_release();
    u64 epoch = 0;
    if (Scope::lane() == 0) {
        if (completes && state().slots) await_requests();
        store(&sync_area.epoch, epoch = load(&sync_area.epoch) + 1);
    }
    epoch = Scope::broadcast(epoch);
    const u64 word = signature | u8(epoch);
    for (int round = 0, gap = 1; gap < team.size; round++, gap *= 8) {
        u64* const flags = sync_area.flags[epoch % 2][round];
        const int first = 1 + Scope::lane(), end = team.size > 8 * gap ? 8 : (team.size + gap - 1) / gap;
        if (first < end) fence();
        for (int j = first; j < end; j += Scope::lanes()) atomic(STORE, flags + j, word, 0ull, team.pe((me + j * gap) % team.size), false);
        bool agreed = true;
        for (int j = first; j < end && agreed; j += Scope::lanes()) {
            const int peer = team.pe((me + team.size - j * gap) % team.size);
            u64 seen;
            wait_for([&] { return u8(seen = peek(flags + j)) == u8(word); }, peer);
            agreed = seen == word;
            if (!agreed && u8(seen) == u8(word)) report(DISAGREEMENT, peer, word, seen);
        }
        if (!Scope::all(agreed)) return false;
    }
    return true;
}

template <class Scope = Thread> ALLFOLD_DEVICE void sync(rocshmem_team_t team) { synchronize<Scope>({team, state()}, 0, false); }
template <class Scope = Thread> ALLFOLD_DEVICE void barrier(rocshmem_team_t team) { synchronize<Scope>({team, state()}, 0, true); }

// What a scope does of a collective: the opening barrier, one of `parts` slices of the data, and the closing
// barrier. A call on a stream may spread the slices over many work-groups.
struct Slice {
    u32 begins = true, ends = true, part = 0, parts = 1;

    ALLFOLD_DEVICE size_t start(size_t bytes, u32 of) const {
        const size_t at = ((bytes + parts - 1) / parts + 511) / 512 * 512 * of;
        return at < bytes ? at : bytes;
    }
    ALLFOLD_DEVICE size_t start(size_t bytes) const { return start(bytes, part); }
    ALLFOLD_DEVICE size_t length(size_t bytes) const { return part < parts ? start(bytes, part + 1) - start(bytes) : 0; }
};

// Gives ROCSHMEM_SUCCESS, or ROCSHMEM_ERROR if the job has failed.
template <class Scope, class Middle> ALLFOLD_DEVICE int collective(const Team& team, u64 signature, Slice slice, Middle middle) {
    if (slice.begins ? !synchronize<Scope>(team, signature, false) : !Scope::all(!load(&state().local->failed))) return ROCSHMEM_ERROR;
    middle(team.index(state().pe));
    return !slice.ends || synchronize<Scope>(team, signature, true) ? ROCSHMEM_SUCCESS : ROCSHMEM_ERROR;
}

// Every PE, the root too, reads the root's source.
template <class Scope> ALLFOLD_RARE int broadcast(rocshmem_team_t handle, void* dest, const void* source, size_t bytes, int root, Slice slice = {}) {
    const Team team(handle, state());
    return collective<Scope>(team, signature(BROADCAST, root, bytes), slice, [&](int) {
        const size_t start = slice.start(bytes);
        if (team.pe(root) < 0) report(NO_SUCH_PE, root);
        else get<Scope>((char*)dest + start, (const char*)source + start, slice.length(bytes), team.pe(root));
    });
}

// Every PE writes a block to each: a different one for ALL_TO_ALL, and the same for COLLECT.
template <class Scope> ALLFOLD_RARE int exchange(Kind kind, rocshmem_team_t handle, void* dest, const void* source, size_t bytes, Slice slice = {}) {
    const Team team(handle, state());
    return collective<Scope>(team, signature(kind, 0, bytes), slice, [&](int me) {
        const size_t start = slice.start(bytes);
        for (int distance = 1; distance <= team.size; distance++) {
            const int peer = (me + distance) % team.size;
            const char* from = (const char*)source + (kind == ALL_TO_ALL ? peer * bytes : 0);
            put<Scope>((char*)dest + me * bytes + start, from + start, slice.length(bytes), team.pe(peer));
        }
    });
}

// Every PE publishes where its blocks are, as many as the scratch memory holds, and then reads its own.
template <class Scope>
ALLFOLD_RARE void all_to_all_v(rocshmem_team_t handle, void* dest, const size_t* counts, const size_t* dest_starts,
                               const void* source, const size_t* source_starts, size_t element) {
    constexpr int PUBLISHED = SCRATCH_BYTES / sizeof(u64);
    const Team team(handle, state());
    for (int base = 0; base < team.size; base += PUBLISHED) {
        u64* const published = (u64*)sync_area_of(team).scratch;
        Scope::sync();
        for (int i = Scope::lane(); i < PUBLISHED && base + i < team.size; i += Scope::lanes()) published[i] = source_starts[base + i];
        collective<Scope>(team, signature(ALL_TO_ALL, element, 0), {}, [&](int me) {
            for (int distance = 1; distance <= team.size && me / PUBLISHED == base / PUBLISHED; distance++) {
                const int peer = (me + distance) % team.size;
                const u64 start = Scope::broadcast(Scope::lane() ? 0 : atomic(LOAD, published + me % PUBLISHED, 0ull, 0ull, team.pe(peer), true));
                get<Scope>((char*)dest + dest_starts[peer] * element, (const char*)source + start * element, counts[peer] * element, team.pe(peer));
            }
        });
    }
}

// Unsigned integers are reduced as signed ones, with these in place of ROCSHMEM_MIN and ROCSHMEM_MAX.
constexpr u32 UNSIGNED_MIN = ROCSHMEM_REPLACE + 1, UNSIGNED_MAX = UNSIGNED_MIN + 1;

// As on the host: integers wrap, and min and max propagate NaN and put -0 below +0.
template <class T> ALLFOLD_DEVICE T combine(u32 op, T a, T b) {
    const u64 x = to_bits(a), y = to_bits(b);
    if (op == ROCSHMEM_SUM) return IS_INTEGER<T> ? from_bits<T>(x + y) : T(a + b);
    if (op == ROCSHMEM_PROD) return IS_INTEGER<T> ? from_bits<T>(x * y) : T(a * b);
    if (IS_INTEGER<T> && op >= UNSIGNED_MIN) return (x < y) == (op == UNSIGNED_MIN) ? a : b;
    if (IS_INTEGER<T> && op >= ROCSHMEM_AND) return from_bits<T>(op == ROCSHMEM_AND ? x & y : op == ROCSHMEM_OR ? x | y : x ^ y);
    if (a == b) return from_bits<T>(op == ROCSHMEM_MIN ? x | y : x & y);
    return a != a || (op == ROCSHMEM_MIN ? a < b : a > b) ? a : b;
}

// As on the host, 16-bit floats are reduced as floats and rounded once, to nearest even.
template <class T> ALLFOLD_DEVICE T widen(T value) { return value; }
ALLFOLD_DEVICE float widen(Half value) { return half_to_float(value.bits); }
ALLFOLD_DEVICE float widen(Bfloat16 value) { return from_bits<float>(u32(value.bits) << 16); }
template <class T> ALLFOLD_DEVICE void narrow(T& to, T value) { to = value; }
ALLFOLD_DEVICE void narrow(Half& to, float value) { to.bits = float_to_half(value); }
ALLFOLD_DEVICE void narrow(Bfloat16& to, float value) {
    const u32 bits = to_bits(value);
    to.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// What a thread loads at once. A vector of bytes would take a register for each.
template <class T> struct UnitOf { using Is = Vector; };
template <> struct UnitOf<signed char> { using Is = u32; };

// A unit's worth of elements, of which a thread may have only the first `count`.
template <class T> struct Pack {
    using Unit = typename UnitOf<T>::Is;
    static constexpr u32 COUNT = sizeof(Unit) / sizeof(T);
    union InMemory {
        Unit whole;
        T element[COUNT];
    };
    alignas(Unit) decltype(widen(T())) element[COUNT];

    ALLFOLD_DEVICE void read(const T* at, u32 count) {
        InMemory loaded;
        if (count == COUNT && u64(at) % sizeof(Unit) == 0) {
            loaded.whole = load((const Unit*)at);
        } else {
#pragma unroll
            for (u32 i = 0; i < COUNT; i++) loaded.element[i] = i < count ? from_bits<T>(load((const Unsigned<T>*)at + i)) : T();
        }
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) element[i] = widen(loaded.element[i]);
    }
    ALLFOLD_DEVICE void write(T* at, u32 count) const {
        InMemory rounded;
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) narrow(rounded.element[i], element[i]);
        if (count == COUNT && u64(at) % sizeof(Unit) == 0) return void(*(Unit*)at = rounded.whole);
#pragma unroll
        for (u32 i = 0; i < COUNT; i++)
            if (i < count) at[i] = rounded.element[i];
    }
    ALLFOLD_DEVICE void combine_with(u32 op, const Pack& right) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) element[i] = combine(op, element[i], right.element[i]);
    }
};

// PEs whose elements are in registers at once. Larger subtrees are on a stack.
constexpr int FAN = 4;

// Reduces the `length` elements at `source` of every PE, in the fixed tree, and gives this thread the
// `count` of them from `own`.
template <class Scope, class T> ALLFOLD_DEVICE Pack<T> reduce_pack(const Team& team, const T* source, u32 length, u32 own, u32 count, u32 op) {
    auto copy_of = [&](int i) { return (char*)sync_area_of(team).scratch + i * (SCRATCH_BYTES / FAN); };
    Pack<T> stack[16];
    u32 depth = 0;
    for (int base = 0;; base += FAN) {
#pragma unroll 1
        for (int i = 0; i < FAN && base + i < team.size; i++)
            if (!locate(source, length * sizeof(T), team.pe(base + i))) get<Scope>(copy_of(i), source, length * sizeof(T), team.pe(base + i));
        Pack<T> node[FAN];
#pragma unroll
        for (int i = 0; i < FAN; i++) {
            if (base + i >= team.size) continue;
            const T* const from = locate(source, length * sizeof(T), team.pe(base + i));
            node[i].read((from ? from : (const T*)copy_of(i)) + own, count);
        }
#pragma unroll
        for (int gap = 1; gap < FAN; gap *= 2)
#pragma unroll
            for (int i = 0; i < FAN; i += 2 * gap)
                if (base + i + gap < team.size) node[i].combine_with(op, node[i + gap]);
        const bool last = base + FAN >= team.size;
#pragma unroll 1
        for (u32 groups = base / FAN; last ? depth : groups % 2; groups /= 2) {
            stack[--depth].combine_with(op, node[0]);
            node[0] = stack[depth];
        }
        if (last) return node[0];
        stack[depth++] = node[0];
    }
}

// A short reduction touches no peer's buffers, and so synchronises only once. Every PE writes its input into each
// sync area first, and reduces all of them afterwards. Kernels must be able to address every heap.
template <class Scope, class T> ALLFOLD_DEVICE int reduce_short(const Team& team, u64 signature, T* dest, const T* source, u32 count, u32 op) {
    using U = Unsigned<T>;
    Scope::sync();
    // Nobody still reads these: all PEs have come to the previous epoch.
    auto& inputs = sync_area_of(team).short_inputs[(load(&sync_area_of(team).epoch) + 1) % 2];
    U* const own = (U*)inputs[team.index(state().pe)];
    for (u32 i = Scope::lane(); i < count * team.size; i += Scope::lanes())
        *locate(own + i % count, sizeof(U), team.pe(i / count)) = ((const U*)source)[i % count];
    if (!synchronize<Scope>(team, signature, false)) return ROCSHMEM_ERROR;
    for (u32 at = Scope::lane(); at < count; at += Scope::lanes()) {
        decltype(widen(T())) node[SHORT_PES];
#pragma unroll
        for (int i = 0; i < SHORT_PES; i++) node[i] = widen(from_bits<T>(load((const U*)inputs[i] + at)));
#pragma unroll
        for (int gap = 1; gap < SHORT_PES; gap *= 2)
#pragma unroll
            for (int i = 0; i < SHORT_PES; i += 2 * gap)
                if (i + gap < team.size) node[i] = combine(op, node[i], node[i + gap]);
        narrow(dest[at], node[0]);
    }
    Scope::sync_to_release();
    return ROCSHMEM_SUCCESS;
}

// Every PE reduces one part. For REDUCE it then writes that to all, which is safe in place because
// nobody else touches that part. For REDUCE_SCATTER, `count` is of one part.
template <class Scope, class T>
ALLFOLD_RARE int reduce(Kind kind, rocshmem_team_t handle, T* dest, const T* source, size_t count, Type type, u32 op, Slice slice = {}) {
    constexpr u32 COUNT = Pack<T>::COUNT, MOST = SCRATCH_BYTES / FAN / sizeof(T);
    const Team team(handle, state());
    // The caller's memory may have another type than T.
    asm volatile("" ::: "memory");
    const u64 agreed = signature(kind, type << 4 | op, count * sizeof(T));
    if (type >= U8 && type <= U64) op = op == ROCSHMEM_MIN ? UNSIGNED_MIN : op == ROCSHMEM_MAX ? UNSIGNED_MAX : op;
    const bool is_short = kind == REDUCE && count * sizeof(T) <= SHORT_BYTES && team.size <= SHORT_PES && !state().slots;
    if (is_short && slice.begins && slice.ends && team.index(state().pe) >= 0) return reduce_short<Scope>(team, agreed, dest, source, count, op);
    return collective<Scope>(team, agreed, slice, [&](int me) {
        const size_t per_pe = kind == REDUCE ? ((count + team.size - 1) / team.size + COUNT - 1) / COUNT * COUNT : count;
        const size_t first = me * per_pe, end = kind == REDUCE && first + per_pe > count ? count : first + per_pe;
        const u32 step = Scope::lanes() * COUNT < MOST ? Scope::lanes() * COUNT : MOST, own = Scope::lane() * COUNT;
        for (size_t at = first + size_t(slice.part) * step; at < end && slice.part < slice.parts; at += size_t(slice.parts) * step) {
            const u32 length = end - at < step ? end - at : step;
            const u32 mine = own >= length ? 0 : length - own < COUNT ? length - own : COUNT;
            const Pack<T> result = reduce_pack<Scope>(team, source + at, length, own, mine, op);
            result.write(dest + (kind == REDUCE ? at : at - first) + own, mine);
            for (int distance = 1; kind == REDUCE && distance < team.size; distance++) {
                const int pe = team.pe((me + distance) % team.size);
                if (T* to = locate(dest + at, length * sizeof(T), pe)) result.write(to + own, mine);
                else put<Scope>(dest + at, dest + at, length * sizeof(T), pe);
            }
        }
    });
}

}  // namespace rocshmem::detail::device
