# examples/trainer.py on spot GPUs. The script is a Job on a reliable node, and the hosts are a
# Deployment, which replaces a preempted pod at once however often that happens.
#   openssl rand -hex 32 | kubectl create secret generic trainer-token --from-file=token=/dev/stdin
#   kubectl apply -f deploy/kubernetes/train.yaml
#   kubectl wait --for=condition=complete --timeout=-1s job/trainer-script
#   kubectl delete deployment trainer-hosts  # They hold their GPUs until you do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: trainer-checkpoints}
spec:
  accessModes: [ReadWriteOnce]  # Only the script mounts it. With a bucket, leave it out.
  resources:
    requests: {storage: 10Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trainer}
spec:
  podSelector:
    matchLabels: {app: trainer}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: trainer}
      ports: [{port: 7070}, {port: 7071}]
---
apiVersion: v1
kind: Service
metadata: {name: trainer-script}
spec:
  selector: {app: trainer, role: script}
  ports: [{port: 7070}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: trainer-script}
spec:
  backoffLimit: 6  # A replacement resumes from the last checkpoint.
  # An eviction is not counted, and the next pod starts only when this one has saved and ended.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]
  template:
    metadata:
      labels: {app: trainer, role: script}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 150  # For a last save.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: script
          image: closure-coordinator:0.1.0-gpu
          command: [coordinator, run, "--listen=:7070", --gpus-per-worker=1, --checkpoints=/data/run]
          args: [examples/trainer.py, language, /data/output]
          env:
            - {name: COORDINATOR_TOKEN_FILE, value: /secrets/token}
          readinessProbe: {tcpSocket: {port: 7070}, periodSeconds: 2}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: token, secret: {secretName: trainer-token, defaultMode: 288}}  # 0440
        - {name: data, persistentVolumeClaim: {claimName: trainer-checkpoints}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trainer-hosts}
spec:
  replicas: 2
  selector:
    matchLabels: {app: trainer, role: host}
  template:
    metadata:
      labels: {app: trainer, role: host}
    spec:
      terminationGracePeriodSeconds: 150  # A spot node gives only its cloud's notice.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      # Add your cluster's selector and toleration for spot nodes.
      tolerations:  # By default a pod stays on a lost node for five minutes.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: host
          image: closure-coordinator:0.1.0-gpu
          # It never gives up on the script, since a container that exits is restarted ever later.
          command: [coordinator, worker, --stay, --timeout=inf, --ready-file=/tmp/ready]
          args: ["--connect=trainer-script:7070", --port=7071]
          env:
            - {name: COORDINATOR_TOKEN_FILE, value: /secrets/token}
          readinessProbe: {exec: {command: [test, -e, /tmp/ready]}, periodSeconds: 5}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: trainer-token, defaultMode: 288}}  # 0440
