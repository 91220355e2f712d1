// Part of driver.cc: virtual memory management. A handle is a memfd's descriptor, and the file's
// name says which GPU holds the memory.

struct AllocationProperties {
    int kind, handle_types, location_kind, gpu;
};
struct Access {
    int location_kind, gpu, flags;
};
enum { FILE_DESCRIPTOR = 1, GRANULARITY = 2 << 20 };

extern "C" {

int cuMemGetAllocationGranularity(size_t* bytes, const AllocationProperties*, int) { return *bytes = GRANULARITY, SUCCESS; }
int cuMemCreate(uint64_t* handle, size_t bytes, const AllocationProperties* properties, uint64_t) {
    if (!bytes || bytes % GRANULARITY || properties->handle_types != FILE_DESCRIPTOR) return INVALID_VALUE;
    if (bytes > MEMORY) return OUT_OF_MEMORY;
    *handle = memfd_create(("physical memory of GPU " + std::to_string(properties->gpu)).c_str(), MFD_CLOEXEC);
    return ftruncate(*handle, bytes) ? OUT_OF_MEMORY : SUCCESS;
}
int cuMemRelease(uint64_t handle) { return close(handle) ? INVALID_VALUE : SUCCESS; }
int cuMemRetainAllocationHandle(uint64_t* handle, char* at) {
    char* base;
    size_t bytes;
    if (cuMemGetAddressRange_v2(&base, &bytes, at)) return INVALID_VALUE;
    const std::lock_guard lock(tables);
    const Memory memory = allocations.at(base);
    return memory.is_virtual ? (*handle = fcntl(memory.descriptor, F_DUPFD_CLOEXEC, 0), SUCCESS) : INVALID_VALUE;
}
int cuMemExportToShareableHandle(int* descriptor, uint64_t handle, int kind, uint64_t) {
    return kind == FILE_DESCRIPTOR && (*descriptor = fcntl(handle, F_DUPFD_CLOEXEC, 0)) >= 0 ? SUCCESS : INVALID_VALUE;
}
int cuMemImportFromShareableHandle(uint64_t* handle, intptr_t descriptor, int kind) {
    return kind == FILE_DESCRIPTOR && int(*handle = fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) >= 0 ? SUCCESS : INVALID_VALUE;
}

int cuMemAddressReserve(void** at, size_t bytes, size_t, void*, uint64_t) {
    if (!bytes || bytes % GRANULARITY) return INVALID_VALUE;
    *at = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *at == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}
int cuMemAddressFree(void* at, size_t bytes) { return munmap(at, bytes) ? INVALID_VALUE : SUCCESS; }

// The memory cannot be touched before cuMemSetAccess.
int cuMemMap(char* at, size_t bytes, size_t offset, uint64_t handle, uint64_t) {
    char name[100] = {};
    int gpu;
    if (readlink(("/proc/self/fd/" + std::to_string(handle)).c_str(), name, sizeof name - 1) < 0) return INVALID_VALUE;
    if (sscanf(name, "/memfd:physical memory of GPU %d", &gpu) != 1) return INVALID_VALUE;
    if (offset || off_t(bytes) != lseek(handle, 0, SEEK_END)) return INVALID_VALUE;
    if (mmap(at, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) == MAP_FAILED) return OUT_OF_MEMORY;
    const std::lock_guard lock(tables);
    return allocations[at] = {getpid(), fcntl(handle, F_DUPFD_CLOEXEC, 0), gpu, bytes, true}, SUCCESS;
}
int cuMemSetAccess(char* at, size_t bytes, const Access* access, size_t) {
    const std::lock_guard lock(tables);
    if (!linked(access->gpu, allocations.at(at).gpu)) return NO_PEER_ACCESS;
    return mprotect(at, bytes, PROT_READ | PROT_WRITE) ? INVALID_VALUE : SUCCESS;
}
// It does not wait for kernels.
int cuMemUnmap(char* at, size_t bytes) {
    const std::lock_guard lock(tables);
    const auto node = allocations.extract(at);
    if (!node || node.mapped().bytes != bytes) return INVALID_VALUE;
    mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return close(node.mapped().descriptor), SUCCESS;
}
}
