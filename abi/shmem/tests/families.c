/* Every family of OpenSHMEM calls, on any number of PEs. With an argument, one way of going wrong. */
#include <complex.h>
#include <pshmem.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(claim)                                                              \
    do {                                                                          \
        if (!(claim)) {                                                           \
            fprintf(stderr, "PE %d, line %d: %s\n", me, __LINE__, #claim);        \
            shmem_global_exit(9);                                                 \
        }                                                                         \
    } while (0)

#define BITWISE_TYPES(X, A) X(A, unsigned) X(A, unsigned long) X(A, unsigned long long) X(A, int) X(A, long)
#define ATOMIC_TYPES(X, A) BITWISE_TYPES(X, A) X(A, long long)
#define AWAITED_TYPES(X, A) ATOMIC_TYPES(X, A) X(A, short) X(A, unsigned short)
#define STANDARD_TYPES(X, A) \
    AWAITED_TYPES(X, A) X(A, char) X(A, int8_t) X(A, uint8_t) X(A, float) X(A, double) X(A, long double)

enum { MOST = 16, LARGE = 3 << 20 };
static int me, pes, next, previous, quiets;
static long work[SHMEM_SYNC_SIZE];

/* A profiler's wrapper. */
void shmem_quiet(void) {
    quiets++;
    pshmem_quiet();
}

#define TRANSFERS(A, T)                                                                \
    {                                                                                  \
        static T a[12];                                                                \
        static uint64_t signal;                                                        \
        T mine[4] = {me + 1, me + 2, me + 3, me + 4}, got[5] = {0};                    \
        shmem_put(a, mine, 2, next);                                                   \
        shmem_p(A, a + 2, (T)(me + 5), next);                                          \
        shmem_iput(a + 3, mine, 2, 3, 2, next);                                        \
        shmem_ibput(A, a + 6, mine, 3, 2, 2, 2, next);                                 \
        shmem_fence();                                                                 \
        shmem_ctx_fence(A);                                                            \
        shmem_put_signal_nbi(a + 11, mine + 2, 1, &signal, 7, SHMEM_SIGNAL_ADD, next); \
        CHECK(shmem_signal_wait_until(&signal, SHMEM_CMP_NE, 0) == 7 && a[11] == previous + 3); \
        shmem_ctx_quiet(A);                                                            \
        shmem_barrier_all();                                                           \
        static const int added[12] = {1, 2, 5, 1, 0, 4, 1, 2, 0, 3, 4, 3};             \
        for (int i = 0; i < 12; i++) CHECK(a[i] == (added[i] ? previous + added[i] : 0)); \
        shmem_iget(got, a + 3, 1, 2, 2, next);                                         \
        shmem_ibget(got + 2, a + 9, 1, 1, 1, 2, next);                                 \
        shmem_get_nbi(A, got + 4, a, 1, next);                                         \
        shmem_ctx_quiet(A);                                                            \
        CHECK(got[0] == me + 1 && got[1] == me + 4 && got[3] == me + 4 && got[4] == me + 1); \
        CHECK(shmem_g(a + 2, next) == me + 5 && shmem_g(A, a + 1, next) == me + 2);    \
    }

static void transfers(void) {
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    STANDARD_TYPES(TRANSFERS, ctx)
    shmem_ctx_session_stop(ctx);
    shmem_ctx_destroy(ctx);

    char *large = shmem_malloc(LARGE), *mine = malloc(LARGE), *got = malloc(LARGE);
    for (int i = 0; i < LARGE; i++) mine[i] = i % 251 + me;
    shmem_putmem(large + 1, mine + 1, LARGE - 1, next);
    shmem_put8_nbi(large, mine, 1, next);
    shmem_putmem(NULL, NULL, 0, next);
    shmem_pe_quiet(&next, 1);
    shmem_getmem(got, large, LARGE, next);
    CHECK(memcmp(got, mine, LARGE) == 0);
    shmem_free(large);

    static const long constant = 77;
    CHECK(shmem_long_g(&constant, next) == 77);
}

#define ATOMICS(A, T)                                                                  \
    {                                                                                  \
        static T sum, slot;                                                            \
        T old;                                                                         \
        shmem_atomic_inc(&sum, 0);                                                     \
        shmem_atomic_add(A, &sum, 2, 0);                                               \
        CHECK(shmem_atomic_fetch_add(&sum, 3, 0) < shmem_atomic_fetch_inc(&sum, 0));   \
        CHECK(shmem_atomic_compare_swap(&slot, 1, 2, next) == 0);                      \
        CHECK(shmem_atomic_compare_swap(&slot, 0, 3, next) == 0);                      \
        shmem_atomic_swap_nbi(&old, &slot, 4, next);                                   \
        shmem_barrier_all();                                                           \
        CHECK(old == 3 && slot == 4 && shmem_atomic_fetch(&sum, 0) == (T)(7 * pes));   \
    }
#define BITS(A, T)                                                                     \
    {                                                                                  \
        static T bits;                                                                 \
        shmem_atomic_set(&bits, 12, next);                                             \
        shmem_fence();                                                                 \
        CHECK(shmem_atomic_fetch_or(&bits, 3, next) == 12);                            \
        CHECK(shmem_atomic_fetch_and(A, &bits, 6, next) == 15);                        \
        shmem_atomic_xor(&bits, 5, next);                                              \
        shmem_barrier_all();                                                           \
        CHECK(bits == 3);                                                              \
    }

static void atomics(void) {
    ATOMIC_TYPES(ATOMICS, SHMEM_CTX_DEFAULT)
    BITWISE_TYPES(BITS, SHMEM_CTX_DEFAULT)
    static double real = 0.5;
    static int old;
    CHECK(shmem_atomic_swap(&real, -1.25, next) == 0.5 && shmem_double_fetch(&real, next) == -1.25);
    CHECK(shmem_int_finc(&old, next) == 0 && shmem_fadd(&old, 4, next) == 1 && shmem_cswap(&old, 5, 0, next) == 5);
}

#define WAITS(A, T)                                                                    \
    {                                                                                  \
        static T words[3];                                                             \
        const T values[3] = {1, 9, 2};                                                 \
        const int middle[3] = {0, 1, 0}, all[3] = {1, 1, 1};                           \
        size_t found[3];                                                               \
        CHECK(!shmem_test(words, SHMEM_CMP_GT, 0) && shmem_test_any(words, 3, NULL, SHMEM_CMP_NE, 0) == SIZE_MAX); \
        shmem_barrier_all();                                                           \
        shmem_p(words + 2, 2, next);                                                   \
        CHECK(shmem_wait_until_any(words, 3, NULL, SHMEM_CMP_GE, 2) == 2);             \
        shmem_p(words, 1, next);                                                       \
        shmem_wait_until_all_vector(words, 3, middle, SHMEM_CMP_EQ, values);           \
        CHECK(shmem_wait_until_some(words, 3, found, NULL, SHMEM_CMP_LT, 2) == 2 && found[1] == 1); \
        CHECK(shmem_test_some_vector(words, 3, found, middle, SHMEM_CMP_LE, values) == 2 && found[1] == 2); \
        CHECK(shmem_wait_until_any(words, 3, all, SHMEM_CMP_EQ, 5) == SIZE_MAX);       \
        CHECK(shmem_test_all(words, 3, all, SHMEM_CMP_EQ, 5) && !shmem_test_all(words, 3, NULL, SHMEM_CMP_EQ, 1)); \
    }

#define COLLECTIVES(A, T)                                                              \
    {                                                                                  \
        static T from[2 * MOST], to[MOST * MOST];                                      \
        for (int i = 0; i < 2 * MOST; i++) from[i] = me + i + 1;                       \
        CHECK(shmem_broadcast(A, to, from, 2, pes - 1) == 0 && to[1] == pes + 1);      \
        CHECK(shmem_fcollect(A, to, from, 2) == 0 && to[2 * pes - 1] == pes + 1);      \
        CHECK(shmem_collect(A, to, from, me + 1) == 0 && to[pes * (pes + 1) / 2 - 1] == 2 * pes - 1); \
        CHECK(shmem_alltoall(A, to, from, 2) == 0 && to[2 * next] == next + 2 * me + 1); \
        CHECK(shmem_alltoalls(A, to, from, 3, 2, 1) == 0 && to[3 * next] == next + 2 * me + 1); \
        CHECK(shmem_sum_reduce(A, to, from, 2) == 0 && to[0] == pes * (pes + 1) / 2);  \
        CHECK(shmem_sum_inscan(A, to, from, 2) == 0 && to[0] == (me + 1) * (me + 2) / 2); \
        CHECK(shmem_sum_exscan(A, to, from, 2) == 0 && to[0] == me * (me + 1) / 2);    \
        CHECK(shmem_min_reduce(A, to, from, 2) == 0 && to[1] == 2);                    \
        CHECK(shmem_max_reduce(A, from, from, 2) == 0 && from[1] == pes + 1);          \
    }

static void collectives(void) {
    STANDARD_TYPES(COLLECTIVES, SHMEM_TEAM_WORLD)
    static double complex turn = I, turned;
    static uint16_t bit, bits;
    bit = 1 << me;
    shmem_prod_reduce(SHMEM_TEAM_WORLD, &turned, &turn, 1);
    shmem_or_reduce(SHMEM_TEAM_WORLD, &bits, &bit, 1);
    CHECK(turned == ((double complex[]){1, I, -1, -I})[pes % 4] && bits == (1 << pes) - 1);
}

/* Only a set's members take part, and they come to overlapping sets at different times. */
static void active_sets(void) {
    static long from, to[MOST], spare[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
    from = me + 1;
    for (int first = 0; first <= me; first++) {
        to[0] = -1;
        shmem_broadcast64(to, &from, 1, 0, first, 0, pes - first, work);
        CHECK(to[0] == (me == first ? -1 : first + 1));
    }
    int start = me % 2, size = (pes + 1 - start) / 2;
    shmem_barrier(start, 1, size, work);
    shmem_fcollect64(to, &from, 1, start, 1, size, work);
    CHECK(to[size - 1] == start + 2 * size - 1);
    shmem_long_sum_to_all(to, &from, 1, start, 1, size, spare, work);
    shmem_sync(start, 1, size, work);
    CHECK(to[0] == size * (size + start) && work[0] == SHMEM_SYNC_VALUE);
}

static void teams(void) {
    shmem_team_t backwards, row, column, owner;
    shmem_team_config_t config = {3}, told;
    shmem_ctx_t ctx;
    static int word, sum;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes + 1, NULL, 0, &row) && row == SHMEM_TEAM_INVALID);
    CHECK(shmem_team_split_strided(row, 0, 1, 1, NULL, 0, &row) && shmem_team_my_pe(row) == -1);
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, &config, SHMEM_TEAM_NUM_CONTEXTS, &backwards));
    CHECK(!shmem_team_get_config(backwards, SHMEM_TEAM_NUM_CONTEXTS, &told) && told.num_contexts == 3);
    int place = shmem_team_my_pe(backwards);
    CHECK(place == pes - 1 - me && shmem_team_translate_pe(backwards, 0, SHMEM_TEAM_WORLD) == pes - 1);
    CHECK(!shmem_team_create_ctx(backwards, 0, &ctx) && !shmem_ctx_get_team(ctx, &owner) && owner == backwards);
    shmem_p(ctx, &word, me + 1, me);
    shmem_ctx_destroy(ctx);
    CHECK(!shmem_sync(backwards) && word == place + 1);
    CHECK(!shmem_team_split_2d(backwards, 2, NULL, 0, &row, NULL, 0, &column));
    CHECK(shmem_team_my_pe(row) == place % 2 && shmem_team_my_pe(column) == place / 2);
    shmem_max_reduce(column, &sum, &me, 1);
    CHECK(sum == pes - 1 - place % 2);
    shmem_team_destroy(row), shmem_team_destroy(column), shmem_team_destroy(backwards);
    for (int pe = 0; pe < shmem_team_n_pes(SHMEM_TEAM_SHARED); pe++) {
        int *theirs = shmem_team_ptr(SHMEM_TEAM_SHARED, &me, pe);
        CHECK(theirs && *theirs == shmem_team_translate_pe(SHMEM_TEAM_SHARED, pe, SHMEM_TEAM_WORLD));
    }
    CHECK(!shmem_sync(SHMEM_TEAM_SHARED) && !shmem_ptr(&place, me) && !shmem_addr_accessible(&place, me));
}

