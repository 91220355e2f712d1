/* Cases of semantics.c: revoking a communicator, and growing one. */

static void *revoke_soon(void *victim) {
    usleep(200000);
    OK(ncclCommRevoke(victim, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* Rank 0 waits in a call that the others never make. */
static void revoke_and_split(void) {
    float *buffer = pieces(1, 0, 0);
    ncclComm_t child;
    pthread_t watchdog;
    FAILS(ncclCommRevoke(comm, 1), ncclInvalidArgument, "NCCL_REVOKE_DEFAULT");
    OK(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
    meet();
    if (rank == 0) {
        pthread_create(&watchdog, NULL, revoke_soon, comm);
        ncclResult_t result = ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comm, stream);
        REQUIRE(result == (driver ? ncclSuccess : ncclRemoteError));
        pthread_join(watchdog, NULL);
        REQUIRE(!driver || is_poisoned(buffer));
    }
    meet();
    if (rank > 0) {
        FAILS(outcome(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comm, stream)), ncclRemoteError, "revoked");
        OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    }
    OK(settled(comm));
    FAILS(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comm, stream), ncclRemoteError, "revoked");
    FAILS(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT), ncclInvalidArgument, "revoked already");
    FAILS(ncclCommFinalize(comm), ncclInvalidArgument, "revoked");
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    sums_ranks(child, 3, 3);
    OK(ncclCommDestroy(child));
}

/* Rank 2 leaves, the others go on without it, and its process then comes back as a new rank. */
static void shrink_and_grow(void) {
    ncclComm_t smaller = NULL, grown;
    int excluded = 2, number;
    if (rank == 2) {
        OK(ncclCommAbort(comm));
        comm = NULL;
    } else {
        OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
        OK(ncclCommShrink(comm, &excluded, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
        if (rank == 1) OK(ncclCommGetUniqueId(smaller, &shared->ids[1]));
        FAILS(ncclCommGrow(smaller, 2, NULL, -1, &grown, NULL), ncclInvalidArgument, "cannot grow to 2");
        FAILS(ncclCommGrow(smaller, 3, NULL, rank, &grown, NULL), ncclInvalidArgument, "must pass -1");
    }
    FAILS(ncclCommGrow(NULL, 3, NULL, 2, &grown, NULL), ncclInvalidArgument, "no unique id");
    REQUIRE(!grown);
    meet();
    OK(ncclCommGrow(smaller, 3, rank == 0 ? NULL : &shared->ids[1], smaller ? -1 : 2, &grown, NULL));
    OK(ncclCommUserRank(grown, &number));
    REQUIRE(number == rank);
    sums_ranks(grown, 3, 3);
    if (smaller) sums_ranks(smaller, 2, 1);
    OK(ncclCommDestroy(grown) | ncclCommDestroy(smaller));
}

/* The new rank never comes. Giving up on it leaves the communicator as it was. */
static void abort_a_grow(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t grown;
    ncclUniqueId id;
    config.blocking = 0;
    if (rank == 0) OK(ncclCommGetUniqueId(comm, &id));
    REQUIRE(ncclCommGrow(comm, size + 1, rank == 0 ? &id : NULL, -1, &grown, &config) == ncclInProgress);
    OK(ncclCommAbort(grown));
    sums_ranks(comm, 2, 1);
}
