apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata: {name: stored-csv-accents}
spec:
  replicas: 2
  model:
    layers: [{type: linear, units: 6}, {type: tanh}, {type: linear, units: 3}]
  data:
    train: {csv: train.csv, label: status}
    columns: {categorical: [city]}
    standardize: true
  optimizer: {type: adam, learningRate: 0.01}
  training: {steps: 10, globalBatchSize: 7, logEvery: 1, seed: 3}
