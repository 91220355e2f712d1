#!/bin/sh
# Slurm, MPI launchers, PMIx and UCX for the tests of clusters, and tools for those of the C interfaces.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet=2
apt-get install --quiet=2 --no-install-recommends \
    slurm-wlm munge iproute2 procps openmpi-bin libopenmpi-dev mpich libpmix2 libpmix-dev libucx0 libucx-dev \
    g++ pkg-config cmake make python3-pip
