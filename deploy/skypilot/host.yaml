# One spot GPU for the run that script.yaml starts. That file has the commands.
name: trainer-host
workdir: .
resources:
  infra: aws/us-east-1
  accelerators: L4:1
  use_spot: true
  job_recovery: {strategy: FAILOVER}  # The default would change region, away from the script.
envs:
  SCRIPT: null  # The private address of the script's machine.
secrets:
  COORDINATOR_TOKEN: null
setup: |
  uv venv --allow-existing --python 3.12 ~/venv
  uv pip install --python ~/venv ".[transformers]" cuda-bindings peft
run: |
  ~/venv/bin/coordinator worker --connect "$SCRIPT:7070" --cloud-notice aws --until-success
