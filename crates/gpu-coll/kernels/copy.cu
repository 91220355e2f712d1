// Copying, with enough loads in flight to hide the memory's latency from one block.
//
// Threads work in groups of 32, each group on a span of its own. A group is only a numbering of threads:
// nothing depends on the width of a warp or wavefront.

constexpr u32 GROUP = 32, GROUPS = THREADS / GROUP;
constexpr u32 DEPTH = 8;                         // Loads in flight in each thread.
constexpr u32 ROW = GROUP * sizeof(Vector);       // What a group loads with one instruction.
constexpr u32 SPAN = DEPTH * ROW;

struct Span {
    u8* to;
    const u8* from;
    u32 bytes;
};

// Which end of a copy is the caller's buffer, and so should not push our slots out of the cache.
enum Caller { IS_SOURCE, IS_TARGET, IS_EITHER };

INLINE u32 least(u64 a, u32 b) { return a < b ? u32(a) : b; }
// How much of `chunk` lies between `offset` and `end`.
INLINE u32 within(u64 end, u64 offset, u32 chunk) { return offset < end ? least(end - offset, chunk) : 0; }
INLINE bool whole_vectors(const void* at, u32 bytes) { return (u64(at) | bytes) % sizeof(Vector) == 0; }

template <class T> INLINE void copy_as(u8* to, const u8* from, u32 bytes) {
    const u32 count = bytes / sizeof(T);
#pragma unroll 1
    for (u32 first = threadIdx.x % GROUP; first < count; first += DEPTH * GROUP) {
        T held[DEPTH] = {};
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++)
            if (first + i * GROUP < count) held[i] = ((const T*)from)[first + i * GROUP];
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++)
            if (first + i * GROUP < count) ((T*)to)[first + i * GROUP] = held[i];
    }
}

INLINE void copy_unaligned(u8* to, const u8* from, u32 bytes) {
    const u32 bits = u32(u64(to)) | u32(u64(from)) | bytes;
    if (bits % 4 == 0) copy_as<u32>(to, from, bytes);
    else if (bits % 2 == 0) copy_as<u16>(to, from, bytes);
    else copy_as<u8>(to, from, bytes);
}

// One group copies at most SPAN bytes. With HAS_OUTPUT, it also writes them to `output`, in the caller's buffer.
template <Caller CALLER, bool HAS_OUTPUT = false> INLINE void copy_span(u8* to, const u8* from, u32 bytes, u8* output = nullptr) {
    if (!whole_vectors(to, bytes) || !whole_vectors(from, 0) || !whole_vectors(output, 0)) {
#pragma unroll 1
        for (u32 i = 0; i <= HAS_OUTPUT; i++) copy_unaligned(i ? output : to, from, bytes);
        return;
    }
    const u32 first = threadIdx.x % GROUP * sizeof(Vector);
    const Vector* source = (const Vector*)(from + first);
    Vector* target = (Vector*)(to + first);
    Vector held[DEPTH] = {};
#pragma unroll
    for (u32 i = 0; i < DEPTH; i++)
        if (first + i * ROW < bytes) held[i] = CALLER == IS_SOURCE ? load_once(source + i * GROUP) : source[i * GROUP];
#pragma unroll
    for (u32 i = 0; i < DEPTH; i++) {
        if (first + i * ROW >= bytes) continue;
        if (CALLER == IS_TARGET) store_once(target + i * GROUP, held[i]);
        else target[i * GROUP] = held[i];
        if (HAS_OUTPUT) store_once((Vector*)(output + first) + i * GROUP, held[i]);
    }
}

// Divides `count` ranges of at most `longest` bytes among the groups of threads. `describe(i)` gives the Span
// of range i, and a group calls `act(span, offset, bytes)` for at most SPAN bytes of it. This block is number
// `block` of the `blocks` that take part.
template <class Describe, class Act>
INLINE void for_each_part(u32 count, u32 longest, Describe describe, u32 block, u32 blocks, Act act) {
    const u32 spans = count * ((longest + SPAN - 1) / SPAN);
#pragma unroll 1
    for (u32 span = threadIdx.x / GROUP * blocks + block; span < spans; span += GROUPS * blocks) {
        const Span whole = describe(span % count);
        const u32 offset = span / count * SPAN;
        if (offset < whole.bytes && whole.to != whole.from) act(whole, offset, least(whole.bytes - offset, SPAN));
    }
}

// Makes `copies` copies at once, with the arguments of for_each_part.
template <Caller CALLER, class Describe>
INLINE void copy(u32 copies, u32 longest, Describe describe, u32 block = 0, u32 blocks = 1) {
    for_each_part(copies, longest, describe, block, blocks, [](const Span& whole, u32 offset, u32 bytes) {
        copy_span<CALLER>(whole.to + offset, whole.from + offset, bytes);
    });
}

// As `copy`, for sources in the caller's `input`. Each is loaded once, and also stored at the same offset of `output`.
template <class Describe> INLINE void copy_also_to_output(u32 copies, u32 longest, Describe describe, const u8* input, u8* output) {
    for_each_part(copies, longest, describe, 0, 1, [=](const Span& whole, u32 offset, u32 bytes) {
        copy_span<IS_SOURCE, true>(whole.to + offset, whole.from + offset, bytes, output + (whole.from + offset - input));
    });
}

// Copies `bytes` of the caller's buffer to `target(i)` for each i below `targets`, and loads them only once. All
// must be whole vectors.
template <class Target> INLINE void copy_to_all(const u8* from, u32 bytes, u32 targets, Target target) {
#pragma unroll 1
    for (u32 at = threadIdx.x / GROUP * SPAN + threadIdx.x % GROUP * sizeof(Vector); at < bytes; at += GROUPS * SPAN) {
        Vector held[DEPTH] = {};
#pragma unroll
        for (u32 i = 0; i < DEPTH; i++)
            if (at + i * ROW < bytes) held[i] = load_once((const Vector*)(from + at) + i * GROUP);
#pragma unroll 1
        for (u32 t = 0; t < targets; t++) {
            Vector* to = (Vector*)(target(t) + at);
#pragma unroll
            for (u32 i = 0; i < DEPTH; i++)
                if (at + i * ROW < bytes) to[i * GROUP] = held[i];
        }
    }
}

// Sets to `value` exactly the bytes that this block would write in the same call of `copy`. No source is
// read.
template <class Describe>
INLINE void fill(u8 value, u32 count, u32 longest, Describe describe, u32 block = 0, u32 blocks = 1) {
    for_each_part(count, longest, describe, block, blocks, [=](const Span& whole, u32 offset, u32 bytes) {
        u8* to = whole.to + offset;
        const u32 word = value * 0x01010101u, step = whole_vectors(to, bytes) ? sizeof(Vector) : 1;
#pragma unroll 1
        for (u32 at = threadIdx.x % GROUP * step; at < bytes; at += GROUP * step) {
            if (step == 1) to[at] = value;
            else *(Vector*)(to + at) = {word, word, word, word};
        }
    });
}

// Sets one range of any length to `value`.
INLINE void fill_range(u8 value, u8* start, u64 length) {
    constexpr u32 MOST = 1 << 30;
#pragma unroll 1
    for (u64 at = 0; at < length; at += MOST) {
        const u32 bytes = within(length, at, MOST);
        fill(value, 1, bytes, [&](u32) { return Span{start + at, nullptr, bytes}; });
    }
}
