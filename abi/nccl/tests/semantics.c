/* The semantics of NCCL's interface that are easy to get wrong, through the installed header.
 *
 *   semantics CASE
 *
 * forks its ranks, and exits 0 if they all pass, or else as the first that does not.
 * Buffers are on the GPU if libcuda has one and
 * ALLFOLD_DEVICE is not cpu. With TWO_NODES set, as root, the odd ranks are on another node. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <math.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { COUNT = 3000, MOST = 3 };
static int rank, size;
static ncclComm_t comm;
static cudaStream_t stream;
static struct {
    pthread_barrier_t barrier;
    ncclUniqueId ids[2];
} *shared;

#define REQUIRE(condition)                                                                              \
    do {                                                                                                \
        if (condition) break;                                                                           \
        fprintf(stderr, "rank %d, line %d: %s (%s)\n", rank, __LINE__, #condition, ncclGetLastError(0)); \
        _exit(2);                                                                                       \
    } while (0)
#define OK(call) REQUIRE((call) == ncclSuccess)
#define FAILS(call, code, words) REQUIRE((call) == code && strstr(ncclGetLastError(NULL), words))

/* The few driver calls that the cases need. Without a GPU there is no driver. */
static void *driver;
#ifndef DRIVER /* librccl's tests bring HIP's. */
#define DRIVER_LIBRARY "libcuda.so.1"
#define DRIVER(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)
#endif

static void open_gpu(void) {
    const char *choice = getenv("ALLFOLD_DEVICE");
    void *context;
    int gpus;
    if ((choice && !strcmp(choice, "cpu")) || !(driver = dlopen(DRIVER_LIBRARY, RTLD_NOW))) return;
    REQUIRE(!DRIVER(cuInit, 0) && !DRIVER(cuDeviceGetCount, &gpus));
    REQUIRE(!DRIVER(cuDevicePrimaryCtxRetain, &context, rank % gpus) && !DRIVER(cuCtxSetCurrent, context));
    REQUIRE(!DRIVER(cuStreamCreate, &stream, 1));
}

static void wait_for_stream(void) { REQUIRE(!driver || !DRIVER(cuStreamSynchronize, stream)); }

static void copy(void *to, const void *from, size_t bytes) {
    wait_for_stream();
    if (driver) REQUIRE(!DRIVER(cuMemcpyAsync, to, from, bytes, stream));
    else memcpy(to, from, bytes);
    wait_for_stream();
}

/* Element i of piece p is `first + step * p + i % 7`. */
static float *pieces(int count, float first, float step) {
    float values[MOST * COUNT], *buffer;
    for (int i = 0; i < count * COUNT; i++) values[i] = first + step * (i / COUNT) + i % COUNT % 7;
    OK(ncclMemAlloc((void **)&buffer, sizeof values));
    copy(buffer, values, count * COUNT * sizeof(float));
    return buffer;
}

/* Whether element i of piece p is `first + step * p + slope * (i % 7)`. */
static int holds(const float *buffer, int count, float first, float step, float slope) {
    float values[MOST * COUNT];
    copy(values, buffer, count * COUNT * sizeof(float));
    for (int i = 0; i < count * COUNT; i++)
        if (values[i] != first + step * (i / COUNT) + slope * (i % COUNT % 7)) return 0;
    return 1;
}

static int is_poisoned(const float *buffer) {
    float values[COUNT];
    copy(values, buffer, sizeof values);
    for (int i = 0; i < COUNT; i++)
        if (!isnan(values[i])) return 0;
    return 1;
}

static void meet(void) { pthread_barrier_wait(&shared->barrier); }

static ncclResult_t settled(ncclComm_t polled) {
    ncclResult_t state;
    do OK(ncclCommGetAsyncError(polled, &state));
    while (state == ncclInProgress && !usleep(200));
    return state;
}

/* A host call fails by itself. A GPU call fails later. */
static ncclResult_t outcome(ncclResult_t result) { return result ? result : (wait_for_stream(), settled(comm)); }

