# A small shape: one hidden layer, SGD and a small batch.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: small-shallow
spec:
  replicas: 2
  model:
    layers:
      - {type: flatten}
      - {type: linear, units: 100}
      - {type: tanh}
      - {type: linear, units: 10}
  data:
    train:
      inputs: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
      labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
    scale: 0.00392156862745098
  optimizer: {type: sgd, learningRate: 0.05, momentum: 0.9}
  training: {epochs: 3, globalBatchSize: 32, seed: 1}
