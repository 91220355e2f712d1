// Poses as hipRTC's built-in header, with waves of SIMULATED_LANES threads. Unlike on a GPU, the lanes of a wave
// make progress one by one.

#include <time.h>

#define __HIPCC_RTC__
#define __constant__
#define __launch_bounds__(...)

#include "threads.h"

// The driver sets it where some memory has no atomics.
extern "C" {
void (*simulated_before_atomic)(const void* at);
}

template <class T> T* for_atomic(T* at) {
    if (simulated_before_atomic) simulated_before_atomic(at);
    return at;
}

#define __hip_atomic_load(at, order, scope) __atomic_load_n(at, __ATOMIC_ACQUIRE)
#define __hip_atomic_store(at, value, order, scope) __atomic_store_n(at, value, __ATOMIC_RELEASE)
#define __hip_atomic_exchange(at, value, order, scope) __atomic_exchange_n(for_atomic(at), value, __ATOMIC_SEQ_CST)
#define __hip_atomic_fetch_add(at, value, order, scope) __atomic_fetch_add(for_atomic(at), value, __ATOMIC_SEQ_CST)
#define __hip_atomic_compare_exchange_strong(at, old, value, ...) \
    __atomic_compare_exchange_n(for_atomic(at), old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(__ATOMIC_SEQ_CST)

constexpr unsigned warpSize = SIMULATED_LANES;

inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __builtin_amdgcn_s_sleep(int) { running->spins = true, running->pass(); }
inline unsigned __builtin_amdgcn_wavefrontsize() { return SIMULATED_LANES; }

// At 100 MHz.
inline unsigned long wall_clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 100000000 + now.tv_nsec / 10;
}

// Waits for the wave's threads, and gives the OR of their `bits`.
inline unsigned meet_wave(unsigned bits) {
    static thread_local struct { unsigned arrived, meetings, bits, result; } waves[Fibers::MOST / SIMULATED_LANES];
    auto& wave = waves[threadIdx.x / SIMULATED_LANES];
    const unsigned meeting = wave.meetings, left = blockDim.x - threadIdx.x / SIMULATED_LANES * SIMULATED_LANES;
    wave.bits |= bits;
    if (++wave.arrived == (left < SIMULATED_LANES ? left : SIMULATED_LANES)) wave = {0, meeting + 1, 0, wave.bits};
    while (wave.meetings == meeting) running->pass();
    return wave.result;
}
inline void __builtin_amdgcn_wave_barrier() { meet_wave(0); }
inline unsigned __builtin_amdgcn_readfirstlane(unsigned value) { return meet_wave(threadIdx.x % SIMULATED_LANES ? 0 : value); }
inline bool __all(bool vote) { return !meet_wave(!vote); }
