// The calls that only the host has: start-up, memory, teams, contexts, and work on streams.
//
// All that touches MPI or the GPU's runtime is compiled into the program, so the library links neither.
#pragma once

#include <string.h>

#include <rocshmem/allfold/host.hpp>

#if __has_include(<mpi.h>)
#include <mpi.h>
#endif

#if ALLFOLD_HAS_DEVICE
#include <rocshmem/allfold/platform.hpp>

// Each translation unit has its own copy of the state, and registers a function that writes it.
static const struct allfold_module_t {
    allfold_install_t install;
    allfold_module_t(allfold_install_t it) : install(it) { allfold_rocshmem_register_module(rocshmem::detail::LAYOUT, install); }
    ~allfold_module_t() { allfold_rocshmem_unregister_module(install); }
} allfold_module{[](const rocshmem::detail::State* state) {
    // This fails for a unit with no code for the GPU, which is for the unit's launches to report.
#ifdef __HIP__
    (void)(hipMemcpyToSymbol(HIP_SYMBOL(allfold_state), state, sizeof *state) ? hipGetLastError() : hipStreamSynchronize(nullptr));
#else
    (void)(cudaMemcpyToSymbol(allfold_state, state, sizeof *state) ? cudaGetLastError() : cudaStreamSynchronize(nullptr));
#endif
}};
#endif

