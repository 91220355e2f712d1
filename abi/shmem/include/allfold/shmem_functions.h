/* Every function of OpenSHMEM, as tables. Include shmem.h, not this.
 *
 * D(result, type's name, operation, parameters...) declares one function, and D##_CTX that and its
 * twin with a context. `echo '#include <shmem.h>' | oshcc -E -` prints them all. */
#pragma GCC system_header

/* ---- Types, as X(A, type, name). Those of a DISTINCT list can be told apart by a generic. ---- */

#define ALLFOLD_SIGNED_TYPES(X, A) X(A, int, _int) X(A, long, _long) X(A, long long, _longlong)
#define ALLFOLD_UNSIGNED_TYPES(X, A) \
    X(A, unsigned int, _uint) X(A, unsigned long, _ulong) X(A, unsigned long long, _ulonglong)
#define ALLFOLD_FLOAT_TYPES(X, A) X(A, float, _float) X(A, double, _double)
#define ALLFOLD_REAL_TYPES(X, A) ALLFOLD_FLOAT_TYPES(X, A) X(A, long double, _longdouble)
#define ALLFOLD_COMPLEX_TYPES(X, A) X(A, float _Complex, _complexf) X(A, double _Complex, _complexd)
#define ALLFOLD_SHORT_TYPES(X, A) X(A, short, _short) X(A, unsigned short, _ushort)
#define ALLFOLD_SIGNED_WORDS(X, A) X(A, int32_t, _int32) X(A, int64_t, _int64)
#define ALLFOLD_UNSIGNED_WORDS(X, A) X(A, uint32_t, _uint32) X(A, uint64_t, _uint64)
#define ALLFOLD_SIGNED_PARTS(X, A) X(A, int8_t, _int8) X(A, int16_t, _int16)
#define ALLFOLD_UNSIGNED_PARTS(X, A) X(A, uint8_t, _uint8) X(A, uint16_t, _uint16)
#define ALLFOLD_OLD_INTEGER_TYPES(X, A) X(A, short, _short) ALLFOLD_SIGNED_TYPES(X, A)

#define ALLFOLD_DISTINCT_ATOMIC(X, A) ALLFOLD_SIGNED_TYPES(X, A) ALLFOLD_UNSIGNED_TYPES(X, A)
#define ALLFOLD_DISTINCT_EXTENDED(X, A) ALLFOLD_DISTINCT_ATOMIC(X, A) ALLFOLD_FLOAT_TYPES(X, A)
#define ALLFOLD_DISTINCT_BITWISE(X, A) ALLFOLD_UNSIGNED_TYPES(X, A) ALLFOLD_SIGNED_WORDS(X, A)
#define ALLFOLD_DISTINCT_AWAITED(X, A) ALLFOLD_DISTINCT_ATOMIC(X, A) ALLFOLD_SHORT_TYPES(X, A)
#define ALLFOLD_DISTINCT_STANDARD(X, A)                                   \
    ALLFOLD_DISTINCT_AWAITED(X, A) ALLFOLD_REAL_TYPES(X, A) X(A, char, _char) \
    X(A, signed char, _schar) X(A, unsigned char, _uchar)
#define ALLFOLD_DISTINCT_SUMMED(X, A) ALLFOLD_DISTINCT_STANDARD(X, A) ALLFOLD_COMPLEX_TYPES(X, A)
#define ALLFOLD_DISTINCT_MASKED(X, A)                                              \
    ALLFOLD_DISTINCT_BITWISE(X, A) ALLFOLD_SIGNED_PARTS(X, A) X(A, unsigned char, _uchar) \
    X(A, unsigned short, _ushort)

#define ALLFOLD_ATOMIC_ALIASES(X, A) \
    ALLFOLD_SIGNED_WORDS(X, A) ALLFOLD_UNSIGNED_WORDS(X, A) X(A, size_t, _size) X(A, ptrdiff_t, _ptrdiff)
#define ALLFOLD_STANDARD_ALIASES(X, A) \
    ALLFOLD_ATOMIC_ALIASES(X, A) ALLFOLD_SIGNED_PARTS(X, A) ALLFOLD_UNSIGNED_PARTS(X, A)
#define ALLFOLD_MASKED_ALIASES(X, A) \
    ALLFOLD_UNSIGNED_WORDS(X, A) ALLFOLD_UNSIGNED_PARTS(X, A) X(A, size_t, _size)

/* ---- Families ---- */

