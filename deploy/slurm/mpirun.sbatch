#!/bin/sh
# As srun.sbatch, for a cluster where Open MPI's mpirun starts the ranks:
#     sbatch --nodes=4 mpirun.sbatch --memory 80%
#SBATCH --job-name=allfold
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=02:00:00
set -e

mpirun --map-by ppr:1:node --bind-to none allfold check
mpirun --map-by ppr:1:node --bind-to none allfold hpl "$@"
