// What differs between NVIDIA's GPUs and AMD's, and the groups of threads that act together.
#pragma once

#include <rocshmem/allfold/layout.hpp>

// The library fills it: through rocshmem_hipmodule_init in a module that the program loads itself, and
// otherwise through the function that each translation unit registers in startup.hpp.
#if ALLFOLD_HAS_HOST
static __constant__ rocshmem::detail::State allfold_state;
#else
extern "C" {
__constant__ rocshmem::detail::State allfold_state;
}
#endif

namespace rocshmem::detail::device {

ALLFOLD_DEVICE const State& state() { return allfold_state; }

struct alignas(16) Vector {
    u32 word[4];
};

ALLFOLD_DEVICE u32 flat_thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
ALLFOLD_DEVICE u32 block_size() { return blockDim.x * blockDim.y * blockDim.z; }

// `load` and `store` are relaxed and pass by the caches that are not coherent. `update` acquires.
// Where an argument is named `system`, it says whether an observer may be the CPU or another GPU.

#if defined(__CUDACC__) && !defined(__HIP__)

template <class T> ALLFOLD_DEVICE T load(const T* at) { return *(const volatile T*)at; }
template <class T> ALLFOLD_DEVICE void store(T* at, T value) { *(volatile T*)at = value; }
ALLFOLD_DEVICE Vector load(const Vector* at) {
    Vector v;
    asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(at) : "memory");
    return v;
}

#define ALLFOLD_ACQUIRE(T, bits, Held, held)                                                          \
    ALLFOLD_DEVICE T acquire(const T* at, bool system) {                                              \
        Held value;                                                                                   \
        if (system) asm volatile("ld.acquire.sys.u" bits " %0, [%1];" : held(value) : "l"(at) : "memory"); \
        else asm volatile("ld.acquire.gpu.u" bits " %0, [%1];" : held(value) : "l"(at) : "memory");   \
        return value;                                                                                 \
    }
ALLFOLD_ACQUIRE(u8, "8", u32, "=r")
ALLFOLD_ACQUIRE(u16, "16", u32, "=r")
ALLFOLD_ACQUIRE(u32, "32", u32, "=r")
ALLFOLD_ACQUIRE(u64, "64", u64, "=l")

#define ALLFOLD_ATOM(name, out, in) \
    asm volatile("atom.acquire.sys." name " %0, [%1], %2;" : out(old) : "l"(at), in(operand) : "memory")
#define ALLFOLD_UPDATE(T, bits, out, in)                                                              \
    ALLFOLD_DEVICE T update(u32 kind, T* at, T operand, T expected) {                                 \
        T old;                                                                                        \
        if (kind == SWAP) ALLFOLD_ATOM("exch.b" bits, out, in);                                       \
        else if (kind == ADD) ALLFOLD_ATOM("add.u" bits, out, in);                                    \
        else if (kind == AND) ALLFOLD_ATOM("and.b" bits, out, in);                                    \
        else if (kind == OR) ALLFOLD_ATOM("or.b" bits, out, in);                                      \
        else if (kind == XOR) ALLFOLD_ATOM("xor.b" bits, out, in);                                    \
        else asm volatile("atom.acquire.sys.cas.b" bits " %0, [%1], %2, %3;"                          \
                          : out(old) : "l"(at), in(expected), in(operand) : "memory");                \
        return old;                                                                                   \
    }                                                                                                 \
    ALLFOLD_DEVICE void add(T* at, T operand) {                                                       \
        asm volatile("red.relaxed.sys.add.u" bits " [%0], %1;" ::"l"(at), in(operand) : "memory");    \
    }
ALLFOLD_UPDATE(u32, "32", "=r", "r")
ALLFOLD_UPDATE(u64, "64", "=l", "l")

ALLFOLD_DEVICE void memory_fence(bool system) {
    if (system) asm volatile("fence.acq_rel.sys;" ::: "memory");
    else asm volatile("fence.acq_rel.gpu;" ::: "memory");
}
// One thread's fence after a barrier covers the stores of all who met there, and likewise for loads.
ALLFOLD_DEVICE void drain_stores() {}
ALLFOLD_DEVICE void drop_cached() {}

ALLFOLD_DEVICE void relax() {}
ALLFOLD_DEVICE void sleep_briefly() { __nanosleep(50); }
// Counts about two to a millisecond.
ALLFOLD_DEVICE u32 tick() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds >> 19;
}

ALLFOLD_DEVICE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
ALLFOLD_DEVICE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

ALLFOLD_DEVICE u32 wave_width() { return 32; }
ALLFOLD_DEVICE void wave_barrier(u32 lanes) { __syncwarp(~0u >> (32 - lanes)); }
ALLFOLD_DEVICE u32 first_lane(u32 value, u32 lanes) { return __shfl_sync(~0u >> (32 - lanes), value, 0); }
ALLFOLD_DEVICE bool all_lanes(bool vote, u32 lanes) { return __all_sync(~0u >> (32 - lanes), vote); }

#else

