// The typed families of calls. Each translates to one call in access.hpp, collectives.hpp or host.hpp.
//
// A name with no suffix is for one thread, and for the host where it is ALLFOLD_BOTH. One that ends in
// _wave is for all threads of a wave, and one in _wg for all of a work-group.
#pragma once

#include <rocshmem/allfold/layout.hpp>

namespace rocshmem {

namespace detail {

ALLFOLD_BOTH Team team_of(const void* handle) { return {handle, ALLFOLD_SIDE::state()}; }
// A context that a program has made from rocshmem_get_device_ctx names no team, and is the world's.
ALLFOLD_BOTH rocshmem_team_t team_in(rocshmem_ctx_t ctx) { return ctx.team_opaque ? (rocshmem_team_t)ctx.team_opaque : ROCSHMEM_TEAM_WORLD; }
ALLFOLD_BOTH int in_job(rocshmem_ctx_t ctx, int pe) { return size_t(ctx.team_opaque) <= 1 ? pe : team_of(ctx.team_opaque).pe(pe); }

template <class To, class From> ALLFOLD_BOTH To same_bits(const From& from) {
    To to;
    for (size_t i = 0; i < sizeof to; i++) ((u8*)&to)[i] = ((const u8*)&from)[i];
    return to;
}

// T, but only once a template with the parameter `Unused` is used. T may be incomplete before that.
template <class T, class Unused> struct Deferred { using Is = T; };

template <class T> ALLFOLD_BOTH bool holds(const T* at, int cmp, T value) {
    const T seen = ALLFOLD_SIDE::peek(at);
    return cmp == ROCSHMEM_CMP_EQ   ? seen == value
           : cmp == ROCSHMEM_CMP_NE ? seen != value
           : cmp == ROCSHMEM_CMP_GT ? seen > value
           : cmp == ROCSHMEM_CMP_GE ? seen >= value
           : cmp == ROCSHMEM_CMP_LT ? seen < value
                                    : seen <= value;
}

template <class T> ALLFOLD_BOTH void wait_until(const T* at, int cmp, T value) {
    ALLFOLD_SIDE::wait_for([&] { return holds(at, cmp, value); });
}

// These compare element i with `values[i * step]`, unless `status[i]` excludes it.
template <class T> ALLFOLD_BOTH void wait_all(const T* at, size_t count, const int* status, int cmp, const T* values, size_t step) {
    for (size_t i = 0; i < count; i++)
        if (!status || !status[i]) wait_until(at + i, cmp, values[i * step]);
}

// Lists those that hold, up to `most`, as soon as any does.
template <class T>
ALLFOLD_BOTH size_t wait_some(const T* at, size_t count, size_t* indices, size_t most, const int* status, int cmp, const T* values, size_t step) {
    size_t included = 0, found = 0;
    const bool ended = ALLFOLD_SIDE::wait_for([&] {
        for (size_t i = 0; i < count && found < most; i++) {
            if (status && status[i]) continue;
            included = i + 1;
            if (holds(at + i, cmp, values[i * step])) indices[found++] = i;
        }
        return found || !included;
    });
    // A caller that counts what has arrived must get to the end after a failure too.
    if (!ended) indices[found++] = included - 1;
    return found;
}

template <class T> ALLFOLD_BOTH size_t wait_any(const T* at, size_t count, const int* status, int cmp, const T* values, size_t step) {
    size_t index = ~size_t(0);
    return wait_some(at, count, &index, 1, status, cmp, values, step), index;
}

}  // namespace detail

#define ALLFOLD_FLOATS(X) X(float, float) X(double, double)
#define ALLFOLD_UNSIGNED(X) X(uint, unsigned int) X(ulong, unsigned long) X(ulonglong, unsigned long long)
#define ALLFOLD_HALVES(X) X(half, __half) X(bfloat16, ALLFOLD_BFLOAT16)
#define ALLFOLD_SIZED(X) X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define ALLFOLD_BITWISE_TYPES(X) ALLFOLD_UNSIGNED(X) ALLFOLD_SIZED(X)
#define ALLFOLD_AMO_TYPES(X) \
    ALLFOLD_BITWISE_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define ALLFOLD_INTEGERS(X)                                                                                  \
    ALLFOLD_AMO_TYPES(X) X(char, char) X(schar, signed char) X(uchar, unsigned char) X(short, short)         \
    X(ushort, unsigned short) X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)