namespace rocshmem {

namespace detail::host {

inline int start_as_launched() { return allfold_rocshmem_start(LAYOUT, 0, 0, nullptr, nullptr, nullptr); }

#ifdef MPI_VERSION
// Programs with files that see mpi.h and files that do not get both kinds of start-up.
#define ALLFOLD_STARTUP with_mpi

inline int start_among(MPI_Comm comm) {
    int begun = 0, ended = 0, rank = 0, size = 0;
    MPI_Initialized(&begun), MPI_Finalized(&ended);
    if (!begun || ended) return start_as_launched();
    if (comm == MPI_COMM_NULL) comm = MPI_COMM_WORLD;
    MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
    return allfold_rocshmem_start(LAYOUT, rank, size, nullptr, [](const void* mine, void* all, int bytes, void* among) {
        return MPI_Allgather(mine, bytes, MPI_BYTE, all, bytes, MPI_BYTE, *(MPI_Comm*)among);
    }, &comm);
}
#else
#define ALLFOLD_STARTUP without_mpi
#endif

}  // namespace detail::host

inline namespace ALLFOLD_STARTUP {

inline int rocshmem_init_attr(unsigned flags, rocshmem_init_attr_t* attr) {
    if (attr && flags == ROCSHMEM_INIT_WITH_UNIQUEID)
        return allfold_rocshmem_start(detail::LAYOUT, attr->rank, attr->nranks, attr->uid.data(), nullptr, nullptr);
    if (!attr || flags != ROCSHMEM_INIT_WITH_MPI_COMM) return ROCSHMEM_ERROR;
#ifdef MPI_VERSION
    return detail::host::start_among(attr->mpi_comm ? *(MPI_Comm*)attr->mpi_comm : MPI_COMM_NULL);
#else
    return attr->mpi_comm ? ROCSHMEM_ERROR : detail::host::start_as_launched();
#endif
}

// With MPI_COMM_WORLD if the program has started MPI, and otherwise with all that the launcher started.
inline void rocshmem_init() {
    rocshmem_init_attr_t attr{};
    if (rocshmem_init_attr(ROCSHMEM_INIT_WITH_MPI_COMM, &attr)) allfold_rocshmem_exit(1);
}

inline int rocshmem_init_thread(int, int* provided) { return rocshmem_init(), *provided = ROCSHMEM_THREAD_MULTIPLE, ROCSHMEM_SUCCESS; }

#ifdef MPI_VERSION
inline void rocshmem_init(MPI_Comm comm) {
    if (detail::host::start_among(comm)) allfold_rocshmem_exit(1);
}
inline int rocshmem_init_thread(int, int* provided, MPI_Comm comm) {
    return *provided = ROCSHMEM_THREAD_MULTIPLE, detail::host::start_among(comm);
}
#endif

}  // namespace ALLFOLD_STARTUP

inline int rocshmem_get_uniqueid(rocshmem_uniqueid_t* uid) { return uid ? allfold_rocshmem_unique_id(uid->data()) : ROCSHMEM_ERROR; }
inline int rocshmem_set_attr_uniqueid_args(int rank, int nranks, rocshmem_uniqueid_t* uid, rocshmem_init_attr_t* attr) {
    return uid && attr ? (*attr = {rank, nranks, *uid, nullptr}, ROCSHMEM_SUCCESS) : ROCSHMEM_ERROR;
}
inline void rocshmem_finalize() { allfold_rocshmem_finalize(); }
[[noreturn]] inline void rocshmem_global_exit(int status) { allfold_rocshmem_exit(status); }

// For a CUmodule or hipModule_t that was compiled at run time. It can be captured.
inline int rocshmem_hipmodule_init(void* module, void* stream = nullptr) { return allfold_rocshmem_install(module, stream); }

inline void rocshmem_info_get_version(int* major, int* minor) { *major = ROCSHMEM_MAJOR_VERSION, *minor = ROCSHMEM_MINOR_VERSION; }
inline void rocshmem_info_get_name(char* name) { strcpy(name, ROCSHMEM_VENDOR_STRING); }
inline void rocshmem_vendor_get_version_info(int* major, int* minor, int* patch) {
    *major = ROCSHMEM_VENDOR_MAJOR_VERSION, *minor = ROCSHMEM_VENDOR_MINOR_VERSION, *patch = ROCSHMEM_VENDOR_PATCH_VERSION;
}
inline BackendType rocshmem_query_backend_type() {
    return detail::host::state().slots ? BackendType::RO_BACKEND : BackendType::IPC_BACKEND;
}
// No statistics are kept.
inline void rocshmem_dump_stats() {}
inline void rocshmem_reset_stats() {}

inline void* rocshmem_align(size_t alignment, size_t size) { return ALLFOLD_NAME_CALL, allfold_rocshmem_allocate(size, alignment, false); }
inline void* rocshmem_malloc(size_t size) { return ALLFOLD_NAME_CALL, allfold_rocshmem_allocate(size, 128, false); }
inline void* rocshmem_calloc(size_t count, size_t size) {
    return ALLFOLD_NAME_CALL, allfold_rocshmem_allocate(size && count > SIZE_MAX / size ? SIZE_MAX : count * size, 128, true);
}
inline void rocshmem_free(void* ptr) { ALLFOLD_NAME_CALL, allfold_rocshmem_free(ptr); }
// The local side of an access can be any memory.
inline int rocshmem_buffer_register(void*, size_t) { return ROCSHMEM_SUCCESS; }
inline int rocshmem_buffer_unregister(void*) { return ROCSHMEM_SUCCESS; }
inline void rocshmem_buffer_unregister_all() {}
// The remote side cannot. Null is rocSHMEM's answer too, where its back end lacks this.
inline void* rocshmem_buffer_register_symmetric(void*, size_t) { return nullptr; }
inline int rocshmem_buffer_unregister_symmetric(void*) { return ROCSHMEM_ERROR; }

inline int rocshmem_ctx_create(int64_t, rocshmem_ctx_t* ctx) { return *ctx = allfold_context(3, 1), ROCSHMEM_SUCCESS; }
inline void rocshmem_ctx_destroy(rocshmem_ctx_t) { ALLFOLD_NAME_CALL, detail::host::quiet(); }
// The `ctx_opaque` of the kernels' default context.
inline void* rocshmem_get_device_ctx() { return ROCSHMEM_CTX_DEFAULT.ctx_opaque; }

inline int rocshmem_team_split_strided(rocshmem_team_t parent_team, int start, int stride, int size, const rocshmem_team_config_t*,
                                       long, rocshmem_team_t* new_team) {
    return ALLFOLD_NAME_CALL, allfold_rocshmem_split(uint64_t(parent_team), start, stride, size, new_team);
}
inline void rocshmem_team_destroy(rocshmem_team_t team) { ALLFOLD_NAME_CALL, allfold_rocshmem_destroy(uint64_t(team)); }

inline int rocshmem_team_split_2d(rocshmem_team_t parent_team, int xrange, const rocshmem_team_config_t*, long,
                                  rocshmem_team_t* xaxis_team, const rocshmem_team_config_t*, long, rocshmem_team_t* yaxis_team) {
    ALLFOLD_NAME_CALL;
    const int size = detail::Team(parent_team, detail::host::state()).size, width = xrange < size ? xrange : size;
    const auto split = [&](int start, int stride, int count, rocshmem_team_t* own) {
        rocshmem_team_t team;
        const int result = allfold_rocshmem_split(uint64_t(parent_team), start, stride, count, &team);
        if (team) *own = team;
        return result;
    };
    int failed = width <= 0;
    *xaxis_team = *yaxis_team = ROCSHMEM_TEAM_INVALID;
    for (int start = 0; start < size && !failed; start += width) failed = split(start, 1, size - start < width ? size - start : width, xaxis_team);
    for (int start = 0; start < width && !failed; start++) failed = split(start, width, (size - start + width - 1) / width, yaxis_team);
    return failed;
}

// Work on a cudaStream_t or a hipStream_t. It can be captured.

#define ALLFOLD_ON_STREAM(name, operation, ...)                             \
    inline void rocshmem_##name##_on_stream(__VA_ARGS__) {                  \
        using namespace detail;                                             \
        ALLFOLD_NAME_CALL, host::enqueue(host::operation, stream);          \
    }