static long lock, guarded, counted;

static void *contend(void *unused) {
    for (int i = 0; i < 40; i++) {
        if (shmem_test_lock(&lock)) shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, pes - 1) + 1, pes - 1);
        shmem_clear_lock(&lock);
        for (int j = 0; j < 20; j++) shmem_long_atomic_inc(&counted, 0);
    }
    return unused;
}

static void threads_and_locks(void) {
    pthread_t other;
    pthread_create(&other, NULL, contend, NULL);
    contend(NULL);
    pthread_join(other, NULL);
    shmem_barrier_all();
    CHECK(shmem_long_g(&guarded, pes - 1) == 80 * pes && shmem_long_g(&counted, 0) == 1600 * pes);
}

static void heap(void) {
    static char untouched[200 << 20];
    struct rusage usage;
    char *huge = shmem_calloc(300, 1 << 20), *block = shmem_align(1 << 22, 100), *wall = shmalloc(1 << 22);
    getrusage(RUSAGE_SELF, &usage);
    CHECK(huge && usage.ru_maxrss < 150 << 10 && shmem_char_g(untouched + (100 << 20), next) == 0);
    CHECK((uintptr_t)block % (1 << 22) == 0 && !shmem_malloc(0) && !shmem_malloc(1ul << 50));
    strcpy(block, "kept");
    CHECK(!shmem_realloc(block, 1ul << 50) && (block = shmem_realloc(block, 20 << 20)) && !strcmp(block, "kept"));
    huge[0] = huge[1 << 20] = 1;
    shmem_free(huge);
    huge = shmem_calloc(300, 1 << 20);
    CHECK(!huge[0] && !huge[1 << 20]);
    shmem_free(huge), shmem_free(block), shfree(wall);
}

