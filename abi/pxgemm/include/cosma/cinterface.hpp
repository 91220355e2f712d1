/* COSMA's name for the header of ?multiply_using_layout. */
#include <mpi.h>

#include "../pxgemm.h"