#define ALLFOLD_COPY(T) T *dest, const T *source, size_t nelems
#define ALLFOLD_STRIDED(T) T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst
#define ALLFOLD_SIGNAL uint64_t *sig_addr, uint64_t signal
#define ALLFOLD_ACTIVE_SET int PE_start, int logPE_stride, int PE_size

/* S is empty for a type, and otherwise a size in bits or "mem". */
#define ALLFOLD_CONTIGUOUS(D, T, N, S)                                             \
    D##_CTX(void, N, _put##S, ALLFOLD_COPY(T), int pe)                             \
    D##_CTX(void, N, _get##S, ALLFOLD_COPY(T), int pe)                             \
    D##_CTX(void, N, _put##S##_nbi, ALLFOLD_COPY(T), int pe)                       \
    D##_CTX(void, N, _get##S##_nbi, ALLFOLD_COPY(T), int pe)                       \
    D##_CTX(void, N, _put##S##_signal, ALLFOLD_COPY(T), ALLFOLD_SIGNAL, int sig_op, int pe) \
    D##_CTX(void, N, _put##S##_signal_nbi, ALLFOLD_COPY(T), ALLFOLD_SIGNAL, int sig_op, int pe)
#define ALLFOLD_TRANSFERS(D, T, N, S)                                              \
    ALLFOLD_CONTIGUOUS(D, T, N, S)                                                 \
    D##_CTX(void, N, _iput##S, ALLFOLD_STRIDED(T), size_t nelems, int pe)          \
    D##_CTX(void, N, _iget##S, ALLFOLD_STRIDED(T), size_t nelems, int pe)          \
    D##_CTX(void, N, _ibput##S, ALLFOLD_STRIDED(T), size_t bsize, size_t nblocks, int pe) \
    D##_CTX(void, N, _ibget##S, ALLFOLD_STRIDED(T), size_t bsize, size_t nblocks, int pe)
