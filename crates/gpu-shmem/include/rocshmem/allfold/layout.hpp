// What the headers and the library both know. src/layout.rs is the library's side of this file.
#pragma once

#include <rocshmem/allfold/types.hpp>

namespace rocshmem::detail {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Changes with anything in this file. A program built with another is refused.
constexpr u32 LAYOUT = 4;
constexpr u32 CACHED_HEAPS = 32;
constexpr u32 SLOTS = 512, SLOT_BYTES = 16 << 10;
constexpr u32 STAGING_SLOTS = 4, BATCH_BYTES = 512 << 10;
constexpr u32 DIRECT_BYTES = 256 << 10;  // A direct request moves a multiple of this.
constexpr u32 SCRATCH_BYTES = 64 << 10;
constexpr u32 SHORT_PES = 8, SHORT_BYTES = 256;  // The limits of a short reduction.

enum Kind : u32 {
    // On one word.
    LOAD, SWAP, COMPARE_SWAP, ADD, AND, OR, XOR, STORE,
    // On bytes.
    PUT, GET,
    // From here on, only for Operation.
    PUT_SIGNAL, WAIT, QUIET, SYNC, BARRIER, BROADCAST, ALL_TO_ALL, COLLECT, REDUCE, REDUCE_SCATTER,
};
// Of a request's kind: whether it is an atomic operation on one word, rather than a put or a get.
ALLFOLD_BOTH bool is_atomic(u32 kind) { return kind != PUT && kind != GET; }

enum Type : u32 { I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };
enum Fault : u32 { NO_FAULT, NO_SUCH_PE, OUTSIDE_HEAP, NOT_A_MEMBER, DISAGREEMENT };

// In host memory: a *delivery*, which is a batch of requests for this PE's heap. Deliveries are numbered from 1,
// and applied in that order. Number n uses slot n % STAGING_SLOTS.
struct StagingSlot {
    // From the lowest bit: the number's low 24 bits, the count of requests in 16, and where they are in `batch`.
    u64 posted;
    alignas(64) u64 applied;  // Set to `posted` once all the requests are.
    alignas(64) char batch[BATCH_BYTES];
    char results[BATCH_BYTES];
};

// In host memory.
struct Status {
    u32 failed;    // Set by the host, to end every wait.
    u32 awaited;   // During a long wait: two more than the awaited PE, or 1 if that is unknown.
    u32 advanced;  // Set when a long wait ends. The host clears both.
    u32 fault;     // The first misuse that a kernel found, and what it involved.
    u64 details[3];
    u64 completed;  // Every request with a lower ticket has taken effect.
    u64 writable;   // Every lower ticket has a free slot.
    u64 wanted;     // Set by a kernel that waits for `completed` to reach this.
    u64 started, ended;  // The latest launch of the kernel `deliver` that has begun to run, and that has ended.
    u64 offered;    // The number of an overdue delivery, which any waiting thread may claim.
};

// In device memory, for this PE alone.
struct Local {
    u64 tickets;
    u64 writable;  // A recent value of Status::writable.
    u64 progress;  // Twice the deliveries that have been applied, plus 1 while the next is claimed.
    u32 fences;    // Requests that bear different counts take effect in order.
    u32 contexts;  // How many exist.
    u32 failed, faulted;
    u32 status_read_at, status_written_at;  // The last tick in which a thread read, and wrote, the Status.
};

// Where the result of a request goes. A DIRECT put or get has none, since the network moves its bytes between the
// two heaps. For the last two, `operand` is the offset in the origin's heap.
enum Fetch : u32 { NO_RESULT, TO_SLOT, TO_HEAP, DIRECT };

// An operation on the heap of a PE that kernels cannot address.
struct Request {
    u32 kind, bytes;
    int pe;
    u32 fences;
    u64 offset, operand, expected;
    u32 fetches;  // A Fetch.
    // For the PE that applies it: where its bytes are, and the next request that must come after it.
    u32 payload, run_end;
    // If not 0, a put is followed by a signal: this kind of update with `operand`, at the offset `expected`.
    u32 signal_kind;
};

// A slot of the request queue, in host memory. Ticket t uses slot t % SLOTS. Its `sequence` is 4t when it is
// free for that ticket, 4t + 1 when the request is in it, and 4t + 2 when the result is.
struct Slot {
    u64 sequence;
    Request request;
    alignas(64) u8 payload[SLOT_BYTES];
};

// A team's sync area, like OpenSHMEM's pSync and pWrk. They are at the start of every heap.
struct TeamSync {
    u64 flags[2][6][8];
    alignas(256) u64 epoch;
    alignas(256) u8 short_inputs[2][SHORT_PES][SHORT_BYTES];  // By the epoch's parity, and by sender.
    u8 scratch[SCRATCH_BYTES];
};

// In constant memory, once in each module.
struct State {
    int pe, pes;
    u32 system;  // Whether another GPU or the CPU may touch the heap.
    u32 most_contexts;
    u64 has_rdma;  // Whether the network reaches every heap that kernels cannot address.
    char* heap;
    u64 heap_bytes;
    u64 shared_team;
    Status* status;
    Local* local;
    Slot* slots;         // Null if the job needs no proxy thread.
    StagingSlot* staging;
    char* const* heaps;  // By PE: null for those that kernels cannot address.
    // By PE: whether its heap can be addressed, but only its own GPU can update it atomically. Null if none is so.
    const u8* lacks_atomics;
    // Saves reading `heaps` and `lacks_atomics`, for a PE whose number is the index modulo CACHED_HEAPS. It holds only heaps
    // that kernels can address and update atomically. An empty entry has a `pe` that belongs to another index.
    struct {
        char* heap;
        int pe;
    } cached[CACHED_HEAPS];
};

// A call made on the host.
struct Operation {
    u32 kind;
    int pe;  // The target, or the root within the team.
    void* dest;
    const void* source;
    u64 bytes;
    u64 operand, expected;  // In a broadcast, `operand` is the size of the caller's elements.
    void* signal;  // Or where the old value of a word goes.
    u64 team;
    u32 op;  // A ROCSHMEM_OP, a signal's operation, or a comparison.
    u32 type;
};

// A handle holds one more than the index of its sync area in 10 bits, and then the first PE, the stride and
// the size in 18 bits each. Those of ROCSHMEM_TEAM_WORLD and ROCSHMEM_TEAM_SHARED hold only the index.
struct Team {
    int sync_area, start, stride, size;

