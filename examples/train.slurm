#!/bin/bash
# Trains with one task per GPU, and continues after pre-emption or the time limit. From the arcface_torch directory:
#
#     sbatch train.slurm configs/ms1mv3_r50.py --set rec=/datasets/ms1mv3
#
#SBATCH --job-name=darface
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@180

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# On pre-emption SLURM sends SIGTERM to this shell too. It must outlive the tasks, which save a checkpoint first.
trap : TERM

# `exec` makes each rank the process that SLURM signals. With resume=True, the first start trains from the beginning.
# srun must not kill the other ranks when the first one exits, as that would replace their exit code.
srun --kill-on-bad-exit=0 bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec darface train --set resume=True "$@"
' darface "$@"
exit_code=$?

# SIGUSR1 announces the time limit. SLURM requeues a pre-empted job by itself, and a cancelled job must stay cancelled.
if [ "$exit_code" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_code"
