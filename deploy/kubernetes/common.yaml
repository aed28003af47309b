# What jobs.yaml and tfjob.yaml both need. First make the token's Secret:
#   openssl rand -hex 32 | kubectl create secret generic digits-token --from-file=token=/dev/stdin
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: digits-checkpoints}
spec:
  accessModes: [ReadWriteOnce]  # only the chief mounts it
  resources:
    requests: {storage: 1Gi}
---
# Only the run's own pods get in. It names no port, since each server takes a free one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: digits}
spec:
  podSelector:
    matchLabels: {app: digits}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: digits}
