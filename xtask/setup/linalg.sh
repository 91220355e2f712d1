#!/bin/sh
# ScaLAPACK for Open MPI and for MPICH, its testers, and OpenBLAS.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet=2
apt-get install --quiet=2 --no-install-recommends \
    libscalapack-openmpi-dev libscalapack-mpich2.2 libmpich-dev scalapack-mpi-test libopenblas-dev
