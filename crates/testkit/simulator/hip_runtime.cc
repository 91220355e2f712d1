// Poses as the HIP runtime of ROCm 7. The real header declares every function here, so their types are HIP's.
// driver.cc does the work. This adds the checks that HIP's header or source makes, and where HIP would
// go wrong in silence it refuses. Beside the settings of driver.cc:
//
//   SIMULATED_ARCHITECTURE=NAME  the GPUs' gcnArchName (an MI300's)
//   SIMULATED_HMM=1              kernels see registered host memory at the host's own addresses

#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include <set>
#include <utility>

#include "driver.cc"

constexpr unsigned MOST_THREADS = 128;

static thread_local hipError_t last_error;

// An error stays the thread's last until hipGetLastError takes it.
static hipError_t fail(hipError_t error) {
    if (error != hipErrorNotReady) last_error = error;
    return error;
}

// HIP has the driver's numbers for the errors that driver.cc gives.
static hipError_t from_driver(int status) { return status == SUCCESS ? hipSuccess : fail(hipError_t(status)); }

#define CHECK(condition, error) \
    if (!(condition)) return fail(error)

// HIP has no contexts: a thread that has chosen no GPU has the first.
#define ENTER                        \
    CHECK(gpus(), hipErrorNoDevice); \
    if (!context) context = 1

static int current_gpu() { return context - 1; }
static bool is_gpu(int gpu) { return 0 <= gpu && gpu < gpus(); }
static std::string architecture() { return setting("SIMULATED_ARCHITECTURE", "gfx942:sramecc+:xnack-"); }

[[noreturn]] static void forbid(const char* what) {
    fprintf(stderr, "the simulator: %s\n", what);
    abort();
}

#include "hip_streams.h"
#include "hip_memory.h"

struct ihipModule_t {
    void* library;
    int gpu;
};

struct ihipModuleSymbol_t {
    const Entry* entry;
    int gpu;
};

extern "C" {

hipError_t hipInit(unsigned flags) {
    ENTER;
    CHECK(flags == 0, hipErrorInvalidValue);
    return hipSuccess;
}

hipError_t hipRuntimeGetVersion(int* version) {
    CHECK(version, hipErrorInvalidValue);
    *version = HIP_VERSION;
    return hipSuccess;
}

const char* hipGetErrorString(hipError_t) { return "refused by the simulator"; }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
    CHECK(count, hipErrorInvalidValue);
    *count = gpus();
    CHECK(*count, hipErrorNoDevice);
    return hipSuccess;
}

hipError_t hipGetDevice(int* gpu) {
    ENTER;
    CHECK(gpu, hipErrorInvalidValue);
    *gpu = current_gpu();
    return hipSuccess;
}

hipError_t hipSetDevice(int gpu) {
    ENTER;
    CHECK(is_gpu(gpu), hipErrorInvalidDevice);
    context = gpu + 1;
    return hipSuccess;
}

hipError_t hipDeviceGetName(char* name, int length, hipDevice_t gpu) {
    CHECK(is_gpu(gpu), hipErrorInvalidDevice);
    CHECK(name && length > 0, hipErrorInvalidValue);
    snprintf(name, length, "simulated AMD GPU");
    return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t gpu) {
    CHECK(is_gpu(gpu), hipErrorInvalidDevice);
    CHECK(uuid, hipErrorInvalidValue);
    return from_driver(cuDeviceGetUuid_v2(uuid->bytes, gpu));
}

hipError_t hipDeviceGetPCIBusId(char* id, int length, int gpu) {
    CHECK(is_gpu(gpu), hipErrorInvalidDevice);
    CHECK(id && length > 12, hipErrorInvalidValue);
    return from_driver(cuDeviceGetPCIBusId(id, length, gpu));
}

// HIP numbers the attributes otherwise than CUDA, so one that is not listed here is likely a mistake.
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int gpu) {
    const std::map<hipDeviceAttribute_t, int> known{
        {hipDeviceAttributeMaxThreadsPerBlock, MOST_THREADS},
        {hipDeviceAttributeMultiprocessorCount, 9},
        {hipDeviceAttributeWarpSize, 64},
    };
    CHECK(is_gpu(gpu), hipErrorInvalidDevice);
    CHECK(value && known.count(attribute), hipErrorInvalidValue);
    *value = known.at(attribute);
    return hipSuccess;
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int gpu) {
    CHECK(is_gpu(gpu), hipErrorInvalidDevice);
    CHECK(properties, hipErrorInvalidValue);
    *properties = {};
    architecture().copy(properties->gcnArchName, sizeof properties->gcnArchName - 1);
    return hipSuccess;
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
    static std::set<std::pair<int, int>> enabled;
    ENTER;
    CHECK(flags == 0, hipErrorInvalidValue);
    CHECK(is_gpu(peer) && peer != current_gpu() && linked(current_gpu(), peer), hipErrorInvalidDevice);
    const std::lock_guard lock(tables);
    CHECK(enabled.emplace(current_gpu(), peer).second, hipErrorPeerAccessAlreadyEnabled);
    return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    ENTER;
    CHECK(module && image, hipErrorInvalidValue);
    void* library;
    if (const int status = cuModuleLoadData(&library, (const Elf64_Ehdr*)image)) return from_driver(status);
    const char* const compiled_for = (const char*)dlsym(library, "simulated_architecture");
    CHECK(compiled_for && compiled_for == architecture(), hipErrorNoBinaryForGpu);
    *module = new ihipModule_t{library, current_gpu()};
    return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) {
    CHECK(module, hipErrorInvalidResourceHandle);
    delete module;
    return hipSuccess;
}

// A module belongs to the GPU that was current when it was loaded.
hipError_t hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) {
    ENTER;
    CHECK(kernel && name && *name, hipErrorInvalidValue);
    CHECK(module && module->gpu == current_gpu(), hipErrorInvalidResourceHandle);
    void* entry;
    CHECK(cuModuleGetFunction(&entry, module->library, name) == SUCCESS, hipErrorNotFound);
    *kernel = new ihipModuleSymbol_t{(const Entry*)entry, module->gpu};
    return hipSuccess;
}

hipError_t hipModuleGetGlobal(hipDeviceptr_t* at, size_t* bytes, hipModule_t module, const char* name) {
    ENTER;
    CHECK(at && bytes && name && *name, hipErrorInvalidValue);
    CHECK(module && module->gpu == current_gpu(), hipErrorInvalidResourceHandle);
    CHECK(cuModuleGetGlobal_v2(at, bytes, module->library, name) == SUCCESS, hipErrorNotFound);
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                                 unsigned block_y, unsigned block_z, unsigned shared_bytes, hipStream_t handle,
                                 void** parameters, void** extra) {
    ENTER;
    hipStream_t const stream = resolve(handle);
    CHECK(kernel && kernel->gpu == stream->gpu && stream->gpu == current_gpu(), hipErrorInvalidResourceHandle);
    CHECK(grid_x && block_x && block_x <= MOST_THREADS && parameters && !extra, hipErrorInvalidValue);
    if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes) forbid("launches have one dimension, and no dynamic memory");
    return from_driver(cuLaunchKernel(kernel->entry, grid_x, 1, 1, block_x, 1, 1, 0, stream, (const char**)parameters, nullptr));
}
}
