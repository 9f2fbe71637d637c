apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: pytorch
spec:
  replicas: 2
  minReplicas: 1
  command: [python, loop.py]
