# loans.csv is a synthetic dataset: its rows are randomly generated and describe no real person.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: loans
spec:
  replicas: 2
  model:
    layers:
      - {type: linear, units: 32}
      - {type: relu}
      - {type: linear, units: 1}
  loss: binaryCrossEntropy
  data:
    train: {csv: loans.csv, label: repaid}
    validation: {fraction: 0.2}
    standardize: true
    columns: {ignore: [loan], categorical: [purpose], missing: mean}
  optimizer: {type: adamw, learningRate: 0.003}
  training: {epochs: 30, globalBatchSize: 32}
