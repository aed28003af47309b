#!/bin/bash
# From the repository's root, with the Python environment active:
#   sbatch deploy/slurm/train.sbatch FOLDER
#SBATCH --job-name=digits
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
#SBATCH --requeue
set -euo pipefail

# A token for this job alone. srun passes it on in the environment.
unset COORDINATOR_TOKEN_FILE
COORDINATOR_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export COORDINATOR_TOKEN

# Each task is a host, and dials this node. One that dies does not take the others with it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 --no-kill \
    coordinator worker --workers="$SLURM_CPUS_PER_TASK" &

# The job's status is the script's. When it ends, so do the hosts; requeued, it resumes.
python -m deploy.train "${1:-run}"
