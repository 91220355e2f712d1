/* Barriers, teams, active sets and locks, with each PE late in turn and then with seeded random delays. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(claim)                                                                           \
    do {                                                                                       \
        if (!(claim)) {                                                                        \
            fprintf(stderr, "PE %d, round %d, line %d: %s\n", me, round_, __LINE__, #claim);   \
            shmem_global_exit(9);                                                              \
        }                                                                                      \
    } while (0)

enum { MOST_PES = 16, LATENESS = 6000, SEEDS = 2 };
static int me, pes, round_;
static unsigned seed;
/* By PE: how many synchronising calls it has told this one that it is about to enter. */
static long entered[MOST_PES], calls;
static long work[SHMEM_SYNC_SIZE];

static void delay(void) {
    if (round_ == me) usleep(LATENESS);
    if (round_ >= pes) usleep(rand_r(&seed) % 4 ? 0 : rand_r(&seed) % LATENESS);
}

static void enter(void) {
    delay();
    calls++;
    for (int pe = 0; pe < pes; pe++) shmem_long_p(&entered[me], calls, pe);
}

static int all_have_entered(shmem_team_t team) {
    for (int member = 0; member < shmem_team_n_pes(team); member++)
        if (entered[shmem_team_translate_pe(team, member, SHMEM_TEAM_WORLD)] < calls) return 0;
    return 1;
}

static void barriers(void) {
    enter(), shmem_barrier_all();
    CHECK(all_have_entered(SHMEM_TEAM_WORLD));
    enter(), shmem_quiet(), shmem_sync_all();
    CHECK(all_have_entered(SHMEM_TEAM_WORLD));
    enter();
    void *block = shmem_malloc(8);
    CHECK(all_have_entered(SHMEM_TEAM_WORLD));
    enter(), shmem_free(block);
    CHECK(all_have_entered(SHMEM_TEAM_WORLD));
}

static void on_team(shmem_team_t team) {
    static long own, total;
    long expected = 0;
    enter(), shmem_quiet();
    if (team == SHMEM_TEAM_INVALID) return;
    shmem_team_sync(team);
    CHECK(all_have_entered(team));
    own = 100 * round_ + me;
    delay(), shmem_long_sum_reduce(team, &total, &own, 1);
    for (int member = 0; member < shmem_team_n_pes(team); member++)
        expected += 100 * round_ + shmem_team_translate_pe(team, member, SHMEM_TEAM_WORLD);
    CHECK(total == expected);
}

/* The PEs of this one's parity. */
static void on_active_set(shmem_team_t same_pes) {
    enter(), shmem_barrier(me % 2, 1, (pes + 1 - me % 2) / 2, work);
    CHECK(all_have_entered(same_pes));
}

/* The last PE counts, with no atomics. */
static void under_lock(void) {
    static long lock, count;
    delay(), shmem_set_lock(&lock);
    long seen = shmem_long_g(&count, pes - 1);
    delay(), shmem_long_p(&count, seen + 1, pes - 1);
    shmem_clear_lock(&lock);
    shmem_barrier_all();
    CHECK(shmem_long_g(&count, pes - 1) == (round_ + 1L) * pes);
    shmem_barrier_all();
}

int main(void) {
    shmem_team_t pair, parity, reversed_without_first;
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes();
    shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, NULL, 0, &pair, NULL, 0, &parity);
    shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes - 1, NULL, 0, &reversed_without_first);
    for (round_ = 0; round_ < pes + SEEDS; round_++) {
        seed = 1000 * round_ + me;
        barriers();
        on_team(pair), on_team(parity), on_team(reversed_without_first), on_team(SHMEM_TEAM_SHARED);
        on_active_set(parity);
        under_lock();
    }
    shmem_finalize();
    puts("passed");
}
