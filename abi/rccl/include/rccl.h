/* The first RCCL's thirteen functions, on top of today's interface, which this file includes too.
 *
 * Its releases numbered the types in two ways, so programs must be compiled against this file. One
 * thread may call for each GPU in turn, with no groups: on a GPU no call waits for another rank's. */
#ifndef ALLFOLD_RCCL_H
#define ALLFOLD_RCCL_H

#include <sched.h>

#include "rccl/rccl.h"

typedef ncclComm_t rcclComm_t;
typedef ncclUniqueId rcclUniqueId;

typedef enum {
    rcclSuccess,
    rcclUnhandledHipError,
    rcclSystemError,
    rcclInternalError,
    rcclInvalidDevicePointer,
    rcclInvalidRank,
    rcclUnsupportedDeviceCount,
    rcclDeviceNotFound,
    rcclInvalidDeviceIndex,
    rcclLibWrapperNotSet,
    rcclHipMallocFailed,
    rcclRankMismatch,
    rcclInvalidArgument,
    rcclInvalidArguments = rcclInvalidArgument,
    rcclInvalidType,
    rcclInvalidOperation,
    rccl_NUM_RESULTS
} rcclResult_t;

typedef enum {
    rcclChar = ncclInt8,
    rcclInt8 = ncclInt8,
    rcclUchar = ncclUint8,
    rcclUint8 = ncclUint8,
    rcclInt = ncclInt32,
    rcclInt32 = ncclInt32,
    rcclUint = ncclUint32,
    rcclUint32 = ncclUint32,
    rcclLong = ncclInt64,
    rcclInt64 = ncclInt64,
    rcclUlong = ncclUint64,
    rcclUint64 = ncclUint64,
    rcclHalf = ncclFloat16,
    rcclFloat16 = ncclFloat16,
    rcclFloat = ncclFloat32,
    rcclFloat32 = ncclFloat32,
    rcclDouble = ncclFloat64,
    rcclFloat64 = ncclFloat64,
    rcclShort = 14,
    rcclInt16 = 14,
    rcclUshort = 15,
    rcclUint16 = 15,
    rccl_NUM_TYPES
} rcclDataType_t;

typedef enum { rcclSum = ncclSum, rcclProd = ncclProd, rcclMax = ncclMax, rcclMin = ncclMin, rccl_NUM_OPS } rcclRedOp_t;

/* ncclGetLastError has the details. */
static inline rcclResult_t allfoldOldResult(ncclResult_t result) {
    switch (result) {
    case ncclSuccess:
    case ncclInProgress: return rcclSuccess;
    case ncclUnhandledCudaError: return rcclUnhandledHipError;
    case ncclSystemError:
    case ncclRemoteError: return rcclSystemError;
    case ncclInvalidArgument: return rcclInvalidArgument;
    case ncclInvalidUsage: return rcclRankMismatch;
    default: return rcclInternalError;
    }
}

/* Waits for the start-up that rcclCommInitRank began. If that failed, the next call says so. */
static inline ncclComm_t allfoldStarted(rcclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    while (comm && ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress) sched_yield();
    return comm;
}

static inline const char *rcclGetErrorString(rcclResult_t result) {
    static const char *const names[] = {
        "rcclSuccess", "rcclUnhandledHipError", "rcclSystemError", "rcclInternalError", "rcclInvalidDevicePointer",
        "rcclInvalidRank", "rcclUnsupportedDeviceCount", "rcclDeviceNotFound", "rcclInvalidDeviceIndex",
        "rcclLibWrapperNotSet", "rcclHipMallocFailed", "rcclRankMismatch", "rcclInvalidArgument", "rcclInvalidType",
        "rcclInvalidOperation"};
    return (unsigned)result < rccl_NUM_RESULTS ? names[result] : "unknown result code";
}

static inline rcclResult_t rcclGetUniqueId(rcclUniqueId *id) { return allfoldOldResult(ncclGetUniqueId(id)); }

static inline rcclResult_t rcclCommInitRank(rcclComm_t *comm, int size, rcclUniqueId id, int rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (size < 1) return rcclUnsupportedDeviceCount;
    if (rank < 0 || rank >= size) return rcclInvalidRank;
    return allfoldOldResult(ncclCommInitRankConfig(comm, size, id, rank, &config));
}

static inline rcclResult_t rcclCommInitAll(rcclComm_t *comms, int size, const int *devices) {
    return allfoldOldResult(ncclCommInitAll(comms, size, devices));
}

static inline rcclResult_t rcclCommCuDevice(rcclComm_t comm, int *device) {
    return allfoldOldResult(ncclCommCuDevice(comm, device));
}

static inline rcclResult_t rcclCommUserRank(rcclComm_t comm, int *rank) {
    return allfoldOldResult(ncclCommUserRank(comm, rank));
}

static inline rcclResult_t rcclCommCount(rcclComm_t comm, int *size) { return allfoldOldResult(ncclCommCount(comm, size)); }

static inline rcclResult_t rcclCommDestroy(rcclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    const int starting = comm && ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress;
    return allfoldOldResult(starting ? ncclCommAbort(comm) : ncclCommDestroy(comm));
}

#define ALLFOLD_OLD_CALL(op, call)                                 \
    if (count < 0) return rcclInvalidArgument;                     \
    if ((unsigned)type >= rccl_NUM_TYPES) return rcclInvalidType;  \
    if ((unsigned)op >= rccl_NUM_OPS) return rcclInvalidOperation; \
    return allfoldOldResult(call)

static inline rcclResult_t rcclBcast(void *buffer, int count, rcclDataType_t type, int root, rcclComm_t comm,
                                     hipStream_t stream) {
    ALLFOLD_OLD_CALL(rcclSum, ncclBcast(buffer, (size_t)count, (ncclDataType_t)type, root, allfoldStarted(comm), stream));
}

static inline rcclResult_t rcclAllReduce(const void *send, void *recv, int count, rcclDataType_t type, rcclRedOp_t op,
                                         rcclComm_t comm, hipStream_t stream) {
    ALLFOLD_OLD_CALL(op, ncclAllReduce(send, recv, (size_t)count, (ncclDataType_t)type, (ncclRedOp_t)op,
                                       allfoldStarted(comm), stream));
}

static inline rcclResult_t rcclReduce(const void *send, void *recv, int count, rcclDataType_t type, rcclRedOp_t op,
                                      int root, rcclComm_t comm, hipStream_t stream) {
    ALLFOLD_OLD_CALL(op, ncclReduce(send, recv, (size_t)count, (ncclDataType_t)type, (ncclRedOp_t)op, root,
                                    allfoldStarted(comm), stream));
}

static inline rcclResult_t rcclReduceScatter(const void *send, void *recv, int count, rcclDataType_t type,
                                             rcclRedOp_t op, rcclComm_t comm, hipStream_t stream) {
    ALLFOLD_OLD_CALL(op, ncclReduceScatter(send, recv, (size_t)count, (ncclDataType_t)type, (ncclRedOp_t)op,
                                           allfoldStarted(comm), stream));
}

/* The output comes after the count and the type, unlike in ncclAllGather. */
static inline rcclResult_t rcclAllGather(const void *send, int count, rcclDataType_t type, void *recv, rcclComm_t comm,
                                         hipStream_t stream) {
    ALLFOLD_OLD_CALL(rcclSum, ncclAllGather(send, recv, (size_t)count, (ncclDataType_t)type, allfoldStarted(comm), stream));
}

#undef ALLFOLD_OLD_CALL

#endif
