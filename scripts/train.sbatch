#!/bin/bash
# Train on 2 nodes of 4 GPUs, and go on by itself after a time limit or a preemption:
#     sbatch scripts/train.sbatch data=image_folder data.root=/data/photos
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

# From Slurm 22.05 to 23.11, srun would otherwise give each task one core.
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"

# A requeued job keeps its number, so it finds its own folder and the checkpoint in it.
run_dir="runs/slurm-$SLURM_JOB_ID"
srun --kill-on-bad-exit python train.py run_dir="$run_dir" resume=auto "$@"
status=$?

# 143 means that the run saved itself on the signal that comes three minutes before the limit.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