static void sums_ranks(ncclComm_t among, int ranks, float sum) {
    float *buffer = pieces(1, rank, 0);
    OK(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, among, stream));
    REQUIRE(holds(buffer, 1, sum, 0, ranks));
    OK(ncclMemFree(buffer));
}

static void collectives(void) {
    float *one = pieces(1, rank, 0), *all = pieces(size, 10 * rank, 1), *out = pieces(size, -1, 0);
    OK(ncclAllReduce(one, out, COUNT, ncclFloat, ncclAvg, comm, stream));
    REQUIRE(holds(out, 1, 1, 0, 1));
    OK(ncclReduce(one, rank == 1 ? out : NULL, COUNT, ncclFloat, ncclMax, 1, comm, stream));
    REQUIRE(rank != 1 || holds(out, 1, 2, 0, 1));
    OK(ncclReduceScatter(all, out, COUNT, ncclFloat, ncclMin, comm, stream));
    REQUIRE(holds(out, 1, rank, 0, 1));
    OK(ncclBroadcast(rank == 2 ? one : NULL, out, COUNT, ncclFloat, 2, comm, stream));
    REQUIRE(holds(out, 1, 2, 0, 1));
    OK(pncclAllGather(one, out, COUNT, ncclFloat, comm, stream));
    REQUIRE(holds(out, size, 0, 1, 1));
    OK(ncclAlltoAll(all, out, COUNT, ncclFloat, comm, stream));
    REQUIRE(holds(out, size, rank, 10, 1));
    OK(ncclGather(one, rank == 0 ? out : NULL, COUNT, ncclFloat, 0, comm, stream));
    REQUIRE(rank != 0 || holds(out, size, 0, 1, 1));
    OK(ncclScatter(rank == 1 ? all : NULL, out, COUNT, ncclFloat, 1, comm, stream));
    REQUIRE(holds(out, 1, 10 + rank, 0, 1));
    OK(ncclBcast(one, COUNT, ncclFloat, 1, comm, stream));
    REQUIRE(holds(one, 1, 1, 0, 1));
    /* Nobody else makes this call. */
    OK(rank ? ncclSuccess : ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, stream));
    sums_ranks(comm, 3, 3);
}

static void groups(void) {
    float *all = pieces(size, 10 * rank, 1), *out = pieces(size, -1, 0), *sum = pieces(1, 1, 0), factor = rank + 1;
    ncclSimInfo_t guess = NCCL_SIM_INFO_INITIALIZER;
    ncclRedOp_t op;
    OK(ncclGroupStart());
    OK(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) OK(ncclRecv(out + peer * COUNT, COUNT, ncclFloat, peer, comm, stream));
    OK(ncclGroupEnd());
    OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat, ncclScalarHostImmediate, comm));
    factor = 0;
    OK(ncclAllReduce(sum, sum, COUNT, ncclFloat, op, comm, stream));
    OK(ncclRedOpDestroy(op, comm));
    /* The null stream joins in. */
    for (int peer = 0; peer < size; peer++) OK(ncclSend(all + peer * COUNT, COUNT, ncclFloat, peer, comm, NULL));
    OK(ncclGroupEnd());
    REQUIRE(holds(out, size, rank, 10, 1) && holds(sum, 1, 6, 0, 6));

    OK(ncclGroupStart());
    OK(ncclAllReduce(sum, sum, COUNT, ncclFloat, ncclSum, comm, stream));
    OK(ncclGroupSimulateEnd(&guess));
    REQUIRE(guess.estimatedTime > 0 && holds(sum, 1, 6, 0, 6));

    /* A scalar in device memory is read late. */
    OK(ncclRedOpCreatePreMulSum(&op, out, ncclFloat, ncclScalarDevice, comm));
    copy(out, &(float){0.5}, sizeof(float));
    OK(ncclAllReduce(sum, sum, COUNT, ncclFloat, op, comm, stream));
    REQUIRE(holds(sum, 1, 9, 0, 9));
}

