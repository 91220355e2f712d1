/* NCCL's C interface, as allfold serves it.
 *
 * On a GPU, buffers are device memory, and a call returns once its work is on the stream. With no GPU,
 * or with ALLFOLD_DEVICE=cpu, buffers are host memory, the stream is ignored, and a call (or the
 * outermost group) is complete when it returns.
 *
 * A GPU call that fails leaves NaN in its output, or all bits set for integers. A process that is never
 * given the error ends with status 1: at exit, or when it still replays graphs 10 s later. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* rccl/rccl.h names HIP's stream type before it includes this file. */
#ifndef ALLFOLD_STREAM
#define ALLFOLD_STREAM cudaStream_t
#if __has_include(<cuda_runtime.h>) && __has_include(<cuda_fp16.h>)
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#ifdef __cplusplus
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st *cudaStream_t;
#endif
#endif

/* Programs that see 2.28 here include nccl_device.h, NCCL's device-side API, which allfold lacks.
 * ncclGetVersion gives the level of the host functions. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_SUFFIX "+allfold"
#define NCCL_VERSION_CODE 22707
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4, /* The communicator stays usable. */
    ncclInvalidUsage = 5,    /* Also: ranks disagree on a call, or a function is not supported. */
    ncclRemoteError = 6,     /* A rank died, left, aborted, or was later than ALLFOLD_TIMEOUT. */
    ncclInProgress = 7,
    ncclNumResults = 8
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclChar = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclInt = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclHalf = 6,
    ncclFloat32 = 7,
    ncclFloat = 7,
    ncclFloat64 = 8,
    ncclDouble = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12
} ncclDataType_t;

/* ncclRedOpCreatePreMulSum gives out the numbers from ncclNumOps up. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

typedef enum {
    ncclStatGpuMemSuspend = 0,   /* The bytes that suspending frees: none. */
    ncclStatGpuMemSuspended = 1, /* 1 while the communicator is suspended, and otherwise 0. */
    ncclStatGpuMemPersist = 2,   /* The bytes that it keeps. */
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT -1.0f
#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1

/* Start from NCCL_CONFIG_INITIALIZER. Only `blocking` and `maxCTAs` have an effect. */
typedef struct ncclConfig_v22700 {
    size_t size;
    unsigned int magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                      \
    {sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
     INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN}

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic, version;
    float estimatedTime; /* Microseconds: a rough guide. */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* Each function also has a name with a `p` in front, for profilers that take over the first. */
#define ALLFOLD_FUNCTION(name, parameters) \
    ncclResult_t name parameters;          \
    ncclResult_t p##name parameters

/* Errors. The last error is the whole process's, and its text lasts until this thread asks again. */
const char *ncclGetErrorString(ncclResult_t result);
const char *pncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t comm);
const char *pncclGetLastError(ncclComm_t comm);
ALLFOLD_FUNCTION(ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t *asyncError));

/* Start-up. One rank makes an id and passes it to the others. Each then joins, on its current GPU. */
ALLFOLD_FUNCTION(ncclGetVersion, (int *version));
ALLFOLD_FUNCTION(ncclGetUniqueId, (ncclUniqueId *id));
ALLFOLD_FUNCTION(ncclCommInitRank, (ncclComm_t *comm, int size, ncclUniqueId id, int rank));
ALLFOLD_FUNCTION(ncclCommInitRankConfig, (ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config));
ALLFOLD_FUNCTION(ncclCommInitRankScalable,
                 (ncclComm_t *comm, int size, int rank, int idCount, ncclUniqueId *ids, ncclConfig_t *config));
/* All ranks in this process. `devices` may repeat a GPU; NULL means 0, 1, 2 and so on. */
ALLFOLD_FUNCTION(ncclCommInitAll, (ncclComm_t *comms, int size, const int *devices));
/* Every rank calls it. Those of one colour form a communicator, ordered by key and then by rank. */
ALLFOLD_FUNCTION(ncclCommSplit, (ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config));
/* Every rank but the excluded calls it. It works after a failure too. */
ALLFOLD_FUNCTION(ncclCommShrink,
                 (ncclComm_t comm, int *excluded, int excludedCount, ncclComm_t *child, ncclConfig_t *config, int flags));
/* Ends every rank's calls. Afterwards the communicator can only be split, shrunk, destroyed or aborted. */
ALLFOLD_FUNCTION(ncclCommRevoke, (ncclComm_t comm, int flags));
/* An id for one ncclCommGrow. */
ALLFOLD_FUNCTION(ncclCommGetUniqueId, (ncclComm_t comm, ncclUniqueId *id));
/* Every rank of `comm` passes -1 as its rank, and at least one passes the id. Each new rank passes a null `comm`, the
 * id, and a rank from the size of `comm` upwards. */
ALLFOLD_FUNCTION(ncclCommGrow,
                 (ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *grown, ncclConfig_t *config));
