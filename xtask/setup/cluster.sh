#!/bin/sh
# Slurm, MPI launchers, PMIx, UCX and libfabric for the tests of clusters, and tools for those of the C interfaces.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet=2
apt-get install --quiet=2 --no-install-recommends \
    slurm-wlm munge iproute2 procps openmpi-bin libopenmpi-dev mpich libpmix2 libpmix-dev libucx0 libucx-dev libblas3 \
    libfabric-dev libpmi2-0-dev g++ pkg-config cmake make python3-pip

# A current UCX, libfabric and PMIx, beside the distribution's older ones.
current=$HOME/.cache/allfold/tools/current
if [ ! -e "$current/lib/libfabric.so.1" ]; then
    rm -rf "$current"
    micromamba create --quiet --yes --prefix "$current" --channel conda-forge "ucx>=1.19" "libpmix>=5" "libfabric>=2"
fi
