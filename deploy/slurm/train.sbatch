#!/bin/bash
# From the repository's root, with the Python environment active:
#   sbatch deploy/slurm/train.sbatch FOLDER
#SBATCH --job-name=digits
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# A token for this job alone. srun passes it on in the environment.
unset COORDINATOR_TOKEN_FILE
COORDINATOR_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export COORDINATOR_TOKEN

# Each task is a host, and dials this node. One that dies does not take the others with it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 --no-kill \
    coordinator worker --workers="$SLURM_CPUS_PER_TASK" &

python -m deploy.train "${1:-run}" &
script=$!

# USR1 comes two minutes before the time limit. The script then saves, and the job is requeued.
# TERM comes from scancel or from a preemption, and Slurm itself decides about requeueing.
requeue=no
trap 'requeue=yes; kill -TERM $script' USR1
trap 'kill -TERM $script' TERM
while kill -0 $script 2>/dev/null; do
    wait $script || true  # A trap ends this wait early.
done
wait $script && status=0 || status=$?

if [ $requeue = yes ] && [ $status != 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
