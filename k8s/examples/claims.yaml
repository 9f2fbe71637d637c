# Reads the dataset from one PersistentVolumeClaim and writes the output directory to another, which
# must be ReadWriteMany.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: from-claims
spec:
  replicas: 2
  model:
    layers: [{type: linear, units: 64}, {type: relu}, {type: linear, units: 10}]
  data:
    claim: datasets
    train: {inputs: inputs.npy, labels: labels.npy}
  training: {epochs: 10, globalBatchSize: 64}
  output: {claim: results, path: from-claims}
  resources:
    requests: {cpu: 250m}
    limits: {memory: 1Gi}