#define ALLFOLD_EXCHANGES(D, T, N, S)                                              \
    D(int, N, _broadcast##S, shmem_team_t team, ALLFOLD_COPY(T), int PE_root)      \
    D(int, N, _collect##S, shmem_team_t team, ALLFOLD_COPY(T))                     \
    D(int, N, _fcollect##S, shmem_team_t team, ALLFOLD_COPY(T))                    \
    D(int, N, _alltoall##S, shmem_team_t team, ALLFOLD_COPY(T))                    \
    D(int, N, _alltoalls##S, shmem_team_t team, ALLFOLD_STRIDED(T), size_t nelems)
#define ALLFOLD_REDUCTION(D, T, N, OP) D(int, N, OP, shmem_team_t team, T *dest, const T *source, size_t nreduce)
#define ALLFOLD_SUMS(D, T, N)                                                      \
    ALLFOLD_REDUCTION(D, T, N, _sum_reduce) ALLFOLD_REDUCTION(D, T, N, _prod_reduce) \
    ALLFOLD_REDUCTION(D, T, N, _sum_inscan) ALLFOLD_REDUCTION(D, T, N, _sum_exscan)
#define ALLFOLD_MASKS(D, T, N)                                                     \
    ALLFOLD_REDUCTION(D, T, N, _and_reduce) ALLFOLD_REDUCTION(D, T, N, _or_reduce) \
    ALLFOLD_REDUCTION(D, T, N, _xor_reduce)
#define ALLFOLD_STANDARD(D, T, N)                                                  \
    ALLFOLD_TRANSFERS(D, T, N, ) ALLFOLD_EXCHANGES(D, T, N, ) ALLFOLD_SUMS(D, T, N) \
    ALLFOLD_REDUCTION(D, T, N, _min_reduce) ALLFOLD_REDUCTION(D, T, N, _max_reduce) \
    D##_CTX(void, N, _p, T *dest, T value, int pe)                                 \
    D##_CTX(T, N, _g, const T *source, int pe)

#define ALLFOLD_FETCHING(D, T, N, OP, ...)  \
    D##_CTX(T, N, OP, __VA_ARGS__, int pe)  \
    D##_CTX(void, N, OP##_nbi, T *fetch, __VA_ARGS__, int pe)
#define ALLFOLD_UPDATE(D, T, N, OP)                               \
    ALLFOLD_FETCHING(D, T, N, _atomic_fetch##OP, T *dest, T value) \
    D##_CTX(void, N, _atomic##OP, T *dest, T value, int pe)
#define ALLFOLD_EXTENDED(D, T, N)                                 \
    ALLFOLD_OLD_EXTENDED(D, T, N)                                 \
    ALLFOLD_FETCHING(D, T, N, _atomic_fetch, const T *source)     \
    ALLFOLD_FETCHING(D, T, N, _atomic_swap, T *dest, T value)     \
    D##_CTX(void, N, _atomic_set, T *dest, T value, int pe)
#define ALLFOLD_ATOMIC(D, T, N)                                                 \
    ALLFOLD_EXTENDED(D, T, N) ALLFOLD_UPDATE(D, T, N, _add) ALLFOLD_OLD_ATOMIC(D, T, N) \
    ALLFOLD_FETCHING(D, T, N, _atomic_compare_swap, T *dest, T cond, T value)   \
    ALLFOLD_FETCHING(D, T, N, _atomic_fetch_inc, T *dest)                       \
    D##_CTX(void, N, _atomic_inc, T *dest, int pe)
#define ALLFOLD_BITWISE(D, T, N) \
    ALLFOLD_UPDATE(D, T, N, _and) ALLFOLD_UPDATE(D, T, N, _or) ALLFOLD_UPDATE(D, T, N, _xor)

/* V is empty with one value, and _vector with one for each word. */
#define ALLFOLD_SETS(D, T, N, ALL, VERB, V, VALUE)                                           \
    D(ALL, N, VERB##_all##V, T *ivars, size_t nelems, const int *status, int cmp, VALUE)     \
    D(size_t, N, VERB##_any##V, T *ivars, size_t nelems, const int *status, int cmp, VALUE)  \
    D(size_t, N, VERB##_some##V, T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, VALUE)
#define ALLFOLD_LOOKS(D, T, N, RESULT, VERB)              \
    D(RESULT, N, VERB, T *ivar, int cmp, T cmp_value)     \
    ALLFOLD_SETS(D, T, N, RESULT, VERB, , T cmp_value)    \
    ALLFOLD_SETS(D, T, N, RESULT, VERB, _vector, const T *cmp_values)
#define ALLFOLD_WAITS(D, T, N) ALLFOLD_LOOKS(D, T, N, void, _wait_until) ALLFOLD_LOOKS(D, T, N, int, _test)

/* ---- Deprecated families ---- */

#define ALLFOLD_OLD_EXTENDED(D, T, N)                                                 \
    D(T, N, _fetch, const T *source, int pe) D(T, N, _swap, T *dest, T value, int pe) \
    D(void, N, _set, T *dest, T value, int pe)
#define ALLFOLD_OLD_ATOMIC(D, T, N)                                                   \
    D(T, N, _cswap, T *dest, T cond, T value, int pe)                                 \
    D(T, N, _fadd, T *dest, T value, int pe) D(void, N, _add, T *dest, T value, int pe) \
    D(T, N, _finc, T *dest, int pe) D(void, N, _inc, T *dest, int pe)
#define ALLFOLD_OLD_WAIT(D, T, N) D(void, N, _wait, T *ivar, T cmp_value)
#define ALLFOLD_TO_ALL(D, T, N, OP) \
    D(void, N, OP##_to_all, T *dest, const T *source, int nreduce, ALLFOLD_ACTIVE_SET, T *pWrk, long *pSync)
#define ALLFOLD_OLD_SUMS(D, T, N) ALLFOLD_TO_ALL(D, T, N, _sum) ALLFOLD_TO_ALL(D, T, N, _prod)
#define ALLFOLD_OLD_REALS(D, T, N) \
    ALLFOLD_OLD_SUMS(D, T, N) ALLFOLD_TO_ALL(D, T, N, _min) ALLFOLD_TO_ALL(D, T, N, _max)
#define ALLFOLD_OLD_INTEGERS(D, T, N)                                                    \
    ALLFOLD_OLD_REALS(D, T, N) ALLFOLD_TO_ALL(D, T, N, _and) ALLFOLD_TO_ALL(D, T, N, _or) \
    ALLFOLD_TO_ALL(D, T, N, _xor)
#define ALLFOLD_OLD_EXCHANGES(D, S)                                                              \
    D(void, , _broadcast##S, ALLFOLD_COPY(void), int PE_root, ALLFOLD_ACTIVE_SET, long *pSync)   \
    D(void, , _collect##S, ALLFOLD_COPY(void), ALLFOLD_ACTIVE_SET, long *pSync)                  \
    D(void, , _fcollect##S, ALLFOLD_COPY(void), ALLFOLD_ACTIVE_SET, long *pSync)                 \
    D(void, , _alltoall##S, ALLFOLD_COPY(void), ALLFOLD_ACTIVE_SET, long *pSync)                 \
    D(void, , _alltoalls##S, ALLFOLD_STRIDED(void), size_t nelems, ALLFOLD_ACTIVE_SET, long *pSync)

/* ---- Which family has which types ---- */

#ifdef __cplusplus
#define ALLFOLD_UNLESS_OVERLOADED(...)
#else
#define ALLFOLD_UNLESS_OVERLOADED(...) __VA_ARGS__
#endif

/* Those that also have a generic name. */
#define ALLFOLD_SHMEM_GENERIC_FUNCTIONS(D)                                                        \
    ALLFOLD_DISTINCT_STANDARD(ALLFOLD_STANDARD, D) ALLFOLD_COMPLEX_TYPES(ALLFOLD_SUMS, D)         \
    ALLFOLD_DISTINCT_MASKED(ALLFOLD_MASKS, D) ALLFOLD_DISTINCT_AWAITED(ALLFOLD_WAITS, D)          \
    ALLFOLD_DISTINCT_ATOMIC(ALLFOLD_ATOMIC, D) ALLFOLD_FLOAT_TYPES(ALLFOLD_EXTENDED, D)           \
    ALLFOLD_DISTINCT_BITWISE(ALLFOLD_BITWISE, D) ALLFOLD_OLD_INTEGER_TYPES(ALLFOLD_OLD_WAIT, D)

#define ALLFOLD_SHMEM_FUNCTIONS(D)                                                                \
    ALLFOLD_SHMEM_GENERIC_FUNCTIONS(D)                                                            \
    ALLFOLD_STANDARD_ALIASES(ALLFOLD_STANDARD, D) ALLFOLD_MASKED_ALIASES(ALLFOLD_MASKS, D)        \
    ALLFOLD_ATOMIC_ALIASES(ALLFOLD_ATOMIC, D) ALLFOLD_ATOMIC_ALIASES(ALLFOLD_WAITS, D)            \
    ALLFOLD_UNSIGNED_WORDS(ALLFOLD_BITWISE, D)                                                    \
    ALLFOLD_CONTIGUOUS(D, void, , mem) ALLFOLD_EXCHANGES(D, void, , mem)                          \
    ALLFOLD_TRANSFERS(D, void, , 8) ALLFOLD_TRANSFERS(D, void, , 16) ALLFOLD_TRANSFERS(D, void, , 32) \
    ALLFOLD_TRANSFERS(D, void, , 64) ALLFOLD_TRANSFERS(D, void, , 128)                            \
    ALLFOLD_OLD_INTEGER_TYPES(ALLFOLD_OLD_INTEGERS, D) ALLFOLD_REAL_TYPES(ALLFOLD_OLD_REALS, D)   \
    ALLFOLD_COMPLEX_TYPES(ALLFOLD_OLD_SUMS, D) ALLFOLD_OLD_EXCHANGES(D, 32) ALLFOLD_OLD_EXCHANGES(D, 64) \
    /* Start and end */                                                                           \
    D(void, , _init, void)                                                                        \
    D(int, , _init_thread, int requested, int *provided)                                          \
    D(void, , _query_thread, int *provided)                                                       \
    D(void, , _query_initialized, int *initialized)                                               \
    D(void, , _finalize, void)                                                                    \
    D(__attribute__((__noreturn__)) void, , _global_exit, int status)                             \
    D(int, , _my_pe, void)                                                                        \
    D(int, , _n_pes, void)                                                                        \
    D(int, , _pe_accessible, int pe)                                                              \
    D(void, , _info_get_version, int *major, int *minor)                                          \
    D(void, , _info_get_name, char *name)                                                         \
    D(void, , _pcontrol, int level, ...)                                                          \
    /* Memory */                                                                                  \
    D(void *, , _malloc, size_t size)                                                             \
    D(void *, , _malloc_with_hints, size_t size, long hints)                                      \
    D(void *, , _calloc, size_t count, size_t size)                                               \
    D(void *, , _align, size_t alignment, size_t size)                                            \
    D(void *, , _realloc, void *ptr, size_t size)                                                 \
    D(void, , _free, void *ptr)                                                                   \
    D(int, , _addr_accessible, const void *addr, int pe)                                          \
    D(void *, , _ptr, const void *dest, int pe)                                                   \
    D(void *, , _team_ptr, shmem_team_t team, const void *dest, int pe)                           \
    /* Teams and contexts */                                                                      \
    D(int, , _team_my_pe, shmem_team_t team)                                                      \
    D(int, , _team_n_pes, shmem_team_t team)                                                      \
    D(int, , _team_get_config, shmem_team_t team, long config_mask, shmem_team_config_t *config)  \
    D(int, , _team_translate_pe, shmem_team_t src_team, int src_pe, shmem_team_t dest_team)       \
    D(int, , _team_split_strided, shmem_team_t parent_team, int start, int stride, int size,      \
      const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)                \
    D(int, , _team_split_2d, shmem_team_t parent_team, int xrange,                                \
      const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team,         \
      const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)         \
    D(void, , _team_destroy, shmem_team_t team)                                                   \
    D(int, , _team_create_ctx, shmem_team_t team, long options, shmem_ctx_t *ctx)                 \
    D(int, , _ctx_create, long options, shmem_ctx_t *ctx)                                         \
    D(void, , _ctx_destroy, shmem_ctx_t ctx)                                                      \
    D(int, , _ctx_get_team, shmem_ctx_t ctx, shmem_team_t *team)                                  \
    D(void, , _ctx_session_start, shmem_ctx_t ctx, long options,                                  \
      const shmem_ctx_session_config_t *config, long config_mask)                                 \
    D(void, , _ctx_session_stop, shmem_ctx_t ctx)                                                 \
    /* Signals, ordering and locks */                                                             \
    D##_CTX(void, , _signal_add, ALLFOLD_SIGNAL, int pe)                                          \
    D##_CTX(void, , _signal_set, ALLFOLD_SIGNAL, int pe)                                          \
    D(uint64_t, , _signal_fetch, const uint64_t *sig_addr)                                        \
    D(uint64_t, , _signal_wait_until, uint64_t *sig_addr, int cmp, uint64_t cmp_value)            \
    D(void, , _fence, void) D(void, , _ctx_fence, shmem_ctx_t ctx)                                \
    D(void, , _quiet, void) D(void, , _ctx_quiet, shmem_ctx_t ctx)                                \
    D##_CTX(void, , _pe_quiet, const int *target_pes, size_t npes)                                \
    D(void, , _barrier_all, void)                                                                 \
    D(void, , _sync_all, void)                                                                    \
    D(int, , _team_sync, shmem_team_t team)                                                       \
    D(void, , _set_lock, long *lock)                                                              \
    D(int, , _test_lock, long *lock)                                                              \
    D(void, , _clear_lock, long *lock)                                                            \
    /* Deprecated */                                                                              \
    D(void, , _barrier, ALLFOLD_ACTIVE_SET, long *pSync)                                          \
    D(void, , _sync, ALLFOLD_ACTIVE_SET, long *pSync)                                             \
    ALLFOLD_UNLESS_OVERLOADED(D(void, , _wait, long *ivar, long cmp_value))                       \
    ALLFOLD_UNLESS_OVERLOADED(D(void, , _wait_until, long *ivar, int cmp, long cmp_value))        \
    ALLFOLD_UNLESS_OVERLOADED(D(long, , _swap, long *dest, long value, int pe))                   \
    D##_BARE(void, start_pes, int npes)                                                           \
    D##_BARE(int, _my_pe, void)                                                                   \
    D##_BARE(int, _num_pes, void)                                                                 \
    D##_BARE(void *, shmalloc, size_t size)                                                       \
    D##_BARE(void *, shmemalign, size_t alignment, size_t size)                                   \
    D##_BARE(void *, shrealloc, void *ptr, size_t size)                                           \
    D##_BARE(void, shfree, void *ptr)

/* ---- The two values of D ---- */

#define ALLFOLD_DECLARE(R, N, OP, ...) R shmem##N##OP(__VA_ARGS__);
#define ALLFOLD_DECLARE_CTX(R, N, OP, ...) \
    R shmem##N##OP(__VA_ARGS__);           \
    R shmem_ctx##N##OP(shmem_ctx_t ctx, __VA_ARGS__);
#define ALLFOLD_DECLARE_BARE(R, NAME, ...) R NAME(__VA_ARGS__);

#define ALLFOLD_PROFILED(R, N, OP, ...) R pshmem##N##OP(__VA_ARGS__);
#define ALLFOLD_PROFILED_CTX(R, N, OP, ...) \
    R pshmem##N##OP(__VA_ARGS__);           \
    R pshmem_ctx##N##OP(shmem_ctx_t ctx, __VA_ARGS__);
#define ALLFOLD_PROFILED_BARE(R, NAME, ...) R p##NAME(__VA_ARGS__);
