#!/bin/bash
# Trains until done, however often the job is pre-empted or runs out of time:
#     sbatch examples/train.sbatch --config-file configs/coco.yaml OUTPUT_DIR /shared/run1
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, every rank gets SIGUSR1, saves, and exits with 138.
#SBATCH --signal=USR1@300

# On pre-emption Slurm sends SIGTERM to this script too, which must outlive the ranks' save.
trap : TERM

srun --kill-on-bad-exit=1 uniloader train --resume "$@"
status=$?

# Slurm requeues a pre-empted job by itself, but not one that is out of time.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
