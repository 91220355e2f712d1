// The public types and constants, and which compiler is at work.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
#define ALLFOLD_HAS_HOST 0
#if !defined(HIP_VERSION_MAJOR) || HIP_VERSION_MAJOR >= 7
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
#endif
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef long ptrdiff_t;
#else
#define ALLFOLD_HAS_HOST 1
#include <stddef.h>
#include <stdint.h>

#include <array>
#if defined(__HIP__) || (defined(__HIP_PLATFORM_AMD__) && __has_include(<hip/hip_runtime.h>))
#include <hip/hip_runtime.h>
#if defined(__HIP__) && __has_include(<hip/hip_bf16.h>)
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#endif
#endif
#endif

// Only a program that passes 16-bit floats by value needs their definitions.
struct __half;
#if defined(__CUDACC__) && !defined(__HIP__)
#define ALLFOLD_BFLOAT16 __nv_bfloat16
#else
#define ALLFOLD_BFLOAT16 __hip_bfloat16
#endif
struct ALLFOLD_BFLOAT16;

// nvcc cannot overload a name for the host and the device, so a function for both picks its side's code.
#if defined(__CUDACC__) || defined(__HIP__) || !ALLFOLD_HAS_HOST
#define ALLFOLD_HAS_DEVICE 1
#define ALLFOLD_DEVICE __device__ inline __attribute__((always_inline))
#define ALLFOLD_RARE __device__ inline __attribute__((noinline))
#else
#define ALLFOLD_HAS_DEVICE 0
#endif

#if !ALLFOLD_HAS_HOST
#define ALLFOLD_BOTH ALLFOLD_DEVICE
#elif ALLFOLD_HAS_DEVICE
#define ALLFOLD_BOTH __host__ ALLFOLD_DEVICE
#else
#define ALLFOLD_BOTH inline
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || !ALLFOLD_HAS_HOST
#define ALLFOLD_SIDE ::rocshmem::detail::device
#define ALLFOLD_NAME_CALL void()
#else
#define ALLFOLD_SIDE ::rocshmem::detail::host
// Tells the library which of the program's calls this is, for its messages.
#define ALLFOLD_NAME_CALL ::rocshmem::detail::host::name_call(__func__)
#endif

#define ROCSHMEM_MAJOR_VERSION 1
#define ROCSHMEM_MINOR_VERSION 4
#define ROCSHMEM_MAX_NAME_LEN 64
#define ROCSHMEM_UNIQUE_ID_BYTES 128
// The release of rocSHMEM whose interface this is.
#define ROCSHMEM_VENDOR_STRING "allfold"
#define ROCSHMEM_VENDOR_MAJOR_VERSION 3
#define ROCSHMEM_VENDOR_MINOR_VERSION 3
#define ROCSHMEM_VENDOR_PATCH_VERSION 0
#define ROCSHMEM_VERSION "3.3.0"

namespace rocshmem {

constexpr char VERSION[] = ROCSHMEM_VERSION;

enum ROCSHMEM_STATUS { ROCSHMEM_SUCCESS, ROCSHMEM_ERROR };
enum ROCSHMEM_OP {
    ROCSHMEM_SUM, ROCSHMEM_MAX, ROCSHMEM_MIN, ROCSHMEM_PROD, ROCSHMEM_AND, ROCSHMEM_OR, ROCSHMEM_XOR, ROCSHMEM_REPLACE
};
enum ROCSHMEM_SIGNAL_OPS { ROCSHMEM_SIGNAL_SET, ROCSHMEM_SIGNAL_ADD };
enum rocshmem_cmps { ROCSHMEM_CMP_EQ, ROCSHMEM_CMP_NE, ROCSHMEM_CMP_GT, ROCSHMEM_CMP_GE, ROCSHMEM_CMP_LT, ROCSHMEM_CMP_LE };
enum rocshmem_thread_ops {
    ROCSHMEM_THREAD_SINGLE, ROCSHMEM_THREAD_FUNNELED, ROCSHMEM_THREAD_WG_FUNNELED, ROCSHMEM_THREAD_SERIALIZED,
    ROCSHMEM_THREAD_MULTIPLE
};
enum rocshmem_team_configs { ROCSHMEM_TEAM_DEFAULT_CONFIGS, ROCSHMEM_TEAM_NUM_CONTEXTS };
enum class BackendType { GDA_BACKEND, RO_BACKEND, IPC_BACKEND };

constexpr unsigned ROCSHMEM_INIT_WITH_MPI_COMM = 0, ROCSHMEM_INIT_WITH_UNIQUEID = 1;
constexpr int ROCSHMEM_CTX_ZERO = 0, ROCSHMEM_CTX_NOSTORE = 1, ROCSHMEM_CTX_SERIALIZED = 2, ROCSHMEM_CTX_WG_PRIVATE = 4,
              ROCSHMEM_CTX_SHARED = 8;
constexpr size_t ROCSHMEM_SYNC_VALUE = 0, ROCSHMEM_BARRIER_SYNC_SIZE = 256, ROCSHMEM_REDUCE_SYNC_SIZE = 256,
                 ROCSHMEM_BCAST_SYNC_SIZE = 256, ROCSHMEM_ALLTOALL_SYNC_SIZE = 257, ROCSHMEM_FCOLLECT_SYNC_SIZE = 257,
                 ROCSHMEM_REDUCE_MIN_WRKDATA_SIZE = 1024, ROCSHMEM_ATA_MAX_WRKDATA_SIZE = 4 << 20;

// A team's handle is the same on the host and in kernels. It points to nothing.
typedef uint64_t* rocshmem_team_t;

struct rocshmem_team_config_t {
    int num_contexts;
};

// Likewise. A context numbers PEs as its team does, and holds nothing else.
struct rocshmem_ctx_t {
    void* ctx_opaque;
    void* team_opaque;
};
ALLFOLD_BOTH bool operator==(rocshmem_ctx_t a, rocshmem_ctx_t b) {
    return a.ctx_opaque == b.ctx_opaque && a.team_opaque == b.team_opaque;
}
ALLFOLD_BOTH bool operator!=(rocshmem_ctx_t a, rocshmem_ctx_t b) { return !(a == b); }

#if ALLFOLD_HAS_HOST
using rocshmem_uniqueid_t = std::array<uint8_t, ROCSHMEM_UNIQUE_ID_BYTES>;

struct rocshmem_init_attr_t {
    int32_t rank, nranks;
    rocshmem_uniqueid_t uid;
    void* mpi_comm;  // Points to an MPI_Comm.
};
#endif

// These expand to calls, which may be qualified with rocshmem:: as the constants could be.
#define ROCSHMEM_TEAM_WORLD allfold_team(1)
#define ROCSHMEM_TEAM_SHARED allfold_team(2)
#define ROCSHMEM_CTX_DEFAULT allfold_context(1, 1)
#define ROCSHMEM_CTX_INVALID allfold_context(0, 1)
constexpr rocshmem_team_t ROCSHMEM_TEAM_INVALID = nullptr;

ALLFOLD_BOTH rocshmem_team_t allfold_team(size_t bits) { return (rocshmem_team_t)bits; }
ALLFOLD_BOTH rocshmem_ctx_t allfold_context(size_t kind, size_t team) { return {(void*)kind, (void*)team}; }

}  // namespace rocshmem
