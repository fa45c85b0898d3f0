#!/bin/bash
# Usage: sbatch --signal=B:USR1@SECONDS slurm_job.sh COMMAND...
# Runs the command in every task. Near the time limit the tasks save, and the job is queued again.

# Only this shell gets the warning, which tells it apart from the SIGTERM of scancel or of preemption.
warned=
trap 'warned=yes; echo "The time limit is near." >&2; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM  # The job would end with this shell, before the tasks had saved.

# Some versions of srun do not inherit --cpus-per-task from sbatch.
srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@" &
tasks=$!
while kill -0 $tasks 2>/dev/null; do wait $tasks; done  # A trap runs only in `wait`, and ends it.
wait $tasks
status=$?

if [ "$warned" ] && [ $status != 0 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