    ALLFOLD_BOTH Team(const void* handle, const State& state) {
        const u64 bits = u64(handle) == 2 ? state.shared_team : u64(handle);
        sync_area = int(bits & 1023) - 1;
        start = bits >> 10 & 0x3ffff;
        stride = bits < 2 ? 1 : bits >> 28 & 0x3ffff;
        size = bits == 1 ? state.pes : int(bits >> 46);
    }

    // From a number in the team to one in the job, and back. Both give -1 for a PE that is not a member.
    ALLFOLD_BOTH int pe(int index) const { return u32(index) < u32(size) ? start + stride * index : -1; }
    ALLFOLD_BOTH int index(int pe) const {
        const int distance = pe - start;
        return distance >= 0 && distance % stride == 0 && distance / stride < size ? distance / stride : -1;
    }
};

struct Half {
    u16 bits;
};
struct Bfloat16 {
    u16 bits;
};

// What is moved in place of a T. The vendors' 16-bit floats may be incomplete types here.
template <class T> struct StoredAs { using Is = T; };
template <> struct StoredAs<__half> { using Is = u16; };
template <> struct StoredAs<ALLFOLD_BFLOAT16> { using Is = u16; };
template <class T> using Stored = typename StoredAs<T>::Is;

template <class T> constexpr bool IS_INTEGER = T(1) / T(2) == T(0);

template <class T> struct TypeOf {
    static constexpr u32 LOG_SIZE = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
    static constexpr Type IS = IS_INTEGER<T> ? Type((T(-1) > T(0) ? U8 : I8) + LOG_SIZE) : sizeof(T) == 4 ? F32 : F64;
};
template <> struct TypeOf<__half> { static constexpr Type IS = F16; };
template <> struct TypeOf<ALLFOLD_BFLOAT16> { static constexpr Type IS = BF16; };

// What is reduced in place of a type. Integers of one size share their code.
template <Type> struct ReducedAs { using Is = long long; };
template <> struct ReducedAs<I8> { using Is = signed char; };
template <> struct ReducedAs<U8> { using Is = signed char; };
template <> struct ReducedAs<I16> { using Is = short; };
template <> struct ReducedAs<U16> { using Is = short; };
template <> struct ReducedAs<I32> { using Is = int; };
template <> struct ReducedAs<U32> { using Is = int; };
template <> struct ReducedAs<F16> { using Is = Half; };
template <> struct ReducedAs<BF16> { using Is = Bfloat16; };
template <> struct ReducedAs<F32> { using Is = float; };
template <> struct ReducedAs<F64> { using Is = double; };
template <class T> using Reduced = typename ReducedAs<TypeOf<T>::IS>::Is;

template <class T> union Word {
    u64 bits;
    T value;
};
template <class T> ALLFOLD_BOTH u64 to_bits(T value) {
    Word<T> word{0};
    word.value = value;
    return word.bits;
}
template <class T> ALLFOLD_BOTH T from_bits(u64 bits) { return Word<T>{bits}.value; }

}  // namespace rocshmem::detail
