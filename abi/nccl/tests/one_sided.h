/* Cases of semantics.c: one-sided calls. */

/* Each rank puts a piece into every rank's window, in a group whose wait comes first. A graph then passes a
 * piece round the ring. One rank is late each time. */
static void puts_and_signals(void) {
    float *source = pieces(size, 10 * rank, 1), *buffer = pieces(size, -1, 0);
    ncclWaitSignalDesc_t waits[MOST];
    ncclWindow_t window;
    void *pointer, *graph, *instance;
    OK(ncclCommWindowRegister(comm, buffer, size * COUNT * sizeof(float), &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclWinGetUserPtr(comm, window, &pointer));
    REQUIRE(pointer == buffer);

    for (int peer = 0; peer < size; peer++) waits[peer] = (ncclWaitSignalDesc_t){2, peer, 0, 0};
    if (rank == 1) usleep(50000);
    OK(ncclGroupStart());
    OK(ncclWaitSignal(size, waits, comm, stream));
    for (int peer = 0; peer < size; peer++) {
        OK(ncclSignal(peer, 0, 0, 0, comm, stream));
        OK(ncclPutSignal(source + peer * COUNT, COUNT, ncclFloat, peer, window, rank * COUNT * sizeof(float), 0, 0, 0, comm, stream));
    }
    OK(ncclGroupEnd());
    REQUIRE(holds(buffer, size, rank, 10, 1));

    const int previous = (rank + size - 1) % size;
    waits[0] = (ncclWaitSignalDesc_t){1, previous, 0, 0};
    REQUIRE(!DRIVER(cuStreamBeginCapture_v2, stream, 0));
    OK(ncclPutSignal(source, COUNT, ncclFloat, (rank + 1) % size, window, 0, 0, 0, 0, comm, stream));
    OK(ncclWaitSignal(1, waits, comm, stream));
    REQUIRE(!DRIVER(cuStreamEndCapture, stream, &graph) && !DRIVER(cuGraphInstantiateWithFlags, &instance, graph, 0ULL));
    for (int late = 0; late < size; late++) {
        copy(source, pieces(1, 100 * late + rank, 0), COUNT * sizeof(float));
        meet();
        if (rank == late) usleep(50000);
        REQUIRE(!DRIVER(cuGraphLaunch, instance, stream));
        /* The replay has been launched, so it keeps its window. */
        if (late == size - 1) OK(ncclCommWindowDeregister(comm, window));
        REQUIRE(holds(buffer, 1, 100 * late + previous, 0, 1));
    }
    meet();
}

/* Rank 1's window is half as long as rank 0's. It leaves without a signal. */
static void one_sided_errors(void) {
    float *buffer = pieces(2, 0, 0);
    ncclWaitSignalDesc_t wait = {1, 1, 0, 0};
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, buffer, (2 - rank) * COUNT * sizeof(float), &window, NCCL_WIN_DEFAULT));
    if (rank == 1) return;
    FAILS(ncclPutSignal(buffer, COUNT, ncclFloat, 1, window, 4, 0, 0, 0, comm, stream), ncclInvalidArgument, "outside the window of rank 1");
    FAILS(ncclPutSignal(buffer, -1, ncclFloat, 1, window, 4, 0, 0, 0, comm, stream), ncclInvalidArgument, "outside the window of rank 1");
    FAILS(ncclPutSignal(buffer, 1, ncclFloat, 1, NULL, 0, 0, 0, 0, comm, stream), ncclInvalidArgument, "not registered");
    FAILS(ncclSignal(2, 0, 0, 0, comm, stream), ncclInvalidArgument, "the peer is rank 2");
    FAILS(ncclSignal(1, 3, 0, 0, comm, stream), ncclInvalidArgument, "index is 3");
    FAILS(ncclWaitSignal(1, NULL, comm, stream), ncclInvalidArgument, "null");
    FAILS(outcome(ncclWaitSignal(1, &wait, comm, stream)), ncclRemoteError, "rank 1");
}

/* Each rank puts more than the proxy's buffers hold before it waits. The signal of a put into an earlier window
 * has not been taken, and that window's memory has other contents by now. */
static void long_puts(void) {
    enum { BYTES = 5000003 };
    float *earlier = pieces(1, 0, 0), *fresh = pieces(1, 7, 0);
    unsigned char *source, *buffer, *bytes = malloc(BYTES);
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, earlier, COUNT * sizeof(float), &window, NCCL_WIN_DEFAULT));
    OK(outcome(ncclPutSignal(pieces(1, 1, 0), COUNT, ncclFloat, next, window, 0, 0, 0, 0, comm, stream)));
    meet();
    OK(ncclCommWindowDeregister(comm, window));
    copy(earlier, fresh, COUNT * sizeof(float));

    OK(ncclMemAlloc((void **)&source, BYTES) | ncclMemAlloc((void **)&buffer, BYTES + 1));
    for (int i = 0; i < BYTES; i++) bytes[i] = i % 251 + rank;
    copy(source, bytes, BYTES);
    OK(ncclCommWindowRegister(comm, buffer, BYTES + 1, &window, NCCL_WIN_DEFAULT));
    OK(outcome(ncclPutSignal(source, BYTES, ncclUint8, next, window, 1, 0, 0, 0, comm, stream)));
    meet();
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){2, previous, 0, 0}, comm, stream));
    /* The wait has been enqueued, so it keeps its window. */
    OK(ncclCommWindowDeregister(comm, window));
    copy(bytes, buffer + 1, BYTES);
    for (int i = 0; i < BYTES; i++) REQUIRE(bytes[i] == (unsigned char)(i % 251 + previous));
    REQUIRE(holds(earlier, 1, 7, 0, 1));
    meet();
}

/* Ranks 0 and 2 share a node. */
static void pointers_on_two_nodes(void) {
    ncclWindow_t window;
    void *pointer;
    OK(ncclCommWindowRegister(comm, pieces(1, 10 * rank, 0), COUNT * sizeof(float), &window, NCCL_WIN_DEFAULT));
    for (int peer = 0; peer < size; peer++) {
        OK(ncclGetPeerDevicePointer(window, 0, peer, &pointer));
        REQUIRE(peer % 2 == rank % 2 ? holds(pointer, 1, 10 * peer, 0, 1) : !pointer);
    }
    meet();
}

static void one_sided_without_a_gpu(void) {
    FAILS(ncclSignal(0, 0, 0, 0, comm, stream), ncclInvalidUsage, "one-sided calls need");
    sums_ranks(comm, 2, 1);
}
