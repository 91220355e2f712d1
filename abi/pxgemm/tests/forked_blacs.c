// Enough of BLACS for calls.c, among RANKS forked processes and with no MPI. It serves where there is none:
// in a program without shared libraries, and on a GPU's machine.

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RANKS = 16, MOST_GRIDS = 8, MOST_TERMS = 4096 };

static struct {
    pthread_barrier_t world, of_grid[MOST_GRIDS];
    double terms[MOST_RANKS][MOST_TERMS];
}* shared;

// A grid's number is its place here, on every process.
static struct {
    int rows, cols, ranks[MOST_RANKS];
} grids[MOST_GRIDS];

static int me, size;

static void make_barrier(pthread_barrier_t* barrier, int count) {
    pthread_barrierattr_t across;
    pthread_barrierattr_init(&across);
    pthread_barrierattr_setpshared(&across, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &across, count);
}

// The first process only waits, and ends the ranks at the first failure.
void Cblacs_pinfo(int* rank, int* count) {
    size = atoi(getenv("RANKS"));
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    make_barrier(&shared->world, size);
    while (me < size && fork()) me++;
    for (int status; me == size;) {
        if (wait(&status) < 0) exit(0);
        if (status) usleep(200000), exit(1);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    *rank = me, *count = size;
}

void Cblacs_get(int context, int what, int* value) { *value = 0; }

void Cblacs_gridmap(int* context, const int* ranks, int stride, int rows, int cols) {
    static int made;
    const int number = made++ % MOST_GRIDS;
    pthread_barrier_wait(&shared->world);
    *context = -1, grids[number].rows = rows, grids[number].cols = cols;
    for (int at = 0; at < rows * cols; at++)
        if ((grids[number].ranks[at] = ranks[at % rows + at / rows * stride]) == me) *context = number;
    if (me == 0) make_barrier(&shared->of_grid[number], rows * cols);
    pthread_barrier_wait(&shared->world);
}

void Cblacs_gridinfo(int context, int* rows, int* cols, int* row, int* col) {
    *rows = *cols = *row = *col = -1;
    if (context < 0) return;
    int at = 0;
    while (grids[context].ranks[at] != me) at++;
    *rows = grids[context].rows, *cols = grids[context].cols, *row = at % *rows, *col = at / *rows;
}

void Cdgsum2d(int context, const char* scope, const char* topology, int m, int n, double* a, int stride, int row, int col) {
    if (m > MOST_TERMS || n != 1) abort();
    memcpy(shared->terms[me], a, m * sizeof *a);
    pthread_barrier_wait(&shared->of_grid[context]);
    memset(a, 0, m * sizeof *a);
    for (int at = 0; at < grids[context].rows * grids[context].cols; at++)
        for (int i = 0; i < m; i++) a[i] += shared->terms[grids[context].ranks[at]][i];
    pthread_barrier_wait(&shared->of_grid[context]);
}

void Cblacs_gridexit(int context) {}
void Cblacs_exit(int keep) { pthread_barrier_wait(&shared->world); }
void Cblacs_abort(int context, int code) { exit(1); }
