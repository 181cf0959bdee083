#!/usr/bin/env bash
# Starts a trainer once for each GPU of a Slurm job. Five minutes before the time limit it saves, and the job goes back
# into the queue, so COMMAND must resume by itself: give it -y 1. sbatch's own flags win over those below.
#
# usage: sbatch --nodes N --time LIMIT scripts/launch_slurm.sh COMMAND...
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

export LLMX_JOB_TOKEN=${LLMX_JOB_TOKEN:-$(< /proc/sys/kernel/random/uuid)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # jobs may share a node
srun --wait=60 "$@" # ranks end together, so one that is left after that long is stuck
status=$?
((status != 128 + $(kill -l USR1))) || exec scontrol requeue "$SLURM_JOB_ID"
exit $status
