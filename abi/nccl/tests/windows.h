/* Cases of semantics.c: windows on a GPU, as PyTorch, vLLM and SGLang use them. */

/* Enough for a collective to go straight between windows. */
enum { WINDOW_COUNT = 1 << 17, WINDOW_BYTES = 4 * WINDOW_COUNT };

static float *new_window(ncclWindow_t *window) {
    float *buffer;
    OK(ncclMemAlloc((void **)&buffer, WINDOW_BYTES));
    OK(ncclCommWindowRegister(comm, buffer, WINDOW_BYTES, window, NCCL_WIN_COLL_SYMMETRIC));
    return buffer;
}

/* PyTorch's abort deregisters first. Rank 1 lives, but never makes the call. */
static void abort_with_a_window(void) {
    ncclWindow_t window;
    float *buffer = new_window(&window);
    if (rank == 0) {
        OK(ncclAllReduce(buffer, buffer, WINDOW_COUNT, ncclFloat, ncclSum, comm, stream));
        OK(ncclCommWindowDeregister(comm, window));
        OK(settled(comm));
        OK(ncclCommAbort(comm));
        REQUIRE(is_poisoned(buffer) && is_poisoned(buffer + WINDOW_COUNT - COUNT));
        comm = NULL;
    }
    meet();
    if (rank == 1) FAILS(settled(comm), ncclRemoteError, "rank 0 aborted");
}

/* The capture is in global mode, in which no thread may wait or allocate unless it says so. */
static void window_in_a_capture(void) {
    float *source = pieces(1, rank, 0), *buffer;
    ncclWindow_t window, spare;
    void *graph, *instance;
    sums_ranks(comm, 2, 1);
    REQUIRE(!DRIVER(cuStreamBeginCapture_v2, stream, 0));
    OK(ncclAllReduce(source, source, COUNT, ncclFloat, ncclSum, comm, stream));
    buffer = new_window(&spare);
    OK(ncclCommWindowDeregister(comm, spare) | ncclMemFree(buffer));
    buffer = new_window(&window);
    REQUIRE(!DRIVER(cuMemcpyAsync, buffer, source, COUNT * sizeof(float), stream));
    OK(ncclAllReduce(buffer, buffer, WINDOW_COUNT, ncclFloat, ncclSum, comm, stream));
    REQUIRE(!DRIVER(cuStreamEndCapture, stream, &graph) && !DRIVER(cuGraphInstantiateWithFlags, &instance, graph, 0ULL));
    REQUIRE(!DRIVER(cuGraphLaunch, instance, stream) && holds(buffer, 1, 2, 0, 4));
    REQUIRE(!DRIVER(cuGraphLaunch, instance, stream) && holds(buffer, 1, 4, 0, 8));
}

/* The start of what a handle points to, which NCCL's inline device functions read. */
struct Descriptor {
    void *winHost;
    char *lsaFlatBase;
    int lsaRank, worldRank;
    uint32_t stride4G;
};

static void window_pointers(void) {
    float *buffer = pieces(3, 10 * rank, 1), *plain;
    ncclWindow_t window, second;
    struct Descriptor descriptor;
    void *pointer;
    /* A window need not begin its allocation. */
    OK(ncclCommWindowRegister(comm, buffer + COUNT, 8 * COUNT, &window, NCCL_WIN_COLL_SYMMETRIC));
    REQUIRE(!DRIVER(cuMemAlloc_v2, &plain, COUNT * sizeof(float)));
    copy(plain, buffer, COUNT * sizeof(float));
    OK(ncclCommWindowRegister(comm, plain, 4 * COUNT, &second, NCCL_WIN_DEFAULT));
    copy(&descriptor, window, sizeof descriptor);
    REQUIRE(descriptor.lsaRank == rank && descriptor.worldRank == rank);
    for (int peer = 0; peer < size; peer++) {
        REQUIRE(holds((float *)(descriptor.lsaFlatBase + ((size_t)peer * descriptor.stride4G << 32)), 2, 10 * peer + 1, 1, 1));
        OK(ncclGetPeerDevicePointer(window, 4 * COUNT, peer, &pointer));
        REQUIRE(holds(pointer, 1, 10 * peer + 2, 0, 1));
        OK(ncclGetPeerDevicePointer(second, 0, peer, &pointer));
        REQUIRE(holds(pointer, 1, 10 * peer, 0, 1));
    }
    FAILS(ncclGetPeerDevicePointer(window, 8 * COUNT, 0, &pointer), ncclInvalidArgument, "outside");
    FAILS(ncclGetPeerDevicePointer(window, 0, size, &pointer), ncclInvalidArgument, "peer is rank 3");

    /* A rank may free its buffer while slower ranks still have it mapped. */
    OK(ncclGetPeerDevicePointer(window, 0, 0, &pointer));
    if (rank == 0) OK(ncclCommWindowDeregister(comm, window) | ncclMemFree(buffer));
    meet();
    if (rank > 0) REQUIRE(holds(pointer, 1, 1, 0, 1));
    if (rank == 0) FAILS(ncclGetPeerDevicePointer(window, 0, 0, &pointer), ncclInvalidArgument, "not a window");
    if (rank == 0) FAILS(ncclCommWindowDeregister(comm, window), ncclInvalidArgument, "not registered");
    meet();
}
