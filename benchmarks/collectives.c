/* Times collectives of floats through MPI and through libnccl, in turns and on the same buffers.
 * The argument is how many of the six to run. Sizes are those of the largest buffer.
 *
 * With a second argument, each rank writes its input before every call and reads its output after it, as programs
 * do. A call's time is then what it adds to that work. */
#include <mpi.h>
#include <nccl.h>
#include <string.h>

#include "timing.h"

static const char *const NAMES[] = {"all-reduce", "broadcast", "reduce", "all-gather", "reduce-scatter", "all-to-all"};
static const int SIZES[] = {8, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20, 64 << 20};
static ncclComm_t comm;
enum Library { PEER, OURS, NEITHER };
static int rank, ranks, rewrites;
static volatile float sink;

static void call(enum Library library, int which, float *in, float *out, int count, int root) {
    MPI_Comm all = MPI_COMM_WORLD;
    int each = count / ranks, status;
#define EITHER(nccl, mpi) status = library == OURS ? (int)nccl : mpi; break
    switch (which) {
    case 0: EITHER(ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, 0),
                   MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, all));
    case 1: EITHER(ncclBroadcast(out, out, count, ncclFloat, root, comm, 0), MPI_Bcast(out, count, MPI_FLOAT, root, all));
    case 2: EITHER(ncclReduce(in, out, count, ncclFloat, ncclSum, root, comm, 0),
                   MPI_Reduce(in, out, count, MPI_FLOAT, MPI_SUM, root, all));
    case 3: EITHER(ncclAllGather(in, out, each, ncclFloat, comm, 0),
                   MPI_Allgather(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all));
    case 4: EITHER(ncclReduceScatter(in, out, each, ncclFloat, ncclSum, comm, 0),
                   MPI_Reduce_scatter_block(in, out, each, MPI_FLOAT, MPI_SUM, all));
    default: EITHER(ncclAlltoAll(in, out, each, ncclFloat, comm, 0),
                    MPI_Alltoall(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all));
    }
    insist(status == 0, NAMES[which]);
}

/* The slowest rank's time for one call. The root moves, so that calls cannot overlap without limit. */
static double batch(enum Library library, int which, float *in, float *out, int count, int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double time = microseconds();
    for (int turn = 0; turn < calls; turn++) {
        /* One element of each cache line is enough. */
        for (int at = 0; rewrites && at < (which == 3 ? count / ranks : count); at += 16) (which == 1 ? out : in)[at] = turn;
        if (library != NEITHER) call(library, which, in, out, count, turn % ranks);
        for (int at = 0; rewrites && at < (which == 4 ? count / ranks : count); at += 16) sink = out[at];
    }
    time = (microseconds() - time) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return time;
}

static void measure(int which, int bytes) {
    int count = bytes / sizeof(float);
    if (which >= 3 && count < ranks) return;
    float *in = malloc(bytes), *out[2] = {malloc(bytes), malloc(bytes)};
    for (int at = 0; at < count; at++) in[at] = out[0][at] = out[1][at] = at % 97 + rank;
    call(PEER, which, in, out[0], count, 0), call(OURS, which, in, out[1], count, 0);
    /* MPI may use a reduce's output as scratch space where it is not wanted. */
    int compared = which == 2 && rank > 0 ? 0 : which == 4 ? count / ranks * sizeof(float) : bytes;
    insist(memcmp(out[0], out[1], compared) == 0, NAMES[which]);

    double times[2][BATCHES];
    int calls = 2 + 5000 / (batch(PEER, which, in, out[0], count, 4) + 0.5);
    for (int turn = 0; turn < BATCHES; turn++) {
        double rest = rewrites ? batch(NEITHER, which, in, out[0], count, calls) : 0;
        for (int library = PEER; library <= OURS; library++)
            times[library][turn] = batch(library, which, in, out[0], count, calls) - rest;
    }
    if (median(times[PEER]) <= 0 || median(times[OURS]) <= 0) {
        fprintf(stderr, "%s of %d bytes cannot be timed: other work is using the cores\n", NAMES[which], bytes);
        exit(1);
    }
    if (rank == 0) printf("%s %d %g %g\n", NAMES[which], bytes, median(times[0]), median(times[1]));
    free(in), free(out[0]), free(out[1]);
}

int main(int argc, char **argv) {
    ncclUniqueId id;
    MPI_Init(&argc, &argv);
    rewrites = argc > 2;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    insist(rank > 0 || ncclGetUniqueId(&id) == ncclSuccess, "ncclGetUniqueId");
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    insist(ncclCommInitRank(&comm, ranks, id, rank) == ncclSuccess, "ncclCommInitRank");
    for (int which = 0; which < atoi(argv[1]); which++)
        for (size_t size = 0; size < sizeof SIZES / sizeof *SIZES; size++) measure(which, SIZES[size]);
    ncclCommDestroy(comm);
    return MPI_Finalize();
}
