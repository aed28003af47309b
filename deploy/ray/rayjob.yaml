# A run on a Ray cluster that KubeRay makes for it. The coordinator makes its own token.
#   kubectl apply -f deploy/ray/rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: digits-ray-checkpoints}
spec:
  accessModes: [ReadWriteOnce]  # only the head mounts it
  resources:
    requests: {storage: 1Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: digits}
spec:
  entrypoint: python -m deploy.ray.train /checkpoints/digits
  shutdownAfterJobFinishes: true
  backoffLimit: 6  # After a lost head or a failed script, a new cluster resumes the run.
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # It has the script and one replica, and no workers.
      template:
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: ray-head
              image: closure-coordinator:0.1.0-ray
              resources:
                limits: {cpu: "2", memory: 4Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
          volumes:
            - {name: checkpoints, persistentVolumeClaim: {claimName: digits-ray-checkpoints}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: closure-coordinator:0.1.0-ray
                resources:
                  limits: {cpu: "2", memory: 2Gi}
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
