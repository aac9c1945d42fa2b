#!/bin/bash
# Usage: sbatch nodes.sbatch CONFIG [key=value...]
# One run on two nodes, with a task for each GPU. Submit it again to finish what is left.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
# Two minutes before the time is up, the tasks are told to finish their step, save and stop.
#SBATCH --signal=USR1@120

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit stoker train "$@"
