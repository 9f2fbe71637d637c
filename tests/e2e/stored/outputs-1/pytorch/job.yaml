apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata: {name: stored-pytorch}
spec:
  replicas: 1
  backoffLimit: 0
  command: [python, train.py]
