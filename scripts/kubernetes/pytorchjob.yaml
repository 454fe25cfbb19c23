# Two nodes, for Kubeflow's training operator 1.x, which makes the Services.
# It needs the Secret: ddprun keygen job.key && kubectl create secret generic ddprun --from-file=key=job.key
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  runPolicy:
    backoffLimit: 6  # restarts of all pods together
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure  # ExitCode would not retry a stall (124) or a lost node (125)
      template: &pod
        spec:
          containers:
            - name: pytorch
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
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
