/* Programs whose waits can never end, and a few that only look so. The argument says which. */
#include <pthread.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static long word, lock, source[8], target[8], work[SHMEM_SYNC_SIZE];
static const char *how;

static int is(const char *name) { return !strcmp(how, name); }

static void *set_word_late(void *unused) {
    sleep(2);
    shmem_long_atomic_set(&word, 1, shmem_my_pe());
    return unused;
}

static void *wait_for_word(void *unused) {
    shmem_long_wait_until(&word, SHMEM_CMP_NE, 0);
    return unused;
}

/* What PE 0 does. The last PE, or every other, finalises instead of doing its part. */
static void wait_in_vain(shmem_team_t team, int last) {
    pthread_t other;
    if (is("wait")) wait_for_word(NULL);
    if (is("lock") || is("relock")) shmem_set_lock(&lock);
    if (is("team")) shmem_team_sync(team);
    if (is("active_set")) shmem_barrier(0, 0, last, work);
    if (is("joined")) pthread_create(&other, NULL, wait_for_word, NULL), pthread_join(other, NULL);
    if (is("two_threads")) pthread_create(&other, NULL, wait_for_word, NULL), wait_for_word(NULL);
    if (is("own_thread")) pthread_create(&other, NULL, set_word_late, NULL), wait_for_word(NULL);
    if (is("slow_pe") || is("again")) wait_for_word(NULL);
}

int main(int argc, char **argv) {
    shmem_team_t team;
    how = argv[argc - 1];
    shmem_init();
    if (is("again")) shmem_finalize(), shmem_init();
    const int me = shmem_my_pe(), last = shmem_n_pes() - 1;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, last, 2, NULL, 0, &team);
    if ((is("lock") && me == last) || (is("relock") && me == 0)) shmem_set_lock(&lock);
    shmem_free(shmem_malloc(8));

    /* Each of these is the program's fourth collective call. */
    if (is("malloc_or_barrier")) me == last ? (void)shmem_malloc(8) : shmem_barrier_all();
    if (is("malloc_or_finalize") && me == 0) shmem_malloc(8);
    if (is("count")) shmem_long_fcollect(SHMEM_TEAM_WORLD, target, source, me == last ? 2 : 1);
    if (is("exec") && me == last) execlp("sleep", "sleep", "3", NULL);
    if (is("exec")) shmem_barrier_all();
    if (is("malloc_or_free")) {
        void *block = shmem_malloc(8);
        me == last ? shmem_free(block) : (void)shmem_malloc(8);
    }

    if (me == last && (is("slow_pe") || is("again"))) sleep(2), shmem_long_p(&word, 1, 0);
    if (me == 0) wait_in_vain(team, last);
    shmem_finalize();
}