static void forking(void) {
    static volatile int variable = 1;
    int status, channel[2];
    volatile int *allocated = shmem_calloc(1, sizeof(int));
    CHECK(pipe(channel) == 0);
    if (fork() == 0) {
        int unchanged = read(channel[0], &status, 1) == 1 && variable == 1;
        variable = *allocated = 3;
        exit(unchanged ? 5 : 6);
    }
    variable = 2;
    CHECK(write(channel[1], "", 1) == 1 && wait(&status) > 0 && WEXITSTATUS(status) == 5);
    CHECK(variable == 2 && *allocated == 0);
    shmem_barrier_all();
    CHECK(shmem_int_g((int *)&variable, next) == 2);
}

/* The target makes no call while the others access it. */
static void progress(void) {
    static volatile int arrived;
    if (me > 0 && shmem_int_g(&me, 0) == 0) shmem_int_atomic_fetch_inc((int *)&arrived, 0);
    while (me == 0 && arrived < pes - 1) continue;
}

/* PE 1 goes wrong. PE 0 waits in a call, and any other computes. */
static void go_wrong(const char *how) {
    static long word;
    long own;
    if (!strcmp(how, "sizes")) shmem_malloc(me == 1 ? 200 : 100);
    if (!strcmp(how, "collect")) shmem_long_collect(SHMEM_TEAM_WORLD, &word, &word, me == 1 ? -1 : 0);
    if (me == 1) {
        if (!strcmp(how, "alltoalls")) shmem_long_alltoalls(SHMEM_TEAM_WORLD, &word, &word, 2, 2, -1);
        if (!strcmp(how, "address")) shmem_long_p(&own, 1, 0);
        if (!strcmp(how, "pe")) shmem_long_atomic_inc(&word, pes);
        if (!strcmp(how, "free")) shmem_free(&word);
        if (!strcmp(how, "exit")) exit(5);
        if (!strcmp(how, "killed")) raise(SIGKILL);
        if (!strcmp(how, "global_exit")) shmem_global_exit(7);
    }
    if (me == 0) shmem_long_wait_until(&word, SHMEM_CMP_NE, 0);
    while (!*(volatile long *)&word) continue;
}

static long *last_words;

static void read_last_words(void) { CHECK(!last_words || *last_words == 8); }

int main(int argc, char **argv) {
    int level, initialised;
    atexit(read_last_words);
    shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level);
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    CHECK(level == SHMEM_THREAD_MULTIPLE && pes <= MOST && !shmem_pe_accessible(pes));
    if (argc > 1) printf("PE %d was here\n", me);
    shmem_barrier_all();
    if (argc > 1) go_wrong(argv[1]);
    transfers(), atomics();
    AWAITED_TYPES(WAITS, )
    collectives(), active_sets(), teams(), threads_and_locks(), heap(), forking(), progress();
    shmem_quiet();
    shmem_init(), shmem_finalize(), shmem_query_initialized(&initialised);
    CHECK(initialised && quiets == 1);
    shmem_finalize(), shmem_query_initialized(&initialised);
    start_pes(0);
    CHECK(!initialised && (last_words = shmem_malloc(8)) && _num_pes() == pes);
    *last_words = 8;
    puts("passed");
}
