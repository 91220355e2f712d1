/* OpenSHMEM requires this header for extensions, of which allfold has none. */
#include "shmem.h"