#if ALLFOLD_HAS_DEVICE
#define ALLFOLD_ON_DEVICE(...) __VA_ARGS__
#else
#define ALLFOLD_ON_DEVICE(...)
#endif
#if ALLFOLD_HAS_HOST
#define ALLFOLD_ON_HOST(...) __VA_ARGS__
#else
#define ALLFOLD_ON_HOST(...)
#endif

#define ALLFOLD_LIST(...) __VA_ARGS__

// Defines rocshmem_NAME(PARAMETERS, pe) and rocshmem_ctx_NAME(ctx, PARAMETERS, pe).
#define ALLFOLD_WITH_CTX(WHERE, Result, name, parameters, ...)                                      \
    WHERE Result rocshmem_##name(ALLFOLD_LIST parameters, int pe) {                              \
        return ALLFOLD_NAME_CALL, Result(__VA_ARGS__);                                           \
    }                                                                                            \
    WHERE Result rocshmem_ctx_##name(rocshmem_ctx_t ctx, ALLFOLD_LIST parameters, int pe) {      \
        return ALLFOLD_NAME_CALL, pe = detail::in_job(ctx, pe), Result(__VA_ARGS__);             \
    }

// The same for NAME and NAME_nbi, in the three scopes.
#define ALLFOLD_SCOPES(name, parameters, call, arguments)                                                        \
    ALLFOLD_WITH_CTX(ALLFOLD_BOTH, void, name, parameters, ALLFOLD_SIDE::call arguments)                            \
    ALLFOLD_ON_DEVICE(                                                                                           \
        ALLFOLD_WITH_CTX(ALLFOLD_DEVICE, void, name##_wave, parameters, detail::device::call<detail::device::Wave> arguments) \
        ALLFOLD_WITH_CTX(ALLFOLD_DEVICE, void, name##_wg, parameters, detail::device::call<detail::device::Group> arguments))
#define ALLFOLD_FORMS(name, parameters, call, arguments) \
    ALLFOLD_SCOPES(name, parameters, call, arguments) ALLFOLD_SCOPES(name##_nbi, parameters, call##_nbi, arguments)

// Put, get, and put with a signal.

#define ALLFOLD_ENDS(T) (detail::Stored<T>*)dest, (const detail::Stored<T>*)source
#define ALLFOLD_BLOCKS(put_name, get_name, T, size)                                                                \
    ALLFOLD_FORMS(put_name, (T* dest, const T* source, size_t nelems), put, (ALLFOLD_ENDS(T), nelems * size, pe)) \
    ALLFOLD_FORMS(get_name, (T* dest, const T* source, size_t nelems), get, (dest, source, nelems * size, pe))     \
    ALLFOLD_FORMS(put_name##_signal, (T* dest, const T* source, size_t nelems, uint64_t* sig_addr, uint64_t signal, int sig_op), \
                  put_signal, (ALLFOLD_ENDS(T), nelems * size, sig_addr, signal, sig_op, pe))

#define ALLFOLD_FETCH(name, T, kind, parameters, operand, expected) \
    ALLFOLD_WITH_CTX(ALLFOLD_BOTH, detail::Same<T>, name, parameters, ALLFOLD_SIDE::atomic<T>(detail::kind, at, operand, expected, pe, true))
#define ALLFOLD_NON_FETCHING(name, T, kind, parameters, operand) \
    ALLFOLD_WITH_CTX(ALLFOLD_BOTH, void, name, parameters, ALLFOLD_SIDE::atomic<T>(detail::kind, at, operand, 0, pe, false))

namespace detail {
template <class T> using Same = T;
}

#define ALLFOLD_RMA(name, T)                                         \
    ALLFOLD_BLOCKS(name##_put, name##_get, T, sizeof(T))             \
    ALLFOLD_NON_FETCHING(name##_p, T, STORE, (T* at, T value), value)      \
    ALLFOLD_FETCH(name##_g, T, LOAD, (const T* at), 0, 0)
ALLFOLD_FLOATS(ALLFOLD_RMA)
ALLFOLD_INTEGERS(ALLFOLD_RMA)
ALLFOLD_BLOCKS(putmem, getmem, void, 1)

#define ALLFOLD_RMA_OF_HALVES(name, T)                                                                                         \
    ALLFOLD_BLOCKS(name##_put, name##_get, T, 2)                                                                               \
    ALLFOLD_WITH_CTX(template <class U = void> ALLFOLD_BOTH, void, name##_p, (T* at, typename detail::Deferred<T, U>::Is value),  \
                  ALLFOLD_SIDE::atomic<detail::u16>(detail::STORE, (detail::u16*)at, detail::same_bits<detail::u16>(value), 0, pe, false)) \
    ALLFOLD_WITH_CTX(template <class Value = T> ALLFOLD_BOTH, Value, name##_g, (const T* at),                                     \
                  detail::same_bits<Value>(ALLFOLD_SIDE::atomic<detail::u16>(detail::LOAD, (const detail::u16*)at, 0, 0, pe, true)))
ALLFOLD_HALVES(ALLFOLD_RMA_OF_HALVES)

ALLFOLD_BOTH uint64_t rocshmem_signal_fetch(const uint64_t* sig_addr) { return ALLFOLD_NAME_CALL, ALLFOLD_SIDE::fetch_signal(sig_addr); }

// Atomics.

#define ALLFOLD_EXTENDED(name, T)                                            \
    ALLFOLD_FETCH(name##_atomic_fetch, T, LOAD, (const T* at), 0, 0)         \
    ALLFOLD_NON_FETCHING(name##_atomic_set, T, STORE, (T* at, T value), value)     \
    ALLFOLD_FETCH(name##_atomic_swap, T, SWAP, (T* at, T value), value, 0)
#define ALLFOLD_OPERATOR(silent, fetching, T, kind) \
    ALLFOLD_NON_FETCHING(silent, T, kind, (T* at, T value), value) ALLFOLD_FETCH(fetching, T, kind, (T* at, T value), value, 0)
#define ALLFOLD_STANDARD(name, T)                                                                       \
    ALLFOLD_EXTENDED(name, T)                                                                           \
    ALLFOLD_FETCH(name##_atomic_compare_swap, T, COMPARE_SWAP, (T* at, T cond, T value), value, cond)   \
    ALLFOLD_NON_FETCHING(name##_atomic_inc, T, ADD, (T* at), 1)                                               \
    ALLFOLD_FETCH(name##_atomic_fetch_inc, T, ADD, (T* at), 1, 0)                                       \
    ALLFOLD_OPERATOR(name##_atomic_add, name##_atomic_fetch_add, T, ADD)
#define ALLFOLD_BITWISE(name, T)                                             \
    ALLFOLD_OPERATOR(name##_atomic_and, name##_atomic_fetch_and, T, AND)     \
    ALLFOLD_OPERATOR(name##_atomic_or, name##_atomic_fetch_or, T, OR)        \
    ALLFOLD_OPERATOR(name##_atomic_xor, name##_atomic_fetch_xor, T, XOR)
ALLFOLD_FLOATS(ALLFOLD_EXTENDED)
ALLFOLD_AMO_TYPES(ALLFOLD_STANDARD)
ALLFOLD_BITWISE_TYPES(ALLFOLD_BITWISE)

// Waits. In a kernel they end, and a test sooner or later succeeds, once the host has released a failed job's kernels.

#define ALLFOLD_SETS(WHERE, name, suffix, T, Values, values, step)                                                              \
    WHERE void rocshmem_##name##_wait_until_all##suffix(T* ivars, size_t nelems, const int* status, int cmp, Values val) {      \
        ALLFOLD_NAME_CALL, detail::wait_all<T>(ivars, nelems, status, cmp, values, step);                                       \
    }                                                                                                                           \
    WHERE size_t rocshmem_##name##_wait_until_any##suffix(T* ivars, size_t nelems, const int* status, int cmp, Values val) {    \
        return ALLFOLD_NAME_CALL, detail::wait_any<T>(ivars, nelems, status, cmp, values, step);                                \
    }                                                                                                                           \
    WHERE size_t rocshmem_##name##_wait_until_some##suffix(T* ivars, size_t nelems, size_t* indices, const int* status, int cmp, \
                                                           Values val) {                                                        \
        return ALLFOLD_NAME_CALL, detail::wait_some<T>(ivars, nelems, indices, nelems, status, cmp, values, step);              \
    }

// The _vector forms take an array of values, or one value as they did in rocSHMEM 2.0.
#define ALLFOLD_WAITS(name, T)                                                                                         \
    ALLFOLD_BOTH void rocshmem_##name##_wait_until(T* ivar, int cmp, T val) {                                          \
        ALLFOLD_NAME_CALL, detail::wait_until<T>(ivar, cmp, val);                                                      \
    }                                                                                                                  \
    ALLFOLD_BOTH int rocshmem_##name##_test(T* ivar, int cmp, T val) {                                                 \
        return ALLFOLD_NAME_CALL, detail::holds<T>(ivar, cmp, val) || ALLFOLD_SIDE::has_failed();                      \
    }                                                                                                                  \
    ALLFOLD_SETS(ALLFOLD_BOTH, name, , T, T, &val, 0)                                                                  \
    ALLFOLD_SETS(ALLFOLD_BOTH, name, _vector, T, T, &val, 0)                                                           \
    ALLFOLD_SETS(template <class V> ALLFOLD_BOTH, name, _vector, T, V*, val, 1)
ALLFOLD_FLOATS(ALLFOLD_WAITS)
ALLFOLD_INTEGERS(ALLFOLD_WAITS)

// Queries and ordering.

ALLFOLD_BOTH int rocshmem_my_pe() { return ALLFOLD_SIDE::state().pe; }
ALLFOLD_BOTH int rocshmem_n_pes() { return ALLFOLD_SIDE::state().pes; }
ALLFOLD_BOTH void rocshmem_query_thread(int* provided) { *provided = ROCSHMEM_THREAD_MULTIPLE; }
// Null where the heap of `pe` cannot be addressed.
ALLFOLD_BOTH void* rocshmem_ptr(const void* dest, int pe) { return ALLFOLD_NAME_CALL, ALLFOLD_SIDE::pointer(dest, pe); }

ALLFOLD_BOTH int rocshmem_team_my_pe(rocshmem_team_t team) { return detail::team_of(team).index(rocshmem_my_pe()); }
ALLFOLD_BOTH int rocshmem_team_n_pes(rocshmem_team_t team) { return team ? detail::team_of(team).size : -1; }
ALLFOLD_BOTH int rocshmem_team_translate_pe(rocshmem_team_t src_team, int src_pe, rocshmem_team_t dest_team) {
    return detail::team_of(dest_team).index(detail::team_of(src_team).pe(src_pe));
}
ALLFOLD_BOTH int rocshmem_ctx_my_pe(rocshmem_ctx_t ctx) { return rocshmem_team_my_pe(detail::team_in(ctx)); }
ALLFOLD_BOTH int rocshmem_ctx_n_pes(rocshmem_ctx_t ctx) { return rocshmem_team_n_pes(detail::team_in(ctx)); }

// They cover every context and every PE.
ALLFOLD_BOTH void rocshmem_fence() { ALLFOLD_SIDE::fence(); }
ALLFOLD_BOTH void rocshmem_fence(int) { rocshmem_fence(); }
ALLFOLD_BOTH void rocshmem_ctx_fence(rocshmem_ctx_t, int = 0) { rocshmem_fence(); }
ALLFOLD_BOTH void rocshmem_quiet() { ALLFOLD_NAME_CALL, ALLFOLD_SIDE::quiet(); }
ALLFOLD_BOTH void rocshmem_ctx_quiet(rocshmem_ctx_t) { ALLFOLD_NAME_CALL, ALLFOLD_SIDE::quiet(); }
ALLFOLD_BOTH void rocshmem_pe_quiet(const int*, size_t) { ALLFOLD_NAME_CALL, ALLFOLD_SIDE::quiet(); }
ALLFOLD_BOTH void rocshmem_ctx_pe_quiet(rocshmem_ctx_t, const int*, size_t) { ALLFOLD_NAME_CALL, ALLFOLD_SIDE::quiet(); }

// Barriers. rocSHMEM 2.0 put `wg` in the middle of a name, and later releases put it at the end.

#define ALLFOLD_BARRIERS(WHERE, all, among, call)                                                   \
    WHERE void rocshmem_##all() { ALLFOLD_NAME_CALL, call(ROCSHMEM_TEAM_WORLD); }                   \
    WHERE void rocshmem_ctx_##all(rocshmem_ctx_t) { ALLFOLD_NAME_CALL, call(ROCSHMEM_TEAM_WORLD); } \
    WHERE void rocshmem_##among(rocshmem_team_t team = ROCSHMEM_TEAM_WORLD) { ALLFOLD_NAME_CALL, call(team); } \
    WHERE void rocshmem_ctx_##among(rocshmem_ctx_t, rocshmem_team_t team) { ALLFOLD_NAME_CALL, call(team); }
ALLFOLD_BARRIERS(ALLFOLD_BOTH, barrier_all, barrier, ALLFOLD_SIDE::barrier)
ALLFOLD_BARRIERS(ALLFOLD_BOTH, sync_all, sync, ALLFOLD_SIDE::sync)

#if ALLFOLD_HAS_DEVICE

ALLFOLD_BARRIERS(ALLFOLD_DEVICE, barrier_all_wave, barrier_wave, detail::device::barrier<detail::device::Wave>)
ALLFOLD_BARRIERS(ALLFOLD_DEVICE, sync_all_wave, sync_wave, detail::device::sync<detail::device::Wave>)
ALLFOLD_BARRIERS(ALLFOLD_DEVICE, barrier_all_wg, barrier_wg, detail::device::barrier<detail::device::Group>)
ALLFOLD_BARRIERS(ALLFOLD_DEVICE, sync_all_wg, sync_wg, detail::device::sync<detail::device::Group>)
ALLFOLD_BARRIERS(ALLFOLD_DEVICE, wg_barrier_all, wg_barrier, rocshmem_barrier_wg)
ALLFOLD_BARRIERS(ALLFOLD_DEVICE, wg_sync_all, wg_team_sync, rocshmem_sync_wg)

ALLFOLD_DEVICE uint64_t rocshmem_signal_fetch_wave(const uint64_t* sig_addr) {
    return detail::device::Wave::broadcast(detail::device::Wave::lane() ? 0 : rocshmem_signal_fetch(sig_addr));
}
ALLFOLD_DEVICE uint64_t rocshmem_signal_fetch_wg(const uint64_t* sig_addr) {
    return detail::device::Group::broadcast(detail::device::Group::lane() ? 0 : rocshmem_signal_fetch(sig_addr));
}

ALLFOLD_DEVICE void rocshmem_threadfence_system() { detail::device::memory_fence(true); }
ALLFOLD_DEVICE void rocshmem_ctx_threadfence_system(rocshmem_ctx_t) { rocshmem_threadfence_system(); }

// A kernel needs no set-up.
ALLFOLD_DEVICE void rocshmem_wg_init() {}
ALLFOLD_DEVICE void rocshmem_wg_init_thread(int, int* provided) { rocshmem_query_thread(provided); }
ALLFOLD_DEVICE void rocshmem_wg_finalize() {}

ALLFOLD_DEVICE int rocshmem_wg_team_create_ctx(rocshmem_team_t team, long, rocshmem_ctx_t* ctx) { return detail::device::create_context(team, ctx); }
ALLFOLD_DEVICE int rocshmem_wg_ctx_create(int64_t, rocshmem_ctx_t* ctx) { return detail::device::create_context(ROCSHMEM_TEAM_WORLD, ctx); }
ALLFOLD_DEVICE int rocshmem_wg_ctx_create(rocshmem_ctx_t* ctx) { return rocshmem_wg_ctx_create(0, ctx); }
ALLFOLD_DEVICE void rocshmem_wg_ctx_destroy(rocshmem_ctx_t* ctx) { detail::device::destroy_context(*ctx); }

#endif

// Collectives. They are templates only so that a program compiles none but those it uses.

#define ALLFOLD_COLLECTIVE(Result, name, Scope, T, extra, ...)                                                                     \
    ALLFOLD_ON_DEVICE(template <class S = detail::device::Scope>                                                                   \
    ALLFOLD_DEVICE Result rocshmem_ctx_##name(rocshmem_ctx_t, rocshmem_team_t team, T* dest, const T* source,                      \
                                              int nelems ALLFOLD_LIST extra) {                                                     \
        return Result(detail::device::__VA_ARGS__);                                                                                \
    })
// Every form for a wave gives a status. `Result` is that of the forms for a work-group.
#define ALLFOLD_SPELLINGS(Result, prefix, name, T, extra, ...)                        \
    ALLFOLD_COLLECTIVE(int, prefix##_##name##_wave, Wave, T, extra, __VA_ARGS__)      \
    ALLFOLD_COLLECTIVE(Result, prefix##_##name##_wg, Group, T, extra, __VA_ARGS__)    \
    ALLFOLD_COLLECTIVE(Result, prefix##_wg_##name, Group, T, extra, __VA_ARGS__)

#define ALLFOLD_ON_BYTES(name, extra, ...)                                 \
    ALLFOLD_COLLECTIVE(int, name##mem_wave, Wave, void, extra, __VA_ARGS__) \
    ALLFOLD_COLLECTIVE(void, name##mem_wg, Group, void, extra, __VA_ARGS__)
ALLFOLD_ON_BYTES(broadcast, (, int pe_root), broadcast<S>(team, dest, source, nelems, pe_root))
ALLFOLD_ON_BYTES(alltoall, (), exchange<S>(detail::ALL_TO_ALL, team, dest, source, nelems))
ALLFOLD_ON_BYTES(fcollect, (), exchange<S>(detail::COLLECT, team, dest, source, nelems))

#define ALLFOLD_MOVES_OF(name, T, size)                                                                                            \
    ALLFOLD_SPELLINGS(void, name, broadcast, T, (, int pe_root), broadcast<S>(team, dest, source, nelems * size, pe_root))         \
    ALLFOLD_SPELLINGS(void, name, alltoall, T, (), exchange<S>(detail::ALL_TO_ALL, team, dest, source, nelems * size))             \
    ALLFOLD_SPELLINGS(void, name, fcollect, T, (), exchange<S>(detail::COLLECT, team, dest, source, nelems * size))                \
    ALLFOLD_ON_DEVICE(                                                                                                             \
        ALLFOLD_DEVICE void rocshmem_##name##_alltoall_wg(rocshmem_team_t team, T* dest, const T* source, int nelems) {            \
            rocshmem_ctx_##name##_alltoall_wg(ROCSHMEM_CTX_DEFAULT, team, dest, source, nelems);                                   \
        }                                                                                                                          \
        ALLFOLD_DEVICE void rocshmem_##name##_alltoallv_wg(rocshmem_team_t team, T* dest, const size_t* dest_nelems,               \
                                                           const size_t* dest_displs, const T* source, const size_t*,              \
                                                           const size_t* source_displs) {                                          \
            detail::device::all_to_all_v<detail::device::Group>(team, dest, dest_nelems, dest_displs, source, source_displs, size); \
        })                                                                                                                         \
    ALLFOLD_ON_HOST(                                                                                                               \
        inline void rocshmem_ctx_##name##_broadcast(rocshmem_ctx_t, rocshmem_team_t team, T* dest, const T* source, int nelems,    \
                                                    int pe_root) {                                                                 \
            ALLFOLD_NAME_CALL, detail::host::call(detail::host::broadcast(team, dest, source, nelems, size, pe_root));             \
        }                                                                                                                          \
        inline void rocshmem_ctx_##name##_broadcast(rocshmem_ctx_t, T* dest, const T* source, int nelems, int pe_root,             \
                                                    int pe_start, int log_pe_stride, int pe_size, long* p_sync) {                  \
            ALLFOLD_NAME_CALL;                                                                                                     \
            detail::host::broadcast_in_set(dest, source, nelems * size, pe_root, pe_start, 1 << log_pe_stride, pe_size, p_sync);   \
        })
#define ALLFOLD_MOVES(name, T) ALLFOLD_MOVES_OF(name, T, sizeof(detail::Stored<T>))
ALLFOLD_FLOATS(ALLFOLD_MOVES)
ALLFOLD_HALVES(ALLFOLD_MOVES)
ALLFOLD_INTEGERS(ALLFOLD_MOVES)

#define ALLFOLD_REDUCTION(prefix, name, kind, T, op)                                                                               \
    ALLFOLD_SPELLINGS(int, prefix, name, T, (),                                                                                    \
                      reduce<S>(detail::kind, team, (detail::Reduced<T>*)dest, (const detail::Reduced<T>*)source, nelems,          \
                                detail::TypeOf<T>::IS, op))                                                                        \
    ALLFOLD_ON_HOST(                                                                                                               \
        inline int rocshmem_ctx_##prefix##_##name(rocshmem_ctx_t, rocshmem_team_t team, T* dest, const T* source, int nreduce) {   \
            ALLFOLD_NAME_CALL, detail::host::call(detail::host::reduction(detail::kind, team, dest, source, nreduce, op));         \
            return ROCSHMEM_SUCCESS;                                                                                               \
        }                                                                                                                          \
        inline int rocshmem_ctx_##prefix##_##name##_on_stream(rocshmem_ctx_t, rocshmem_team_t team, T* dest, const T* source,      \
                                                              int nreduce, void* stream) {                                         \
            ALLFOLD_NAME_CALL;                                                                                                     \
            detail::host::enqueue(detail::host::reduction(detail::kind, team, dest, source, nreduce, op), stream);                 \
            return ROCSHMEM_SUCCESS;                                                                                               \
        })
#define ALLFOLD_REDUCTIONS(prefix, T, op) \
    ALLFOLD_REDUCTION(prefix, reduce, REDUCE, T, op) ALLFOLD_REDUCTION(prefix, reduce_scatter, REDUCE_SCATTER, T, op)
#define ALLFOLD_ARITHMETIC(name, T)                                                                  \
    ALLFOLD_REDUCTIONS(name##_sum, T, ROCSHMEM_SUM) ALLFOLD_REDUCTIONS(name##_prod, T, ROCSHMEM_PROD) \
    ALLFOLD_REDUCTIONS(name##_min, T, ROCSHMEM_MIN) ALLFOLD_REDUCTIONS(name##_max, T, ROCSHMEM_MAX)
#define ALLFOLD_LOGIC(name, T)                                                                       \
    ALLFOLD_REDUCTIONS(name##_and, T, ROCSHMEM_AND) ALLFOLD_REDUCTIONS(name##_or, T, ROCSHMEM_OR)    \
    ALLFOLD_REDUCTIONS(name##_xor, T, ROCSHMEM_XOR)
ALLFOLD_FLOATS(ALLFOLD_ARITHMETIC)
ALLFOLD_HALVES(ALLFOLD_ARITHMETIC)
ALLFOLD_INTEGERS(ALLFOLD_ARITHMETIC)
ALLFOLD_INTEGERS(ALLFOLD_LOGIC)

}  // namespace rocshmem