static void bad_arguments(void) {
    float *buffer = pieces(1, 0, 0), stranger[4] = {0};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t child;
    ncclRedOp_t op;
    int version;
    FAILS(ncclAllReduce(buffer, buffer, 1, (ncclDataType_t)12, ncclSum, comm, stream), ncclInvalidArgument, "12 is not a data type");
    FAILS(ncclAllReduce(buffer, buffer, 0, ncclFloat, (ncclRedOp_t)9, comm, stream), ncclInvalidArgument, "9 is not an operator");
    FAILS(ncclAllReduce(NULL, buffer, 1, ncclFloat, ncclSum, comm, stream), ncclInvalidArgument, "send buffer is null");
    FAILS(ncclAllGather(buffer, buffer, SIZE_MAX, ncclFloat, comm, stream), ncclInvalidArgument, "cannot exist");
    FAILS(ncclBcast(buffer, 0, ncclFloat, 3, comm, stream), ncclInvalidArgument, "root is rank 3");
    FAILS(ncclSend(buffer, 1, ncclFloat, -1, comm, stream), ncclInvalidArgument, "peer is -1");
    FAILS(ncclSend(buffer, 1, ncclFloat, rank, comm, stream), ncclInvalidUsage, "itself");
    FAILS(ncclCommCount(NULL, &version), ncclInvalidArgument, "is null");
    FAILS(ncclCommCount((ncclComm_t)stranger, &version), ncclInvalidArgument, "not one of allfold's");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
    FAILS(ncclMemFree(stranger), ncclInvalidArgument, "not from ncclMemAlloc");
    FAILS(ncclCommInitRank(&child, 2, (ncclUniqueId){{0}}, 0), ncclInvalidArgument, "not a unique id");
    FAILS(ncclCommInitRank(&child, 2, shared->ids[0], 2), ncclInvalidArgument, "no rank 2");
    config.magic++;
    FAILS(ncclCommSplit(comm, 0, 0, &child, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
    OK(ncclRedOpCreatePreMulSum(&op, stranger, ncclFloat, ncclScalarHostImmediate, comm));
    FAILS(ncclAllReduce(buffer, buffer, 1, ncclInt, op, comm, stream), ncclInvalidArgument, "made for f32");
    FAILS(ncclRedOpDestroy(ncclSum, comm), ncclInvalidArgument, "not an operator");
    FAILS(((int (*)(void))dlsym(RTLD_DEFAULT, "ncclDevCommCreate"))(), ncclInvalidUsage, "does not support");

    /* One bad call spoils its group, and nothing else. */
    OK(ncclGroupStart());
    OK(ncclRecv(buffer, 1, ncclFloat, (rank + 1) % size, comm, stream));
    FAILS(ncclRecv(buffer, 1, ncclFloat, 7, comm, stream), ncclInvalidArgument, "peer is rank 7");
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "peer is rank 7");
    sums_ranks(comm, 3, 3);
    OK(ncclCommDestroy(NULL) | ncclCommAbort(NULL) | ncclGetVersion(&version));
    REQUIRE(version >= 22809 && *ncclGetErrorString((ncclResult_t)99));
}

static void split_and_shrink(void) {
    ncclConfig_t old = NCCL_CONFIG_INITIALIZER;
    ncclComm_t child;
    int number, excluded = 1;
    /* NCCL 2.14 had no maxCTAs. */
    old.size = 24, old.version = 21400, old.maxCTAs = -5;
    OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rank, &child, &old));
    REQUIRE(!child == (rank == 1));
    if (rank == 1) return;
    OK(ncclCommUserRank(child, &number));
    REQUIRE(number == (rank == 0));
    sums_ranks(child, 2, 2);
    OK(ncclCommDestroy(child));
    FAILS(ncclCommCount(child, &number), ncclInvalidArgument, "destroyed");
    OK(ncclCommShrink(comm, &excluded, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
    sums_ranks(child, 2, 2);
    OK(ncclCommDestroy(child));
}

/* No handle is given out twice, and none keeps memory. */
static void many_communicators(void) {
    enum { WARM_UP = 2000, MANY = 100000 };
    ncclComm_t first, child;
    size_t before = 0;
    int number;
    OK(ncclCommSplit(comm, 0, 0, &first, NULL));
    sums_ranks(first, 1, 0);
    OK(ncclCommDestroy(first));
    FAILS(ncclBcast(&number, 1, ncclInt, 0, first, stream), ncclInvalidArgument, "destroyed");
    for (int made = 0; made < WARM_UP + MANY; made++) {
        if (made == WARM_UP) before = mallinfo2().uordblks;
        OK(ncclCommSplit(comm, 0, 0, &child, NULL));
        REQUIRE(child != first);
        OK(ncclBcast(&number, 1, ncclInt, 0, child, stream));
        OK(made % 2 ? ncclCommAbort(child) : ncclCommDestroy(child));
    }
    REQUIRE(mallinfo2().uordblks < before + MANY);
    FAILS(ncclBcast(&number, 1, ncclInt, 0, first, stream), ncclInvalidArgument, "destroyed");
    FAILS(ncclCommDestroy(child), ncclInvalidArgument, "destroyed");
    OK(ncclCommAbort(child));
}

static void non_blocking(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t parent, child, lonely;
    ncclUniqueId id;
    config.blocking = 0, config.maxCTAs = 2;
    meet();
    if (rank < 2) OK(ncclGetUniqueId(&shared->ids[rank]));
    meet();
    /* The others start only once rank 0's call has returned. */
    if (rank > 0) meet();
    REQUIRE(ncclCommInitRankScalable(&parent, size, rank, 2, shared->ids, &config) == ncclInProgress);
    if (rank == 0) meet();
    OK(settled(parent));
    REQUIRE(ncclCommSplit(parent, 0, 0, &child, NULL) == ncclInProgress);
    OK(settled(parent));
    sums_ranks(child, 3, 3);
    REQUIRE(ncclCommFinalize(child) == ncclInProgress);
    OK(settled(child) | ncclCommDestroy(child) | ncclCommDestroy(parent));

    OK(ncclGetUniqueId(&id));
    REQUIRE(ncclCommInitRankConfig(&lonely, 2, id, 0, &config) == ncclInProgress);
    FAILS(ncclBcast(&id, 1, ncclChar, 0, lonely, stream), ncclInvalidUsage, "still starting");
    OK(ncclCommAbort(lonely));
}

static void one_thread_drives_all(void) {
    ncclComm_t comms[MOST];
    ncclWindow_t windows[MOST];
    float *buffers[MOST];
    OK(ncclCommInitAll(comms, MOST, (int[MOST]){0}));
    for (int r = 0; r < MOST; r++) buffers[r] = pieces(2, r, 0);
    OK(ncclGroupStart());
    for (int r = 0; r < MOST; r++) OK(ncclCommWindowRegister(comms[r], buffers[r], 4 * COUNT, &windows[r], 0));
    OK(ncclGroupEnd());
    /* Every rank has the same stream. */
    OK(ncclGroupStart());
    for (int r = 0; r < MOST; r++) {
        OK(ncclAllReduce(buffers[r], buffers[r], COUNT, ncclFloat, ncclSum, comms[r], stream));
        OK(ncclSend(buffers[r] + COUNT, COUNT, ncclFloat, (r + 1) % MOST, comms[r], stream));
        OK(ncclRecv(buffers[r] + 2 * COUNT, COUNT, ncclFloat, (r + 2) % MOST, comms[r], stream));
    }
    OK(ncclGroupEnd());
    for (int r = 0; r < MOST; r++) {
        REQUIRE(holds(buffers[r], 1, 3, 0, 3) && holds(buffers[r] + 2 * COUNT, 1, (r + 2) % MOST, 0, 1));
        OK(ncclCommWindowDeregister(comms[r], windows[r]));
        OK(ncclCommDestroy(comms[r]));
    }
}

static void death(void) {
    float *buffer = pieces(1, 0, 0);
    ncclComm_t child;
    ncclWindow_t window;
    void *registration;
    int excluded = 2;
    OK(ncclCommRegister(comm, buffer, 4 * COUNT, &registration));
    OK(ncclCommWindowRegister(comm, buffer, 4 * COUNT, &window, NCCL_WIN_COLL_SYMMETRIC));
    meet();
    if (rank == 2) _exit(0);
    FAILS(outcome(ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comm, stream)), ncclRemoteError, "rank 2");
    OK(ncclCommDeregister(comm, registration) | ncclCommWindowDeregister(comm, window));
    OK(ncclCommShrink(comm, &excluded, 1, &child, NULL, NCCL_SHRINK_ABORT));
    sums_ranks(child, 2, 1);
    OK(ncclCommDestroy(child));
}

