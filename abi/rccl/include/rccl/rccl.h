/* RCCL's C interface, as allfold serves it: NCCL's with HIP's streams, and a few more calls. */
#ifndef ALLFOLD_RCCL_RCCL_H
#define ALLFOLD_RCCL_RCCL_H

#if __has_include(<hip/hip_runtime_api.h>) && (defined(__HIP_PLATFORM_AMD__) || defined(__HIP__))
#include <hip/hip_runtime_api.h>
#else
typedef struct ihipStream_t *hipStream_t;
#endif

#define ALLFOLD_STREAM hipStream_t
#include "../nccl.h"

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1

/* ROCm 6's names. */
#define ncclFp8E4M3 ncclFloat8e4m3
#define ncclFp8E5M2 ncclFloat8e5m2

#ifdef __cplusplus
extern "C" {
#endif

ALLFOLD_FUNCTION(ncclAllToAll,
                 (const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm, hipStream_t stream));
/* Each list has an entry for each rank, in elements. The second name is the older. */
ALLFOLD_FUNCTION(ncclAlltoAllv, (const void *send, const size_t sendCounts[], const size_t sendOffsets[], void *recv,
                                 const size_t recvCounts[], const size_t recvOffsets[], ncclDataType_t type,
                                 ncclComm_t comm, hipStream_t stream));
ALLFOLD_FUNCTION(ncclAllToAllv, (const void *send, const size_t sendCounts[], const size_t sendOffsets[], void *recv,
                                 const size_t recvCounts[], const size_t recvOffsets[], ncclDataType_t type,
                                 ncclComm_t comm, hipStream_t stream));

#ifdef __cplusplus
}

extern "C++" {
#include <string>
#include <unordered_map>

/* It succeeds, and adds nothing: `allfold status` shows what a job is doing. */
#define NCCL_COMM_DUMP
ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string> &map);
}
#endif

#endif
