# A trainer and its sidecar on a spot v5e-4 in Kubernetes Engine. See docs/cloud-tpu.md.
# Replace BUCKET and SERVICE_ACCOUNT, and IMAGE with one built from deploy/Dockerfile.
apiVersion: batch/v1
kind: Job
metadata:
  name: tpu-trainer
spec:
  backoffLimit: 10
  podFailurePolicy:
    rules:
      - action: Ignore  # A preemption is not the job's fault.
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob  # Wrong flags or input would only fail again.
        onExitCodes:
          operator: In
          values: [2]
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: SERVICE_ACCOUNT
      terminationGracePeriodSeconds: 15  # All that a spot node gives a pod, by default.
      nodeSelector:
        cloud.google.com/gke-spot: "true"
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 2x2
      containers:
        - name: trainer
          image: IMAGE
          command: [/opt/tpu-trainer/bin/tpu-trainer]
          # For a script: [run, SCRIPT, its flags...]
          args:
            - train
            - --model_dir=gs://BUCKET/runs/a
            - --data_dir=gs://BUCKET/data/cifar-10
            - --config=revnet-110  # Or a module of yours, relative to the image's /code.
            - --precision=bfloat16
            - --save_checkpoints_steps=2000
          resources:
            limits:
              google.com/tpu: 4
        # An ordinary container, so that it scores the last checkpoint after the trainer has ended.
        # If the trainer fails instead, the timeout lets the pod end and be replaced.
        - name: sidecar
          image: IMAGE
          command: [/opt/tpu-trainer/bin/tpu-trainer]
          # For a script: [run, --sidecar, --eval_timeout=900, SCRIPT, its flags...]
          args: [eval, --model_dir=gs://BUCKET/runs/a, --export_best, --eval_timeout=900]
          env:
            - name: TPU_LOAD_LIBRARY  # The chips are the trainer's.
              value: "0"