static void disagreement(void) {
    float *buffer = pieces(1, 0, 0);
    ncclResult_t result = ncclAllReduce(buffer, buffer, COUNT, ncclFloat, rank ? ncclMax : ncclSum, comm, stream);
    FAILS(outcome(result), ncclInvalidUsage, "max");
}

static void *abort_soon(void *victim) {
    usleep(200000);
    OK(ncclCommAbort(victim));
    return NULL;
}

/* Rank 1 never makes the call. */
static void abort_from_a_watchdog(void) {
    float *buffer = pieces(1, 0, 0);
    pthread_t watchdog;
    if (rank == 0) {
        pthread_create(&watchdog, NULL, abort_soon, comm);
        ncclResult_t result = ncclAllReduce(buffer, buffer, COUNT, ncclFloat, ncclSum, comm, stream);
        REQUIRE(result == (driver ? ncclSuccess : ncclRemoteError));
        wait_for_stream();
        pthread_join(watchdog, NULL);
        comm = NULL;
    }
    meet();
    if (rank == 1) FAILS(settled(comm), ncclRemoteError, "rank 0 aborted");
}

/* Rank 1 never joins the smaller communicator. */
static void abort_a_shrink(void) {
    int excluded = 2;
    ncclComm_t child;
    pthread_t watchdog;
    meet();
    if (rank == 0) {
        pthread_create(&watchdog, NULL, abort_soon, comm);
        FAILS(ncclCommShrink(comm, &excluded, 1, &child, NULL, NCCL_SHRINK_DEFAULT), ncclRemoteError, "aborted");
        pthread_join(watchdog, NULL);
        comm = NULL;
    }
    meet();
}

