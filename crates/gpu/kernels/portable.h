// What differs between CUDA and HIP, behind one set of names. No vendor header is needed.
//
// A source that defines PORTABLE_SIMULATED brings its own versions of the last section.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

#define INLINE __device__ inline __attribute__((always_inline))
#define OUTLINE __device__ __attribute__((noinline))

// For a rare path that takes the kernel's parameter by reference. Out of line it costs the common path
// no registers, but HIP would then copy the parameter to private memory at every launch.
#ifdef __CUDACC_RTC__
#define COLD OUTLINE
#else
#define COLD INLINE
#endif

#ifdef __clang__
#define COPY_BITS __builtin_memcpy
#else
#define COPY_BITS memcpy
#endif

#ifdef __CUDACC_RTC__
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#else
#define OFFSET_OF __builtin_offsetof
#endif

// The widest unit that one thread loads or stores.
struct alignas(16) Vector {
    u32 word[4];
};

// Two words that are stored together. Each is atomic, but one may arrive before the other.
struct alignas(16) Flag128 {
    u64 low, high;
};

template <class To, class From> INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "sizes differ");
    To to;
    COPY_BITS(&to, &from, sizeof to);
    return to;
}

// Rounds to the nearest bfloat16, and to even. The payload of a NaN differs between GPUs.
INLINE u16 float_to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
    return rounded;
#else
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Loads and stores named `relaxed` or `acquire` are atomic at system scope. A fence's `system` says
// whether an observer may be the host or another GPU.

#if defined(__HIP_DEVICE_COMPILE__) || defined(__HIPCC_RTC__)

#define PARAMETER const
#define BOUNDS(threads, blocks) __launch_bounds__(threads)

template <class T> INLINE T load_relaxed(const T* at) {
    return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
template <class T> INLINE void store_relaxed(T* at, T value) {
    __hip_atomic_store(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
INLINE Flag128 load_relaxed(const Flag128* at) { return {load_relaxed(&at->low), load_relaxed(&at->high)}; }
INLINE void store_relaxed(Flag128* at, Flag128 value) {
    store_relaxed(&at->low, value.low);
    store_relaxed(&at->high, value.high);
}
// The fence of barrier_after_acquire completes it.
INLINE Flag128 load_acquire(const Flag128* at) { return load_relaxed(at); }
INLINE void fence(bool system) {
    if (system) __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
    else __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
}
// A barrier here neither drains other waves' stores nor drops their cached lines, so each wave fences.
INLINE void barrier_before_release() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    __syncthreads();
}
INLINE bool barrier_after_acquire(bool vote) {
    const bool all = __syncthreads_and(vote);
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
    return all;
}
INLINE void await_previous_kernel() {}
INLINE void relax() { __builtin_amdgcn_s_sleep(1); }
INLINE Vector load_once(const Vector* at) { return *at; }
INLINE void store_once(Vector* at, Vector value) { *at = value; }
INLINE float half_to_float(u16 bits) { return bit_cast<_Float16>(bits); }
INLINE u16 float_to_half(float value) { return bit_cast<u16>(_Float16(value)); }

#elif !defined(PORTABLE_SIMULATED)

// Lets a kernel take the address of its parameter without copying it.
#define PARAMETER const __grid_constant__
#define BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

template <class T> INLINE T load_relaxed(const T* at) { return *(const volatile T*)at; }
template <class T> INLINE void store_relaxed(T* at, T value) { *(volatile T*)at = value; }
INLINE Flag128 load_relaxed(const Flag128* at) {
    Flag128 pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(pair.low), "=l"(pair.high) : "l"(at) : "memory");
    return pair;
}
INLINE void store_relaxed(Flag128* at, Flag128 value) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(at), "l"(value.low), "l"(value.high) : "memory");
}
INLINE Flag128 load_acquire(const Flag128* at) {
    Flag128 pair;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(pair.low), "=l"(pair.high) : "l"(at) : "memory");
    return pair;
}
INLINE void fence(bool system) {
    if (system) asm volatile("fence.acq_rel.sys;" ::: "memory");
    else asm volatile("fence.acq_rel.gpu;" ::: "memory");
}
// One thread's fence after the barrier covers the whole block's stores, and likewise for loads.
INLINE void barrier_before_release() { __syncthreads(); }
INLINE bool barrier_after_acquire(bool vote) { return __syncthreads_and(vote); }
// Returns once the stream's previous kernel has ended, and its writes are visible. See src/dependent_launch.rs.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void relax() {}
// For data that nobody here needs again: it is the first to leave the cache.
INLINE Vector load_once(const Vector* at) {
    Vector v;
    asm volatile("ld.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) : "l"(at) : "memory");
    return v;
}
INLINE void store_once(Vector* at, Vector v) {
    asm volatile("st.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(at), "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3]) : "memory");
}
INLINE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
INLINE u16 float_to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#endif
