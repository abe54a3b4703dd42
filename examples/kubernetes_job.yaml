# A training job on spot nodes. Set the image and the root, then: kubectl apply -f kubernetes_job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # Start the next pod only once the last has ended, so that it resumes from that one's last save.
  podReplacementPolicy: Failed
  podFailurePolicy:
    # Neither an eviction nor an exit after SIGTERM counts against backoffLimit.
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore
        onExitCodes:
          containerName: train
          operator: In
          values: [143]
  template:
    spec:
      restartPolicy: Never
      # The time from SIGTERM to SIGKILL. Allow for one step and one save.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: your-training-image
          # No shell in between: only the container's first process gets the signal.
          command: [python, examples/train_digits.py, "s3://your-bucket/runs/digits"]
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # Loader workers hand their batches over in shared memory.
        - name: shm
          emptyDir:
            medium: Memory