static void use_groups(void) {
    OK(ncclGroupStart() | ncclGroupEnd());
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group has been started");
}

/* C++ programs destroy their communicators in groups, in the destructors of statics. */
static void groups_at_exit(void) {
    use_groups();
    atexit(use_groups);
}

/* Rank 0 exits without destroying the communicator, while its proxy thread still has the end of a message. */
static void exit_after_a_send(void) {
    enum { BYTES = 400000 };
    static char bytes[BYTES];
    char *buffer;
    OK(ncclMemAlloc((void **)&buffer, BYTES));
    copy(buffer, memset(bytes, 5 + rank, BYTES), BYTES);
    if (rank == 0) OK(outcome(ncclSend(buffer, BYTES, ncclChar, 1, comm, stream)));
    meet();
    if (rank == 0) exit(0);
    usleep(300000);
    OK(outcome(ncclRecv(buffer, BYTES, ncclChar, 0, comm, stream)));
    copy(bytes, buffer, BYTES);
    REQUIRE(bytes[0] == 5 && bytes[BYTES - 1] == 5);
}

/* Short collectives share launches, though rank 1 makes them one by one. The last needs the result of the one before. */
static void grouped_collectives(void) {
    enum { CALLS = 48 };
    float *inputs[CALLS], *outputs[CALLS];
    void *graph, *instance;
    size_t nodes;
    for (int i = 0; i < CALLS; i++) inputs[i] = pieces(size, rank + i, 0), outputs[i] = pieces(size, -1, 0);
    REQUIRE(!DRIVER(cuStreamBeginCapture_v2, stream, 0));
    if (rank != 1) OK(ncclGroupStart());
    for (int i = 0; i < CALLS; i += 4) {
        OK(ncclAllReduce(inputs[i], outputs[i], COUNT, ncclFloat, ncclSum, comm, stream));
        OK(ncclAllGather(inputs[i + 1], outputs[i + 1], COUNT, ncclFloat, comm, stream));
        OK(ncclBroadcast(inputs[i + 2], outputs[i + 2], COUNT, ncclFloat, i % size, comm, stream));
        OK(ncclReduceScatter(inputs[i + 3], outputs[i + 3], COUNT, ncclFloat, ncclSum, comm, stream));
    }
    OK(ncclAllReduce(outputs[CALLS - 1], inputs[0], COUNT, ncclFloat, ncclSum, comm, stream));
    if (rank != 1) OK(ncclGroupEnd());
    REQUIRE(!DRIVER(cuStreamEndCapture, stream, &graph) && !DRIVER(cuGraphGetNodes, graph, NULL, &nodes));
    REQUIRE(rank == 1 ? nodes > CALLS : nodes < CALLS / 4);
    REQUIRE(!DRIVER(cuGraphInstantiateWithFlags, &instance, graph, 0ULL) && !DRIVER(cuGraphLaunch, instance, stream));
    for (int i = 0; i < CALLS; i += 4) {
        REQUIRE(holds(outputs[i], 1, 3 + 3 * i, 0, 3) && holds(outputs[i + 1], size, i + 1, 1, 1));
        REQUIRE(holds(outputs[i + 2], 1, i % size + i + 2, 0, 1) && holds(outputs[i + 3], 1, 3 + 3 * (i + 3), 0, 3));
    }
    REQUIRE(holds(inputs[0], 1, 9 * CALLS, 0, 9));
}

