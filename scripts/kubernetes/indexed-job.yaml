# Two nodes, on Kubernetes alone. To resize, change completions, parallelism and --nnodes together.
# It needs the Secret: ddprun keygen job.key && kubectl create secret generic ddprun --from-file=key=job.key
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podReplacementPolicy: Failed  # never two pods with one index
  backoffLimitPerIndex: 3  # all pods fail together, so count for each
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore  # preempted or evicted
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # New pods may mend a stall, a lost node, a kill, a stop or a reboot, and nothing else.
      - action: FailJob
        onExitCodes:
          containerName: node
          operator: NotIn
          values: [124, 125, 137, 143, 255]
  template:
    spec:
      subdomain: train  # the Service
      restartPolicy: Never
      containers:
        - name: node
          image: registry.example.com/train:1  # with ddprun and your program
          command: [ddprun, --nnodes=2, --max-restarts=3, train.py]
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
