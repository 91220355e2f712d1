/* Times OpenSHMEM 1.4 calls on the heap, from PE 0 to PE 1. It is built once for each library. */
#include <shmem.h>

#include "timing.h"

enum { FLOATS = 1 << 18 };
static long *words, *sync, turns, added;
static float *in, *out, *work;
static int me;

static void round_trip(int call) {
    if (me == 1) shmem_long_wait_until(words, SHMEM_CMP_EQ, turns + 1);
    shmem_long_p(words, ++turns, 1 - me);
    if (me == 0) shmem_long_wait_until(words, SHMEM_CMP_EQ, turns);
}
static void get(int call) { insist(me == 1 || shmem_long_g(words + 16, 1) == 0, "get"); }
static void fetch_add(int call) { insist(me == 1 || shmem_long_atomic_fetch_add(words + 32, 1, 1) == added++, "fetch-add"); }
static void put(int call) {
    if (me == 0) shmem_float_put(out, in, FLOATS, 1), shmem_quiet();
}
static void barrier(int call) { shmem_barrier_all(); }

/* Reductions that follow each other must not share their arrays. */
static void sum(int call, int count) {
    int half = call % 2 * FLOATS;
    shmem_float_sum_to_all(out + half, in, count, 0, 0, 2, work + half, sync + call % 2 * SHMEM_REDUCE_SYNC_SIZE);
    insist(out[half + count - 1] == 3, "sum");
}
static void short_sum(int call) { sum(call, 2); }
static void long_sum(int call) { sum(call, FLOATS); }

static void measure(const char *name, int bytes, void (*body)(int), int calls) {
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        shmem_barrier_all();
        double start = microseconds();
        for (int call = 0; call < calls; call++) body(call);
        times[batch] = (microseconds() - start) / calls;
    }
    if (me == 0) printf("%s %d %g\n", name, bytes, median(times));
}

int main(void) {
    shmem_init();
    me = shmem_my_pe();
    insist(shmem_n_pes() == 2, "a job of other than 2 PEs");
    words = shmem_calloc(48, sizeof *words), sync = shmem_calloc(2 * SHMEM_REDUCE_SYNC_SIZE, sizeof *sync);
    in = shmem_calloc(5 * FLOATS, sizeof *in), out = in + FLOATS, work = out + 2 * FLOATS;
    for (int at = 0; at < 2 * SHMEM_REDUCE_SYNC_SIZE; at++) sync[at] = SHMEM_SYNC_VALUE;
    for (int at = 0; at < FLOATS; at++) in[at] = me + 1;
    measure("round-trip", 8, round_trip, 20000);
    measure("get", 8, get, 200000);
    measure("fetch-add", 8, fetch_add, 200000);
    measure("put", 4 * FLOATS, put, 200);
    measure("barrier", 0, barrier, 10000);
    measure("sum", 8, short_sum, 10000);
    measure("sum", 4 * FLOATS, long_sum, 50);
    fflush(stdout);
    shmem_finalize();
}
