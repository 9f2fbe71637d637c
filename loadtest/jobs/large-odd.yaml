# A large shape: widths and a batch size that are not multiples of the SIMD width, with SGD.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: large-odd
spec:
  replicas: 2
  model:
    layers:
      - {type: flatten}
      - {type: linear, units: 3001}
      - {type: relu}
      - {type: linear, units: 1499}
      - {type: relu}
      - {type: linear, units: 10}
  data:
    train:
      inputs: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
      labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
    scale: 0.00392156862745098
  optimizer: {type: sgd, learningRate: 0.05, momentum: 0.9}
  training: {epochs: 3, globalBatchSize: 301, seed: 1}
