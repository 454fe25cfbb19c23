# Two nodes, for Kubeflow Trainer 2.x. The runtime can serve any number of TrainJobs.
# It needs the Secret: ddprun keygen job.key && kubectl create secret generic ddprun --from-file=key=job.key
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ddprun
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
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
                      terminationMessagePolicy: FallbackToLogsOnError
                      volumeMounts:
                        - {name: key, mountPath: /var/run/secrets/ddprun, readOnly: true}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: key
                      secret: {secretName: ddprun}
                    - name: shm  # the default of 64 MB is too small for NCCL, data loaders and snapshots
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: ddprun
  trainer:
    numNodes: 2
    image: registry.example.com/train:1  # with ddprun and your program
    command: [ddprun, --max-restarts=3, train.py]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
