/* What librccl has beyond libnccl, on host memory: the first RCCL's calls, and the all-to-alls. */
#include <pthread.h>
#include <rccl.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                               \
    do {                                                                                 \
        if (condition) break;                                                            \
        fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, ncclGetLastError(0)); \
        exit(1);                                                                         \
    } while (0)

static void *as_rank(void *handle) {
    rcclComm_t comm = (rcclComm_t)handle;
    int rank, size;
    REQUIRE(!rcclCommUserRank(comm, &rank) && !rcclCommCount(comm, &size) && size == 2);
    short mine[3] = {(short)(rank - 300), (short)(10 * rank), 7}, got[4] = {0};
    REQUIRE(!rcclAllReduce(mine, got, 2, rcclShort, rcclSum, comm, NULL) && got[0] == -599 && got[1] == 10);
    REQUIRE(!rcclReduce(mine, got, 1, rcclShort, rcclMax, 1, comm, NULL) && got[0] == (rank ? -299 : -599));
    REQUIRE(!rcclReduceScatter(mine, got, 1, rcclShort, rcclMin, comm, NULL) && got[0] == (rank ? 0 : -300));
    REQUIRE(!rcclAllGather(mine, 2, rcclShort, got, comm, NULL) && got[2] == -299 && got[3] == 10);
    REQUIRE(!rcclBcast(mine, 4, rcclChar, 1, comm, NULL) && mine[1] == 10);
    REQUIRE(rcclBcast(mine, 1, (rcclDataType_t)16, 0, comm, NULL) == rcclInvalidType);
    REQUIRE(rcclBcast(mine, -1, rcclChar, 0, comm, NULL) == rcclInvalidArgument);

    int sent[3] = {10 * rank, 10 * rank + 1, 10 * rank + 2}, received[4] = {-1, -1, -1, -1};
    REQUIRE(!ncclAllToAll(sent, received, 1, ncclInt, comm, NULL) && received[0] == rank && received[1] == 10 + rank);
    /* Rank r gets r + 1 elements of each rank's, the other way round. */
    const size_t each = (size_t)rank + 1, counts[] = {1, 2}, offsets[] = {0, 1};
    const size_t wanted[] = {each, each}, places[] = {2, 0};
    REQUIRE(!ncclAllToAllv(sent, counts, offsets, received, wanted, places, ncclInt, comm, NULL));
    REQUIRE(received[0] == 10 + rank && received[2] == rank && received[3] == (rank ? 2 : -1));
    received[0] = received[2] = -1;
    REQUIRE(!ncclAlltoAllv(sent, counts, offsets, received, wanted, places, ncclInt, comm, NULL));
    REQUIRE(received[0] == 10 + rank && received[2] == rank);
    REQUIRE(ncclAllToAllv(sent, NULL, offsets, received, wanted, places, ncclInt, comm, NULL) == ncclInvalidArgument);
    REQUIRE(ncclFp8E4M3 == 10 && ncclFp8E5M2 == 11);
#ifdef __cplusplus
    std::unordered_map<std::string, std::string> dump;
    REQUIRE(!ncclCommDump(comm, dump) && ncclCommDump(NULL, dump) == ncclInvalidArgument);
#endif
    REQUIRE(!rcclCommDestroy(comm));
    return NULL;
}

int main(void) {
    rcclUniqueId id;
    rcclComm_t comms[2];
    pthread_t threads[2];
    REQUIRE(!rcclGetUniqueId(&id) && rcclCommInitRank(comms, 2, id, 2) == rcclInvalidRank);
    /* One thread starts the ranks in turn, with no group. */
    for (int rank = 0; rank < 2; rank++) REQUIRE(!rcclCommInitRank(&comms[rank], 2, id, rank));
    for (int rank = 0; rank < 2; rank++) pthread_create(&threads[rank], NULL, as_rank, comms[rank]);
    for (int rank = 0; rank < 2; rank++) pthread_join(threads[rank], NULL);
    puts(rcclGetErrorString(rcclSuccess));
    return 0;
}
