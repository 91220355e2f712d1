#!/bin/sh
# Checks the nodes and their network, then runs Linpack with the arguments of this script:
#     sbatch --nodes=4 srun.sbatch --memory 80%
#
# It starts one rank per node, which uses all cores. With GPUs, set --ntasks-per-node and --gpus-per-node to the
# number of GPUs in a node.
#SBATCH --job-name=allfold
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=02:00:00
set -e

srun --mpi=pmix --kill-on-bad-exit --cpu-bind=none allfold check
srun --mpi=pmix --kill-on-bad-exit --cpu-bind=none allfold hpl "$@"