template <class T> ALLFOLD_DEVICE T load(const T* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM); }
template <class T> ALLFOLD_DEVICE void store(T* at, T value) { __hip_atomic_store(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM); }
ALLFOLD_DEVICE Vector load(const Vector* at) {
#if defined(__gfx1200__) || defined(__gfx1201__)
    // The heap is only fine-grained on these.
    const u64 low = load((const u64*)at), high = load((const u64*)at + 1);
    return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
#else
    // The heap is uncached, so only the compiler must be kept from reusing an earlier load.
    asm volatile("" ::: "memory");
    return *at;
#endif
}
template <class T> ALLFOLD_DEVICE T acquire(const T* at, bool) { return __hip_atomic_load(at, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM); }

// PCIe carries only add, swap and compare-and-swap.
template <class T> ALLFOLD_DEVICE T update(u32 kind, T* at, T operand, T expected) {
    if (kind == SWAP) return __hip_atomic_exchange(at, operand, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
    if (kind == ADD) return __hip_atomic_fetch_add(at, operand, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
    for (T old = kind == COMPARE_SWAP ? expected : load(at);;) {
        const T next = kind == AND ? old & operand : kind == OR ? old | operand : kind == XOR ? old ^ operand : operand;
        const bool swapped =
            __hip_atomic_compare_exchange_strong(at, &old, next, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
        if (swapped || kind == COMPARE_SWAP) return old;
    }
}
template <class T> ALLFOLD_DEVICE void add(T* at, T operand) { __hip_atomic_fetch_add(at, operand, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM); }

ALLFOLD_DEVICE void memory_fence(bool) { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
// A barrier neither waits for other waves' stores nor drops their cached lines, so each wave fences.
ALLFOLD_DEVICE void drain_stores() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
ALLFOLD_DEVICE void drop_cached() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

ALLFOLD_DEVICE void relax() { __builtin_amdgcn_s_sleep(1); }
ALLFOLD_DEVICE void sleep_briefly() { __builtin_amdgcn_s_sleep(4); }
ALLFOLD_DEVICE u32 tick() { return wall_clock64() >> 15; }

ALLFOLD_DEVICE float half_to_float(u16 bits) { return from_bits<_Float16>(bits); }
ALLFOLD_DEVICE u16 float_to_half(float value) { return to_bits(_Float16(value)); }

ALLFOLD_DEVICE u32 wave_width() { return __builtin_amdgcn_wavefrontsize(); }
ALLFOLD_DEVICE void wave_barrier(u32) {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}
ALLFOLD_DEVICE u32 first_lane(u32 value, u32) { return __builtin_amdgcn_readfirstlane(value); }
ALLFOLD_DEVICE bool all_lanes(bool vote, u32) { return __all(vote); }

#endif

// A scope is the threads that make a call together. `broadcast` gives all of them the value of the first.
struct Thread {
    static constexpr bool IS_THREAD = true;
    static ALLFOLD_DEVICE u32 lane() { return 0; }
    static ALLFOLD_DEVICE u32 lanes() { return 1; }
    static ALLFOLD_DEVICE void sync() {}
    static ALLFOLD_DEVICE void sync_to_release() {}
    static ALLFOLD_DEVICE bool all(bool vote) { return vote; }
    static ALLFOLD_DEVICE u64 broadcast(u64 value) { return value; }
};

struct Wave {
    static constexpr bool IS_THREAD = false;
    static ALLFOLD_DEVICE u32 lane() { return flat_thread() % wave_width(); }
    // A work-group's last wave may be short.
    static ALLFOLD_DEVICE u32 lanes() {
        const u32 left = block_size() - (flat_thread() - lane());
        return left < wave_width() ? left : wave_width();
    }
    static ALLFOLD_DEVICE void sync() { wave_barrier(lanes()); }
    static ALLFOLD_DEVICE void sync_to_release() { sync(); }
    static ALLFOLD_DEVICE bool all(bool vote) { return sync(), all_lanes(vote, lanes()); }
    static ALLFOLD_DEVICE u64 broadcast(u64 value) {
        sync();
        const u64 low = first_lane(value, lanes());
        return low | u64(first_lane(value >> 32, lanes())) << 32;
    }
};

struct Group {
    static constexpr bool IS_THREAD = false;
    static ALLFOLD_DEVICE u32 lane() { return flat_thread(); }
    static ALLFOLD_DEVICE u32 lanes() { return block_size(); }
    static ALLFOLD_DEVICE void sync() { __syncthreads(); }
    static ALLFOLD_DEVICE void sync_to_release() { drain_stores(), __syncthreads(); }
    static ALLFOLD_DEVICE bool all(bool vote) {
        const bool verdict = __syncthreads_and(vote);
        return drop_cached(), verdict;
    }
    static ALLFOLD_DEVICE u64 broadcast(u64 value) {
        // Two words, which `volatile` keeps together: LLVM 19 crashes unless the caller's shared memory
        // starts at a multiple of 16 bytes.
        __shared__ volatile u64 first[2];
        __syncthreads();
        if (lane() == 0) first[0] = value;
        __syncthreads();
        return drop_cached(), first[0];
    }
};

template <u32 BYTES> struct UnsignedOf;
template <> struct UnsignedOf<1> { using Is = u8; };
template <> struct UnsignedOf<2> { using Is = u16; };
template <> struct UnsignedOf<4> { using Is = u32; };
template <> struct UnsignedOf<8> { using Is = u64; };
template <class T> using Unsigned = typename UnsignedOf<sizeof(T)>::Is;

}  // namespace rocshmem::detail::device
