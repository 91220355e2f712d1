// rocSHMEM's interface, as allfold serves it: with hipcc or clang for AMD GPUs, with nvcc for NVIDIA's,
// in kernels compiled at run time, and its host part with any C++17 compiler.
//
// All device code is in the headers, so relocatable device code is allowed but not needed.
// What is in namespace rocshmem::detail, or begins with allfold_ or ALLFOLD_, is internal.
#pragma once

#include <rocshmem/allfold/types.hpp>

#if ALLFOLD_HAS_HOST
#include <rocshmem/allfold/host.hpp>
#include <rocshmem/allfold/startup.hpp>
#endif

#if ALLFOLD_HAS_DEVICE
#include <rocshmem/allfold/collectives.hpp>
#endif

#include <rocshmem/allfold/families.hpp>
