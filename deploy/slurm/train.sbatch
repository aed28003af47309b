#!/bin/bash
# From the repository's root, with the Python environment active:
#   sbatch deploy/slurm/train.sbatch CHECKPOINTS [SCRIPT ARGUMENTS...]
# CHECKPOINTS is a shared folder or a URL. The script is examples/trainer.py unless you name one.
#SBATCH --job-name=trainer
#SBATCH --ntasks=2
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
checkpoints=${1:?Give a folder or a URL for the checkpoints.}
shift
[ $# -gt 0 ] || set -- examples/trainer.py language "trainer-$SLURM_JOB_ID"

# A token for this job alone. srun passes it on in the environment.
unset COORDINATOR_TOKEN_FILE
COORDINATOR_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export COORDINATOR_TOKEN

# Each task is a host. It dials this node, at a port that follows from the job's id. One that dies
# does not take the others with it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 --no-kill \
    coordinator worker &

coordinator run --listen ":$((20000 + SLURM_JOB_ID % 10000))" --gpus-per-worker 1 \
    --checkpoints "$checkpoints" "$@" &
script=$!

# A preemption with a GraceTime sends TERM to the job's steps, and not to this batch script. So one
# step on this node only waits for the end of its input. If TERM ends it sooner, that is passed on.
exec 3> >(
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" --job-name=sentinel cat ||
        [ $? != 143 ] || kill -TERM $script
)
sentinel=$!

# USR1 comes two minutes before the time limit. The script then saves, and the job is requeued.
# TERM comes from scancel, or when a preemption takes effect. Slurm then decides about requeueing.
requeue=no
trap 'requeue=yes; kill -TERM $script' USR1
trap 'kill -TERM $script' TERM
while kill -0 $script 2>/dev/null; do
    wait $script || true  # A trap ends this wait early.
done
wait $script && status=0 || status=$?
exec 3>&-
wait $sentinel || true

# Slurm takes a job that ends within its GraceTime as finished, and would not requeue it.
if [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; then
    requeue=yes
fi
if [ $requeue = yes ] && [ $status != 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
