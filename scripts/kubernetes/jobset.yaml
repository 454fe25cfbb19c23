# Two nodes. To resize, change completions, parallelism and --nnodes together.
# JobSet makes the Service.
# It needs the Secret: ddprun keygen job.key && kubectl create secret generic ddprun --from-file=key=job.key
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: node
      replicas: 1  # each replica is a training of its own
      template:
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
