// The end of driver.cc: what a UCX with CUDA support asks of the driver, beyond what allfold does.
// The calls with which it would allocate device memory are missing on purpose: it must not.

static thread_local std::vector<intptr_t> pushed;

extern "C" {

// The bytes that UCX has moved from device memory to device memory, for tests to read.
std::atomic<size_t> simulated_direct_bytes;

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return simulated_direct_bytes += bytes, cuMemcpyAsync(to, from, bytes, stream);
}
int cuStreamAddCallback(Stream* stream, void (*callback)(Stream*, int, void*), void* argument, unsigned) {
    return stream_of(stream).run([=] { callback(stream, SUCCESS, argument); });
}

int cuDeviceGet(int* device, int gpu) { return *device = gpu, SUCCESS; }
int cuDeviceTotalMem_v2(size_t* total, int) { return *total = MEMORY, SUCCESS; }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return *flags = 0, *active = 1, SUCCESS; }
int cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
int cuCtxGetId(intptr_t of, uint64_t* id) { return *id = of ? of : context, *id ? SUCCESS : NO_CONTEXT; }
int cuCtxPushCurrent_v2(intptr_t next) { return pushed.push_back(context), context = next, SUCCESS; }
int cuCtxPopCurrent_v2(intptr_t* popped) {
    if (popped) *popped = context;
    return context = pushed.back(), pushed.pop_back(), SUCCESS;
}
int cuGetProcAddress_v2(const char*, void** function, int, uint64_t, int*) { return *function = nullptr, INVALID_VALUE; }
int cuPointerSetAttribute(const void*, int, void*) { return SUCCESS; }

int cuPointerGetAttribute(void* value, int attribute, char* at) {
    enum { CONTEXT = 1, MEMORY_TYPE, BUFFER_ID = 7, IS_MANAGED, GPU, CAN_EXPORT, DEVICE_MEMORY = 2 };
    char* base;
    size_t bytes;
    if (cuMemGetAddressRange_v2(&base, &bytes, at)) return INVALID_VALUE;
    const std::lock_guard lock(tables);
    const Memory memory = allocations.at(base);
    if (attribute == CONTEXT) *(intptr_t*)value = memory.gpu + 1;
    if (attribute == BUFFER_ID) *(uint64_t*)value = uint64_t(base);
    if (attribute == GPU) *(int*)value = memory.gpu;
    if (attribute == MEMORY_TYPE) *(int*)value = DEVICE_MEMORY;
    if (attribute == IS_MANAGED || attribute == CAN_EXPORT) *(int*)value = attribute == CAN_EXPORT && !memory.is_virtual;
    return SUCCESS;
}
int cuPointerGetAttributes(unsigned count, const int* attributes, void** values, char* at) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], at);
    return SUCCESS;
}
}
