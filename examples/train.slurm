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

# On pre-emption SLURM signals every process. Both shells must outlive the ranks, which save a checkpoint first.
trap : TERM

# With resume=True, the first start trains from the beginning. SLURM 22.05 and 23.02 do not pass --cpus-per-task on.
# A rank that fails kills the others, which would wait for NCCL's timeout. --kill-on-bad-exit=1 would also kill them
# after a signal, when all ranks exit with 138 (SIGUSR1) or 143 (SIGTERM), and so replace that exit code.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 bash -c '
    trap : TERM USR1
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    darface train --set resume=True "$@"
    exit_code=$?
    case $exit_code in
        0 | 138 | 143) ;;
        *) scancel --signal=KILL "$SLURM_JOB_ID.$SLURM_STEP_ID" ;;
    esac
    exit "$exit_code"
' darface "$@"
exit_code=$?

# SIGUSR1 announces the time limit. A pre-empted job that exits within its grace time is not requeued by SLURM before
# 24.05. A job that is no longer RUNNING was cancelled, or has been requeued already.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $exit_code -ne 0 && $job == *JobState=RUNNING* && ($exit_code -eq 138 || $job == *PreemptTime=[0-9]*) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_code"
