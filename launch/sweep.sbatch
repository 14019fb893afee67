#!/usr/bin/env bash
# A study as a Slurm array, with one GPU per task. The indices must be consecutive. Each task
# saves and goes back into the queue when it is preempted, and shortly before its wall time ends.
#
#   sbatch --array=0-7 --gpus=1 --cpus-per-task=8 --time=4:00:00 \
#       launch/sweep.sbatch --config main --workdir /shared/main
#
#SBATCH --job-name=flaxcnn-sweep
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
set -uo pipefail

: "${SLURM_ARRAY_TASK_ID:?submit this script with sbatch --array=0-N}"
if ((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "The indices of --array must be consecutive, as in --array=0-7." >&2
    exit 2
fi
shard=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT

# As in slurm.sbatch, which cannot be sourced: sbatch runs a copy of this file from elsewhere.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" flaxcnn sweep --shard "$shard" "$@"
status=$?

if ((status == 143)) && ! $ended_by_slurm; then
    # Not SLURM_JOB_ID, which for one of the tasks names the whole array.
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
