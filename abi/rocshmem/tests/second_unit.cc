// Another translation unit of the program in device.cc, which needs its own copy of the library's state.

#include <rocshmem/rocshmem.hpp>

// Called from the other unit, where device code is relocatable.
__device__ int pes_in_second_unit() { return rocshmem::rocshmem_n_pes(); }

static __global__ void count(int* total) { rocshmem::rocshmem_int_atomic_add(total, 1, 0); }

void count_in_second_unit(int* total) { count<<<1, 1>>>(total); }
