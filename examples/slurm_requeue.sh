#!/bin/bash
# Train for longer than the time limit allows, and through preemptions:
#
#   sbatch examples/slurm_requeue.sh python examples/train_digits.py /shared/runs/digits
#
#SBATCH --job-name=train
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1 comes to this shell two minutes before the limit. Allow for one step and one save.
#SBATCH --signal=B:USR1@120

out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# A preemption or scancel sends SIGTERM to the tasks and to this shell, which has to outlive the
# save. SLURM itself requeues a job that it preempted.
trap : TERM

# In the background, since bash runs no trap while a command is in the foreground.
srun "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if $out_of_time && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
