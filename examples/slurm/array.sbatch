#!/bin/bash
# Usage: sbatch array.sbatch CONFIG [key=value...]
# Each task of the array trains its share of the runs. Submit it again to finish what is left.
#SBATCH --array=0-7
#SBATCH --cpus-per-task=4
#SBATCH --gpus=1
#SBATCH --time=04:00:00
#SBATCH --requeue
# Two minutes before the time is up, Stoker is told to finish its step, save and stop.
#SBATCH --signal=B:USR1@120

exec stoker train "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
