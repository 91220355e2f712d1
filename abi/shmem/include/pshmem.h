/* OpenSHMEM's profiling interface: every function of shmem.h a second time, with a "p" in front. */
#ifndef ALLFOLD_PSHMEM_H
#define ALLFOLD_PSHMEM_H

#include "shmem.h"

#ifdef __cplusplus
extern "C" {
#endif
ALLFOLD_SHMEM_FUNCTIONS(ALLFOLD_PROFILED)
#ifdef __cplusplus
}
#endif

#endif