/* A rank that aborts with nothing under way has only left, and what it sent still arrives. */
static void abort_at_exit(void) {
    float *buffer = pieces(1, rank, 0);
    if (rank == 0) {
        OK(outcome(ncclSend(buffer, 7, ncclFloat, 1, comm, stream)) | ncclCommAbort(comm));
        comm = NULL;
    }
    meet();
    if (rank == 0) return;
    float first;
    OK(outcome(ncclRecv(buffer, 7, ncclFloat, 0, comm, stream)));
    copy(&first, buffer, sizeof first);
    REQUIRE(first == 0);
    FAILS(outcome(ncclRecv(buffer, 7, ncclFloat, 0, comm, stream)), ncclRemoteError, "rank 0");
}

static void device_memory(void) {
    size_t before, after, total;
    uint64_t held;
    ncclComm_t child;
    sums_ranks(comm, 1, 0);
    if (!driver) return;
    REQUIRE(!DRIVER(cuMemGetInfo_v2, &before, &total));
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    REQUIRE(!DRIVER(cuMemGetInfo_v2, &after, &total) && before - after <= 64 << 20);
    /* The driver rounds each allocation up to whole pages. */
    OK(ncclCommMemStats(child, ncclStatGpuMemTotal, &held));
    REQUIRE(held <= before - after && before - after < held + (6 << 20));
    OK(ncclCommDestroy(child));
    REQUIRE(!DRIVER(cuMemGetInfo_v2, &after, &total) && after >= before);
}

/* On host memory a root only sends, so no call before ncclCommDestroy can tell it. */
static void every_rank_is_root(void) {
    char byte = 0;
    OK(ncclBroadcast(&byte, &byte, 1, ncclChar, rank, comm, NULL));
    FAILS(ncclCommDestroy(comm), ncclInvalidUsage, "root of call 1 (broadcast): rank 0 has 0, rank 1 has 1");
    comm = NULL;
}

/* The same on GPUs of two nodes, with a long call that has run before from either root. */
static void every_gpu_is_root(void) {
    enum { FLOATS = 1 << 16 };
    float *buffer;
    OK(ncclMemAlloc((void **)&buffer, FLOATS * sizeof(float)));
    for (int root = 0; root < 2; root++) OK(outcome(ncclBroadcast(buffer, buffer, FLOATS, ncclFloat, root, comm, stream)));
    OK(outcome(ncclBroadcast(buffer, buffer, FLOATS, ncclFloat, rank, comm, stream)));
    meet();
    FAILS(ncclCommDestroy(comm), ncclInvalidUsage, "root of call 3 (broadcast): rank 0 has 0, rank 1 has 1");
    comm = NULL;
}