ALLFOLD_FUNCTION(ncclCommCount, (const ncclComm_t comm, int *size));
ALLFOLD_FUNCTION(ncclCommUserRank, (const ncclComm_t comm, int *rank));
ALLFOLD_FUNCTION(ncclCommCuDevice, (const ncclComm_t comm, int *device));

/* Finalize waits for this rank's work. Destroy does too, and frees. Abort ends the work instead, and
 * may be called while other threads are inside calls. */
ALLFOLD_FUNCTION(ncclCommFinalize, (ncclComm_t comm));
ALLFOLD_FUNCTION(ncclCommDestroy, (ncclComm_t comm));
ALLFOLD_FUNCTION(ncclCommAbort, (ncclComm_t comm));

/* A communicator holds little device memory, and keeps it while it is suspended. */
ALLFOLD_FUNCTION(ncclCommSuspend, (ncclComm_t comm, int flags));
ALLFOLD_FUNCTION(ncclCommResume, (ncclComm_t comm));
ALLFOLD_FUNCTION(ncclCommMemStats, (ncclComm_t comm, ncclCommMemStat_t statistic, uint64_t *value));

/* Groups nest, and nothing starts before the outermost end. Their sends and receives progress together. */
ALLFOLD_FUNCTION(ncclGroupStart, (void));
ALLFOLD_FUNCTION(ncclGroupEnd, (void));
/* Ends a group without running its communication. */
ALLFOLD_FUNCTION(ncclGroupSimulateEnd, (ncclSimInfo_t *info));

/* Collectives. `count` is the number of elements in one rank's piece. Buffers that only the root uses
 * may be NULL elsewhere. A call is in place if the smaller buffer is this rank's piece of the larger. */
ALLFOLD_FUNCTION(ncclAllReduce, (const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclReduce, (const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              int root, ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclReduceScatter, (const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclBroadcast, (const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclBcast,
                 (void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclAllGather, (const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclAlltoAll, (const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclGather, (const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclScatter, (const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, ALLFOLD_STREAM stream));

/* Messages between two ranks arrive in order. A send to oneself needs its receive in the same group. */
ALLFOLD_FUNCTION(ncclSend,
                 (const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclRecv,
                 (void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, ALLFOLD_STREAM stream));

/* A sum for which each rank first multiplies its input by its own scalar. A host scalar is read now,
 * and a device scalar when a collective runs. */
ALLFOLD_FUNCTION(ncclRedOpCreatePreMulSum,
                 (ncclRedOp_t *op, void *scalar, ncclDataType_t type, ncclScalarResidence_t residence, ncclComm_t comm));
ALLFOLD_FUNCTION(ncclRedOpDestroy, (ncclRedOp_t op, ncclComm_t comm));

/* Memory. Every rank registers a window together, and peers then read and write it directly: in each
 * call either all ranks' buffers lie in windows or none does. ncclCommRegister changes nothing. */
ALLFOLD_FUNCTION(ncclMemAlloc, (void **pointer, size_t bytes));
ALLFOLD_FUNCTION(ncclMemFree, (void *pointer));
ALLFOLD_FUNCTION(ncclCommWindowRegister, (ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags));
ALLFOLD_FUNCTION(ncclCommWindowDeregister, (ncclComm_t comm, ncclWindow_t window));
/* Where this rank's kernels find `offset` in the window of `peer`. NULL if that is on another node. */
ALLFOLD_FUNCTION(ncclGetPeerDevicePointer, (ncclWindow_t window, size_t offset, int peer, void **pointer));
/* The buffer that this rank has registered. */
ALLFOLD_FUNCTION(ncclWinGetUserPtr, (ncclComm_t comm, ncclWindow_t window, void **pointer));
ALLFOLD_FUNCTION(ncclCommRegister, (const ncclComm_t comm, void *buffer, size_t bytes, void **handle));
ALLFOLD_FUNCTION(ncclCommDeregister, (const ncclComm_t comm, void *handle));

/* One-sided calls. ncclPutSignal copies into the window of `peer`, and then sends it one signal. ncclWaitSignal
 * holds the stream until `opCnt` more signals have arrived from each `peer`, with their data. `sigIdx`, `ctx` and
 * `flags` must be 0. Within a single node they need NVIDIA GPUs. */
typedef struct {
    int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;
ALLFOLD_FUNCTION(ncclPutSignal, (const void *buffer, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                                 size_t offset, int sigIdx, int ctx, unsigned flags, ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclSignal, (int peer, int sigIdx, int ctx, unsigned flags, ncclComm_t comm, ALLFOLD_STREAM stream));
ALLFOLD_FUNCTION(ncclWaitSignal, (int count, ncclWaitSignalDesc_t *descriptors, ncclComm_t comm, ALLFOLD_STREAM stream));

#ifdef __cplusplus
}
#endif

#endif
