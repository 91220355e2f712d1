#!/bin/sh
# ScaLAPACK for Open MPI and for MPICH, its testers, CP2K, OpenBLAS, and the archives of MKL.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet=2
apt-get install --quiet=2 --no-install-recommends \
    libscalapack-openmpi-dev libscalapack-mpich2.2 libmpich-dev scalapack-mpi-test libopenblas-dev cp2k

# Debian has no static ScaLAPACK, and none with 64-bit integers. MKL has both, for x86-64.
mkl=$HOME/.cache/allfold/tools/mkl
if [ "$(uname -m)" = x86_64 ] && [ ! -d "$mkl" ]; then
    rm -rf "$mkl.new"
    micromamba create --quiet --yes --no-deps --prefix "$mkl.new" --channel conda-forge mkl-static=2025.3.1
    mv "$mkl.new" "$mkl"
fi
