# examples/trainer.py on AWS: one on-demand machine for the script, and a managed job for each spot
# GPU. One job with `num_nodes` would restart them all whenever one is lost.
# From the repository's root:
#   export COORDINATOR_TOKEN=$(openssl rand -hex 32)
#   sky launch -d -c trainer --config deploy/skypilot/config.yaml --secret COORDINATOR_TOKEN \
#       --env CHECKPOINTS=s3://bucket/run deploy/skypilot/script.yaml
#   sky jobs launch --num-jobs 2 --config deploy/skypilot/config.yaml --secret COORDINATOR_TOKEN \
#       --env SCRIPT="$(ssh trainer hostname -I | cut -d' ' -f1)" deploy/skypilot/host.yaml
# The hosts' jobs end with the run. Fetch ~/output/out from the machine, and then `sky down trainer`.
name: trainer
workdir: .
resources:
  infra: aws/us-east-1
  cpus: 4+
  memory: 16+
envs:
  CHECKPOINTS: null
secrets:
  COORDINATOR_TOKEN: null
setup: |
  uv venv --allow-existing --python 3.12 ~/venv
  uv pip install --python ~/venv ".[checkpoints,transformers]" peft s3fs
run: |
  ~/venv/bin/coordinator run --listen :7070 --gpus-per-worker 1 --checkpoints "$CHECKPOINTS" \
      examples/trainer.py language ~/output
