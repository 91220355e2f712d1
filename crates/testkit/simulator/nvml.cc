// Poses as NVML, for the GPUs and links of driver.cc. A handle is one more than its GPU's number.
// UCX's module for CUDA links this library too, but does without the functions that are missing.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };
enum { NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };

extern "C" {

int nvmlInit_v2() { return SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, intptr_t* device) {
    unsigned gpu;
    return sscanf(bus_id, "abcd:%x:00.0", &gpu) == 1 ? (*device = gpu + 1, SUCCESS) : NOT_FOUND;
}
// It numbers the GPUs otherwise than CUDA, as it does where CUDA_VISIBLE_DEVICES hides some.
int nvmlDeviceGetIndex(intptr_t device, unsigned* index) { return *index = device + 3, SUCCESS; }
int nvmlDeviceGetP2PStatus(intptr_t first, intptr_t second, int capability, int* status) {
    if (first == second || capability != NVLINK) return INVALID_ARGUMENT;
    const char* links = getenv("SIMULATED_LINKS");
    return *status = links && !strcmp(links, "pcie") ? P2P_NOT_SUPPORTED : P2P_OK, SUCCESS;
}
}
