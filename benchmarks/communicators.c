/* Times, through MPI and through libnccl in turns: making a communicator, using it once and freeing it; and one
 * send and receive of 8 bytes to the neighbouring ranks, in groups of several sizes. */
#include <mpi.h>
#include <nccl.h>

#include "timing.h"

enum { SPLITS = 200, MESSAGES = 64000 };
static ncclComm_t world;
static int rank, ranks;

static void split(int ours) {
    int one = 1, total = 0;
    if (ours) {
        ncclComm_t comm;
        insist(ncclCommSplit(world, 0, -rank, &comm, NULL) == ncclSuccess, "ncclCommSplit");
        ncclAllReduce(&one, &total, 1, ncclInt, ncclSum, comm, 0);
        ncclCommDestroy(comm);
    } else {
        MPI_Comm comm;
        MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &comm);
        MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, comm);
        MPI_Comm_free(&comm);
    }
    insist(total == ranks, "a split");
}

static void group(int ours, int size) {
    static long sent[MESSAGES], received[MESSAGES];
    static MPI_Request requests[2 * MESSAGES];
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    if (ours) ncclGroupStart();
    for (int at = 0; at < size; at++) {
        sent[at] = at, received[at] = -1;
        if (ours) {
            ncclSend(sent + at, 1, ncclInt64, next, world, 0);
            ncclRecv(received + at, 1, ncclInt64, previous, world, 0);
        } else {
            MPI_Isend(sent + at, 1, MPI_LONG, next, 0, MPI_COMM_WORLD, requests + 2 * at);
            MPI_Irecv(received + at, 1, MPI_LONG, previous, 0, MPI_COMM_WORLD, requests + 2 * at + 1);
        }
    }
    if (ours) ncclGroupEnd();
    else MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    for (int at = 0; at < size; at++) insist(received[at] == at, "a group");
}

/* The slowest rank's time for one split, or for one send and receive in a group of `size`. */
static double batch(int ours, int size) {
    int count = size ? MESSAGES : SPLITS;
    MPI_Barrier(MPI_COMM_WORLD);
    double time = microseconds();
    for (int done = 0; done < count; done += size ? size : 1) size ? group(ours, size) : split(ours);
    time = (microseconds() - time) / count;
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return time;
}

static void measure(const char *name, int size) {
    double times[2][BATCHES];
    for (int turn = 0; turn < 2 * BATCHES; turn++) times[turn % 2][turn / 2] = batch(turn % 2, size);
    if (rank == 0) printf("%s %d %g %g\n", name, size ? 8 : 4, median(times[0]), median(times[1]));
}

int main(int argc, char **argv) {
    ncclUniqueId id;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    insist(rank > 0 || ncclGetUniqueId(&id) == ncclSuccess, "ncclGetUniqueId");
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    insist(ncclCommInitRank(&world, ranks, id, rank) == ncclSuccess, "ncclCommInitRank");
    measure("split", 0);
    measure("group-of-250", 250);
    measure("group-of-64000", 64000);
    ncclCommDestroy(world);
    return MPI_Finalize();
}
