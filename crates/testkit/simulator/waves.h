// For programs that include headers of their own. It poses as hipRTC, with waves of 16 threads.

#include <time.h>

#include "threads.h"

#define __HIPCC_RTC__
#define __constant__
#define __launch_bounds__(...)

#define __hip_atomic_load(at, order, scope) __atomic_load_n(at, __ATOMIC_ACQUIRE)
#define __hip_atomic_store(at, value, order, scope) __atomic_store_n(at, value, __ATOMIC_RELEASE)
#define __hip_atomic_exchange(at, value, order, scope) __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST)
#define __hip_atomic_fetch_add(at, value, order, scope) __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST)
#define __hip_atomic_compare_exchange_strong(at, old, value, ...) \
    __atomic_compare_exchange_n(at, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#define __builtin_amdgcn_fence(order, scope) fence(true)

constexpr unsigned warpSize = 16;

inline void __threadfence_system() { fence(true); }
inline void __builtin_amdgcn_s_sleep(int) { relax(); }
inline unsigned __builtin_amdgcn_wavefrontsize() { return warpSize; }

// At 100 MHz.
inline unsigned long wall_clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 100000000 + now.tv_nsec / 10;
}

// Waits for the wave's threads, and gives the OR of their `bits`.
inline unsigned meet_wave(unsigned bits) {
    static thread_local struct { unsigned arrived, meetings, bits, result; } waves[Fibers::MOST / 16];
    auto& wave = waves[threadIdx.x / 16];
    const unsigned meeting = wave.meetings, left = blockDim.x - threadIdx.x / 16 * 16;
    wave.bits |= bits;
    if (++wave.arrived == (left < 16 ? left : 16)) wave = {0, meeting + 1, 0, wave.bits};
    while (wave.meetings == meeting) running->pass();
    return wave.result;
}
inline void __builtin_amdgcn_wave_barrier() { meet_wave(0); }
inline unsigned __builtin_amdgcn_readfirstlane(unsigned value) { return meet_wave(threadIdx.x % 16 ? 0 : value); }
inline bool __all(bool vote) { return !meet_wave(!vote); }
