/* Cases of semantics.c: a failed GPU call never passes for a result. */

static void leave(void) {
    OK(ncclCommDestroy(comm));
    exit(0);
}

/* Rank 1 leaves, and then a sum of rank 0's fails. An error from before says nothing of that. */
static void fail_a_sum(void) {
    float *buffer = pieces(1, 0, 0);
    if (rank == 1) leave();
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
    OK(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comm, stream));
    REQUIRE(is_poisoned(buffer));
    printf("this line is still in stdout's buffer\n");
}

static void exit_unaware(void) {
    fail_a_sum();
    exit(0);
}

static void exit_unaware_after_destroying(void) { fail_a_sum(); }

static void exit_aware(void) {
    fail_a_sum();
    FAILS(settled(comm), ncclRemoteError, "rank 1");
}

static void exit_after_aborting(void) {
    fail_a_sum();
    OK(ncclCommAbort(comm));
    comm = NULL;
}

static void exit_after_shrinking(void) {
    int excluded = 1;
    ncclComm_t child;
    fail_a_sum();
    OK(ncclCommShrink(comm, &excluded, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
}

static void exit_after_revoking(void) {
    fail_a_sum();
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
}

/* A peer dies, but only after the last call. */
static void exit_with_no_failed_call(void) {
    sums_ranks(comm, 2, 1);
    meet();
    if (rank == 1) _exit(0);
    usleep(500000);
}

/* Rank 1 leaves, and rank 0 replays a sum for at least so many seconds. */
static void replay_alone(int seconds, int asks) {
    float *in = pieces(1, 1, 0), *out = pieces(1, 0, 0);
    void *graph, *instance;
    REQUIRE(!DRIVER(cuStreamBeginCapture_v2, stream, 0));
    OK(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, comm, stream));
    REQUIRE(!DRIVER(cuStreamEndCapture, stream, &graph) && !DRIVER(cuGraphInstantiateWithFlags, &instance, graph, 0ULL));
    REQUIRE(!DRIVER(cuGraphLaunch, instance, stream) && holds(out, 1, 2, 0, 2));
    if (rank == 1) leave();
    for (int turn = 0; turn < 10 * seconds; turn++) {
        copy(out, in, COUNT * sizeof(float));
        REQUIRE(!DRIVER(cuGraphLaunch, instance, stream) && is_poisoned(out) && holds(in, 1, 1, 0, 1));
        if (turn == 0) printf("this line is still in stdout's buffer\n");
        if (asks && turn == 5) FAILS(settled(comm), ncclRemoteError, "rank 1");
        usleep(100000);
    }
}

static void replay_unaware(void) {
    replay_alone(100, 0);
    REQUIRE(!"the process has been ended");
}

static void replay_aware(void) { replay_alone(11, 1); }

/* A group that is refused because its communicator has failed poisons the outputs of all its calls. */
static void failed_group(void) {
    float *in = pieces(1, 1, 0), *outs[] = {pieces(1, 0, 0), pieces(1, 0, 0), pieces(1, 0, 0)};
    exit_aware();
    OK(ncclGroupStart());
    OK(ncclAllReduce(in, outs[0], COUNT, ncclFloat, ncclSum, comm, stream));
    OK(ncclBcast(in, COUNT, ncclFloat, 0, comm, stream));
    OK(ncclBcast(outs[1], COUNT, ncclFloat, 1, comm, stream));
    OK(ncclSend(in, COUNT, ncclFloat, 1, comm, stream));
    OK(ncclRecv(outs[2], COUNT, ncclFloat, 1, comm, stream));
    FAILS(ncclGroupEnd(), ncclRemoteError, "rank 1");
    REQUIRE(is_poisoned(outs[0]) && is_poisoned(outs[1]) && is_poisoned(outs[2]) && holds(in, 1, 1, 0, 1));
}

/* For a driver that finds no GPU. Buffers are host memory only if the program has not loaded it, or says so. */
static void runtime_without_a_gpu(void) {
    void *block;
    int status;
    if (fork() == 0) {
        for (int turn = 0; turn < 2; turn++) OK(ncclCommInitAll(&comm, 1, NULL));
        sums_ranks(comm, 1, 0);
        exit(0);
    }
    REQUIRE(wait(&status) > 0 && status == 0 && dlopen(DRIVER_LIBRARY, RTLD_NOW));
    FAILS(ncclCommInitAll(&comm, 1, NULL), ncclSystemError, "has loaded");
    FAILS(ncclMemAlloc(&block, 1), ncclSystemError, "ALLFOLD_DEVICE=cpu");
    setenv("ALLFOLD_DEVICE", "cpu", 1);
    OK(ncclCommInitAll(&comm, 1, NULL));
    sums_ranks(comm, 1, 0);
}
