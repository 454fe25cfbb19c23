# One group of two nodes. LeaderWorkerSet makes the Service, and starts a program again whenever it
# ends, even with success.
# It needs the Secret: ddprun keygen job.key && kubectl create secret generic ddprun --from-file=key=job.key
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: train
spec:
  replicas: 1  # each group is a job of its own
  leaderWorkerTemplate:
    size: 2
    restartPolicy: None  # a new pod rejoins, so the others can stay
    workerTemplate:
      spec:
        containers:
          - name: node
            image: registry.example.com/train:1  # with ddprun and your program
            command: [ddprun, --max-restarts=3, train.py]
            resources:
              limits:
                nvidia.com/gpu: 8
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
              - {name: key, mountPath: /var/run/secrets/ddprun, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: key
            secret: {secretName: ddprun}
          - name: shm  # the default of 64 MB is too small for NCCL, data loaders and snapshots
            emptyDir: {medium: Memory}