ALLFOLD_ON_STREAM(quiet, on_team(QUIET, nullptr), void* stream)
ALLFOLD_ON_STREAM(barrier_all, on_team(BARRIER, ROCSHMEM_TEAM_WORLD), void* stream)
ALLFOLD_ON_STREAM(sync_all, on_team(SYNC, ROCSHMEM_TEAM_WORLD), void* stream)
ALLFOLD_ON_STREAM(alltoallmem, on_team(ALL_TO_ALL, team, dest, source, size),
                  rocshmem_team_t team, void* dest, const void* source, size_t size, void* stream)
ALLFOLD_ON_STREAM(broadcastmem, on_team(BROADCAST, team, dest, source, nelems, pe_root),
                  rocshmem_team_t team, void* dest, const void* source, size_t nelems, int pe_root, void* stream)
ALLFOLD_ON_STREAM(putmem, access(PUT, dest, source, nelems, pe), void* dest, const void* source, size_t nelems, int pe, void* stream)
ALLFOLD_ON_STREAM(getmem, access(GET, dest, source, nelems, pe), void* dest, const void* source, size_t nelems, int pe, void* stream)
ALLFOLD_ON_STREAM(putmem_signal, access(PUT_SIGNAL, dest, source, nelems, pe, sig_addr, signal, sig_op),
                  void* dest, const void* source, size_t nelems, uint64_t* sig_addr, uint64_t signal, int sig_op, int pe, void* stream)
ALLFOLD_ON_STREAM(signal_set, access(PUT_SIGNAL, nullptr, nullptr, 0, pe, sig_addr, signal, ROCSHMEM_SIGNAL_SET),
                  uint64_t* sig_addr, uint64_t signal, int pe, void* stream)
ALLFOLD_ON_STREAM(signal_add, access(PUT_SIGNAL, nullptr, nullptr, 0, pe, sig_addr, signal, ROCSHMEM_SIGNAL_ADD),
                  uint64_t* sig_addr, uint64_t signal, int pe, void* stream)
ALLFOLD_ON_STREAM(signal_wait_until, access(WAIT, nullptr, nullptr, 0, 0, sig_addr, cmp_value, cmp),
                  uint64_t* sig_addr, int cmp, uint64_t cmp_value, void* stream)

}  // namespace rocshmem
