/* Comes before libnccl's semantics.c, and turns its driver calls into HIP's. */
#define _GNU_SOURCE
#include <rccl/rccl.h>

#define cudaStream_t hipStream_t
#define DRIVER(name, ...) AS_HIP_##name(__VA_ARGS__)
#define HIP(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)

#define AS_HIP_cuInit(...) HIP(hipInit, __VA_ARGS__)
#define AS_HIP_cuDeviceGetCount(...) HIP(hipGetDeviceCount, __VA_ARGS__)
#define AS_HIP_cuDevicePrimaryCtxRetain(context, gpu) (*(context) = (void *)(intptr_t)(gpu), 0)
#define AS_HIP_cuCtxSetCurrent(context) HIP(hipSetDevice, (int)(intptr_t)(context))
#define AS_HIP_cuStreamCreate(...) HIP(hipStreamCreateWithFlags, __VA_ARGS__)
/* HIP keeps an error until it is asked, and the library must leave none of its own behind. */
#define AS_HIP_cuStreamSynchronize(stream) (HIP(hipStreamSynchronize, stream) || HIP(hipGetLastError))
#define AS_HIP_cuMemcpyAsync(to, from, bytes, stream) HIP(hipMemcpyAsync, to, from, bytes, /* hipMemcpyDefault */ 4, stream)
#define AS_HIP_cuMemGetInfo_v2(...) HIP(hipMemGetInfo, __VA_ARGS__)
#define AS_HIP_cuMemAlloc_v2(...) HIP(hipMalloc, __VA_ARGS__)
#define AS_HIP_cuStreamBeginCapture_v2(...) HIP(hipStreamBeginCapture, __VA_ARGS__)
#define AS_HIP_cuStreamEndCapture(...) HIP(hipStreamEndCapture, __VA_ARGS__)
#define AS_HIP_cuGraphInstantiateWithFlags(...) HIP(hipGraphInstantiateWithFlags, __VA_ARGS__)
#define AS_HIP_cuGraphLaunch(...) HIP(hipGraphLaunch, __VA_ARGS__)
#define AS_HIP_cuGraphGetNodes(...) HIP(hipGraphGetNodes, __VA_ARGS__)
