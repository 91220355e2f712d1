// The host's side of the calls that kernels have too. Each passes an Operation to the library.
#pragma once

#include <rocshmem/allfold/layout.hpp>

// The library's entry points. One that cannot return an error prints it and ends the job.
extern "C" {
using allfold_gather_t = int (*)(const void* mine, void* all, int bytes, void* comm);
using allfold_install_t = void (*)(const rocshmem::detail::State*);
void allfold_rocshmem_name_call(const char* name);
int allfold_rocshmem_unique_id(uint8_t* id);
int allfold_rocshmem_start(unsigned layout, int rank, int size, const uint8_t* id, allfold_gather_t gather, void* comm);
void allfold_rocshmem_finalize();
[[noreturn]] void allfold_rocshmem_exit(int status);
const rocshmem::detail::State* allfold_rocshmem_state();
void allfold_rocshmem_register_module(unsigned layout, allfold_install_t install);
void allfold_rocshmem_unregister_module(allfold_install_t install);
int allfold_rocshmem_install(void* module, void* stream);
void* allfold_rocshmem_allocate(size_t bytes, size_t alignment, bool zeroed);
void allfold_rocshmem_free(void* block);
void* allfold_rocshmem_pointer(const void* at, int pe);
int allfold_rocshmem_split(uint64_t parent, int start, int stride, int size, rocshmem::rocshmem_team_t* team);
void allfold_rocshmem_destroy(uint64_t team);
void allfold_rocshmem_call(const rocshmem::detail::Operation* operation);
void allfold_rocshmem_enqueue(const rocshmem::detail::Operation* operation, void* stream);
void allfold_rocshmem_wait(bool (*ready)(void*), void* argument);
void allfold_rocshmem_progress_or_yield();
void allfold_rocshmem_fence();
}

namespace rocshmem::detail::host {

// Functions for kernels alone name it too, in the pass that compiles them for the host only to discard them.
ALLFOLD_BOTH void name_call([[maybe_unused]] const char* name) {
#if !defined(__CUDA_ARCH__) && !defined(__HIP_DEVICE_COMPILE__)
    allfold_rocshmem_name_call(name);
#endif
}

inline const State& state() { return *allfold_rocshmem_state(); }
inline void* pointer(const void* at, int pe) { return allfold_rocshmem_pointer(at, pe); }
inline void call(const Operation& operation) { allfold_rocshmem_call(&operation); }
inline void enqueue(const Operation& operation, void* stream) { allfold_rocshmem_enqueue(&operation, stream); }

inline Operation access(Kind kind, const void* dest, const void* source, size_t bytes, int pe, void* signal = nullptr,
                        u64 operand = 0, int op = 0) {
    return {kind, pe, (void*)dest, source, bytes, operand, 0, signal, 0, u32(op), 0};
}

inline Operation on_team(Kind kind, rocshmem_team_t team, void* dest = nullptr, const void* source = nullptr, size_t bytes = 0,
                         int root = 0) {
    return {kind, root, dest, source, bytes, 0, 0, nullptr, u64(team), 0, 0};
}

inline Operation broadcast(rocshmem_team_t team, void* dest, const void* source, size_t count, size_t size, int root) {
    return {BROADCAST, root, dest, source, count * size, size, 0, nullptr, u64(team), 0, 0};
}

template <class T> Operation reduction(Kind kind, rocshmem_team_t team, T* dest, const T* source, size_t count, u32 op) {
    return {kind, 0, dest, source, count * sizeof(Stored<T>), 0, 0, nullptr, u64(team), op, TypeOf<T>::IS};
}

inline void put(void* dest, const void* source, size_t bytes, int pe) { call(access(PUT, dest, source, bytes, pe)); }
inline void get(void* dest, const void* source, size_t bytes, int pe) { call(access(GET, dest, source, bytes, pe)); }
inline void put_signal(void* dest, const void* source, size_t bytes, uint64_t* at, uint64_t value, int op, int pe) {
    call(access(PUT_SIGNAL, dest, source, bytes, pe, at, value, op));
}
// On the host these are as complete as the others.
template <class... Arguments> void put_nbi(Arguments... arguments) { put(arguments...); }
template <class... Arguments> void get_nbi(Arguments... arguments) { get(arguments...); }
template <class... Arguments> void put_signal_nbi(Arguments... arguments) { put_signal(arguments...); }

// A put or a get of one aligned word is never torn.
template <class T> T atomic(Kind kind, const T* at, T operand, T expected, int pe, bool fetches) {
    T old = 0;
    if (kind == LOAD) get(&old, at, sizeof(T), pe), __atomic_thread_fence(__ATOMIC_ACQUIRE);
    else if (kind == STORE) put((T*)at, &operand, sizeof(T), pe);
    else call({kind, pe, (T*)at, nullptr, sizeof(T), to_bits(operand), to_bits(expected), fetches ? &old : nullptr, 0, 0, 0});
    return old;
}

template <class T> T peek(const T* at) { return atomic<T>(LOAD, at, 0, 0, state().pe, true); }
inline uint64_t fetch_signal(const uint64_t* at) { return peek(at); }

// On the host a failure ends the process, so these two never report one.
template <class Ready> bool wait_for(Ready ready) {
    return allfold_rocshmem_wait([](void* it) -> bool { return (*(Ready*)it)(); }, &ready), true;
}
inline bool has_failed() { return allfold_rocshmem_progress_or_yield(), false; }

// Acquired by `peek`.
inline void fence() { allfold_rocshmem_fence(), __atomic_thread_fence(__ATOMIC_RELEASE); }
inline void quiet() { call(on_team(QUIET, nullptr)); }
inline void sync(rocshmem_team_t team) { call(on_team(SYNC, team)); }
inline void barrier(rocshmem_team_t team) { call(on_team(BARRIER, team)); }

// An active set has no sync area, so only the host can synchronise in it. The root's `dest` stays as it is.
inline void broadcast_in_set(void* dest, const void* source, size_t bytes, int root, int start, int stride, int size, long*) {
    const rocshmem_team_t set = allfold_team(1023 | u64(start) << 10 | u64(stride) << 28 | u64(size) << 46);
    const int from = Team(set, state()).pe(root);
    barrier(set);
    if (from != state().pe) get(dest, source, bytes, from);
    barrier(set);
}

}  // namespace rocshmem::detail::host