static void one_rank_refuses_a_setting(void) {
    ncclComm_t second;
    if (rank == 0) OK(ncclGetUniqueId(&shared->ids[1]));
    meet();
    if (rank == 1) setenv("ALLFOLD_DEVICE", "tpu", 1);
    if (rank == 2) usleep(200000); /* The id's maker must not have exited by then. */
    FAILS(ncclCommInitRank(&second, size, shared->ids[1], rank), ncclInvalidArgument, "ALLFOLD_DEVICE is \"tpu\"");
}

#include "failed_calls.h"
#include "one_sided.h"
#include "properties.h"
#include "recovery.h"
#include "windows.h"

#define CASE(name, ranks) {#name, name, ranks}
static const struct {
    const char *name;
    void (*run)(void);
    int ranks;
} cases[] = {
    CASE(collectives, 3),   CASE(groups, 3),        CASE(bad_arguments, 3),         CASE(split_and_shrink, 3),
    CASE(non_blocking, 3),  CASE(death, 3),         CASE(one_thread_drives_all, 1), CASE(disagreement, 2),
    CASE(abort_at_exit, 2), CASE(exit_after_a_send, 2), CASE(grouped_collectives, 3), CASE(device_memory, 1), CASE(abort_from_a_watchdog, 2), CASE(abort_a_shrink, 3),
    CASE(groups_at_exit, 1), CASE(every_gpu_is_root, 2), CASE(every_rank_is_root, 2), CASE(one_rank_refuses_a_setting, 3),
    CASE(many_communicators, 1),
    /* failed_calls.h */
    CASE(exit_unaware, 2), CASE(exit_unaware_after_destroying, 2), CASE(exit_aware, 2), CASE(exit_after_aborting, 2),
    CASE(exit_after_shrinking, 2), CASE(exit_after_revoking, 2),
    CASE(exit_with_no_failed_call, 2), CASE(replay_unaware, 2), CASE(replay_aware, 2),
    CASE(failed_group, 2), CASE(runtime_without_a_gpu, 0),
    /* one_sided.h */
    CASE(puts_and_signals, 3), CASE(one_sided_errors, 2), CASE(long_puts, 3), CASE(pointers_on_two_nodes, 3),
    CASE(one_sided_without_a_gpu, 2),
    /* properties.h */
    CASE(suspend_and_resume, 2), CASE(properties, 2),
    /* recovery.h */
    CASE(revoke_and_split, 3), CASE(shrink_and_grow, 3), CASE(abort_a_grow, 2),
    /* windows.h */
    CASE(abort_with_a_window, 2), CASE(window_in_a_capture, 2), CASE(window_pointers, 3),
};

int main(int argc, char **argv) {
    size_t chosen = 0;
    while (chosen < sizeof cases / sizeof *cases && argc == 2 && strcmp(argv[1], cases[chosen].name)) chosen++;
    REQUIRE(argc == 2 && chosen < sizeof cases / sizeof *cases);
    size = cases[chosen].ranks;
    if (size == 0) return cases[chosen].run(), 0;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &between_processes, size);
    pid_t children[MOST];
    for (rank = 0; rank < size; rank++) {
        if ((children[rank] = fork())) continue;
        alarm(200);
        if (getenv("TWO_NODES")) REQUIRE(!unshare(CLONE_NEWUTS) && !sethostname(rank % 2 ? "node1.test" : "node0.test", 10));
        open_gpu();
        if (rank == 0) OK(ncclGetUniqueId(&shared->ids[0]));
        meet();
        OK(ncclCommInitRank(&comm, size, shared->ids[0], rank));
        cases[chosen].run();
        OK(ncclCommDestroy(comm));
        exit(0);
    }
    for (int left = size, status; left; left--) {
        const pid_t ended = wait(&status);
        for (int r = 0; r < size; r++) {
            if (children[r] == ended) children[r] = 0;
            if (status && children[r]) kill(children[r], SIGKILL);
        }
        if (status) return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return 0;
}
