/* OpenSHMEM's names without a type: overloads in C++, and macros from C11 on. Include shmem.h, not this. */
#pragma GCC system_header

#if defined(__cplusplus)

/* An overload is the typed function under another name. */
#define ALLFOLD_OVERLOAD(R, N, OP, ...) R shmem##OP(__VA_ARGS__) __asm__("shmem" #N #OP);
#define ALLFOLD_OVERLOAD_CTX(R, N, OP, ...) \
    ALLFOLD_OVERLOAD(R, N, OP, __VA_ARGS__) \
    R shmem##OP(shmem_ctx_t ctx, __VA_ARGS__) __asm__("shmem_ctx" #N #OP);

extern "C++" {
ALLFOLD_SHMEM_GENERIC_FUNCTIONS(ALLFOLD_OVERLOAD)
int shmem_sync(shmem_team_t team) __asm__("shmem_team_sync");
void shmem_signal_add(shmem_ctx_t ctx, ALLFOLD_SIGNAL, int pe) __asm__("shmem_ctx_signal_add");
void shmem_signal_set(shmem_ctx_t ctx, ALLFOLD_SIGNAL, int pe) __asm__("shmem_ctx_signal_set");
}

#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L

/* Chosen for a type that has no function, so that the call does not compile. */
void allfold_shmem_has_no_such_type(void);

#define ALLFOLD_FIRST(first, ...) first
#define ALLFOLD_SECOND(first, ...) ALLFOLD_FIRST(__VA_ARGS__, 0)
#define ALLFOLD_CASES(T, function) T * : function, const T * : function, volatile T * : function,
#define ALLFOLD_CASE(OP, T, N) ALLFOLD_CASES(T, shmem##N##OP)
#define ALLFOLD_CASE_CTX(OP, T, N) ALLFOLD_CASES(T, shmem_ctx##N##OP)
#define ALLFOLD_CHOOSE(pointer, ...) _Generic((pointer), __VA_ARGS__ default : allfold_shmem_has_no_such_type)

#define ALLFOLD_GENERIC(TYPES, OP, ...) \
    ALLFOLD_CHOOSE(ALLFOLD_FIRST(__VA_ARGS__), TYPES(ALLFOLD_CASE, OP))(__VA_ARGS__)
#define ALLFOLD_GENERIC_TEAM(TYPES, OP, ...) \
    ALLFOLD_CHOOSE(ALLFOLD_SECOND(__VA_ARGS__), TYPES(ALLFOLD_CASE, OP))(__VA_ARGS__)
#define ALLFOLD_GENERIC_CTX(TYPES, OP, ...)                                                     \
    ALLFOLD_CHOOSE(ALLFOLD_FIRST(__VA_ARGS__),                                                  \
                   shmem_ctx_t : ALLFOLD_CHOOSE(ALLFOLD_SECOND(__VA_ARGS__), TYPES(ALLFOLD_CASE_CTX, OP)), \
                   TYPES(ALLFOLD_CASE, OP))(__VA_ARGS__)
#define ALLFOLD_BY_HANDLE(HANDLE, with, without, ...) \
    _Generic((ALLFOLD_FIRST(__VA_ARGS__, 0)), HANDLE : with, default : without)(__VA_ARGS__)

#define shmem_sync(...) ALLFOLD_BY_HANDLE(shmem_team_t, shmem_team_sync, shmem_sync, __VA_ARGS__)
#define shmem_signal_add(...) ALLFOLD_BY_HANDLE(shmem_ctx_t, shmem_ctx_signal_add, shmem_signal_add, __VA_ARGS__)
#define shmem_signal_set(...) ALLFOLD_BY_HANDLE(shmem_ctx_t, shmem_ctx_signal_set, shmem_signal_set, __VA_ARGS__)

#define shmem_put(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _put, __VA_ARGS__)
#define shmem_get(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _get, __VA_ARGS__)
#define shmem_p(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _p, __VA_ARGS__)
#define shmem_g(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _g, __VA_ARGS__)
#define shmem_put_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _put_nbi, __VA_ARGS__)
#define shmem_get_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _get_nbi, __VA_ARGS__)
#define shmem_iput(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _iput, __VA_ARGS__)
#define shmem_iget(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _iget, __VA_ARGS__)
#define shmem_ibput(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _ibput, __VA_ARGS__)
#define shmem_ibget(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _ibget, __VA_ARGS__)
#define shmem_put_signal(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_STANDARD, _put_signal_nbi, __VA_ARGS__)

#define shmem_atomic_fetch(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_EXTENDED, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_EXTENDED, _atomic_fetch_nbi, __VA_ARGS__)
#define shmem_atomic_set(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_EXTENDED, _atomic_set, __VA_ARGS__)
#define shmem_atomic_swap(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_EXTENDED, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_EXTENDED, _atomic_swap_nbi, __VA_ARGS__)

#define shmem_atomic_compare_swap(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_compare_swap_nbi, __VA_ARGS__)
#define shmem_atomic_inc(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_add(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_add, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_ATOMIC, _atomic_fetch_add_nbi, __VA_ARGS__)

#define shmem_atomic_and(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_and, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_or(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_or, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_xor(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) ALLFOLD_GENERIC_CTX(ALLFOLD_DISTINCT_BITWISE, _atomic_fetch_xor_nbi, __VA_ARGS__)

#define shmem_wait_until(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_any(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_some(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test, __VA_ARGS__)
#define shmem_test_all(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test_all, __VA_ARGS__)
#define shmem_test_any(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test_any, __VA_ARGS__)
#define shmem_test_some(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test_some, __VA_ARGS__)
#define shmem_test_all_vector(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test_all_vector, __VA_ARGS__)
#define shmem_test_any_vector(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test_any_vector, __VA_ARGS__)
#define shmem_test_some_vector(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_AWAITED, _test_some_vector, __VA_ARGS__)

#define shmem_broadcast(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _broadcast, __VA_ARGS__)
#define shmem_collect(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _collect, __VA_ARGS__)
#define shmem_fcollect(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _alltoalls, __VA_ARGS__)
#define shmem_min_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _min_reduce, __VA_ARGS__)
#define shmem_max_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_STANDARD, _max_reduce, __VA_ARGS__)

#define shmem_sum_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_SUMMED, _sum_reduce, __VA_ARGS__)
#define shmem_prod_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_SUMMED, _prod_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_SUMMED, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_SUMMED, _sum_exscan, __VA_ARGS__)

#define shmem_and_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_MASKED, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_MASKED, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) ALLFOLD_GENERIC_TEAM(ALLFOLD_DISTINCT_MASKED, _xor_reduce, __VA_ARGS__)

#define shmem_fetch(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_EXTENDED, _fetch, __VA_ARGS__)
#define shmem_set(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_EXTENDED, _set, __VA_ARGS__)
#define shmem_swap(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_EXTENDED, _swap, __VA_ARGS__)

#define shmem_cswap(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_ATOMIC, _cswap, __VA_ARGS__)
#define shmem_fadd(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_ATOMIC, _fadd, __VA_ARGS__)
#define shmem_add(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_ATOMIC, _add, __VA_ARGS__)
#define shmem_finc(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_ATOMIC, _finc, __VA_ARGS__)
#define shmem_inc(...) ALLFOLD_GENERIC(ALLFOLD_DISTINCT_ATOMIC, _inc, __VA_ARGS__)

#define shmem_wait(...) ALLFOLD_GENERIC(ALLFOLD_OLD_INTEGER_TYPES, _wait, __VA_ARGS__)

#endif
