// Part of hip_runtime.cc: device memory, registered host memory, and copies.

struct Registration {
    size_t bytes;
    char* for_kernels;
};

// Both are guarded by `tables`. Device memory that is not listed is coarse-grained, and so is coherent
// only between kernels.
static auto& coherent_allocations = *new std::set<void*>;
static auto& registrations = *new std::map<char*, Registration>;

struct Exported {
    IpcHandle handle() const { return {memory}; }
    Memory memory;
    bool is_coherent;
};
static_assert(sizeof(Exported) <= sizeof(hipIpcMemHandle_t));

static bool holds(const char* start, size_t bytes, const void* at) { return start <= at && at < start + bytes; }

// The bytes from `at` to the end of the device memory or registered memory that it is in. 0 if there is none.
static size_t room_at(const void* at) {
    char* base;
    size_t bytes;
    if (cuMemGetAddressRange_v2(&base, &bytes, (char*)at) == SUCCESS) return base + bytes - (char*)at;
    const std::lock_guard lock(tables);
    for (const auto& [host, registration] : registrations)
        for (const char* start : {host, registration.for_kernels})
            if (holds(start, registration.bytes, at)) return start + registration.bytes - (char*)at;
    return 0;
}

extern "C" {

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
    ENTER;
    CHECK(free && total, hipErrorInvalidValue);
    return from_driver(cuMemGetInfo_v2(free, total));
}

hipError_t hipExtMallocWithFlags(void** at, size_t bytes, unsigned flags) {
    ENTER;
    CHECK(at, hipErrorInvalidValue);
    CHECK(flags == hipDeviceMallocDefault || flags == hipDeviceMallocFinegrained || flags == hipDeviceMallocUncached, hipErrorInvalidValue);
    *at = nullptr;
    if (bytes == 0) return hipSuccess;
    if (const int status = cuMemAlloc_v2((char**)at, bytes)) return from_driver(status);
    // These GPUs have no pool of uncached memory, and HIP then gives ordinary memory.
    const bool lacks_uncached = architecture().rfind("gfx120", 0) == 0;
    const std::lock_guard lock(tables);
    if (flags == hipDeviceMallocFinegrained || (flags == hipDeviceMallocUncached && !lacks_uncached)) coherent_allocations.insert(*at);
    return hipSuccess;
}

hipError_t hipMalloc(void** at, size_t bytes) { return hipExtMallocWithFlags(at, bytes, hipDeviceMallocDefault); }

hipError_t hipFree(void* at) {
    ENTER;
    if (!at) return hipSuccess;
    {
        const std::lock_guard lock(tables);
        coherent_allocations.erase(at);
    }
    return from_driver(cuMemFree_v2((char*)at));
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t at) {
    ENTER;
    CHECK(base && bytes, hipErrorInvalidValue);
    CHECK(cuMemGetAddressRange_v2((char**)base, bytes, (char*)at) == SUCCESS, hipErrorNotFound);
    return hipSuccess;
}

hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags) {
    ENTER;
    CHECK(host && bytes && !(flags & ~(hipHostRegisterPortable | hipHostRegisterMapped)), hipErrorInvalidValue);
    CHECK(!room_at(host), hipErrorHostMemoryAlreadyRegistered);
    if (const int status = cuMemHostRegister_v2(host, bytes, flags)) return from_driver(status);
    // Only shared memory can be given a second address here.
    void* const second = setting("SIMULATED_HMM", "0") == "1" ? MAP_FAILED : mremap(host, 0, bytes, MREMAP_MAYMOVE);
    const std::lock_guard lock(tables);
    registrations[(char*)host] = {bytes, (char*)(second == MAP_FAILED ? host : second)};
    return hipSuccess;
}

hipError_t hipHostUnregister(void* host) {
    ENTER;
    if (refused_by_capture()) return fail(hipErrorStreamCaptureUnsupported);
    synchronize_context();
    const std::lock_guard lock(tables);
    const auto node = registrations.extract((char*)host);
    CHECK(node, hipErrorHostMemoryNotRegistered);
    if (node.mapped().for_kernels != host) munmap(node.mapped().for_kernels, node.mapped().bytes);
    return hipSuccess;
}

hipError_t hipHostGetDevicePointer(void** at, void* host, unsigned flags) {
    ENTER;
    CHECK(at && flags == 0, hipErrorInvalidValue);
    const std::lock_guard lock(tables);
    for (const auto& [start, registration] : registrations) {
        if (!holds(start, registration.bytes, host)) continue;
        *at = registration.for_kernels + ((char*)host - start);
        return hipSuccess;
    }
    return fail(hipErrorInvalidValue);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* base) {
    ENTER;
    const std::lock_guard lock(tables);
    const auto found = allocations.find((char*)base);
    CHECK(handle && found != allocations.end() && found->second.gpu == current_gpu(), hipErrorInvalidValue);
    const Exported exported{found->second, coherent_allocations.count(base) == 1};
    *handle = {};
    memcpy(handle, &exported, sizeof exported);
    return hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void** at, hipIpcMemHandle_t handle, unsigned flags) {
    ENTER;
    Exported exported;
    memcpy(&exported, &handle, sizeof exported);
    CHECK(at && flags == hipIpcMemLazyEnablePeerAccess && exported.memory.bytes, hipErrorInvalidValue);
    // HIP allows it, but allfold maps memory only for kernels that run at the same time.
    if (!exported.is_coherent) forbid("coarse-grained memory was mapped, in which running kernels miss each other's stores");
    return from_driver(cuIpcOpenMemHandle_v2((char**)at, exported.handle(), flags));
}

hipError_t hipIpcCloseMemHandle(void* at) {
    ENTER;
    return from_driver(cuIpcCloseMemHandle((char*)at));
}

// Either side may be pageable host memory, of which HIP knows nothing.
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    ENTER;
    CHECK(unsigned(kind) <= hipMemcpyDefault, hipErrorInvalidMemcpyDirection);
    if (bytes == 0) return hipSuccess;
    for (const void* at : {(const void*)to, from}) {
        const size_t room = room_at(at);
        CHECK(at && (room == 0 || bytes <= room), hipErrorInvalidValue);
    }
    return from_driver(cuMemcpyAsync(to, from, bytes, resolve(stream)));
}

hipError_t hipMemsetD8Async(hipDeviceptr_t at, unsigned char value, size_t bytes, hipStream_t stream) {
    ENTER;
    if (bytes == 0) return hipSuccess;
    CHECK(bytes <= room_at(at), hipErrorInvalidValue);
    return from_driver(cuMemsetD8Async(at, value, bytes, resolve(stream)));
}
}
